#include "driver/variants/program_cache.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <new>
#include <numeric>
#include <stdexcept>
#include <unordered_set>

#include <stoker/errors.h>
#include "support/check.h"
#include "support/log.h"
#include "support/redact.h"
#include "support/stopwatch.h"

namespace stoker::driver {
namespace {

/// Each holds guards and a plan, but no arena.
constexpr size_t kMostVariants = 128;
constexpr size_t kMostKeys = 4096;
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
  if (dynamic_cast<const Unsupported*>(&error) != nullptr) {
    return {.cause = error.what(), .remedy = "Choose another backend or another device."};
  }
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
      dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) {
    return {.cause = "there was not enough memory to compile it",
            .remedy = "Free some memory, or raise the process's limit."};
  }
  return {.cause = concat("compiling it failed: ", redacted(error.what())),
          .remedy = "This is a fault in stoker or its backend: please report it."};
}

ProgramCache::ProgramCache(Settings settings) : settings_(validated(std::move(settings))) {}

std::shared_ptr<const ProgramCache::Variants> ProgramCache::variants() const {
  const std::scoped_lock lock(mutex_);
  return variants_;
}

void ProgramCache::edit(c10::function_ref<void(Variants&)> change) {
  std::shared_ptr<const Variants> outgoing;  // Destroyed after the lock is released.
  const std::scoped_lock lock(mutex_);
  outgoing = variants_;
  auto next = std::make_shared<Variants>(*variants_);
  change(*next);
  variants_ = std::move(next);
}

void ProgramCache::publish(VariantRef variant, const Variant* replaced) {
  // The backward pass of an earlier call may still be recorded.
  if (is_invalidated_) {
    return;
  }
  edit([&](Variants& variants) {
    ++key_histories_[variant->key].published;
    policy_.note_compiled();
    std::erase_if(variants, [&](const VariantRef& other) { return other.get() == replaced; });
    variants.insert(variants.begin(), std::move(variant));
    variants.resize(std::min(variants.size(), kMostVariants));
  });
}

void ProgramCache::promote(const VariantRef& variant) {
  edit([&](Variants& variants) {
    if (const auto found = std::ranges::find(variants, variant); found != variants.end()) {
      std::rotate(variants.begin(), found, found + 1);
    }
  });
}

void ProgramCache::withdraw(const Variant* variant) {
  edit([&](Variants& variants) {
    std::erase_if(variants, [&](const VariantRef& other) { return other.get() == variant; });
  });
}

bool ProgramCache::holds(const Variant* variant) const {
  const auto all = variants();
  return std::ranges::find(*all, variant, &VariantRef::get) != all->end();
}

void ProgramCache::clear() {
  edit([](Variants& variants) { variants.clear(); });
  ir::Subgraph dropped;
  const std::scoped_lock lock(mutex_);
  dropped.swap(last_graph_);
}

ProgramCache::KeyHistory ProgramCache::count_recording(Digest key) {
  const std::scoped_lock lock(mutex_);
  if (key_histories_.size() >= kMostKeys) {
    key_histories_.clear();
  }
  const KeyHistory before = key_histories_[key];
  ++key_histories_[key].recordings;
  return before;
}

ProgramCache::KeyHistory ProgramCache::lookup(Digest key) const {
  const std::scoped_lock lock(mutex_);
  const auto found = key_histories_.find(key);
  return found == key_histories_.end() ? KeyHistory{} : found->second;
}

void ProgramCache::note_no_backward(Digest key) {
  const std::scoped_lock lock(mutex_);
  key_histories_[key].went_without_backward = true;
}

std::optional<capture::Refusal> ProgramCache::compare_with_last(const Capture& capture) {
  ir::Subgraph last;
  {
    const std::scoped_lock lock(mutex_);
    last = std::exchange(last_graph_, capture.graph);
    const uint64_t arguments_key = capture.summary.arguments_key;
    if (std::exchange(last_arguments_key_, arguments_key) != arguments_key || !last) {
      return std::nullopt;
    }
  }
  return disagreement(*last, *capture.graph);
}

void ProgramCache::note_learning() {
  ir::Subgraph dropped;
  const std::scoped_lock lock(mutex_);
  dropped.swap(last_graph_);
  policy_.note_learning();
}

std::vector<at::Tensor> ProgramCache::found_state() const {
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

std::vector<ir::Device> ProgramCache::found_devices() const {
  const std::scoped_lock lock(mutex_);
  return found_devices_;
}

void ProgramCache::learn_state(const capture::Trace& trace) {
  const std::scoped_lock lock(mutex_);
  for (const ir::Device device : trace.devices) {
    if (std::ranges::count(found_devices_, device) == 0) {
      found_devices_.push_back(device);
    }
  }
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

capture::Varies ProgramCache::varying_sizes() {
  if (!takes_symbols()) {
    return nullptr;
  }
  return
      [this](const capture::SizeSite& site, int64_t value) { return sizes_.varies(site, value); };
}

uint64_t ProgramCache::class_of_shapes(uint64_t shapes) {
  return takes_symbols() && sizes_.note_call(shapes) ? RecordingPolicy::kAnyShapes : shapes;
}

void ProgramCache::note_miss(uint64_t shapes) {
  shapes = class_of_shapes(shapes);
  with_policy([&](RecordingPolicy& policy) { policy.note_miss(shapes); });
}

void ProgramCache::learn_sizes(const capture::Symbols& symbols) {
  if (sizes_.note_recording(symbols)) {
    note_learning();
  }
  for (const capture::Symbols::Pin& pin : symbols.pins) {
    const capture::Refusal text = as_refusal(pin, symbols);
    note(concat("  ", text.cause, cite_line(text.where.file, text.where.line), ": ", pin.size,
                " is ", pin.value));
  }
  const std::vector<capture::Refusal> pins = sizes_.pins();
  const std::scoped_lock lock(mutex_);
  policy_.note_pin(pins.empty() ? std::nullopt : std::optional(pins.front()));
}

std::shared_ptr<HookRecord> ProgramCache::hook_record(const HookIdentity& hooks) {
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

void ProgramCache::judge(Replayability& replayability, bool in_backward) {
  const std::scoped_lock lock(mutex_);
  if (!replayability.refusal) {
    policy_.note_accepted(in_backward);
  } else if (replayability.recurrence) {
    replayability.provisional = !policy_.is_final(*replayability.recurrence, in_backward);
    if (replayability.provisional && replayability.is_harmless) {
      replayability = {};
    }
  }
}

void ProgramCache::note_refusal(const capture::Refusal& refusal, Severity severity) {
  note("  not replayable, because " + to_text(refusal));
  with_policy([&](RecordingPolicy& policy) { policy.note_refusal(refusal, severity); });
}

void ProgramCache::invalidate(const capture::Refusal& finding) {
  note_refusal(finding, Severity::Final);
  clear();
  is_invalidated_ = true;
  has_warned_ = false;
}

void ProgramCache::keep_constant(const capture::Symbols& symbols, std::span<const int> which,
                                 const InternalError& cause) {
  for (const int symbol : which) {
    sizes_.keep_constant(symbols.sites[symbol], redacted(cause.what()));
  }
  note(concat("  its sizes stay constants, because ", redacted(cause.what())));
  note_learning();
}

void ProgramCache::note_fault(const capture::Symbols& symbols, const InternalError& error) {
  std::vector<int> all(symbols.size());
  std::iota(all.begin(), all.end(), 0);
  all.empty() ? note_refusal(compiler_fault(error), Severity::Lasting)
              : keep_constant(symbols, all, error);
}

bool ProgramCache::try_compile(const capture::Symbols& symbols, c10::function_ref<void()> work) {
  const Stopwatch stopwatch;
  const auto account =
      c10::make_scope_exit([&] { budget_->seconds_compiling += stopwatch.seconds(); });
  try {
    work();
    return true;
  } catch (const capture::Inexpressible& error) {
    note_refusal(error.refusal, Severity::Lasting);
  } catch (const ir::NeedsConstant& error) {
    keep_constant(symbols, ir::symbols_in(error.size), error);
  } catch (const InternalError& error) {
    note_fault(symbols, error);
  } catch (const std::exception& error) {
    note_refusal(compiler_fault(error), Severity::Lasting);
  }
  return false;
}

void ProgramCache::note(std::string event) {
  log_line(concat(settings_.name, ": ", event));
  const std::scoped_lock lock(mutex_);
  history_.push_back(std::move(event));
  if (history_.size() > kMostHistory) {
    history_.pop_front();
  }
}

std::vector<std::string> ProgramCache::history() const {
  const std::scoped_lock lock(mutex_);
  return {history_.begin(), history_.end()};
}

void throw_if_required(const Settings& settings, const capture::Refusal& refusal) {
  if (settings.fullgraph) {
    throw Unsupported(
        concat("stoker cannot compile ", settings.name, " because ", to_text(refusal)));
  }
}

std::optional<std::string> warning_for(ProgramCache& programs, const capture::Refusal& refusal) {
  const Settings& settings = programs.settings();
  throw_if_required(settings, refusal);
  if (!programs.should_warn()) {
    return std::nullopt;
  }
  return concat("stoker runs ", settings.name, " eagerly because ", to_text(refusal),
                settings.descends ? " The calls inside it are compiled where they can be." : "");
}

}  // namespace stoker::driver
