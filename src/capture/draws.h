#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "capture/trace.h"

namespace stoker::capture {

/// Follows generators through a recording. The dispatcher sees neither `get_state` nor `set_state`,
/// so each draw is identified by the state that it starts from.
class DrawTracker {
 public:
  /// States that are in the trace already belong to the forward pass of this backward.
  explicit DrawTracker(Trace& trace);

  /// The generator's present state, or none if no draw of this recording explains it.
  std::optional<int> locate(const at::Generator& generator);
  /// Notes that the generator has moved on from state `from`. None if it has not.
  std::optional<Draw> advance(int from);

  /// The event is a custom op that drew nothing from `state`, but might on another call.
  void note_possible_draw(const Event& event, int state);

  /// The streams that no op has drawn from yet start from their present state instead.
  void restart_unused_streams();
  /// Notes where each stream ended.
  void finish();

 private:
  /// The position of an equal state, or else of this one at the end of the trace's.
  int intern(StreamState state);
  int start_stream(const at::Generator& generator);
  void thread_possible_draws();

  Trace& trace_;
  /// The trace's states by the hash of their bytes, so that a long chain of draws takes linear
  /// time.
  std::multimap<size_t, int> states_by_hash_;
  size_t first_stream_;
  /// The state at each possible draw, by the origin of its event.
  std::unordered_map<const ir::Origin*, int> possible_draws_;
};

Refusal reseeding_refusal();

}  // namespace stoker::capture
