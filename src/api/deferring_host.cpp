// Serves a C++ function by running it, with its ops deferred. See Note [Deferral].

#include "api/call_export.h"
#include "api/deferred_update.h"
#include "api/deferred_work.h"
#include "api/host.h"
#include "api/stock_steps.h"
#include "capture/recording.h"
#include "deferral/function.h"
#include "driver/variants/program_cache.h"

namespace stoker::api {
namespace {

class DeferringHost final : public Host {
 public:
  DeferringHost(Options options, driver::Settings settings, capture::Location where)
      : where_(std::move(where)),
        optimizers_(std::move(options.optimizers)),
        latest_calls_(std::move(options.modules)),
        function_(std::make_shared<deferral::Function>(std::move(settings), where_)) {}

  void call(detail::Invocation& invocation) override {
    // Inside a recording, the optimizers are the outer function's affair.
    if (capture::is_recording()) {
      return invocation.run();
    }
    const auto body = [&] { intercept_steps(defer_update, [&] { invocation.run(); }); };
    const auto witness = [&, modes = capture::Modes::current()](
                             const deferral::Segment& last,
                             const deferral::Deferrer::Tally& so_far) {
      detail::Flat result;
      invocation.write_result(result);
      latest_calls_.add(modes, last, /*is_whole=*/so_far.compiled_ops + so_far.eager_ops == 0,
                        invocation.arguments.tensors, result.tensors, so_far.ran_backward);
    };
    run_with_deferred([&] { (*function_)(body, witness); });
  }

  driver::Function& function() override { return function_->compiled(); }

  void export_to(const std::filesystem::path& path) override {
    export_call(latest_calls_.choose(), latest_calls_.modules(), optimizers_,
                function().programs().settings(), where_, path);
  }

 private:
  const capture::Location where_;
  const std::vector<torch::optim::Optimizer*> optimizers_;
  LatestCalls latest_calls_;
  const std::shared_ptr<deferral::Function> function_;
};

}  // namespace

std::shared_ptr<Host> make_deferring_host(Options options, driver::Settings settings,
                                          capture::Location where) {
  return std::make_shared<DeferringHost>(std::move(options), std::move(settings), std::move(where));
}

}  // namespace stoker::api
