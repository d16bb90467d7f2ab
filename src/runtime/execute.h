#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <stoker/backend.h>

#include <span>

namespace stoker::runtime {

using Tensors = c10::SmallVector<at::Tensor, 8>;

using Addresses = c10::SmallVector<void*, 64>;

/// Of the first elements of `tensors`, and then `memory`.
Addresses addresses_of(std::span<const at::Tensor> tensors, std::span<void* const> memory = {});

/// Runs the executable of `graph`, whose inputs are `tensors` and then `memory`. It allocates each
/// output that `outputs` does not hold yet.
Outcome execute(Executable& executable, const ir::Graph& graph, std::span<const at::Tensor> tensors,
                std::span<void* const> memory, Tensors& outputs);

/// For the compiler's own use: interprets a graph that cannot fail, and returns its outputs.
Tensors interpret(ir::Graph graph, std::span<const at::Tensor> inputs);

}  // namespace stoker::runtime
