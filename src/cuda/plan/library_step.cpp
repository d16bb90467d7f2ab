#include "cuda/plan/library_step.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include <algorithm>
#include <cstring>

#include "cuda/gpu/gpu.h"
#include "ir/traits.h"
#include "runtime/aten_call.h"
#include "runtime/aten_types.h"
#include "runtime/failure.h"
#include "runtime/primitives.h"

namespace stoker::cuda {
namespace {

using Pointers = std::span<void* const>;
using Owners = std::span<std::shared_ptr<void>>;

LibraryStep::Run product_step(const loops::Step& step, ir::Device device) {
  using enum loops::Product::Operand;
  // The last three axes are m, n and k, and each matrix has two of them.
  const auto matrix = [&](int operand, int row, int column) {
    const loops::Access& access = step.accesses[operand];
    ir::Type type{access.dtype, step.extents, access.map.strides, device};
    for (ir::Sizes* dims : {&type.sizes, &type.strides}) {
      const std::array last{dims->end()[row - 3], dims->end()[column - 3]};
      dims->resize(dims->size() - 3);
      dims->append(last.begin(), last.end());
    }
    return type;
  };
  std::vector types{matrix(A, 0, 2), matrix(B, 2, 1), matrix(C, 0, 1)};
  if (step.accesses.size() > Addend) {
    ir::Type& addend = types.emplace_back(matrix(Addend, 0, 1));
    // cuBLAS adds a bias in the product's own kernel if it is given as a vector.
    if (addend.rank() == 2 && addend.strides[0] == 0) {
      addend = {addend.dtype, {addend.sizes[1]}, {addend.strides[1]}, device};
    }
  }
  return [types](Pointers pointers, Owners /*owners*/) {
    const auto tensor = [&](int operand) {
      return runtime::borrow_tensor(pointers[operand], types[operand]);
    };
    at::Tensor c = tensor(C);
    const bool is_batched = c.dim() == 3;
    if (types.size() <= Addend) {
      is_batched ? at::bmm_out(c, tensor(A), tensor(B)) : at::mm_out(c, tensor(A), tensor(B));
    } else {
      is_batched ? at::baddbmm_out(c, tensor(Addend), tensor(A), tensor(B))
                 : at::addmm_out(c, tensor(Addend), tensor(A), tensor(B));
    }
    return loops::Failure();
  };
}

LibraryStep::Run scan_step(const ir::Node& node, const ir::Type& from) {
  return [&node, &from](Pointers pointers, Owners /*owners*/) {
    runtime::borrow_tensor(pointers[1], node.type)
        .copy_(runtime::compute_scan(runtime::borrow_tensor(pointers[0], from),
                                     node.get<ir::Along>()));
    return loops::Failure();
  };
}

LibraryStep::Run transfer_step(const ir::Type& to, const ir::Type& from) {
  // The host's memory must be read before the run returns. A pinned copy does that with no wait.
  constexpr int64_t kMostPinnedBytes = int64_t{16} << 20;
  if (from.device.is_cpu() && to.bytes() > 0 && to.bytes() <= kMostPinnedBytes) {
    return [bytes = ir::Type::contiguous(ir::DType::U8, {to.bytes()}, to.device)](
               Pointers pointers, Owners /*owners*/) {
      const at::Tensor pinned =
          at::empty(bytes.sizes, at::TensorOptions(at::kByte).pinned_memory(true));
      std::memcpy(pinned.mutable_data_ptr(), pointers[0], bytes.bytes());
      runtime::borrow_tensor(pointers[1], bytes).copy_(pinned, /*non_blocking=*/true);
      return loops::Failure();
    };
  }
  return [&to, &from](Pointers pointers, Owners /*owners*/) {
    runtime::copy_memory(pointers[1], to.device, pointers[0], from.device, to.bytes());
    return loops::Failure();
  };
}

/// The accesses of a call are its node's operands and then its results. `spec` may lack the last of
/// each.
LibraryStep::Run aten_step(const ir::Node& node, ir::CallRef spec, std::vector<ir::Type> operands) {
  const size_t count = operands.size();
  const size_t results = spec->results.size();
  const auto call = std::make_shared<const runtime::AtenCall>(std::move(spec), std::move(operands));
  return [&node, call, count, results](Pointers pointers, Owners owners) {
    const size_t first = node.operands.size();
    const loops::Failure failure = call->run(
        pointers.first(count), pointers.subspan(first, results), owners.subspan(first, results));
    return failure ? runtime::failure_at(node, *failure) : failure;
  };
}

LibraryStep call_step(const ir::Graph& graph, const ir::Node& node, ir::Device device) {
  std::vector<ir::Type> operands;
  for (const ir::Value operand : node.operands) {
    operands.push_back(graph.type(operand));
  }
  LibraryStep step{.run = aten_step(node, node.get<ir::CallRef>(), operands)};
  ir::CallSpec spec = node.call();
  const auto first_result = static_cast<int>(operands.size());
  const auto fresh = std::ranges::count(spec.returns, ir::Return::Kind::Fresh, &ir::Return::kind);
  for (int i = 0; i < fresh; ++i) {
    step.fresh.push_back(first_result + i);
  }

  bool fits_graph = spec.effect == ir::Effect::None && ir::has_trait(spec.name, ir::Trait::Aten);
  if (std::exchange(spec.randomness, ir::Randomness::None) == ir::Randomness::State) {
    fits_graph = fits_graph && operands.back().bytes() == sizeof(Philox);
    operands.pop_back();
    spec.results.pop_back();
    step.states = {first_result - 1, first_result + std::ssize(spec.results)};
  }
  const auto move_seeds = [&](std::vector<ir::Type>& types, int first, ir::Trait trait) {
    std::vector<int> positions;
    for (int at = first; ir::Type& type : types) {
      if (std::exchange(type.device, device) != device) {
        fits_graph = fits_graph && ir::has_trait(spec.name, trait) &&
                     type == ir::Type::contiguous(ir::DType::I64, {}, device);
        positions.push_back(at);
      }
      ++at;
    }
    return positions;
  };
  step.seeds_taken = move_seeds(operands, 0, ir::Trait::TakesSeed);
  step.seeds_returned = move_seeds(spec.results, first_result, ir::Trait::ReturnsSeed);
  if (fits_graph) {
    step.run_in_graph =
        aten_step(node, std::make_shared<const ir::CallSpec>(std::move(spec)), std::move(operands));
  }
  return step;
}

}  // namespace

LibraryStep make_library_step(const ir::Graph& graph, const loops::Step& step, ir::Device device) {
  if (step.is_product()) {
    const LibraryStep::Run run = product_step(step, device);
    return {run, run};
  }
  const ir::Node& node = graph[step.routine()->value];
  if (node.op == ir::Op::Call) {
    return call_step(graph, node, device);
  }
  const ir::Type& from = graph.type(node.operands[0]);
  if (node.op == ir::Op::Transfer) {
    return {transfer_step(node.type, from)};
  }
  return {scan_step(node, from), scan_step(node, from)};
}

}  // namespace stoker::cuda
