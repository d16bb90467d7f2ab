#include "cpu/specialize/lower_attention.h"

#include "ir/polynomial.h"

namespace stoker::cpu {
namespace {

using ir::DType;
using ir::Op;
using ir::Sizes;
using ir::Type;
using ir::Value;

/// Both ops end with these arguments.
enum AttentionSetting : uint8_t { kDropout, kCausal, kMask, kScale, kSettings };

/// With the heads of a position side by side, as the projections around attention have them.
Type by_position(DType dtype, const Sizes& sizes) {
  const ir::Size row = sizes[1] * sizes[3];
  return {dtype, sizes, {sizes[2] * row, sizes[3], row, 1}};
}

/// The first key that each row shows, and the one after the last. See Note [Hidden keys].
std::array<Value, 2> visible_range(ir::Builder& b, Value mask) {
  const DType dtype = b.type(mask).dtype;
  const ir::Size keys = b.type(mask).sizes[3];
  const Value greatest = b.reduce(mask, ir::Combine::Max, {3});
  // It is NaN, and hides nothing, if the greatest is not finite.
  const Value threshold = b.pointwise(
      Op::Fma, {greatest, b.real(dtype, {}, 0),
                b.pointwise(Op::Sub, {greatest, b.real(dtype, {}, products::kHidingGap)})});
  const Value hidden = b.pointwise(Op::Lt, {mask, threshold});
  const Value key = b.convert(b.iota(keys), DType::I32);
  const auto extreme = [&](ir::Combine combine, int64_t if_hidden, Value otherwise) {
    return b.reduce(
        b.pointwise(Op::Select, {hidden, b.integer(DType::I32, {}, if_hidden), otherwise}), combine,
        {3});
  };
  return {extreme(ir::Combine::Min, INT32_MAX, key),
          extreme(ir::Combine::Max, 0, b.pointwise(Op::Add, {key, b.integer(DType::I32, {}, 1)}))};
}

std::vector<Value> add_call(ir::Builder& b, const AttentionCall& call, std::string_view name,
                            std::vector<Value> operands, std::vector<Type> results) {
  if (call.mask) {
    Sizes sizes = b.type(call.query).sizes;
    sizes[3] = b.type(call.key).sizes[2];
    Value mask = unbroadcast(b, b.expand(*call.mask, sizes));
    if (const Type type = b.type(mask); type.strides[3] != 1) {
      mask = b.with_type(mask, Type::contiguous(type.dtype, type.sizes));
    }
    operands.push_back(b.expand(mask, sizes));
    sizes[3] = 1;
    for (const Value bound : visible_range(b, mask)) {
      operands.push_back(b.expand(bound, sizes));
    }
  }
  if (call.coins) {
    operands.push_back(*call.coins);
  }
  return products::add_native_call(b, name, operands, call.options.arguments(), std::move(results));
}

/// Half floats are widened.
Value widened(ir::Builder& b, Value x) {
  return ir::is_half(b.type(x).dtype) ? b.convert(x, DType::F32) : x;
}

std::optional<AttentionCall> call_of(ir::Builder& b, const ir::CallSpec& spec,
                                     std::span<const Value> operands, Value last_operand) {
  const auto settings = std::span(spec.arguments).last(kSettings);
  const auto* scale = std::get_if<double>(&settings[kScale].value);
  const auto size = [&](int operand, int axis) { return b.type(operands[operand]).sizes[axis]; };
  if (!(scale != nullptr ? *scale > 0 : settings[kScale] == ir::Argument{}) ||
      settings[kDropout] != ir::Argument{0.0} || size(1, 0) != size(0, 0) ||
      size(2, 0) != size(0, 0) || size(1, 1) != size(2, 1) ||
      !ir::divides(size(1, 1), size(0, 1))) {
    return std::nullopt;
  }
  AttentionCall call{widened(b, operands[0]), widened(b, operands[1]), widened(b, operands[2])};
  call.options = {.scale = scale != nullptr ? std::optional(*scale) : std::nullopt,
                  .is_causal = std::get<bool>(settings[kCausal].value)};
  if (std::holds_alternative<ir::Argument::Operand>(settings[kMask].value)) {
    call.mask = b.convert(unbroadcast(b, last_operand), b.type(call.query).dtype);
    call.options.masking = products::Masking::Add;
  }
  return call;
}

}  // namespace

std::vector<Value> AttentionCall::forward(ir::Builder& builder, bool gives_logsumexp) const {
  const DType dtype = builder.type(query).dtype;
  Sizes sizes = builder.type(query).sizes;
  sizes[3] = builder.type(value).sizes[3];
  std::vector<Type> results{by_position(dtype, sizes)};
  if (gives_logsumexp) {
    sizes[3] = 1;
    results.push_back(Type::contiguous(dtype, sizes));
  }
  return add_call(builder, *this, products::kAttend, {query, key, value}, std::move(results));
}

std::vector<Value> AttentionCall::backward(ir::Builder& builder, Value output_gradient) const {
  std::vector<Type> results;
  for (const Value operand : {query, key, value}) {
    results.push_back(by_position(builder.type(operand).dtype, builder.type(operand).sizes));
  }
  return add_call(builder, *this, products::kAttendBack, {query, key, value, output_gradient},
                  std::move(results));
}

Value unbroadcast(ir::Builder& builder, Value x) {
  Type type = builder.type(x);
  for (int64_t axis = 0; axis + 1 < type.rank(); ++axis) {
    type.sizes[axis] = type.strides[axis] == 0 ? ir::Size(1) : type.sizes[axis];
  }
  return builder.view(x, std::move(type));
}

std::vector<Value> lower_attention(ir::Builder& builder, const jit::Target& /*target*/,
                                   const ir::CallSpec& spec, std::span<const Value> operands) {
  const auto call = call_of(builder, spec, operands, operands.back());
  if (!call) {
    return {};
  }
  const std::vector<Value> results = call->forward(builder, true);
  return {builder.convert(results[0], spec.results[0].dtype),
          builder.reshape(results[1], spec.results[1].sizes)};
}

std::vector<Value> lower_attention_backward(ir::Builder& builder, const jit::Target& /*target*/,
                                            const ir::CallSpec& spec,
                                            std::span<const Value> operands) {
  const auto call = call_of(builder, spec, operands.subspan(1), operands.back());
  if (!call) {
    return {};
  }
  std::vector<Value> results = call->backward(builder, widened(builder, operands[0]));
  for (Value& result : results) {
    result = builder.convert(result, spec.results[0].dtype);
  }
  return results;
}

}  // namespace stoker::cpu
