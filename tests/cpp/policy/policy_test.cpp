// These test what the policy is for, and hold for any sensible values of its constants.

#include "driver/policy/policy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace stoker::driver {
namespace {

constexpr Cost kSecond = 1'000'000'000;
constexpr Work kStep{.ops = 100, .bytes = 100'000, .calls = 200};
constexpr int64_t kMany = 100'000;

capture::Refusal because(std::string cause) { return {.cause = std::move(cause)}; }

void exhaust(Budget& budget) {
  while (budget.has_funds()) {
    budget.spend(kSecond / 100);
  }
}

/// Plays the driver for a function whose recordings never lead to a program.
class Caller {
 public:
  Caller(Demand demand, Budget& budget, const Work& work = kStep)
      : policy(demand, budget), work_(work) {
    policy.expect(work);
  }

  /// Returns whether the call was recorded.
  bool call(uint64_t shapes = 0) {
    if (policy.skip_reason() || !policy.admits(shapes, replays)) {
      return false;
    }
    policy.note_recording({.work = work_}, "a number changed");
    return true;
  }

  int64_t recordings_in(int64_t calls, bool varies = false) {
    int64_t recordings = 0;
    for (int64_t i = 0; i < calls; ++i) {
      recordings += call(varies ? ++last_shapes_ : 0) ? 1 : 0;
    }
    return recordings;
  }

  /// How many calls pass before the next recording, up to `kMany`.
  int64_t wait() {
    int64_t calls = 0;
    while (calls < kMany && !call()) {
      ++calls;
    }
    return calls;
  }

  RecordingPolicy policy;
  int64_t replays = 0;

 private:
  Work work_;
  uint64_t last_shapes_ = 0;
};

/// How often `happens` is true in a row, up to `kMany`.
int64_t run_of(const std::function<bool()>& happens) {
  int64_t times = 0;
  while (times < kMany && happens()) {
    ++times;
  }
  return times;
}

TEST(TensorCost, GrowsWithOpsAndBytesWhetherOrNotTheyWereReplayed) {
  EXPECT_EQ(tensor_cost({.nodes = 5, .calls = 5}), 0);
  EXPECT_LT(tensor_cost({.ops = 1}), tensor_cost({.ops = 2}));
  EXPECT_LT(tensor_cost({.ops = 1}), tensor_cost({.ops = 1, .bytes = 1 << 20}));
  EXPECT_EQ(tensor_cost({.ops = 7}), tensor_cost({.replayed_ops = 7}));
}

TEST(Budget, StartsWithASmallAllowance) {
  Budget budget;
  EXPECT_TRUE(budget.has_funds());
  budget.spend(5 * kSecond);
  EXPECT_FALSE(budget.has_funds());
}

TEST(Budget, IsPaidByReplaysAlone) {
  Budget budget;
  exhaust(budget);
  budget.note_eager(100 * kSecond);
  EXPECT_FALSE(budget.has_funds());
  budget.note_replay(kSecond);
  EXPECT_TRUE(budget.has_funds());
  budget.spend(kSecond);
  EXPECT_FALSE(budget.has_funds()) << "only a share of what was replayed may be spent";
}

TEST(Budget, DoesNotSaveUpForAStorm) {
  Budget budget;
  budget.note_replay(100'000 * kSecond);
  budget.spend(60 * kSecond);
  EXPECT_FALSE(budget.has_funds());
}

TEST(BackOff, GrowsEachTimeAndIsLongerForAChosenCall) {
  BackOff requested;
  BackOff chosen;
  EXPECT_FALSE(requested.skips());
  int64_t last = 0;
  for (int round = 0; round < 3; ++round) {
    requested.begin(false);
    chosen.begin(true);
    EXPECT_GT(chosen.remaining(), requested.remaining());
    const int64_t skipped = run_of([&] { return requested.skips(); });
    EXPECT_GT(skipped, last);
    last = skipped;
  }
}

TEST(BackOff, NeverWrapsAround) {
  BackOff back_off;
  for (int round = 0; round < 100; ++round) {
    back_off.begin(true);
    ASSERT_TRUE(back_off.skips()) << round;
    back_off.end();
  }
}

TEST(BackOff, MayBeForGoodOrBeEnded) {
  BackOff back_off;
  back_off.begin_for_good();
  EXPECT_EQ(run_of([&] { return back_off.skips(); }), kMany);
  back_off.end();
  EXPECT_FALSE(back_off.skips());
}

TEST(RecordingPolicy, RecordsWhatTheUserAskedForEvenWithoutFunds) {
  Budget budget;
  exhaust(budget);
  EXPECT_EQ(Caller(Demand::Requested, budget).recordings_in(3), 3);
  EXPECT_EQ(Caller(Demand::Required, budget).recordings_in(50, true), 50);
  EXPECT_EQ(Caller(Demand::Chosen, budget).recordings_in(3), 0);
}

TEST(RecordingPolicy, RecordsAChosenCallOnceItsShapesRecur) {
  Budget budget;
  Caller caller(Demand::Chosen, budget);
  EXPECT_FALSE(caller.call());
  EXPECT_LT(caller.wait(), 8);
}

TEST(RecordingPolicy, NeverRecordsAChosenCallWhoseShapesDoNotRecur) {
  Budget budget;
  Caller caller(Demand::Chosen, budget);
  EXPECT_EQ(caller.recordings_in(kMany, true), 0);
  EXPECT_NE(caller.policy.refusal().value().cause.find("sizes"), std::string::npos);
}

TEST(RecordingPolicy, StillNamesAnObstacleWhenItCannotAffordToTryAgain) {
  Budget budget;
  Caller caller(Demand::Chosen, budget);
  caller.wait();
  caller.policy.note_refusal(because("it prints"), Severity::Lasting);
  caller.policy.take_calls_to_skip();
  exhaust(budget);
  EXPECT_FALSE(caller.call());
  EXPECT_EQ(caller.policy.refusal().value().cause, "it prints");
}

TEST(RecordingPolicy, RecordsAChosenCallWithAFewShapesInTurn) {
  Budget budget;
  Caller caller(Demand::Chosen, budget);
  uint64_t calls = 0;
  EXPECT_LT(run_of([&] { return !caller.call(++calls % 3); }), 64);
}

TEST(RecordingPolicy, NeverRecordsAChosenCallThatCannotGain) {
  Budget budget;
  EXPECT_EQ(Caller(Demand::Chosen, budget, {.ops = 1}).recordings_in(kMany), 0);
}

TEST(RecordingPolicy, RecordsInVainEverMoreRarely) {
  for (const Demand demand : {Demand::Requested, Demand::Chosen}) {
    for (const bool varies : {false, true}) {
      Budget budget;
      Caller caller(demand, budget);
      const int64_t early = caller.recordings_in(kMany, varies);
      EXPECT_LT(early, kMany / 200);
      EXPECT_LE(caller.recordings_in(kMany, varies), early / 4);
    }
  }
}

TEST(RecordingPolicy, StopsRecordingCallsThatAllEndSoonAfterPayingTheirRent) {
  Budget budget;
  exhaust(budget);
  const int64_t life = Caller(Demand::Chosen, budget).wait() + 10;
  int64_t recorded = 0;
  for (int model = 0; model < 1'000; ++model) {
    recorded += Caller(Demand::Chosen, budget).recordings_in(life) > 0 ? 1 : 0;
  }
  EXPECT_LT(recorded, 100);
}

TEST(RecordingPolicy, LooksAtFewOfTheCallsThatArePayingRent) {
  Budget budget;
  exhaust(budget);
  RecordingPolicy policy(Demand::Chosen, budget);
  policy.expect({.ops = 10});
  int64_t looks = 0;
  const int64_t calls = run_of([&] {
    const bool skips = policy.skip_reason().has_value();
    looks += skips ? 0 : 1;
    return skips || !policy.admits(0, 0);
  });
  EXPECT_LT(calls, kMany);
  EXPECT_LT(looks, calls / 10);
}

TEST(RecordingPolicy, LetsCallsWithoutFundsPayARentThatRises) {
  Budget budget;
  exhaust(budget);
  Caller caller(Demand::Chosen, budget);
  std::vector<int64_t> waits;
  while (waits.size() < 6) {
    if (const int64_t calls = caller.wait(); calls > 0) {
      waits.push_back(calls);
    }
  }
  EXPECT_GT(waits[0], 10);
  EXPECT_GT(std::ranges::max(waits), 4 * waits[0]) << testing::PrintToString(waits);
}

TEST(RecordingPolicy, CountsCallsFromBeforeItWasAskedAsRent) {
  Budget budget;
  exhaust(budget);
  Caller caller(Demand::Chosen, budget);
  caller.policy.expect(kStep, kMany);
  EXPECT_LT(caller.wait(), 8);
}

TEST(RecordingPolicy, FinishesAnAttemptAfterTheFundsHaveRunOut) {
  Budget budget;
  Caller caller(Demand::Chosen, budget);
  caller.wait();
  exhaust(budget);
  EXPECT_TRUE(caller.call()) << "a program takes two recordings";
  EXPECT_LT(run_of([&] { return caller.call(); }), 8);
}

TEST(RecordingPolicy, LeavesFundsForTheCallsInsideOneThatNeverSettles) {
  Budget budget;
  EXPECT_LT(Caller(Demand::Chosen, budget).recordings_in(200), 20);
  EXPECT_TRUE(budget.has_funds());
}

TEST(RecordingPolicy, SharesItsBudget) {
  Budget budget;
  for (int function = 0; function < 1'000; ++function) {
    Caller(Demand::Chosen, budget).recordings_in(8);
  }
  EXPECT_EQ(Caller(Demand::Chosen, budget).recordings_in(8), 0);
  budget.note_replay(100 * kSecond);
  EXPECT_GT(Caller(Demand::Chosen, budget).recordings_in(8), 0);
}

TEST(RecordingPolicy, GoesOnRecordingNewShapesWhileReplaysPayForThem) {
  Budget budget;
  Caller caller(Demand::Requested, budget);
  for (uint64_t shapes = 1; shapes < 500; ++shapes) {
    ASSERT_TRUE(caller.call(shapes) && caller.call(shapes)) << shapes;
    caller.policy.note_compiled();
    caller.replays += 10'000;
    budget.note_replay(10'000 * tensor_cost(kStep));
  }
}

TEST(RecordingPolicy, BacksOffByTheSeverityOfARefusal) {
  const auto skipped = [](Severity severity, int times) {
    Budget budget;
    RecordingPolicy policy(Demand::Requested, budget);
    for (int i = 0; i < times; ++i) {
      policy.note_refusal(because("it prints"), severity);
    }
    return run_of([&] { return policy.skip_reason().value_or(because("")).cause == "it prints"; });
  };
  EXPECT_EQ(skipped(Severity::Transient, 1), 0);
  EXPECT_GT(skipped(Severity::Lasting, 1), 0);
  EXPECT_LT(skipped(Severity::Lasting, 1), kMany);
  EXPECT_EQ(skipped(Severity::Transient, 50), skipped(Severity::Lasting, 1));
  EXPECT_EQ(skipped(Severity::Final, 1), kMany);
}

TEST(RecordingPolicy, HandsOverItsBackOff) {
  Budget budget;
  RecordingPolicy policy(Demand::Chosen, budget);
  policy.note_refusal(because("it prints"), Severity::Lasting);
  EXPECT_GT(policy.take_calls_to_skip(), 0);
  EXPECT_FALSE(policy.skip_reason());
}

TEST(RecordingPolicy, TakesARefusalAsFinalOnceItRecurs) {
  const auto tolerated = [](Demand demand, bool may_settle) {
    Budget budget;
    RecordingPolicy policy(demand, budget);
    return run_of([&] { return !policy.is_final({"log", may_settle}, false); });
  };
  EXPECT_GT(tolerated(Demand::Requested, false), 0);
  EXPECT_GT(tolerated(Demand::Requested, true), tolerated(Demand::Requested, false));
  EXPECT_LT(tolerated(Demand::Requested, true), 8);
  EXPECT_LE(tolerated(Demand::Chosen, true), tolerated(Demand::Requested, true));
}

TEST(RecordingPolicy, ForgetsRefusalsWhenARecordingIsAccepted) {
  Budget budget;
  RecordingPolicy policy(Demand::Requested, budget);
  const auto tolerates = [&](bool in_backward) {
    const bool is_final = policy.is_final({"log", false}, in_backward);
    policy.note_accepted(false);
    return !is_final;
  };
  EXPECT_EQ(run_of([&] { return tolerates(false); }), kMany);
  EXPECT_LT(run_of([&] { return tolerates(true); }), 8);
}

TEST(RecordingPolicy, DoesNotTolerateEverNewRefusals) {
  Budget budget;
  RecordingPolicy policy(Demand::Requested, budget);
  int subject = 0;
  EXPECT_LT(run_of([&] { return !policy.is_final({std::to_string(++subject), true}, false); }), 99);
}

TEST(RecordingPolicy, WaitsWhenManyRecordingsAwaitTheirBackwardPass) {
  Budget budget;
  RecordingPolicy policy(Demand::Requested, budget);
  policy.add_awaited_backwards(2);
  EXPECT_FALSE(policy.awaits_backward());
  policy.add_awaited_backwards(50);
  EXPECT_TRUE(policy.awaits_backward());
  policy.add_awaited_backwards(-52);
  EXPECT_FALSE(policy.awaits_backward());
}

TEST(RecordingPolicy, FindsALossOnlyInAChosenCall) {
  Budget budget;
  const RecordingPolicy chosen(Demand::Chosen, budget);
  const Progress guarded{.work = kStep, .guards = 10'000'000};
  const Progress large{.work = {.ops = 10, .bytes = int64_t{1} << 30}};
  EXPECT_FALSE(chosen.loss({.work = kStep}, false));
  EXPECT_TRUE(chosen.loss(guarded, false));
  EXPECT_FALSE(chosen.loss(large, false));
  EXPECT_TRUE(chosen.loss(large, true));
  EXPECT_FALSE(RecordingPolicy(Demand::Requested, budget).loss(guarded, false));
}

/// The ops at which a recording is stopped, to a factor of two.
int64_t longest(Demand demand, bool descends, Progress progress = {}) {
  for (progress.work.ops = 1; progress.work.ops < kSecond; progress.work.ops *= 2) {
    if (RecordingPolicy::limit(demand, descends, progress)) {
      break;
    }
  }
  return progress.work.ops;
}

TEST(Limit, IsLowerWhereTheCallsInsideWouldDoBetter) {
  const int64_t ordinary = longest(Demand::Requested, true);
  EXPECT_GT(ordinary, 5'000);
  EXPECT_LT(longest(Demand::Requested, true, {.is_refused = true}), ordinary);
  EXPECT_LT(longest(Demand::Requested, true, {.backward_passes = 1'000}), ordinary);
  EXPECT_LT(longest(Demand::Requested, true, {.reads = kMany}), ordinary);
  EXPECT_EQ(longest(Demand::Requested, true, {.backward_passes = 4, .reads = 10}), ordinary);
  EXPECT_GT(longest(Demand::Requested, false), ordinary);
}

TEST(Limit, IsHigherForLargeOpsAndAbsentOnlyUnderFullgraph) {
  const int64_t large = longest(Demand::Requested, true, {.work = {.bytes = int64_t{1} << 50}});
  EXPECT_GT(large, longest(Demand::Requested, true));
  EXPECT_LT(large, 10'000'000);
  EXPECT_LT(longest(Demand::Requested, false), 10'000'000);
  EXPECT_GE(longest(Demand::Required, false), kSecond);
}

TEST(Limit, CountsHostWorkToo) {
  EXPECT_TRUE(RecordingPolicy::limit(Demand::Requested, true, {.instructions = kSecond}));
  EXPECT_TRUE(RecordingPolicy::limit(Demand::Requested, true, {.guards = kSecond}));
}

TEST(ProgramPolicy, BearsOccasionalLosses) {
  ProgramPolicy policy;
  for (int call = 0; call < kMany; ++call) {
    ASSERT_TRUE(policy.admit());
    ASSERT_FALSE(call % 10 == 0 && policy.note_loss());
  }
}

TEST(ProgramPolicy, TriesAProgramThatAlwaysLosesEverMoreRarely) {
  ProgramPolicy policy;
  int64_t last = 0;
  for (int round = 0; round < 4; ++round) {
    EXPECT_LT(run_of([&] { return policy.admit() && !policy.note_loss(); }), 1'000);
    const int64_t skipped = run_of([&] { return !policy.admit(); });
    EXPECT_GT(skipped, last);
    EXPECT_LT(skipped, kMany);
    last = skipped;
  }
}

TEST(ProgramPolicy, DropsAProgramWhoseChecksMostlyFail) {
  ProgramPolicy failing;
  const int64_t failures = run_of([&] { return !failing.note_failed_check(0); });
  EXPECT_GT(failures, 0);
  EXPECT_LT(failures, 100);

  ProgramPolicy passing;
  int64_t replays = 0;
  EXPECT_EQ(run_of([&] { return !passing.note_failed_check(replays += 5); }), kMany);
}

TEST(ProgramPolicy, StopsReplacingProgramsThatDieYoung) {
  const auto is_replaceable = [](int64_t replays) {
    std::vector<ProgramPolicy> line(100);
    for (size_t i = 1; i < line.size(); ++i) {
      line[i].succeed(line[i - 1], replays);
    }
    return line.back().may_be_replaced();
  };
  EXPECT_FALSE(is_replaceable(1));
  EXPECT_TRUE(is_replaceable(10'000));
}

/// Plays descent for the calls of one function.
struct Calls {
  /// Returns whether the call was served.
  bool next(bool in_measurement = false) {
    if (policy.should_serve(step, in_measurement)) {
      return true;
    }
    action = policy.action();
    if (action == CallPolicy::Action::Measure) {
      ++measurements;
      policy.note_work(work, backward_passes);
    }
    return false;
  }

  int64_t wait(bool in_measurement = false) {
    return run_of([&] { return !next(in_measurement); });
  }

  std::optional<Work> work = kStep;
  CallPolicy policy;
  CallPolicy::Action action = CallPolicy::Action::Skip;
  int64_t backward_passes = 0;
  int64_t step = 0;
  int64_t measurements = 0;
};

TEST(CallPolicy, ServesACallWithWorkSoonAfterMeasuringIt) {
  Calls calls;
  EXPECT_LT(calls.wait(), 5);
  EXPECT_GT(calls.measurements, 0);
}

TEST(CallPolicy, TimesAFewShortCallsAgainButNoLongOnes) {
  const auto samples = [](const Work& work) {
    Calls calls{.work = work};
    int64_t count = 0;
    for (int64_t i = 0; i < kMany; ++i) {
      count += calls.next() && calls.policy.is_a_sample() ? 1 : 0;
    }
    return count;
  };
  EXPECT_GT(samples(kStep), 1);
  EXPECT_LT(samples(kStep), 10);
  EXPECT_EQ(samples({.ops = 100, .bytes = int64_t{1} << 30}), 0);
}

TEST(CallPolicy, SkipsACallWithNoWorkAndRarelyLooksAgain) {
  Calls calls{.work = Work{}};
  EXPECT_EQ(calls.wait(), kMany);
  EXPECT_EQ(calls.action, CallPolicy::Action::Skip);
  EXPECT_LT(calls.measurements, 20);
}

TEST(CallPolicy, DoesNotServeOneOpHoweverLarge) {
  Calls calls{.work = Work{.ops = 1, .bytes = int64_t{1} << 30}};
  EXPECT_EQ(calls.wait(), kMany);
}

TEST(CallPolicy, LooksInsideACallThatIsTooLongOrHoldsReplays) {
  for (const auto& work : {std::optional<Work>(), std::optional(Work{.replayed_ops = 100})}) {
    Calls calls{.work = work};
    EXPECT_EQ(calls.wait(), kMany);
    EXPECT_EQ(calls.action, CallPolicy::Action::Descend);
  }
}

TEST(CallPolicy, LooksInsideACallThatLoopsOverSteps) {
  Calls calls{.backward_passes = 1'000};
  EXPECT_EQ(calls.wait(), kMany);
  EXPECT_EQ(calls.action, CallPolicy::Action::Descend);
}

TEST(CallPolicy, NoticesWhenACallStartsToDoWork) {
  const auto wait = [](int64_t nodes) {
    Calls calls{.work = Work{}};
    for (int i = 0; i < 200; ++i) {
      calls.next();
    }
    calls.work = kStep;
    calls.policy.note_nodes(nodes);
    return calls.wait();
  };
  EXPECT_LT(wait(0), kMany);
  EXPECT_LT(wait(100), 5);
}

TEST(CallPolicy, LetsTheCallAroundItBeTriedFirst) {
  const int64_t alone = Calls().wait();
  const int64_t inner = Calls().wait(true);
  EXPECT_GT(inner, alone);
  EXPECT_LT(inner, 1'000);

  Calls stepping;
  EXPECT_LT(run_of([&] {
              ++stepping.step;
              return !stepping.next(true);
            }),
            inner);
}

TEST(CallPolicy, LooksInsideABlockedCallUntilTheBlockEnds) {
  Calls calls;
  calls.wait();
  calls.policy.block(300);
  EXPECT_FALSE(calls.policy.is_candidate());
  EXPECT_EQ(calls.wait(), 300);
  EXPECT_NE(calls.action, CallPolicy::Action::Skip);
}

TEST(CallPolicy, WatchesLongerEachTimeUpToABound) {
  EXPECT_GT(CallPolicy::idle_calls_allowed(1), CallPolicy::idle_calls_allowed(0));
  EXPECT_EQ(CallPolicy::idle_calls_allowed(1'000), CallPolicy::idle_calls_allowed(2'000));
}

TEST(RecordingPolicy, CountsEarlierShapesTowardsAProgramForAny) {
  Budget budget;
  Caller caller(Demand::Chosen, budget);
  EXPECT_EQ(caller.recordings_in(2, /*varies=*/true), 0);
  EXPECT_TRUE(caller.call(RecordingPolicy::kAnyShapes));
}

TEST(RecordingPolicy, StopsMakingProgramsForAnyShapesThatDoNotPay) {
  Budget budget;
  Caller caller(Demand::Chosen, budget);
  int64_t recordings = 0;
  for (int call = 0; call < 200; ++call) {
    budget.note_replay(kSecond);
    ++caller.replays;
    if (caller.call(RecordingPolicy::kAnyShapes)) {
      caller.policy.note_compiled();
      ++recordings;
    }
  }
  EXPECT_GT(recordings, 3);
  EXPECT_LT(recordings, 20);
}

TEST(DeferralPolicy, BacksOffOnlyWhereLearningCostsMoreThanReplaysSave) {
  const auto deferred_calls = [](int64_t period) {
    DeferralPolicy policy;
    int64_t deferred = 0;
    for (int64_t call = 0; call < kMany; ++call) {
      if (policy.admits()) {
        policy.note_call(++deferred % period == 0
                             ? DeferralPolicy::Call{.eager_ops = 100, .learnt_ops = 100}
                             : DeferralPolicy::Call{.replayed = tensor_cost(kStep), .segments = 1});
      }
    }
    return deferred;
  };
  EXPECT_EQ(deferred_calls(20), kMany);
  EXPECT_LT(deferred_calls(2), kMany / 100);
}

TEST(DeferralPolicy, BacksOffWhereProgramsKeepCostingMoreThanTheySave) {
  const auto deferred_calls = [](int64_t programs) {
    DeferralPolicy policy;
    int64_t deferred = 0;
    for (int64_t call = 0; call < kMany; ++call) {
      if (policy.admits()) {
        const Cost invested = 100 * tensor_cost(kStep) * std::min(++deferred, programs);
        policy.note_call({.replayed = tensor_cost(kStep), .segments = 1, .invested = invested});
      }
    }
    return deferred;
  };
  EXPECT_EQ(deferred_calls(100), kMany);
  EXPECT_LT(deferred_calls(kMany), kMany / 50);
}

TEST(BackwardPolicy, WantsASettledPassWithManySmallOps) {
  EXPECT_TRUE(BackwardPolicy::is_worth_a_scope(kStep, 1'000));
  EXPECT_FALSE(BackwardPolicy::is_worth_a_scope(kStep, 1));
  EXPECT_FALSE(BackwardPolicy::is_worth_a_scope({.ops = 2}, 1'000));
  EXPECT_FALSE(BackwardPolicy::is_worth_a_scope({.ops = 100, .bytes = int64_t{1} << 34}, 1'000));
}

TEST(BackwardPolicy, WantsToSeeAStructureTwiceOnceProgramsGoUnused) {
  BackwardPolicy policy;
  EXPECT_TRUE(policy.admits(1, 0));
  EXPECT_FALSE(policy.admits(2, 1'000));
  EXPECT_FALSE(policy.admits(3, 1'000));
  EXPECT_TRUE(policy.admits(2, 1'000));
}

}  // namespace
}  // namespace stoker::driver
