#include "deferral/op_key.h"

#include <typeinfo>

#include "deferral/host_access.h"
#include "runtime/aten_types.h"
#include "runtime/devices.h"
#include "support/hash.h"

namespace stoker::deferral {
namespace {

/// The first word of each argument. That of a list holds its length too.
enum class Tag : uint8_t { None, Tensor, Integer, Size, Double, Wrapped, Other, List };

uint64_t word_of(Tag tag, uint64_t detail = 0) { return static_cast<uint64_t>(tag) | detail << 8; }

uint64_t word_of(c10::Device device) {
  return static_cast<uint64_t>(device.type()) << 8 | static_cast<uint8_t>(device.index());
}

/// None for a flag or a complex number, and for one whose value is pending.
std::optional<Number> wrapped_number(const c10::TensorImpl& tensor) {
  const void* data = tensor.is_cpu() ? tensor.unsafe_storage().data() : nullptr;
  if (data == nullptr || tensor.storage_offset() != 0) {
    return std::nullopt;
  }
  if (tensor.dtype() == at::kDouble) {
    return Number::of(*static_cast<const double*>(data));
  }
  return tensor.dtype() == at::kLong ? std::optional(Number::of(*static_cast<const int64_t*>(data)))
                                     : std::nullopt;
}

}  // namespace

int64_t extent_of(const c10::TensorImpl& tensor) {
  int64_t span = tensor.numel();
  if (span != 0 && !tensor.is_contiguous()) {
    span = 1;
    for (size_t dim = 0; dim < tensor.sizes().size(); ++dim) {
      span += (tensor.sizes()[dim] - 1) * tensor.strides()[dim];
    }
  }
  return span * static_cast<int64_t>(tensor.itemsize());
}

void append_layout(Words& words, Integers& sizes, const c10::TensorImpl& tensor) {
  const c10::IntArrayRef own = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  const auto dtype = static_cast<uint64_t>(c10::typeMetaToScalarType(tensor.dtype()));
  words.push_back(word_of(Tag::Tensor, dtype | word_of(tensor.device()) << 8 | own.size() << 24));
  sizes.append(own.begin(), own.end());
  sizes.append(strides.begin(), strides.end());
}

bool is_plain(const c10::TensorImpl& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kUsual =
      c10::DispatchKeySet({Dense, AutogradFunctionality, ADInplaceOrView}) |
      c10::autocast_dispatch_keyset |
      c10::DispatchKeySet(c10::DispatchKeySet::RAW, c10::full_backend_mask);
  // The accesses to any other class are not seen.
  return &typeid(tensor) == &typeid(c10::TensorImpl) && kUsual.isSupersetOf(tensor.key_set()) &&
         tensor.unsafe_storage() &&
         (tensor.is_cpu() || runtime::has_backend(tensor.device_type())) &&
         (tensor.dtype() == at::kFloat ||
          runtime::from_aten(c10::typeMetaToScalarType(tensor.dtype())));
}

void OpKey::describe(const Operation& called, c10::ArrayRef<c10::IValue> arguments) {
  operation = &called;
  settings = capture::KernelSettings::current();
  grad_mode = c10::GradMode::is_enabled();
  words.assign({reinterpret_cast<uintptr_t>(&called),
                uint64_t{settings.switches} << 16 | (grad_mode ? 1 << 8 : 0) |
                    static_cast<uint8_t>(settings.default_dtype)});
  constants.clear();
  sizes.clear();
  integers.clear();
  tensors.clear();
  scalars.clear();
  device = {};
  can_wait = true;
  has_hidden_operands = needs_gradient = false;
  bool is_hasty = false;
  for (int position = 0; position < std::ssize(arguments); ++position) {
    const c10::IValue& value = arguments[position];
    const bool is_written = called.writes(position, arguments);
    if (value.isList()) {
      const c10::ArrayRef<c10::IValue> items = value.toListRef();
      words.push_back(word_of(Tag::List, items.size()));
      for (int item = 0; item < std::ssize(items); ++item) {
        add(items[item], {position, item}, is_written);
      }
    } else {
      add(value, {position}, is_written);
      is_hasty |= called.parameters[position].demands_haste && value.isBool() && value.toBool();
    }
  }
  can_wait = can_wait && !is_hasty;
  for (const Place place : integers) {
    sizes.push_back(value_at(arguments, place).toInt());
  }
}

void OpKey::freeze_sizes() {
  auto* const end_of_layouts = sizes.end() - tensors.size() - integers.size();
  words.append(sizes.begin(), end_of_layouts);
  constants.append(end_of_layouts, sizes.end());
  sizes.clear();
}

uint64_t OpKey::form() const {
  Hasher hasher;
  hasher.add(words, constants);
  for (const int64_t size : sizes) {
    hasher.add(std::min<int64_t>(size, 2));
  }
  return hasher.finish().low;
}

void OpKey::add(const c10::IValue& value, Place place, bool is_written) {
  if (value.isTensor() && value.toTensor().defined()) {
    add_tensor(*value.toTensor().unsafeGetTensorImpl(), place, is_written);
  } else if (value.isInt()) {
    add_number(Number::of(value.toInt()), place, /*is_wrapped=*/false);
  } else if (value.isDouble()) {
    add_number(Number::of(value.toDouble()), place, /*is_wrapped=*/false);
  } else if (value.isNone() || value.isTensor()) {
    words.push_back(word_of(Tag::None));
  } else {
    words.push_back(word_of(Tag::Other));
    if (value.isBool()) {
      constants.push_back(value.toBool() ? 1 : 0);
    } else if (value.isString()) {
      constants.push_back(value.toStringRef().size());
      constants.append(value.toStringRef().begin(), value.toStringRef().end());
    } else if (value.isComplexDouble()) {
      constants.append({Number::of(value.toComplexDouble().real()).bits,
                        Number::of(value.toComplexDouble().imag()).bits});
    } else if (value.isGenerator()) {
      constants.push_back(reinterpret_cast<uintptr_t>(value.internalToPointer()));
    } else if (value.isDevice() && runtime::has_backend(value.toDevice().type())) {
      const ir::Device target = runtime::with_index(value.toDevice());
      constants.push_back(word_of(target));
      note_device(target);
    } else {
      can_wait = false;
    }
  }
}

void OpKey::add_tensor(const c10::TensorImpl& tensor, Place place, bool is_written) {
  c10::StorageImpl* const storage = storage_in(tensor);
  if (storage == nullptr || tensor.key_set().has_any(c10::python_ks) ||
      tensor.layout() != at::kStrided || tensor.key_set().has(c10::DispatchKey::NestedTensor)) {
    can_wait = false;
    has_hidden_operands = true;
    return;
  }
  if (tensor.is_wrapped_number()) {
    if (const std::optional<Number> number = wrapped_number(tensor)) {
      return add_number(*number, place, /*is_wrapped=*/true);
    }
    can_wait = false;
  }
  can_wait = can_wait && is_plain(tensor);
  needs_gradient = needs_gradient || (grad_mode && tensor.requires_grad());
  note_device(tensor.device());
  append_layout(words, sizes, tensor);
  tensors.push_back(
      {place, &tensor, storage, runtime::byte_offset(tensor), extent_of(tensor), is_written});
}

void OpKey::add_number(Number number, Place place, bool is_wrapped) {
  const Tag tag = number.is_integer ? Tag::Integer : Tag::Double;
  words.push_back(is_wrapped ? word_of(Tag::Wrapped, word_of(tag)) : word_of(tag));
  const Operation::Parameter& parameter = operation->parameters[place.position];
  if (parameter.rule != nullptr || parameter.is_fed) {
    scalars.push_back({place, number, is_wrapped});
  } else if (parameter.takes_sizes && number.is_integer && static_cast<int64_t>(number.bits) >= 0) {
    words.back() = word_of(Tag::Size);
    integers.push_back(place);
  } else {
    constants.push_back(number.bits);
  }
}

void OpKey::note_device(c10::Device other) {
  if (device.is_cpu()) {
    device = other;
  } else if (!other.is_cpu() && device != other) {
    can_wait = false;
  }
}

}  // namespace stoker::deferral
