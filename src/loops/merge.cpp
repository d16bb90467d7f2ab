#include "loops/merge.h"

#include <algorithm>
#include <numeric>

#include "loops/loop_nest.h"
#include "loops/sizes.h"

namespace stoker::loops {
namespace {

/// In steps. A loop that moves further keeps its operands or its results alive for too long.
constexpr int32_t kFarthestMove = 24;
/// Beyond these a kernel spills registers and is slow to build.
constexpr int kMostCost = 150;
constexpr size_t kMostAccesses = 28;
/// Merging scalar work saves only a call, so it stops before kernels become too specific to be
/// reused.
constexpr int kMostScalarCost = 40;

bool has_ordered_scatter(const Step& step) {
  return std::ranges::any_of(step.accesses, [](const Access& access) {
    return access.mode == Access::Mode::Scatter && access.combine == ir::Combine::Assign;
  });
}

/// Splits axes until two loops with equally many points have the same extents.
bool unify_extents(Step& a, Step& b) {
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.extents[axis] == b.extents[axis]) {
      continue;
    }
    if (const auto inner = ir::exact_quotient(a.extents[axis], b.extents[axis])) {
      split_axis(a, axis, *inner);
    } else if (const auto other = ir::exact_quotient(b.extents[axis], a.extents[axis])) {
      split_axis(b, axis, *other);
    } else {
      return false;
    }
  }
  return true;
}

/// Strides that say which axes of two loops correspond, if merging them would save a pass over some
/// buffer.
std::optional<std::pair<ir::Sizes, ir::Sizes>> find_link(const Step& first, const Step& second) {
  std::optional<std::pair<ir::Sizes, ir::Sizes>> link;
  for (const Access& a : first.accesses) {
    for (const Access& b : second.accesses) {
      if (a.buffer != b.buffer || a.buffer == kNoBuffer) {
        continue;
      }
      const bool sweep = a.map.is_full() && b.map.is_full();
      if (sweep && (a.writes() || b.writes())) {
        return std::pair(a.map.strides, b.map.strides);
      }
      if (sweep && a.map.offset == b.map.offset) {
        link = {a.map.strides, b.map.strides};
      } else if (!link && a.map.is_indirect() && b.map.is_indirect() &&
                 first.extents == second.extents) {
        const ir::Sizes as_they_are(first.extents.size(), 0);
        link = {as_they_are, as_they_are};
      }
    }
  }
  return link;
}

bool can_interleave(const Step& first, const Step& second) {
  for (const Access& a : first.accesses) {
    for (const Access& b : second.accesses) {
      if (a.buffer == b.buffer && (a.writes() || b.writes()) && !in_lockstep(a, b) &&
          !disjoint(a, b, first.extents)) {
        return false;
      }
    }
  }
  return true;
}

std::optional<Step> merged(const Step& first, const Step& second) {
  if (first.points() != second.points() || has_ordered_scatter(first) ||
      has_ordered_scatter(second)) {
    return std::nullopt;
  }
  const auto link = find_link(first, second);
  if (!link) {
    return std::nullopt;
  }
  Step a = first;
  Step b = second;
  sort_axes(a, estimates(link->first));
  sort_axes(b, estimates(link->second));
  if (!unify_extents(a, b) || !can_interleave(a, b)) {
    return std::nullopt;
  }
  append_loop(a, b);
  if (cost_of(*a.loop()) > (a.rank() == 0 ? kMostScalarCost : kMostCost) ||
      a.accesses.size() > kMostAccesses) {
    return std::nullopt;
  }
  return a;
}

/// Steps keep their slots; a merged loop takes the slot of one of its parts.
class Merger {
 public:
  Merger(LoweredGraph& lowered, bool (*can_run)(const Step&))
      : can_run_(can_run),
        buffers_(lowered.buffers),
        steps_(lowered.steps),
        first_safe_(lowered.first_safe_step()),
        dependencies_(lowered),
        moved_to_(steps_.size()),
        last_sweep_(lowered.buffers.size(), -1),
        first_writer_(lowered.buffers.size(), -1),
        new_contents_(lowered.buffers.size(), kNoBuffer) {
    std::iota(moved_to_.begin(), moved_to_.end(), 0);
    for (auto at = static_cast<int32_t>(steps_.size()); at-- > 0;) {
      for (const Access& access : steps_[at].accesses) {
        if (access.writes() && access.buffer != kNoBuffer) {
          first_writer_[access.buffer] = at;
        }
      }
    }
    for (const Step& commit : lowered.commits) {
      new_contents_[commit.accesses.back().buffer] = commit.accesses.front().buffer;
    }
  }

  void run() {
    for (int32_t at = 0; at < std::ssize(steps_); ++at) {
      if (steps_[at].loop() == nullptr) {
        continue;
      }
      for (const int32_t candidate : candidates(at)) {
        const auto [first, second] = std::minmax({slot(candidate), slot(at)});
        if (first != second && steps_[first].loop() != nullptr) {
          try_merge(first, second);
        }
      }
    }
  }

 private:
  int32_t slot(int32_t step) {
    while (moved_to_[step] != step) {
      step = moved_to_[step] = moved_to_[moved_to_[step]];
    }
    return step;
  }

  /// The dependencies of this step, latest first, and then the last step to pass over what it
  /// reads.
  Dependencies::Steps candidates(int32_t at) {
    Dependencies::Steps found = dependencies_.before[at];
    std::ranges::sort(found, std::greater<>(), [&](int32_t step) { return slot(step); });
    for (const Access& access : steps_[at].accesses) {
      if (access.buffer != kNoBuffer && !access.writes() &&
          (access.map.is_full() || access.map.is_indirect()) && steps_[at].rank() > 0) {
        if (const int32_t sibling = std::exchange(last_sweep_[access.buffer], at); sibling >= 0) {
          found.push_back(sibling);
        }
      }
    }
    return found;
  }

  /// Such a loop can be delayed at no cost in memory.
  bool frees_less_than_it_fills(const Step& step) const {
    int64_t filled = 0;
    for (const Access& access : step.accesses) {
      if (access.writes()) {
        filled += estimate(buffers_[access.buffer].bytes);
      } else if (access.map.is_full() && access.buffer != kNoBuffer &&
                 buffers_[access.buffer].home == Buffer::Home::Arena) {
        filled -= estimate(buffers_[access.buffer].bytes);
      }
    }
    return filled >= 0;
  }

  /// Whether `first`, in the slot of `second`, would gather from an input whose new contents are
  /// begun by then. Those could then not be computed in the input's own memory.
  bool would_gather_too_late(int32_t first, int32_t second) {
    return std::ranges::any_of(steps_[first].accesses, [&](const Access& access) {
      if (!access.map.is_indirect() || access.buffer == kNoBuffer ||
          new_contents_[access.buffer] == kNoBuffer) {
        return false;
      }
      const int32_t writer = first_writer_[new_contents_[access.buffer]];
      return writer >= 0 && first < slot(writer) && slot(writer) <= second;
    });
  }

  void try_merge(int32_t first, int32_t second) {
    const bool is_near = second - first <= kFarthestMove;
    if (!is_near && !frees_less_than_it_fills(steps_[first])) {
      return;
    }
    const auto none_between = [&](const Dependencies::Steps& steps) {
      return std::ranges::none_of(steps,
                                  [&](int32_t s) { return first < slot(s) && slot(s) < second; });
    };
    const bool can_sink =
        none_between(dependencies_.after[first]) && !would_gather_too_late(first, second);
    // Ahead of a step that can fail, a loop could no longer write to an input.
    const bool can_hoist = is_near && none_between(dependencies_.before[second]) &&
                           (first < first_safe_) == (second < first_safe_);
    if (!can_sink && !can_hoist) {
      return;
    }
    std::optional<Step> both = merged(steps_[first], steps_[second]);
    if (!both || (can_run_ != nullptr && !can_run_(*both))) {
      return;
    }
    const auto [kept, left] = can_sink ? std::pair(second, first) : std::pair(first, second);
    steps_[kept] = std::move(*both);
    steps_[left] = {};
    moved_to_[left] = kept;
    dependencies_.before[kept].append(dependencies_.before[left]);
    dependencies_.after[kept].append(dependencies_.after[left]);
  }

  bool (*can_run_)(const Step&);
  const std::vector<Buffer>& buffers_;
  std::vector<Step>& steps_;
  int32_t first_safe_;
  Dependencies dependencies_;
  std::vector<int32_t> moved_to_;
  /// By buffer.
  std::vector<int32_t> last_sweep_;
  std::vector<int32_t> first_writer_;
  std::vector<BufferId> new_contents_;
};

void drop_dead_stores(LoweredGraph& lowered) {
  std::vector<bool> is_read(lowered.buffers.size());
  const auto note_reads = [&](const Step& step) {
    for (const Access& access : step.accesses) {
      if (access.buffer != kNoBuffer && !access.writes()) {
        is_read[access.buffer] = true;
      }
    }
  };
  std::ranges::for_each(lowered.commits, note_reads);
  for (auto step = lowered.steps.rbegin(); step != lowered.steps.rend(); ++step) {
    if (step->loop() != nullptr) {
      for (Access& access : step->accesses) {
        if (access.writes() && !is_read[access.buffer] &&
            lowered.buffers[access.buffer].home == Buffer::Home::Arena) {
          access.mode = Access::Mode::Read;  // Which no instruction uses.
        }
      }
      prune(*step);
    }
    note_reads(*step);
  }
  std::erase_if(lowered.steps, [](Step& step) { return step.loop() && step.accesses.empty(); });
}

}  // namespace

void merge_loops(LoweredGraph& lowered, bool (*can_run)(const Step&)) {
  Merger(lowered, can_run).run();
  drop_dead_stores(lowered);
}

}  // namespace stoker::loops
