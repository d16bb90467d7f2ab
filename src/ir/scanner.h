#pragma once

#include <stoker/ir/type.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ir/shape_env.h"

namespace stoker::ir {

/// Cuts IR text into tokens on demand. Blanks and `#` comments are skipped; the end of a line is
/// the token "\n". Whatever is missing or malformed throws `std::invalid_argument` with the line.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  [[noreturn]] void fail(std::string_view fault) const;

  /// The next character, or 0 at the end.
  char peek();
  bool at_end();
  /// Consumes punctuation or a whole word, if it is next.
  bool accept(std::string_view token);
  void expect(std::string_view token);

  /// A run of letters, digits, underscores and the characters of `also`.
  std::string_view word(std::string_view also = "");
  int64_t integer();
  double real();
  /// Whether the next number has no point and no exponent.
  bool at_integer();
  std::string quoted();
  /// Quoted pairs of hexadecimal digits.
  std::vector<std::byte> hexadecimal();
  /// The integer after the word `label`.
  int64_t labelled(std::string_view label);
  Dims dims(std::string_view open = "[", std::string_view close = "]");
  /// Whether an expression with a symbol in it is next.
  bool at_symbolic_size();
  /// Integers and symbols with `+`, `-`, `*` and parentheses, where `(a // b)` rounds down. The
  /// symbols are those of the current `SizeScope`.
  Size size();
  Sizes sizes(std::string_view open = "[", std::string_view close = "]");
  /// Two sizes with `==`, `!=`, `>=` or `<=` between them.
  Guard guard();
  /// Those that it has read, in the order in which they first came.
  const std::vector<int>& symbols() const { return symbols_; }
  /// Not yet checked against the rules of the IR.
  Type type();
  Device device();

  /// Items with commas between them.
  template <class Items, class Read>
  Items list(std::string_view open, std::string_view close, Read read) {
    Items items;
    expect(open);
    while (!accept(close)) {
      if (!items.empty()) {
        expect(",");
      }
      items.push_back(read());
    }
    return items;
  }

 private:
  std::string_view next_word(std::string_view also);
  template <class T, class... Format>
  T number(std::string_view text, Format... format) const;
  Size sum(int depth);
  Size product(int depth);
  Size factor(int depth);
  Size symbol();

  std::string_view rest_;
  int64_t line_ = 1;
  std::vector<int> symbols_;
};

}  // namespace stoker::ir
