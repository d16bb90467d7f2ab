#pragma once

// What the driver needs from a front end. The driver knows tensors and modes; everything else about
// the user's function (its other arguments, the objects that it reads and changes, the shape of its
// result) is the host's to guard and to reproduce.
//
// Note [Arguments and state]
// A tensor that the function did not make reaches it in one of two ways. An *argument* may be
// another tensor on each call, so the host passes it each time: the call's own tensors, then any
// that sit in an attribute or a global that gets rebound, then those that its tape makes. *State*
// is the same tensor on each call, such as a parameter; the host guards that identity, and the
// driver holds the tensor weakly and reads it afresh. The driver guards the metadata, aliasing and
// `.grad` of both, and replays their mutations and assignments to their `.grad` and `.data`. State
// that the host does not list is found when an op touches it.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "capture/refusal.h"
#include "driver/host/checkpoint_log.h"
#include "driver/policy/policy.h"
#include "runtime/execute.h"
#include "support/hash.h"

namespace stoker::driver {

using runtime::Tensors;

struct NamedTensor {
  /// How the user would refer to it, such as "model.0.weight". May be empty.
  std::string name;
  at::Tensor tensor;
};

/// Begins the name of each tensor that belongs to an optimizer, such as "optimizer2.0.lr".
constexpr std::string_view kOptimizerPrefix = "optimizer";

class Call;

/// How a piece of host code behaved while it was watched.
struct Replayability {
  /// Set if this run cannot stand for later ones.
  std::optional<capture::Refusal> refusal;
  /// Whether another recording might succeed, as when a first call fills caches, or when the host
  /// has only now learnt which objects to compare. A refusal that is not provisional is final for
  /// the function.
  bool provisional = false;
  /// Set by a host that leaves it to the policy whether the refusal is provisional.
  std::optional<Recurrence> recurrence;
  /// With that: whether the run only filled an empty place, so that it stands unless this recurs.
  bool is_harmless = false;
};

/// What the host learnt from watching one backward pass.
struct WatchedBackward {
  Replayability replayability;
  /// Whether its host code would do the same again. Empty if it always would. It may be called for
  /// as long as the guard that watched lives, without the GIL.
  std::function<bool()> holds;
  /// Gives the warnings that its host code gave, on the same terms. Empty if there were none.
  std::function<void()> warn;
};

/// Memory that the host uses before or after a program, and not between its ops as eager does.
struct HostMemory {
  const std::byte* begin = nullptr;
  const std::byte* end = nullptr;
  bool is_written = false;
};

/// What the host's work before a program has given.
struct Prologue {
  /// Set if the user's code would not do the same again after all.
  bool has_failed = false;
  std::vector<HostMemory> memory;
  /// For `HostGuard::rerun`.
  std::shared_ptr<void> memo;
};

/// What the host's work before a program may ask about the arguments that it has given so far.
class ArgumentsSoFar {
 public:
  /// Whether they and the state have the metadata that was recorded.
  virtual bool fit() = 0;
  /// For a size that was `capture::is_known_early`. Empty if they do not fit.
  virtual std::optional<int64_t> value_of(ir::Size size) = 0;

 protected:
  ~ArgumentsSoFar() = default;
};

/// The host's half of one recording: when it applies, and which host effects a replay must
/// reproduce.
class HostGuard {
 public:
  virtual ~HostGuard() = default;

  /// Whether the user's code would do the same again, tensors aside. If so, `arguments` receives
  /// the tensors of this call, in the order that `Call::prepare` gave for the recording.
  virtual bool accepts(Call& call, Tensors& arguments) = 0;
  /// After `accepts`: does the host's work that comes before the program, and appends the arguments
  /// that it makes. Before any work with an effect it asks whether the tensors so far `fit`. If the
  /// call is served otherwise in the end, that effect does not happen a second time.
  virtual Prologue begin(Call& /*call*/, Tensors& /*arguments*/, ArgumentsSoFar& /*so_far*/) {
    return {};
  }
  /// The first difference, with the old and the new value, after `accepts` or `begin` has failed.
  virtual std::string why_not(Call& call) = 0;
  /// As `accepts` and `why_not`, but between calls, and so for all but the arguments. Empty if
  /// nothing has changed.
  virtual std::optional<std::string> changed_state() { return std::nullopt; }
  /// Runs one custom op of a replay, without the GIL. If the op changes what `accepts` has read,
  /// this undoes the change and returns what redoes it, or else throws. The call's end redoes it
  /// too.
  virtual std::function<void()> watch_custom_op(Call& /*call*/, c10::function_ref<void()> op) {
    op();
    return nullptr;
  }

  /// Ends a replay: builds the call's return value from `results`, which stand as in
  /// `Observation::results`, does the rest of the host's work, warns and runs deferred work. The
  /// `ir::SizeScope` has the call's symbols.
  virtual void deliver(Call& call, std::span<at::Tensor> results) = 0;

  /// Runs the function again as it was recorded, on `arguments`, for a backward that no program
  /// covers. It sees the guarded state as it was then, and leaves the host's objects as they are
  /// now. Returns its results. Called from the autograd engine, without the GIL, as is the next.
  virtual Tensors rerun(std::span<const at::Tensor> arguments, const void* memo) = 0;
  /// Runs `backward`, the backward pass of this recording, and watches the host code in it: custom
  /// functions and hooks.
  virtual WatchedBackward watch_backward(c10::function_ref<void()> backward) {
    backward();
    return {};
  }
};

/// The tensors that the host knows before a recording.
struct Preparation {
  Tensors arguments;
  /// The state that the function is known to reach, from earlier recordings.
  std::vector<NamedTensor> state;
  /// Sizes that the host expects to vary, as an argument's position and an axis. They are symbols
  /// at once, where others wait until they have been seen to vary.
  std::vector<std::pair<int, int64_t>> varying_sizes;
};

/// Something that a call did to the host's objects.
struct HostEffect {
  /// Completes "it ...", such as "assigns to `log.loss`".
  std::string action;
  /// Equal for values that have the same structure and the same non-tensor parts.
  uint64_t value = 0;
  capture::Location where;
};

/// What the host learnt from running the user's code once.
struct Observation {
  /// Every tensor that the host takes from the call: returned, stored in an attribute or deferred.
  Tensors results;
  /// All the state that the function reached. A recording is replayed only if the preparation
  /// already listed all of it, since only then is its `.grad` before the call known.
  std::vector<NamedTensor> state;
  /// Null only if the recording ended early. Unless `replayability` has a refusal, it describes the
  /// state before this call.
  std::shared_ptr<HostGuard> guard;
  /// Equal for two recordings whose results have the same structure and the same non-tensor parts.
  uint64_t result_shape = 0;
  /// What `HostGuard::deliver` does besides returning, for spot checks to compare.
  std::vector<HostEffect> effects;
  /// Whether it saved tensors under hooks of its own, which autograd's nodes do not show.
  bool set_saved_tensor_hooks = false;
  /// Whether the host has found more that varies, so that earlier recordings are no match for this.
  bool has_learnt = false;
  Replayability replayability;
};

/// Which saved-tensor hooks are in force.
struct HookIdentity {
  /// Equal for hooks that run the same code.
  uint64_t code = 0;
  /// Null unless they are those of PyTorch's own checkpoint. See Note [Inside a checkpoint].
  std::shared_ptr<CheckpointLog> checkpoint;
  /// Tells the checkpoint's recomputations apart. None in its forward pass.
  std::optional<int64_t> recomputation;
};

/// For `Call::shapes`.
inline uint64_t hash_of_shapes(std::span<const at::Tensor> tensors, uint64_t hash = 0) {
  for (const at::Tensor& tensor : tensors) {
    // Asking a subclass for its sizes could run the host's code.
    const bool is_plain =
        tensor.defined() && !tensor.is_nested() && !tensor.key_set().has_any(c10::python_ks);
    hash = is_plain ? hash_of(hash, tensor.sizes()) : hash;
  }
  return hash;
}

/// A pack hook, which returns the unpack hook for its tensor.
using PackHook = std::function<std::function<at::Tensor()>(const at::Tensor&)>;

/// One call of the user's function. The driver ends it in one of three ways: `run` or
/// `descend`; `HostGuard::deliver`; or `observe` and then `complete`.
class Call {
 public:
  virtual ~Call() = default;

  /// Runs the user's code and keeps its return value. Exceptions pass through the driver.
  virtual void run() = 0;
  /// As `run`, for a function that cannot be served whole: the host may serve the calls inside.
  virtual void descend() { run(); }
  /// A hash of the sizes of the call's tensors, as far as they are quick to find.
  virtual uint64_t shapes() = 0;
  /// Whether that hash is already the same for all the sizes that one program may serve.
  virtual bool has_symbolic_shapes() { return false; }

  /// Whether the call is a part of another that the host is following, and so must simply run.
  virtual bool is_nested() { return false; }

  /// With a `model`, which has just accepted the call, it is recorded as that guard's call was.
  virtual Preparation prepare(HostGuard* model) = 0;
  /// As `run`, inside a recording, but it holds deferred work back.
  virtual Observation observe() = 0;
  /// Runs the deferred work, outside the recording, even if `observe` threw. The observed results
  /// may by now have a new `grad_fn`.
  virtual void complete() = 0;

  /// The user's line that is running now. Called for each recorded op, with or without the GIL.
  virtual capture::Location locate() { return {}; }
  /// Runs work that touches no host object, with the GIL released.
  virtual void unlocked(c10::function_ref<void()> work) { work(); }
  /// Whether the host's guards cover all that the function modes in force do.
  virtual bool guards_function_modes() { return false; }
  /// For a call under saved-tensor hooks, which only a host can make.
  virtual HookIdentity identify_hooks() { return {}; }
  /// Pushes a pair of saved-tensor hooks. The host does not watch the code that they run.
  virtual void push_hooks(const PackHook& /*pack*/) {}
  /// Shows the one warning about running eagerly. May throw, if warnings are errors.
  virtual void warn(const capture::Location& where, const std::string& message) = 0;
};

}  // namespace stoker::driver
