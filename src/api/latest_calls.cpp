#include "api/latest_calls.h"

#include <algorithm>

#include "api/deferred_work.h"
#include "driver/host/host.h"
#include "export/choice.h"
#include "runtime/aten_types.h"

namespace stoker::api {
namespace {

using deferral::Segment;
using deferral::Slot;
using deferral::Step;
using deferral::storage_in;

constexpr int64_t kMostLiteralBytes = 4096;
constexpr size_t kMostLatest = 8;

constexpr const char* kIsSplit =
    "the host reads or writes its tensors in the middle of it, and that code would stay behind. "
    "Return tensors instead, or pass .pure = true to have the values that it reads checked.";
constexpr const char* kIsNew =
    "its latest call ran other ops than the one before. Call it until it replays.";
constexpr const char* kSizesVary =
    "its sizes change from call to call, and the code that computes with them would stay behind. "
    "Pass .pure = true for a file that takes any size, or call it twice with the one to export.";
constexpr const char* kNumbersVary =
    "it gives its ops numbers that change from call to call, and the code that computes them would "
    "stay behind. Keep them in tensors, and update those in place.";
constexpr const char* kTensorsVary =
    "it uses a tensor that is neither an argument nor the same from call to call. Pass that as an "
    "argument, update it in place, or pass .pure = true if it is a constant.";
constexpr const char* kArgumentsOverlap =
    "its arguments shared memory in its latest call. Call it once with copies.";

Source state_at(c10::StorageImpl* storage, int64_t byte_offset) {
  return {
      .kind = Source::Kind::State, .byte_offset = byte_offset, .state = deferral::weaken(storage)};
}

/// Finds the sources of one call's memory.
class SourceFinder {
 public:
  SourceFinder(const Segment& segment, std::span<const at::Tensor> arguments)
      : slots_(segment.slots()), arguments_(arguments) {}

  /// A quick test for what most inputs are.
  bool is_still_state(const Source& source, int index) const {
    const Slot& slot = slots_[index];
    return source.state._unsafe_get_target() == slot.storage &&
           source.byte_offset == slot.byte_offset && slot.memory.use_count() > 1 &&
           std::ranges::none_of(arguments_, [&](const at::Tensor& argument) {
             return storage_in(argument) == slot.storage;
           });
  }

  Source of_slot(int index) {
    const Slot& slot = slots_[index];
    if (slot.kind == Slot::Kind::Made) {
      return {.index = index};
    }
    const bool is_dropped =
        slot.kind == Slot::Kind::Snapshot ? slot.weak.expired() : slot.memory.use_count() == 1;
    if (is_dropped && !slot.is_written && slot.bytes <= kMostLiteralBytes &&
        slot.memory.device_type() == c10::kCPU) {
      return {.kind = Source::Kind::Literal,
              .literal = {static_cast<const char*>(slot.memory.data()) + slot.start(),
                          static_cast<size_t>(slot.bytes)}};
    }
    // Its address only has to differ from any that a later call may find.
    return slot.kind == Slot::Kind::Snapshot && is_dropped
               ? Source{.kind = Source::Kind::State, .state = slot.weak}
               : of_memory(slot.storage, slot.byte_offset, slot.bytes);
  }

  Source of_result(const at::Tensor& result, const ir::Type& type) {
    const int slot = slots_.find(*storage_in(result));
    const int64_t offset = runtime::byte_offset(result);
    return slot >= 0 && slots_[slot].kind == Slot::Kind::Made
               ? Source{.index = slot, .byte_offset = offset}
               : of_memory(storage_in(result), offset, type.bytes());
  }

  bool is_ambiguous = false;

 private:
  Source of_memory(c10::StorageImpl* storage, int64_t offset, int64_t bytes) {
    std::optional<Source> found;
    for (int index = 0; index < std::ssize(arguments_); ++index) {
      const at::Tensor& argument = arguments_[index];
      const int64_t distance =
          storage_in(argument) == storage ? offset - runtime::byte_offset(argument) : -1;
      if (distance >= 0 &&
          distance + bytes <= deferral::extent_of(*argument.unsafeGetTensorImpl())) {
        is_ambiguous = is_ambiguous || found;
        found = {.kind = Source::Kind::Argument, .index = index, .byte_offset = distance};
      }
    }
    return found ? *std::move(found) : state_at(storage, offset);
  }

  const deferral::Slots& slots_;
  std::span<const at::Tensor> arguments_;
};

/// Whether they differ in a number other than an optimizer's.
bool numbers_differ(const Step& end, std::span<const deferral::Number> a,
                    std::span<const deferral::Number> b) {
  // The search goes back no further than the first difference.
  const auto first = std::ranges::mismatch(a, b).in1 - a.begin();
  for (const Step* step = &end; step->numbers > first; step = step->parent) {
    if (step->operation->op &&
        !std::equal(a.begin() + step->first_number(), a.begin() + step->numbers,
                    b.begin() + step->first_number())) {
      return true;
    }
  }
  return false;
}

/// Replaces an item, and notes whether it was another.
template <class Item>
void renew(Item& item, Item now, bool& differs) {
  if (item != now) {
    item = std::move(now);
    differs = true;
  }
}

bool is_ordinary(const at::Tensor& tensor) {
  return !tensor.defined() || deferral::is_plain(*tensor.unsafeGetTensorImpl());
}

/// Makes `call` the present one. Returns why that cannot stand for later ones, or null.
const char* renew(WholeCall& call, const Segment& segment, std::span<const at::Tensor> arguments,
                  std::span<const at::Tensor> results) {
  const Step& end = segment.position();
  const bool is_new = call.end != &end;
  if (is_new) {
    call = {.tree = segment.tree(), .end = &end, .slots = std::vector<Source>(end.slots)};
  }
  const bool numbers_vary = !is_new && numbers_differ(end, call.numbers, segment.numbers());
  call.numbers.assign(segment.numbers().begin(), segment.numbers().end());
  const bool sizes_vary = !std::ranges::equal(call.symbols, segment.symbols());
  call.symbols.assign(segment.symbols().begin(), segment.symbols().end());

  call.arguments.assign(arguments.size(), std::nullopt);
  call.argument_memory.resize(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].defined()) {
      call.arguments[i] = runtime::type_of(arguments[i]);
      call.argument_memory[i] =
          state_at(storage_in(arguments[i]), runtime::byte_offset(arguments[i]));
    }
  }
  SourceFinder finder(segment, arguments);
  bool tensors_vary = false;
  for (int slot = 0; slot < end.slots; ++slot) {
    if (is_new || (call.slots[slot].kind != Source::Kind::Made &&
                   !finder.is_still_state(call.slots[slot], slot))) {
      renew(call.slots[slot], finder.of_slot(slot), tensors_vary);
    }
  }
  size_t count = 0;
  for (const at::Tensor& result : results) {
    if (result.defined()) {
      call.results.resize(std::max(call.results.size(), count + 1));
      const ir::Type type = runtime::type_of(result);
      renew(call.results[count++], {finder.of_result(result, type), type}, tensors_vary);
    }
  }
  call.results.resize(count);
  return is_new                ? kIsNew
         : sizes_vary          ? kSizesVary
         : numbers_vary        ? kNumbersVary
         : finder.is_ambiguous ? kArgumentsOverlap
         : tensors_vary        ? kTensorsVary
                               : nullptr;
}

std::shared_ptr<const std::set<uint64_t>> updated_by(const WholeCall& call,
                                                     const Segment& segment) {
  auto updated = std::make_shared<std::set<uint64_t>>();
  for (int slot = 0; slot < call.end->slots; ++slot) {
    if (call.slots[slot].kind == Source::Kind::State && segment.slots()[slot].is_written) {
      updated->insert(reinterpret_cast<uintptr_t>(segment.slots()[slot].storage));
    }
  }
  return updated;
}

/// A step may leave the update to the loop around it.
void reject_half_of_a_step(const WholeCall& call) {
  bool owes_update = false;
  for (const Step* step : call.end->path()) {
    const bool updates = std::ranges::any_of(step->operands, [&](const Step::Operand& operand) {
      return operand.is_written && call.slots[operand.slot].kind == Source::Kind::State;
    });
    owes_update = step->is_in_backward || (owes_update && !updates);
  }
  const bool returns_gradient = std::ranges::any_of(call.results, [&](const auto& result) {
    const Step* maker = call.end;
    while (maker->depth > 0 && maker->first_made_slot() > result.first.index) {
      maker = maker->parent;
    }
    return result.first.kind == Source::Kind::Made && maker->is_in_backward;
  });
  if (owes_update && !returns_gradient) {
    exporting::decline(
        "it computes gradients, and leaves the update to the code around it. Move the optimizer's "
        "step into the function.");
  }
}

}  // namespace

void LatestCalls::add(const capture::Modes& modes, const Segment& last, bool is_whole,
                      std::span<const at::Tensor> arguments, std::span<const at::Tensor> results,
                      bool ran_backward) {
  const std::scoped_lock lock(mutex_);
  auto latest = std::ranges::find(latest_, modes, &Latest::modes);
  // Switching the modules back, as after an evaluation, leads back to the earlier calls.
  if (latest == latest_.end() ||
      (latest->call.end != &last.position() && latest->modules && latest->modules->difference())) {
    std::erase_if(latest_, [&](const Latest& old) { return old.fits(modes); });
    latest_.resize(std::min(latest_.size(), kMostLatest - 1));
    latest = latest_.insert(latest_.begin(), {.summary = {.modes = modes}});
  }
  latest->has_deferred = has_deferred();
  if (!is_whole || !std::ranges::all_of(arguments, is_ordinary) ||
      !std::ranges::all_of(results, is_ordinary)) {
    *latest = {.summary = {.modes = modes}, .obstacle = kIsSplit};
  } else {
    latest->obstacle = renew(latest->call, last, arguments, results);
    if (latest->obstacle == kIsNew) {
      latest->summary = {.key = {last.position().id},
                         .arguments_key = driver::hash_of_shapes(arguments),
                         .modes = modes,
                         .updated = updated_by(latest->call, last)};
      latest->modules.emplace(modules_);
    }
    if (!ran_backward && std::ranges::any_of(results, [](const at::Tensor& result) {
          return result.defined() && result.requires_grad();
        })) {
      latest->obstacle = exporting::kIsForward;
    }
  }
  history_.add(latest->summary);
}

WholeCall LatestCalls::choose() const {
  const std::scoped_lock lock(mutex_);
  const exporting::Runs runs = history_.runs();
  if (runs.empty()) {
    exporting::decline(exporting::kHasNoProgram);
  }
  const auto under = [&](const capture::Modes& modes) {
    const auto fitting =
        std::ranges::find_if(latest_, [&](const Latest& one) { return one.fits(modes); });
    return fitting != latest_.end() ? fitting : std::ranges::find(latest_, modes, &Latest::modes);
  };
  // As for a pure function: see `exporting::choose_variant`.
  auto latest = under(capture::Modes::current());
  if (latest == latest_.end() || latest->obstacle == exporting::kIsForward) {
    latest = under(runs.back().summary.modes);
  }
  if (latest->obstacle != nullptr) {
    exporting::decline(latest->obstacle);
  }
  if (latest->has_deferred) {
    decline_deferred();
  }
  if (const auto change = latest->modules->difference()) {
    exporting::decline(*change, " since its latest call. Undo that, or call it again.");
  }
  exporting::reject_alternation(runs, latest->summary);
  if (latest->summary.updated->empty() && std::ranges::any_of(runs, [&](const auto& run) {
        return run.summary.modes == latest->summary.modes && run.summary.updated &&
               !run.summary.updated->empty();
      })) {
    exporting::decline(exporting::kUpdatesLess);
  }
  reject_half_of_a_step(latest->call);
  return latest->call;
}

}  // namespace stoker::api
