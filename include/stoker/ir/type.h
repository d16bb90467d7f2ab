#pragma once

#include <c10/core/Device.h>
#include <stoker/ir/size.h>

#include <cstdint>
#include <optional>
#include <string_view>

namespace stoker::ir {

/// Element types. Those after `F64` are opaque: only calls and views take them.
enum class DType : uint8_t {
  Bool,
  U8,
  I8,
  I16,
  I32,
  I64,
  F16,
  BF16,
  F32,
  F64,
  U16,
  U32,
  U64,
  C32,
  C64,
  C128,
};

int64_t byte_size(DType dtype);
/// The spelling in the text form, such as "f32".
std::string_view name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

constexpr bool is_opaque(DType t) { return t > DType::F64; }
constexpr bool is_integer(DType t) { return t >= DType::U8 && t <= DType::I64; }
constexpr bool is_float(DType t) { return t >= DType::F16 && t <= DType::F64; }
constexpr bool is_half(DType t) { return t == DType::F16 || t == DType::BF16; }

/// Whose memory holds a value. It converts to and from torch's device.
struct Device {
  c10::DeviceType type = c10::DeviceType::CPU;
  /// -1 for the CPU.
  c10::DeviceIndex index = -1;

  static const Device Cpu;

  constexpr Device() = default;
  Device(c10::Device device)
      : type(device.type()), index(device.is_cpu() ? c10::DeviceIndex{-1} : device.index()) {}
  operator c10::Device() const { return {type, index}; }

  bool is_cpu() const { return type == c10::DeviceType::CPU; }
  bool operator==(const Device&) const = default;
};
inline constexpr Device Device::Cpu{};

/// What a value holds and how it lies in memory. Strides count elements and are never negative.
struct Type {
  DType dtype = DType::F32;
  Sizes sizes;
  Sizes strides;
  Device device = Device::Cpu;

  /// Row-major.
  static Type contiguous(DType dtype, Sizes sizes, Device device = Device::Cpu);
  /// Dense, with its dimensions in the same memory order as those of `model`.
  static Type dense_like(DType dtype, const Type& model);

  int64_t rank() const { return static_cast<int64_t>(sizes.size()); }
  Size numel() const;
  /// Elements from the first one addressed to the last, both included; 0 when empty.
  Size span() const;
  Size bytes() const { return span() * byte_size(dtype); }
  /// Whether the elements fill `span()` exactly once each, in any order of the dimensions.
  bool is_dense() const;
  bool is_contiguous() const;
  bool is_static() const { return sizes.is_constant() && strides.is_constant(); }

  bool operator==(const Type&) const = default;
};

/// Whether two types of equal sizes put each element at the same offset. The stride of a dimension
/// of size 1 makes no difference.
bool same_layout(const Type& a, const Type& b);

}  // namespace stoker::ir
