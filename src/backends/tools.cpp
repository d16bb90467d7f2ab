#include <stoker/backend_tools.h>
#include <stoker/ir/text.h>

#include <stdexcept>

#include "ir/symbols.h"
#include "runtime/aten_types.h"
#include "runtime/execute.h"
#include "support/check.h"

namespace stoker {
namespace {

/// A symbol has the value of the first size that is just that symbol.
std::vector<int64_t> symbols_given(const ir::Graph& graph, const std::vector<at::Tensor>& inputs) {
  std::vector<int64_t> values;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ir::Type& type = graph.type(graph.inputs()[i]);
    for (int64_t axis = 0; axis < type.rank(); ++axis) {
      const std::optional<int> symbol = ir::as_symbol(type.sizes[axis]);
      if (symbol && inputs[i].defined() && axis < inputs[i].dim()) {
        values.resize(std::max<size_t>(values.size(), *symbol + 1));
        values[*symbol] = values[*symbol] != 0 ? values[*symbol] : inputs[i].size(axis);
      }
    }
  }
  for (const ir::Node& node : graph.nodes()) {
    for (const int symbol : ir::symbols_in(node)) {
      if (symbol >= std::ssize(values) || values[symbol] < 2) {
        throw std::invalid_argument(
            concat("evaluate: s", symbol, " must be a size of an input, and at least 2"));
      }
    }
  }
  return values;
}

}  // namespace

at::Tensor tensor_at(void* data, const ir::Type& type) {
  return runtime::borrow_tensor(data, type);
}

std::vector<at::Tensor> evaluate(const ir::Graph& graph, const std::vector<at::Tensor>& inputs,
                                 const std::string& backend) {
  if (inputs.size() != graph.inputs().size()) {
    throw std::invalid_argument(concat("evaluate: the graph takes ", graph.inputs().size(),
                                       " inputs, not ", inputs.size()));
  }
  const std::vector<int64_t> symbols = symbols_given(graph, inputs);
  std::vector<void*> sources;
  for (const at::Tensor& input : inputs) {
    const ir::Type type = ir::specialized(graph.type(graph.inputs()[sources.size()]), symbols);
    if (!input.defined() || ir::Device(input.device()) != type.device ||
        input.layout() != c10::kStrided || input.is_conj() || input.is_neg() ||
        input.scalar_type() != runtime::to_aten(type.dtype) ||
        !ir::same_layout(runtime::type_of(input), type)) {
      throw std::invalid_argument(
          concat("evaluate: input ", sources.size(), " must be ", ir::to_text(type)));
    }
    sources.push_back(input.data_ptr());
  }
  const std::unique_ptr<Backend> compiler = make_backend(backend);
  ir::ShapeEnv env(symbols);
  const ir::SizeScope compiling(env);
  if (!symbols.empty()) {
    ir::verify(graph);
  }
  const auto executable = compiler->compile(std::make_shared<const ir::Graph>(graph));
  const ir::SizeScope running(symbols);
  runtime::Tensors outputs;
  const Outcome outcome = runtime::execute(*executable, graph, {}, sources, outputs);
  if (outcome.failure) {
    throw std::runtime_error("evaluate: " + *outcome.failure);
  }
  return {outputs.begin(), outputs.end()};
}

}  // namespace stoker
