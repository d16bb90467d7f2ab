#pragma once

// The ops of a call since nothing was last pending.

#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "capture/dispatch.h"
#include "deferral/generalizer.h"
#include "deferral/op_tree.h"
#include "deferral/slots.h"
#include "runtime/plain_dispatch.h"

namespace stoker::deferral {

/// While one lives, this thread's ops run at once, on memory for which nothing is pending.
class Undeferred {
  capture::Diversion off_{nullptr};
  Unwatched unwatched_;
};

/// A segment starts by following the tree, and its ops are then pending: the path stands for them.
/// Where it leaves the tree they are run, and so is each later op as it comes, which the tree
/// learns.
///
/// Other threads may only `catch_up`. They, and the thread that owns it, hold the claim's mutex.
class Segment {
 public:
  enum class Fate : uint8_t {
    Accepted,
    /// The op cannot be a step. It has yet to run.
    Declined,
    /// It proved so when it ran.
    RanAlone,
  };

  /// Sets up this thread for running the segment's ops, for as long as it lives.
  class Context {
   public:
    explicit Context(const Segment& segment);
    Context(const Context&) = delete;
    Context& operator=(const Context&) = delete;
    ~Context();

   private:
    Undeferred undeferred_;
    c10::InferenceMode no_inference_{false};
    runtime::PlainDispatch plain_;
    c10::OptionalStreamGuard stream_;
    std::optional<capture::KernelSettings> displaced_settings_;
  };

  Segment(std::shared_ptr<OpTree> tree, Claim& claim);

  const std::shared_ptr<OpTree>& tree() const { return tree_; }
  const Step& position() const { return *position_; }
  Slots& slots() { return slots_; }
  const Slots& slots() const { return slots_; }
  std::span<const Number> numbers() const { return numbers_; }
  /// Of the symbols of its path.
  ir::SymbolValues symbols() const { return symbols_; }
  bool is_empty() const { return position_->depth == 0; }
  /// Whether its ops are held back, and not run as they come.
  bool defers() const { return defers_; }
  bool draws() const { return draws_; }
  /// Completes "it ...", if the tree has learnt anything.
  const std::optional<std::string>& first_departure() const { return first_departure_; }
  /// How many steps the call has added to the tree.
  int64_t learnt_ops() const { return learnt_ops_; }

  /// Whether an op can join that runs under these settings, and on this stream if any.
  bool suits(const capture::KernelSettings& settings,
             const std::optional<c10::Stream>& stream) const;
  void adopt(const capture::KernelSettings& settings, const std::optional<c10::Stream>& stream);
  const std::optional<c10::Stream>& stream() const { return stream_; }

  /// Leaves the op's results on the stack, unless it is declined. `run` runs it, with `lock` open.
  Fate take(OpKey& key, Stack& stack, bool takes_snapshots, c10::function_ref<void()> run,
            std::unique_lock<std::mutex>& lock);
  /// Goes on to a later step of the same path, with these numbers for the steps in between, and
  /// these values for all symbols.
  void skip_to(const Step& end, std::span<const Number> numbers, ir::SymbolValues symbols);
  /// `undo` is called if the latest step does not run, because an earlier one fails.
  void on_failure(std::function<void()> undo);

  /// The values that a tensor of the CPU will have once the pending ops have run. Undefined unless
  /// those are quick to find.
  at::Tensor foresee(const at::Tensor& indices) const;

  /// The results that the host still has.
  std::vector<int> live_slots() const;
  /// Runs the pending ops through ATen. Later ones run as they come.
  void catch_up();
  /// Someone has run the pending ops, or those before the depth `failed_at`. `results` are in the
  /// order of `live`.
  void finish(std::span<const int> live, std::span<const at::Tensor> results,
              std::optional<int> failed_at = {});
  /// Starts anew. Nothing may be pending.
  void reset();

 private:
  void hold_back(const Step& step, Stack& stack);
  Fate run_and_learn(const OpKey& key, const Step* known, Stack& stack,
                     c10::function_ref<void()> run, std::unique_lock<std::mutex>& lock);
  Step describe_arguments(const OpKey& key, c10::ArrayRef<c10::IValue> arguments) const;
  bool describe_results(Step& step, c10::ArrayRef<c10::IValue> arguments,
                        c10::ArrayRef<c10::IValue> results) const;
  void generalize(Step& step, const OpKey& key, c10::ArrayRef<c10::IValue> arguments,
                  c10::ArrayRef<c10::IValue> results);
  void advance(const Step& step, const OpKey& key);

  std::shared_ptr<OpTree> tree_;
  const Step* position_;
  Slots slots_;
  c10::SmallVector<Number, 128> numbers_;
  ir::Dims symbols_;
  /// Set while the tree learns its ops.
  std::unique_ptr<Generalizer> generalizer_;
  /// See `Sample`. 0 until the tree learns anything.
  uint64_t call_ = 0;
  bool defers_ = true;
  bool draws_ = false;
  capture::KernelSettings settings_;
  std::optional<c10::Stream> stream_;
  /// Each with the depth of its step.
  std::vector<std::pair<int, std::function<void()>>> undo_;
  std::optional<std::string> first_departure_;
  int64_t learnt_ops_ = 0;
};

class Runner;

/// Gives the runner the segment's inputs, on storages of their own that borrow the same memory. The
/// threads of a kernel may then touch them, while the real ones are still claimed.
void lend_inputs(const Slots& slots, Runner& runner);

}  // namespace stoker::deferral
