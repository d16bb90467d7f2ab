#include "driver/forward/checked_backward.h"

#include <utility>

#include "capture/recording.h"
#include "driver/forward/boundary.h"
#include "driver/forward/call_node.h"
#include "driver/forward/compiled_backward.h"
#include "driver/forward/recorded_backward.h"

namespace stoker::driver {
namespace {

class CheckedBackward final : public CallBackward {
 public:
  CheckedBackward(std::shared_ptr<SpotCheck> check, const std::shared_ptr<ProgramCache>& programs,
                  const std::shared_ptr<const Capture>& forward, InnerGraph inner)
      : CallBackward(std::make_shared<const Boundary>(forward->boundary.value())),
        programs_(programs),
        pending_({std::move(check), forward, lock_roots(forward->trace)}) {
    set_eager_graph(std::move(inner));
  }

  std::string name() const override { return "StokerRecordedBackward"; }

 private:
  struct Pending {
    std::shared_ptr<SpotCheck> check;
    std::shared_ptr<const Capture> forward;
    std::vector<at::Tensor> roots;
  };

  std::optional<variable_list> run_compiled(variable_list& gradients, const Wanted& wanted,
                                            Handover* /*handover*/) override {
    const std::optional<Pending> pending = std::exchange(pending_, std::nullopt);
    const std::shared_ptr<ProgramCache> programs = programs_.lock();
    if (!pending || !programs || capture::is_recording() || skips_host_code(gradients, wanted)) {
      return std::nullopt;
    }
    SpotCheck& check = *pending->check;
    BoundTensors bound{.symbols = ir::Dims(pending->forward->trace.symbols.env.hints())};
    const Backward* backward = find_backward(
        check.variant(), gradients, [&](int root) { return check.root(root); }, bound);
    if (backward == nullptr) {
      return std::nullopt;
    }
    // In the layout that the program was recorded with.
    for (int i = 0; i < std::ssize(gradients); ++i) {
      if (const std::optional<int> root = backward->program.signature().root_of_argument(i)) {
        gradients[i] = bound.roots[*root];
      }
    }
    check.prepare_backward(*backward, bound);
    InnerGraph inner = eager_graph();
    inner.wanted = wanted;
    TracedPass pass = trace_backward(*programs, *pending->forward, std::move(inner), pending->roots,
                                     std::move(gradients), keeps_graph());
    // Sizes that are equal by chance make another trace.
    if (pass.trace.symbols.is_like(backward->program.signature().symbols()) &&
        pass.trace.symbols.pins.empty()) {
      check.compare_backward(*backward, Outline(pass.trace), pass.trace.refusal.has_value(),
                             pass.watched.replayability);
    }
    check.raise_if_strict();
    return std::move(pass.gradients);
  }

  void prepare_eager_graph() override { pending_.reset(); }

  std::weak_ptr<ProgramCache> programs_;
  /// None once the first pass has come.
  std::optional<Pending> pending_;
};

}  // namespace

void attach_checked_backward(std::shared_ptr<SpotCheck> check,
                             const std::shared_ptr<ProgramCache>& programs,
                             const std::shared_ptr<const Capture>& forward, InnerGraph inner,
                             std::vector<at::Tensor>& results) {
  renew_results(*forward, results);
  edge_list roots = inner.boundary;
  std::make_shared<CheckedBackward>(std::move(check), programs, forward, std::move(inner))
      ->attach(results, std::move(roots));
}

}  // namespace stoker::driver
