// Reads PyTorch's private version counters.

#include "capture/version_watch.h"

#include <algorithm>
#include <utility>

namespace stoker::capture {

Refusal other_thread_refusal() {
  return {.cause = "it hands work to another thread, as a callback of a future does",
          .remedy = "Do that work on the calling thread, or outside the function."};
}

void VersionWatch::add(const at::Tensor& tensor, int buffer) {
  if (!tensor.is_inference()) {
    watched_.insert_or_assign(buffer, Counter{.tensor = weaken(tensor),
                                              .storage = tensor.storage().unsafeGetStorageImpl(),
                                              .version = tensor._version()});
  }
}

/// A custom function bumps what it marks as dirty, be it written or not, so a tensor with a history
/// is left alone.
std::optional<int64_t> VersionWatch::read(const Counter& counter) {
  const at::Tensor tensor = lock(counter.tensor);
  const bool is_tracked = tensor.defined() && !tensor.requires_grad() && tensor.has_storage() &&
                          tensor.storage().unsafeGetStorageImpl() == counter.storage;
  return is_tracked ? std::optional(tensor._version()) : std::nullopt;
}

void VersionWatch::note_write(int buffer) {
  if (const auto found = watched_.find(buffer); found != watched_.end()) {
    Counter& counter = found->second;
    counter.version = read(counter).value_or(counter.version);
    // One for the op, once it returns, and one for a custom function around it.
    counter.slack += 2;
  }
}

bool VersionWatch::has_moved(int buffer) {
  const auto found = watched_.find(buffer);
  if (found == watched_.end()) {
    return false;
  }
  Counter& counter = found->second;
  const std::optional<int64_t> version = read(counter);
  if (!version) {
    watched_.erase(found);
    return false;
  }
  const int64_t bumps = *version - std::exchange(counter.version, *version);
  counter.slack = std::min<int64_t>(counter.slack - bumps, 1);
  return counter.slack < 0;
}

bool VersionWatch::any_has_moved() {
  return std::ranges::any_of(watched_, [](const auto& entry) {
    const Counter& counter = entry.second;
    return read(counter).value_or(counter.version) > counter.version + counter.slack;
  });
}

}  // namespace stoker::capture
