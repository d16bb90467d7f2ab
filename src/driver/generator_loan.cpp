#include "driver/generator_loan.h"

#include <c10/util/hash.h>

#include <mutex>
#include <utility>

namespace stoker::driver {
namespace {

using runtime::GeneratorState;

/// A state whose numbers have nothing to do with those of `state`, but whose seed reads the same.
GeneratorState scrambled(const GeneratorState& state) {
  GeneratorState other{.engine = state.engine};
  const uint64_t position = (uint64_t{state.engine.next_} + 1) << 32;
  for (uint32_t& word : other.engine.state_) {
    word = static_cast<uint32_t>(c10::twang_mix64(position | word));
  }
  return other;
}

thread_local std::vector<GeneratorLoan::Lent> last_lent;

}  // namespace

at::Tensor get_state(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

GeneratorState GeneratorLoan::Lent::after() const {
  at::Generator scratch = at::detail::createCPUGenerator();
  scratch.set_state(input);
  return GeneratorState::of(scratch);
}

std::vector<GeneratorLoan::Lent> GeneratorLoan::take_last() { return std::exchange(last_lent, {}); }

GeneratorLoan::GeneratorLoan(std::span<const at::Generator> generators) : generators_(generators) {
  for (const at::Generator& generator : generators) {
    lent_.push_back(borrow(generator));
    inputs_.push_back(lent_.back().input.mutable_data_ptr());
  }
}

GeneratorLoan::Lent GeneratorLoan::borrow(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  const GeneratorState before = GeneratorState::of(generator);
  Lent lent{.before = before, .left = scrambled(before), .input = generator.get_state()};
  lent.left.install(generator);
  return lent;
}

void GeneratorLoan::commit() {
  committed_ = true;
  for (size_t i = 0; i < generators_.size(); ++i) {
    at::Generator generator = generators_[i];
    const std::scoped_lock lock(generator.mutex());
    if (GeneratorState::of(generator) == lent_[i].left) {
      generator.set_state(lent_[i].input);
    }
  }
}

GeneratorLoan::~GeneratorLoan() {
  if (committed_) {
    last_lent = std::move(lent_);
    return;
  }
  for (size_t i = 0; i < lent_.size(); ++i) {
    runtime::compare_and_set(generators_[i], lent_[i].left, lent_[i].before);
  }
}

}  // namespace stoker::driver
