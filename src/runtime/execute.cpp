#include "runtime/execute.h"

#include "runtime/aten_types.h"
#include "runtime/interpreter.h"
#include "support/check.h"

namespace stoker::runtime {

Addresses addresses_of(std::span<const at::Tensor> tensors, std::span<void* const> memory) {
  Addresses addresses;
  for (const at::Tensor& tensor : tensors) {
    addresses.push_back(const_cast<void*>(tensor.const_data_ptr()));
  }
  addresses.append(memory.begin(), memory.end());
  return addresses;
}

Outcome execute(Executable& executable, const ir::Graph& graph, std::span<const at::Tensor> tensors,
                std::span<void* const> memory, Tensors& outputs) {
  Addresses targets;
  outputs.resize(graph.outputs().size());
  for (at::Tensor& output : outputs) {
    if (!output.defined()) {
      output = allocate_tensor(graph.type(graph.outputs()[targets.size()]));
    }
    targets.push_back(output.mutable_data_ptr());
  }
  return tensors.empty() ? executable.run(memory, targets)
                         : executable.run(addresses_of(tensors, memory), targets);
}

Tensors interpret(ir::Graph graph, std::span<const at::Tensor> inputs) {
  const auto shared = std::make_shared<const ir::Graph>(std::move(graph));
  Tensors outputs;
  const Outcome outcome = execute(*make_interpreter(shared), *shared, inputs, {}, outputs);
  STOKER_ASSERT(!outcome.failure, *outcome.failure);
  return outputs;
}

}  // namespace stoker::runtime
