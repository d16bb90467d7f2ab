#include "cpu/specialize/lower_convolution.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "cpu/products/convolution.h"
#include "ir/polynomial.h"
#include "ir/symbols.h"

namespace stoker::cpu {
namespace {

using namespace products;
using ir::Sizes;
using ir::Type;
using ir::Value;

/// Both ops have these arguments in this order, from `stride` on.
enum ConvolutionSetting : uint8_t {
  kStride,
  kPadding,
  kDilation,
  kTransposed,
  kOutputPadding,
  kGroups,
  kOutputMask
};

/// The batch and the sizes of the images may be symbolic. The rest decides which kernels it needs.
bool has_fixed_kernel(const Type& weight, std::span<const ir::Argument> settings) {
  bool is_fixed = weight.is_static();
  for (const ConvolutionSetting which : {kStride, kPadding, kDilation, kGroups}) {
    ir::Argument setting = settings[which];
    ir::map_sizes(setting, [&](ir::Size size) {
      is_fixed = false;
      return size;
    });
  }
  return is_fixed;
}

/// A transposed convolution is the input gradient of an ordinary one, so "input" and "output" here
/// are always those of the ordinary one. Half floats are widened, unless the target multiplies
/// them in pairs.
class ConvolutionLowering {
 public:
  /// `given` and `produced` are the images as ATen sees them.
  ConvolutionLowering(ir::Builder& builder, const jit::Target& target,
                      std::span<const ir::Argument> settings, const Type& given,
                      const Type& produced, Value weight)
      : b_(builder),
        transposed_(std::get<bool>(settings[kTransposed].value)),
        stored_(given.dtype),
        dtype_(ir::is_half(stored_) ? ir::DType::F32 : stored_),
        has_pairs_(stored_ == ir::DType::BF16 && target.has_bf16_pairs()),
        groups_(std::get<int64_t>(settings[kGroups].value)),
        input_(transposed_ ? produced.sizes : given.sizes),
        output_(transposed_ ? given.sizes : produced.sizes),
        kernel_(builder.type(weight).sizes),
        weight_(weight) {
    arguments_.push_back(settings[kGroups]);
    is_pointwise_ = groups_ == 1;
    for (size_t axis = 2; axis < kernel_.size(); ++axis) {
      // ATen takes one number for all axes, or one for each.
      const auto setting = [&](ConvolutionSetting which) {
        const ir::Dims numbers = integers_of(settings[which]);
        return numbers[numbers.size() == 1 ? 0 : axis - 2];
      };
      arguments_.push_back(list_of({input_[axis], output_[axis], kernel_[axis], setting(kStride),
                                    setting(kPadding), setting(kDilation)}));
      is_pointwise_ = is_pointwise_ && kernel_[axis] == 1 && setting(kStride) == 1 &&
                      setting(kPadding) == 0 && input_[axis] == output_[axis];
    }
  }

  Value forward(Value given, std::optional<Value> bias) {
    return convolve(!transposed_, given, bias);
  }
  Value given_gradient(Value gradient) { return convolve(transposed_, gradient, std::nullopt); }

  Value weight_gradient(Value given, Value gradient) {
    const bool pairs_images = has_pairs_ && ir::divides(2, input_[0]) && !is_depthwise();
    const auto operand = [&](Value images) {
      if (is_pointwise_) {
        return rows(flatten(images, stored_));
      }
      return pairs_images ? paired(flatten(images, stored_)) : flatten(images, dtype_);
    };
    const Value input = operand(transposed_ ? gradient : given);
    const Value output = operand(transposed_ ? given : gradient);
    const Value result = is_pointwise_
                             ? b_.matmul(b_.permute(output, {1, 0}), input)
                             : native(kWeightGradient, {input, output}, flat_sizes(kernel_));
    return b_.convert(b_.reshape(result, kernel_), stored_);
  }

  Value bias_gradient(Value gradient) {
    const Value sums = b_.reduce(rows(flatten(gradient, dtype_)), ir::Combine::Add, {0});
    return b_.convert(b_.reshape(sums, {b_.type(sums).numel()}), stored_);
  }

 private:
  /// With the axes after the first two as one.
  static Sizes flat_sizes(const Sizes& sizes) {
    return {sizes[0], sizes[1],
            std::accumulate(sizes.begin() + 2, sizes.end(), ir::Size(1), std::multiplies())};
  }

  bool is_depthwise() const { return kernel_[0] == groups_ && kernel_[1] == 1; }

  Value dense(Value x, ir::DType dtype) {
    return b_.with_type(x, Type::contiguous(dtype, b_.type(x).sizes));
  }

  /// As [batch, pixels, channels].
  Value flatten(Value images, ir::DType dtype) {
    const Sizes flat = flat_sizes(b_.type(images).sizes);
    return dense(b_.permute(b_.reshape(images, flat), {0, 2, 1}), dtype);
  }

  /// The first half of the batch in the low halves of words, and the second in the high ones.
  Value paired(Value flat) {
    const ir::Size count = b_.type(flat).sizes[0] / 2;
    const auto half = [&](ir::Size first) {
      return b_.convert(b_.bitcast(b_.slice(flat, 0, first, count), ir::DType::I16),
                        ir::DType::I32);
    };
    const auto number = [&](int64_t x) { return b_.integer(ir::DType::I32, {}, x); };
    return dense(b_.pointwise(ir::Op::Or, {b_.pointwise(ir::Op::And, {half(0), number(0xffff)}),
                                           b_.pointwise(ir::Op::Shl, {half(count), number(16)})}),
                 ir::DType::I32);
  }

  /// In f32, from before any rounding that packing it will repeat.
  Value wide_weight(bool is_packed_in_pairs) {
    const ir::Node& node = b_[weight_];
    const bool was_wide = node.op == ir::Op::Convert && b_.type(node.operands[0]).dtype == dtype_;
    return is_packed_in_pairs && was_wide ? node.operands[0] : b_.convert(weight_, dtype_);
  }

  Value rows(Value flat) {
    const Sizes sizes = b_.type(flat).sizes;
    return b_.reshape(flat, {sizes[0] * sizes[1], sizes[2]});
  }

  Value native(std::string_view name, const std::vector<Value>& operands, const Sizes& sizes) {
    return add_native_call(b_, name, operands, arguments_, {Type::contiguous(dtype_, sizes)})[0];
  }

  Value convolve(bool to_output, Value from, std::optional<Value> bias) {
    const Sizes& sizes = to_output ? output_ : input_;
    const Sizes flat = flat_sizes(sizes);
    const Sizes image{flat[0], flat[2], flat[1]};
    Value result = 0;
    if (is_pointwise_) {
      const Value matrix = b_.reshape(weight_, {kernel_[0], kernel_[1]});
      result =
          b_.matmul(rows(flatten(from, stored_)), to_output ? b_.permute(matrix, {1, 0}) : matrix);
      result = b_.reshape(bias ? b_.pointwise(ir::Op::Add, {result, dense(*bias, dtype_)}) : result,
                          image);
    } else {
      const int64_t depth = to_output ? kernel_[1] : kernel_[0] / groups_;
      const bool uses_pairs = has_pairs_ && depth % 2 == 0;
      std::vector<Value> operands{flatten(from, uses_pairs ? stored_ : dtype_),
                                  b_.reshape(wide_weight(uses_pairs), flat_sizes(kernel_))};
      if (bias) {
        operands.push_back(dense(*bias, dtype_));
      }
      result = native(to_output ? kConvolve : kConvolveBack, operands, image);
    }
    return b_.convert(b_.reshape(b_.permute(result, {0, 2, 1}), sizes), stored_);
  }

  ir::Builder& b_;
  bool transposed_;
  ir::DType stored_;
  /// Of sums.
  ir::DType dtype_;
  bool has_pairs_;
  int64_t groups_;
  Sizes input_;
  Sizes output_;
  Sizes kernel_;
  Value weight_;
  std::vector<ir::Argument> arguments_;
  /// Whether it is a plain matrix product over the pixels.
  bool is_pointwise_ = false;
};

}  // namespace

std::vector<Value> lower_convolution(ir::Builder& builder, const jit::Target& target,
                                     const ir::CallSpec& spec, std::span<const Value> operands) {
  const auto settings = std::span(spec.arguments).subspan(3);
  if (!has_fixed_kernel(builder.type(operands[1]), settings)) {
    return {};
  }
  ConvolutionLowering lowering(builder, target, settings, builder.type(operands[0]),
                               spec.results[0], operands[1]);
  return {lowering.forward(operands[0],
                           operands.size() > 2 ? std::optional(operands[2]) : std::nullopt)};
}

std::vector<Value> lower_convolution_backward(ir::Builder& builder, const jit::Target& target,
                                              const ir::CallSpec& spec,
                                              std::span<const Value> operands) {
  const auto settings = std::span(spec.arguments).subspan(4);
  if (!has_fixed_kernel(builder.type(operands[2]), settings)) {
    return {};
  }
  const Value gradient = operands[0];
  ConvolutionLowering lowering(builder, target, settings, builder.type(operands[1]),
                               builder.type(gradient), operands[2]);
  const auto wants = [&](int i) { return spec.returns[i].kind == ir::Return::Kind::Fresh; };
  // The weight's gradient comes first, as it is the last to read the input.
  std::vector<Value> results;
  if (wants(1)) {
    results.push_back(lowering.weight_gradient(operands[1], gradient));
  }
  if (wants(2)) {
    results.push_back(lowering.bias_gradient(gradient));
  }
  if (wants(0)) {
    results.insert(results.begin(), lowering.given_gradient(gradient));
  }
  return results;
}

}  // namespace stoker::cpu
