#include "capture/draws.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/devices.h"
#include "runtime/generator_state.h"
#include "support/hash.h"

namespace stoker::capture {
namespace {

std::string state_of(const at::Generator& generator) {
  const at::Tensor state = runtime::get_state(generator);
  return {static_cast<const char*>(state.const_data_ptr()), state.nbytes()};
}

}  // namespace

Refusal reseeding_refusal() {
  return {.cause = "it seeds or sets a random number generator",
          .remedy = "Make and seed generators outside the compiled function."};
}

DrawTracker::DrawTracker(Trace& trace) : trace_(trace), first_stream_(trace.streams.size()) {
  for (size_t i = 0; i < first_stream_; ++i) {
    start_stream(at::Generator(trace.streams[i].generator));
  }
  if (first_stream_ == 0) {
    start_stream(runtime::default_generator(ir::Device::Cpu));
  }
}

int DrawTracker::start_stream(const at::Generator& generator) {
  const int start = static_cast<int>(trace_.generator_states.size());
  trace_.generator_states.push_back(
      {.stream = static_cast<int>(trace_.streams.size()), .bytes = state_of(generator)});
  trace_.streams.push_back({.generator = generator, .start = start, .end = start});
  return start;
}

std::optional<int> DrawTracker::locate(const at::Generator& generator) {
  if (std::ranges::find(trace_.streams, generator, &Stream::generator) == trace_.streams.end()) {
    return start_stream(generator);
  }
  // Newest first: a backward pass usually starts where its forward ended, but need not next time.
  const std::string bytes = state_of(generator);
  for (int i = static_cast<int>(trace_.generator_states.size()) - 1; i >= 0; --i) {
    const StreamState& state = trace_.generator_states[i];
    if (trace_.streams[state.stream].generator == generator && state.bytes == bytes) {
      return i;
    }
  }
  return std::nullopt;
}

int DrawTracker::intern(StreamState state) {
  auto& states = trace_.generator_states;
  for (size_t i = states_by_hash_.size(); i < states.size(); ++i) {
    states_by_hash_.emplace(hash_of(states[i].bytes), i);
  }
  for (auto [known, end] = states_by_hash_.equal_range(hash_of(state.bytes)); known != end;
       ++known) {
    const StreamState& other = states[known->second];
    if (other.stream == state.stream && other.bytes == state.bytes) {
      return known->second;
    }
  }
  states.push_back(std::move(state));
  return static_cast<int>(states.size()) - 1;
}

std::optional<Draw> DrawTracker::advance(int from) {
  auto& states = trace_.generator_states;
  Stream& stream = trace_.streams[states[from].stream];
  StreamState next{.stream = states[from].stream, .bytes = state_of(stream.generator)};
  if (next.bytes == states[from].bytes) {
    return std::nullopt;
  }
  stream.is_drawn_from = true;
  const int to = intern(std::move(next));
  return Draw{.from = from, .to = to};
}

void DrawTracker::restart_unused_streams() {
  for (const Stream& stream : std::span(trace_.streams).subspan(first_stream_)) {
    if (!stream.is_drawn_from) {
      trace_.generator_states[stream.start].bytes = state_of(stream.generator);
    }
  }
  states_by_hash_.clear();
}

void DrawTracker::note_possible_draw(const Event& event, int state) {
  possible_draws_.emplace(event.origin.get(), state);
}

/// Where a graph holds the generator's state, an op can draw eager's numbers only if it is handed
/// that state. So each possible draw gets a state of its own to end in, which later draws start
/// from.
void DrawTracker::thread_possible_draws() {
  auto& states = trace_.generator_states;
  std::vector<int> latest(states.size());
  std::iota(latest.begin(), latest.end(), 0);
  for (Event& event : trace_.events) {
    auto* dispatch = std::get_if<Event::Dispatch>(&event.what);
    const auto possible = possible_draws_.find(event.origin.get());
    if (dispatch != nullptr && dispatch->draw) {
      dispatch->draw->from = latest[dispatch->draw->from];
    } else if (dispatch != nullptr && possible != possible_draws_.end() &&
               trace_.streams[states[possible->second].stream].is_drawn_from) {
      const int to = static_cast<int>(states.size());
      dispatch->draw = {.from = std::exchange(latest[possible->second], to), .to = to};
      states.push_back(StreamState(states[possible->second]));
    }
  }
}

void DrawTracker::finish() {
  if (!possible_draws_.empty()) {
    thread_possible_draws();
  }
  for (size_t i = first_stream_; i < trace_.streams.size(); ++i) {
    Stream& stream = trace_.streams[i];
    const std::optional<int> end = locate(stream.generator);
    const bool made_in_call = stream.generator.getIntrusivePtr().use_count() == 1;
    if (!end || made_in_call || trace_.generator_states[*end].stream != static_cast<int>(i)) {
      trace_.refuse(reseeding_refusal(), /*is_transient=*/true);
      return;
    }
    stream.end = *end;
  }
}

}  // namespace stoker::capture
