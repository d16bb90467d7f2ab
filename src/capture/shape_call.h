#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "capture/size_tracker.h"
#include "ir/traits.h"

namespace stoker::capture {

/// An op that has just run without error, as its shape rule sees it. Arguments go by their names in
/// the schema. Comparing their sizes leaves guards: see Note [Sizes].
class ShapeCall {
 public:
  /// `arguments` refer to `operands`, and `results` are the tensors that the op gave.
  ShapeCall(const c10::FunctionSchema& schema, const ir::Argument::List& arguments,
            std::span<Region> operands, std::span<const at::Tensor> results, SizeTracker& tracker,
            const ir::Origin& origin)
      : schema_(schema),
        arguments_(arguments),
        operands_(operands),
        results_(results),
        tracker_(tracker),
        origin_(origin) {}

  std::string_view name() const { return ir::short_name(schema_.name()); }
  /// Whether the schema has such an argument, and it is not None.
  bool has(std::string_view name) const;
  Region& region(std::string_view name);
  ir::Sizes& sizes(std::string_view name) { return region(name).type.sizes; }
  /// The sizes of each tensor in a list. None leaves no entry.
  std::vector<ir::Sizes*> sizes_in(std::string_view name);
  /// The same for all tensor arguments but `out=` ones.
  std::vector<ir::Sizes*> sizes_of_inputs();
  /// Of a list of optional tensors. None is null.
  std::vector<Region*> items(std::string_view name);

  /// Whether it is an integer, a size, or a list of those.
  bool has_integers(std::string_view name) const;
  /// Empty for a float. A run-time scalar is a size only if it was made from one.
  std::optional<ir::Size> integral(std::string_view name) const;
  ir::Size size(std::string_view name) const { return integral(name).value(); }
  /// A single integer, and a list of one, stand for `count` equal ones if that is given.
  ir::Sizes list(std::string_view name, std::optional<size_t> count = std::nullopt) const;
  bool flag(std::string_view name) const;
  /// Counts from the end if it is negative.
  int64_t axis(std::string_view name, int64_t rank) const;

  size_t results() const { return results_.size(); }
  /// Whether this one of the op's returns is among the results, and not undefined.
  bool gives(size_t position) const;
  /// As the kernel made it.
  ir::Dims real_sizes(size_t result) const { return ir::Dims(results_[result].sizes()); }
  const at::Tensor& real_result(size_t result) const { return results_[result]; }

  /// The op needs the two to be equal.
  void unify(ir::Size& a, ir::Size& b) { tracker_.unify(a, b); }
  /// Returns false, and leaves no guard, if their hints differ.
  bool unify(ir::Sizes& a, ir::Sizes& b);
  /// A size that the op found in its operands' values.
  ir::Size count(int64_t value);
  /// The symbols that `count` has made.
  const std::vector<int>& defined() const { return defined_; }
  c10::SymInt to_sym_int(ir::Size size) const { return tracker_.to_sym_int(size); }
  ir::Size to_size(const c10::SymInt& size) const;

  /// By operand: the sizes that run-time scalars were made from.
  std::vector<std::pair<int, ir::Size>> scalars;
  std::span<const ir::Return> returns;

 private:
  const ir::Argument* find(std::string_view name) const;
  const ir::Argument& get(std::string_view name) const;

  const c10::FunctionSchema& schema_;
  const ir::Argument::List& arguments_;
  std::span<Region> operands_;
  std::span<const at::Tensor> results_;
  SizeTracker& tracker_;
  const ir::Origin& origin_;
  std::vector<int> defined_;
};

}  // namespace stoker::capture
