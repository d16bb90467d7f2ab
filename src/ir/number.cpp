#include "ir/number.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <c10/util/TypeCast.h>

#include <bit>
#include <cmath>
#include <limits>

namespace stoker::ir {

Number normalized(DType dtype, Number number) {
  switch (dtype) {
    case DType::Bool:
      return {.integer = number.integer != 0 ? 1 : 0};
    case DType::U8:
      return {.integer = static_cast<uint8_t>(number.integer)};
    case DType::I8:
      return {.integer = static_cast<int8_t>(number.integer)};
    case DType::I16:
      return {.integer = static_cast<int16_t>(number.integer)};
    case DType::I32:
      return {.integer = static_cast<int32_t>(number.integer)};
    // How often ATen rounds here depends on its version and on the processor.
    case DType::F16:
      return {.real = static_cast<float>(c10::convert<c10::Half>(number.real))};
    case DType::BF16:
      return {.real = static_cast<float>(c10::convert<c10::BFloat16>(number.real))};
    case DType::F32:
      return {.real = static_cast<float>(number.real)};
    case DType::F64:
      return {.real = number.real};
    default:
      return {.integer = number.integer};
  }
}

std::optional<Number> converted(Number number, DType from, DType to) {
  if (is_float(from) == is_float(to)) {
    return normalized(to, number);
  }
  if (is_float(to)) {
    // By way of double, a large integer would be rounded twice.
    const double real =
        to == DType::F64 ? static_cast<double>(number.integer) : static_cast<float>(number.integer);
    return normalized(to, {.real = real});
  }
  if (to == DType::Bool) {
    return Number{.integer = number.real != 0 ? 1 : 0};
  }
  if (std::isnan(number.real) || std::abs(number.real) >= 0x1p63) {
    return std::nullopt;
  }
  const Number whole{.integer = static_cast<int64_t>(number.real)};
  return normalized(to, whole) == whole ? std::optional(whole) : std::nullopt;
}

Number identity(Combine combine, DType dtype) {
  if (combine == Combine::Add || combine == Combine::Mul) {
    return combine == Combine::Add ? Number{} : normalized(dtype, {1, 1});
  }
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const bool is_signed = dtype != DType::Bool && dtype != DType::U8;
  const int64_t top =
      is_signed ? std::numeric_limits<int64_t>::max() >> (64 - 8 * byte_size(dtype)) : -1;
  return normalized(dtype,
                    combine == Combine::Min ? Number{kInfinity, top} : Number{-kInfinity, ~top});
}

uint64_t to_bits(DType dtype, Number number) {
  switch (dtype) {
    case DType::F16:
      return c10::convert<c10::Half>(number.real).x;
    case DType::BF16:
      return c10::convert<c10::BFloat16>(number.real).x;
    case DType::F32:
      return std::bit_cast<uint32_t>(static_cast<float>(number.real));
    case DType::F64:
      return std::bit_cast<uint64_t>(number.real);
    default:
      return static_cast<uint64_t>(number.integer) & (~uint64_t{0} >> (64 - 8 * byte_size(dtype)));
  }
}

std::optional<Number> from_bits(DType dtype, uint64_t bits) {
  const auto low = static_cast<uint16_t>(bits);
  double real = 0;
  switch (dtype) {
    case DType::F16:
      real = static_cast<float>(c10::Half(low, c10::Half::from_bits()));
      break;
    case DType::BF16:
      real = static_cast<float>(c10::BFloat16(low, c10::BFloat16::from_bits()));
      break;
    case DType::F32:
      real = std::bit_cast<float>(static_cast<uint32_t>(bits));
      break;
    case DType::F64:
      real = std::bit_cast<double>(bits);
      break;
    case DType::Bool:
      return bits > 1 ? std::nullopt : std::optional(Number{.integer = low});
    default:
      return normalized(dtype, {.integer = static_cast<int64_t>(bits)});
  }
  return std::isnan(real) ? std::nullopt : std::optional(Number{.real = real});
}

}  // namespace stoker::ir
