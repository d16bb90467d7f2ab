// Reads PyTorch's private thread-local state and autograd metadata.

#include "capture/facts.h"

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>
#include "runtime/devices.h"

#include <algorithm>
#include <array>
#include <limits>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "capture/interception.h"
#include "capture/lazy.h"
#include "runtime/aten_types.h"
#include "support/check.h"
#include "support/torch_version.h"

namespace stoker::capture {
namespace {

using torch::autograd::AutogradMeta;

struct Switch {
  const char* name;
  bool (*is_on)();
  /// Whether it has to see each op run.
  bool watches_ops = false;
  /// At most one of these is set. The first is for a mode that `at::ThreadLocalState` holds.
  void (*set_mode)(bool) = nullptr;
  void (*set_setting)(bool) = nullptr;
  bool reaches_kernels = false;
};

bool autocasts_now() {
  return runtime::Autocast::is_on(c10::impl::tls_local_dispatch_key_set().excluded_);
}

/// Each call asks for a dozen settings, and this saves a call into torch for each.
at::Context& context() {
  static at::Context& global = at::globalContext();
  return global;
}

/// Adds to the number of open scopes of autocast, and returns the sum.
int open_autocast_scopes(int more) {
  for (; more > 0; --more) {
    at::autocast::increment_nesting();
  }
  for (; more < 0; ++more) {
    at::autocast::decrement_nesting();
  }
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting();
}

template <bool (at::Context::*is_on)() const, void (at::Context::*set)(bool)>
constexpr Switch setting(const char* name) {
  return {.name = name,
          .is_on = [] { return (context().*is_on)(); },
          .set_setting = [](bool on) { (context().*set)(on); }};
}

constexpr Switch for_kernels(Switch setting) {
  setting.reaches_kernels = true;
  return setting;
}

/// torch has no getter for this.
bool flushes_denormals() {
#ifdef __x86_64__
  return _MM_GET_FLUSH_ZERO_MODE() == _MM_FLUSH_ZERO_ON;
#else
  const volatile float least = std::numeric_limits<float>::min();
  return least / 2 == 0;
#endif
}

/// Work inside a backward pass makes no nodes to note stacks for, and compiled autograd records the
/// checks for NaN along with it.
bool detects_anomalies() {
  return torch::autograd::AnomalyMode::is_enabled() &&
         (c10::GradMode::is_enabled() || torch::autograd::get_current_node() == nullptr);
}

using at::Context;
using TorchFunction = at::impl::PythonTorchFunctionTLS;

/// What is left out is read only by ATen's kernels, each time that a replay calls one.
constexpr std::array kSwitches{
    Switch{.name = "grad mode",
           .is_on = [] { return c10::GradMode::is_enabled(); },
           .set_mode = [](bool on) { c10::GradMode::set_enabled(on); }},
    Switch{"inference mode", [] { return c10::InferenceMode::is_enabled(); }},
    Switch{.name = "deterministic algorithms",
           .is_on = [] { return context().deterministicAlgorithms(); },
           .set_setting =
               [](bool on) {
                 context().setDeterministicAlgorithms(on,
                                                      context().deterministicAlgorithmsWarnOnly());
               },
           .reaches_kernels = true},
    for_kernels(setting<&Context::deterministicFillUninitializedMemory,
                        &Context::setDeterministicFillUninitializedMemory>(
        "the filling of uninitialised memory")),
    for_kernels(setting<&Context::userEnabledMkldnn, &Context::setUserEnabledMkldnn>("oneDNN")),
    for_kernels(setting<&Context::userEnabledNNPACK, &Context::setUserEnabledNNPACK>("NNPACK")),
    for_kernels(setting<&Context::userEnabledCuDNN, &Context::setUserEnabledCuDNN>("cuDNN")),
    setting<&Context::userEnabledCuDNNSDP, &Context::setSDPUseCuDNN>("cuDNN's attention"),
    setting<&Context::userEnabledMemEfficientSDP, &Context::setSDPUseMemEfficient>(
        "memory-efficient attention"),
    setting<&Context::userEnabledOverrideableSDP, &Context::setSDPUseOverrideable>(
        "a device's own attention"),
    setting<&Context::userEnabledFlashSDP, &Context::setSDPUseFlash>("flash attention"),
    setting<&Context::userEnabledMathSDP, &Context::setSDPUseMath>("math attention"),
    setting<&Context::allowFP16BF16ReductionMathSDP, &Context::setAllowFP16BF16ReductionMathSDP>(
        "half precision in math attention"),
    Switch{.name = "the flushing of denormals",
           .is_on = flushes_denormals,
           .set_setting = [](bool on) { Context::setFlushDenormal(on); },
           .reaches_kernels = true},
    Switch{"warning of nondeterministic ops",
           [] { return context().deterministicAlgorithmsWarnOnly(); }},
    Switch{"warning always", [] { return c10::WarningUtils::get_warnAlways(); }},
    Switch{.name = "forward-mode autograd",
           .is_on = [] { return c10::AutogradState::get_tls_state().get_fw_grad_mode(); },
           .set_mode = [](bool on) { c10::AutogradState::get_tls_state().set_fw_grad_mode(on); }},
    Switch{.name = "__torch_function__",
           .is_on = [] { return TorchFunction::get_disabled_state() == at::impl::ENABLED; },
           .set_mode =
               [](bool on) {
                 TorchFunction::set_disabled_state(on ? at::impl::ENABLED
                                                      : at::impl::SUBCLASSES_DISABLED);
               }},
    Switch{"anomaly detection", detects_anomalies, true},
    Switch{"a dispatch mode", [] { return c10::impl::TorchDispatchModeTLS::any_modes_set(); },
           true},
    Switch{"a node creation hook", has_node_creation_hooks, true},
    Switch{"a function mode", at::impl::torch_function_mode_enabled, true},
};

bool has_bit(uint32_t bits, size_t position) { return ((bits >> position) & 1U) != 0; }

const AutogradMeta* autograd_meta(const c10::TensorImpl& tensor) {
  return static_cast<const AutogradMeta*>(tensor.autograd_meta());
}

bool has_tangent(const AutogradMeta* meta) {
  return meta != nullptr && meta->fw_grad_ && !meta->fw_grad_->empty();
}

/// A view of a tensor that requires gradients makes its `grad_fn` lazily, so the field won't do.
bool is_interior(const c10::TensorImpl& tensor) {
  return tensor.requires_grad() && !autograd_meta(tensor)->requires_grad_;
}

std::optional<c10::ScalarType> grad_dtype_in(const AutogradMeta* meta) {
  if (meta == nullptr) {
    return std::nullopt;
  }
  return meta->allow_grad_dtype_mismatch_ ? c10::ScalarType::Undefined : meta->grad_dtype_;
}

template <class Agree>
bool has_facts(const TensorFacts& facts, const c10::TensorImpl& tensor, const Agree& agree) {
  return tensor.key_set() == facts.keys && tensor.dtype() == facts.dtype &&
         (facts.device.is_cpu() || tensor.get_device() == facts.device.index) &&
         std::ranges::equal(facts.sizes, tensor.sizes(), agree) &&
         (facts.sparse ? runtime::form_of(tensor) == *facts.sparse
                       : std::ranges::equal(facts.strides, tensor.strides(), agree)) &&
         tensor.requires_grad() == facts.requires_grad &&
         is_interior(tensor) == facts.has_grad_fn && !has_tangent(autograd_meta(tensor)) &&
         (!facts.requires_grad || grad_dtype_in(autograd_meta(tensor)) == facts.grad_dtype);
}

std::string text_of(const ir::Sizes& sizes) {
  std::string text;
  for (const ir::Size size : sizes) {
    text += concat(text.empty() ? "" : ", ", size);
  }
  return concat('[', text, ']');
}

/// A symbol is never 0 or 1, and has no value if its argument has too few axes.
bool agrees(const ir::Sizes& recorded, const ir::Sizes& now) {
  return std::ranges::equal(recorded, now, [](ir::Size size, ir::Size real) {
    return size.is_constant()
               ? size == real
               : real >= 2 && (ir::SizeScope::values().empty() || size.hint() == real);
  });
}

template <class T>
std::string changed(const char* what, const T& before, const T& after) {
  return concat(std::boolalpha, what, " changed from ", before, " to ", after);
}

}  // namespace

TensorFacts TensorFacts::of(const at::Tensor& tensor) {
  const bool is_sparse = runtime::is_plain_sparse(tensor);
  return {.keys = tensor.key_set(),
          .dtype = tensor.dtype(),
          .device = tensor.device(),
          .sizes = ir::Dims(tensor.sizes()),
          .strides = is_sparse ? ir::Dims() : ir::Dims(tensor.strides()),
          .sparse = is_sparse ? std::optional(runtime::form_of(*tensor.unsafeGetTensorImpl()))
                              : std::nullopt,
          .requires_grad = tensor.requires_grad(),
          .has_grad_fn = is_interior(*tensor.unsafeGetTensorImpl()),
          .grad_dtype = grad_dtype_in(autograd_meta(*tensor.unsafeGetTensorImpl())),
          .hooks = count_gradient_hooks(tensor)};
}

bool TensorFacts::matches(const c10::TensorImpl& tensor, ir::SymbolValues symbols) const {
  return has_facts(*this, tensor,
                   [&](ir::Size size, int64_t real) { return size.at(symbols) == real; });
}

bool TensorFacts::may_match(const c10::TensorImpl& tensor) const {
  return has_facts(*this, tensor,
                   [](ir::Size size, int64_t real) { return !size.is_constant() || size == real; });
}

std::string TensorFacts::sizes_text() const { return text_of(sizes); }

std::string TensorFacts::difference(const at::Tensor& tensor) const {
  if (const auto kind = unsupported_kind(tensor);
      kind && !(sparse && runtime::is_plain_sparse(tensor))) {
    return "became " + *kind;
  }
  const TensorFacts now = of(tensor);
  if (sparse != now.sparse) {
    return "its sparse layout, or whether it is coalesced, changed";
  }
  if (device != now.device) {
    return changed("device", c10::Device(device), tensor.device());
  }
  if (dtype != now.dtype) {
    return changed("dtype", dtype, now.dtype);
  }
  if (!agrees(sizes, now.sizes)) {
    return changed("sizes", text_of(sizes), text_of(now.sizes));
  }
  if (!sparse && !agrees(strides, now.strides)) {
    return changed("strides", text_of(strides), text_of(now.strides));
  }
  if (requires_grad != now.requires_grad) {
    return changed("requires_grad", requires_grad, now.requires_grad);
  }
  if (has_grad_fn != now.has_grad_fn) {
    return changed("is_leaf", !has_grad_fn, !now.has_grad_fn);
  }
  if (grad_dtype != now.grad_dtype) {
    return "grad_dtype changed";
  }
  return keys == now.keys ? "" : changed("dispatch keys", keys, now.keys);
}

int count_gradient_hooks(const at::Tensor& tensor) {
  const AutogradMeta* meta = autograd_meta(*tensor.unsafeGetTensorImpl());
  if (meta == nullptr) {
    return 0;
  }
  size_t count = meta->hooks_.size() + (meta->post_acc_grad_hooks_ ? 1 : 0);
  if (meta->cpp_hooks_list_) {
    count += std::ranges::count_if(*meta->cpp_hooks_list_,
                                   [](const auto& hook) { return hook != nullptr; });
  }
  if (const auto accumulator = meta->grad_accumulator_.lock()) {
    count += accumulator->pre_hooks().size() + accumulator->post_hooks().size();
  }
  return static_cast<int>(count);
}

std::optional<std::string> foreign_kind(const at::Tensor& tensor) {
  if (!runtime::has_backend(tensor.device().type())) {
    return concat("a tensor on ", tensor.device());
  }
  if (tensor.is_nested()) {
    return "a nested tensor";
  }
  if (tensor.key_set().has_any(kNamedTensorKeys)) {
    return "a named tensor";
  }
  if (tensor.layout() != c10::kStrided) {
    return concat("a tensor with layout ", tensor.layout());
  }
  if (!runtime::from_aten(tensor.scalar_type())) {
    return concat("a tensor of dtype ", tensor.scalar_type());
  }
  if (!tensor.has_storage() || tensor.key_set().has_any(c10::python_ks)) {
    return "a tensor subclass";
  }
  return std::nullopt;
}

std::optional<std::string> unsupported_kind(const at::Tensor& tensor) {
  if (auto kind = foreign_kind(tensor)) {
    return kind;
  }
  if (is_lazy(tensor)) {
    return kLazyKind;
  }
  if (has_tangent(autograd_meta(*tensor.unsafeGetTensorImpl()))) {
    return "a forward-mode dual tensor";
  }
  return std::nullopt;
}

constexpr c10::DispatchKeySet kIgnoredKeys =
    c10::DispatchKeySet({kInterceptionKey, kRecordingKey}) | kNamedTensorKeys;

Modes Modes::current() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::DispatchKeySet ours =
      Diversion::is_on() ? kIgnoredKeys.add(c10::DispatchKey::Fake) : kIgnoredKeys;
  Modes modes{.included_keys = (keys.included_ - ours).raw_repr(),
              .excluded_keys = (keys.excluded_ - kIgnoredKeys).raw_repr(),
              .default_dtype = c10::get_default_dtype_as_scalartype()};
  if (runtime::Autocast::is_on(keys.excluded_)) {
    modes.autocast = runtime::Autocast::current();
    modes.autocast_caches = at::autocast::is_autocast_cache_enabled();
  }
  for (size_t i = 0; i < kSwitches.size(); ++i) {
    modes.switches |= static_cast<uint32_t>(kSwitches[i].is_on()) << i;
  }
  return modes;
}

std::string Modes::difference(const Modes& now) const {
  for (size_t i = 0; i < kSwitches.size(); ++i) {
    if (has_bit(switches, i) != has_bit(now.switches, i)) {
      return concat(kSwitches[i].name, has_bit(switches, i) ? " went off" : " came on");
    }
  }
  if (default_dtype != now.default_dtype) {
    return changed("the default dtype", default_dtype, now.default_dtype);
  }
  return autocast != now.autocast || autocast_caches != now.autocast_caches
             ? "autocast changed"
             : "the dispatch keys changed";
}

void Modes::install() const {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();

  keys.included_ = c10::DispatchKeySet(c10::DispatchKeySet::RAW, included_keys) |
                   (keys.included_ & kIgnoredKeys);
  keys.excluded_ = c10::DispatchKeySet(c10::DispatchKeySet::RAW, excluded_keys) |
                   (keys.excluded_ & kIgnoredKeys);
  c10::impl::_force_tls_local_dispatch_key_set(keys);
  for (size_t i = 0; i < kSwitches.size(); ++i) {
    if (kSwitches[i].set_mode != nullptr && kSwitches[i].is_on() != has_bit(switches, i)) {
      kSwitches[i].set_mode(has_bit(switches, i));
    }
  }
  autocast.install_dtypes();
}

void Modes::install_settings() const {
  for (size_t i = 0; i < kSwitches.size(); ++i) {
    if (kSwitches[i].set_setting != nullptr && kSwitches[i].is_on() != has_bit(switches, i)) {
      kSwitches[i].set_setting(has_bit(switches, i));
    }
  }
  if (c10::get_default_dtype_as_scalartype() != default_dtype) {
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(default_dtype));
  }
}

bool Modes::has_settings_of(const Modes& other) const {
  for (size_t i = 0; i < kSwitches.size(); ++i) {
    if (kSwitches[i].set_setting != nullptr && has_bit(switches ^ other.switches, i)) {
      return false;
    }
  }
  return default_dtype == other.default_dtype;
}

KernelSettings KernelSettings::current() {
  KernelSettings settings{.default_dtype = c10::get_default_dtype_as_scalartype()};
#pragma GCC unroll kSwitches.size()
  for (size_t i = 0; i < kSwitches.size(); ++i) {
    settings.switches |= static_cast<uint32_t>(kSwitches[i].reaches_kernels && kSwitches[i].is_on())
                         << i;
  }
  return settings;
}

void KernelSettings::install() const {
  Modes modes = Modes::current();
  modes.switches ^= current().switches ^ switches;
  modes.default_dtype = default_dtype;
  modes.install_settings();
}

bool has_saved_tensor_hooks() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

FreshCasts::FreshCasts() : outer_scopes_(open_autocast_scopes(0)), autocasts_(autocasts_now()) {
  if (outer_scopes_ > 0 || autocasts_) {
    at::autocast::clear_cache();
    open_autocast_scopes(int{autocasts_} - outer_scopes_);
  }
}

FreshCasts::~FreshCasts() {
  if (outer_scopes_ > 0 || autocasts_) {
    open_autocast_scopes(outer_scopes_ - int{autocasts_});
    at::autocast::clear_cache();
  }
}

HiddenAutocast::HiddenAutocast() : scopes_(open_autocast_scopes(0)) {
  open_autocast_scopes(-scopes_);
}

HiddenAutocast::~HiddenAutocast() { open_autocast_scopes(scopes_); }

Isolation::Isolation() {
  if (has_saved_tensor_hooks()) {
    hooks_ = at::SavedTensorDefaultHooks::get_tls_state();
    at::SavedTensorDefaultHooks::set_tls_state({});
  }
}

Isolation::~Isolation() {
  if (hooks_) {
    at::SavedTensorDefaultHooks::set_tls_state(*hooks_);
  }
}

std::optional<Refusal> Modes::refusal(bool function_modes_are_guarded) const {
  const auto under = [](const char* mode) {
    return Refusal{.cause = concat("it is called under ", mode, ", which has to see each op"),
                   .remedy = "Calls made outside it are compiled as usual."};
  };
  for (size_t i = 0; i < kSwitches.size(); ++i) {
    const bool is_guarded =
        function_modes_are_guarded && kSwitches[i].is_on == at::impl::torch_function_mode_enabled;
    if (kSwitches[i].watches_ops && has_bit(switches, i) && !is_guarded) {
      return under(kSwitches[i].name);
    }
  }
  constexpr c10::DispatchKeySet kTransforms{
      c10::DispatchKey::FuncTorchDynamicLayerFrontMode, c10::DispatchKey::VmapMode,
      c10::DispatchKey::Functionalize, c10::DispatchKey::Tracer, c10::DispatchKey::PreDispatch};
  if ((included_keys & kTransforms.raw_repr()) != 0) {
    return under("a function transform or a tracer");
  }
  return std::nullopt;
}

}  // namespace stoker::capture
