// A file repeats one program for ever, so that program has to be valid for all of the function's
// calls. The guards tell which programs fit the modes and the state as they are now. Which of those
// the next calls would run depends on their arguments and on values, and is judged by the calls so
// far.

#include "export/choice.h"

#include <algorithm>
#include <ranges>

#include "capture/roots.h"
#include "driver/variants/program_cache.h"
#include "export/generality.h"

namespace stoker::exporting {
namespace {

using capture::Assignment;
using capture::Root;
using driver::CallSummary;
using driver::Variant;

/// What a program does with one root.
struct Use {
  bool is_in_memory = false;
  bool is_updated = false;
  bool gets_new_grad = false;
};

std::vector<Use> uses_of(const driver::Program& program) {
  std::vector<Use> uses(program.signature().roots().size());
  for (const capture::Wiring::Memory& memory : program.signature().memory()) {
    for (const auto& [root, distance] : memory.roots) {
      uses[root] = {.is_in_memory = true, .is_updated = memory.written};
    }
  }
  for (const Assignment& assignment : program.assignments()) {
    if (assignment.field == Assignment::Field::RootData) {
      uses[assignment.target].is_updated = true;
    } else if (assignment.field == Assignment::Field::RootGrad && assignment.result) {
      uses[assignment.target].gets_new_grad = true;
    }
  }
  return uses;
}

bool is_state(const Root& root) {
  return root.source == Root::Source::State && root.guarded && !root.same_as;
}

std::vector<int> parameters_among(std::span<const Root> roots) {
  std::vector<int> parameters;
  for (int i = 0; i < std::ssize(roots); ++i) {
    if (is_state(roots[i]) && roots[i].facts.requires_grad) {
      parameters.push_back(i);
    }
  }
  return parameters;
}

/// The tensor guards that concern state, but for gradients that the program drops unread.
std::optional<std::string> changed_tensor(const Variant& variant) {
  const driver::Signature& signature = variant.program.signature();
  const std::vector<Use> uses = uses_of(variant.program);
  for (int i = 0; i < std::ssize(uses); ++i) {
    const Root& root = signature.roots()[i];
    if (!is_state(root)) {
      continue;
    }
    const std::string name = capture::label(signature.roots(), i);
    const at::Tensor tensor = capture::lock(root.tensor);
    if (!tensor.defined()) {
      return name + " no longer exists";
    }
    if (!root.facts.matches(*tensor.unsafeGetTensorImpl())) {
      return concat(name, ": ", root.facts.difference(tensor));
    }
    if (!variant.ran_backward || !root.facts.requires_grad) {
      continue;
    }
    if (capture::count_gradient_hooks(tensor) != root.facts.hooks) {
      return "the gradient hooks changed on " + name;
    }
    const bool has_grad = tensor.unsafeGetTensorImpl()->grad().defined();
    if (root.grad ? !has_grad && uses[*root.grad].is_in_memory
                  : has_grad && !uses[i].gets_new_grad) {
      return concat(name, has_grad ? " now has" : " no longer has", " a gradient");
    }
  }
  return std::nullopt;
}

/// Why the variant would not serve a call now, whatever its arguments.
std::optional<std::string> mismatch_reason(const Variant& variant, const capture::Modes& modes) {
  if (variant.modes != modes) {
    return concat(variant.modes.difference(modes),
                  " since it was recorded. Export it under the modes that it is called under.");
  }
  std::optional<std::string> change = variant.guard->changed_state();
  change = change ? change : changed_tensor(variant);
  if (change) {
    *change += " since it was recorded. Undo that, or call the step until it replays again.";
  }
  return change;
}

/// Whether the function is, under these modes, a forward whose results need gradients.
bool is_forward(const driver::ProgramCache::Variants& variants, const capture::Modes& modes) {
  auto found =
      variants | std::views::filter([&](const auto& variant) { return variant->modes == modes; });
  return !found.empty() && std::ranges::all_of(found, [](const auto& variant) {
    return variant->boundary.has_value();
  });
}

/// A function that has only ever been called under one `no_grad` or `autocast` will be again. So
/// will a forward that was trained and then evaluated, since only its evaluation can be exported.
capture::Modes modes_to_export(const driver::ProgramCache::Variants& variants, const Runs& runs) {
  const capture::Modes now = capture::Modes::current();
  const auto differ = [](const auto& a, const auto& b) {
    return a.summary.modes != b.summary.modes;
  };
  const bool follows_calls =
      std::ranges::adjacent_find(runs, differ) == runs.end() || is_forward(variants, now);
  return follows_calls && !runs.empty() ? runs.back().summary.modes : now;
}

bool updates_more(const CallSummary& other, const CallSummary& chosen) {
  return other.updated && !std::ranges::includes(*chosen.updated, *other.updated);
}

/// Whether leaving out such calls would change the training. It would not for an evaluation, or for
/// the same work on other shapes, which a loaded step serves or rejects.
bool matters(const CallSummary& other, const CallSummary& chosen) {
  if (other.modes != chosen.modes || other.is_like(chosen)) {
    return false;
  }
  if (!other.updated || updates_more(other, chosen)) {
    return true;
  }
  const bool is_evaluation = other.updated->empty() && !chosen.updated->empty();
  return !is_evaluation && other.arguments_key == chosen.arguments_key;
}

/// Whether the calls like `other` alternate with the chosen ones: they have come in between, and
/// the gap since the last is no longer than earlier gaps. One that came once and updated nothing
/// more, such as a skipped step, does not count.
bool alternates(const Runs& runs, const CallSummary& other, const CallSummary& chosen) {
  int turns = 0;
  int64_t longest_wait = 0;
  int64_t wait = 0;
  bool has_chosen_run = false;
  bool came_between = false;
  for (const auto& [summary, calls] : runs) {
    has_chosen_run |= summary.is_like(chosen);
    if (summary.is_like(other)) {
      ++turns;
      came_between |= has_chosen_run;
      longest_wait = std::max(longest_wait, std::exchange(wait, 0));
    } else {
      wait += calls;
    }
  }
  return came_between && wait <= longest_wait && (turns > 1 || updates_more(other, chosen));
}

/// A step may leave the update, or the clearing of gradients, to the loop around it.
void reject_half_of_a_step(const driver::Program& program) {
  const std::span<const Root> roots = program.signature().roots();
  const std::vector<Use> uses = uses_of(program);
  const std::vector<int> parameters = parameters_among(roots);
  const bool updates = std::ranges::any_of(parameters, [&](int i) { return uses[i].is_updated; });
  for (const int i : parameters) {
    const Root& root = roots[i];
    const bool gets_grad = uses[i].gets_new_grad || (root.grad && uses[*root.grad].is_updated);
    if (gets_grad && !updates && capture::lock(root.tensor)._version() != root.version) {
      decline("it computes the gradient of ", capture::label(roots, i),
              ", which is updated outside it. Move the optimizer's step into the function.");
    }
    if (uses[i].gets_new_grad && !root.grad) {
      decline("it was recorded with the gradient of ", capture::label(roots, i),
              " cleared, and leaves one behind. Call zero_grad inside the function, and not "
              "between its calls.");
    }
  }
}

}  // namespace

void reject_alternation(const Runs& runs, const CallSummary& chosen) {
  constexpr std::string_view kRemedy =
      "A file holds one program: compile a function that does the same on every call, such as a "
      "whole cycle, and export that.";
  bool has_run_since = false;
  for (auto run = runs.rbegin(); run != runs.rend(); ++run) {
    has_run_since |= run->summary.is_like(chosen);
    if (!matters(run->summary, chosen)) {
      continue;
    }
    if (alternates(runs, run->summary, chosen)) {
      decline("its calls alternate between programs, as when gradients are accumulated. ", kRemedy);
    }
    if (!has_run_since) {
      decline(
          "its latest calls did something other than its compiled program does; explain() says "
          "what changed. Call the step until it replays again.");
    }
  }
}

bool only_accumulates(const driver::Program& program) {
  const std::span<const Root> roots = program.signature().roots();
  const std::vector<Use> uses = uses_of(program);
  bool accumulates = false;
  for (const int i : parameters_among(roots)) {
    if (uses[i].is_updated) {
      return false;
    }
    accumulates |= roots[i].grad && uses[*roots[i].grad].is_updated;
  }
  return accumulates;
}

driver::VariantRef choose_variant(const driver::Function& function) {
  const auto variants = function.programs().variants();
  if (variants->empty()) {
    decline(kHasNoProgram);
  }
  const Runs runs = function.programs().calls().runs();
  const capture::Modes modes = modes_to_export(*variants, runs);
  std::vector<driver::VariantRef> fitting;
  std::ranges::copy_if(*variants, std::back_inserter(fitting),
                       [&](const auto& variant) { return !mismatch_reason(*variant, modes); });
  if (fitting.empty()) {
    const auto nearest = std::ranges::find(*variants, modes, &Variant::modes);
    decline(mismatch_reason(nearest != variants->end() ? **nearest : *variants->front(), modes)
                .value_or(""));
  }

  if (fitting.front()->boundary) {
    decline(kIsForward);
  }
  reject_alternation(runs, fitting.front()->summary);
  // The latest call may have had a program for its own sizes, as a batch of one has.
  driver::VariantRef chosen = fitting.front();
  for (const driver::VariantRef& other : fitting) {
    chosen = generalizes(*other, *chosen) ? other : chosen;
  }
  for (const driver::VariantRef& other : fitting) {
    if (other->summary.updated->size() > chosen->summary.updated->size()) {
      decline(kUpdatesLess);
    }
  }
  reject_half_of_a_step(chosen->program);
  // Variants share the tensors that carry hyperparameters, so the chosen one fills them last.
  chosen->guard->changed_state();
  return chosen;
}

}  // namespace stoker::exporting
