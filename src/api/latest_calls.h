#pragma once

// An exported file repeats one call for ever, without the function's code. A function whose ops are
// deferred has no guards to say that this is right, so it is judged by its latest calls: they must
// have run the same ops, with the same numbers, on the same state.

#include <stoker/stoker.h>

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "api/modules.h"
#include "deferral/segment.h"
#include "driver/variants/call_history.h"

namespace stoker::api {

/// Where some memory of a call came from.
struct Source {
  enum class Kind : uint8_t {
    Made,
    Argument,
    /// A storage that outlives the call.
    State,
    /// The host filled it, and has dropped it.
    Literal,
  };

  bool operator==(const Source&) const = default;

  Kind kind = Kind::Made;
  /// Of the slot, or of the argument.
  int index = 0;
  /// From the start of that, or of the storage.
  int64_t byte_offset = 0;
  deferral::WeakStorage state{c10::intrusive_ptr<c10::StorageImpl>()};
  std::string literal;
};

/// A call that was one segment.
struct WholeCall {
  std::shared_ptr<deferral::OpTree> tree;
  const deferral::Step* end = nullptr;
  std::vector<deferral::Number> numbers;
  ir::Dims symbols;
  /// None for an undefined tensor.
  std::vector<std::optional<ir::Type>> arguments;
  /// Their memory, in case the caller still has it.
  std::vector<Source> argument_memory;
  /// By slot.
  std::vector<Source> slots;
  std::vector<std::pair<Source, ir::Type>> results;
};

/// Safe to use from several threads.
class LatestCalls {
 public:
  explicit LatestCalls(std::vector<ModuleRef> modules) : modules_(std::move(modules)) {}

  /// Notes a call whose last segment is about to run.
  void add(const capture::Modes& modes, const deferral::Segment& last, bool is_whole,
           std::span<const at::Tensor> arguments, std::span<const at::Tensor> results,
           bool ran_backward);
  /// The call that the next ones would repeat. Throws, saying why, if there is none.
  WholeCall choose() const;

  const std::vector<ModuleRef>& modules() const { return modules_; }

 private:
  /// Under one set of modes, and with the modules in one state.
  struct Latest {
    const capture::Modes& modes() const { return summary.modes; }
    bool fits(const capture::Modes& now) const {
      return modes() == now && !(modules && modules->difference());
    }

    driver::CallSummary summary;
    WholeCall call;
    std::optional<ModuleSnapshot> modules;
    /// Why it cannot stand for later calls. Null if it can.
    const char* obstacle = nullptr;
    bool has_deferred = false;
  };

  const std::vector<ModuleRef> modules_;
  mutable std::mutex mutex_;
  /// The newest first.
  std::vector<Latest> latest_;
  driver::CallHistory history_;
};

}  // namespace stoker::api
