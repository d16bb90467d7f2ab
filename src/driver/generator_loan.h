#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "runtime/generator_state.h"

namespace stoker::driver {

/// Turns generators into a graph's inputs for one run. Unless it is committed, they end as they
/// began.
///
/// Other threads may go on drawing. While a graph has a generator's state, the generator holds an
/// unrelated one, so that no number is drawn twice. If it has moved by the end, it stays there.
class GeneratorLoan {
 public:
  struct Lent {
    runtime::GeneratorState before;
    /// What the loan left in the generator.
    runtime::GeneratorState left;
    /// The state that the graph takes and writes.
    at::Tensor input;

    /// The state that the run leads to from `before`, whatever other threads have drawn.
    runtime::GeneratorState after() const;
  };

  explicit GeneratorLoan(std::span<const at::Generator> generators);
  GeneratorLoan(const GeneratorLoan&) = delete;
  GeneratorLoan& operator=(const GeneratorLoan&) = delete;
  ~GeneratorLoan();

  std::span<void* const> inputs() const { return inputs_; }
  void commit();

  /// Takes what the last loan that this thread committed had lent, by generator.
  static std::vector<Lent> take_last();

 private:
  static Lent borrow(at::Generator generator);

  std::span<const at::Generator> generators_;
  std::vector<Lent> lent_;
  c10::SmallVector<void*, 1> inputs_;
  bool committed_ = false;
};

at::Tensor get_state(at::Generator generator);

}  // namespace stoker::driver
