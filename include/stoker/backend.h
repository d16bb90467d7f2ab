#pragma once

// The interface between stoker and whatever runs its graphs.

#include <stoker/ir/graph.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace stoker {

/// How a run ended.
struct Outcome {
  /// Says which check or call failed, if one did. No input has then been written.
  std::optional<std::string> failure;
  int64_t aten_calls = 0;
};

/// A graph that is ready to run.
class Executable {
 public:
  virtual ~Executable() = default;

  /// Each pointer addresses the first element of a graph input or output, laid out as its type
  /// says, and aligned to the element only. Outputs are uninitialised and overlap nothing. It is
  /// called without the GIL, and may be called from several threads at once.
  ///
  /// A pointer is into the memory of its type's device. The backend's own device is the current
  /// one. Work there follows what is in the current stream, and may still be in that stream when
  /// this returns. But the outcome must be final by then, and the CPU's memory read and written.
  virtual Outcome run(std::span<void* const> inputs, std::span<void* const> outputs) = 0;

  /// What the graph became, for `explain()`.
  virtual std::string describe() const { return {}; }

  /// Counted while it was compiled.
  virtual int64_t kernels_built() const { return 0; }
  virtual int64_t kernels_loaded() const { return 0; }
};

/// Each compiled function makes one instance for each device and hands it all of its graphs there,
/// one at a time, so a backend may share memory between them and learn which sizes vary. The
/// instance outlives the executables that it made. Its device is the current one when it is made.
///
/// Every primitive in such a graph is on that device. Values elsewhere are only inputs, outputs,
/// and the operands and results of calls and transfers.
class Backend {
 public:
  virtual ~Backend() = default;

  /// An exception makes the function run eagerly, with a warning that quotes it.
  virtual std::unique_ptr<Executable> compile(std::shared_ptr<const ir::Graph> graph) = 0;

  /// Whether its graphs may have symbols, so that one serves many sizes. See Note [Sizes]. While
  /// `run` runs, each `Size` converts to its value for that run, on the calling thread.
  virtual bool takes_symbols() const { return false; }

  /// Frees the working memory that it keeps between runs, as a call is about to run eagerly. It may
  /// be called while other threads run its executables.
  virtual void release_memory() {}
};

using BackendFactory = std::function<std::unique_ptr<Backend>()>;

/// Makes `name` a valid `backend` option. "auto", "cpu", "cuda" and "reference" are built in. The
/// backend runs the parts of a step that are on devices of the given type, and is the default there
/// if it is the first to be registered for that type. Throws `std::invalid_argument` if the name is
/// taken.
void register_backend(const std::string& name, BackendFactory factory,
                      c10::DeviceType device = c10::DeviceType::CPU);

/// The backend takes any graph: what is on other devices than its own goes to their default
/// backends. Throws `std::invalid_argument`, listing the known names, if there is no such backend.
std::unique_ptr<Backend> make_backend(const std::string& name);

}  // namespace stoker
