// Loss functions, each beside its backward.

#include <utility>

#include "passes/lowering/rule.h"

namespace stoker::passes::lowering {
namespace {

// The values of ATen's `reduction` argument.
constexpr int64_t kNoReduction = 0;
constexpr int64_t kMean = 1;

Expr reduced(Expr losses, int64_t reduction) {
  if (reduction == kNoReduction) {
    return losses;
  }
  return reduction == kMean ? mean(losses, losses.axes()) : sum(losses, losses.axes());
}

/// The gradient of each element's loss, from that of the reduced loss.
Expr unreduced(Expr grad, Expr x, int64_t reduction) {
  return reduction == kMean ? grad / x.numel() : grad;
}

Expr weighted(Expr x, const OptionalExpr& weight) { return weight ? x * *weight : x; }

Expr mse_backward(Expr grad, Expr x, Expr target, int64_t reduction) {
  return (x - target) * (unreduced(grad, x, reduction) * 2);
}

Expr smooth_l1(Expr x, Expr target, int64_t reduction, Number beta) {
  require(beta, [](auto b) { return b >= 0; }, "beta is negative");
  const Expr gap = abs(x - target);
  return reduced(where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta), reduction);
}

Expr smooth_l1_backward(Expr grad, Expr x, Expr target, int64_t reduction, Number beta) {
  require(beta, [](auto b) { return b > 0; }, "beta is not positive");
  return clamp((x - target) / beta, -1, 1) * unreduced(grad, x, reduction);
}

Expr huber(Expr x, Expr target, int64_t reduction, Number delta) {
  require(delta, [](auto d) { return d > 0; }, "delta is not positive");
  const Expr gap = abs(x - target);
  return reduced(where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta)), reduction);
}

Expr huber_backward(Expr grad, Expr x, Expr target, int64_t reduction, Number delta) {
  return clamp(x - target, -delta, delta) * unreduced(grad, x, reduction);
}

Expr soft_margin(Expr x, Expr target, int64_t reduction) {
  return reduced(log1p(exp(-x * target)), reduction);
}

Expr soft_margin_backward(Expr grad, Expr x, Expr target, int64_t reduction) {
  // See Note [Odds].
  const Expr odds = exp(-x * target);
  return -target * (odds / (odds + 1)) * unreduced(grad, x, reduction);
}

Expr binary_cross_entropy(Expr x, Expr target, OptionalExpr weight, int64_t reduction) {
  decline_unless(x.sizes() == target.sizes());
  check((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), "a probability is outside [0, 1]");
  constexpr double kLeastLog = -100;
  const Expr losses =
      (target - 1) * maximum(log1p(-x), kLeastLog) - target * maximum(log(x), kLeastLog);
  return reduced(weighted(losses, weight), reduction);
}

Expr binary_cross_entropy_backward(Expr grad, Expr x, Expr target, OptionalExpr weight,
                                   int64_t reduction) {
  decline_unless(x.sizes() == target.sizes());
  constexpr double kLeastVariance = 1e-12F;
  const Expr slope = (x - target) / maximum((1 - x) * x, kLeastVariance);
  return weighted(slope * unreduced(grad, x, reduction), weight);
}

Expr binary_cross_entropy_with_logits(Expr x, Expr target, OptionalExpr weight,
                                      OptionalExpr positive_weight, int64_t reduction) {
  Expr log_probability = log_sigmoid(x);
  if (positive_weight) {
    log_probability = log_probability * fma(*positive_weight - 1, target, 1);
  }
  return reduced(weighted((1 - target) * x - log_probability, weight), reduction);
}

/// The targets of a negative log-likelihood, shaped as the scores but with one class.
struct Labels {
  Labels(Expr scores, Expr target, const OptionalExpr& class_weights, int64_t ignored)
      : axis(scores.rank() == 1 ? 0 : 1) {
    decline_unless(scores.numel() != 0 && target.numel() * scores.size(axis) == scores.numel());
    index = target.to(DType::I64).reshape(scores.slice(axis, 0, 1).sizes());
    counts = ne(index, ignored);
    check(~counts | ((index >= 0) & (index < scores.size(axis))), "a target is not a class");
    if (class_weights) {
      weight = take(*class_weights, 0, index);
    }
  }

  int64_t axis;
  Expr index;
  Expr counts;
  OptionalExpr weight;
};

Results nll_loss(Expr scores, Expr target, OptionalExpr class_weights, int64_t reduction,
                 int64_t ignored) {
  const Labels labels(scores, target, class_weights, ignored);
  const Expr picked = gather(scores, labels.axis, labels.index);
  const Expr losses = where(labels.counts, -weighted(picked, labels.weight), 0);
  if (reduction == kNoReduction && scores.rank() > 1) {
    return {losses, losses.scalar(0)};
  }
  const Expr weights = where(labels.counts, labels.weight.value_or(losses.scalar(1)), 0);
  const Expr total_weight = sum(weights, weights.axes());
  const Expr total = sum(losses, losses.axes());
  return {reduction == kMean ? total / total_weight : total, total_weight};
}

// A select on the class's position fuses into the softmax's backward, as a scatter would not.
Expr nll_loss_backward(Expr grad, Expr scores, Expr target, OptionalExpr class_weights,
                       int64_t reduction, int64_t ignored, Expr total_weight) {
  const Labels labels(scores, target, class_weights, ignored);
  grad = grad.reshape(grad.numel() == 1 ? Sizes() : labels.index.sizes());
  const Expr slope = -weighted(reduction == kMean ? grad / total_weight : grad, labels.weight);
  // 32-bit positions fill a vector as f32 does.
  const DType narrow = scores.size(labels.axis) <= INT32_MAX ? DType::I32 : DType::I64;
  const Expr hit = eq(scores.positions(labels.axis).to(narrow), labels.index.to(narrow));
  return where(hit, where(labels.counts, slope, 0), 0);
}

/// How far each wrong class's score lies within the margin of the right one's, and its weight.
std::pair<Expr, Expr> violations(Expr scores, Expr target, double margin,
                                 const OptionalExpr& class_weights) {
  scores = scores.unsqueeze(0, 2 - scores.rank());
  const Expr index = target.along(0, 2);
  check((index >= 0) & (index < scores.size(1)), "a target is not a class");
  const Expr excess = margin - gather(scores, 1, index) + scores;
  const Expr share = excess.scalar(1) / scores.size(1);
  return {where((excess > 0) & ne(scores.positions(1), index), excess, 0),
          class_weights ? take(*class_weights, 0, index) * share : share};
}

Expr multi_margin(Expr scores, Expr target, double order, double margin, OptionalExpr class_weights,
                  int64_t reduction) {
  const auto [excess, weight] = violations(scores, target, margin, class_weights);
  return reduced(sum(power(excess, order), {1}) * weight, reduction);
}

Expr multi_margin_backward(Expr grad, Expr scores, Expr target, double order, double margin,
                           OptionalExpr class_weights, int64_t reduction) {
  const auto [excess, weight] = violations(scores, target, margin, class_weights);
  const Expr slope = order == 2 ? excess * 2 : (excess > 0).to(excess.dtype());
  const Expr right = eq(excess.positions(1), target.along(0, 2));
  return where(right, -sum(slope, {1}), slope) *
         (weight * unreduced(grad.along(0, 2), target, reduction));
}

}  // namespace

void add_loss_rules(Rules& rules) {
  // clang-format off
  rules.add(Promotion::Real, {
      {"mse_loss", [](Expr x, Expr target, int64_t reduction) {
         return reduced(square(x - target), reduction);
       }},
      {"mse_loss_backward", mse_backward},
      {"smooth_l1_loss", smooth_l1},
      {"smooth_l1_loss_backward", smooth_l1_backward},
      {"huber_loss", huber},
      {"huber_loss_backward", huber_backward},
      {"soft_margin_loss", soft_margin},
      {"soft_margin_loss_backward", soft_margin_backward},
      {"binary_cross_entropy", binary_cross_entropy},
      {"binary_cross_entropy_backward", binary_cross_entropy_backward},
      {"binary_cross_entropy_with_logits", binary_cross_entropy_with_logits},
  });
  rules.add({
      {"nll_loss_forward", nll_loss},
      {"nll_loss2d_forward", nll_loss},
      {"nll_loss_backward", nll_loss_backward},
      {"nll_loss2d_backward", nll_loss_backward},
      {"multi_margin_loss", multi_margin},
      {"multi_margin_loss_backward", multi_margin_backward},
  });
  // clang-format on
}

}  // namespace stoker::passes::lowering
