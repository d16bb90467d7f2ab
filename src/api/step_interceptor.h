#pragma once

#include <torch/optim/optimizer.h>

#include <functional>
#include <utility>
#include <vector>

namespace stoker::api {

/// While one lives, a call of the optimizer's stock `step` runs `update` in place of its own
/// arithmetic, unless `update` returns false.
///
/// `step` is called by the user's code, often not even virtually, so there is nothing to override.
/// But it asks each parameter in turn for its gradient, and skips those that have none. So an empty
/// marker parameter goes before the first real one and another after the last. When `step` asks the
/// first marker, that runs `update` and hides the real gradients; the last puts them back. Both
/// answer that they have no gradient, so any other code that meets them passes over them.
///
/// No way is known that leaves the optimizer alone. An interceptor has to learn which optimizer
/// steps, and when its loop begins and ends, and `step` calls out only through its parameters:
/// - Its ops do not identify it. Two optimizers may share parameters, SGD may have no state that
/// sets them
///   apart, and by its first op Adam has begun to change its state.
/// - A hook on the real parameters cannot say whose list is being walked, and so would update the
///   wrong optimizer where two share one.
/// - Interposing the symbol depends on the order in which the user links, and fails where libtorch
///   is loaded first, as under Python.
/// The markers are there only while a call is recorded.
class StepInterceptor {
 public:
  StepInterceptor(torch::optim::Optimizer& optimizer, std::function<bool()> update);
  StepInterceptor(const StepInterceptor&) = delete;
  StepInterceptor& operator=(const StepInterceptor&) = delete;
  ~StepInterceptor();

 private:
  void hide_gradients();
  void show_gradients();

  torch::optim::Optimizer& optimizer_;
  at::Tensor first_;
  at::Tensor last_;
  /// Each parameter with its gradient.
  std::vector<std::pair<at::Tensor, at::Tensor>> hidden_;
};

}  // namespace stoker::api
