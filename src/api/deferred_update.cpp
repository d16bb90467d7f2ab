#include "api/deferred_update.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <deque>
#include <mutex>

#include "capture/weak_tensor.h"
#include "deferral/deferrer.h"
#include "driver/program/aliases.h"
#include "support/check.h"

namespace stoker::api {
namespace {

using deferral::Operation;
using Buffers = std::array<bool, 3>;

/// What a routine does.
struct Update {
  const OptimizerKind* kind;
  optim::Flags flags;
  /// See `optim::Parameter`.
  bool undamped;

  bool operator==(const Update&) const = default;

  void operator()(deferral::Stack& stack) const {
    const optim::Rule& rule = kind->rule;
    const Buffers needs = rule.needs(flags);
    const c10::IValue* written = stack[kWritten].toListRef().data();
    std::vector<optim::Parameter> parameters;
    for (const c10::IValue& gradient : stack[kGradients].toListRef()) {
      optim::Parameter& parameter = parameters.emplace_back(optim::Parameter{
          .value = written++->toTensor(), .grad = gradient.toTensor(), .undamped = undamped});
      for (size_t i = 0; i < needs.size(); ++i) {
        parameter.buffers[i] = needs[i] ? written++->toTensor() : at::Tensor();
      }
    }
    optim::GroupSettings settings{.flags = flags};
    for (size_t i = 0; i < rule.hypers.size(); ++i) {
      settings.hyper[rule.hypers[i]] = stack[kFirstHyper + i].toTensor();
    }
    rule.update(settings,
                {.step = rule.counts_steps() ? stack[kStepsSoFar].toTensor() + 1 : at::Tensor(),
                 .dtype = parameters[0].value.scalar_type(),
                 .device = parameters[0].value.device(),
                 .parameters = parameters});
  }
};

/// Null if the rule does not agree with the stock code. It lasts for ever.
const Operation* routine_for(const Update& update) {
  static std::mutex mutex;
  static auto& known = *new std::deque<std::pair<Update, std::optional<Operation>>>;
  const std::scoped_lock lock(mutex);
  auto found = std::ranges::find(known, update, [](const auto& entry) { return entry.first; });
  if (found == known.end()) {
    const deferral::Undeferred undeferred;
    const optim::Rule& rule = update.kind->rule;
    Operation routine{.name = concat("the step of ", rule.name),
                      .parameters = {{.access = Operation::Parameter::Access::Writes}, {}},
                      .routine = update};
    routine.parameters.resize(kFirstHyper + rule.hypers.size(), {.is_fed = true});
    const bool differs = update.kind->check(*update.kind, update.flags).has_value();
    found = known.emplace(found, update, differs ? std::nullopt : std::optional(routine));
  }
  return found->second ? &*found->second : nullptr;
}

struct Member {
  const at::Tensor* value;
  const at::Tensor* gradient;
  /// Null if it has none yet, or needs none.
  torch::optim::OptimizerParamState* state;
};

struct Group {
  GroupOptions options;
  /// For all but a first step with dampening.
  const Operation* routine = nullptr;
  c10::SmallVector<Member, 16> members;
};

bool is_like(const at::Tensor& tensor, const at::Tensor& value) {
  return tensor.defined() && deferral::is_plain(*tensor.unsafeGetTensorImpl()) &&
         tensor.dtype() == value.dtype() && tensor.device() == value.device() &&
         tensor.sizes() == value.sizes();
}

/// The parameters that have gradients. None if the stock code has to do this update, as it does to
/// give the same bits under deterministic algorithms, and to round as it does in half precision.
std::optional<Group> gather(torch::optim::Optimizer& optimizer, const OptimizerKind& kind,
                            const torch::optim::OptimizerParamGroup& listed) {
  Group group{kind.read(listed.options())};
  group.routine =
      group.options.flags.exact ? nullptr : routine_for({&kind, group.options.flags, false});
  if (group.routine == nullptr) {
    return std::nullopt;
  }
  const Buffers needs = kind.rule.needs(group.options.flags);
  for (const at::Tensor& value : listed.params()) {
    const at::Tensor& gradient = value.unsafeGetTensorImpl()->grad();
    if (!gradient.defined()) {
      continue;
    }
    const auto found = optimizer.state().find(value.unsafeGetTensorImpl());
    auto* state = needs[0] && found != optimizer.state().end() ? found->second.get() : nullptr;
    bool fits = (value.dtype() == at::kFloat || value.dtype() == at::kDouble) &&
                is_like(value, value) && is_like(gradient, value) && !value.is_inference() &&
                (state != nullptr || kind.make_state != nullptr);
    for (size_t i = 0; fits && state != nullptr && i < needs.size(); ++i) {
      fits = !needs[i] || is_like(*kind.fields(*state).buffers[i], value);
    }
    if (!fits) {
      return std::nullopt;
    }
    group.members.push_back({&value, &gradient, state});
  }
  return group;
}

/// Consecutive parameters that one call of a routine updates.
class Run {
 public:
  struct Key {
    const Operation* routine = nullptr;
    at::ScalarType dtype{};
    ir::Device device;
    int64_t steps = 0;

    bool operator==(const Key&) const = default;
  };

  Run(deferral::Deferrer& deferrer, const optim::Rule& rule, const Group& group)
      : deferrer_(deferrer), rule_(rule), options_(group.options) {
    written_.reserve(group.members.size() * (1 + rule.buffers.size()));
    gradients_.reserve(group.members.size());
    counts_.reserve(group.members.size());
  }

  void add(const Key& key, const Member& member, const StateFields& fields) {
    if (key != key_) {
      end();
      key_ = key;
    }
    written_.push_back(*member.value);
    gradients_.push_back(*member.gradient);
    const Buffers needs = rule_.needs(options_.flags);
    for (size_t i = 0; i < needs.size(); ++i) {
      if (needs[i]) {
        written_.push_back(*fields.buffers[i]);
      }
    }
    if (fields.step != nullptr) {
      counts_.emplace_back(fields.step, capture::weaken(*fields.buffers[0]));
    }
  }

  void end() {
    if (gradients_.empty()) {
      return;
    }
    deferral::Stack stack;
    stack.reserve(kFirstHyper + rule_.hypers.size());
    stack.emplace_back(std::exchange(written_, c10::List<at::Tensor>()));
    stack.emplace_back(std::exchange(gradients_, c10::List<at::Tensor>()));
    stack.push_back(rule_.counts_steps() ? static_cast<double>(key_.steps) : c10::IValue());
    for (const optim::Hyper hyper : rule_.hypers) {
      stack.emplace_back(options_.numbers[hyper]);
    }
    deferrer_.take_routine(*key_.routine, stack, [counts = std::exchange(counts_, {})] {
      // A count goes with its buffer, if the function has dropped the optimizer meanwhile.
      for (const auto& [count, buffer] : counts) {
        if (!buffer.expired()) {
          --*count;
        }
      }
    });
  }

 private:
  deferral::Deferrer& deferrer_;
  const optim::Rule& rule_;
  const GroupOptions& options_;
  Key key_;
  c10::List<at::Tensor> written_;
  c10::List<at::Tensor> gradients_;
  std::vector<std::pair<int64_t*, capture::WeakTensor>> counts_;
};

void update(deferral::Deferrer& deferrer, torch::optim::Optimizer& optimizer,
            const OptimizerKind& kind, Group& group) {
  const optim::Flags& flags = group.options.flags;
  const Buffers needs = kind.rule.needs(flags);
  Run run(deferrer, kind.rule, group);
  for (Member& member : group.members) {
    const at::Tensor& value = *member.value;
    const Operation* routine = group.routine;
    if (needs[0] && member.state == nullptr) {
      // A parameter that is listed twice has its state by the second time.
      auto& state = optimizer.state()[value.unsafeGetTensorImpl()];
      if (state == nullptr) {
        const deferral::Undeferred undeferred;
        state = make_zero_state(kind, flags, value);
        routine = routine_for({&kind, flags, group.options.numbers[optim::Hyper::dampening] != 0});
      }
      member.state = state.get();
    }
    const StateFields fields = member.state != nullptr ? kind.fields(*member.state) : StateFields{};
    run.add({routine, value.scalar_type(), value.device(), fields.step ? *fields.step : 0}, member,
            fields);
    if (fields.step != nullptr) {
      ++*fields.step;
    }
    if (!writes_through_data(kind)) {
      driver::set_version(value,
                          value._version() + (flags.decays && flags.decoupled_decay ? 2 : 1));
    }
  }
  run.end();
}

}  // namespace

bool defer_update(torch::optim::Optimizer& optimizer) {
  deferral::Deferrer* const deferrer = deferral::Deferrer::active();
  if (deferrer == nullptr) {
    return false;
  }
  const OptimizerKind& kind = *kind_of(optimizer);
  c10::SmallVector<Group, 2> groups;
  for (const torch::optim::OptimizerParamGroup& listed : optimizer.param_groups()) {
    std::optional<Group> group = gather(optimizer, kind, listed);
    if (!group) {
      return false;
    }
    groups.push_back(*std::move(group));
  }
  for (Group& group : groups) {
    update(*deferrer, optimizer, kind, group);
  }
  return true;
}

const optim::Rule* rule_of(const Operation& operation) {
  const auto* update = operation.routine.target<Update>();
  return update != nullptr ? &update->kind->rule : nullptr;
}

}  // namespace stoker::api
