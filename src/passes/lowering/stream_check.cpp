#include "passes/lowering/stream_check.h"

#include <ATen/CPUGeneratorImpl.h>

#include <map>
#include <mutex>

#include "passes/lowering/distributions.h"
#include "runtime/aten_types.h"
#include "runtime/execute.h"
#include "runtime/plain_dispatch.h"

namespace stoker::passes::lowering {
namespace {

/// Several of the twister's blocks, and no whole number of any vector.
constexpr int64_t kCount = 4099;
// Arguments that round in every operation.
constexpr double kFirst = 0.3;
constexpr double kSecond = 1.7;

/// Fills `target` in ATen, and returns the expression that stands for that.
Expr sample(Distribution distribution, const at::Tensor& target, const at::Generator& theirs,
            Generator& ours, DType dtype) {
  switch (distribution) {
    case Distribution::Bernoulli:
      target.bernoulli_(kFirst, theirs);
      return bernoulli(ours, kCount, kFirst);
    case Distribution::BernoulliOfTensor:
      target.bernoulli_(target.new_full({kCount}, kFirst, at::kFloat), theirs);
      return bernoulli(ours, ours.state().to(DType::F32).full({kCount}, kFirst));
    case Distribution::Uniform:
      target.uniform_(kFirst, kSecond, theirs);
      return uniform(ours, dtype, kCount, kFirst, kSecond);
    case Distribution::Normal:
      break;
  }
  target.normal_(kFirst, kSecond, theirs);
  return normal(ours, dtype, kCount, kFirst, kSecond);
}

bool compare(Distribution distribution, DType dtype) {
  const runtime::PlainDispatch plain;
  const at::Generator theirs = at::detail::createCPUGenerator();
  const at::Tensor start = theirs.get_state();
  const at::Tensor expected = runtime::allocate_tensor(ir::Type::contiguous(dtype, {kCount}));

  ir::Builder builder;
  Generator ours(Expr(builder, builder.input(runtime::type_of(start))));
  const Expr numbers = sample(distribution, expected, theirs, ours, dtype).to(dtype);
  const runtime::Tensors actual = runtime::interpret(
      std::move(builder).finish({numbers.value(), ours.state().value()}), {&start, 1});
  return actual[0].equal(expected) && actual[1].equal(theirs.get_state());
}

}  // namespace

bool matches_aten(Distribution distribution, DType dtype) {
  // Rounding to a half float hides a difference in the last bits from all but a few samples.
  if (ir::is_half(dtype) && !matches_aten(distribution, DType::F32)) {
    return false;
  }
  static std::mutex mutex;
  static std::map<std::pair<Distribution, DType>, bool> verdicts;
  const std::scoped_lock lock(mutex);
  const std::pair key(distribution, dtype);
  if (!verdicts.contains(key)) {
    verdicts.emplace(key, compare(distribution, dtype));
  }
  return verdicts.at(key);
}

}  // namespace stoker::passes::lowering
