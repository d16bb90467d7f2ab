#pragma once

// What eager's behaviour depends on, apart from the values in tensors and the host's own state.

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/Tensor.h>
#include <stoker/ir/type.h>

#include <optional>
#include <string>

#include "capture/refusal.h"
#include "ir/shape_env.h"
#include "runtime/autocast.h"
#include "runtime/sparse.h"

namespace stoker::capture {

/// Everything about one tensor but its contents and address.
struct TensorFacts {
  /// Stands for the device's type, the layout, lazy conjugation, inference tensors and subclasses.
  c10::DispatchKeySet keys;
  caffe2::TypeMeta dtype;
  ir::Device device;
  ir::Sizes sizes;
  /// A sparse tensor has a form in place of strides.
  ir::Sizes strides;
  std::optional<runtime::SparseForm> sparse;
  bool requires_grad = false;
  bool has_grad_fn = false;
  /// The `grad_dtype` that has been set, or `Undefined` for any, or none.
  std::optional<c10::ScalarType> grad_dtype;
  /// Gradient hooks on the tensor and on its accumulator.
  int hooks = 0;

  static TensorFacts of(const at::Tensor& tensor);

  /// Whether `tensor` has these facts. Ignores hooks: they matter only to a program that holds a
  /// backward pass.
  bool matches(const c10::TensorImpl& tensor,
               ir::SymbolValues symbols = ir::SizeScope::values()) const;
  /// The same, whatever the symbols are.
  bool may_match(const c10::TensorImpl& tensor) const;
  /// Such as "[s0, 5]".
  std::string sizes_text() const;
  /// The first difference, such as "sizes changed from [3] to [5]", or nothing.
  std::string difference(const at::Tensor& tensor) const;
};

int count_gradient_hooks(const at::Tensor& tensor);

/// What makes a tensor one that stoker does not compile, such as "a sparse tensor".
std::optional<std::string> foreign_kind(const at::Tensor& tensor);
/// The same for a tensor that enters or leaves a program, which can be neither lazy nor dual.
std::optional<std::string> unsupported_kind(const at::Tensor& tensor);

/// The thread's and the process's switches that change what an op does.
struct Modes {
  uint64_t included_keys = 0;
  uint64_t excluded_keys = 0;
  c10::ScalarType default_dtype{};
  runtime::Autocast autocast;
  bool autocast_caches = false;
  /// One bit for each entry of the table of switches in facts.cpp.
  uint32_t switches = 0;

  static Modes current();

  bool operator==(const Modes&) const = default;
  std::string difference(const Modes& now) const;

  /// Puts this thread's modes, such as grad mode and autocast, back as they were.
  void install() const;
  /// The same for the settings of the process, such as the default dtype and the kernels of
  /// attention.
  void install_settings() const;
  bool has_settings_of(const Modes& other) const;
  /// Set under a mode that must see each op, which a replay cannot show it.
  std::optional<Refusal> refusal(bool function_modes_are_guarded) const;
};

/// The few of those that reach below autograd, where they are read by kernels. Quick to look up.
struct KernelSettings {
  static KernelSettings current();
  void install() const;

  bool operator==(const KernelSettings&) const = default;

  /// As `Modes::switches`.
  uint32_t switches = 0;
  c10::ScalarType default_dtype{};
};

bool has_saved_tensor_hooks();

/// Autocast keeps its casts of weights until its outermost scope ends. A program neither uses nor
/// leaves any, so they are dropped before and after every call, however it is served. A scope
/// that turns autocast off is hidden meanwhile, or it would keep the casts of the scopes in the
/// call.
class FreshCasts {
 public:
  FreshCasts();
  FreshCasts(const FreshCasts&) = delete;
  FreshCasts& operator=(const FreshCasts&) = delete;
  ~FreshCasts();

 private:
  int outer_scopes_;
  bool autocasts_;
};

/// While one lives, the open scopes of autocast are hidden, so that their casts are left alone.
class HiddenAutocast {
 public:
  HiddenAutocast();
  HiddenAutocast(const HiddenAutocast&) = delete;
  HiddenAutocast& operator=(const HiddenAutocast&) = delete;
  ~HiddenAutocast();

 private:
  int scopes_;
};

/// Keeps the caller's context out of a recording for as long as it lives. Saved-tensor hooks are
/// the caller's host code, and autocast's cache would carry casts in and out unrecorded.
class Isolation {
 public:
  Isolation();
  Isolation(const Isolation&) = delete;
  Isolation& operator=(const Isolation&) = delete;
  ~Isolation();

 private:
  FreshCasts casts_;
  std::optional<at::impl::SavedTensorDefaultHooksTLS> hooks_;
};

}  // namespace stoker::capture
