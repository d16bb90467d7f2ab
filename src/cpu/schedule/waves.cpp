#include "cpu/schedule/waves.h"

#include <algorithm>

namespace stoker::cpu {
namespace {

/// Beside more than this for each thread, a barrier is negligible.
constexpr int64_t kMostWaveCycles = 1'000'000;
/// A wave takes the chains' data away from the calling thread's cache.
constexpr int64_t kLeastWaveCycles = 64'000;
constexpr int64_t kSmallBufferBytes = 16 << 10;

class WaveFormer {
 public:
  WaveFormer(const loops::LoweredGraph& lowered, const Conditions& conditions, Schedule& schedule)
      : lowered_(lowered),
        conditions_(conditions),
        schedule_(schedule),
        uses_(lowered.buffers.size()) {}

  void run() {
    for (int32_t chain = 0; chain < std::ssize(schedule_.chains); ++chain) {
      schedule_.waves.push_back({chain, chain});
      const std::optional<int64_t> cycles = cycles_in_wave(chain);
      if (!cycles || conflicts(chain)) {
        close(chain);
      }
      if (!cycles) {
        first_ = chain + 1;
        continue;
      }
      cycles_ += *cycles;
      for_uses(chain, [&](Use& use, bool writes) { (writes ? use.written : use.read) = chain; });
    }
    close(static_cast<int32_t>(schedule_.chains.size()));
  }

 private:
  /// The last chains to read and to write some memory.
  struct Use {
    int32_t read = -1;
    int32_t written = -1;
  };

  /// Nothing if it cannot be in one.
  std::optional<int64_t> cycles_in_wave(int32_t chain) const {
    const auto fills_arena = [&](const loops::Access& access) {
      if (!access.writes()) {
        return false;
      }
      const loops::Buffer& buffer = lowered_.buffers[access.buffer];
      return buffer.home == loops::Buffer::Home::Arena &&
             buffer.bytes.at(conditions_.values) > kSmallBufferBytes;
    };
    int64_t cycles = 0;
    for (const Chain::Member& member : schedule_.chains[chain].members) {
      const loops::Step& step = lowered_.steps[member.step];
      if (step.loop() == nullptr || std::ranges::any_of(step.accesses, fills_arena)) {
        return std::nullopt;
      }
      cycles += cycles_of(step, conditions_);
    }
    return cycles <= kMostWaveCycles * conditions_.threads ? std::optional(cycles) : std::nullopt;
  }

  void for_uses(int32_t chain, auto body) {
    for (const Chain::Member& member : schedule_.chains[chain].members) {
      for (const loops::Access& access : lowered_.steps[member.step].accesses) {
        if (access.buffer != loops::kNoBuffer) {
          const loops::BufferId host = schedule_.live_ranges[access.buffer].in_place_result;
          body(uses_[host != loops::kNoBuffer ? host : access.buffer], access.writes());
        }
      }
    }
  }

  bool conflicts(int32_t chain) {
    bool found = false;
    for_uses(chain, [&](const Use& use, bool writes) {
      found = found || use.written >= first_ || (writes && use.read >= first_);
    });
    return found;
  }

  /// Ends the open wave before this chain.
  void close(int32_t end) {
    if (cycles_ >= kLeastWaveCycles && conditions_.threads > 1) {
      std::fill(schedule_.waves.begin() + first_, schedule_.waves.begin() + end,
                Schedule::Wave{first_, end - 1});
    }
    first_ = end;
    cycles_ = 0;
  }

  const loops::LoweredGraph& lowered_;
  const Conditions& conditions_;
  Schedule& schedule_;
  /// By buffer.
  std::vector<Use> uses_;
  /// Of the open wave.
  int32_t first_ = 0;
  int64_t cycles_ = 0;
};

}  // namespace

void form_waves(const loops::LoweredGraph& lowered, const Conditions& conditions,
                Schedule& schedule) {
  WaveFormer(lowered, conditions, schedule).run();
}

}  // namespace stoker::cpu
