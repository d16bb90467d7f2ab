#pragma once

// Note [Steps for any size]
// A step's *form* is its call, but for the integers of 2 or more among its sizes, strides, offsets
// and arguments. Once the ops of one form have been seen at a few sizes, the next miss adds steps
// whose integers are polynomials (Note [Sizes that the host computed]). Their symbols are numbered
// along the path, and each gets its value at the step that first has it.
//
// Such a step's results are laid out as its op's shape rule says, and it has that rule's guards, so
// it matches only calls that eager would accept. An op with no rule matches its own sizes alone,
// and runs on its own if those keep changing.

#include <memory>
#include <vector>

#include "deferral/op_tree.h"
#include "driver/host/size_pattern.h"

namespace stoker::deferral {

/// Finds formulas for the steps that one segment adds to the tree.
class Generalizer {
 public:
  /// `call` tells the present call of the function from others.
  Generalizer(Samples samples, uint64_t call)
      : samples_(std::move(samples)), call_(call), guesser_(1 + samples_.size()) {}

  /// Gives formulas to `step`, which describes the call `key` after the step `parent`. That is no
  /// earlier on the path than it was the last time. `values` gets those of new symbols.
  void generalize(Step& step, const OpKey& key, const Step& parent, ir::Dims& values);

 private:
  /// Leaves the samples that went on with an op of this form, and returns its integers in each.
  std::vector<std::vector<int64_t>> narrow_to(uint64_t form, int depth);
  void drop_sample(size_t index);
  void follow(const Step& step, ir::SymbolValues values);
  bool have_varied(std::span<const std::vector<int64_t>> integers,
                   std::span<const int64_t> present) const;

  Samples samples_;
  uint64_t call_;
  driver::SizeGuesser guesser_;
  /// The step that it has followed the path to.
  const Step* position_ = nullptr;
  /// By slot, as it was made or first used.
  std::vector<ir::Type> types_;
};

/// For a step with formulas, whose op has just given `results`: finds their layouts, and the guards
/// under which they have them. The caller has set up the segment's context.
void infer_results(Step& step, ir::SymbolValues values, c10::ArrayRef<c10::IValue> arguments,
                   c10::ArrayRef<c10::IValue> results);

}  // namespace stoker::deferral
