#pragma once

// Note [The policy]
// Recording and compiling cost as much as hundreds of replays save. Everything that decides whether
// they are worth it is here: when a call is recorded, when a recording gives up, when to try again,
// and which calls descent serves. It sees counts of calls, ops and bytes, and never a clock or the
// cache, so a run makes the same choices, and so gives the same bits, every time.
//
// A call that no program covers is recorded if either holds:
//  - It looks promising, and there are funds. A `Budget` starts with an allowance and is paid a
//    share of what replays save, so a run that gains nothing loses little more than the allowance.
//  - It has paid rent: calls with its shapes have already lost as much by running eagerly as a
//    program would cost. The rent rises with each attempt, and with the budget's overdraft.

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "capture/refusal.h"
#include "capture/work.h"

namespace stoker::driver {

using capture::Progress;
using capture::Work;

/// A time in nanoseconds, as estimated from counts.
using Cost = int64_t;

/// What eager takes for the ops alone, whether or not they were replayed.
Cost tensor_cost(const Work& work);

/// The funds of a function and of the calls that are served inside it, and what they have run.
class Budget {
 public:
  bool has_funds() const;
  void spend(Cost cost);
  /// How far programs have so far failed to pay for themselves, in whole allowances.
  int64_t overdraft() const;

  void note_replay(Cost cost) { replayed_.fetch_add(cost, std::memory_order_relaxed); }
  void note_eager(Cost cost) { eager_.fetch_add(cost, std::memory_order_relaxed); }
  /// By `tensor_cost`.
  Cost replayed() const { return replayed_; }
  Cost eager() const { return eager_; }

  // For reports alone.
  std::atomic<int64_t> inner_replays = 0;
  std::atomic<double> seconds_compiling = 0;

 private:
  Cost income() const;

  std::atomic<Cost> spent_ = 0;
  std::atomic<Cost> replayed_ = 0;
  std::atomic<Cost> eager_ = 0;
};

/// Lets a number of calls pass, more each time: a warm-up or an odd batch may come to an end.
class BackOff {
 public:
  /// Accounts for one call, and says whether it has to pass.
  bool skips();
  void begin(bool is_chosen);
  void begin_for(int64_t calls) { remaining_ = calls; }
  void begin_for_good();

  int64_t remaining() const { return remaining_; }
  void end() { remaining_ = 0; }

 private:
  int64_t remaining_ = 0;
  int64_t last_ = 0;
};

/// Who wants a function compiled.
enum class Demand : uint8_t {
  /// The user, under `fullgraph`, and so at any cost.
  Required,
  Requested,
  /// Descent, which has to justify it.
  Chosen,
};

/// How long the cause of a refusal is likely to last.
enum class Severity : uint8_t { Transient, Lasting, Final };

/// How a refusal by the host is told from the host's others.
struct Recurrence {
  /// Equal for two refusals with the same cause, whatever values they quote.
  std::string subject;
  /// Whether the cause is a change of state that may stop recurring, such as filling a cache.
  bool may_settle = false;
};

/// When one function is recorded. Not safe to use from several threads.
class RecordingPolicy {
 public:
  /// Stands for the shapes of a call whose program would serve all others too.
  static constexpr uint64_t kAnyShapes = ~uint64_t{0};

  RecordingPolicy(Demand demand, Budget& budget);

  /// What a call does, where that is known before a recording, and how many such calls have run
  /// eagerly without the policy being asked.
  void expect(const Work& work, int64_t calls = 0);
  /// Accounts for a call with these shapes that was not up for recording.
  void note_miss(uint64_t shapes);
  const Work& work() const { return work_; }
  /// What all recordings and programs so far have cost.
  Cost invested() const { return invested_; }

  /// Accounts for a call that no program covers. Returns why it has to run eagerly, if that does
  /// not depend on its shapes.
  std::optional<capture::Refusal> skip_reason();
  /// After that: whether to record it. `shapes` is a hash of its tensors' sizes, and `replays` is
  /// the function's count so far.
  bool admits(uint64_t shapes, int64_t replays);
  /// Whether enough recordings are waiting for their backward pass that one more would add nothing.
  bool awaits_backward() const;
  /// Why recording is suspended, or why the latest call was not admitted.
  const std::optional<capture::Refusal>& refusal() const { return refusal_; }
  /// Hands the rest of a back-off to a caller that will not ask meanwhile.
  int64_t take_calls_to_skip();

  /// Why a recording that has come this far should stop, if it should. `descends` says whether the
  /// calls inside the function would be served instead.
  static std::optional<capture::Refusal> limit(Demand demand, bool descends,
                                               const Progress& progress);
  /// Accounts for a recording, however it ended. `cause` is why nothing was replayed.
  void note_recording(const Progress& progress, std::string cause);
  /// Set if replays of this recording would cost more than they save.
  std::optional<capture::Refusal> loss(const Progress& progress, bool is_exact) const;
  void note_compiled();
  /// What keeps one program from serving all sizes, if anything is known to.
  void note_pin(std::optional<capture::Refusal> pin) { pin_ = std::move(pin); }
  /// The host has found more that varies, so the recordings so far say little about the next.
  void note_learning();
  void add_awaited_backwards(int more) { awaited_backwards_ += more; }

  /// Whether a refusal by the host is final, which it is once it has recurred. A first call
  /// imports, warns and fills caches, and so may a call with new shapes.
  bool is_final(const Recurrence& refusal, bool in_backward);
  /// The host had no objection to a recording.
  void note_accepted(bool in_backward);
  void note_refusal(capture::Refusal reason, Severity severity);

 private:
  /// The calls with one set of shapes that no program covered.
  struct Misses {
    int64_t calls = 0;
    int64_t calls_since_attempt = 0;
    int64_t attempts = 0;
  };
  /// Since the last replay.
  struct Drought {
    int64_t misses = 0;
    /// On recordings, and what the budget was charged in all.
    Cost spent = 0;
    Cost charged = 0;
    bool has_recurring_shapes = false;
    /// By shapes.
    std::unordered_map<uint64_t, int> recordings;
  };
  /// The few recordings in a row that it takes to get a program.
  struct Attempt {
    int recordings_left = 0;
    uint64_t shapes = 0;
    bool has_changed_shapes = false;
    int lessons = 0;
    /// What is left of its price, which was paid ahead.
    Cost prepaid = 0;
  };
  /// The recordings for any shapes that a chosen call's own replays have yet to pay for.
  struct Debt {
    int recordings = 0;
    Cost cost = 0;
  };
  struct Repeats {
    std::unordered_map<std::string, int> by_subject;
    int in_a_row = 0;
  };

  bool is_chosen() const { return demand_ == Demand::Chosen; }
  capture::Refusal churn() const;
  bool continues_attempt(uint64_t shapes);
  bool is_frequent(const Misses& misses) const;
  bool have_been_fruitless(uint64_t shapes) const;
  bool can_afford(const Misses& misses) const;
  Cost price() const;
  Cost rent(const Misses& misses, bool recurs) const;
  void let_calls_pass(Misses& misses, Cost owed);
  void spend(Cost cost);
  void end_attempt();

  const Demand demand_;
  Budget& budget_;
  Work work_;
  std::optional<capture::Refusal> refusal_;
  /// Why the latest recording was made, and why it was refused.
  std::string last_cause_;
  std::optional<capture::Refusal> last_obstacle_;
  std::optional<capture::Refusal> pin_;
  BackOff back_off_;
  Attempt attempt_;
  Drought drought_;
  Debt debt_;
  std::unordered_map<uint64_t, Misses> misses_;
  uint64_t shapes_ = 0;
  Repeats forward_repeats_;
  Repeats backward_repeats_;
  Cost invested_ = 0;
  int64_t replays_seen_ = 0;
  int64_t unasked_calls_ = 0;
  int64_t credit_;
  int free_recordings_;
  int failures_ = 0;
  int awaited_backwards_ = 0;
  bool has_compiled_ = false;
};

/// Whether the ops of a function are worth deferring. Not safe to use from several threads.
class DeferralPolicy {
 public:
  /// Accounts for a call, and says whether to defer its ops.
  bool admits() { return !back_off_.skips(); }
  /// What became of one call's ops.
  struct Call {
    /// What those that were replayed would have cost.
    Cost replayed = 0;
    int64_t segments = 0;
    int64_t eager_ops = 0;
    /// Those of the eager ones that were new.
    int64_t learnt_ops = 0;
    /// See `RecordingPolicy::invested`.
    Cost invested = 0;
  };
  /// Accounts for a call that was deferred. Returns whether `admits` will now turn calls down for a
  /// while.
  bool note_call(const Call& call);

  /// Whether an op that has had so many sets of constants, at one place, should run on its own.
  static bool keeps_changing(int constants);
  /// Whether to run the pending ops before one more op, and before one more backward pass. The call
  /// may be a whole loop, whose turns should share a program.
  static bool is_too_long(int64_t ops);
  static bool is_a_loop(int64_t ops, int64_t backward_passes);
  /// How many bytes the pending ops may keep alive, after the host has dropped them.
  static int64_t most_bytes_held();
  /// Whether a function that has recorded so many ops should forget them all.
  static bool holds_too_many(int64_t ops);
  /// Whether to copy an operand that the host may change, for an op on so many bytes besides.
  static bool is_worth_a_copy(int64_t bytes, int64_t other_bytes);

 private:
  BackOff back_off_;
  /// What calls have gained, less what their programs cost.
  Cost balance_ = 0;
  Cost invested_ = 0;
  Cost balance_when_judged_ = 0;
  int falls_in_a_row_ = 0;
  /// Since the calls were last judged.
  int64_t calls_ = 0;
  Cost gain_ = 0;
  /// Set once any of the first calls has gained, until those are judged.
  bool is_excused_ = false;
  bool has_been_judged_ = false;
};

/// Whether a program that exists is still worth running. Threads may race here, which only shifts
/// when the answer changes.
class ProgramPolicy {
 public:
  /// Accounts for a call, and says whether to serve it.
  bool admit();
  /// The call had to be done again eagerly, or gained nothing. Returns whether `admit` will now
  /// turn calls down for a while.
  bool note_loss();
  /// The call found nothing that could ever be replayed, so the next ones are turned down at once.
  void note_futility();
  /// Returns whether the program should be dropped. `replays` is its count of those that passed.
  bool note_failed_check(int64_t replays);

  /// It takes the place of a program that was replayed `replays` times.
  void succeed(const ProgramPolicy& predecessor, int64_t replays);
  /// Whether to compile yet another in its place.
  bool may_be_replaced() const;

 private:
  std::atomic<int64_t> debt_ = 0;
  std::atomic<int64_t> calls_to_skip_ = 0;
  std::atomic<int64_t> last_back_off_ = 0;
  std::atomic<int64_t> failed_checks_ = 0;
  /// How many programs in a row, ending with the one that this replaced, were soon replaced.
  std::atomic<int> short_lived_predecessors_ = 0;
};

/// What descent does with the calls of one Python function from one caller.
class CallPolicy {
 public:
  enum class Action : uint8_t {
    /// Run it, and look at nothing inside.
    Skip,
    /// Run it, and look at the calls inside.
    Descend,
    /// The same, and count its work.
    Measure,
  };

  /// Accounts for a call, and says whether to hand it to a compiled function. `step` counts the
  /// backward passes so far. `in_measurement` says whether a call around this one is being
  /// measured, and so may turn out to be the better choice.
  bool should_serve(int64_t step, bool in_measurement);
  /// Whether the latest call follows another in the same step. The layers of a model see the same
  /// shapes, which says nothing of the next batch.
  bool is_a_repeat() const;
  /// Whether the latest call should run eagerly all the same, so that reports know what it takes.
  bool is_a_sample() const;
  /// For a call that is not served after all.
  Action action();
  /// After `Measure`. None if the call ran more than `most_ops_measured` ops.
  void note_work(const std::optional<Work>& work, int64_t backward_passes);
  /// After `Skip`: the call made this many autograd nodes.
  void note_nodes(int64_t nodes);
  /// The next calls cannot be served, or are not worth it.
  void block(int64_t calls) { blocked_.begin_for(calls); }
  void block_for_good() { blocked_.begin_for_good(); }

  const Work& work() const { return work_; }
  int64_t backward_passes() const { return backward_passes_; }
  bool has_work() const { return has_work_; }
  bool is_candidate() const { return is_candidate_ && blocked_.remaining() == 0; }
  int64_t calls() const { return calls_; }

  static int64_t most_ops_measured();
  /// For the code around all calls, each time that descent starts to watch it.
  static int64_t ops_measured_on_waking();
  /// How many calls with no work in them it takes for descent to stop watching, when it has done so
  /// `times` before.
  static int64_t idle_calls_allowed(int times);

 private:
  Work work_;
  int64_t backward_passes_ = 0;
  bool has_work_ = false;
  bool is_candidate_ = false;
  int64_t calls_ = 0;
  int64_t next_measurement_ = 1;
  BackOff blocked_;
  /// In how many steps it was called, and the latest of them.
  int64_t steps_ = 0;
  int64_t last_step_ = -1;
  int64_t calls_in_step_ = 0;
};

/// Which graphs compiled autograd makes programs for. Not safe to use from several threads.
class BackwardPolicy {
 public:
  /// Whether descent should hand a backward pass with this work to compiled autograd.
  static bool is_worth_a_scope(const Work& work, int64_t passes);
  /// Whether descent should make a program of a run with this many nodes that compute something.
  static bool is_worth_a_program(int64_t nodes);
  /// Whether a node whose number has changed this often should run between programs.
  static bool keeps_changing(int changes);
  /// Whether a program that was last looked up so many look-ups ago counts as recent.
  static bool is_recent(uint64_t lookups);

  /// Whether to compile a new structure, when `unreused` recent programs served only one call.
  bool admits(uint64_t structure, int64_t unreused);

 private:
  std::unordered_set<uint64_t> seen_once_;
};

}  // namespace stoker::driver
