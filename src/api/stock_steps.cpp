// Relies on the names of PyTorch's symbols.

#include "api/stock_steps.h"

#include <c10/util/ScopeExit.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <map>
#include <mutex>
#include <string>

#include "support/check.h"
#include "support/redirect.h"

namespace stoker::api {
namespace {

using torch::optim::Optimizer;

thread_local c10::function_ref<bool(Optimizer&)> step_interceptor = nullptr;

template <class Stock>
struct StepHook {
  static inline at::Tensor (*original)(Stock*, Optimizer::LossClosure) = nullptr;

  static at::Tensor call(Stock* optimizer, Optimizer::LossClosure closure) {
    if (!step_interceptor) {
      return original(optimizer, std::move(closure));
    }
    at::Tensor loss;
    if (closure) {
      const c10::AutoGradMode with_gradients(true);
      loss = closure();
    }
    const c10::NoGradGuard no_grad;
    if (!step_interceptor(*optimizer)) {
      original(optimizer, nullptr);
    }
    return loss;
  }

  /// Its symbol, and its replacement.
  static std::pair<std::string, void*> prepare() {
    // The name of a class in a namespace ends with "E", before which a method's goes.
    std::string symbol = concat("_Z", typeid(Stock).name());
    symbol.insert(symbol.size() - 1, "4step");
    symbol += "St8functionIFN2at6TensorEvEE";
    original = reinterpret_cast<decltype(original)>(find_in_torch(symbol.c_str()));
    STOKER_ASSERT(original != nullptr, symbol);
    return {symbol, reinterpret_cast<void*>(call)};
  }
};

}  // namespace

void redirect_stock_steps() {
  using namespace torch::optim;
  static std::once_flag once;
  std::call_once(once, [] {
    const std::map<std::string, void*, std::less<>> hooks{
        StepHook<SGD>::prepare(), StepHook<Adam>::prepare(), StepHook<AdamW>::prepare(),
        StepHook<RMSprop>::prepare(), StepHook<Adagrad>::prepare()};
    // Where this fails, the stock code is matched op by op, or refuses a pure recording.
    redirect_calls([&](const char* symbol) {
      const auto found = hooks.find(symbol);
      return found != hooks.end() ? found->second : nullptr;
    });
  });
}

void intercept_steps(c10::function_ref<bool(Optimizer&)> update, c10::function_ref<void()> body) {
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(step_interceptor, update)] { step_interceptor = outer; });
  body();
}

}  // namespace stoker::api
