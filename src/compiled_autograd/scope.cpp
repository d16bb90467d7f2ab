#include "compiled_autograd/scope.h"

#include <c10/util/ScopeExit.h>
#include <stoker/errors.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <utility>

#include "capture/recording.h"
#include "compiled_autograd/pass.h"
#include "driver/program/counters.h"
#include "driver/variants/program_cache.h"
#include "support/check.h"

namespace stoker::compiled_autograd {
namespace {

/// A scope that lasts a whole training run remembers no more than this for `explain`.
constexpr size_t kMaxListed = 256;
constexpr size_t kMaxExplained = 4;

thread_local std::vector<std::shared_ptr<Scope>> entered;

void list_once(std::vector<std::shared_ptr<BackwardProgram>>& list,
               const std::shared_ptr<BackwardProgram>& program) {
  if (list.size() < kMaxListed && std::ranges::find(list, program) == list.end()) {
    list.push_back(program);
  }
}

void add_change(Stats& total, const Stats& before, const Stats& after) {
  for (const auto& [name, counter] : driver::kCounters) {
    total.*counter += after.*counter - before.*counter;
  }
}

}  // namespace

void BackwardHost::warn(const capture::Location& /*where*/, const std::string& message) const {
  TORCH_WARN(message);
}

Scope::Scope(const driver::Settings& settings, const BackwardHost& host)
    : cache_(BackwardCache::of(settings)), host_(host), demand_(settings.demand()) {}

std::shared_ptr<Scope> Scope::current() { return entered.empty() ? nullptr : entered.back(); }

void Scope::enter() { entered.push_back(shared_from_this()); }

bool Scope::leave() {
  // Generators and coroutines may leave their scopes in any order.
  const auto found = std::find(entered.rbegin(), entered.rend(), shared_from_this());
  if (found == entered.rend()) {
    return false;
  }
  entered.erase(std::next(found).base());
  return true;
}

variable_list Scope::execute(BackwardRequest request) {
  // Inside a recording, the pass becomes part of the function that is being recorded.
  const bool is_nested = torch::autograd::get_current_graph_task_id() >= 0;
  const bool is_ours = !capture::is_recording() && !request.gradients.empty() &&
                       request.gradients[0].defined() && !(is_nested && is_chosen());
  if (is_ours && !request.create_graph) {
    if (!is_nested) {
      const std::lock_guard lock(mutex_);
      latest_programs_.clear();
    }
    return run_compiled_pass(*this, std::move(request));
  }
  if (is_ours) {
    note_eager("a pass with create_graph=True, whose work is to build an autograd graph");
  }
  return engine::run_on_real_engine(request);
}

void Scope::call(const std::shared_ptr<BackwardProgram>& program, driver::Call& call) {
  driver::Function& function = program->function();
  if (is_chosen()) {
    // A node runs about two ops.
    const driver::Work work{.ops = 2 * std::ssize(program->structure())};
    function.programs().with_policy(
        [&](driver::RecordingPolicy& policy) { policy.expect(work, earlier_passes_); });
  }
  const Stats before = function.stats();
  const driver::Cost replayed = function.programs().counters().replayed();
  const auto account = c10::make_scope_exit([&] {
    replayed_ += function.programs().counters().replayed() - replayed;
    const Stats after = function.stats();
    const std::lock_guard lock(mutex_);
    add_change(stats_, before, after);
    list_once(programs_, program);
    list_once(latest_programs_, program);
  });
  function(call);
}

void Scope::note_host_code(const std::string& what) {
  if (is_chosen()) {
    return;
  }
  const std::lock_guard lock(mutex_);
  ++host_code_[what];
}

void Scope::note_eager(const std::string& what) {
  if (is_chosen()) {
    return;
  }
  note_host_code(what);
  // This is how the process's counters come to include it.
  driver::Counters().add(&Stats::eager_calls);
  const std::lock_guard lock(mutex_);
  ++stats_.eager_calls;
}

void Scope::refuse(const capture::Refusal& refusal) {
  const std::string message =
      concat("the backward pass runs eagerly because ", refusal.cause, ". ", refusal.remedy);
  if (demand_ == driver::Demand::Required) {
    throw Unsupported(message);
  }
  note_eager(concat("a whole pass, because ", refusal.cause));
  static std::atomic<bool> warned = false;
  if (!is_chosen() && !warned.exchange(true)) {
    host_.warn(refusal.where, concat("stoker: ", message));
  }
}

std::string Scope::explain(bool kernels) const {
  const std::lock_guard lock(mutex_);
  std::string text = concat("compiled autograd: ", stats_.recordings, " recordings, ",
                            stats_.replays, " replays, ", stats_.eager_calls, " eager calls\n");
  if (!host_code_.empty()) {
    text += "Ran as in eager, outside the programs:\n";
  }
  for (const auto& [what, times] : host_code_) {
    text += concat("  ", times, " x ", what, "\n");
  }
  // The latest were made for the reasons that still hold.
  const size_t hidden = kernels ? 0 : programs_.size() - std::min(programs_.size(), kMaxExplained);
  for (const auto& program : std::span(programs_).subspan(hidden)) {
    text += concat("\n", program->explain(kernels));
  }
  if (hidden > 0) {
    text += concat("\nThere are ", hidden, " earlier programs. The kernel listing has them all.\n");
  }
  return text;
}

std::string Scope::graph(std::string_view stage) const {
  const std::lock_guard lock(mutex_);
  if (latest_programs_.empty()) {
    throw std::invalid_argument("graph: no backward pass has been compiled in this scope");
  }
  std::string text;
  for (const auto& program : latest_programs_) {
    text += text.empty() ? "" : "\n";
    text += program->function().graph(stage == "backward" ? "optimized" : stage);
  }
  return text;
}

bool Scope::used_programs() const {
  const std::lock_guard lock(mutex_);
  return !latest_programs_.empty();
}

Stats Scope::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

}  // namespace stoker::compiled_autograd
