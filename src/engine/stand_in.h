#pragma once

// Lets stoker take the backward passes that C++ code starts. See Note [Taking over a backward
// pass].

#include <optional>

#include "engine/nodes.h"
#include "support/torch_version.h"

namespace stoker::engine {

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
