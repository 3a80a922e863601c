#ifndef GEMMC_LIB_PTX_LEXER_H
#define GEMMC_LIB_PTX_LEXER_H

#include "gemmc/Ptx/Reader.h"

namespace gemmc::ptx {

/// Abandons the read. readModule() catches what this throws.
[[noreturn]] void failAt(uint32_t line, std::string message);

/// `text` in backquotes, shortened if it is long.
std::string quote(std::string_view text);

enum class TokenKind : uint8_t { End, Name, Dotted, Number, String, Punctuation };

struct Token {
  TokenKind kind = TokenKind::End;
  /// Without the leading dot of a Dotted token or the quotes of a String.
  std::string_view text;
  uint32_t line = 1;
};

/// Splits `ld.shared::cta.b32` into the Name `ld` and the Dotted `shared::cta` and `b32`.
class Lexer {
public:
  explicit Lexer(std::string_view text) : text(text) { take(); }

  const Token &peek() const { return current; }
  Token take();

  bool at(TokenKind kind) const { return current.kind == kind; }
  bool at(std::string_view punctuation) const {
    return at(TokenKind::Punctuation) && current.text == punctuation;
  }
  bool atDotted(std::string_view word) const {
    return at(TokenKind::Dotted) && current.text == word;
  }
  bool consume(std::string_view punctuation);
  bool consumeDotted(std::string_view word);
  void expect(std::string_view punctuation);
  Token expect(TokenKind kind, std::string_view description);
  [[noreturn]] void failExpected(std::string_view description) const;

private:
  char charAt(size_t ahead) const {
    return position + ahead < text.size() ? text[position + ahead] : '\0';
  }
  void advance();
  void skipBlanks();
  void skipLine();
  void scanNumber();
  void scanString();
  void scanPunctuation();

  std::string_view text;
  size_t position = 0;
  uint32_t line = 1;
  Token current;
};

} // namespace gemmc::ptx

#endif // GEMMC_LIB_PTX_LEXER_H
