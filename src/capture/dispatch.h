#pragma once

// How stoker enters PyTorch's dispatcher.
//
// Note [Dispatch keys]
// The recorder must sit below autograd, autocast and Python's modes, and above `BackendSelect`,
// which sends factories straight to their kernels. Only `Fake` lies there. It has no fallback up to
// torch 2.14, but later torch has one for its C++ fake tensors, and takes the key's presence among
// the thread's keys to mean that such a mode is on. So `Fake` is shared, and not switched on:
//
// - A thread switches on two keys above autograd that torch uses only in its own tests. Their
//   fallbacks add `Fake` to the key set of one op, which carries it down.
// - Our fallback on `Fake` stands in front of any that was there, and hands it every op that has a
//   fake tensor or runs on a thread where someone else has switched the key on.
// - A Python mode's handler runs with all higher keys off. For that time alone `Fake` is switched
//   on, when torch already treats every tensor as a subclass.
// - Deferral cannot afford to stop each op twice, so it too switches `Fake` on, for one C++ call.
//
// In torch 2.11 `Fake` lies just above Python's modes, and is off while a handler runs. So there an
// op that would reach a handler refuses the recording.
//
// Nothing is registered before the first call. This has been run on torch 2.11 and 2.13, also with
// another library's fallback on `Fake`. The headers of 2.14 were read, and for later versions the
// source of PyTorch's development branches.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

#include "capture/refusal.h"

namespace stoker::capture {

/// Stops custom ops and ops that draw random numbers. While it is excluded, no op is intercepted.
constexpr c10::DispatchKey kInterceptionKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;
/// Stops every op.
constexpr c10::DispatchKey kRecordingKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// Registers the fallbacks, unless they are in place. Returns why it cannot.
std::optional<Refusal> register_fallbacks();

/// Whether this thread's ops are intercepted.
bool intercepts();

/// Sends on an op that `kRecordingKey` or `kInterceptionKey` has stopped.
void pass_down(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

/// While one lives, this thread's ops are not intercepted.
class NoInterception {
 public:
  NoInterception();
  NoInterception(const NoInterception&) = delete;
  NoInterception& operator=(const NoInterception&) = delete;
  ~NoInterception();

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_;
  bool borrowed_fake_;
};

class OpSink {
 public:
  /// Takes an op below autograd. `keys` lead on to its kernel.
  virtual void take(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack& stack) = 0;

 protected:
  ~OpSink() = default;
};

/// While one lives, this thread's ops go to `sink`, or to their kernels if that is null. The
/// fallbacks must have been registered.
class Diversion {
 public:
  explicit Diversion(OpSink* sink);
  Diversion(const Diversion&) = delete;
  Diversion& operator=(const Diversion&) = delete;
  ~Diversion();

  static bool is_on();

 private:
  OpSink* outer_;
  /// Unset if the key was left alone.
  std::optional<bool> was_included_;
};

/// Switches one key on or off for as long as it lives, whether or not it was excluded.
class KeySwitch {
 public:
  KeySwitch(c10::DispatchKey key, bool on);
  KeySwitch(const KeySwitch&) = delete;
  KeySwitch& operator=(const KeySwitch&) = delete;
  ~KeySwitch();

 private:
  c10::DispatchKey key_;
  bool was_included_;
  bool was_excluded_;
};

}  // namespace stoker::capture
