#include "optim/updater.h"

#include <ATen/Context.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <limits>

#include <ATen/ops/where.h>
#include <unordered_map>
#include <unordered_set>
#include "capture/recording.h"
#include "driver/host/host.h"
#include "runtime/devices.h"
#include "support/check.h"

namespace stoker::optim {
namespace {

bool is_counter(const c10::TensorImpl& tensor) {
  return tensor.dim() == 0 && (tensor.dtype() == at::kFloat || tensor.dtype() == at::kDouble);
}

/// Reads memory directly, so that a recording does not see it. NaN, which equals nothing, unless it
/// is a counter on the CPU.
double read_counter(const c10::TensorImpl& counter) {
  if (!counter.is_cpu() || !is_counter(counter)) {
    return std::numeric_limits<double>::quiet_NaN();
  }
  const void* data = counter.data();
  return counter.dtype() == at::kFloat ? *static_cast<const float*>(data)
                                       : *static_cast<const double*>(data);
}

double read_counter(const at::Tensor& counter) {
  return read_counter(*counter.unsafeGetTensorImpl());
}

/// The optimizer's state keeps the counter alive, which saves locking it on each replay.
double read_counter(const capture::WeakTensor& counter) {
  return counter.expired() ? std::numeric_limits<double>::quiet_NaN()
                           : read_counter(*counter._unsafe_get_target());
}

/// Runs the rule on copies of a parameter's tensors, and stores them back unless a scaler has found
/// an infinity. Half-precision ones are widened, so that each is rounded once. It takes a parameter
/// at a time, or the recording would hold a copy of the whole model.
void update_copies(const Rule& rule, const GroupSettings& settings, const Bucket& bucket) {
  const at::Tensor first_mu_product =
      bucket.mu_product.defined() ? bucket.mu_product.clone() : at::Tensor();
  const at::Tensor skips = settings.found_inf.defined()
                               ? settings.found_inf.reshape({}).eq(1).to(bucket.device)
                               : at::Tensor();
  const auto load = [&](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.to(bucket.dtype, /*non_blocking=*/false, /*copy=*/true)
                            : tensor;
  };
  const auto store = [&](const at::Tensor& tensor, const at::Tensor& value) {
    if (tensor.defined()) {
      tensor.copy_(skips.defined() ? at::where(skips, tensor, value) : value);
    }
  };
  for (const Parameter& stored : bucket.parameters) {
    Parameter copy = stored;
    copy.value = load(stored.value);
    copy.grad = load(stored.grad);
    std::ranges::transform(stored.buffers, copy.buffers.begin(), load);
    if (settings.grad_scale.defined()) {
      copy.grad.div_(bucket.coefficient(settings.grad_scale.reshape({})));
    }
    if (first_mu_product.defined()) {
      bucket.mu_product.copy_(first_mu_product);
    }
    Bucket alone = bucket;
    alone.parameters = {&copy, 1};
    rule.update(settings, alone);
    store(stored.value, copy.value);
    if (settings.flags.overwrites_grad() || settings.grad_scale.defined()) {
      store(stored.grad, copy.grad);
    }
    for (size_t i = 0; i < copy.buffers.size(); ++i) {
      store(stored.buffers[i], copy.buffers[i]);
    }
  }
}

}  // namespace

at::Tensor make_feed() {
  const capture::Pause pause;
  return at::zeros({}, at::kDouble);
}

std::string optimizer_name(size_t index) {
  return concat(driver::kOptimizerPrefix, index == 0 ? "" : std::to_string(index + 1));
}

std::optional<std::string> obstacle_in(const Parameter& parameter) {
  const at::Tensor& value = parameter.value;
  if (value.is_complex()) {
    return "a complex parameter";
  }
  if (value.layout() != at::kStrided || !value.is_floating_point()) {
    return "a parameter that is not a dense floating-point tensor";
  }
  if (!runtime::has_backend(value.device().type())) {
    return concat("a parameter on ", value.device(), ", which has no backend");
  }
  if (at::globalContext().deterministicAlgorithms() &&
      at::toOpMathType(value.scalar_type()) != value.scalar_type()) {
    return kRoundsOtherwise;
  }
  if (parameter.grad.layout() != at::kStrided) {
    return "a sparse gradient";
  }
  const auto differs = [&](const at::Tensor& tensor) {
    return tensor.defined() &&
           (!tensor.options().type_equal(value.options()) || tensor.device() != value.device() ||
            tensor.sizes() != value.sizes());
  };
  if (differs(parameter.grad) || std::ranges::any_of(parameter.buffers, differs)) {
    return "a gradient or state whose dtype, device or shape is not its parameter's";
  }
  for (const at::Tensor& counter : {parameter.counters.step, parameter.counters.mu_product}) {
    if (counter.defined() && !is_counter(*counter.unsafeGetTensorImpl())) {
      return "a step count that is not a 0-dim float32 or float64 tensor";
    }
  }
  return std::nullopt;
}

size_t count_distinct(std::span<const Parameter> parameters) {
  std::unordered_map<at::Device, std::unordered_set<const void*>> addresses;
  const auto is_new = [&](const at::Tensor& tensor) {
    return !tensor.defined() || tensor.numel() == 0 ||
           addresses[tensor.device()].insert(tensor.const_data_ptr()).second;
  };
  const auto is_distinct = [&](const Parameter& parameter) {
    return is_new(parameter.value) && is_new(parameter.counters.step) &&
           std::ranges::all_of(parameter.buffers, is_new);
  };
  return std::ranges::find_if_not(parameters, is_distinct) - parameters.begin();
}

void refuse_update(const Rule& rule, const std::string& obstacle) {
  capture::refuse({.cause = concat("it steps ", rule.name, " with ", obstacle),
                   .remedy = "Call the optimizer's step() outside the compiled function."});
}

void Updater::update(const Rule& rule, const GroupSettings& settings,
                     std::vector<Parameter> parameters) {
  for (std::span rest(parameters); !rest.empty();) {
    const size_t count = std::max<size_t>(count_distinct(rest), 1);
    update_distinct(rule, settings, rest.first(count));
    rest = rest.subspan(count);
  }
}

void Updater::update_distinct(const Rule& rule, const GroupSettings& settings,
                              std::span<Parameter> parameters) {
  struct Members {
    History history;
    at::ScalarType dtype;
    std::vector<Parameter> parameters;
  };
  std::vector<Members> buckets;
  for (Parameter& parameter : parameters) {
    const History history = advance_history(parameter.counters);
    const at::ScalarType dtype = parameter.value.scalar_type();
    // Whether a scaler lets the count advance is not known here.
    parameter.counts_alone |= settings.found_inf.defined() && rule.counts_steps();
    auto bucket = std::ranges::find_if(buckets, [&](const Members& members) {
      return members.history == history && members.dtype == dtype &&
             members.parameters.front().value.device() == parameter.value.device() &&
             !parameter.counts_alone && !members.parameters.front().counts_alone;
    });
    if (bucket == buckets.end()) {
      bucket = buckets.insert(bucket, {history, dtype});
    }
    bucket->parameters.push_back(std::move(parameter));
  }
  const c10::NoGradGuard no_grad;
  for (Members& bucket : buckets) {
    update_bucket(rule, settings, bucket.parameters);
  }
}

bool Updater::counters_agree() const {
  return std::ranges::all_of(equal_counters_, [](const auto& pair) {
    return read_counter(pair.first) == read_counter(pair.second);
  });
}

Updater::History Updater::advance_history(const StepCounters& counters) {
  if (!counters.step.defined()) {
    return {};
  }
  const History now{read_counter(counters.step),
                    counters.mu_product.defined() ? read_counter(counters.mu_product) : 1};
  History& history = histories_.try_emplace(counters.step.unsafeGetTensorImpl(), now).first->second;
  ++history.updates;
  return history;
}

void Updater::update_bucket(const Rule& rule, const GroupSettings& settings,
                            std::span<Parameter> parameters) {
  const StepCounters& leader = parameters[0].counters;
  const at::ScalarType dtype = parameters[0].value.scalar_type();
  const Bucket bucket{
      .step = leader.step.defined() ? leader.step.add_(1).to(at::kDouble) : at::Tensor(),
      .mu_product = leader.mu_product,
      .dtype = at::toOpMathType(dtype),
      .device = parameters[0].value.device(),
      .parameters = parameters};
  if (bucket.dtype == dtype && !settings.grad_scale.defined() && !settings.found_inf.defined()) {
    rule.update(settings, bucket);
  } else {
    update_copies(rule, settings, bucket);
  }
  if (leader.step.defined() && settings.found_inf.defined()) {
    leader.step.sub_(settings.found_inf.reshape({}).to(leader.step.device()));
  }
  for (const Parameter& follower : parameters.subspan(1)) {
    for (const auto counter : {&StepCounters::step, &StepCounters::mu_product}) {
      if ((leader.*counter).defined()) {
        (follower.counters.*counter).copy_(leader.*counter);
        equal_counters_.emplace_back(capture::weaken(leader.*counter),
                                     capture::weaken(follower.counters.*counter));
      }
    }
  }
}

}  // namespace stoker::optim
