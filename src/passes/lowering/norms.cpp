// Softmax and the normalisation layers. Whatever is the same for a whole row or channel is computed
// at that small shape, and variances take a second pass so that a large mean costs no accuracy.

#include "passes/lowering/rule.h"

namespace stoker::passes::lowering {
namespace {

Dims row_of(Expr x, int64_t dim) { return x.rank() == 0 ? Dims() : Dims{x.axis(dim)}; }

Expr softmax(Expr x, int64_t dim, Unused /*half_to_float*/) {
  const Dims row = row_of(x, dim);
  const Expr weights = exp(x - reduce(x, Combine::Max, row));
  return weights * (1 / sum(weights, row));
}

/// Softmax, but a row that is masked throughout gives zeros.
Expr safe_softmax(const Call& call, Expr x, int64_t dim, Unused /*dtype*/) {
  x = x.to(call.dtype());
  const Dims row = row_of(x, dim);
  const Expr largest = reduce(x, Combine::Max, row);
  const Expr masked = eq(largest, -kInfinity);
  const Expr weights = exp(x - where(masked, 0, largest));
  return weights * where(masked, 0, 1 / sum(weights, row));
}

Expr log_softmax(Expr x, int64_t dim, Unused /*half_to_float*/) {
  const Dims row = row_of(x, dim);
  const Expr shifted = x - reduce(x, Combine::Max, row);
  return shifted - log(sum(exp(shifted), row));
}

Expr softmax_backward(Expr grad, Expr y, int64_t dim, Unused /*input_dtype*/) {
  return y * (grad - sum(grad * y, row_of(y, dim)));
}

Expr log_softmax_backward(Expr grad, Expr y, int64_t dim, Unused /*input_dtype*/) {
  return fma(exp(y), -sum(grad, row_of(y, dim)), grad);
}

struct Moments {
  Expr mean;
  Expr centered;
  Expr variance;
};

/// What a batch norm subtracts is summed in float64, as eager does it. The gradient of a bias ahead
/// of the norm is then nearer to its true value, zero; in float32 it was 3 to 5 times further off.
Expr precise_sum(Expr x, const Dims& axes) {
  return sum(x.to(DType::F64), axes).to(widen(x.dtype()));
}

Moments moments_of(Expr x, const Dims& axes) {
  decline_unless(x.numel() != 0);
  const Expr center = precise_mean(x, axes).to(widen(x.dtype()));
  const Expr centered = x - center;
  return {.mean = center, .centered = centered, .variance = mean(square(centered), axes)};
}

Expr scaled(Expr x, const OptionalExpr& weight) { return weight ? x * *weight : x; }

Expr affine(Expr x, const OptionalExpr& weight, const OptionalExpr& bias) {
  if (weight && bias) {
    return fma(x, *weight, *bias);
  }
  return bias ? x + *bias : scaled(x, weight);
}

/// The gradient of x, given that of `normalized` = (x - mean) * rstd with moments over `axes`.
Expr normalize_backward(Expr grad, Expr normalized, Expr rstd, const Dims& axes) {
  return fma(normalized, -mean(grad * normalized, axes), grad - mean(grad, axes)) * rstd;
}

Results layer_norm(Expr x, const Sizes& shape, OptionalExpr weight, OptionalExpr bias, Number eps) {
  const Moments moments = moments_of(x, axis_range(x.rank() - std::ssize(shape), x.rank()));
  const Expr rstd = rsqrt(moments.variance + eps);
  return {affine(moments.centered * rstd, weight, bias), moments.mean, rstd};
}

Results layer_norm_backward(const Call& call, Expr grad, Expr x, const Sizes& shape, Expr center,
                            Expr rstd, OptionalExpr weight, Rest /*bias, mask*/) {
  const int64_t split = x.rank() - std::ssize(shape);
  decline_unless(x.numel() != 0 && center.rank() == x.rank() && rstd.rank() == x.rank());
  const Expr normalized = (x - center) * rstd;
  const Dims rows = axis_range(0, split);
  return {call.wants(0) ? normalize_backward(scaled(grad, weight), normalized, rstd,
                                             axis_range(split, x.rank()))
                        : Expr(),
          call.wants(1) ? sum(grad * normalized, rows) : Expr(),
          call.wants(2) ? sum(grad, rows) : Expr()};
}

Results rms_norm(Expr x, const Sizes& shape, OptionalExpr weight, std::optional<double> eps) {
  const double least = x.dtype() == DType::F64 ? std::numeric_limits<double>::epsilon()
                                               : std::numeric_limits<float>::epsilon();
  const Dims row = axis_range(x.rank() - std::ssize(shape), x.rank());
  const Expr rstd = rsqrt(mean(square(x), row) + eps.value_or(least));
  return {scaled(x * rstd, weight), rstd};
}

Results rms_norm_backward(const Call& call, Expr grad, Expr x, const Sizes& shape, Expr rstd,
                          OptionalExpr weight, Unused /*mask*/) {
  const int64_t split = x.rank() - std::ssize(shape);
  decline_unless(x.numel() != 0 && rstd.rank() == x.rank());
  const Expr normalized = x * rstd;
  const Expr inner = scaled(grad, weight);
  return {fma(normalized, -mean(inner * normalized, axis_range(split, x.rank())), inner) * rstd,
          call.wants(1) ? sum(grad * normalized, axis_range(0, split)) : Expr()};
}

/// A vector with one element for each channel of `x`, shaped to broadcast against it.
OptionalExpr per_channel(const OptionalExpr& vector, Expr x) {
  return vector ? OptionalExpr(vector->along(1, x.rank())) : std::nullopt;
}

Expr required(const OptionalExpr& x) {
  decline_unless(x.has_value());
  return *x;
}

Results batch_norm(Expr x, OptionalExpr weight, OptionalExpr bias, OptionalExpr running_mean,
                   OptionalExpr running_var, bool training, Number momentum, InRange<Number> eps) {
  weight = per_channel(weight, x);
  bias = per_channel(bias, x);
  running_mean = per_channel(running_mean, x);
  running_var = per_channel(running_var, x);
  if (!training) {
    const Expr center = required(running_mean);
    const Expr variance = required(running_var);
    const Expr rstd = rsqrt(variance + eps);
    return {affine(x - center, scaled(rstd, weight), bias), center, rstd, center, variance};
  }
  const Dims axes = x.axes_but(1);
  const Moments moments = moments_of(x, axes);
  const Expr rstd = rsqrt(moments.variance + eps);
  Results results{affine(moments.centered, scaled(rstd, weight), bias), moments.mean, rstd};
  if (running_mean) {
    results.push_back(fma(moments.mean, momentum, *running_mean * (1 - momentum)));
  }
  if (running_var) {
    const Number count = x.number(x.count(axes));
    const Expr unbiased = moments.variance * (count / (count - 1));
    results.push_back(fma(unbiased, momentum, *running_var * (1 - momentum)));
  }
  return results;
}

Results batch_norm_backward(Expr grad, Expr x, OptionalExpr weight, OptionalExpr running_mean,
                            OptionalExpr running_var, OptionalExpr saved_mean,
                            OptionalExpr saved_rstd, bool training, Number eps, Unused /*mask*/) {
  decline_unless(x.numel() != 0);
  const Dims axes = x.axes_but(1);
  const Expr centered = x - required(per_channel(training ? saved_mean : running_mean, x));
  const Expr rstd = training ? required(per_channel(saved_rstd, x)).widened()
                             : rsqrt(required(per_channel(running_var, x)) + eps);
  const Expr grad_bias = precise_sum(grad, axes);
  const Expr grad_weight = sum(grad * centered, axes) * rstd;
  const Size count = x.count(axes);
  const Expr projected =
      training ? fma(centered, -(grad_weight * rstd / count), grad - grad_bias / count) : grad;
  return {projected * scaled(rstd, per_channel(weight, x)), grad_weight, grad_bias};
}

/// Its fourth result is a workspace that only cuDNN's own backward reads.
Results cudnn_batch_norm(Expr x, OptionalExpr weight, OptionalExpr bias, OptionalExpr running_mean,
                         OptionalExpr running_var, bool training, Number momentum,
                         InRange<Number> eps) {
  Results results = batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps);
  results.insert(results.begin() + 3, Expr());
  return results;
}

Results cudnn_batch_norm_backward(Expr x, Expr grad, OptionalExpr weight, Unused /*running_mean*/,
                                  Unused /*running_var*/, OptionalExpr saved_mean,
                                  OptionalExpr saved_rstd, Number eps, Unused /*workspace*/) {
  return batch_norm_backward(grad, x, weight, {}, {}, saved_mean, saved_rstd, /*training=*/true,
                             eps, {});
}

/// Goes between a value for each channel of each image, and one for each group. Passes over the
/// images see only whole rows of channels: those of one group are often too few to fill a vector.
class Groups {
 public:
  Groups(Expr x, int64_t count)
      : count_(count),
        members_(x.size(1) / count),
        pixels_(axis_range(2, x.rank())),
        elements_(members_ * x.count(pixels_)) {
    decline_unless(x.numel() != 0);
  }

  Expr channel_sums(Expr x) const { return precise_sum(x, pixels_); }
  /// Over the elements of each group, given the sums of its channels.
  Expr mean_of(Expr sums) const {
    return sum(sums.reshape({sums.size(0), count_, members_}), {2}) / elements_;
  }
  Expr for_channels(Expr of_groups) const {
    const Expr repeated = of_groups.reshape({of_groups.size(0), count_, 1}).stretch(2, members_);
    return repeated.regroup(1, 3, {count_ * members_}).unsqueeze(2, std::ssize(pixels_));
  }

 private:
  int64_t count_;
  Size members_;
  Dims pixels_;
  Size elements_;
};

Results group_norm(Expr x, OptionalExpr weight, OptionalExpr bias, Unused /*N*/, Unused /*C*/,
                   Unused /*HxW*/, int64_t count, Number eps) {
  const Groups groups(x, count);
  // Rounded once, for the reason that `precise_mean` gives.
  const Expr center = groups.mean_of(groups.channel_sums(x.to(DType::F64))).to(widen(x.dtype()));
  const Expr centered = x - groups.for_channels(center);
  const Expr rstd = rsqrt(groups.mean_of(groups.channel_sums(square(centered))) + eps);
  const Expr scale = scaled(groups.for_channels(rstd), per_channel(weight, x));
  return {affine(centered, scale, per_channel(bias, x)), center, rstd};
}

// Everything follows from two sums over each channel's pixels.
Results group_norm_backward(Expr grad, Expr x, Expr center, Expr rstd, OptionalExpr weight,
                            Unused /*N*/, Unused /*C*/, Unused /*HxW*/, int64_t count,
                            Unused /*mask*/) {
  const Groups groups(x, count);
  const Expr centered = x - groups.for_channels(center);
  rstd = groups.for_channels(rstd);
  const Expr scale = scaled(rstd, per_channel(weight, x));
  const Expr total = groups.channel_sums(grad);
  const Expr correlation = groups.channel_sums(grad * centered) * rstd;
  const Expr slope = -groups.for_channels(groups.mean_of(correlation * scale)) * rstd;
  const Expr offset = -groups.for_channels(groups.mean_of(total * scale));
  return {fma(grad, scale, fma(centered, slope, offset)), sum(correlation, {0}), sum(total, {0})};
}

Results weight_norm(Expr direction, Expr length, int64_t dim) {
  const Expr norm = sqrt(sum(square(direction), direction.axes_but(direction.axis(dim))));
  return {direction * (length.reshape(norm.sizes()) / norm), norm};
}

Results weight_norm_backward(Expr grad, Expr direction, Expr length, Expr norm, int64_t dim) {
  const Expr overlap = sum(grad * direction, direction.axes_but(direction.axis(dim)));
  norm = norm.reshape(overlap.sizes());
  const Expr projected = fma(direction, -overlap / square(norm), grad);
  return {projected * (length.reshape(norm.sizes()) / norm), overlap / norm};
}

}  // namespace

void add_norm_rules(Rules& rules) {
  // clang-format off
  rules.add({
      {"_softmax", softmax},
      {"_safe_softmax", safe_softmax},
      {"_log_softmax", log_softmax},
      {"_softmax_backward_data", softmax_backward},
      {"_log_softmax_backward_data", log_softmax_backward},
      {"native_layer_norm", layer_norm},
      {"native_layer_norm_backward", layer_norm_backward},
      {"native_batch_norm", batch_norm},
      {"_native_batch_norm_legit", batch_norm},
      {"_native_batch_norm_legit_no_training",
       [](Expr x, OptionalExpr weight, OptionalExpr bias, Expr center, Expr variance,
          Number momentum, InRange<Number> eps) {
         return batch_norm(x, weight, bias, center, variance, false, momentum, eps);
       }},
      {"native_batch_norm_backward", batch_norm_backward},
      {"cudnn_batch_norm", cudnn_batch_norm},
      {"cudnn_batch_norm_backward", cudnn_batch_norm_backward},
      {"_fused_rms_norm", rms_norm},
      {"_fused_rms_norm_backward", rms_norm_backward},
      {"native_group_norm", group_norm},
      {"native_group_norm_backward", group_norm_backward},
      {"_weight_norm_interface", weight_norm},
      {"_weight_norm_interface_backward", weight_norm_backward},
  });
  // clang-format on
}

}  // namespace stoker::passes::lowering
