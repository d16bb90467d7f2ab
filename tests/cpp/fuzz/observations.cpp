#include "observations.h"

#include <functional>
#include <initializer_list>
#include <string_view>
#include <utility>

namespace stoker::fuzz {

void Observations::add_numbers(std::string what, std::vector<double> values) {
  all_.push_back({call_, std::move(what), std::move(values)});
}

void Observations::add_tensor(const std::string& what, const torch::Tensor& tensor) {
  if (!tensor.defined()) {
    add_numbers(what + ", undefined");
    return;
  }
  std::string layout = std::string(", ") + c10::toString(tensor.scalar_type());
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    // No element's address depends on the stride of a dimension of size 1.
    const int64_t stride = tensor.size(d) > 1 && tensor.numel() > 0 ? tensor.stride(d) : 0;
    layout +=
        " [size " + std::to_string(tensor.size(d)) + ", stride " + std::to_string(stride) + "]";
  }
  // Through a copy: stoker defers less on memory whose address the host has had.
  const torch::Tensor dense = torch::empty(tensor.sizes(), torch::kDouble).copy_(tensor.detach());
  const double* data = dense.const_data_ptr<double>();
  add_numbers(what + layout + (tensor.requires_grad() ? " requiring grad" : ""),
              {data, data + dense.numel()});
}

void Observations::add_generator(const std::string& what, const at::Generator& generator) {
  const torch::Tensor state = generator.get_state();
  const std::string_view bytes(static_cast<const char*>(state.const_data_ptr()), state.nbytes());
  // Small enough that the tolerance cannot hide a difference.
  add_numbers(what, {static_cast<double>(std::hash<std::string_view>()(bytes) % 1'000'000)});
}

void Observations::add_optimizer_state(const std::string& owner,
                                       const torch::optim::OptimizerParamState* state) {
  namespace optim = torch::optim;
  const auto add_all = [&](int64_t steps, std::initializer_list<torch::Tensor> tensors) {
    add_numbers("the step count" + owner, {static_cast<double>(steps)});
    for (int i = 0; const torch::Tensor& tensor : tensors) {
      add_tensor("optimizer state " + std::to_string(i++) + owner, tensor);
    }
  };
  if (const auto* sgd = dynamic_cast<const optim::SGDParamState*>(state)) {
    add_tensor("the momentum" + owner, sgd->momentum_buffer());
  } else if (const auto* adam = dynamic_cast<const optim::AdamParamState*>(state)) {
    add_all(adam->step(), {adam->exp_avg(), adam->exp_avg_sq(), adam->max_exp_avg_sq()});
  } else if (const auto* adamw = dynamic_cast<const optim::AdamWParamState*>(state)) {
    add_all(adamw->step(), {adamw->exp_avg(), adamw->exp_avg_sq(), adamw->max_exp_avg_sq()});
  } else if (const auto* rms = dynamic_cast<const optim::RMSpropParamState*>(state)) {
    add_all(rms->step(), {rms->square_avg(), rms->momentum_buffer(), rms->grad_avg()});
  } else if (const auto* adagrad = dynamic_cast<const optim::AdagradParamState*>(state)) {
    add_all(adagrad->step(), {adagrad->sum()});
  }
}

}  // namespace stoker::fuzz
