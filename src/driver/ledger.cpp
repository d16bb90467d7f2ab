#include "driver/ledger.h"

#include <algorithm>
#include <new>
#include <stdexcept>
#include <unordered_set>

#include "support/check.h"
#include "support/log.h"
#include "support/redact.h"

namespace stoker::driver {
namespace {

/// Each holds guards and a plan, but no arena.
constexpr size_t kMostVariants = 128;
constexpr size_t kMostWitnesses = 4096;
constexpr size_t kMostHistory = 64;
constexpr size_t kMostHookRecords = 256;

Settings validated(Settings settings) {
  if (settings.rng != "fast" && settings.rng != "eager") {
    throw std::invalid_argument(
        concat("stoker: rng must be \"eager\" or \"fast\", not \"", settings.rng, '"'));
  }
  if (!(settings.memory_budget >= 0 && settings.memory_budget <= 1)) {
    throw std::invalid_argument(
        concat("stoker: memory_budget must be from 0 to 1, not ", settings.memory_budget));
  }
  return settings;
}

}  // namespace

std::string to_text(const capture::Refusal& refusal) {
  return concat(refusal.cause, cite_line(refusal.where.file, refusal.where.line), ". ",
                refusal.remedy);
}

capture::Refusal compiler_fault(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    return {.cause = "there was not enough memory to compile it",
            .remedy = "Free some memory, or raise the process's limit."};
  }
  return {.cause = concat("compiling it failed: ", redacted(error.what())),
          .remedy = "This is a fault in stoker or its backend: please report it."};
}

Ledger::Ledger(Settings settings) : settings_(validated(std::move(settings))) {}

std::shared_ptr<const Ledger::Variants> Ledger::variants() const {
  const std::scoped_lock lock(mutex_);
  return variants_;
}

void Ledger::edit(c10::function_ref<void(Variants&)> change) {
  std::shared_ptr<const Variants> outgoing;  // Dies after the lock is released.
  const std::scoped_lock lock(mutex_);
  outgoing = variants_;
  auto next = std::make_shared<Variants>(*variants_);
  change(*next);
  variants_ = std::move(next);
}

void Ledger::publish(VariantRef variant, const Variant* replaced) {
  // The backward pass of an earlier call may still be recorded.
  if (is_distrusted_) {
    return;
  }
  edit([&](Variants& variants) {
    ++witnesses_[variant->key].published;
    pacer_.succeed();
    std::erase_if(variants, [&](const VariantRef& other) { return other.get() == replaced; });
    variants.insert(variants.begin(), std::move(variant));
    variants.resize(std::min(variants.size(), kMostVariants));
  });
}

void Ledger::promote(const VariantRef& variant) {
  edit([&](Variants& variants) {
    if (const auto found = std::ranges::find(variants, variant); found != variants.end()) {
      std::rotate(variants.begin(), found, found + 1);
    }
  });
}

void Ledger::withdraw(const Variant* variant) {
  edit([&](Variants& variants) {
    std::erase_if(variants, [&](const VariantRef& other) { return other.get() == variant; });
  });
}

bool Ledger::holds(const Variant* variant) const {
  const auto all = variants();
  return std::ranges::find(*all, variant, &VariantRef::get) != all->end();
}

void Ledger::clear() {
  edit([](Variants& variants) { variants.clear(); });
  ir::Subgraph dropped;
  const std::scoped_lock lock(mutex_);
  dropped.swap(last_graph_);
}

Ledger::Witness Ledger::witness(ir::Digest key) {
  const std::scoped_lock lock(mutex_);
  if (witnesses_.size() >= kMostWitnesses) {
    witnesses_.clear();
  }
  const Witness before = witnesses_[key];
  ++witnesses_[key].recordings;
  return before;
}

Ledger::Witness Ledger::lookup(ir::Digest key) const {
  const std::scoped_lock lock(mutex_);
  const auto found = witnesses_.find(key);
  return found == witnesses_.end() ? Witness{} : found->second;
}

void Ledger::note_no_backward(ir::Digest key) {
  const std::scoped_lock lock(mutex_);
  witnesses_[key].went_without_backward = true;
}

std::optional<capture::Refusal> Ledger::compare_with_last(const Capture& capture) {
  ir::Subgraph last;
  {
    const std::scoped_lock lock(mutex_);
    last = std::exchange(last_graph_, capture.graph);
    if (std::exchange(last_arguments_key_, capture.arguments_key) != capture.arguments_key ||
        !last) {
      return std::nullopt;
    }
  }
  return disagreement(*last, *capture.graph);
}

std::vector<at::Tensor> Ledger::found_state() const {
  std::vector<capture::WeakTensor> weak;
  {
    const std::scoped_lock lock(mutex_);
    weak = found_state_;
  }
  std::vector<at::Tensor> tensors;
  for (const capture::WeakTensor& candidate : weak) {
    if (at::Tensor tensor = capture::lock(candidate); tensor.defined()) {
      tensors.push_back(std::move(tensor));
    }
  }
  return tensors;
}

void Ledger::learn_state(const capture::Trace& trace) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(found_state_, [](const capture::WeakTensor& tensor) { return tensor.expired(); });
  std::unordered_set<const c10::TensorImpl*> known;
  for (const capture::WeakTensor& tensor : found_state_) {
    known.insert(tensor._unsafe_get_target());
  }
  for (const capture::Root& root : trace.roots) {
    if (root.source == capture::Root::Source::State && root.guarded &&
        known.insert(root.tensor._unsafe_get_target()).second) {
      found_state_.push_back(root.tensor);
    }
  }
}

std::shared_ptr<HookRecord> Ledger::hook_record(const HookIdentity& hooks) {
  const std::scoped_lock lock(mutex_);
  if (hook_records_.size() >= kMostHookRecords) {
    hook_records_.clear();
  }
  std::shared_ptr<HookRecord>& record = hook_records_[hooks.code];
  if (!record) {
    record = std::make_shared<HookRecord>(hooks.checkpoint != nullptr);
  }
  return record;
}

void Ledger::set_back(const capture::Refusal& refusal, void (Pacer::*response)(capture::Refusal)) {
  note("  not replayable, because " + to_text(refusal));
  with_pacer([&](Pacer& pacer) { (pacer.*response)(refusal); });
}

void Ledger::distrust(const capture::Refusal& finding) {
  set_back(finding, &Pacer::stop);
  clear();
  is_distrusted_ = true;
  has_warned_ = false;
}

bool Ledger::attempt(c10::function_ref<void()> work) {
  try {
    work();
    return true;
  } catch (const capture::Inexpressible& error) {
    set_back(error.refusal, &Pacer::rest);
  } catch (const std::exception& error) {
    set_back(compiler_fault(error), &Pacer::rest);
  }
  return false;
}

void Ledger::note(std::string event) {
  log_line(concat(settings_.name, ": ", event));
  const std::scoped_lock lock(mutex_);
  history_.push_back(std::move(event));
  if (history_.size() > kMostHistory) {
    history_.pop_front();
  }
}

std::vector<std::string> Ledger::history() const {
  const std::scoped_lock lock(mutex_);
  return {history_.begin(), history_.end()};
}

}  // namespace stoker::driver
