#include "export/loaded_generator.h"

#include <ATen/CPUGeneratorImpl.h>

#include <limits>
#include <stdexcept>

#include "runtime/aten_types.h"
#include "support/check.h"

namespace stoker::exporting {

LoadedGenerator::LoadedGenerator(const Package& package, size_t index)
    : scratch_(at::detail::createCPUGenerator()), consumed_(package.streams[index].consumed) {
  const std::span bytes = package.streams[index].state.bytes;
  state_ = runtime::borrow_tensor(bytes.data(),
                                  ir::Type::contiguous(ir::DType::U8, {std::ssize(bytes)}));
  try {
    scratch_.set_state(state_);
  } catch (const c10::Error& error) {
    throw std::invalid_argument(
        concat("its generator's state is not valid: ", error.what_without_backtrace()));
  }
  if (const ir::Type& type = package.stream_type(index); type.dtype == ir::DType::I64) {
    seeds_.resize(type.numel());
  }
}

void* LoadedGenerator::input() {
  if (seeds_.empty()) {
    return state_.mutable_data_ptr();
  }
  draw_seeds(std::ssize(seeds_));
  return seeds_.data();
}

void LoadedGenerator::commit() {
  if (!seeds_.empty()) {
    draw_seeds(consumed_);
    state_.copy_(scratch_.get_state());
  }
}

void LoadedGenerator::draw_seeds(int64_t count) {
  scratch_.set_state(state_);
  for (int64_t& seed : std::span(seeds_).first(count)) {
    seed = static_cast<int64_t>(scratch_.get<at::CPUGeneratorImpl>()->random64() &
                                std::numeric_limits<int64_t>::max());
  }
}

}  // namespace stoker::exporting
