// Uses PyTorch's private interfaces: the engine, and the plan of its current task.

#include "compiled_autograd/pass.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <utility>

#include "compiled_autograd/node_run.h"
#include "driver/forward/host_code.h"
#include "runtime/devices.h"
#include "support/check.h"
#include "support/torch_version.h"

namespace stoker::compiled_autograd {
namespace {

using Role = GraphWalk::Role;
using Visit = GraphWalk::Visit;
using ExecInfo = torch::autograd::GraphTask::ExecInfo;

/// The nodes of one graph, on their way through programs and host code.
class Pass {
 public:
  Pass(Scope& scope, const BackwardRequest& request)
      : scope_(scope),
        plan_(*torch::autograd::get_current_graph_task_exec_info()),
        walk_(request.roots, request.gradients, request.keep_graph,
              [this](Node& node) { return role_of(node); }),
        captured_(request.accumulate ? 0 : request.outputs.size()) {}

  /// Why the pass has to be left to the engine, if it has.
  std::optional<capture::Refusal> refusal() const {
    for (const Visit& visit : walk_.visits()) {
      const c10::Device device = visit.node->device();
      if (device.is_cpu()) {
        continue;
      }
      if (!runtime::has_backend(device.type())) {
        return {{.cause = concat(visit.node->name(), " is on the device ", device),
                 .remedy = "Compiled autograd serves the devices that have a backend."}};
      }
      if (const auto stream = visit.node->stream();
          stream && *stream != runtime::current_stream(device)) {
        return {{.cause = concat(visit.node->name(), " was made on another stream"),
                 .remedy = "Run the forward and the backward pass on one stream."}};
      }
    }
    return std::nullopt;
  }

  /// Returns what `autograd.grad` asked for.
  variable_list run() && {
    for (const Visit& visit : walk_.visits()) {
      if (visit.role == Role::Run) {
        process(visit);
      } else if (GraphWalk::has_pre_hooks(*visit.node)) {
        call_pre_hooks(visit);
      }
    }
    flush();
    for (const Visit& visit : walk_.visits()) {
      if (visit.role == Role::Receive) {
        capture(visit);
      }
    }
    return std::move(captured_);
  }

 private:
  Role role_of(Node& node) const {
    if (plan_.empty()) {
      return Role::Run;
    }
    const auto found = plan_.find(&node);
    if (found == plan_.end() || !found->second.should_execute()) {
      return Role::Skip;
    }
    return found->second.needed_ ? Role::Run : Role::Receive;
  }

  void process(const Visit& visit) {
    Node& node = *visit.node;
    if (!captured_.empty() && plan_.at(&node).captures_ != nullptr) {
      // As in the engine, a node that goes on to run is captured before its hooks.
      flush();
      capture(visit);
    }
    if (GraphWalk::has_pre_hooks(node)) {
      call_pre_hooks(visit);
    }
    const driver::CompiledBackward* compiled = driver::as_compiled(node);
    if (const char* cause = driver::why_host_code(node)) {
      flush();
      evaluate(visit, cause);
    } else if (scope_.is_chosen() && compiled != nullptr) {
      flush();
      evaluate(visit, "is not worth compiling a second time");
    } else if (compiled != nullptr && !compiled->symbols().empty()) {
      flush();
      evaluate(visit, "has a program of its own for any size");
    } else {
      pending_.push_back(&visit);
    }
  }

  void capture(const Visit& visit) {
    for (const ExecInfo::Capture& wanted : *plan_.at(visit.node).captures_) {
      captured_[wanted.output_idx_] = walk_[visit.first_slot + wanted.input_idx_];
    }
  }

  void call_pre_hooks(const Visit& visit) {
    flush();
    scope_.note_host_code(concat("the hooks before ", visit.node->name()));
    walk_.call_pre_hooks(visit);
  }

  void evaluate(const Visit& visit, const char* cause) {
    scope_.note_host_code(concat(visit.node->name(), ", which ", cause));
    walk_.evaluate(visit);
  }

  void flush() {
    const auto computes = [](const Visit* visit) { return visit->node->num_outputs() > 0; };
    if (scope_.is_chosen() &&
        !driver::BackwardPolicy::is_worth_a_program(std::ranges::count_if(pending_, computes))) {
      run_eagerly(pending_);
    } else {
      run_all(pending_);
    }
    pending_.clear();
  }

  void run_all(Visits visits) {
    while (!visits.empty()) {
      visits = visits.subspan(run_some(visits));
    }
  }

  /// Runs at least one node from the front, and returns how many.
  size_t run_some(Visits visits) {
    std::optional<NodeRun> run(std::in_place, walk_, visits, scope_.host());
    const Visits taken = run->visits();
    if (taken.empty()) {
      evaluate(*visits.front(), "saved a tensor that a program cannot take");
      return 1;
    }
    const auto program =
        scope_.cache().find(run->structure(), [&](size_t i) { return taken[i]->node->name(); });
    if (program == nullptr) {
      run.reset();
      run_eagerly(taken);
    } else if (const std::vector<size_t> varying = program->varying_nodes(); !varying.empty()) {
      run.reset();
      run_around(taken, varying);
    } else {
      run->call(scope_, program);
    }
    return taken.size();
  }

  void run_eagerly(Visits visits) {
    scope_.note_eager(
        "nodes in a structure seen for the first time, while structures keep changing");
    for (const Visit* visit : visits) {
      walk_.evaluate(*visit);
    }
  }

  void run_around(Visits visits, const std::vector<size_t>& varying) {
    size_t done = 0;
    for (const size_t index : varying) {
      run_all(visits.subspan(done, index - done));
      evaluate(*visits[index], "needs a constant that keeps changing");
      done = index + 1;
    }
    run_all(visits.subspan(done));
  }

  Scope& scope_;
  /// Empty unless the pass was given `inputs`.
  const std::unordered_map<Node*, ExecInfo>& plan_;
  GraphWalk walk_;
  /// Nodes that are next in order, queued to run as one program.
  std::vector<const Visit*> pending_;
  variable_list captured_;
};

/// Anomaly mode prints the stack of the engine's failing node, and the walk has done that already.
struct NoStack final : torch::autograd::AnomalyMetadata {
  void print_stack(const std::string& /*node*/) override {}
};

/// The node in front of the graph. Its edges let the engine plan the task for the real nodes.
class CompiledPass final : public Node {
 public:
  CompiledPass(Scope& scope, const BackwardRequest& request)
      : Node(/*sequence_nr=*/UINT64_MAX, edge_list(request.roots)),
        scope_(scope),
        request_(request) {
    add_input_metadata(request.gradients.front());
    anomaly_metadata_ = std::make_unique<NoStack>();
  }

  std::string name() const override { return "stoker::CompiledAutograd"; }
  /// Empty if the pass was left to the engine.
  std::optional<variable_list>& captured() { return captured_; }

 private:
  variable_list apply(variable_list&& /*inputs*/) override {
    Pass pass(scope_, request_);
    if (const std::optional<capture::Refusal> refusal = pass.refusal()) {
      scope_.refuse(*refusal);
      return request_.gradients;
    }
    captured_ = std::move(pass).run();
    // Without edges, the engine finds nothing left to do but the final callbacks.
    next_edges_.clear();
    return {};
  }

  Scope& scope_;
  const BackwardRequest& request_;
  std::optional<variable_list> captured_;
};

}  // namespace

variable_list run_compiled_pass(Scope& scope, BackwardRequest request) {
  torch::autograd::validate_outputs(request.roots, request.gradients,
                                    [](const std::string& fault) { return fault; });
  const auto pass = make_node<CompiledPass>(scope, request);
  variable_list from_engine = engine::real_engine().execute(
      {Edge(pass, 0)}, {request.gradients.front()}, request.keep_graph,
      /*create_graph=*/false, request.accumulate, request.outputs);
  return std::move(pass->captured()).value_or(std::move(from_engine));
}

}  // namespace stoker::compiled_autograd
