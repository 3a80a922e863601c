#include "Lexer.h"

namespace gemmc::ptx {

static bool isDigit(char c) { return c >= '0' && c <= '9'; }

static bool isNameCharacter(char c) {
  return isDigit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$';
}

void failAt(uint32_t line, std::string message) { throw ReadError{line, std::move(message)}; }

std::string quote(std::string_view text) {
  constexpr size_t longest = 60;
  return "`" + std::string(text.substr(0, longest)) + (text.size() > longest ? "...`" : "`");
}

/// Steps over one character. LF, CRLF and a lone CR each end a line.
void Lexer::advance() {
  if (charAt(0) == '\n' || (charAt(0) == '\r' && charAt(1) != '\n'))
    ++line;
  ++position;
}

void Lexer::skipLine() {
  while (position < text.size() && charAt(0) != '\n' && charAt(0) != '\r')
    ++position;
}

void Lexer::skipBlanks() {
  while (position < text.size()) {
    char c = charAt(0);
    if (c == ' ' || (c >= '\t' && c <= '\r')) {
      advance();
    } else if (c == '\xC2' && charAt(1) == '\xA0') {
      position += 2; // A no-break space, as in text copied from a web page.
    } else if ((c == '/' && charAt(1) == '/') || (c == '@' && charAt(1) == '@')) {
      skipLine();
    } else if (c == '/' && charAt(1) == '*') {
      size_t end = text.find("*/", position + 2);
      if (end == std::string_view::npos)
        failAt(line, "this comment is never closed; is the file truncated?");
      while (position < end + 2)
        advance();
    } else if (c == '#') {
      if (!text.substr(position).starts_with("#line") && !(charAt(1) == ' ' && isDigit(charAt(2))))
        failAt(line, "found a preprocessor directive; run the C preprocessor first");
      skipLine();
    } else {
      return;
    }
  }
}

void Lexer::scanNumber() {
  bool decimal = true;
  while (true) {
    char c = charAt(0);
    bool exponent = decimal && (c == 'e' || c == 'E');
    if (exponent && (charAt(1) == '+' || charAt(1) == '-'))
      ++position;
    else if (!isNameCharacter(c) && !(decimal && c == '.'))
      return;
    decimal = decimal && (isDigit(c) || c == '.');
    ++position;
  }
}

void Lexer::scanString() {
  for (++position; charAt(0) != '"'; ++position) {
    if (charAt(0) == '\\')
      ++position;
    if (position >= text.size() || charAt(0) == '\n' || charAt(0) == '\r')
      failAt(line, "this string is never closed; is the file truncated?");
  }
  ++position;
}

void Lexer::scanPunctuation() {
  char c = charAt(0);
  if (std::string_view(",;:()[]{}<>+-*/%!~&|^=?@").find(c) == std::string_view::npos) {
    auto byte = static_cast<unsigned char>(c);
    if (byte > ' ' && byte < 0x7F)
      failAt(line, "unexpected character " + quote({&c, 1}));
    constexpr std::string_view digits = "0123456789ABCDEF";
    failAt(line, std::string("unexpected byte 0x") + digits[byte >> 4] + digits[byte & 15] +
                     "; PTX is ASCII text");
  }
  char next = charAt(1);
  bool doubled = next == c && (c == '<' || c == '>' || c == '&' || c == '|' || c == '=');
  bool comparison = next == '=' && (c == '<' || c == '>' || c == '!');
  position += doubled || comparison ? 2 : 1;
}

Token Lexer::take() {
  Token previous = current;
  skipBlanks();
  if (position >= text.size()) {
    current = {TokenKind::End, {}, previous.line};
    return previous;
  }
  size_t start = position;
  char c = charAt(0);
  TokenKind kind = TokenKind::Punctuation;
  if (isDigit(c)) {
    kind = TokenKind::Number;
    scanNumber();
  } else if (isNameCharacter(c) || (c == '%' && isNameCharacter(charAt(1)))) {
    kind = TokenKind::Name;
    for (++position; isNameCharacter(charAt(0));)
      ++position;
  } else if (c == '.' && isNameCharacter(charAt(1))) {
    kind = TokenKind::Dotted;
    start = ++position;
    while (isNameCharacter(charAt(0)) || (charAt(0) == ':' && charAt(1) == ':'))
      position += charAt(0) == ':' ? 2 : 1;
  } else if (c == '.' && position + 1 == text.size()) {
    failAt(line, "the input ends in the middle of a word; is the file truncated?");
  } else if (c == '"') {
    scanString();
    current = {TokenKind::String, text.substr(start + 1, position - start - 2), line};
    return previous;
  } else {
    scanPunctuation();
  }
  current = {kind, text.substr(start, position - start), line};
  return previous;
}

bool Lexer::consume(std::string_view punctuation) {
  if (!at(punctuation))
    return false;
  take();
  return true;
}

bool Lexer::consumeDotted(std::string_view word) {
  if (!atDotted(word))
    return false;
  take();
  return true;
}

void Lexer::expect(std::string_view punctuation) {
  if (!consume(punctuation))
    failExpected(quote(punctuation));
}

Token Lexer::expect(TokenKind kind, std::string_view description) {
  if (!at(kind))
    failExpected(description);
  return take();
}

void Lexer::failExpected(std::string_view description) const {
  std::string expected = "expected " + std::string(description);
  if (at(TokenKind::End))
    failAt(current.line, expected + ", but the input ends; is the file truncated?");
  std::string dot = at(TokenKind::Dotted) ? "." : "";
  std::string hint = position >= text.size() ? " at the very end; is the file truncated?" : "";
  failAt(current.line, expected + ", found " + quote(dot + std::string(current.text)) + hint);
}

} // namespace gemmc::ptx
