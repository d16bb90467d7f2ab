#include "loops/sizes.h"

#include <algorithm>

namespace stoker::loops {

int64_t estimate(ir::Size size) {
  // Beyond the width of most layers, and a product of five still fits.
  constexpr int64_t kTypicalSymbol = 2048;
  // For a difference of symbols, or what is left of one after many strided layers.
  constexpr int64_t kLeastSize = 16;
  if (size.is_constant()) {
    return size;
  }
  const ir::Dims typical(ir::Polynomial::of(size).symbols, kTypicalSymbol);
  return std::max(size.at(typical), kLeastSize);
}

ir::Dims estimates(const ir::Sizes& sizes) {
  ir::Dims all;
  std::ranges::transform(sizes, std::back_inserter(all), estimate);
  return all;
}

Division divide(ir::Size a, ir::Size b) {
  if (a.is_constant() && b.is_constant()) {
    return {a / b, a % b};
  }
  if (const std::optional<ir::Size> quotient = ir::exact_quotient(a, b)) {
    return {*quotient, 0};
  }
  if (ir::divides(a, b)) {
    return {0, a};
  }
  const ir::Size quotient = ir::floor_divide(a, b);
  const ir::Size remainder = a - (quotient * b);
  return ir::always_at_most(remainder, b - 1) ? Division{quotient, remainder} : Division{0, a};
}

}  // namespace stoker::loops
