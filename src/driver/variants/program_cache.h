#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "capture/interception.h"
#include "driver/host/settings.h"
#include "driver/program/counters.h"
#include "driver/variants/capture.h"
#include "driver/variants/compiler.h"
#include "driver/variants/saved_tensor_hooks.h"
#include "driver/variants/size_history.h"
#include "driver/variants/variant.h"

namespace stoker::driver {

/// The state of one compiled function: its variants, the recordings that a second one has yet to
/// confirm, and its refusals. Calls and backward passes share it, from any thread.
///
/// Its lock is never held while host code runs or a host guard is destroyed, so it cannot deadlock
/// with the GIL.
class ProgramCache {
 public:
  using Variants = std::vector<VariantRef>;

  explicit ProgramCache(Settings settings);

  const Settings& settings() const { return settings_; }
  const std::shared_ptr<Budget>& budget() const { return budget_; }
  Counters& counters() { return counters_; }
  CallHistory& calls() { return calls_; }
  SizeHistory& sizes() { return sizes_; }
  VariantCompiler& compiler() { return compiler_; }
  bool checks_every_call() const { return compiler_.audits(); }

  /// The one that was published or promoted last comes first.
  std::shared_ptr<const Variants> variants() const;
  /// Adds a variant, in place of `replaced` if that is given.
  void publish(VariantRef variant, const Variant* replaced = nullptr);
  void promote(const VariantRef& variant);
  void withdraw(const Variant* variant);
  bool holds(const Variant* variant) const;
  void clear();

  /// What is known of the recordings with one key.
  struct KeyHistory {
    int recordings = 0;
    /// How many variants have been published for it.
    int published = 0;
    /// A forward with this key went without a backward that could be recorded.
    bool went_without_backward = false;
  };
  /// Counts a recording, and returns what was known before it.
  KeyHistory count_recording(Digest key);
  KeyHistory lookup(Digest key) const;
  void note_no_backward(Digest key);

  /// Compares a recording that agrees with no other to the one before it, and says how they differ
  /// if nothing in their arguments accounts for it.
  std::optional<capture::Refusal> compare_with_last(const Capture& capture);

  /// The host has found more that varies, and so records otherwise from now on.
  void note_learning();

  /// State that recordings touched without the host listing it.
  std::vector<at::Tensor> found_state() const;
  /// The devices that recordings used, other than the CPU.
  std::vector<ir::Device> found_devices() const;
  void learn_state(const capture::Trace& trace);

  /// Whether its recordings may have symbols. Backends for other devices than the CPU take none.
  bool takes_symbols() const { return compiler_.takes_symbols() && found_devices().empty(); }
  /// For a call that no program covers, with a hash of its sizes: what the policy is to know it by.
  /// Calls that one program would serve count as alike.
  uint64_t class_of_shapes(uint64_t shapes);
  /// Accounts for such a call that is not up for recording.
  void note_miss(uint64_t shapes);
  /// For a recording that has no model: which of its sizes are to be symbols. May be null.
  capture::Varies varying_sizes();
  /// After that recording.
  void learn_sizes(const capture::Symbols& symbols);

  /// What has been seen of these saved-tensor hooks.
  std::shared_ptr<HookRecord> hook_record(const HookIdentity& hooks);

  template <class Use>
  auto with_policy(const Use& use) {
    const std::scoped_lock lock(mutex_);
    return use(policy_);
  }

  /// Why recording is suspended, if it is.
  std::optional<capture::Refusal> refusal() {
    return with_policy([](RecordingPolicy& policy) { return policy.refusal(); });
  }
  /// Has the policy decide whether the host's refusal is provisional, where the host has not.
  void judge(Replayability& replayability, bool in_backward);
  /// Notes why a recording was refused, and tells the policy.
  void note_refusal(const capture::Refusal& refusal, Severity severity);
  /// The guards have missed something: drops every variant, and records no more.
  void invalidate(const capture::Refusal& finding);
  bool owes_warning() const { return !has_warned_; }
  /// True once unless descent chose the function, and once more after `invalidate`.
  bool should_warn() { return !has_warned_.exchange(true); }
  /// Runs work that compiles. If that fails, the recording policy backs off, and this returns
  /// false. `symbols` are those of the recording.
  bool try_compile(const capture::Symbols& symbols, c10::function_ref<void()> work);

  /// For a fault in the compiler. Where a recording has symbols, constants are tried first.
  void note_fault(const capture::Symbols& symbols, const InternalError& error);

  void note(std::string event);
  std::vector<std::string> history() const;

 private:
  void keep_constant(const capture::Symbols& symbols, std::span<const int> which,
                     const InternalError& cause);
  /// Builds the next list of variants from the present one.
  void edit(c10::function_ref<void(Variants&)> change);

  const Settings settings_;
  const std::shared_ptr<Budget> budget_ =
      settings_.chosen_under ? settings_.chosen_under : std::make_shared<Budget>();
  Counters counters_{*budget_, settings_.demand() == Demand::Chosen};
  CallHistory calls_;
  SizeHistory sizes_;
  VariantCompiler compiler_{settings_, counters_};

  std::atomic<bool> has_warned_ = settings_.demand() == Demand::Chosen;
  std::atomic<bool> is_invalidated_ = false;

  mutable std::mutex mutex_;
  std::shared_ptr<const Variants> variants_ = std::make_shared<const Variants>();
  std::map<Digest, KeyHistory> key_histories_;
  ir::Subgraph last_graph_;
  uint64_t last_arguments_key_ = 0;
  std::vector<capture::WeakTensor> found_state_;
  std::vector<ir::Device> found_devices_;
  std::map<uint64_t, std::shared_ptr<HookRecord>> hook_records_;
  RecordingPolicy policy_{settings_.demand(), *budget_};
  std::deque<std::string> history_;
};

capture::Refusal compiler_fault(const std::exception& error);

/// Such as "it does this (file:line). Do that."
std::string to_text(const capture::Refusal& refusal);
/// Throws `Unsupported` under `fullgraph`.
void throw_if_required(const Settings& settings, const capture::Refusal& refusal);
/// After that, the one warning about running eagerly, if it has yet to be given.
std::optional<std::string> warning_for(ProgramCache& programs, const capture::Refusal& refusal);

}  // namespace stoker::driver
