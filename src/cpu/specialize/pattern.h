#pragma once

// Patterns over the primitives that work on the rows of a large value, such as a softmax. They see
// through reshapes and plain copies, which keep the elements in their row-major order.
//
//   const Pattern x = capture(kInput);
//   match(graph, originals, exp(x - per_row(row_max(x))), value, columns);

#include <stoker/ir/graph.h>

#include <array>
#include <optional>
#include <vector>

namespace stoker::cpu {

struct Pattern {
  enum class Kind : uint8_t { Any, Capture, Constant, Op, RowReduction, PerRow, Either };

  Kind kind = Kind::Any;
  std::vector<Pattern> parts;
  ir::Op op = ir::Op::Empty;
  ir::Combine combine = ir::Combine::Assign;
  int slot = 0;
  double number = 0;
};

/// Every capture of one slot must find the same value, or a recomputation of it.
Pattern capture(int slot, Pattern pattern = {});
Pattern constant(double number);
/// The operands of a commutative op match in either order.
Pattern apply(ir::Op op, std::vector<Pattern> operands);
Pattern row_max(Pattern x);
Pattern row_sum(Pattern x);
/// One element for each row, broadcast along it.
Pattern per_row(Pattern x);
Pattern either(Pattern first, Pattern second);

inline Pattern operator-(Pattern a, Pattern b) {
  return apply(ir::Op::Sub, {std::move(a), std::move(b)});
}
inline Pattern operator*(Pattern a, Pattern b) {
  return apply(ir::Op::Mul, {std::move(a), std::move(b)});
}
inline Pattern exp(Pattern x) { return apply(ir::Op::Exp, {std::move(x)}); }

/// Tells the values that a backward pass computes again from different ones. See
/// Note [Recomputed nodes].
class Originals {
 public:
  explicit Originals(const ir::Graph& graph);

  /// The first value that is computed in the same way.
  ir::Value operator()(ir::Value value) const {
    return originals_.empty() ? value : originals_[value];
  }

 private:
  std::vector<ir::Value> originals_;
};

/// By slot. A slot of an alternative that was not taken is empty.
using Captures = std::array<std::optional<ir::Value>, 8>;

/// `columns` is the length of a row.
std::optional<Captures> match(const ir::Graph& graph, const Originals& originals,
                              const Pattern& pattern, ir::Value value, ir::Size columns);

/// The first value that has the elements of `value` in the same row-major order.
ir::Value unreshaped(const ir::Graph& graph, ir::Value value);
/// The same for `value` with its last two axes exchanged, if it is such a view.
std::optional<ir::Value> untransposed(const ir::Graph& graph, ir::Value value);
std::optional<double> real_constant(const ir::Graph& graph, ir::Value value);

}  // namespace stoker::cpu
