#include "runtime/primitives.h"

#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <vector>

#include "ir/number.h"
#include "runtime/aten_types.h"
#include "support/check.h"

namespace stoker::runtime {
namespace {

using at::Tensor;
using ir::Combine;
using ir::Op;
using Operands = std::span<const Tensor>;

/// The divisors on which integer division would trap.
Tensor traps(const Tensor& divisor) {
  return divisor.is_signed() ? divisor.eq(0).logical_or(divisor.eq(-1)) : divisor.eq(0);
}

Tensor total_divide(const Tensor& a, const Tensor& b) {
  if (a.is_floating_point()) {
    return a.div(b);
  }
  // Multiplying gives what the IR defines for both 0 and -1.
  return a.mul(b).where(traps(b), a.div(b.masked_fill(traps(b), 1), "trunc"));
}

Tensor total_remainder(const Tensor& a, const Tensor& b) {
  return a.fmod(a.is_floating_point() ? b : b.masked_fill(traps(b), 1));
}

template <class T, class Function>
Tensor map_elements(Operands x, Function function) {
  std::vector<Tensor> rows;
  for (const Tensor& operand : x) {
    rows.push_back(operand.clone(c10::MemoryFormat::Contiguous));
  }
  T* const result = rows[0].mutable_data_ptr<T>();
  for (int64_t i = 0; i < rows[0].numel(); ++i) {
    result[i] = function([&](size_t operand) { return rows[operand].const_data_ptr<T>()[i]; });
  }
  return rows[0];
}

/// For the ops that must be correctly rounded: ATen has no fma, and MKL's sqrt may be 1 ulp out.
template <class Function>
Tensor on_the_host(Operands x, Function function) {
  return x[0].scalar_type() == c10::kFloat ? map_elements<float>(x, function)
                                           : map_elements<double>(x, function);
}

const std::map<Op, Tensor (*)(Operands)> kPointwise{
    {Op::Convert, [](Operands x) { return x[0]; }},
    {Op::Neg, [](Operands x) { return x[0].neg(); }},
    {Op::Abs, [](Operands x) { return x[0].abs(); }},
    {Op::Not, [](Operands x) { return x[0].bitwise_not(); }},
    {Op::Floor, [](Operands x) { return x[0].floor(); }},
    {Op::Ceil, [](Operands x) { return x[0].ceil(); }},
    {Op::Trunc, [](Operands x) { return x[0].trunc(); }},
    {Op::Round, [](Operands x) { return x[0].round(); }},
    {Op::Sqrt, [](Operands x) { return on_the_host(x, [](auto at) { return std::sqrt(at(0)); }); }},
    {Op::Exp, [](Operands x) { return x[0].exp(); }},
    {Op::Expm1, [](Operands x) { return x[0].expm1(); }},
    {Op::Log, [](Operands x) { return x[0].log(); }},
    {Op::Log1p, [](Operands x) { return x[0].log1p(); }},
    {Op::Sin, [](Operands x) { return x[0].sin(); }},
    {Op::Cos, [](Operands x) { return x[0].cos(); }},
    {Op::Tanh, [](Operands x) { return x[0].tanh(); }},
    {Op::Erf, [](Operands x) { return x[0].erf(); }},
    {Op::Sigmoid, [](Operands x) { return x[0].sigmoid(); }},
    {Op::Add, [](Operands x) { return x[0].add(x[1]); }},
    {Op::Sub, [](Operands x) { return x[0].sub(x[1]); }},
    {Op::Mul, [](Operands x) { return x[0].mul(x[1]); }},
    {Op::Div, [](Operands x) { return total_divide(x[0], x[1]); }},
    {Op::Rem, [](Operands x) { return total_remainder(x[0], x[1]); }},
    {Op::Pow, [](Operands x) { return x[0].pow(x[1]); }},
    {Op::Atan2, [](Operands x) { return x[0].atan2(x[1]); }},
    {Op::Min, [](Operands x) { return x[0].minimum(x[1]); }},
    {Op::Max, [](Operands x) { return x[0].maximum(x[1]); }},
    {Op::And, [](Operands x) { return x[0].bitwise_and(x[1]); }},
    {Op::Or, [](Operands x) { return x[0].bitwise_or(x[1]); }},
    {Op::Xor, [](Operands x) { return x[0].bitwise_xor(x[1]); }},
    {Op::Shl, [](Operands x) { return x[0].bitwise_left_shift(x[1]); }},
    {Op::Shr, [](Operands x) { return x[0].bitwise_right_shift(x[1]); }},
    {Op::Eq, [](Operands x) { return x[0].eq(x[1]); }},
    {Op::Ne, [](Operands x) { return x[0].ne(x[1]); }},
    {Op::Lt, [](Operands x) { return x[0].lt(x[1]); }},
    {Op::Le, [](Operands x) { return x[0].le(x[1]); }},
    {Op::Fma,
     [](Operands x) {
       return on_the_host(x, [](auto at) { return std::fma(at(0), at(1), at(2)); });
     }},
    {Op::Select, [](Operands x) { return x[1].where(x[0], x[2]); }},
};

Tensor reduce(Tensor x, const ir::Reduction& reduction, const ir::Type& type) {
  const c10::IntArrayRef axes = reduction.axes;
  if (axes.empty()) {
    return x;
  }
  if (reduction.combine == Combine::Add) {
    return x.sum(axes, /*keepdim=*/true);
  }
  if (reduction.combine == Combine::Mul) {
    for (const int64_t axis : axes) {
      x = x.prod(axis, /*keepdim=*/true);
    }
    return x;
  }
  if (x.numel() == 0) {
    const auto [real, integer] = ir::identity(reduction.combine, type.dtype);
    return x.new_full(type.sizes, ir::is_float(type.dtype) ? c10::Scalar(real) : integer);
  }
  return reduction.combine == Combine::Min ? x.amin(axes, /*keepdim=*/true)
                                           : x.amax(axes, /*keepdim=*/true);
}

/// See Note [Indexing].
Tensor clamped_index(Operands x, int64_t axis) {
  return x[1].clamp(0, x[0].size(axis) - 1).contiguous();
}

Tensor scatter(Operands x, ir::Along along) {
  const Tensor base = x[0].contiguous();
  const Tensor index = clamped_index(x, along.axis);
  if (along.combine == Combine::Assign) {
    return base.scatter(along.axis, index, x[2]);
  }
  constexpr std::array kNames{"sum", "prod", "amin", "amax"};
  return base.scatter_reduce(along.axis, index, x[2],
                             kNames.at(static_cast<size_t>(along.combine)));
}

/// The value in any layout, and maybe in a wider dtype.
Tensor compute(const ir::Node& node, Operands x) {
  switch (node.op) {
    case Op::Bitcast:
      return x[0].view(runtime::to_aten(node.type.dtype));
    case Op::Reduce:
      return reduce(x[0], node.get<ir::Reduction>(), node.type);
    case Op::Scan:
      return compute_scan(x[0], node.get<ir::Along>());
    case Op::Gather:
      return x[0].gather(node.get<ir::Along>().axis, clamped_index(x, node.get<ir::Along>().axis));
    case Op::Scatter:
      return scatter(x, node.get<ir::Along>());
    case Op::MatMul:
      return x[0]
          .to(runtime::to_aten(node.type.dtype))
          .matmul(x[1].to(runtime::to_aten(node.type.dtype)));
    default:
      STOKER_ASSERT(kPointwise.contains(node.op), ir::info(node.op).name);
      return kPointwise.at(node.op)(x);
  }
}

void store(std::byte* memory, const Tensor& value, const ir::Window& window) {
  ir::Type type = runtime::type_of(value);
  type.strides = ir::Dims(window.strides);
  if (type.numel() > 0) {
    runtime::borrow_tensor(memory + window.offset * ir::byte_size(type.dtype), type).copy_(value);
  }
}

}  // namespace

Tensor compute_scan(const Tensor& x, ir::Along along) {
  switch (along.combine) {
    case Combine::Add:
      return x.cumsum(along.axis);
    case Combine::Mul:
      return x.cumprod(along.axis);
    case Combine::Min:
      return std::get<0>(x.cummin(along.axis));
    default:
      return std::get<0>(x.cummax(along.axis));
  }
}

Tensor compute_primitive(const ir::Node& node, Operands operands) {
  const ir::Type& type = node.type;
  if (!type.is_static()) {
    ir::Node sized = node;
    sized.type = concrete(type);
    return compute_primitive(sized, operands);
  }
  if (node.op == Op::Transfer) {
    return copy_to(operands[0], type.device);
  }
  if (!type.device.is_cpu()) {
    ir::Node on_cpu = node;
    on_cpu.type.device = ir::Device::Cpu;
    std::vector<Tensor> copies;
    for (const Tensor& operand : operands) {
      copies.push_back(copy_to(operand, ir::Device::Cpu));
    }
    return copy_to(compute_primitive(on_cpu, copies), type.device);
  }
  Tensor result = runtime::allocate_tensor(type);
  if (type.numel() == 0) {
    return result;
  }
  auto* const memory = static_cast<std::byte*>(result.data_ptr());
  const int64_t bytes = type.bytes();
  switch (node.op) {
    case Op::Empty:
      std::memset(memory, 0, bytes);
      break;
    case Op::Constant: {
      const uint64_t bits = ir::to_bits(type.dtype, node.get<ir::Number>());
      std::memcpy(memory, &bits, ir::byte_size(type.dtype));
      for (int64_t filled = ir::byte_size(type.dtype); filled < bytes; filled *= 2) {
        std::memcpy(memory + filled, memory, std::min(filled, bytes - filled));
      }
      break;
    }
    case Op::Data:
      std::memcpy(memory, node.get<ir::Bytes>().data->data(), bytes);
      break;
    case Op::Iota:
      std::iota(result.data_ptr<int64_t>(), result.data_ptr<int64_t>() + type.numel(), int64_t{0});
      break;
    case Op::Extent:
      *result.data_ptr<int64_t>() = node.get<ir::Size>();
      break;
    case Op::Unpack: {
      const auto* bytes = operands[0].const_data_ptr<uint8_t>();
      for (int64_t i = 0; i < type.numel(); ++i) {
        result.data_ptr<bool>()[i] = (bytes[i / 8] >> (i % 8) & 1) != 0;
      }
      break;
    }
    case Op::Update:
      std::memcpy(memory, operands[0].const_data_ptr(), bytes);
      store(memory, operands[1], node.get<ir::Window>());
      break;
    default:
      result.copy_(compute(node, operands));
  }
  return result;
}

}  // namespace stoker::runtime
