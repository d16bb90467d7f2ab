#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "driver/host/settings.h"
#include "driver/program/counters.h"
#include "driver/variants/capture.h"
#include "driver/variants/variant.h"

namespace stoker::driver {

/// A forward and its backward, functionalised together.
struct JointCapture {
  /// Throws `capture::Inexpressible`.
  JointCapture(const Capture& forward, capture::Trace backward);

  capture::Trace trace;
  capture::Wiring wiring;
  passes::Joint joint;
  Digest key;
};

/// A variant to which a later recording of the same forward adds a backward.
struct Predecessor {
  VariantRef variant;
  /// For each of its roots, that tensor's position among the later recording's.
  std::vector<std::optional<int>> roots;
};

/// Turns the captures of one function into variants. Touches no host object.
class VariantCompiler {
 public:
  VariantCompiler(const Settings& settings, Counters& counters);

  /// Whether `STOKER_CHECK=1` was set when the function was made.
  bool audits() const { return audits_; }
  bool takes_symbols() const { return backend_->takes_symbols(); }

  /// These throw `capture::Inexpressible`, or whatever the passes and the backend throw.
  VariantRef compile(const Capture& capture);
  /// The variant also has the predecessor's backwards, if one forward can serve them all.
  VariantRef compile(const Capture& forward, const JointCapture& backward, WatchedBackward watched,
                     const Predecessor& predecessor);

 private:
  /// Variants whose guards differ often have equal graphs, and share what `make` gave the first.
  /// `oracle` is what eager ran, where one graph has that. The caller's scope gets the guards.
  std::shared_ptr<const CompiledGraph> compile_once(const ir::Graph& source,
                                                    const ir::Subgraph& oracle,
                                                    c10::function_ref<ir::Graph()> make,
                                                    CompiledGraph::Splitter split = {});

  Settings settings_;
  bool audits_;
  Counters& counters_;
  std::shared_ptr<Backend> backend_;
  std::mutex mutex_;
  /// By the source, and whether it was to be split.
  std::map<std::pair<Digest, bool>, std::weak_ptr<const CompiledGraph>> compiled_;
};

}  // namespace stoker::driver
