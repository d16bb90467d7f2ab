#include "loops/transpose.h"

#include <algorithm>

#include "loops/loop_nest.h"
#include "loops/sizes.h"

namespace stoker::loops {
namespace {

using Mode = Access::Mode;

/// The axis that an access is contiguous along, if that is not the last and squares would pay.
std::optional<int> crossing_axis(const Access& access, const Step& step) {
  const ir::Sizes& strides = access.map.strides;
  if (step.rank() < 2 || access.buffer == kNoBuffer || access.mode > Mode::Write ||
      !access.map.is_full() || ir::byte_size(access.dtype) < 4 || strides.back() == 1) {
    return std::nullopt;
  }
  const auto axis = static_cast<int>(std::ranges::find(strides, ir::Size(1)) - strides.begin());
  const bool pays = axis < step.rank() && std::min(estimate(step.extents[axis]),
                                                   estimate(step.extents.back())) > kShortAxis;
  return pays ? std::optional(axis) : std::nullopt;
}

Step copy_between(Access from, Access to, const Step& like) {
  Step copy{.extents = like.extents, .origins = like.origins};
  from.mode = Mode::Read;
  from.value = kNoRegister;
  to.mode = Mode::Write;
  to.value = append(copy, {.kind = Instruction::Kind::Load, .dtype = from.dtype}, from);
  copy.accesses.push_back(std::move(to));
  return copy;
}

/// A copy before or after the step would not see what the step does to the buffer meanwhile.
bool is_read_and_written(BufferId buffer, const Step& step) {
  const auto touches = [&](bool writes) {
    return std::ranges::any_of(step.accesses, [&](const Access& access) {
      return access.buffer == buffer && access.writes() == writes;
    });
  };
  return touches(false) && touches(true);
}

}  // namespace

std::optional<int> transposed_axis(const Step& step) {
  const bool is_copy = step.loop() != nullptr && step.loop()->body.size() == 1 &&
                       step.accesses.size() == 2 && step.accesses[1].mode == Mode::Write &&
                       step.accesses[0].buffer != step.accesses[1].buffer;
  return is_copy && step.rank() > 1 && step.accesses[1].map.strides.back() == 1
             ? crossing_axis(step.accesses[0], step)
             : std::nullopt;
}

void stage_transposes(LoweredGraph& lowered) {
  std::vector<Step> steps;
  for (Step& step : lowered.steps) {
    std::vector<Step> later;
    const bool may_stage = step.loop() != nullptr && !transposed_axis(step) && !step.has_window();
    for (Access& access : may_stage ? step.accesses : std::span<Access>()) {
      const std::optional<int> axis = crossing_axis(access, step);
      if (!axis || is_read_and_written(access.buffer, step) ||
          (access.writes() &&
           std::ranges::count(step.accesses, access.buffer, &Access::buffer) > 1)) {
        continue;
      }
      const ir::Type type = ir::Type::contiguous(access.dtype, step.extents);
      lowered.buffers.push_back({.bytes = type.bytes()});
      const Access original = access;
      access.buffer = static_cast<BufferId>(lowered.buffers.size() - 1);
      access.map = {.strides = type.strides};
      if (!access.writes()) {
        steps.push_back(copy_between(original, access, step));
        continue;
      }
      ir::Dims weights(step.extents.size(), 1);
      weights[*axis] = 0;
      sort_axes(later.emplace_back(copy_between(access, original, step)), weights);
    }
    steps.push_back(std::move(step));
    std::ranges::move(later, std::back_inserter(steps));
  }
  lowered.steps = std::move(steps);
}

}  // namespace stoker::loops
