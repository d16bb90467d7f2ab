#pragma once

// Note [Seeing the host's accesses]
// The host must not reach memory that deferred ops have yet to write or to read. A storage's
// materializer is told of mutable pointers alone. But every way from a tensor to its memory, inline
// or not, passes one of two virtual methods of `TensorImpl`: `has_storage` or `storage`. So their
// entries in its table are replaced, and an access first makes the ops run. The methods that read
// and set the state of a generator are replaced in the same way.
//
// A pointer may also be kept (exposure.h). That is seen from the start of the program: by the
// return address in those two methods, and by redirecting the calls of the typed
// `data_ptr` functions.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>
#include <c10/core/StorageImpl.h>

#include <mutex>
#include <optional>

namespace stoker::deferral {

/// The hooks do not see this. Null if the tensor has no storage, or is undefined.
inline c10::StorageImpl* storage_in(const c10::TensorImpl& tensor) {
  return tensor.unsafe_storage().unsafeGetStorageImpl();
}
inline c10::StorageImpl* storage_in(const at::Tensor& tensor) {
  return storage_in(*tensor.unsafeGetTensorImpl());
}

/// Installs the hooks, and extends them to libraries that have been loaded since. Returns whether
/// they work.
bool watch_host_accesses();
/// Autograd asks whether it may add to a gradient in place, and then reads no memory. This finds
/// where it does, so that it cuts nothing. The dispatcher's fallbacks must have been registered.
void allow_for_autograd();
/// For all generators of this one's class.
void watch_generators_like(const at::Generator& generator);

/// The deferred ops of one thread, as the hooks see them.
class Pending {
 public:
  /// Runs them, if they use the storage or draw from the generator.
  virtual void settle(const c10::StorageImpl& storage) = 0;
  virtual void settle(const c10::GeneratorImpl& generator) = 0;
  /// A tensor is being given other memory, with no op to show it.
  virtual void note_set_data() = 0;
  /// For another thread, which holds the claim's mutex.
  virtual void settle_for_rival(const c10::StorageImpl& storage, bool writes) = 0;

 protected:
  ~Pending() = default;
};

/// Tells other threads whose pending ops use a storage, by standing in for its allocator meanwhile.
/// A claim is never freed, so they may look at one whenever they meet it.
class Claim final : public c10::Allocator {
 public:
  static Claim& of_this_thread();
  /// Null unless the storage is claimed.
  static Claim* on(c10::StorageImpl& storage);
  /// Whether any other thread is deferring ops.
  static bool has_rivals();

  /// Claims the storage, unless it is claimed. Returns the allocator to give back if it did.
  std::optional<c10::Allocator*> stake(c10::StorageImpl& storage);
  static void give_up(c10::StorageImpl& storage, c10::Allocator* allocator);
  /// Has the ops run that this access must follow. The caller must hold no claim's mutex.
  void settle(const c10::StorageImpl& storage, bool writes);

  /// Held by whoever adds to the ops or runs them.
  std::mutex mutex;
  Pending* owner = nullptr;

 private:
  c10::DataPtr allocate(size_t bytes) override;
  void copy_data(void* to, const void* from, size_t bytes) const override;
};

/// While one lives, the accesses of this thread are told to `pending`.
class Watched {
 public:
  explicit Watched(Pending& pending);
  Watched(const Watched&) = delete;
  Watched& operator=(const Watched&) = delete;
  ~Watched();
};

/// While one lives, this thread's accesses are those of kernels, which keep no pointer and for
/// which this thread's own ops have been run.
class Unwatched {
 public:
  Unwatched();
  Unwatched(const Unwatched&) = delete;
  Unwatched& operator=(const Unwatched&) = delete;
  ~Unwatched();

 private:
  bool was_unwatched_;
};

/// Callers of a generator's methods hold its mutex, which the ops that draw from it need. While one
/// of these lives, this thread does not.
class GeneratorLoan {
 public:
  explicit GeneratorLoan(const c10::GeneratorImpl& generator);
  GeneratorLoan(const GeneratorLoan&) = delete;
  GeneratorLoan& operator=(const GeneratorLoan&) = delete;
  ~GeneratorLoan();

 private:
  std::mutex& mutex_;
  bool was_held_;
};

}  // namespace stoker::deferral
