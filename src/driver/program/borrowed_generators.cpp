#include "driver/program/borrowed_generators.h"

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

thread_local std::vector<BorrowedGenerators::Borrowed> last_borrowed;

}  // namespace

at::Tensor get_state(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

GeneratorState BorrowedGenerators::Borrowed::after() const {
  at::Generator scratch = at::detail::createCPUGenerator();
  scratch.set_state(input);
  return GeneratorState::of(scratch);
}

std::vector<BorrowedGenerators::Borrowed> BorrowedGenerators::take_last() {
  return std::exchange(last_borrowed, {});
}

BorrowedGenerators::BorrowedGenerators(std::span<const at::Generator> generators)
    : generators_(generators) {
  for (const at::Generator& generator : generators) {
    borrowed_.push_back(borrow(generator));
    inputs_.push_back(borrowed_.back().input.mutable_data_ptr());
  }
}

BorrowedGenerators::Borrowed BorrowedGenerators::borrow(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  const GeneratorState before = GeneratorState::of(generator);
  Borrowed borrowed{.before = before, .left = scrambled(before), .input = generator.get_state()};
  borrowed.left.install(generator);
  return borrowed;
}

void BorrowedGenerators::commit() {
  committed_ = true;
  for (size_t i = 0; i < generators_.size(); ++i) {
    at::Generator generator = generators_[i];
    const std::scoped_lock lock(generator.mutex());
    if (GeneratorState::of(generator) == borrowed_[i].left) {
      generator.set_state(borrowed_[i].input);
    }
  }
}

BorrowedGenerators::~BorrowedGenerators() {
  if (committed_) {
    last_borrowed = std::move(borrowed_);
    return;
  }
  for (size_t i = 0; i < borrowed_.size(); ++i) {
    runtime::compare_and_set(generators_[i], borrowed_[i].left, borrowed_[i].before);
  }
}

}  // namespace stoker::driver
