#include "loops/loop_nest.h"

#include <algorithm>
#include <numeric>

#include "loops/sizes.h"

namespace stoker::loops {
namespace {

template <class T>
int32_t find_or_append(std::vector<T>& items, const T& item) {
  const auto position = static_cast<int32_t>(std::ranges::find(items, item) - items.begin());
  if (position == std::ssize(items)) {
    items.push_back(item);
  }
  return position;
}

std::vector<bool> needed_registers(const Step& step) {
  const std::vector<Instruction>& body = step.loop()->body;
  std::vector<bool> needed(body.size());
  const auto need = [&](Register r) {
    if (r != kNoRegister) {
      needed[r] = true;
    }
  };
  for (const Access& access : step.accesses) {
    if (access.writes()) {
      need(access.value);
      need(access.map.index);
    }
  }
  for (auto r = std::ssize(body) - 1; r >= 0; --r) {
    if (needed[r]) {
      std::ranges::for_each(body[r].operands, need);
      need(body[r].access < 0 ? kNoRegister : step.accesses[body[r].access].map.index);
    }
  }
  return needed;
}

/// The relative cost of a point when `axis` is vectorised. Beyond `kShortAxis` it depends on no
/// size, so that a new shape leads to the same kernel.
int64_t cost_as_inner(const Step& step, int axis) {
  int64_t cost = 0;
  for (const Access& access : step.accesses) {
    const int64_t stride = estimate(access.map.strides[axis]);
    const bool by_lane = stride > 1 || (stride == 0 && access.mode == Access::Mode::Scatter);
    const int64_t weight = access.writes() ? 3 : 2;
    cost += by_lane ? 6 * weight : (stride == 1 ? weight : 0);
  }
  return estimate(step.extents[axis]) <= kShortAxis ? 8 * (cost + 8) : cost;
}

}  // namespace

Register append(Step& step, const Instruction& instruction) {
  return find_or_append(step.loop()->body, instruction);
}

Register append(Step& step, Instruction instruction, const Access& access) {
  instruction.access = find_or_append(step.accesses, access);
  return append(step, instruction);
}

void append_loop(Step& step, const Step& source) {
  const std::vector<bool> needed = needed_registers(source);
  std::vector<Register> renamed;
  const auto rename = [&](Register& r) { r = r == kNoRegister ? r : renamed[r]; };
  const auto copy_in = [&](Instruction instruction) {
    std::ranges::for_each(instruction.operands, rename);
    if (instruction.access < 0) {
      return append(step, instruction);
    }
    Access read = source.accesses[instruction.access];
    rename(read.map.index);
    const auto store = std::find_if(step.accesses.rbegin(), step.accesses.rend(), [&](auto& a) {
      return a.writes() && a.buffer == read.buffer && in_lockstep(a, read);
    });
    return store != step.accesses.rend() ? store->value : append(step, instruction, read);
  };
  for (const Instruction& instruction : source.loop()->body) {
    renamed.push_back(needed[renamed.size()] ? copy_in(instruction) : kNoRegister);
  }
  for (Access access : source.accesses) {
    if (access.writes()) {
      rename(access.value);
      rename(access.map.index);
      step.accesses.push_back(std::move(access));
    }
  }
  for (const ir::Origin* origin : source.origins) {
    step.add_origin(origin);
  }
}

void prune(Step& step) {
  // Copying also numbers reads in order of use and puts writes last, so equal loops look equal.
  Step copy{.extents = step.extents};
  append_loop(copy, step);
  step = std::move(copy);
}

void split_axis(Step& step, int axis, ir::Size inner) {
  step.extents[axis] /= inner;
  step.extents.insert(step.extents.begin() + axis + 1, inner);
  for (Access& access : step.accesses) {
    ir::Sizes& strides = access.map.strides;
    const ir::Size stride = strides[axis];
    strides.insert(strides.begin() + axis, stride * inner);
  }
}

void sort_axes(Step& step, const ir::Dims& weights) {
  ir::Dims order(step.extents.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t axis) { return std::pair(-weights[axis], axis); });

  // Each new axis is a run of old ones, and has the strides of the innermost.
  ir::Sizes extents;
  ir::Dims innermost;
  for (const int64_t axis : order) {
    const auto continues = [&](const Access& access) {
      const ir::Sizes& strides = access.map.strides;
      return strides[innermost.back()] == strides[axis] * step.extents[axis];
    };
    if (!extents.empty() && std::ranges::all_of(step.accesses, continues)) {
      extents.back() *= step.extents[axis];
      innermost.back() = axis;
    } else {
      extents.push_back(step.extents[axis]);
      innermost.push_back(axis);
    }
  }
  step.extents = extents;
  for (Access& access : step.accesses) {
    ir::Sizes strides;
    for (const int64_t axis : innermost) {
      strides.push_back(access.map.strides[axis]);
    }
    access.map.strides = strides;
  }
}

void choose_axis_order(Step& step) {
  if (step.rank() < 2) {
    return;
  }
  const auto memory_order = [&] {
    ir::Dims weights(step.extents.size(), 0);
    for (const Access& access : step.accesses) {
      // An index selects rows of memory, so the axes along which it varies should be outer loops.
      const IndexMap& map = access.map;
      for (int axis = 0; axis < step.rank(); ++axis) {
        weights[axis] += estimate(map.strides[axis] != 0 ? map.strides[axis] : map.index_stride);
      }
    }
    return weights;
  };
  sort_axes(step, memory_order());

  int inner = step.rank() - 1;
  for (int axis = inner - 1; axis >= 0; --axis) {
    inner = cost_as_inner(step, axis) < cost_as_inner(step, inner) ? axis : inner;
  }
  ir::Dims weights(step.extents.size(), 1);
  weights[inner] = 0;
  sort_axes(step, weights);
}

}  // namespace stoker::loops
