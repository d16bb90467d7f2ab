// Uses private members of PyTorch's storages.

#include "support/torch_version.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "support/redirect.h"
#include "support/torch_behaviour.h"

namespace stoker {

bool clamp_ignores_a_lone_nan() { return TORCH_VERSION_MINOR < 12; }

bool doubles_round_once() { return TORCH_VERSION_MINOR >= 16; }

bool has_node_creation_hooks() {
#if TORCH_VERSION_MINOR >= 14
  return !at::impl::NodeCreationHooks::empty();
#else
  return false;
#endif
}

torch::autograd::variable_list BackwardRequest::run_on(torch::autograd::Engine& engine) const {
#if TORCH_VERSION_MINOR >= 16
  return engine.execute(roots, gradients, keep_graph, create_graph, accumulate, outputs,
                        forbids_sums);
#else
  return engine.execute(roots, gradients, keep_graph, create_graph, accumulate, outputs);
#endif
}

#if TORCH_VERSION_MINOR >= 13

std::string unused_input_name(size_t index) {
  return "The differentiated Tensor at index " + std::to_string(index);
}

bool materializers_work() { return true; }

bool has_materializer(const c10::StorageImpl& storage) { return storage.has_materializer(); }

void set_materializer(c10::StorageImpl& storage, Materializer materializer) {
  storage.set_materializer(materializer);
}

void clear_materializer(c10::StorageImpl& storage) { storage.clear_materializer(); }

#else

std::string unused_input_name(size_t /*index*/) { return "One of the differentiated Tensors"; }

void delete_node(torch::autograd::Node* node) {
  // torch's loop follows only edges, and comes back here for a node that holds others otherwise.
  thread_local std::vector<torch::autograd::Node*>* waiting = nullptr;
  if (waiting != nullptr) {
    waiting->push_back(node);
    return;
  }
  std::vector<torch::autograd::Node*> later;
  waiting = &later;
  while (true) {
    if (auto* releasable = dynamic_cast<ReleasableNode*>(node)) {
      releasable->release_resources();
    }
    torch::autograd::deleteNode(node);
    if (later.empty()) {
      break;
    }
    node = later.back();
    later.pop_back();
  }
  waiting = nullptr;
}

// Before 2.13, torch has the hook for copy-on-write alone: before it hands out a mutable pointer, a
// storage asks `is_cow_data_ptr`, and then calls `materialize_cow_storage`. Both are redirected, so
// that a storage with a materializer passes for one that is copied on write.
//
// Real copy-on-write would move its memory at the first mutable pointer, be that only for a
// read. It would also change its deleter, for which CUDA's allocator ignores `record_stream`.
namespace {

// An explicit instantiation may name a private member.
const c10::DataPtr& unchecked_data_of(const c10::StorageImpl& storage);
void refresh_checks_of(c10::StorageImpl& storage);
template <auto kData, auto kRefresh>
struct StorageAccess {
  friend const c10::DataPtr& unchecked_data_of(const c10::StorageImpl& storage) {
    return storage.*kData;
  }
  friend void refresh_checks_of(c10::StorageImpl& storage) { (storage.*kRefresh)(); }
};
template struct StorageAccess<&c10::StorageImpl::data_ptr_,
                              &c10::StorageImpl::refresh_has_data_ptr_check>;

/// By the address of the `DataPtr` inside each storage.
class Materializers {
 public:
  /// Never freed, since storages are used while the process exits.
  static Materializers& instance() {
    static Materializers* const table = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new Materializers;
    }();
    return *table;
  }

  /// Every new storage asks, so this seldom locks.
  Materializer find(const c10::DataPtr& data) {
    if (count_near(data) == 0) {
      return nullptr;
    }
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(&data);
    return found == entries_.end() ? nullptr : found->second;
  }

  void insert(const c10::DataPtr& data, Materializer materializer) {
    const std::scoped_lock lock(mutex_);
    count_near(data) += entries_.insert_or_assign(&data, materializer).second ? 1 : 0;
  }

  void erase(const c10::DataPtr& data) {
    const std::scoped_lock lock(mutex_);
    count_near(data) -= entries_.erase(&data);
  }

 private:
  static constexpr size_t kBuckets = 4093;

  std::atomic<size_t>& count_near(const c10::DataPtr& data) {
    return counts_[reinterpret_cast<uintptr_t>(&data) % kBuckets];
  }

  std::mutex mutex_;
  std::unordered_map<const c10::DataPtr*, Materializer> entries_;
  std::array<std::atomic<size_t>, kBuckets> counts_{};
};

constexpr const char* kCopyOnWrite = "_ZN3c104impl3cow23materialize_cow_storageERNS_11StorageImplE";
/// Looked up before the name is redirected. An address that the linker stored would be redirected
/// too.
void (*copy_on_write)(c10::StorageImpl&) = nullptr;

bool is_copied_on_write(const c10::DataPtr& data) {
  return data.get_deleter() == c10::impl::cow::cow_deleter;
}

bool needs_materializing(const c10::DataPtr& data) {
  return is_copied_on_write(data) || Materializers::instance().find(data) != nullptr;
}

void materialize(c10::StorageImpl& storage) {
  const c10::DataPtr& data = unchecked_data_of(storage);
  if (const Materializer materializer = Materializers::instance().find(data)) {
    materializer(&storage);
    clear_materializer(storage);
  }
  if (is_copied_on_write(data)) {
    copy_on_write(storage);
  }
}

/// Whether a write by one of ATen's kernels calls a materializer.
bool sees_a_write() {
  static bool seen = false;
  const c10::impl::ForceDispatchKeyGuard plain(/*include=*/c10::default_included_set,
                                               /*exclude=*/c10::default_excluded_set);
  const at::Tensor probe = at::empty({1}, at::TensorOptions(at::kCPU).dtype(at::kFloat));
  c10::StorageImpl& storage = *probe.storage().unsafeGetStorageImpl();
  set_materializer(storage, [](c10::StorageImpl* /*storage*/) { seen = true; });
  probe.fill_(1);
  clear_materializer(storage);
  return seen;
}

}  // namespace

bool materializers_work() {
  static const bool work = [] {
    copy_on_write = reinterpret_cast<decltype(copy_on_write)>(find_in_torch(kCopyOnWrite));
    return copy_on_write != nullptr &&
           redirect_function(kCopyOnWrite, reinterpret_cast<void*>(materialize)) &&
           redirect_function("_ZN3c104impl3cow15is_cow_data_ptrERKNS_7DataPtrE",
                             reinterpret_cast<void*>(needs_materializing)) &&
           sees_a_write();
  }();
  return work;
}

bool has_materializer(const c10::StorageImpl& storage) {
  return needs_materializing(unchecked_data_of(storage));
}

void set_materializer(c10::StorageImpl& storage, Materializer materializer) {
  Materializers::instance().insert(unchecked_data_of(storage), materializer);
  refresh_checks_of(storage);
}

void clear_materializer(c10::StorageImpl& storage) {
  // The storage's flag for checks stays set. To lower it could race with `set_materializer`.
  Materializers::instance().erase(unchecked_data_of(storage));
}

#endif

}  // namespace stoker
