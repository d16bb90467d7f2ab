// A chain starts from the first unscheduled step, its seed, and grows through the successors of its
// members. The unscheduled dependencies of such a step either join too or run before the chain.

#include "cpu/schedule/chains.h"

#include <algorithm>
#include <queue>

#include "ir/polynomial.h"
#include "loops/postpone.h"

namespace stoker::cpu {
namespace {

/// How many unscheduled dependencies one step may bring forward. It keeps the search linear.
constexpr size_t kMostAncestors = 32;
/// In steps. A step further than this from all its dependencies was postponed on purpose.
constexpr int32_t kFarthestHoist = 24;
/// Below this a step loses nothing by being cut coarsely.
constexpr int64_t kSmallCycles = 10'000;
/// Every tile reads all of a chain's weights, and the chain's results stay live to its end, so a
/// chain stops adding weights at this many times the size of L2.
constexpr int64_t kSharedCaches = 6;

/// Most steps of a chain have the same rows, or a multiple, which is far quicker to see.
ir::Size common_units(ir::Size a, ir::Size b) {
  return ir::divides(a, b) ? a : ir::divides(b, a) ? b : ir::common_divisor(a, b);
}

class ChainFormer {
 public:
  ChainFormer(const loops::LoweredGraph& lowered, const Conditions& conditions)
      : lowered_(lowered),
        conditions_(conditions),
        dependencies_(lowered),
        nodes_(lowered.steps.size()),
        uses_(lowered.buffers.size()) {
    for (size_t at = 0; at < nodes_.size(); ++at) {
      nodes_[at].cuts = cuts_of(lowered.steps[at], lowered, conditions);
    }
  }

  std::vector<Chain> run() && {
    for (int32_t seed = 0; seed < std::ssize(nodes_); ++seed) {
      for (urgent_.push_back(seed); !urgent_.empty();) {
        const int32_t step = urgent_.back();
        urgent_.pop_back();
        if (is_ready(step)) {
          const Cut* cut = own_cut(step);
          cut != nullptr ? grow(step, *cut) : place_alone(step);
        }
      }
    }
    return std::move(chains_);
  }

 private:
  struct Node {
    Cuts cuts;
    bool placed = false;
    /// The last chain, by its seed, that the step directly depends on but could not join.
    int32_t follows = -1;
    int32_t refused_by = -1;
  };

  /// How the chain with this seed uses a buffer.
  struct Use {
    int32_t seed = -1;
    ir::Size period = 0;
    bool written = false;
  };

  /// What matters about a step, or a chain, when its tiles become coarser.
  struct Load {
    ir::Size units = 0;
    int64_t cycles = 0;
    int64_t widest_bytes = 0;
    int64_t shared_bytes = 0;
  };

  const Cut* own_cut(int32_t step) const {
    const Cuts& cuts = nodes_[step].cuts;
    return cuts.empty() || cuts.front().only_when_fused ? nullptr : &cuts.front();
  }

  bool is_ready(int32_t step) const {
    return !nodes_[step].placed && std::ranges::all_of(dependencies_.before[step],
                                                       [&](int32_t s) { return nodes_[s].placed; });
  }

  /// Such a step costs no memory by running early, while what it reads is still in the cache.
  bool writes_only_results(int32_t step) const {
    return std::ranges::all_of(lowered_.steps[step].accesses, [&](const loops::Access& access) {
      return !access.writes() ||
             (access.buffer != loops::kNoBuffer &&
              lowered_.buffers[access.buffer].home != loops::Buffer::Home::Arena);
    });
  }

  /// Running such a step early would occupy its result's memory all the way to its readers.
  bool can_wait(int32_t at) const {
    const loops::Step& step = lowered_.steps[at];
    const auto fills_arena = [&](const loops::Access& access) {
      return access.mode == loops::Access::Mode::Write && access.map.is_full() &&
             lowered_.buffers[access.buffer].home == loops::Buffer::Home::Arena;
    };
    return at - dependencies_.before[at].back() > kFarthestHoist &&
           (step.loop() != nullptr ? std::ranges::any_of(step.accesses, fills_arena)
                                   : gains_from_postponing(step, lowered_, conditions_.values));
  }

  void place_alone(int32_t step) {
    const Cut* cut = own_cut(step);
    chains_.push_back(cut != nullptr
                          ? Chain{{{step, *cut}}, lowered_.steps[step].extents[cut->axis]}
                          : Chain{{{step, {}}}});
    nodes_[step].placed = true;
  }

  void grow(int32_t seed, const Cut& cut) {
    seed_ = seed;
    open_ = {};
    load_ = {};
    join(seed, cut);
    while (!followers_.empty()) {
      const int32_t step = followers_.top();
      followers_.pop();
      if (!nodes_[step].placed && !can_wait(step) && !try_to_add(step)) {
        nodes_[step].refused_by = seed_;
        if (writes_only_results(step)) {
          urgent_.push_back(step);
        }
      }
    }
    open_.units = load_.units;
    chains_.push_back(std::move(open_));
  }

  Load load_of(int32_t at, const Cut& cut) const {
    const loops::Step& step = lowered_.steps[at];
    Load load{step.extents[cut.axis], cycles_of(step, conditions_)};
    for (size_t i = 0; i < step.accesses.size(); ++i) {
      const loops::Access& access = step.accesses[i];
      if (cut.periods[i] != 0) {
        load.widest_bytes = std::max(load.widest_bytes, cut.periods[i].at(conditions_.values));
      } else if (step.is_product() && uses_[access.buffer].seed != seed_) {
        load.shared_bytes += bytes_of(access, step, conditions_.values);
      }
    }
    return load;
  }

  bool tolerates(const Load& load, ir::Size common) const {
    if (common == load.units) {
      return true;
    }
    const int64_t units = common.at(conditions_.values);
    return units > 1 && (load.cycles < kSmallCycles ||
                         (is_balanced(units, conditions_.threads) &&
                          load.widest_bytes / units <= conditions_.target.l2_bytes));
  }

  bool can_join(int32_t at, const Cut& cut) const {
    const loops::Step& step = lowered_.steps[at];
    for (size_t i = 0; i < step.accesses.size(); ++i) {
      const loops::Access& access = step.accesses[i];
      if (access.buffer == loops::kNoBuffer || uses_[access.buffer].seed != seed_) {
        continue;
      }
      const Use& use = uses_[access.buffer];
      if ((use.written || access.writes()) && (use.period == 0 || use.period != cut.periods[i])) {
        return false;
      }
    }
    const Load load = load_of(at, cut);
    const int64_t l2 = conditions_.target.l2_bytes;
    if (load.shared_bytes > l2 / 8 && load_.shared_bytes > kSharedCaches * l2) {
      return false;
    }
    const ir::Size units = common_units(load.units, load_.units);
    return tolerates(load, units) && tolerates(load_, units);
  }

  const Cut* joining_cut(int32_t step) const {
    const Cuts& cuts = nodes_[step].cuts;
    const auto* cut = std::ranges::find_if(cuts, [&](const Cut& c) { return can_join(step, c); });
    return cut == cuts.end() ? nullptr : cut;
  }

  void join(int32_t at, const Cut& cut) {
    const Load load = load_of(at, cut);
    load_ = {common_units(load_.units, load.units), load_.cycles + load.cycles,
             std::max(load_.widest_bytes, load.widest_bytes),
             load_.shared_bytes + load.shared_bytes};
    const loops::Step& step = lowered_.steps[at];
    for (size_t i = 0; i < step.accesses.size(); ++i) {
      const loops::Access& access = step.accesses[i];
      if (access.buffer == loops::kNoBuffer) {
        continue;
      }
      Use& use = uses_[access.buffer];
      if (use.seed != seed_) {
        use = {seed_, cut.periods[i]};
      }
      use.period = use.period == cut.periods[i] ? use.period : ir::Size(0);
      use.written |= access.writes();
    }
    open_.members.push_back({at, cut});
    nodes_[at].placed = true;
    for (const int32_t next : dependencies_.after[at]) {
      if (std::exchange(nodes_[next].follows, seed_) != seed_) {
        followers_.push(next);
      }
    }
  }

  /// `step` and its unscheduled dependencies, in order. Empty if they are too many, or if one must
  /// wait for the end of the chain.
  std::vector<int32_t> waiting_steps(int32_t step) const {
    std::vector<int32_t> found{step};
    for (size_t next = 0; next < found.size(); ++next) {
      for (const int32_t earlier : dependencies_.before[found[next]]) {
        if (nodes_[earlier].placed || std::ranges::find(found, earlier) != found.end()) {
          continue;
        }
        if (nodes_[earlier].refused_by == seed_ || found.size() > kMostAncestors) {
          return {};
        }
        found.push_back(earlier);
      }
    }
    std::ranges::sort(found);
    return found;
  }

  /// Whether `second` could follow `first` tile by tile.
  bool feeds_by_tile(int32_t first, const Cut& a, int32_t second, const Cut& b) const {
    const std::vector<loops::Access>& xs = lowered_.steps[first].accesses;
    const std::vector<loops::Access>& ys = lowered_.steps[second].accesses;
    for (size_t i = 0; i < xs.size(); ++i) {
      for (size_t j = 0; j < ys.size(); ++j) {
        if (xs[i].buffer == ys[j].buffer && (xs[i].writes() || ys[j].writes()) &&
            (a.periods[i] == 0 || a.periods[i] != b.periods[j])) {
          return false;
        }
      }
    }
    return true;
  }

  /// For each of `steps`, the cut by which it could share a chain with the last, or null.
  std::vector<const Cut*> preferred_cuts(const std::vector<int32_t>& steps, const Cut& last) const {
    std::vector<const Cut*> cuts(steps.size());
    cuts.back() = &last;
    for (auto i = std::ssize(steps) - 2; i >= 0; --i) {
      cuts[i] = own_cut(steps[i]);
      for (size_t j = i + 1; j < steps.size() && cuts[i] != nullptr; ++j) {
        if (std::ranges::binary_search(dependencies_.before[steps[j]], steps[i]) &&
            (cuts[j] == nullptr || !feeds_by_tile(steps[i], *cuts[i], steps[j], *cuts[j]))) {
          cuts[i] = nullptr;
        }
      }
    }
    return cuts;
  }

  bool try_to_add(int32_t step) {
    const Cut* cut = joining_cut(step);
    const std::vector<int32_t> steps =
        cut != nullptr ? waiting_steps(step) : std::vector<int32_t>();
    if (steps.empty()) {
      return false;
    }
    const std::vector<const Cut*> preferred = preferred_cuts(steps, *cut);
    for (size_t i = 0; i < steps.size(); ++i) {
      const bool follows = nodes_[steps[i]].follows == seed_;
      cut = preferred[i];
      if (cut == nullptr || !can_join(steps[i], *cut)) {
        cut = follows ? joining_cut(steps[i]) : nullptr;
      }
      if (cut != nullptr) {
        join(steps[i], *cut);
      } else if (follows) {
        nodes_[steps[i]].refused_by = seed_;
        return false;
      } else {
        place_alone(steps[i]);
      }
    }
    return true;
  }

  const loops::LoweredGraph& lowered_;
  const Conditions& conditions_;
  loops::Dependencies dependencies_;
  std::vector<Node> nodes_;
  std::vector<Use> uses_;
  std::vector<Chain> chains_;
  /// Steps that start the next chains, if they are ready by then.
  std::vector<int32_t> urgent_;

  int32_t seed_ = -1;
  Chain open_;
  Load load_;
  std::priority_queue<int32_t, std::vector<int32_t>, std::greater<>> followers_;
};

}  // namespace

std::vector<Chain> form_chains(const loops::LoweredGraph& lowered, const Conditions& conditions) {
  return ChainFormer(lowered, conditions).run();
}

}  // namespace stoker::cpu
