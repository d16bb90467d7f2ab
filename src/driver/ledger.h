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
#include "driver/capture.h"
#include "driver/compiler.h"
#include "driver/counters.h"
#include "driver/function.h"
#include "driver/pacer.h"
#include "driver/saved_tensor_hooks.h"
#include "driver/variant.h"

namespace stoker::driver {

/// All that one compiled function has learnt: its variants, the recordings that await a second
/// opinion, and its troubles. Calls and backward passes share it, from any thread.
///
/// Its lock is never held while host code runs or a host guard dies, so it cannot deadlock with
/// the GIL.
class Ledger {
 public:
  using Variants = std::vector<VariantRef>;

  explicit Ledger(Settings settings);

  const Settings& settings() const { return settings_; }
  Counters& counters() { return counters_; }
  CallHistory& calls() { return calls_; }
  Compiler& compiler() { return compiler_; }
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
  struct Witness {
    int recordings = 0;
    /// How many variants have been published for it.
    int published = 0;
    /// A forward with this key went without a backward that could be recorded.
    bool went_without_backward = false;
  };
  /// Counts a recording, and returns what was known before it.
  Witness witness(ir::Digest key);
  Witness lookup(ir::Digest key) const;
  void note_no_backward(ir::Digest key);

  /// Compares a recording that agrees with no other to the one before it, and says how they differ
  /// if nothing in their arguments accounts for it.
  std::optional<capture::Refusal> compare_with_last(const Capture& capture);

  /// State that recordings touched without the host listing it.
  std::vector<at::Tensor> found_state() const;
  void learn_state(const capture::Trace& trace);

  /// What has been seen of these saved-tensor hooks.
  std::shared_ptr<HookRecord> hook_record(const HookIdentity& hooks);

  template <class Use>
  auto with_pacer(const Use& use) {
    const std::scoped_lock lock(mutex_);
    return use(pacer_);
  }

  /// Why recording is suspended, if it is.
  std::optional<capture::Refusal> refusal() {
    return with_pacer([](Pacer& pacer) { return pacer.refusal(); });
  }
  /// Notes why a recording came to nothing, and has the pacer respond.
  void set_back(const capture::Refusal& refusal, void (Pacer::*response)(capture::Refusal));
  /// The guards have missed something: drops every variant, and records no more.
  void distrust(const capture::Refusal& finding);
  /// True once, and once more after `distrust`.
  bool should_warn() { return !has_warned_.exchange(true); }
  /// Runs work that compiles. If that fails, the function rests, and this returns false.
  bool attempt(c10::function_ref<void()> work);

  void note(std::string event);
  std::vector<std::string> history() const;

 private:
  /// Builds the next list of variants from the present one.
  void edit(c10::function_ref<void(Variants&)> change);

  const Settings settings_;
  Counters counters_;
  CallHistory calls_;
  Compiler compiler_{settings_, counters_};

  std::atomic<bool> has_warned_ = false;
  std::atomic<bool> is_distrusted_ = false;

  mutable std::mutex mutex_;
  std::shared_ptr<const Variants> variants_ = std::make_shared<const Variants>();
  std::map<ir::Digest, Witness> witnesses_;
  ir::Subgraph last_graph_;
  uint64_t last_arguments_key_ = 0;
  std::vector<capture::WeakTensor> found_state_;
  std::map<uint64_t, std::shared_ptr<HookRecord>> hook_records_;
  Pacer pacer_;
  std::deque<std::string> history_;
};

capture::Refusal compiler_fault(const std::exception& error);

/// Such as "it does this (file:line). Do that."
std::string to_text(const capture::Refusal& refusal);

}  // namespace stoker::driver
