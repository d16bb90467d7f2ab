#include <stoker/ir/type.h>

#include <algorithm>
#include <array>
#include <utility>

#include "ir/layout.h"

namespace stoker::ir {
namespace {

struct DTypeInfo {
  std::string_view name;
  int64_t bytes;
};

/// In the order of `DType`.
constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"bool", 1},
    {"u8", 1},
    {"i8", 1},
    {"i16", 2},
    {"i32", 4},
    {"i64", 8},
    {"f16", 2},
    {"bf16", 2},
    {"f32", 4},
    {"f64", 8},
    {"u16", 2},
    {"u32", 4},
    {"u64", 8},
    {"c32", 4},
    {"c64", 8},
    {"c128", 16},
});
static_assert(kDTypes.size() == static_cast<size_t>(DType::C128) + 1);

}  // namespace

int64_t byte_size(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].bytes; }

std::string_view name_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].name; }

std::optional<DType> dtype_named(std::string_view name) {
  const auto* found = std::ranges::find(kDTypes, name, &DTypeInfo::name);
  if (found == kDTypes.end()) {
    return std::nullopt;
  }
  return static_cast<DType>(found - kDTypes.begin());
}

Type Type::contiguous(DType dtype, Sizes sizes, Device device) {
  Sizes strides(sizes.size());
  // Absurd sizes wrap here, and are rejected when the type is checked.
  Size stride = 1;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= at_least_one(sizes[axis]);
  }
  return {dtype, std::move(sizes), std::move(strides), device};
}

Type Type::dense_like(DType dtype, const Type& model) {
  Type type = model;
  type.dtype = dtype;
  if (!model.is_dense()) {
    const Type* const only = &model;
    type.strides = dense_strides(model.sizes, {&only, 1});
  }
  return type;
}

Size Type::numel() const {
  Size count = 1;
  for (const Size size : sizes) {
    count *= size;
  }
  return count;
}

Size Type::span() const { return span_of(sizes, strides); }

bool Type::is_dense() const {
  if (is_contiguous()) {
    return true;
  }
  Size expected = 1;
  for (const int64_t axis : inner_to_outer(sizes, strides)) {
    if (strides[axis] != expected) {
      return false;
    }
    expected *= sizes[axis];
  }
  return true;
}

bool Type::is_contiguous() const {
  Size expected = 1;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    if (sizes[axis] != 1 && strides[axis] != expected) {
      return numel() == 0;
    }
    expected *= sizes[axis];
  }
  return true;
}

bool same_layout(const Type& a, const Type& b) {
  if (a.sizes != b.sizes) {
    return false;
  }
  for (size_t axis = 0; axis < a.sizes.size(); ++axis) {
    if (a.sizes[axis] != 1 && a.strides[axis] != b.strides[axis]) {
      return a.numel() == 0;
    }
  }
  return true;
}

}  // namespace stoker::ir
