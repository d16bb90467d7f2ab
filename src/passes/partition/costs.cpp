#include "passes/partition/costs.h"

#include <algorithm>
#include <limits>

#include "ir/traits.h"
#include "runtime/draws.h"

namespace stoker::passes {
namespace {

using ir::Op;

// For each element, on a core with 8 lanes that moves about 4 bytes a cycle: one vector
// instruction, a division, a polynomial, and a multiply-add inside a matrix product.
constexpr double kSimpleOp = 0.4;
constexpr double kDivision = 1.5;
constexpr double kFunction = 5;
constexpr double kMultiplyAdd = 0.3;
/// For each word of the generator, of which a byte of coin flips takes 16.
constexpr double kWord = 3;
/// For each byte that a call of unknown kind touches.
constexpr double kUnknownCall = 8;

double time_per_element(Op op) {
  if (op == Op::Div || op == Op::Sqrt) {
    return kDivision;
  }
  const bool is_function =
      (op >= Op::Exp && op <= Op::Sigmoid) || op == Op::Pow || op == Op::Atan2 || op == Op::Rem;
  return is_function ? kFunction : kSimpleOp;
}

double operand_bytes(const ir::Graph& graph, const ir::Node& node) {
  double bytes = 0;
  for (const ir::Value operand : node.operands) {
    bytes += estimate(graph.type(operand).bytes());
  }
  return bytes;
}

double call_time(const ir::Graph& graph, const ir::Node& node) {
  // A random call is no exception: its generator state is an operand, so it draws the same again.
  const ir::CallSpec& spec = node.call();
  if (runtime::is_draw(spec)) {
    const ir::Type& result = spec.results[0];
    return kWord * estimate(result.numel() * (spec.name == runtime::kDrawCoins ? 16 : 1));
  }
  if (spec.effect == ir::Effect::Ordered || !spec.defines.empty() ||
      !ir::has_trait(spec.name, ir::Trait::Aten)) {
    return std::numeric_limits<double>::infinity();
  }
  double bytes = operand_bytes(graph, node);
  if (ir::has_trait(spec.name, ir::Trait::Convolution) && node.operands.size() >= 2) {
    const ir::Type& weight = graph.type(node.operands[1]);
    const int64_t depth = weight.numel().hint() / std::max<int64_t>(weight.sizes[0].hint(), 1);
    return bytes + kMultiplyAdd * estimate(spec.results[0].numel() * depth);
  }
  for (const ir::Type& result : spec.results) {
    bytes += estimate(result.bytes());
  }
  return kUnknownCall * bytes;
}

}  // namespace

bool is_fusible(const ir::Node& node) {
  return ir::is_pointwise(node.op) || node.op == Op::View || node.op == Op::Unpack ||
         (node.operands.empty() && node.op != Op::Input && node.op != Op::Call &&
          node.op != Op::Group);
}

double recomputation_time(const ir::Graph& graph, const ir::Node& node) {
  const double elements = estimate(node.type.numel());
  switch (node.op) {
    case Op::Input:
    case Op::Group:
    case Op::Transfer:
      return std::numeric_limits<double>::infinity();
    case Op::Constant:
    case Op::Empty:
    case Op::Data:
    case Op::Iota:
    case Op::Extent:
    case Op::View:
    case Op::Result:
      return 0;
    case Op::Call:
      return call_time(graph, node);
    case Op::MatMul:
      return operand_bytes(graph, node) +
             kMultiplyAdd * elements * estimate(graph.type(node.operands[0]).sizes.back());
    case Op::Update:
      return estimate(graph.type(node.operands[1]).bytes());
    case Op::Gather:
      return estimate(node.type.bytes());
    case Op::Reduce:
    case Op::Scan:
    case Op::Scatter:
      return operand_bytes(graph, node);
    default:
      return time_per_element(node.op) * elements;
  }
}

}  // namespace stoker::passes
