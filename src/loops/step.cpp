#include "loops/step.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "ir/recomputation.h"
#include "loops/sizes.h"

namespace stoker::loops {
namespace {

/// See Note [Recomputed nodes]. The first of a run of steps that recompute is a fence: it follows
/// the steps before it that fill the arena, and the rest of the run follows it.
void order_recomputation(const LoweredGraph& lowered, std::vector<Dependencies::Steps>& before) {
  const auto fills_arena = [&](const Access& access) {
    return access.writes() && access.buffer != kNoBuffer &&
           lowered.buffers[access.buffer].home == Buffer::Home::Arena;
  };
  Dependencies::Steps since_fence;
  int32_t fence = -1;
  for (int32_t at = 0; at < std::ssize(lowered.steps); ++at) {
    const Step& step = lowered.steps[at];
    if (std::ranges::none_of(step.origins, ir::is_recomputation)) {
      fence = -1;
    } else if (fence < 0) {
      fence = at;
      before[at] = std::exchange(since_fence, {});
    } else {
      before[at] = {fence};
    }
    if (std::ranges::any_of(step.accesses, fills_arena)) {
      since_fence.push_back(at);
    }
  }
}

}  // namespace

bool IndexMap::is_full() const {
  return !is_indirect() && std::ranges::count(strides, ir::Size(0)) == 0;
}

ir::Size IndexMap::span(const ir::Sizes& extents) const {
  ir::Size last = (index_count - 1) * index_stride;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    last += (extents[axis] - 1) * strides[axis];
  }
  return last + 1;
}

bool IndexMap::is_static() const {
  return offset.is_constant() && strides.is_constant() && index_stride.is_constant() &&
         index_count.is_constant();
}

bool Step::can_fail() const {
  const Routine* run = routine();
  return run != nullptr && (run->kind == Routine::Kind::Check || run->kind == Routine::Kind::Call);
}

ir::Size Step::points() const {
  return std::accumulate(extents.begin(), extents.end(), ir::Size(1), std::multiplies<>());
}

void Step::add_origin(const ir::Origin* origin) {
  if (origin != nullptr && std::ranges::find(origins, origin) == origins.end()) {
    origins.push_back(origin);
  }
}

int32_t LoweredGraph::first_safe_step() const {
  const auto last = std::find_if(steps.rbegin(), steps.rend(), std::mem_fn(&Step::can_fail));
  return static_cast<int32_t>(steps.rend() - last);
}

Dependencies::Dependencies(const LoweredGraph& lowered)
    : before(lowered.steps.size()), after(lowered.steps.size()) {
  struct History {
    int32_t writer = -1;
    Steps readers;
  };
  std::vector<History> histories(lowered.buffers.size());
  int32_t last_fallible = -1;
  order_recomputation(lowered, before);

  for (int32_t at = 0; at < std::ssize(lowered.steps); ++at) {
    const Step& step = lowered.steps[at];
    Steps& mine = before[at];
    if (step.can_fail()) {
      mine.push_back(std::exchange(last_fallible, at));
    }
    for (const Access& access : step.accesses) {
      if (access.buffer == kNoBuffer) {
        continue;
      }
      History& history = histories[access.buffer];
      mine.push_back(history.writer);
      if (!access.writes()) {
        history.readers.push_back(at);
        continue;
      }
      mine.append(history.readers);
      history = {at, {}};
      if (lowered.buffers[access.buffer].home == Buffer::Home::Input) {
        mine.push_back(last_fallible);
      }
    }
    std::ranges::sort(mine);
    mine.erase(std::unique(mine.begin(), mine.end()), mine.end());
    mine.erase(std::remove_if(mine.begin(), mine.end(), [&](int s) { return s < 0 || s == at; }),
               mine.end());
    for (const int32_t earlier : mine) {
      after[earlier].push_back(at);
    }
  }
}

bool in_lockstep(const Access& a, const Access& b) {
  const auto is_plain = [](const Access& x) { return x.mode <= Access::Mode::Write; };
  return is_plain(a) && is_plain(b) && a.dtype == b.dtype && a.map == b.map && a.map.is_full();
}

bool disjoint(const Access& a, const Access& b, const ir::Sizes& extents) {
  if (a.dtype != b.dtype || a.map.is_indirect() || b.map.is_indirect()) {
    return false;
  }
  if (ir::always_at_most(a.map.offset + a.map.span(extents), b.map.offset) ||
      ir::always_at_most(b.map.offset + b.map.span(extents), a.map.offset)) {
    return true;
  }
  // Otherwise they may be different columns of rows that are `pitch` apart.
  const auto columns = [&](const IndexMap& map, ir::Size pitch) {
    const ir::Size first = divide(map.offset, pitch).remainder;
    ir::Size end = first + 1;
    for (size_t axis = 0; axis < extents.size(); ++axis) {
      end += (extents[axis] - 1) * divide(map.strides[axis], pitch).remainder;
    }
    return std::pair(first, end);
  };
  return std::ranges::any_of(a.map.strides, [&](ir::Size pitch) {
    if (pitch == 0) {
      return false;
    }
    const auto [a_first, a_end] = columns(a.map, pitch);
    const auto [b_first, b_end] = columns(b.map, pitch);
    return (ir::always_at_most(a_end, b_first) && ir::always_at_most(b_end, pitch)) ||
           (ir::always_at_most(b_end, a_first) && ir::always_at_most(a_end, pitch));
  });
}

int cost_of(ir::Op op) {
  using enum ir::Op;
  if (op == Pow || op == Atan2 || op == Rem) {
    return 30;
  }
  if (op >= Exp && op <= Sigmoid) {
    return 12;
  }
  return op == Div || op == Sqrt ? 5 : 1;
}

int cost_of(const Loop& loop) {
  int cost = 0;
  for (const Instruction& instruction : loop.body) {
    cost += instruction.kind == Instruction::Kind::Constant ? 0 : cost_of(instruction.op);
  }
  return cost;
}

}  // namespace stoker::loops
