// Registers with PyTorch's dispatcher, and edits its private table of fallbacks.

#include "capture/dispatch.h"

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <mutex>
#include <utility>

#include "capture/footprint.h"
#include "capture/interception.h"
#include "capture/native_backward.h"
#include "capture/recording.h"
#include "capture/runtime_scalars.h"
#include "capture/schema.h"
#include "capture/sized_op.h"
#include "capture/sym_nodes.h"
#include "capture/thread_watch.h"
#include "support/check.h"

namespace stoker::capture {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::OperatorHandle;
using torch::jit::Stack;
namespace tls = c10::impl;

constexpr DispatchKey kFake = DispatchKey::Fake;
constexpr DispatchKeySet kBelowFake(DispatchKeySet::FULL_AFTER, kFake);
constexpr DispatchKeySet kBelowOurKeys(DispatchKeySet::FULL_AFTER, kInterceptionKey);
static_assert(kInterceptionKey < kRecordingKey && DispatchKey::BackendSelect < kFake &&
              kFake < DispatchKey::ADInplaceOrView);

/// Whether the ops that a `__torch_dispatch__` handler calls can reach the recorder.
constexpr bool kSeesThroughHandlers = kFake < DispatchKey::Python;

constexpr const char* kRegistrant = "registered by stoker";

/// Whether it was stoker that switched `Fake` on. See Note [Dispatch keys].
thread_local bool borrowed_fake = false;

thread_local OpSink* diverted_to = nullptr;
/// From then on, a thread may have inherited `Fake` from a diverted one, as under `at::launch`.
std::atomic<bool> has_diverted = false;

/// Tells whether a custom op gets as far as `Fake`, be it in a call that it makes of itself.
class Arrival {
 public:
  explicit Arrival(const OperatorHandle& op) : op_(op), outer_(std::exchange(innermost_, this)) {}
  Arrival(const Arrival&) = delete;
  Arrival& operator=(const Arrival&) = delete;
  ~Arrival() { innermost_ = outer_; }

  static void note(const OperatorHandle& op) {
    for (Arrival* arrival = innermost_; arrival != nullptr; arrival = arrival->outer_) {
      arrival->happened_ = arrival->happened_ || arrival->op_ == op;
    }
  }
  bool happened() const { return happened_; }

 private:
  static inline thread_local Arrival* innermost_ = nullptr;

  const OperatorHandle& op_;
  Arrival* outer_;
  bool happened_ = false;
};

/// Whether `Fake` means for this op what torch means by it.
bool is_fake(const OperatorHandle& op, const Stack& stack) {
  bool found = !borrowed_fake && !has_diverted && tls::tls_is_dispatch_key_included(kFake);
  for_each_leaf(arguments_of(op, stack), [&](const c10::IValue& value) {
    found = found || (value.isTensor() && value.toTensor().key_set().has(kFake));
  });
  return found;
}

/// Our fallback on `Fake`.
class SharedFallback final : public c10::OperatorKernel {
 public:
  explicit SharedFallback(c10::KernelFunction displaced) : displaced_(std::move(displaced)) {}

  void operator()(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) const {
    if (OpSink* const sink = diverted_to) {
      sink->take(op, keys & kBelowFake, *stack);
    } else if (!is_fake(op, *stack)) {
      Arrival::note(op);
      Interception::intercept(op, keys & kBelowFake, *stack);
    } else if (displaced_.isValid() && !displaced_.isFallthrough()) {
      displaced_.callBoxed(op, keys, stack);
    } else {
      op.redispatchBoxed(keys & kBelowFake, stack);
    }
  }

 private:
  c10::KernelFunction displaced_;
};

void carry_to_fake(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  if (!kSeesThroughHandlers && keys.has(DispatchKey::Python)) {
    refuse({.cause =
                "it runs an op under __torch_dispatch__, whose own ops this version of torch hides",
            .remedy = "Move that work out of the function, or use torch 2.13 or later."});
    return op.redispatchBoxed(keys, stack);
  }
  if (!keys.has(DispatchKey::Python) || borrowed_fake) {
    return op.redispatchBoxed(keys.add(kFake), stack);
  }
  const KeySwitch fake(kFake, true);
  borrowed_fake = true;
  const auto give_back = c10::make_scope_exit([] { borrowed_fake = false; });
  op.redispatchBoxed(keys.add(kFake), stack);
}

/// Native code above the recorder can reach memory unseen, so a custom op must arrive there whole.
void carry_custom_op(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const ir::Device device = device_of(arguments_of(op, *stack));
  if (is_native_composite(op, device) && !needs_gradient(arguments_of(op, *stack))) {
    keys = keys - c10::autograd_dispatch_keyset;
  }
  Arrival arrival(op);
  carry_to_fake(op, keys, stack);
  if (!is_recording() || !has_native_autograd_kernel(op, device)) {
    return;
  }
  if (!arrival.happened()) {
    refuse({.cause = concat(op.operator_name().name,
                            " runs C++ code above autograd, which may reach memory unseen"),
            .remedy = "Register the op's kernel for the device, with a formula for its gradient."});
  }
  for (const at::Tensor& result :
       operands_among(torch::jit::last(*stack, op.schema().returns().size()))) {
    if (result.requires_grad() && result.grad_fn()) {
      NativeBackwardWatch::add_node_type(*result.grad_fn());
    }
  }
}

// An explicit instantiation may name a private member.
auto& fallbacks_of(c10::Dispatcher& dispatcher);
template <auto kMember>
struct FallbackAccess {
  friend auto& fallbacks_of(c10::Dispatcher& dispatcher) { return dispatcher.*kMember; }
};
template struct FallbackAccess<&c10::Dispatcher::backendFallbackKernels_>;

c10::impl::AnnotatedKernel& fallback_on(DispatchKey key) {
  return fallbacks_of(c10::Dispatcher::singleton())[c10::getDispatchTableIndexForDispatchKey(key)];
}

/// A thread may be inside one of our kernels when the process exits.
void keep_forever(c10::RegistrationHandleRAII registration) {
  static auto* const kept = new std::vector<c10::RegistrationHandleRAII>;
  kept->push_back(std::move(registration));
}

std::optional<Refusal> claim_upper_keys() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const DispatchKey key : {kInterceptionKey, kRecordingKey}) {
    if (dispatcher.hasBackendFallbackForDispatchKey(key)) {
      return Refusal{.cause = concat("another library has taken the dispatch key ", key, " (",
                                     fallback_on(key).debug, ")"),
                     .remedy = "Use the two libraries in separate processes."};
    }
  }
  for (const DispatchKey key : {kInterceptionKey, kRecordingKey}) {
    keep_forever(dispatcher.registerFallback(
        key, c10::KernelFunction::makeFromBoxedFunction<&pass_down>(), kRegistrant));
  }
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (const auto op = dispatcher.findSchema(name);
        op && has_trait(*op, Trait::Aten) && !has_trait(*op, Trait::Random)) {
      keep_forever(dispatcher.registerImpl(name, kInterceptionKey,
                                           c10::KernelFunction::makeFallthrough(), std::nullopt,
                                           nullptr, kRegistrant));
    }
  }
  return std::nullopt;
}

/// The owner of a displaced fallback empties the slot when it unloads, so this may be needed again.
void share_fake_key() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  c10::impl::AnnotatedKernel& slot = fallback_on(kFake);
  if (slot.debug != kRegistrant) {
    auto shared = std::make_unique<SharedFallback>(std::exchange(slot.kernel, {}));
    keep_forever(c10::Dispatcher::singleton().registerFallback(
        kFake, c10::KernelFunction::makeFromBoxedFunctor(std::move(shared)), kRegistrant));
  }
}

}  // namespace

std::optional<Refusal> register_fallbacks() {
  static const std::optional<Refusal> refusal = claim_upper_keys();
  if (!refusal) {
    share_fake_key();
  }
  return refusal;
}

bool intercepts() {
  const tls::LocalDispatchKeySet keys = tls::tls_local_dispatch_key_set();
  return borrowed_fake || (keys.included_ - keys.excluded_).has(kInterceptionKey);
}

void pass_down(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  keys = keys & kBelowOurKeys;
  FootprintWatch::note_call(op, arguments_of(op, *stack));
  if (!intercepts()) {
    take_hints(std::span(*stack).last(op.schema().arguments().size()));
    // The schema of an ATen kernel says all that it does to memory.
    const bool looks_inside =
        FootprintWatch::is_on() &&
        (!has_trait(op, Trait::Aten) || is_composite(op, device_of(arguments_of(op, *stack))));
    const KeySwitch inner_ops(kRecordingKey, looks_inside);
    return op.redispatchBoxed(keys, stack);
  }
  ThreadWatch::note_op();
  if (is_fake(op, *stack)) {
    refuse({.cause = "it uses fake tensors", .remedy = "Move that work out of the function."});
    const NoInterception no_interception;
    op.redispatchBoxed(keys, stack);
    return;
  }
  call_with_sizes(op, keys, *stack, [&] {
    is_custom(op) ? carry_custom_op(op, keys, stack)
                  : call_with_scalars(op, keys, *stack, [&] { carry_to_fake(op, keys, stack); });
  });
}

NoInterception::NoInterception()
    : keys_(FootprintWatch::is_on() ? DispatchKeySet(kInterceptionKey)
                                    : DispatchKeySet({kInterceptionKey, kRecordingKey})),
      borrowed_fake_(std::exchange(borrowed_fake, false)) {
  if (borrowed_fake_) {
    tls::tls_set_dispatch_key_included(kFake, false);
  }
}

NoInterception::~NoInterception() {
  if (borrowed_fake_) {
    tls::tls_set_dispatch_key_included(kFake, true);
    borrowed_fake = true;
  }
}

Diversion::Diversion(OpSink* sink) : outer_(std::exchange(diverted_to, sink)) {
  if (sink != nullptr && !has_diverted) {
    has_diverted = true;
  }
  if (sink != nullptr || outer_ != nullptr) {
    was_included_ = tls::tls_is_dispatch_key_included(kFake);
    tls::tls_set_dispatch_key_included(kFake, sink != nullptr);
  }
}

Diversion::~Diversion() {
  diverted_to = outer_;
  if (was_included_) {
    tls::tls_set_dispatch_key_included(kFake, *was_included_);
  }
}

bool Diversion::is_on() { return diverted_to != nullptr; }

KeySwitch::KeySwitch(DispatchKey key, bool on)
    : key_(key),
      was_included_(tls::tls_is_dispatch_key_included(key)),
      was_excluded_(tls::tls_is_dispatch_key_excluded(key)) {
  tls::tls_set_dispatch_key_included(key, on);
  tls::tls_set_dispatch_key_excluded(key, false);
}

KeySwitch::~KeySwitch() {
  tls::tls_set_dispatch_key_included(key_, was_included_);
  tls::tls_set_dispatch_key_excluded(key_, was_excluded_);
}

}  // namespace stoker::capture
