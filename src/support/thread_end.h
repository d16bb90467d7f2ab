#pragma once

#include <atomic>

namespace stoker {

/// Whether the thread-local and static objects that were made since this was first asked are gone,
/// as they are when the destructor of an older one runs.
inline bool is_thread_ending() {
  static std::atomic<bool> has_process_ended = false;
  thread_local bool has_thread_ended = false;
  static const struct ProcessEnd {
    ~ProcessEnd() { has_process_ended = true; }
  } process_end;
  thread_local const struct ThreadEnd {
    ~ThreadEnd() { has_thread_ended = true; }
  } thread_end;
  return has_thread_ended || has_process_ended.load(std::memory_order_relaxed);
}

}  // namespace stoker
