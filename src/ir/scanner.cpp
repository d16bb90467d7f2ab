#include "ir/scanner.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <stdexcept>

#include "support/check.h"

namespace stoker::ir {
namespace {

constexpr std::string_view kNumberSigns = "+-.";
/// How much of the text an error quotes.
constexpr size_t kExcerpt = 24;
/// Two pairs for each quotient in the deepest that a polynomial may have.
constexpr int kMostParentheses = 66;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_word_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || is_digit(c) || c == '_';
}

std::string excerpt(std::string_view text) {
  std::string shown(text.substr(0, std::min(text.find('\n'), kExcerpt)));
  std::ranges::replace_if(shown, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return shown.empty() ? "the end of the line" : concat("`", shown, "`");
}

}  // namespace

void Scanner::fail(std::string_view fault) const {
  throw std::invalid_argument(concat("parse: line ", line_, ": ", fault));
}

char Scanner::peek() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r"), rest_.size()));
  if (rest_.starts_with('#')) {
    rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
  }
  return rest_.empty() ? '\0' : rest_.front();
}

bool Scanner::at_end() { return peek() == '\0' && rest_.empty(); }

bool Scanner::accept(std::string_view token) {
  if (token.empty() || peek() != token.front() || !rest_.starts_with(token) ||
      (is_word_character(token.back()) && next_word("") != token)) {
    return false;
  }
  rest_.remove_prefix(token.size());
  line_ += token == "\n" ? 1 : 0;
  return true;
}

void Scanner::expect(std::string_view token) {
  if (!accept(token)) {
    fail(concat("expected ", excerpt(token), ", found ", excerpt(rest_)));
  }
}

std::string_view Scanner::next_word(std::string_view also) {
  peek();
  const auto* end = std::ranges::find_if_not(rest_, [&](char c) {
    return is_word_character(c) || also.find(c) != std::string_view::npos;
  });
  return rest_.substr(0, end - rest_.begin());
}

std::string_view Scanner::word(std::string_view also) {
  const std::string_view found = next_word(also);
  if (found.empty()) {
    fail("expected a name or a number, found " + excerpt(rest_));
  }
  rest_.remove_prefix(found.size());
  return found;
}

template <class T, class... Format>
T Scanner::number(std::string_view text, Format... format) const {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, format...);
  if (error != std::errc{} || end != text.end()) {
    fail("expected a number in range, found " + excerpt(text));
  }
  return value;
}

int64_t Scanner::integer() { return number<int64_t>(word(kNumberSigns)); }

double Scanner::real() {
  const std::string_view text = word(kNumberSigns);
  if (constexpr std::string_view kExactNan = "nan."; text.starts_with(kExactNan)) {
    return std::bit_cast<double>(number<uint64_t>(text.substr(kExactNan.size()), 16));
  }
  return number<double>(text);
}

bool Scanner::at_integer() {
  return next_word(kNumberSigns).find_first_not_of("-0123456789") == std::string_view::npos;
}

std::string Scanner::quoted() {
  expect("\"");
  const size_t length = rest_.find_first_of("\"\n");
  if (length == std::string_view::npos || rest_[length] != '"') {
    fail("a string is not closed");
  }
  const std::string_view escaped = rest_.substr(0, length);
  rest_.remove_prefix(length + 1);
  std::string text;
  for (size_t i = 0; i < length; ++i) {
    if (escaped[i] == '\\') {
      text += static_cast<char>(number<uint8_t>(escaped.substr(i + 1, 2), 16));
      i += 2;
    } else {
      text += escaped[i];
    }
  }
  return text;
}

std::vector<std::byte> Scanner::hexadecimal() {
  const std::string text = quoted();
  if (text.size() % 2 != 0) {
    fail("each byte takes two hexadecimal digits");
  }
  std::vector<std::byte> bytes(text.size() / 2);
  for (size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = std::byte{number<uint8_t>(std::string_view(text).substr(2 * i, 2), 16)};
  }
  return bytes;
}

int64_t Scanner::labelled(std::string_view label) {
  expect(label);
  return integer();
}

Dims Scanner::dims(std::string_view open, std::string_view close) {
  return list<Dims>(open, close, [&] { return integer(); });
}

bool Scanner::at_symbolic_size() {
  const std::string_view ahead =
      rest_.substr(std::min(rest_.find_first_not_of("0123456789+-*/() "), rest_.size()));
  return ahead.size() > 1 && ahead[0] == 's' && is_digit(ahead[1]);
}

Size Scanner::symbol() {
  const std::string_view name = word();
  if (name.size() < 2 || name[0] != 's' || !is_digit(name[1])) {
    fail("expected a size, found " + excerpt(name));
  }
  const int index = number<int>(name.substr(1));
  if (index >= std::ssize(SizeScope::values())) {
    fail(concat("there is no symbol ", name));
  }
  if (std::ranges::count(symbols_, index) == 0) {
    symbols_.push_back(index);
  }
  return Size::symbol(index);
}

Size Scanner::factor(int depth) {
  if (is_digit(peek())) {
    return number<int64_t>(word("."));
  }
  if (!accept("(")) {
    return symbol();
  }
  if (depth >= kMostParentheses) {
    fail("a size nests too deeply");
  }
  Size inner = sum(depth + 1);
  if (accept("//")) {
    const Size divisor = sum(depth + 1);
    if (divisor == 0) {
      fail("a size is divided by zero");
    }
    inner = floor_divide(inner, divisor);
  }
  expect(")");
  return inner;
}

Size Scanner::product(int depth) {
  Size result = factor(depth);
  while (accept("*")) {
    result *= factor(depth);
  }
  return result;
}

Size Scanner::sum(int depth) {
  Size result = accept("-") ? -product(depth) : product(depth);
  while (peek() == '+' || peek() == '-') {
    const bool subtracts = accept("-") || !accept("+");
    result += subtracts ? -product(depth) : product(depth);
  }
  return result;
}

Size Scanner::size() {
  try {
    return sum(0);
  } catch (const InternalError&) {
    fail("a size is too large or too intricate");
  }
}

Sizes Scanner::sizes(std::string_view open, std::string_view close) {
  return list<Sizes>(open, close, [&] { return size(); });
}

Guard Scanner::guard() {
  const Size left = size();
  if (accept("==")) {
    return {Guard::Kind::Zero, left - size()};
  }
  if (accept("!=")) {
    return {Guard::Kind::NonZero, left - size()};
  }
  if (accept("<=")) {
    return {Guard::Kind::NonNegative, size() - left};
  }
  expect(">=");
  return {Guard::Kind::NonNegative, left - size()};
}

Type Scanner::type() {
  const std::string_view name = word();
  const std::optional<DType> dtype = dtype_named(name);
  if (!dtype) {
    fail("unknown dtype " + excerpt(name));
  }
  Type type = Type::contiguous(*dtype, sizes());
  if (peek() == '{') {
    type.strides = sizes("{", "}");
  }
  if (accept("on")) {
    type.device = device();
  }
  return type;
}

Device Scanner::device() {
  const std::string name(word(":"));
  try {
    return c10::Device(name);
  } catch (const c10::Error&) {
    fail("unknown device " + excerpt(name));
  }
}

}  // namespace stoker::ir
