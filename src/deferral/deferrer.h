#pragma once

// One call whose ops are deferred. See Note [Deferral].

#include <exception>
#include <optional>
#include <string_view>
#include <vector>

#include "deferral/segment.h"
#include "deferral/shortcut.h"
#include "driver/function.h"

namespace stoker::deferral {

class Deferrer final : capture::OpSink, Pending {
 public:
  /// How the call's ops were run.
  struct Tally {
    int64_t compiled_ops = 0;
    int64_t eager_ops = 0;
    /// How often the pending ops were handed to the driver.
    int served_segments = 0;
    bool ran_backward = false;
    /// The kind of a tensor that kept an op from being deferred.
    std::optional<std::string> foreign_kind;
  };

  /// Until it is destroyed, this thread's ops are its own. `finish` or `abandon` must come first.
  Deferrer(std::shared_ptr<OpTree> tree, driver::Function& function,
           const capture::Location& where);
  Deferrer(const Deferrer&) = delete;
  Deferrer& operator=(const Deferrer&) = delete;
  ~Deferrer();

  /// That of the call that this thread is in, if any.
  static Deferrer* of_this_thread();
  /// The same, but null inside a kernel.
  static Deferrer* active();

  /// Takes a call of a routine, whose arguments are the whole stack. `undo` is called if an earlier
  /// op fails before it has run.
  void take_routine(const Operation& routine, Stack& stack, std::function<void()> undo);
  engine::variable_list take_backward(const BackwardRequest& request);

  /// The function has returned. `look` may look at the segment, before its pending ops run.
  void finish(c10::function_ref<void()> look);
  /// It has thrown.
  void abandon();

  const Tally& tally() const { return tally_; }
  const Segment& segment() const { return segment_; }

 private:
  void take(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) override;
  void settle(const c10::StorageImpl& storage) override;
  void settle(const c10::GeneratorImpl& generator) override;
  void note_set_data() override;
  void settle_for_rival(const c10::StorageImpl& storage, bool writes) override;

  void take_view(const Operation& operation, c10::ArrayRef<c10::IValue> arguments,
                 c10::function_ref<void()> run);
  bool fills_literal() const;
  /// `key_` describes the call. Returns whether it became a step.
  bool take_described(Stack& stack, c10::function_ref<void()> run);
  bool will_fail(c10::ArrayRef<c10::IValue> arguments);
  void run_alone(c10::ArrayRef<c10::IValue> arguments, c10::function_ref<void()> run);
  void follow_pending_ops();
  void wait_for_rivals() const;
  const Step* mark_backward(const BackwardRequest& request, const BackwardGraph& graph,
                            const capture::Modes& modes);
  bool skip_backward(const Step& start, const BackwardGraph& graph);
  engine::variable_list walk_backward(const BackwardRequest& request, const Step& start,
                                      const BackwardGraph& graph,
                                      const std::vector<bool>& had_gradient);
  /// Runs the pending ops, and starts a new segment. `cause` is empty at the end of the call.
  void cut(std::string_view cause, bool may_compile = true);
  void stop_for_exit() noexcept;

  driver::Function& function_;
  const capture::Location& where_;
  Claim& claim_ = Claim::of_this_thread();
  Segment segment_;
  NodeHistory history_;
  OpKey key_;
  Tally tally_;
  int passes_in_segment_ = 0;
  /// It may have been freed.
  const c10::StorageImpl* latest_empty_ = nullptr;
  /// Set while a pass is being walked that has so far stayed within the segment.
  std::optional<std::vector<Shortcut::Walked>> walked_;
  /// Of an op that another thread ran.
  std::exception_ptr failure_;
  const bool began_under_hooks_ = capture::has_saved_tensor_hooks();

  /// Autograd would run a device's nodes on a thread of its own.
  const bool was_multithreading_;
  std::optional<Watched> watched_;
  std::optional<capture::Diversion> diversion_;
};

}  // namespace stoker::deferral
