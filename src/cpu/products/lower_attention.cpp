#include <optional>

#include "cpu/products/attention.h"
#include "ir/polynomial.h"

namespace stoker::cpu::products {
namespace {

using ir::Sizes;
using ir::Type;
using ir::Value;

/// Both ops end with these arguments.
enum AttentionSetting : uint8_t { kDropout, kCausal, kMask, kScale, kSettings };

/// Half floats are widened.
class AttentionLowering {
 public:
  AttentionLowering(ir::Builder& builder, const ir::CallSpec& spec,
                    std::span<const Value> query_key_value, Value last_operand)
      : b_(builder),
        settings_(std::span(spec.arguments).last(kSettings)),
        stored_(builder.type(query_key_value[0]).dtype),
        dtype_(ir::is_half(stored_) ? ir::DType::F32 : stored_),
        query_(builder.type(query_key_value[0]).sizes),
        key_(builder.type(query_key_value[1]).sizes),
        value_(builder.type(query_key_value[2]).sizes),
        operands_(query_key_value.begin(), query_key_value.end()) {
    if (std::holds_alternative<ir::Argument::Operand>(settings_[kMask].value)) {
      mask_ = last_operand;
    }
  }

  bool is_supported() const {
    const auto* scale = std::get_if<double>(&settings_[kScale].value);
    return (scale != nullptr ? *scale > 0 : settings_[kScale] == ir::Argument{}) &&
           settings_[kDropout] == ir::Argument{0.0} && key_[0] == query_[0] &&
           value_[0] == query_[0] && key_[1] == value_[1] && ir::divides(key_[1], query_[1]);
  }

  std::vector<Value> forward() {
    const Sizes rows{query_[0], query_[1], query_[2]};
    const std::vector<Value> results =
        call(kAttend,
             {by_position(value_[3]), Type::contiguous(dtype_, {rows[0], rows[1], rows[2], 1})});
    return {b_.convert(results[0], stored_), b_.reshape(results[1], rows)};
  }

  std::vector<Value> backward(Value gradient, Value logsumexp) {
    operands_.push_back(b_.reshape(logsumexp, {query_[0], query_[1], query_[2], 1}));
    operands_.push_back(gradient);
    const auto for_each_head = [&](const Sizes& sizes) {
      return Type::contiguous(dtype_, {sizes[0], query_[1], sizes[2], sizes[3]});
    };
    const std::vector<Value> results =
        call(kAttendBack, {by_position(query_[3]), for_each_head(key_), for_each_head(value_)});
    return {b_.convert(results[0], stored_), sum_groups(results[1], key_),
            sum_groups(results[2], value_)};
  }

 private:
  /// With the heads of a position side by side, as the next projection reads them.
  Type by_position(ir::Size features) const {
    const ir::Size row = query_[1] * features;
    return {
        dtype_, {query_[0], query_[1], query_[2], features}, {query_[2] * row, features, row, 1}};
  }

  std::vector<Value> call(std::string_view name, std::vector<Type> results) {
    for (Value& operand : operands_) {
      operand = b_.convert(operand, dtype_);
    }
    if (mask_) {
      operands_.push_back(
          b_.expand(b_.convert(*mask_, dtype_), {query_[0], query_[1], query_[2], key_[2]}));
    }
    return add_native_call(b_, name, operands_, {settings_[kScale], settings_[kCausal]},
                           std::move(results));
  }

  Value sum_groups(Value gradient, const Sizes& sizes) {
    if (const ir::Size group = query_[1] / sizes[1]; group != 1) {
      gradient = b_.reshape(gradient, {sizes[0], sizes[1], group, sizes[2], sizes[3]});
      gradient = b_.reshape(b_.reduce(gradient, ir::Combine::Add, {2}), sizes);
    }
    return b_.convert(gradient, stored_);
  }

  ir::Builder& b_;
  std::span<const ir::Argument> settings_;
  ir::DType stored_;
  ir::DType dtype_;
  Sizes query_;
  Sizes key_;
  Sizes value_;
  std::vector<Value> operands_;
  std::optional<Value> mask_;
};

}  // namespace

std::vector<Value> lower_attention(ir::Builder& builder, const ir::CallSpec& spec,
                                   std::span<const Value> operands) {
  AttentionLowering lowering(builder, spec, operands.first(3), operands.back());
  return lowering.is_supported() ? lowering.forward() : std::vector<Value>();
}

std::vector<Value> lower_attention_backward(ir::Builder& builder, const ir::CallSpec& spec,
                                            std::span<const Value> operands) {
  AttentionLowering lowering(builder, spec, operands.subspan(1, 3), operands.back());
  return lowering.is_supported() ? lowering.backward(operands[0], operands[5])
                                 : std::vector<Value>();
}

}  // namespace stoker::cpu::products
