#include "cuda/specialize.h"

#include "ir/rewriter.h"
#include "jit/jit.h"
#include "support/check.h"

namespace stoker::cuda {
namespace {

using ir::DType;
using ir::Op;
using ir::Value;

/// The multiply-adds that a multiprocessor does as a loop in the time that cuBLAS takes to start.
constexpr int64_t kMostLoopedMultiplyAdds = 48 << 10;

bool is_better_as_loop(const ir::Type& a, const ir::Type& result, int multiprocessors) {
  const int64_t rank = result.rank();
  const int64_t depth = a.sizes.back();
  const bool is_thin =
      std::min<int64_t>({result.sizes[rank - 2], result.sizes[rank - 1], depth}) <= 1;
  return is_thin || rank > 3 || result.numel() * depth <= kMostLoopedMultiplyAdds * multiprocessors;
}

/// The factors are broadcast to [batch..., m, n, k]. With k innermost, neither is constant along a
/// row, so each is stored and not computed again for every term.
Value product_as_sum(ir::Builder& b, Value left, Value right, const ir::Type& result) {
  ir::Dims sizes = result.sizes;
  sizes.push_back(b.type(left).sizes.back());
  const auto factor = [&](Value x, bool is_right) {
    ir::Dims strides = b.type(x).strides;
    if (is_right) {
      std::swap(strides.end()[-2], strides.back());
    }
    strides.insert(strides.end() - (is_right ? 2 : 1), 0);
    return b.convert(b.view(x, {b.type(x).dtype, sizes, strides}), result.dtype);
  };
  const Value terms = b.add({.op = Op::Mul,
                             .type = ir::Type::contiguous(result.dtype, sizes),
                             .operands = {factor(left, false), factor(right, true)}});
  ir::Type sums = result;
  sums.sizes.push_back(1);
  sums.strides.push_back(1);
  return b.view(b.add({.op = Op::Reduce,
                       .type = std::move(sums),
                       .operands = {terms},
                       .attribute = ir::Reduction{ir::Combine::Add, {result.rank()}}}),
                result);
}

Value call_aten(ir::Builder& b, const ir::Node& node) {
  ir::CallSpec spec{.name = concat("aten::", node.op == Op::Rem ? "fmod" : ir::info(node.op).name),
                    .overload = node.op == Op::Pow   ? "Tensor_Tensor"
                                : node.op == Op::Rem ? "Tensor"
                                                     : "",
                    .returns = {{}},
                    .results = {node.type},
                    .effect = ir::Effect::None};
  for (int i = 0; i < std::ssize(node.operands); ++i) {
    spec.arguments.push_back({ir::Argument::Operand{i}});
  }
  return b.call(std::make_shared<const ir::CallSpec>(std::move(spec)), node.operands).front();
}

Value widened_scatter(ir::Builder& b, const ir::Node& node) {
  const auto [axis, combine] = node.get<ir::Along>();
  const Value base = b.convert(node.operands[0], DType::I32);
  const Value values = b.convert(node.operands[2], DType::I32);
  return b.convert(b.scatter(base, node.operands[1], values, axis, combine), node.type.dtype);
}

}  // namespace

ir::Graph specialize(const ir::Graph& graph, int multiprocessors) {
  return ir::rewrite(graph, [&](ir::Rewriter& rewriter, Value old) {
    const ir::Node& source = graph[old];
    if (source.type.numel() == 0) {
      return;
    }
    ir::Builder& b = rewriter.builder();
    if (source.op == Op::MatMul) {
      const Value left = rewriter(source.operands[0]);
      const Value right = rewriter(source.operands[1]);
      const DType dtype = source.type.dtype;
      rewriter.replace(old, is_better_as_loop(b.type(left), source.type, multiprocessors)
                                ? product_as_sum(b, left, right, source.type)
                                : b.matmul(b.convert(left, dtype), b.convert(right, dtype)));
    } else if (jit::calls_libm(source.op, source.type.dtype)) {
      rewriter.replace(old, call_aten(b, rewriter.translate(old)));
    } else if (source.op == Op::Scatter && ir::byte_size(source.type.dtype) < 4 &&
               source.get<ir::Along>().combine != ir::Combine::Assign) {
      rewriter.replace(old, widened_scatter(b, rewriter.translate(old)));
    }
  });
}

}  // namespace stoker::cuda
