#include "loops/postpone.h"

#include <algorithm>
#include <numeric>

namespace stoker::loops {

bool gains_from_postponing(const Step& step, const LoweredGraph& lowered, ir::SymbolValues values) {
  // Smaller outputs are better made while their operands are in the cache.
  constexpr int64_t kLeastBytes = int64_t{1} << 20;
  const bool is_fill = step.accesses.size() == 1 && step.accesses[0].mode == Access::Mode::Write;
  if ((step.loop() != nullptr && !is_fill && !step.has_window()) || step.can_fail()) {
    return false;
  }
  int64_t written = 0;
  int64_t held = 0;
  for (const Access& access : step.accesses) {
    if (access.buffer == kNoBuffer) {
      continue;
    }
    const Buffer& buffer = lowered.buffers[access.buffer];
    if (access.writes() && buffer.home != Buffer::Home::Output) {
      return false;
    }
    written += access.writes() ? buffer.bytes.at(values) : 0;
    held += buffer.home == Buffer::Home::Arena ? buffer.bytes.at(values) : 0;
  }
  return written >= std::max(kLeastBytes, 2 * held);
}

void postpone_large_outputs(LoweredGraph& lowered, ir::SymbolValues values) {
  const Dependencies dependencies(lowered);
  const auto count = static_cast<int32_t>(lowered.steps.size());
  // A step takes the slot of its first follower, and stays ahead of it by the stable sort.
  std::vector<int32_t> slots(count);
  for (int32_t at = count; at-- > 0;) {
    const Dependencies::Steps& followers = dependencies.after[at];
    const bool waits =
        !followers.empty() && gains_from_postponing(lowered.steps[at], lowered, values);
    slots[at] =
        waits ? slots[std::ranges::min(followers, {}, [&](int32_t s) { return slots[s]; })] : at;
  }
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t at) { return slots[at]; });
  std::vector<Step> steps;
  for (const int32_t at : order) {
    steps.push_back(std::move(lowered.steps[at]));
  }
  lowered.steps = std::move(steps);
}

}  // namespace stoker::loops
