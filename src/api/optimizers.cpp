#include "api/optimizers.h"

#include <algorithm>

#include "capture/recording.h"
#include "support/check.h"

namespace stoker::api {
namespace {

at::Tensor made_once(at::Tensor& feed) {
  if (!feed.defined()) {
    feed = optim::make_feed();
  }
  return feed;
}

template <class T>
T& grown_to(std::vector<T>& items, size_t index) {
  items.resize(std::max(items.size(), index + 1));
  return items[index];
}

std::optional<double> learning_rate(const torch::optim::OptimizerParamGroup& group) {
  try {
    return group.options().get_lr();
  } catch (const c10::Error&) {
    // The options of a user's own optimizer need not have one.
    return std::nullopt;
  }
}

}  // namespace

at::Tensor ListedOptimizer::hyper_feed(size_t group, optim::Hyper hyper) {
  const std::lock_guard lock(mutex_);
  return made_once(grown_to(hyper_feeds_, group)[hyper]);
}

at::Tensor ListedOptimizer::step_feed(size_t parameter) {
  const std::lock_guard lock(mutex_);
  return made_once(grown_to(step_feeds_, parameter));
}

OptimizerUse::OptimizerUse(ListedOptimizer& listed) : listed_(&listed) {
  const torch::optim::Optimizer& optimizer = listed.optimizer;
  const bool is_stock = listed.kind != nullptr && typeid(optimizer) == listed.kind->type;
  for (const auto& group : optimizer.param_groups()) {
    groups_.push_back({group.params(),
                       listed.kind != nullptr ? listed.kind->read(group.options()) : GroupOptions{},
                       is_stock ? std::nullopt : learning_rate(group)});
    for (const at::Tensor& parameter : group.params()) {
      updated_.push_back({parameter});
    }
  }
}

std::optional<StateFields> OptimizerUse::fields_of(const at::Tensor& parameter) const {
  const auto& states = listed_->optimizer.state();
  const auto found = states.find(parameter.unsafeGetTensorImpl());
  if (found == states.end() || found->second == nullptr) {
    return std::nullopt;
  }
  return listed_->kind->fields(*found->second);
}

/// Lists the group's parameters that have gradients, and makes the state that they lack. `number`
/// is that of its first parameter. The result says why the rule cannot be used, if it cannot.
std::optional<std::string> OptimizerUse::gather(const Group& group, size_t number,
                                                std::vector<optim::Parameter>& parameters) {
  const OptimizerKind& kind = *listed_->kind;
  const std::array<bool, 3> needs = kind.rule.needs(group.options.flags);
  for (const at::Tensor& value : group.parameters) {
    Updated& updated = updated_[number++];
    if (!value.grad().defined()) {
      continue;
    }
    optim::Parameter& parameter = parameters.emplace_back(optim::Parameter{value, value.grad()});
    if (auto obstacle = obstacle_in(parameter)) {
      return obstacle;
    }
    if (needs[0] && !fields_of(value) && kind.make_state != nullptr) {
      const capture::Pause pause;
      listed_->optimizer.state()[value.unsafeGetTensorImpl()] =
          make_zero_state(kind, group.options.flags, value);
      parameter.undamped = group.options.numbers[optim::Hyper::dampening] != 0;
    }
    const std::optional<StateFields> fields = fields_of(value);
    for (size_t i = 0; i < needs.size(); ++i) {
      if (needs[i] && !(fields && fields->buffers[i]->defined())) {
        return concat("no ", kind.rule.buffers[i], " in its state");
      }
      parameter.buffers[i] = updated.buffers[i] = needs[i] ? *fields->buffers[i] : at::Tensor();
    }
    if (writes_through_data(kind)) {
      parameter.value = value.variable_data();
    }
    if (kind.rule.counts_steps()) {
      // A parameter that is listed twice has one count.
      const auto first = std::ranges::find_if(
          updated_, [&](const Updated& other) { return other.parameter.is_same(value); });
      parameter.counters.step = updated.step = listed_->step_feed(first - updated_.begin());
      optim::set_feed(updated.step, static_cast<double>(*fields->step));
    }
    if (auto obstacle = obstacle_in(parameter)) {
      return obstacle;
    }
  }
  return std::nullopt;
}

bool OptimizerUse::update() {
  const optim::Rule& rule = listed_->kind->rule;
  if (options_changed()) {
    refuse_change();
    return false;
  }
  std::vector<std::vector<optim::Parameter>> parameters(groups_.size());
  for (size_t index = 0, number = 0; index < groups_.size(); ++index) {
    auto obstacle = listed_->kind->check(*listed_->kind, groups_[index].options.flags);
    if (!obstacle) {
      obstacle = gather(groups_[index], number, parameters[index]);
    }
    if (obstacle) {
      optim::refuse_update(rule, *obstacle);
      return false;
    }
    number += groups_[index].parameters.size();
  }
  for (size_t index = 0; index < groups_.size(); ++index) {
    Group& group = groups_[index];
    for (const optim::Hyper hyper : rule.hypers) {
      group.feeds[hyper] = listed_->hyper_feed(index, hyper);
      optim::set_feed(group.feeds[hyper], group.options.numbers[hyper]);
    }
    updater_.update(rule, {group.options.flags, group.feeds}, std::move(parameters[index]));
  }
  for (Updated& updated : updated_) {
    if (updated.parameter.grad().defined()) {
      ++updated.times;
      if (rule.counts_steps()) {
        ++*fields_of(updated.parameter)->step;
      }
    }
  }
  return true;
}

bool OptimizerUse::options_changed() const {
  const auto& now = listed_->optimizer.param_groups();
  return !std::ranges::equal(now, groups_, [&](const auto& group, const Group& before) {
    return listed_->kind == nullptr || listed_->kind->read(group.options()) == before.options;
  });
}

void OptimizerUse::refuse_change() const {
  listed_->is_set_by_function = true;
  capture::refuse({.cause = "it changes the parameter groups or the options of " + listed_->name,
                   .remedy = "Step schedulers outside the function, or through stoker::defer."});
}

void OptimizerUse::finish() {
  if (options_changed() || group_difference()) {
    refuse_change();
  }
}

std::optional<std::string> OptimizerUse::group_difference() const {
  const auto& now = listed_->optimizer.param_groups();
  if (now.size() != groups_.size()) {
    return concat(listed_->name, " had ", groups_.size(), " groups and now has ", now.size());
  }
  for (size_t index = 0; index < groups_.size(); ++index) {
    const Group& group = groups_[index];
    if (!std::ranges::equal(now[index].params(), group.parameters, &at::Tensor::is_same)) {
      return concat(listed_->name, ".", index, " has other parameters");
    }
    if (group.fixed_lr && now[index].options().get_lr() != *group.fixed_lr) {
      return concat(listed_->name, ".", index, ".lr was ", *group.fixed_lr, " and is now ",
                    now[index].options().get_lr());
    }
  }
  return std::nullopt;
}

std::optional<std::string> OptimizerUse::refresh() const {
  if (auto difference = group_difference()) {
    return difference;
  }
  if (listed_->is_set_by_function && options_changed()) {
    return concat("the options of ", listed_->name, ", which the function sets, have changed");
  }
  for (size_t index = 0; index < groups_.size(); ++index) {
    const Group& group = groups_[index];
    if (!group.feeds[optim::Hyper::lr].defined()) {
      continue;
    }
    const auto now = listed_->kind->read(listed_->optimizer.param_groups()[index].options());
    if (now.flags != group.options.flags) {
      return concat("an option of ", listed_->name, ".", index, " was switched on or off");
    }
    for (const optim::Hyper hyper : listed_->kind->rule.hypers) {
      optim::set_feed(group.feeds[hyper], now.numbers[hyper]);
    }
  }
  for (const Updated& updated : updated_) {
    if (updated.times == 0 || !updated.buffers[0].defined()) {
      continue;
    }
    const std::optional<StateFields> fields = fields_of(updated.parameter);
    const auto is_kept = [](const at::Tensor& before, const at::Tensor* now) {
      return !before.defined() || before.is_same(*now);
    };
    if (!fields || !std::ranges::equal(updated.buffers, fields->buffers, is_kept)) {
      return "the state of " + listed_->name + " was replaced";
    }
    if (updated.step.defined()) {
      optim::set_feed(updated.step, static_cast<double>(*fields->step));
    }
  }
  if (!updater_.counters_agree()) {
    return "the step counts of " + listed_->name + "'s parameters are no longer equal";
  }
  return std::nullopt;
}

void OptimizerUse::count_steps() const {
  for (const Updated& updated : updated_) {
    if (updated.step.defined()) {
      *fields_of(updated.parameter)->step += updated.times;
    }
  }
}

void OptimizerUse::list_state(std::vector<driver::NamedTensor>& state) const {
  for (size_t index = 0; index < groups_.size(); ++index) {
    const auto& feeds = groups_[index].feeds;
    if (feeds[optim::Hyper::lr].defined()) {
      for (const optim::Hyper hyper : listed_->kind->rule.hypers) {
        state.push_back({concat(listed_->name, ".", index, ".", name_of(hyper)), feeds[hyper]});
      }
    }
  }
  for (size_t number = 0; number < updated_.size(); ++number) {
    const Updated& updated = updated_[number];
    const std::string prefix = concat(listed_->name, ".state.", number, ".");
    state.push_back({"", updated.parameter});
    for (size_t i = 0; i < updated.buffers.size(); ++i) {
      if (updated.buffers[i].defined()) {
        state.push_back({prefix + listed_->kind->rule.buffers[i], updated.buffers[i]});
      }
    }
    if (updated.step.defined()) {
      state.push_back({prefix + "step", updated.step});
    }
  }
}

}  // namespace stoker::api
