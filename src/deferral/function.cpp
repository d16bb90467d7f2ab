#include "deferral/function.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <array>
#include <functional>
#include <unordered_set>

#include "capture/recording.h"
#include "capture/roots.h"
#include "driver/variants/program_cache.h"
#include "support/check.h"
#include "support/environment.h"
#include "support/redact.h"
#include "support/thread_end.h"

namespace stoker::deferral {
namespace {

/// The latest calls on one thread that left a graph for a later backward pass.
class RecentForwards {
 public:
  static RecentForwards& of_this_thread() {
    thread_local RecentForwards forwards;
    return forwards;
  }

  void add(std::weak_ptr<Function> function, uint64_t first_node, uint64_t end) {
    forwards_[count_++ % forwards_.size()] = {std::move(function), first_node, end};
  }

  /// The function whose nodes the pass is found to reach first, if any.
  std::shared_ptr<Function> reached_from(const engine::edge_list& roots) const {
    const uint64_t oldest =
        forwards_[count_ < forwards_.size() ? 0 : count_ % forwards_.size()].first;
    std::vector<const engine::Node*> nodes;
    std::unordered_set<const engine::Node*> seen;
    const auto add = [&](const engine::Edge& edge) {
      if (const engine::Node* node = edge.function.get();
          node != nullptr && node->thread_id() == at::RecordFunction::currentThreadId() &&
          node->sequence_nr() >= oldest && seen.insert(node).second) {
        nodes.push_back(node);
      }
    };
    std::ranges::for_each(roots, add);
    for (size_t i = 0; count_ > 0 && i < nodes.size(); ++i) {
      for (const auto& [function, first, end] : forwards_) {
        if (nodes[i]->sequence_nr() >= first && nodes[i]->sequence_nr() < end) {
          return function.lock();
        }
      }
      std::ranges::for_each(nodes[i]->next_edges(), add);
    }
    return nullptr;
  }

 private:
  struct Forward {
    std::weak_ptr<Function> function;
    /// The sequence numbers of its nodes.
    uint64_t first = 0;
    uint64_t end = 0;
  };

  std::array<Forward, 16> forwards_;
  size_t count_ = 0;
};

/// A pass that runs through a compiled forward is a call of that function, all of it.
std::optional<engine::variable_list> take_backward(const BackwardRequest& request) {
  if (Deferrer::of_this_thread() != nullptr) {
    Deferrer* const active = Deferrer::active();
    return active != nullptr ? std::optional(active->take_backward(request)) : std::nullopt;
  }
  if (capture::is_recording() || torch::autograd::get_current_graph_task_id() != -1 ||
      is_thread_ending()) {
    return std::nullopt;
  }
  std::optional<engine::variable_list> results;
  if (const auto function = RecentForwards::of_this_thread().reached_from(request.roots)) {
    (*function)([&] { results = engine::run_on_real_engine(request); });
  }
  return results;
}

driver::Settings for_segments(driver::Settings settings) {
  settings.pure = true;
  return settings;
}

std::optional<capture::Refusal> set_up() {
  if (auto refusal = capture::register_fallbacks()) {
    return refusal;
  }
  if (!watch_host_accesses()) {
    return capture::Refusal{.cause = "this system does not let it see which tensors the host reads",
                            .remedy = "Pass .pure = true if the function keeps that promise."};
  }
  allow_for_autograd();
  return std::nullopt;
}

}  // namespace

Function::Function(driver::Settings settings, capture::Location where)
    : compiled_(for_segments(std::move(settings))),
      where_(std::move(where)),
      is_disabled_(env_flag("STOKER_DISABLE")),
      obstacle_(is_disabled_ ? std::nullopt : set_up()) {
  engine::StandIn::retain(engine::StandIn::Client::Deferral, take_backward);
}

Function::~Function() { engine::StandIn::release(); }

void Function::operator()(c10::function_ref<void()> body, Witness witness) {
  if (Deferrer::of_this_thread() != nullptr || capture::is_recording()) {
    return body();
  }
  std::shared_ptr<OpTree> tree = admit();
  if (tree == nullptr) {
    compiled_.programs().counters().add(&Stats::eager_calls);
    return body();
  }
  const uint64_t first_node = at::sequence_number::peek();
  const driver::Counters& counters = compiled_.programs().counters();
  const driver::Cost replayed = counters.replayed();
  Deferrer call(std::move(tree), compiled_, where_);
  try {
    body();
  } catch (...) {
    call.abandon();
    throw;
  }
  call.finish([&] {
    if (witness) {
      witness(call.segment(), call.tally());
    }
  });
  if (const uint64_t end = at::sequence_number::peek();
      end != first_node && !call.tally().ran_backward) {
    RecentForwards::of_this_thread().add(weak_from_this(), first_node, end);
  }
  account_for(call, counters.replayed() - replayed);
}

std::shared_ptr<OpTree> Function::admit() {
  if (is_disabled_) {
    return nullptr;
  }
  if (const auto refusal =
          obstacle_ ? obstacle_
                    : capture::Modes::current().refusal(/*function_modes_are_guarded=*/false)) {
    report(*refusal);
    return nullptr;
  }
  const std::scoped_lock lock(mutex_);
  if (tree_ == nullptr || driver::DeferralPolicy::holds_too_many(tree_->size())) {
    tree_ = std::make_shared<OpTree>(compiled_.programs().takes_symbols());
    compiled_.clear();
  }
  return policy_.admits() || compiled_.programs().settings().fullgraph ? tree_ : nullptr;
}

void Function::account_for(const Deferrer& call, driver::Cost replayed) {
  driver::ProgramCache& programs = compiled_.programs();
  const Deferrer::Tally& tally = call.tally();
  const std::optional<std::string>& departure = call.segment().first_departure();
  if (departure) {
    programs.counters().add(&Stats::recordings);
    programs.note(concat("recording ", programs.counters().read().recordings, ": it ", *departure));
  } else if (tally.served_segments == 0) {
    programs.counters().add(&Stats::eager_calls);
  }
  const driver::Cost invested =
      programs.with_policy(std::mem_fn(&driver::RecordingPolicy::invested));
  std::unique_lock lock(mutex_);
  const bool backs_off = policy_.note_call({.replayed = replayed,
                                            .segments = tally.served_segments,
                                            .eager_ops = tally.eager_ops,
                                            .learnt_ops = call.segment().learnt_ops(),
                                            .invested = invested});
  lock.unlock();
  if (backs_off) {
    report(tally.foreign_kind
               ? capture::unsupported_tensor_refusal(*tally.foreign_kind)
               : capture::Refusal{
                     .cause = departure ? "its calls keep differing: the latest " + *departure
                                        : "few of its ops can be compiled",
                     .remedy = "Compile a part of it that repeats."});
  }
}

void Function::report(capture::Refusal refusal) {
  refusal.where = where_;
  driver::ProgramCache& programs = compiled_.programs();
  if (const auto warning = driver::warning_for(programs, refusal)) {
    programs.note("it runs eagerly because " + driver::to_text(refusal));
    TORCH_WARN(file_name(where_.file), ":", where_.line, ": ", *warning);
  }
}

}  // namespace stoker::deferral
