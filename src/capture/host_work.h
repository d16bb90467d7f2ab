#pragma once

// What a recording tells and takes from a host that works between its ops. Outside a recording,
// nothing has happened yet.

#include <ATen/core/Tensor.h>
#include <stoker/ir/graph.h>

#include <span>

#include "capture/interception.h"

namespace stoker::capture {

/// The host has made a tensor, unrecorded. Replays are given theirs as the next argument.
void add_argument(const at::Tensor& tensor);
/// Records `graph` as having computed `output`, a new tensor, from `inputs`.
void record_graph(const ir::Subgraph& graph, std::span<const at::Tensor> inputs,
                  const at::Tensor& output);

/// How many ops have left an event.
size_t count_events();
/// How many of them wrote to the tensor's storage.
size_t count_writes(const at::Tensor& tensor);
/// Of what the call has so far done to the `.grad` and `requires_grad` of roots. 0 for nothing.
uint64_t hash_assignments();
/// Whether the events from `first` on use only tensors that the call made, and draw nothing.
bool keeps_to_itself(size_t first);
/// Whether none of the ops so far can fail, draws or writes.
bool ops_commute_with_host();
/// Whether the thread's modes are those that the call began in.
bool has_initial_modes();

/// While one lives, the host runs code that replays run too, so its ops are not recorded. What it
/// draws from torch's generator before the first recorded draw is no part of the program.
class HostWork {
 public:
  HostWork() = default;
  HostWork(const HostWork&) = delete;
  HostWork& operator=(const HostWork&) = delete;
  ~HostWork();

 private:
  Recorder* recorder_ = Interception::recorder();
  ThreadWatch::Pause own_threads_;
  Interception unrecorded_{nullptr};
};

}  // namespace stoker::capture
