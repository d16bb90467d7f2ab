// Edits the virtual tables of PyTorch's tensors and generators, and relies on the names of its
// symbols, and on glibc's mutexes knowing their owner.

#include "deferral/host_access.h"

#include <ATen/ops/zeros.h>
#include <c10/core/CPUAllocator.h>
#include <sys/syscall.h>
#include <torch/csrc/autograd/input_buffer.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string>
#include <utility>
#include <vector>

#include "capture/dispatch.h"
#include "deferral/exposure.h"
#include "runtime/plain_dispatch.h"
#include "support/redirect.h"

namespace stoker::deferral {
namespace {

struct ThreadState {
  Pending* pending = nullptr;
  bool is_unwatched = false;
  /// Collects the callers of the hooks, for `find_harmless_callers`.
  std::vector<const void*>* callers = nullptr;
};
thread_local ThreadState this_thread;

/// Not to be read with a relaxed order: whoever finds that a thread has stopped deferring must find
/// the memory written.
std::atomic<int> watched_threads = 0;

/// It lasts beyond `main`, as the hooks do.
std::atomic<const std::vector<const void*>*> harmless_callers = nullptr;

void note_caller(const c10::TensorImpl& tensor, const void* caller) {
  if (c10::StorageImpl* storage = storage_in(tensor);
      storage != nullptr && !this_thread.is_unwatched) {
    note_access(*storage, caller);
  }
}

[[gnu::noinline]] void settle_for(const c10::TensorImpl& tensor, const void* caller) {
  c10::StorageImpl* storage = storage_in(tensor);
  const ThreadState& thread = this_thread;
  if (thread.callers != nullptr) {
    thread.callers->push_back(caller);
  }
  const std::vector<const void*>* harmless = harmless_callers;
  if (storage == nullptr || thread.is_unwatched ||
      (harmless != nullptr && std::ranges::count(*harmless, caller) > 0)) {
    return;
  }
  if (thread.pending != nullptr) {
    thread.pending->settle(*storage);
  }
  if (Claim* claim = Claim::on(*storage)) {
    claim->settle(*storage, /*writes=*/true);
  }
}

/// In place of a method of `TensorImpl`.
template <class Result>
struct TensorHook {
  static inline Result (*original)(const c10::TensorImpl*) = nullptr;

  static Result call(const c10::TensorImpl* tensor) {
    const void* const caller = __builtin_return_address(0);
    if (watched_threads.load() > 0) {
      settle_for(*tensor, caller);
    }
    if (!is_in_library(caller)) {
      note_caller(*tensor, caller);
    }
    return original(tensor);
  }

  static bool install(const c10::TensorImpl& any, Result (c10::TensorImpl::*method)() const) {
    return replace_virtual(&any, method, call, original);
  }
};

/// In place of the method that `set_data` calls.
struct SetDataHook {
  using Source = const c10::intrusive_ptr<c10::TensorImpl>&;
  static inline void (*original)(c10::TensorImpl*, Source) = nullptr;

  static void call(c10::TensorImpl* tensor, Source source) {
    if (const ThreadState& thread = this_thread; thread.pending != nullptr) {
      thread.pending->note_set_data();
    }
    original(tensor, source);
  }

  static bool install(const c10::TensorImpl& any) {
    return replace_virtual(&any, &c10::TensorImpl::shallow_copy_from, call, original);
  }
};

std::vector<const void*> find_harmless_callers() {
  /// The callers within the kernel of the sum are not wanted.
  struct UpToTheSum final : capture::OpSink {
    void take(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
              torch::jit::Stack& stack) override {
      this_thread.callers = nullptr;
      const capture::Diversion off(nullptr);
      op.redispatchBoxed(keys, &stack);
    }
  } sink;
  std::vector<const void*> callers;
  const runtime::PlainDispatch plain;
  torch::autograd::InputBuffer buffer(1);
  for (at::Tensor gradient : {at::zeros({1}), at::zeros({1})}) {
    gradient = gradient.clone();
    const capture::Diversion diversion(&sink);
    ++watched_threads;
    this_thread.callers = &callers;
    buffer.add(0, std::move(gradient), std::nullopt, std::nullopt, nullptr);
    this_thread.callers = nullptr;
    --watched_threads;
  }
  return callers;
}

bool install_tensor_hooks() {
  const auto any = c10::make_intrusive<c10::TensorImpl>(c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                        caffe2::TypeMeta(), c10::Device(c10::kCPU));
  return TensorHook<bool>::install(*any, &c10::TensorImpl::has_storage) &&
         TensorHook<const c10::Storage&>::install(*any, &c10::TensorImpl::storage) &&
         SetDataHook::install(*any);
}

/// In place of the typed `data_ptr`, `const_data_ptr` and `mutable_data_ptr`, of which torch 2.13
/// has 104, and of `toDLPack`.
class PointerHooks {
 public:
  /// Null for any other symbol.
  static void* replacement_for(const char* symbol) {
    const std::string_view name = symbol;
    const bool is_typed =
        name.starts_with("_ZNK2at10TensorBase") && name.find("data_ptrI") != name.npos;
    if (!is_typed && name != "_ZN2at8toDLPackERKNS_6TensorE" &&
        name != "_ZN2at17toDLPackVersionedERKNS_6TensorE") {
      return nullptr;
    }
    static constexpr auto kHooks = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::array{&call<kIndex>...};
    }(std::make_index_sequence<kMost>());
    const auto original = reinterpret_cast<Function>(find_in_torch(symbol));
    if (std::ranges::count(kHooks, original) > 0) {
      return reinterpret_cast<void*>(original);
    }
    auto* const place = std::ranges::find_if(
        originals_, [&](Function known) { return known == original || known == nullptr; });
    if (original == nullptr || place == originals_.end()) {
      return nullptr;
    }
    *place = original;
    return reinterpret_cast<void*>(kHooks[place - originals_.begin()]);
  }

 private:
  using Function = void* (*)(const at::TensorBase*);
  static constexpr size_t kMost = 160;

  template <size_t kIndex>
  static void* call(const at::TensorBase* tensor) {
    void* const data = originals_[kIndex](tensor);
    if (const void* const caller = __builtin_return_address(0); !is_in_library(caller)) {
      note_caller(*tensor->unsafeGetTensorImpl(), caller);
    }
    return data;
  }

  static inline std::array<Function, kMost> originals_{};
};

/// In place of the `kIndex`th hooked method of generators. Each class has its own original.
template <int kIndex, class Result, class... Arguments>
struct GeneratorHook {
  using Function = Result (*)(const c10::GeneratorImpl*, Arguments...);
  static inline std::array<Function, c10::COMPILE_TIME_MAX_DEVICE_TYPES> originals{};

  static Function& original_for(const c10::GeneratorImpl& generator) {
    return originals[static_cast<size_t>(generator.device().type())];
  }

  static Result call(const c10::GeneratorImpl* generator, Arguments... arguments) {
    if (const ThreadState& thread = this_thread;
        thread.pending != nullptr && !thread.is_unwatched) {
      thread.pending->settle(*generator);
    }
    return original_for(*generator)(generator, arguments...);
  }

  template <class Method>
  static void install(const c10::GeneratorImpl& any, Method method) {
    replace_virtual(&any, method, call, original_for(any));
  }
};

struct GeneratorMethods : c10::GeneratorImpl {
  static constexpr auto kClone = &GeneratorMethods::clone_impl;
};

bool is_claim(const c10::Allocator* allocator) {
  return allocator != nullptr && &typeid(*allocator) == &typeid(Claim);
}

/// The claims of threads that have ended.
struct SpareClaims {
  std::mutex mutex;
  std::vector<Claim*> claims;

  static SpareClaims& instance() {
    static SpareClaims& spare = *new SpareClaims;
    return spare;
  }
};

}  // namespace

bool watch_host_accesses() {
  static std::mutex mutex;
  static uint64_t loads_seen = 0;
  static bool works = false;
  const std::scoped_lock lock(mutex);
  if (const uint64_t loads = count_loads(); !works || loads != loads_seen) {
    find_libraries();
    static const bool has_hooks = install_tensor_hooks();
    works = has_hooks && redirect_calls(&PointerHooks::replacement_for).succeeded;
    loads_seen = loads;
  }
  return works;
}

void allow_for_autograd() {
  static const auto* const callers = new std::vector(find_harmless_callers());
  harmless_callers = callers;
}

void watch_generators_like(const at::Generator& generator) {
  using Impl = c10::GeneratorImpl;
  static std::array<std::once_flag, c10::COMPILE_TIME_MAX_DEVICE_TYPES> installed;
  const Impl& any = *generator.unsafeGetGeneratorImpl();
  std::call_once(installed[static_cast<size_t>(any.device().type())], [&] {
    GeneratorHook<0, void, uint64_t>::install(any, &Impl::set_current_seed);
    GeneratorHook<1, uint64_t>::install(any, &Impl::seed);
    GeneratorHook<2, void, uint64_t>::install(any, &Impl::set_offset);
    GeneratorHook<3, uint64_t>::install(any, &Impl::get_offset);
    GeneratorHook<4, void, const c10::TensorImpl&>::install(any, &Impl::set_state);
    GeneratorHook<5, c10::intrusive_ptr<c10::TensorImpl>>::install(any, &Impl::get_state);
    GeneratorHook<6, Impl*>::install(any, GeneratorMethods::kClone);
  });
}

Claim& Claim::of_this_thread() {
  struct Loan {
    Loan() {
      SpareClaims& spare = SpareClaims::instance();
      const std::scoped_lock lock(spare.mutex);
      if (spare.claims.empty()) {
        spare.claims.push_back(new Claim);
      }
      claim = spare.claims.back();
      spare.claims.pop_back();
    }
    ~Loan() {
      SpareClaims& spare = SpareClaims::instance();
      const std::scoped_lock lock(spare.mutex);
      spare.claims.push_back(claim);
    }

    Claim* claim;
  };
  thread_local const Loan loan;
  return *loan.claim;
}

Claim* Claim::on(c10::StorageImpl& storage) {
  c10::Allocator* const allocator = storage.allocator();
  std::atomic_thread_fence(std::memory_order_acquire);
  return is_claim(allocator) ? static_cast<Claim*>(allocator) : nullptr;
}

bool Claim::has_rivals() { return watched_threads.load() > 1; }

std::optional<c10::Allocator*> Claim::stake(c10::StorageImpl& storage) {
  c10::Allocator* const allocator = storage.allocator();
  if (is_claim(allocator)) {
    return std::nullopt;
  }
  storage.set_allocator(this);
  return allocator;
}

void Claim::give_up(c10::StorageImpl& storage, c10::Allocator* allocator) {
  // Whoever finds the claim gone must find the memory written.
  std::atomic_thread_fence(std::memory_order_release);
  storage.set_allocator(allocator);
}

void Claim::settle(const c10::StorageImpl& storage, bool writes) {
  const std::scoped_lock lock(mutex);
  if (owner != nullptr) {
    owner->settle_for_rival(storage, writes);
  }
}

c10::DataPtr Claim::allocate(size_t bytes) { return c10::GetCPUAllocator()->allocate(bytes); }

void Claim::copy_data(void* to, const void* from, size_t bytes) const {
  default_copy_data(to, from, bytes);
}

Watched::Watched(Pending& pending) {
  Claim& claim = Claim::of_this_thread();
  const std::scoped_lock lock(claim.mutex);
  claim.owner = this_thread.pending = &pending;
  ++watched_threads;
}

Watched::~Watched() {
  Claim& claim = Claim::of_this_thread();
  const std::scoped_lock lock(claim.mutex);
  claim.owner = this_thread.pending = nullptr;
  --watched_threads;
}

Unwatched::Unwatched() : was_unwatched_(std::exchange(this_thread.is_unwatched, true)) {}
Unwatched::~Unwatched() { this_thread.is_unwatched = was_unwatched_; }

GeneratorLoan::GeneratorLoan(const c10::GeneratorImpl& generator)
    : mutex_(const_cast<c10::GeneratorImpl&>(generator).mutex_),
      // glibc 2.28, which wheels are built for, has no `gettid`.
      was_held_(mutex_.native_handle()->__data.__owner == syscall(SYS_gettid)) {
  if (was_held_) {
    mutex_.unlock();
  }
}

GeneratorLoan::~GeneratorLoan() {
  if (was_held_) {
    mutex_.lock();
  }
}

}  // namespace stoker::deferral
