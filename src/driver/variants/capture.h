#pragma once

#include <memory>
#include <optional>

#include "capture/functionalize.h"
#include "capture/trace.h"
#include "driver/host/host.h"
#include "driver/variants/variant.h"
#include "ir/hash.h"

namespace stoker::driver {

/// A finished recording in functional form.
struct Capture {
  /// Throws `capture::Inexpressible`.
  Capture(capture::Trace trace, std::shared_ptr<HostGuard> guard, uint64_t result_shape);

  /// Its guards include those that functionalising left.
  capture::Trace trace;
  std::shared_ptr<HostGuard> guard;
  capture::Wiring wiring;
  ir::Subgraph graph;
  /// Equal for two recordings that did the same, to the same state.
  Digest key;
  CallSummary summary;
  std::optional<Boundary> boundary;
  /// Set before it is compiled.
  std::shared_ptr<const Outline> outline;
};

/// Combines the digest of a graph with its wiring: the tensors that it reads, returns and assigns.
Digest key_of(Digest graph, const capture::Trace& trace, const capture::Wiring& wiring);

/// Why two recordings with the same argument metadata have different keys.
capture::Refusal disagreement(const ir::Graph& earlier, const ir::Graph& later);

}  // namespace stoker::driver
