#include "driver/variants/audit.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/rand.h>
#include <stoker/ir/builder.h>
#include <stoker/ir/text.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "ir/symbols.h"
#include "passes/pipeline.h"
#include "reference/backend.h"
#include "runtime/aten_types.h"
#include "runtime/execute.h"
#include "runtime/plain_dispatch.h"
#include "support/check.h"
#include "support/redact.h"

// Rounding errors grow without bound where terms cancel, as in the gradient of a bias that a norm
// follows, so no fixed tolerance tells noise from a fault. The oracle therefore runs a second time
// on inputs jittered by a few units in the last place, and how far each value moves sets its bound.

namespace stoker::driver {
namespace {

using Values = runtime::Tensors;

constexpr double kJitter = 4e-7;
constexpr double kNoiseAllowed = 20;
/// Relative to a tensor's norm.
constexpr double kTolerance = 1e-3;
constexpr double kHalfTolerance = 5e-2;

/// What a run is given.
struct AuditedCall {
  ir::SymbolValues symbols;
  const ir::Guards& checks;
  std::span<void* const> inputs;
};

struct Trial {
  /// With those that the run defined.
  std::vector<int64_t> symbols;
  /// The outputs and then the inputs.
  Values values;
};

/// Runs on copies of the inputs. Gives nothing after a failure.
std::optional<Trial> run_trial(const CompiledGraph& compiled, const AuditedCall& call,
                               size_t outputs_kept, bool jitter = false) {
  const ir::Graph& graph = *compiled.graph;
  Values given;
  const at::Generator generator = at::detail::createCPUGenerator();
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const ir::Type type = ir::specialized(graph.type(graph.inputs()[i]), call.symbols);
    at::Tensor& input = given.emplace_back(runtime::copy_of(call.inputs[i], type));
    if (jitter && input.is_floating_point()) {
      const at::Tensor noise = at::rand(input.sizes(), generator, at::kDouble).sub(0.5);
      input.mul_(noise.mul(kJitter).add(1).to(input.device()));
    }
  }
  Trial trial{{call.symbols.begin(), call.symbols.end()}};
  if (compiled.run(trial.symbols, call.checks, runtime::addresses_of(given), trial.values)
          .failure) {
    return std::nullopt;
  }
  trial.values.resize(outputs_kept);
  trial.values.append(given);
  return trial;
}

/// NaN and infinity become numbers that nothing else equals, so that they must match in place.
at::Tensor comparable(const at::Tensor& tensor) {
  constexpr double kFar = 1e100;
  return (tensor.is_complex() ? tensor.abs() : tensor)
      .cpu()
      .to(at::kDouble)
      .nan_to_num(3 * kFar, kFar, -kFar);
}

double finite_norm(const at::Tensor& tensor) {
  return tensor.masked_fill(tensor.abs().ge(1e99), 0).norm().item<double>();
}

/// The first value that is wrong, with a description of how.
std::optional<std::pair<size_t, std::string>> first_fault(const Values& actual,
                                                          const Values& expected,
                                                          const Values& jittered) {
  for (size_t i = 0; i < expected.size(); ++i) {
    const at::Tensor got = comparable(actual[i]).flatten();
    const at::Tensor wanted = comparable(expected[i]).flatten();
    const double tolerance = expected[i].element_size() == 2 ? kHalfTolerance : kTolerance;
    const double noise = finite_norm(comparable(jittered[i]).flatten().sub(wanted));
    const at::Tensor error = got.sub(wanted).abs();
    if (error.norm().item<double>() > tolerance * finite_norm(wanted) + kNoiseAllowed * noise) {
      const auto worst = error.argmax().item<int64_t>();
      return std::pair(i, concat("element ", worst, " is ", actual[i].flatten()[worst].item(),
                                 " where eager has ", expected[i].flatten()[worst].item()));
    }
  }
  return std::nullopt;
}

/// The graph with the results of all its calls as outputs, but for those left uninitialised.
ir::Graph with_every_result(const ir::Graph& graph) {
  ir::Builder builder;
  std::vector<ir::Value> inputs;
  for (const ir::Value input : graph.inputs()) {
    inputs.push_back(builder.input(graph.type(input)));
  }
  const std::vector<ir::Value> values = builder.splice(graph, inputs);
  std::vector<ir::Value> outputs;
  for (ir::Value value = 0; value < graph.size(); ++value) {
    const ir::Node& node = graph[value];
    if (node.op == ir::Op::Result && node.origin &&
        node.origin->op.find("empty") == std::string::npos) {
      outputs.push_back(values[value]);
    }
  }
  return std::move(builder).finish(std::move(outputs));
}

std::string name_of(const ir::Node& node) {
  if (!node.origin) {
    return "a value of type " + ir::to_text(node.type);
  }
  const ir::Origin& origin = *node.origin;
  return concat("the ", ir::to_text(node.type), " from ", origin.op,
                origin.autograd_node.empty() ? "" : " in " + origin.autograd_node,
                cite_line(origin.file, origin.line));
}

/// Names the value at `index` among a trial's.
std::string name_of(const ir::Graph& oracle, size_t index, const std::string& how) {
  const size_t outputs = oracle.outputs().size();
  if (index < outputs) {
    return concat(name_of(oracle[oracle.outputs()[index]]), ": ", how);
  }
  const auto write =
      std::ranges::find(oracle.writes(), static_cast<int64_t>(index - outputs), &ir::Write::input);
  return write == oracle.writes().end()
             ? concat("input ", index - outputs, ", which eager leaves alone")
             : concat(name_of(oracle[write->value]), ": ", how);
}

std::optional<std::string> compare(const Trial& actual, const CompiledGraph& eager,
                                   const AuditedCall& call) {
  const size_t outputs = eager.graph->outputs().size();
  const std::optional<Trial> expected = run_trial(eager, call, outputs);
  if (!expected) {
    return "a check, which passed where eager fails";
  }
  if (expected->symbols != actual.symbols) {
    return "a size that depends on values";
  }
  const std::optional<Trial> jittered = run_trial(eager, call, outputs, /*jitter=*/true);
  const bool is_comparable = jittered && jittered->symbols == expected->symbols;
  const auto fault = first_fault(actual.values, expected->values,
                                 is_comparable ? jittered->values : expected->values);
  return fault ? std::optional(name_of(*eager.graph, fault->first, fault->second)) : std::nullopt;
}

class Auditor {
 public:
  Auditor(const CompiledGraph& compiled, const ir::Graph& oracle)
      : compiled_(compiled), eager_(reference::make_backend(), oracle, counters_) {}

  void check(const AuditedCall& call) {
    const runtime::PlainDispatch plain;
    const auto actual = run_trial(compiled_, call, eager_.graph->outputs().size());
    // After a failure the call will run eagerly, which is always right.
    if (const auto fault = actual ? compare(*actual, eager_, call) : std::nullopt) {
      throw InternalError("STOKER_CHECK: a replay differs from eager. The first wrong value is " +
                          locate({actual->symbols, call.checks, call.inputs}).value_or(*fault));
    }
  }

 private:
  /// None if the fault goes away once every value is stored, as one in fusion may.
  std::optional<std::string> locate(const AuditedCall& call) {
    const std::scoped_lock lock(mutex_);
    ir::ShapeEnv env(call.symbols);
    const ir::SizeScope scope(env, ir::SizeScope::Pins::Allowed);
    const CompiledGraph probe(eager_.backend, with_every_result(*eager_.graph), counters_);
    const CompiledGraph optimized(compiled_.backend, passes::optimize(*probe.graph), counters_);
    const auto actual = run_trial(optimized, call, probe.graph->outputs().size());
    return actual ? compare(*actual, probe, call) : std::nullopt;
  }

  const CompiledGraph& compiled_;
  Counters counters_;
  CompiledGraph eager_;
  std::mutex mutex_;
};

}  // namespace

bool can_run_twice(const ir::Graph& graph) {
  return std::ranges::none_of(graph.nodes(), [](const ir::Node& node) {
    return node.op == ir::Op::Call && node.call().effect == ir::Effect::Ordered;
  });
}

void audit(CompiledGraph& compiled, const ir::Subgraph& oracle) {
  if (can_run_twice(*oracle)) {
    compiled.audit = [auditor = std::make_shared<Auditor>(compiled, *oracle)](
                         ir::SymbolValues symbols, const ir::Guards& checks,
                         std::span<void* const> inputs) {
      auditor->check({symbols, checks, inputs});
    };
  }
}

}  // namespace stoker::driver
