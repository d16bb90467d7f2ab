#include "loops/window.h"

#include <algorithm>

#include "loops/loop_nest.h"
#include "loops/sizes.h"

namespace stoker::loops {
namespace {

bool varies_along_rows(const Step& step, Register r) {
  if (r == kNoRegister) {
    return false;
  }
  const Instruction& instruction = step.loop()->body[r];
  if (instruction.access < 0) {
    return instruction.kind != Instruction::Kind::Constant;
  }
  const IndexMap& map = step.accesses[instruction.access].map;
  return map.strides.back() != 0 || varies_along_rows(step, map.index);
}

/// Whether all that it writes is whole rows of a table, which has many more.
bool scatters_few_rows(const Step& step) {
  // A smaller table stays in the cache from step to step.
  constexpr int64_t kLeastElements = int64_t{1} << 16;
  if (step.loop() == nullptr || step.rank() < 2 ||
      std::ranges::count_if(step.accesses, &Access::writes) != 1) {
    return false;
  }
  const Access& write = step.accesses.back();
  const IndexMap& map = write.map;
  const int64_t elements = estimate(map.index_count * map.index_stride);
  return write.mode == Access::Mode::Scatter && map.offset == 0 && map.strides.back() == 1 &&
         map.index_stride == step.extents.back() &&
         std::ranges::count(map.strides, ir::Size(0)) == step.rank() - 1 &&
         !varies_along_rows(step, map.index) &&
         std::ranges::count(step.accesses, write.buffer, &Access::buffer) == 1 &&
         elements >= kLeastElements &&
         (!step.extents.is_constant() || elements >= 2 * estimate(step.points()));
}

void add_window(Step& step) {
  Access write = step.accesses.back();
  step.accesses.pop_back();
  for (Access& read : step.accesses) {
    read.map.strides.insert(read.map.strides.begin(), 0);
  }
  step.extents.insert(step.extents.begin(), write.map.index_count);

  const auto position = [&](ir::Size offset, ir::Size stride) {
    IndexMap map{offset, ir::Sizes(step.extents.size(), 0)};
    map.strides[0] = stride;
    return append(step, {.kind = Instruction::Kind::Position, .dtype = ir::DType::I64},
                  {.map = std::move(map)});
  };
  const auto compute = [&](ir::Op op, Register a, Register b) {
    return append(step, {Instruction::Kind::Compute, ir::DType::I64, op, {a, b, kNoRegister}});
  };
  Register& index = write.map.index;
  index = compute(ir::Op::Min, index, position(write.map.index_count - 1, 0));
  index = compute(ir::Op::Max, index, position(0, 0));
  index = compute(ir::Op::Sub, index, position(0, 1));
  write.map.strides.insert(write.map.strides.begin(), write.map.index_stride);
  write.map.index_count = 1;
  step.accesses.push_back(std::move(write));
  step.loop()->has_window = true;
}

}  // namespace

void window_scatters(LoweredGraph& lowered) {
  for (Step& step : lowered.steps) {
    if (scatters_few_rows(step)) {
      add_window(step);
    }
  }
}

}  // namespace stoker::loops
