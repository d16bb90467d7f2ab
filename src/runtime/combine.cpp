#include "runtime/combine.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#include "support/check.h"

namespace stoker::runtime {
namespace {

using ir::Combine;
using ir::DType;

/// Calls `f` with a value of the C++ type of `dtype`.
template <class F>
void with_type(DType dtype, F f) {
  // clang-format off
  switch (dtype) {
    case DType::Bool: return f(bool{});
    case DType::U8: return f(uint8_t{});
    case DType::I8: return f(int8_t{});
    case DType::I16: return f(int16_t{});
    case DType::I32: return f(int32_t{});
    case DType::I64: return f(int64_t{});
    case DType::F32: return f(float{});
    case DType::F64: return f(double{});
    default: STOKER_ASSERT(false, "cannot combine ", ir::name_of(dtype));
  }
  // clang-format on
}

/// Calls `f` with the function of two `T` that `combine` stands for.
template <class T, class F>
void with_function(Combine combine, F f) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  // A comparison with NaN is false, so `b != b` lets a NaN in and nothing then displaces it.
  // clang-format off
  switch (combine) {
    case Combine::Add: return f([](T a, T b) { return static_cast<T>(Wrapping(a) + Wrapping(b)); });
    case Combine::Mul: return f([](T a, T b) { return static_cast<T>(Wrapping(a) * Wrapping(b)); });
    case Combine::Min: return f([](T a, T b) { return b < a || std::isnan(b) ? b : a; });
    case Combine::Max: return f([](T a, T b) { return b > a || std::isnan(b) ? b : a; });
    case Combine::Assign: return f([](T, T b) { return b; });
  }
  // clang-format on
}

template <class T>
T identity(Combine combine) {
  using Limits = std::numeric_limits<T>;
  if (combine == Combine::Min) {
    return Limits::has_infinity ? Limits::infinity() : Limits::max();
  }
  if (combine == Combine::Max) {
    return Limits::has_infinity ? static_cast<T>(-Limits::infinity()) : Limits::lowest();
  }
  return static_cast<T>(combine == Combine::Mul);
}

template <class Total, class Part>
void accumulate_as(Combine combine, void* total, const void* part, int64_t count) {
  with_function<Total>(combine, [&](auto function) {
    Total* __restrict into = static_cast<Total*>(total);
    const Part* __restrict from = static_cast<const Part*>(part);
    for (int64_t i = 0; i < count; ++i) {
      into[i] = function(into[i], static_cast<Total>(from[i]));
    }
  });
}

template <class T>
void scan_as(const ir::Along& along, const ir::Type& from, const T* source, const ir::Type& to,
             T* result) {
  using Carried = std::conditional_t<std::is_floating_point_v<T>, double, T>;
  const int64_t length = to.sizes[along.axis];
  with_function<Carried>(along.combine, [&](auto function) {
    for (int64_t line = 0; line < to.numel() / length; ++line) {
      const T* in = source;
      T* out = result;
      for (int64_t axis = to.rank() - 1, rest = line; axis >= 0; --axis) {
        if (axis != along.axis) {
          in += rest % to.sizes[axis] * from.strides[axis];
          out += rest % to.sizes[axis] * to.strides[axis];
          rest /= to.sizes[axis];
        }
      }
      auto carried = identity<Carried>(along.combine);
      for (int64_t i = 0; i < length; ++i) {
        carried = function(carried, in[i * from.strides[along.axis]]);
        out[i * to.strides[along.axis]] = static_cast<T>(carried);
      }
    }
  });
}

}  // namespace

ir::Number identity_of(Combine combine, DType dtype) {
  ir::Number number;
  with_type(dtype, [&]<class T>(T) {
    if constexpr (std::is_floating_point_v<T>) {
      number.real = identity<T>(combine);
    } else {
      number.integer = +identity<T>(combine);
    }
  });
  return number;
}

void fill_identity(Combine combine, DType dtype, void* data, int64_t count) {
  if (combine == Combine::Add) {
    std::fill_n(static_cast<char*>(data), count * ir::byte_size(dtype), 0);
    return;
  }
  with_type(dtype,
            [&]<class T>(T) { std::fill_n(static_cast<T*>(data), count, identity<T>(combine)); });
}

void accumulate(Combine combine, DType total_dtype, void* total, DType part_dtype, const void* part,
                int64_t count) {
  if (total_dtype == part_dtype) {
    with_type(total_dtype, [&]<class T>(T) { accumulate_as<T, T>(combine, total, part, count); });
  } else if (total_dtype == DType::F64) {
    accumulate_as<double, float>(combine, total, part, count);
  } else {
    accumulate_as<float, double>(combine, total, part, count);
  }
}

void scan(const ir::Along& along, const ir::Type& from, const void* source, const ir::Type& to,
          void* result) {
  with_type(to.dtype, [&]<class T>(T) {
    scan_as(along, from, static_cast<const T*>(source), to, static_cast<T*>(result));
  });
}

}  // namespace stoker::runtime
