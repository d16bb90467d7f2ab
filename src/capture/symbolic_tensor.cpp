// Changes the class of live `TensorImpl`s, and sets their private policy on sizes.

#include "capture/symbolic_tensor.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include <atomic>
#include <mutex>
#include <typeinfo>
#include <unordered_map>

#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/size_tracker.h"
#include "runtime/plain_dispatch.h"

namespace stoker::capture {
namespace {

using c10::TensorImpl;

/// An empty object of `Impl`, which is `Base` or derives from it.
template <class Impl, class Base>
const TensorImpl* new_exemplar() {
  const runtime::PlainDispatch plain;
  const caffe2::TypeMeta dtype = caffe2::TypeMeta::Make<float>();
  if constexpr (std::is_same_v<Base, at::SparseTensorImpl>) {
    return new Impl(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), dtype);
  } else if constexpr (std::is_same_v<Base, at::SparseCsrTensorImpl>) {
    return new Impl(c10::DispatchKeySet(c10::DispatchKey::SparseCsrCPU), c10::kCPU, c10::kSparseCsr,
                    dtype);
  } else {
    return new Impl(c10::DispatchKeySet(), dtype, c10::kCPU);
  }
}

/// It adds no member, so a plain tensor becomes one by a change of its virtual table. The user's
/// tensors must keep their identity, and ATen makes its results as it likes, so neither can be
/// replaced by objects of a class of ours. `Base` is the class of dense or of sparse tensors.
template <class Base>
class SymbolicImpl final : public Base {
 public:
  using Base::Base;

  static bool can_convert(const TensorImpl& tensor) {
    return typeid(tensor) == typeid(Base) || typeid(tensor) == typeid(SymbolicImpl);
  }

  static void convert(TensorImpl& tensor, bool to_symbolic) {
    static_assert(sizeof(SymbolicImpl) == sizeof(Base));
    static const TensorImpl* const kPlain = new_exemplar<Base, Base>();
    static const TensorImpl* const kSymbolic = new_exemplar<SymbolicImpl, Base>();
    std::atomic_ref(table_of(tensor)).store(table_of(to_symbolic ? *kSymbolic : *kPlain));
    // Only a derived class may name the policy.
    auto& derived = reinterpret_cast<SymbolicImpl&>(tensor);
    derived.sizes_strides_policy_ =
        to_symbolic ? static_cast<uint8_t>(TensorImpl::SizesStridesPolicy::CustomSizes)
                    : derived.custom_sizes_strides_;
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allows_changes) const override {
    return tracked(Base::shallow_copy_and_detach(version, allows_changes));
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allows_changes) const override {
    return tracked(Base::shallow_copy_and_detach(std::move(version), allows_changes));
  }

  /// An assignment to `.data`.
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) override {
    Base::shallow_copy_from(source);
    // That has reset the policy.
    convert(*this, /*to_symbolic=*/true);
    if (Recorder* recorder = Interception::recorder()) {
      recorder->sizes().copy_layout(*source, *this);
    }
  }

 private:
  static void*& table_of(const TensorImpl& tensor) {
    return *reinterpret_cast<void**>(const_cast<TensorImpl*>(&tensor));
  }

  /// Autograd's saved tensors, `.data` and `tensor_data` are made without the dispatcher.
  c10::intrusive_ptr<TensorImpl> tracked(c10::intrusive_ptr<TensorImpl> copy) const {
    if (Recorder* recorder = Interception::recorder()) {
      recorder->sizes().copy_layout(*this, *copy);
    }
    return copy;
  }

  const SizeTracker::Metadata* metadata() const {
    SizeTracker* const tracker = SizeTracker::active();
    return tracker != nullptr ? tracker->metadata_of(*this) : nullptr;
  }

  /// Code is about to read what `part` gives as plain integers.
  template <class Part>
  void pin(const Part& part) const {
    if (const SizeTracker::Metadata* known = metadata()) {
      for (const ir::Size size : ir::Sizes(part(known->layout))) {
        SizeTracker::active()->pin(size);
      }
    }
  }

  c10::IntArrayRef sizes_custom() const override {
    pin([](const Layout& layout) { return layout.sizes; });
    return this->sizes_default();
  }
  int64_t size_custom(int64_t axis) const override {
    axis = c10::maybe_wrap_dim(axis, this->dim(), /*wrap_scalar=*/false);
    pin([&](const Layout& layout) { return ir::Sizes{layout.sizes[axis]}; });
    return this->sizes_default()[axis];
  }
  c10::IntArrayRef strides_custom() const override {
    pin([](const Layout& layout) { return layout.strides; });
    return Base::strides_custom();
  }
  int64_t numel_custom() const override {
    pin([](const Layout& layout) { return layout.sizes; });
    return this->numel_default();
  }
  int64_t storage_offset_custom() const override {
    pin([](const Layout& layout) { return ir::Sizes{layout.offset}; });
    return this->storage_offset_default();
  }

  c10::SymIntArrayRef sym_sizes_custom() const override {
    const SizeTracker::Metadata* known = metadata();
    return known != nullptr ? known->sizes : this->sym_sizes_default();
  }
  c10::SymIntArrayRef sym_strides_custom() const override {
    const SizeTracker::Metadata* known = metadata();
    return known != nullptr && this->has_storage() ? known->strides : Base::sym_strides_custom();
  }
  c10::SymInt sym_numel_custom() const override {
    const SizeTracker::Metadata* known = metadata();
    return known != nullptr
               ? SizeTracker::active()->to_sym_int(ir::Type{.sizes = known->layout.sizes}.numel())
               : this->sym_numel_default();
  }
  c10::SymInt sym_storage_offset_custom() const override {
    const SizeTracker::Metadata* known = metadata();
    return known != nullptr ? SizeTracker::active()->to_sym_int(known->layout.offset)
                            : this->sym_storage_offset_default();
  }
};

void convert_class(TensorImpl& tensor, bool to_symbolic) {
  if (tensor.is_sparse()) {
    SymbolicImpl<at::SparseTensorImpl>::convert(tensor, to_symbolic);
  } else if (tensor.is_sparse_compressed()) {
    SymbolicImpl<at::SparseCsrTensorImpl>::convert(tensor, to_symbolic);
  } else {
    SymbolicImpl<TensorImpl>::convert(tensor, to_symbolic);
  }
}

/// How many recordings have made each tensor symbolic.
struct Conversions {
  std::mutex mutex;
  std::unordered_map<const TensorImpl*, int> counts;
};

/// Never destroyed, since a thread may still record when the process exits.
Conversions& conversions() {
  static auto& instance = *new Conversions;
  return instance;
}

}  // namespace

bool can_be_symbolic(const TensorImpl& tensor) {
  return (SymbolicImpl<TensorImpl>::can_convert(tensor) ||
          SymbolicImpl<at::SparseTensorImpl>::can_convert(tensor) ||
          SymbolicImpl<at::SparseCsrTensorImpl>::can_convert(tensor)) &&
         !tensor.key_set().has_any(c10::python_ks) && !tensor.has_symbolic_sizes_strides();
}

SymbolicTensor::SymbolicTensor(WeakTensor tensor)
    : tensor_(std::move(tensor)), address_(tensor_._unsafe_get_target()) {
  const WeakTensor::Strong alive = tensor_.lock();
  const std::scoped_lock lock(conversions().mutex);
  ++conversions().counts[address_];
  convert_class(*alive, /*to_symbolic=*/true);
}

SymbolicTensor::~SymbolicTensor() {
  const WeakTensor::Strong alive = tensor_.lock();
  const std::scoped_lock lock(conversions().mutex);
  if (--conversions().counts[address_] == 0) {
    conversions().counts.erase(address_);
    if (alive) {
      convert_class(*alive, /*to_symbolic=*/false);
    }
  }
}

}  // namespace stoker::capture
