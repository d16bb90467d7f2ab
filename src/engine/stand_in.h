#pragma once

// Lets stoker take the backward passes that C++ code starts. See Note [Taking over a backward
// pass].

#include <optional>

#include "engine/nodes.h"

namespace torch::autograd {
struct Engine;
}  // namespace torch::autograd

namespace stoker::engine {

/// The arguments of `Engine::execute`.
struct BackwardRequest {
  edge_list roots;
  variable_list gradients;
  bool keep_graph = false;
  bool create_graph = false;
  /// False for `autograd.grad`, which returns the gradients that arrive at `outputs`.
  bool accumulate = true;
  /// Where the pass may stop. Empty means at every leaf.
  edge_list outputs;
};

/// The default engine, or the one that stoker is standing in for.
torch::autograd::Engine& real_engine();
variable_list run_on_real_engine(const BackwardRequest& request);

/// Until each `retain` has had its `release`, the passes of all threads are offered to the
/// handlers, in the order of `Client`.
class StandIn {
 public:
  enum class Client : uint8_t { CompiledAutograd, Deferral };
  /// Gives none to leave the pass alone.
  using Handler = std::optional<variable_list> (*)(const BackwardRequest&);

  static void retain(Client client, Handler handler);
  static void release();
};

}  // namespace stoker::engine
