// Random ops. Each makes or takes a tensor, and fills it in the order of its memory.

#include "passes/lowering/distributions.h"
#include "passes/lowering/rule.h"
#include "passes/lowering/stream_check.h"

namespace stoker::passes::lowering {
namespace {

/// The dense tensor of this type whose memory holds `elements`.
Expr laid_out(Expr elements, ir::Type type) {
  type.dtype = elements.dtype();
  return elements.sibling(elements.builder().view(elements.dense().value(), std::move(type)));
}

Expr flip_coins(const Call& call, const ir::Type& type, Number p) {
  decline_unless(matches_aten(Distribution::Bernoulli, type.dtype));
  return laid_out(bernoulli(call.generator(), type.numel(), p), type);
}

Expr flip_weighted_coins(const Call& call, Expr p) {
  // With any other layout, that of `p` affects the order.
  decline_unless(call.result().is_contiguous() &&
                 matches_aten(Distribution::BernoulliOfTensor, call.dtype()));
  return bernoulli(call.generator(),
                   p.expand(call.result().sizes).reshape({call.result().numel()}));
}

Expr draw_uniform(const Call& call, double low, double high) {
  const ir::Type& type = call.result();
  decline_unless(matches_aten(Distribution::Uniform, type.dtype));
  return laid_out(uniform(call.generator(), type.dtype, type.numel(), low, high), type);
}

Expr draw_normal(const Call& call, Number mean, Number deviation) {
  const ir::Type& type = call.result();
  decline_unless(type.is_contiguous() && matches_aten(Distribution::Normal, type.dtype));
  return laid_out(normal(call.generator(), type.dtype, type.numel(), mean, deviation), type)
      .to(type.dtype);
}

Expr rand(const Call& call, Rest /*all*/) { return draw_uniform(call, 0, 1); }
Expr randn(const Call& call, Rest /*all*/) { return draw_normal(call, 0, 1); }

Expr normal_of_tensors(const Call& call, Expr mean, Expr deviation, Unused /*generator*/) {
  decline_unless(call.dtype() == DType::F32 && mean.dtype() == DType::F32 &&
                 deviation.dtype() == DType::F32);
  check(deviation >= 0, "a standard deviation is negative");
  return (draw_normal(call, 0, 1) * deviation) + mean;
}

Results native_dropout(const Call& call, Expr x, Number p, Unused /*train*/) {
  decline_unless(is_float(x.dtype()) && !is_half(x.dtype()));
  require(p, [](auto dropped) { return dropped < 1; }, "every element is dropped");
  const Expr kept = flip_coins(call, call.result(1), 1 - p);
  return {x * kept.to(x.dtype()) * (1 / (1 - p)), kept};
}

}  // namespace

void add_random_rules(Rules& rules) {
  // clang-format off
  rules.add({
      {"bernoulli", [](const Call& call, Unused /*model*/, Number p, Unused /*generator*/) {
         return flip_coins(call, call.result(), p);
       }},
      {"bernoulli", [](const Call& call, Unused /*model*/, Expr p, Unused /*generator*/) {
         return flip_weighted_coins(call, p);
       }},
      {"bernoulli", [](const Call& call, Expr p, Unused /*generator*/) {
         return flip_weighted_coins(call, p);
       }},
      {"native_dropout", native_dropout},
      {"uniform", [](const Call& call, Unused /*model*/, double low, double high, Unused) {
         return draw_uniform(call, low, high);
       }},
      {"rand", rand},
      {"rand_like", rand},
      {"normal", [](const Call& call, Unused /*model*/, Number mean, Number deviation, Unused) {
         return draw_normal(call, mean, deviation);
       }},
      {"normal", [](const Call& call, Number mean, Number deviation, const Sizes& /*sizes*/, Rest) {
         return draw_normal(call, mean, deviation);
       }},
      {"normal", normal_of_tensors},
      {"randn", randn},
      {"randn_like", randn},
  });
  // clang-format on
}

}  // namespace stoker::passes::lowering
