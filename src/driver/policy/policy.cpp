#include "driver/policy/policy.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "support/check.h"

namespace stoker::driver {
namespace {

constexpr Cost kMicrosecond = 1'000;
constexpr Cost kMillisecond = 1'000'000;
constexpr int64_t kForever = std::numeric_limits<int64_t>::max();

// Costs. They were measured on MLPs and small transformers, on two cores of an AMD EPYC, and need
// only be right to a factor of two.

constexpr Cost kEagerOp = 3 * kMicrosecond;
/// Each byte that an op makes stands for about three that it reads and writes.
constexpr int64_t kEagerBytesPerNanosecond = 2;
/// Fusion saves about this part of the time that goes to memory.
constexpr int64_t kShareOfBytesSaved = 4;
constexpr Cost kHostCall = 400;
/// Making an autograd node, and running it and its ops in the backward pass.
constexpr Cost kEagerNode = 6 * kMicrosecond;
constexpr Cost kReplay = 5 * kMicrosecond;
/// A compiled forward also makes a node, watches its inputs, and replays a second program.
constexpr Cost kReplayOfAForward = 20 * kMicrosecond;
/// What has been replayed in pieces gains this from being joined.
constexpr Cost kJoinedOp = 300;
constexpr Cost kGuard = 10;
constexpr Cost kRecording = 2 * kMillisecond;
constexpr Cost kRecordedOp = 40 * kMicrosecond;
constexpr Cost kTracedInstruction = 200;
/// A function's first program needs kernels, at about 5 ms each. Later ones mostly reuse them.
constexpr Cost kFirstProgram = 20 * kMillisecond;
constexpr Cost kOpInAFirstProgram = 200 * kMicrosecond;
constexpr Cost kLaterProgram = kMillisecond;
constexpr Cost kOpInALaterProgram = 40 * kMicrosecond;

// Funds.

/// A twentieth of a ten-second run.
constexpr Cost kAllowance = 500 * kMillisecond;
/// A large call that fails must leave something for those inside it.
constexpr Cost kMostChargedInADrought = kAllowance / 3;
/// Savings do not pile up beyond this, or a long good run would pay for a storm of recordings.
constexpr Cost kMostFunds = 8 * kAllowance;
/// A replay saves about half of eager's time, and half of that may be spent again.
constexpr int64_t kShareOfReplaysEarned = 4;
/// What may go to shapes that have not recurred, between two replays.
constexpr Cost kMostSpeculation = 100 * kMillisecond;
/// What the user asked for is worth a first call that fills caches, and two pairs that agree.
constexpr int kFreeRecordings = 6;
/// A chosen call must pay for itself within this many calls, and within this much of its own time.
constexpr int64_t kCallsExpected = 3'000;
constexpr Cost kTimeExpected = 10'000 * kMillisecond;
/// Each attempt multiplies the rent by this. Rare shapes start there, as few of them will come
/// again.
constexpr int64_t kGrowthOfRent = 4;
/// Finding a call's shapes takes as long as a few ops, so one that is paying rent asks only now and
/// then. It should still notice funds soon.
constexpr int64_t kMostCallsUnasked = 64;

// Attempts.

/// The first finds the state, and the second which of it gets rebound.
constexpr int kRecordingsInAnAttempt = 3;
/// Each adds a recording: one for what the step changes, one for what its caller does, and two for
/// host calls.
constexpr int kMostLessonsInAnAttempt = 4;
/// Each recording costs one credit and each replay adds one. A few dozen shapes, at two recordings
/// each, must fit before the first replay.
constexpr int64_t kMostCredit = 160;
/// More integers than this are no sizes but data, such as the rows that a loader picks. Any that is
/// 0 or 1 would need a program of its own.
constexpr int64_t kMostIntegers = 12;
/// A call that takes any shapes always seems to recur, although its guards may never hold twice.
/// This allows for a first program, and for a few more branches.
constexpr int kMostRecordingsInDebt = 12;
/// Shapes recur if they are those of half of all misses, or of an eighth and at least four.
constexpr int64_t kFewestRecurrences = 4;
constexpr int64_t kRarestRecurrence = 8;
/// By then, shapes that recur have done so.
constexpr int64_t kMissesBeforeGivingUp = kFewestRecurrences * kRarestRecurrence;
constexpr size_t kMostShapes = 4'096;
/// A cell that is called at each time step would otherwise be recorded at each.
constexpr int kMostAwaitedBackwards = 8;

/// What differs between a function that the user named and one that descent chose. The first calls
/// of the one import modules, fill caches and make optimizer state. The other is past its first.
struct Patience {
  /// Transient refusals in a row that cause a back-off.
  int failures;
  /// How often the host may refuse for a change of state that could settle, and for other causes.
  int changes;
  int other_refusals;
  /// Recordings with the same shapes and no replay, which show that something else keeps changing.
  int fruitless_recordings;
  int64_t first_back_off;
  int64_t growth_of_back_off;
};
constexpr Patience kRequested{5, 3, 2, 8, 64, 2};
constexpr Patience kChosen{2, 2, 1, 4, 256, 8};
constexpr int64_t kLongestBackOff = int64_t{1} << 40;
constexpr int kMostRefusalsInARow = 24;

// The length of a recording.

/// About 25,000 ops, whose trace takes 40 MB.
constexpr Cost kLongestRecording = 1'000 * kMillisecond;
/// For a call that is known to be refused, or that loops over steps. Its inner calls do better.
constexpr Cost kLongestDoomedRecording = 100 * kMillisecond;
/// Where the time does not matter, or nothing would be served instead, memory sets the limit.
constexpr Cost kLongestRecordingOfAll = 10 * kLongestRecording;
/// More than a cycle of accumulation or a meta-learner has, and fewer than an epoch.
constexpr int64_t kMostBackwardPasses = 16;
/// A line search or an adaptive solver reads a number at each turn, and each becomes a check.
constexpr int64_t kMostReads = 512;

// Programs.

/// A loss takes about what a gain gives, and `admit` has already credited the call with a gain.
constexpr int64_t kDebtOfALoss = 2;
constexpr int64_t kMostDebt = 32;
/// A program whose checks fail more often than they pass costs more than it saves.
constexpr int64_t kFailedChecksAllowed = 8;
/// With fewer replays than this, a program has not saved the time that it took to compile.
constexpr int64_t kReplaysOfAShortLife = 16;
/// A backward pass that is never the same twice would otherwise be compiled on each call.
constexpr int kMostShortLivedPrograms = 8;

// Deferral.

/// A path is replayed on its third call, which among a few dozen shapes comes by then.
constexpr int64_t kCallsJudgedTogether = 64;
/// What deferral adds to an op that runs eagerly all the same, and to one that the tree learns.
constexpr Cost kMatchedOp = 400;
constexpr Cost kLearntOp = 5 * kMicrosecond;
/// A step whose ops keep changing, as a loop over a sequence makes them, needs ever more programs.
/// It is given up once it is this far behind and still falling. Two falls may be a first program
/// and one for a short batch.
constexpr int kMostFallsInARow = 2;
constexpr Cost kMostOverdrawn = kAllowance / 4;
constexpr int kMostSetsOfConstants = 4;
constexpr int64_t kMostOpsInASegment = 25'000;
/// More turns than this in one program would only take longer to compile.
constexpr int64_t kMostOpsInALoop = 5'000;
/// As a GAN's has.
constexpr int64_t kPassesOfALargeStep = 3;
constexpr int64_t kMostBytesHeld = int64_t{32} << 20;
/// About 100 MB.
constexpr int64_t kMostOpsInATree = 100'000;
/// Copying this much takes as long as a few eager ops.
constexpr int64_t kBytesAlwaysCopied = int64_t{256} << 10;
/// A product may read several times what it writes. A look-up in a data set reads next to nothing.
constexpr int64_t kMostCopiedPerOtherByte = 16;

// Descent.

/// A call that could save less is not looked into.
constexpr Cost kLeastSaving = 10 * kMicrosecond;
/// The first two calls are measured, and then ever fewer, since a call may start to do more.
constexpr int64_t kFirstCallsMeasured = 2;
constexpr int64_t kGrowthOfMeasurementInterval = 8;
/// A call that comes many times in a step waits for the call around it to be tried. Where no
/// backward pass marks the steps, it waits this long: two passes through a dozen layers.
constexpr int64_t kCallsBeforeAnInnerChoice = 32;
/// A call that only scales a loss before its backward pass runs a graph that was built elsewhere.
constexpr int64_t kMostNodesBeforeABackward = 1;
/// A short call can take twenty times as long while caches are cold and threads asleep, so it is
/// timed again, a few times in a row, once it is seen to be frequent.
constexpr Cost kLongestSample = kMillisecond;
constexpr int64_t kFirstSample = 256;
constexpr int64_t kSamples = 3;
constexpr int64_t kOpsMeasuredOnWaking = 2'048;
/// Watching adds about 60 ns to a call. The limit doubles each time, so that a step with much
/// Python in it is still seen from its start.
constexpr int64_t kFewestIdleCalls = 4'096;
constexpr int kMostDoublingsOfIdleCalls = 4;

// Backward passes.

/// The forwards have been compiled by then, and the graph has its last form.
constexpr int64_t kPassesBeforeAScope = 8;
/// A program holds all saved tensors until it ends, where eager frees them in turn.
constexpr int64_t kMostBytesInAPass = int64_t{32} << 20;
/// Collecting a node takes about a third of the time that running it does.
constexpr int64_t kFewestNodesInAProgram = 8;
/// Two or three values that recur, such as a scale for the last and shorter batch, are worth a
/// recording each.
constexpr int kChangesUntilVarying = 3;
/// A model whose graph is new on every step, such as a tree network, would compile for ever. Once
/// this many recent programs have served only one call, a structure has to be seen twice.
constexpr int64_t kMostUnreusedPrograms = 16;
constexpr uint64_t kRecentLookups = 1'024;
constexpr size_t kMostSeenOnce = size_t{1} << 16;

/// A forward is recorded and compiled together with its backward pass.
int64_t ops_in_program(const Work& work) { return work.ops + work.replayed_ops + work.nodes; }

Cost recording_cost(const Progress& progress) {
  return kRecording + (kRecordedOp * (progress.work.ops + progress.work.replayed_ops)) +
         (kTracedInstruction * (progress.instructions + progress.guards));
}

Cost compiling_cost(const Work& work, bool is_first) {
  return is_first ? kFirstProgram + (kOpInAFirstProgram * ops_in_program(work))
                  : kLaterProgram + (kOpInALaterProgram * ops_in_program(work));
}

/// What one replay gains. It may be negative.
Cost saving(const Work& work) {
  const Cost overhead = (kEagerOp * work.ops) + (kHostCall * work.calls) +
                        (kEagerNode * work.nodes) + (kJoinedOp * work.replayed_ops);
  return overhead + (work.bytes / kEagerBytesPerNanosecond / kShareOfBytesSaved) -
         (work.nodes > 0 ? kReplayOfAForward : kReplay);
}

const Patience& patience(bool is_chosen) { return is_chosen ? kChosen : kRequested; }

int64_t next_back_off(int64_t last, bool is_chosen) {
  const Patience& limits = patience(is_chosen);
  return last == 0 ? limits.first_back_off
                   : std::min(last, kLongestBackOff) * limits.growth_of_back_off;
}

}  // namespace

Cost tensor_cost(const Work& work) {
  return (kEagerOp * (work.ops + work.replayed_ops)) + (work.bytes / kEagerBytesPerNanosecond);
}

Cost Budget::income() const { return kAllowance + (replayed_ / kShareOfReplaysEarned); }
bool Budget::has_funds() const { return spent_ < income(); }
int64_t Budget::overdraft() const { return std::max<Cost>(spent_ - income(), 0) / kAllowance; }
void Budget::spend(Cost cost) { spent_ = std::max(spent_.load(), income() - kMostFunds) + cost; }

bool BackOff::skips() {
  return std::exchange(remaining_, std::max<int64_t>(remaining_ - 1, 0)) > 0;
}
void BackOff::begin(bool is_chosen) { remaining_ = last_ = next_back_off(last_, is_chosen); }
void BackOff::begin_for_good() { remaining_ = kForever; }

RecordingPolicy::RecordingPolicy(Demand demand, Budget& budget)
    : demand_(demand),
      budget_(budget),
      credit_(kMostCredit),
      free_recordings_(is_chosen() ? 0 : kFreeRecordings) {}

std::optional<capture::Refusal> RecordingPolicy::skip_reason() {
  if (!back_off_.skips()) {
    refusal_.reset();
  }
  return refusal_;
}

void RecordingPolicy::expect(const Work& work, int64_t calls) {
  work_ = work;
  unasked_calls_ = calls;
}

void RecordingPolicy::note_miss(uint64_t shapes) {
  if (misses_.size() >= kMostShapes) {
    misses_.clear();
  }
  if (shapes == kAnyShapes && !misses_.contains(shapes)) {
    // That program would have served the calls so far.
    misses_ = {{shapes, {.calls = drought_.misses, .calls_since_attempt = drought_.misses}}};
  }
  shapes_ = shapes;
  ++misses_[shapes].calls;
  ++misses_[shapes].calls_since_attempt;
  ++drought_.misses;
}

/// The hash may change once, when the host learns of tensors that get rebound.
bool RecordingPolicy::continues_attempt(uint64_t shapes) {
  if (std::exchange(attempt_.shapes, shapes) != shapes && shapes != kAnyShapes &&
      std::exchange(attempt_.has_changed_shapes, true)) {
    attempt_.recordings_left = 0;
  }
  return attempt_.recordings_left > 0;
}

bool RecordingPolicy::is_frequent(const Misses& misses) const {
  // Descent has no reason to think that a call will come again until it has.
  const bool dominates = is_chosen() ? misses.calls >= std::max<int64_t>(2, drought_.misses)
                                     : 2 * misses.calls >= drought_.misses;
  return dominates || (misses.calls >= kFewestRecurrences &&
                       kRarestRecurrence * misses.calls >= drought_.misses);
}

Cost RecordingPolicy::price() const {
  const Progress whole{.work = {.ops = ops_in_program(work_)}};
  return (2 * recording_cost(whole)) + compiling_cost(work_, !has_compiled_);
}

bool RecordingPolicy::can_afford(const Misses& misses) const {
  if (!is_chosen()) {
    return free_recordings_ > 0 || budget_.has_funds();
  }
  const int64_t calls = std::min(kCallsExpected, kTimeExpected / (tensor_cost(work_) + 1));
  return budget_.has_funds() && (misses.calls + calls) * saving(work_) >= price();
}

Cost RecordingPolicy::rent(const Misses& misses, bool recurs) const {
  Cost rent = price() * (recurs ? 1 : kGrowthOfRent);
  for (int64_t attempt = 0; attempt < misses.attempts; ++attempt) {
    rent *= kGrowthOfRent;
  }
  // Programs that die young, as where each round has a new model, raise the rent of all.
  return rent * (is_chosen() ? 1 + budget_.overdraft() : 1);
}

/// Those that pass pay all the same, as if their shapes were mixed like those so far.
void RecordingPolicy::let_calls_pass(Misses& misses, Cost owed) {
  const int64_t calls = std::min(
      {owed / std::max<Cost>(saving(work_), 1), misses.calls_since_attempt / 2, kMostCallsUnasked});
  if (misses.calls >= kFewestRecurrences) {
    back_off_.begin_for(calls);
    misses.calls_since_attempt += calls * std::min(misses.calls, drought_.misses) / drought_.misses;
  }
}

bool RecordingPolicy::have_been_fruitless(uint64_t shapes) const {
  if (shapes == kAnyShapes && debt_.recordings >= kMostRecordingsInDebt) {
    return true;
  }
  const auto recorded = drought_.recordings.find(shapes);
  return recorded != drought_.recordings.end() &&
         recorded->second >= patience(is_chosen()).fruitless_recordings;
}

bool RecordingPolicy::admits(uint64_t shapes, int64_t replays) {
  if (replays > replays_seen_) {
    debt_.cost -= (replays - replays_seen_) * saving(work_);
    debt_ = debt_.cost > 0 ? debt_ : Debt();
    credit_ = std::min(kMostCredit, credit_ + replays - std::exchange(replays_seen_, replays));
    drought_ = {};
    failures_ = 0;
  }
  note_miss(shapes);
  Misses& misses = misses_[shapes];
  const bool is_fruitless = have_been_fruitless(shapes);
  if (demand_ == Demand::Required || (continues_attempt(shapes) && !is_fruitless)) {
    return true;
  }

  const bool recurs = is_frequent(misses) && !is_fruitless;
  drought_.has_recurring_shapes |= recurs && misses.calls >= kFewestRecurrences;
  const bool is_promising = recurs || (!is_chosen() && drought_.spent < kMostSpeculation);
  if (!is_promising || !can_afford(misses)) {
    const int64_t calls = std::max(misses.calls_since_attempt, recurs ? unasked_calls_ : 0);
    if (const Cost owed = rent(misses, recurs) - (calls * saving(work_)); owed > 0) {
      refusal_ = churn();
      const bool never_recurs =
          !drought_.has_recurring_shapes && drought_.misses >= kMissesBeforeGivingUp;
      if (is_chosen() && (is_fruitless || never_recurs)) {
        note_refusal(churn(), Severity::Lasting);
        drought_ = {};
        misses_.clear();
      } else if (is_chosen() && recurs) {
        let_calls_pass(misses, owed);
      }
      return false;
    }
    ++misses.attempts;
  }
  misses.calls_since_attempt = 0;
  end_attempt();
  // Many sites begin in one step, and must not all count on the same funds.
  const Cost prepaid = is_chosen() ? std::min(price(), kMostChargedInADrought) : 0;
  spend(prepaid);
  attempt_ = {.recordings_left = kRecordingsInAnAttempt, .shapes = shapes, .prepaid = prepaid};
  return true;
}

bool RecordingPolicy::awaits_backward() const {
  return awaited_backwards_ >= (is_chosen() ? kRecordingsInAnAttempt : kMostAwaitedBackwards);
}

capture::Refusal RecordingPolicy::churn() const {
  const bool has_steady_shapes = misses_.size() == 1 || drought_.has_recurring_shapes;
  if (has_steady_shapes && last_obstacle_) {
    return *last_obstacle_;
  }
  if (pin_) {
    return *pin_;
  }
  if (has_steady_shapes && !has_compiled_) {
    return {.cause = "it has not been called often enough to pay for a program",
            .remedy = "A longer run will compile it."};
  }
  return {.cause = misses_.size() > 1 && !has_compiled_
                       ? "it keeps needing new recordings, as its tensors keep changing their sizes"
                       : "it keeps needing new recordings, lately as " + last_cause_,
          .remedy = misses_.size() > 1 ? "Pad to fewer shapes."
                                       : "Keep what changes in a tensor, or out of the function."};
}

int64_t RecordingPolicy::take_calls_to_skip() {
  const int64_t calls = back_off_.remaining();
  back_off_.end();
  return calls;
}

std::optional<capture::Refusal> RecordingPolicy::limit(Demand demand, bool descends,
                                                       const Progress& progress) {
  const bool loops = progress.backward_passes > kMostBackwardPasses || progress.reads > kMostReads;
  Cost longest = kLongestRecordingOfAll;
  if (descends && (progress.is_refused || loops)) {
    longest = kLongestDoomedRecording;
  } else if (descends) {
    // Recording adds little to ops that are large.
    longest = std::clamp(tensor_cost(progress.work) / 2, kLongestRecording, longest);
  }
  if (demand == Demand::Required || recording_cost(progress) <= longest) {
    return std::nullopt;
  }
  return {{.cause = loops ? "it loops over many steps, or over many values that it reads"
                          : "one call of it is too long to record",
           .remedy = "Compile one step of it, or pass fullgraph=True to record it all the same."}};
}

void RecordingPolicy::spend(Cost cost) {
  invested_ += cost;
  const Cost covered = std::min(cost, attempt_.prepaid);
  attempt_.prepaid -= covered;
  const Cost most = is_chosen() ? kMostChargedInADrought - drought_.charged : cost;
  if (const Cost due = std::min(cost - covered, most); free_recordings_ <= 0) {
    drought_.charged += due;
    budget_.spend(due);
  }
}

void RecordingPolicy::end_attempt() {
  const Cost refund = std::exchange(attempt_, {}).prepaid;
  drought_.charged -= refund;
  budget_.spend(-refund);
}

void RecordingPolicy::note_recording(const Progress& progress, std::string cause) {
  work_ = progress.work;
  last_cause_ = std::move(cause);
  last_obstacle_.reset();
  spend(recording_cost(progress));
  drought_.spent += recording_cost(progress);
  // Forwards are recorded until their backward pass comes.
  drought_.recordings[shapes_] += awaited_backwards_ == 0 ? 1 : 0;
  if (is_chosen() && shapes_ == kAnyShapes) {
    debt_ = {debt_.recordings + 1, debt_.cost + recording_cost(progress)};
  }
  --free_recordings_;
  --attempt_.recordings_left;
  if (--credit_ <= 0) {
    credit_ = kRequested.failures;
    note_refusal(churn(), Severity::Lasting);
  }
}

std::optional<capture::Refusal> RecordingPolicy::loss(const Progress& progress,
                                                      bool is_exact) const {
  // With eager's own bits nothing is fused, and what ATen makes is copied into the arena.
  Work work = progress.work;
  work.bytes = is_exact ? -work.bytes : work.bytes;
  if (!is_chosen() ||
      (saving(work) > kGuard * progress.guards && progress.integers <= kMostIntegers)) {
    return std::nullopt;
  }
  return {{.cause = "a replay of it would cost more than it saves",
           .remedy = "There is nothing to gain here."}};
}

void RecordingPolicy::note_compiled() {
  spend(compiling_cost(work_, !std::exchange(has_compiled_, true)));
  failures_ = 0;
  end_attempt();
}

void RecordingPolicy::note_learning() {
  if (++attempt_.lessons <= kMostLessonsInAnAttempt) {
    ++attempt_.recordings_left;
    --drought_.recordings[shapes_];
    failures_ = 0;
    forward_repeats_.by_subject.clear();
  }
}

bool RecordingPolicy::is_final(const Recurrence& refusal, bool in_backward) {
  Repeats& repeats = in_backward ? backward_repeats_ : forward_repeats_;
  // Each set of shapes may fill a cache of its own.
  const bool depends_on_shapes = refusal.may_settle && !in_backward;
  const int times = ++repeats.by_subject[concat(refusal.subject, depends_on_shapes ? shapes_ : 0)];
  const Patience& limits = patience(is_chosen());
  return times >= (refusal.may_settle ? limits.changes : limits.other_refusals) ||
         ++repeats.in_a_row >= kMostRefusalsInARow;
}

void RecordingPolicy::note_accepted(bool in_backward) {
  (in_backward ? backward_repeats_ : forward_repeats_) = {};
}

void RecordingPolicy::note_refusal(capture::Refusal reason, Severity severity) {
  last_obstacle_ = reason;
  if (severity == Severity::Final) {
    back_off_.begin_for_good();
  } else if ((severity == Severity::Lasting || ++failures_ >= patience(is_chosen()).failures) &&
             back_off_.remaining() == 0) {
    back_off_.begin(is_chosen());
  } else {
    return;
  }
  refusal_ = std::move(reason);
  failures_ = 0;
  debt_ = {};
  end_attempt();
}

bool DeferralPolicy::note_call(const Call& call) {
  const Cost gain = (call.replayed / 2) - (kReplay * call.segments) -
                    (kMatchedOp * call.eager_ops) - (kLearntOp * call.learnt_ops);
  gain_ += gain;
  balance_ = std::min(balance_ + gain, kMostFunds) -
             (call.invested - std::exchange(invested_, call.invested));
  // The first calls also pay for learning what later ones replay.
  is_excused_ = is_excused_ || (gain > 0 && !has_been_judged_);
  if (++calls_ < kCallsJudgedTogether) {
    return false;
  }
  const bool has_fallen = balance_ < std::exchange(balance_when_judged_, balance_);
  falls_in_a_row_ = has_fallen ? falls_in_a_row_ + 1 : 0;
  const bool has_lost = (gain_ < 0 && !is_excused_) ||
                        (falls_in_a_row_ > kMostFallsInARow && balance_ < -kMostOverdrawn);
  calls_ = gain_ = 0;
  is_excused_ = false;
  has_been_judged_ = true;
  if (has_lost) {
    back_off_.begin(/*is_chosen=*/true);
  }
  return has_lost;
}

bool DeferralPolicy::keeps_changing(int constants) { return constants >= kMostSetsOfConstants; }
bool DeferralPolicy::holds_too_many(int64_t ops) { return ops > kMostOpsInATree; }

bool DeferralPolicy::is_too_long(int64_t ops) { return ops >= kMostOpsInASegment; }

bool DeferralPolicy::is_a_loop(int64_t ops, int64_t backward_passes) {
  return backward_passes >= (ops < kMostOpsInALoop ? kMostBackwardPasses : kPassesOfALargeStep);
}

int64_t DeferralPolicy::most_bytes_held() { return kMostBytesHeld; }

bool DeferralPolicy::is_worth_a_copy(int64_t bytes, int64_t other_bytes) {
  return bytes <= std::max(kBytesAlwaysCopied, kMostCopiedPerOtherByte * other_bytes);
}

bool ProgramPolicy::admit() {
  if (debt_ >= kMostDebt) {
    debt_ = 0;
    calls_to_skip_ = last_back_off_ = next_back_off(last_back_off_, /*is_chosen=*/false);
  }
  if (calls_to_skip_ > 0) {
    --calls_to_skip_;
    return false;
  }
  if (debt_ > 0) {
    --debt_;
  }
  return true;
}

bool ProgramPolicy::note_loss() {
  const int64_t before = debt_.fetch_add(kDebtOfALoss);
  return before < kMostDebt && before + kDebtOfALoss >= kMostDebt;
}

void ProgramPolicy::note_futility() { debt_ = kMostDebt; }

bool ProgramPolicy::note_failed_check(int64_t replays) {
  return ++failed_checks_ > replays + kFailedChecksAllowed;
}

void ProgramPolicy::succeed(const ProgramPolicy& predecessor, int64_t replays) {
  if (replays < kReplaysOfAShortLife) {
    short_lived_predecessors_ = predecessor.short_lived_predecessors_ + 1;
  }
}

bool ProgramPolicy::may_be_replaced() const {
  return short_lived_predecessors_ < kMostShortLivedPrograms;
}

bool CallPolicy::should_serve(int64_t step, bool in_measurement) {
  ++calls_;
  if (std::exchange(last_step_, step) != step) {
    ++steps_;
    calls_in_step_ = 0;
  }
  ++calls_in_step_;
  const bool was_blocked = blocked_.skips();
  const bool has_waited =
      !in_measurement || steps_ > kFirstCallsMeasured || calls_ > kCallsBeforeAnInnerChoice;
  return is_candidate_ && !was_blocked && calls_ > kFirstCallsMeasured && has_waited;
}

bool CallPolicy::is_a_repeat() const {
  return steps_ > 1 && calls_in_step_ > 1 && calls_in_step_ <= kCallsBeforeAnInnerChoice;
}

bool CallPolicy::is_a_sample() const {
  return calls_ >= kFirstSample && calls_ < kFirstSample + kSamples &&
         tensor_cost(work_) < kLongestSample;
}

CallPolicy::Action CallPolicy::action() {
  if (calls_ >= next_measurement_) {
    next_measurement_ =
        calls_ < kFirstCallsMeasured ? calls_ + 1 : calls_ * kGrowthOfMeasurementInterval;
    return Action::Measure;
  }
  return has_work_ ? Action::Descend : Action::Skip;
}

void CallPolicy::note_work(const std::optional<Work>& work, int64_t backward_passes) {
  const bool ran_backward = backward_passes > 0;
  work_ = work.value_or(work_);
  backward_passes_ = backward_passes;
  const bool pays = work && work->ops > 1 && saving(*work) >= kLeastSaving;
  is_candidate_ = pays && backward_passes <= kMostBackwardPasses &&
                  !(ran_backward && work->nodes <= kMostNodesBeforeABackward);
  has_work_ = has_work_ || pays || ran_backward || !work || work->replayed_ops > 0;
}

void CallPolicy::note_nodes(int64_t nodes) {
  if (nodes > 2 * work_.nodes && saving({.ops = nodes, .nodes = nodes}) >= kLeastSaving) {
    next_measurement_ = 0;
  }
}

int64_t CallPolicy::most_ops_measured() { return kLongestRecording / kRecordedOp; }
int64_t CallPolicy::ops_measured_on_waking() { return kOpsMeasuredOnWaking; }

int64_t CallPolicy::idle_calls_allowed(int times) {
  return kFewestIdleCalls << std::min(times, kMostDoublingsOfIdleCalls);
}

bool BackwardPolicy::is_worth_a_scope(const Work& work, int64_t passes) {
  return passes > kPassesBeforeAScope && work.bytes <= kMostBytesInAPass &&
         work.ops >= 2 * kFewestNodesInAProgram;
}

bool BackwardPolicy::is_worth_a_program(int64_t nodes) { return nodes >= kFewestNodesInAProgram; }
bool BackwardPolicy::keeps_changing(int changes) { return changes >= kChangesUntilVarying; }
bool BackwardPolicy::is_recent(uint64_t lookups) { return lookups < kRecentLookups; }

bool BackwardPolicy::admits(uint64_t structure, int64_t unreused) {
  if (unreused < kMostUnreusedPrograms || seen_once_.erase(structure) != 0) {
    return true;
  }
  if (seen_once_.size() >= kMostSeenOnce) {
    seen_once_.clear();
  }
  seen_once_.insert(structure);
  return false;
}

}  // namespace stoker::driver
