#include "Support.h"

namespace gemmc::emulator {

std::string concat(std::initializer_list<Piece> pieces) {
  std::string text;
  for (const Piece &piece : pieces) {
    if (piece.isNumber)
      text += std::to_string(piece.number);
    else
      text += piece.text;
  }
  return text;
}

std::string hex(uint64_t value) {
  std::string digits;
  do {
    digits.insert(digits.begin(), "0123456789abcdef"[value % 16]);
    value /= 16;
  } while (value);
  return "0x" + digits;
}

void fail(std::initializer_list<Piece> message, std::string notes) {
  throw Fault(concat(message), std::move(notes));
}

} // namespace gemmc::emulator
