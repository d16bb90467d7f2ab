// Uses PyTorch's private hook on storages.

#include "capture/memory_watch.h"

#include <ATen/MapAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_lazy_clone_native.h>
#include <pthread.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include <set>
#include "runtime/aten_types.h"
#include "support/hash.h"
#include "support/torch_version.h"

namespace stoker::capture {
namespace {

using Keeps = MemoryWatch::Keeps;

/// In the whole process. It bounds what graphs that are kept and never run can cost.
constexpr int64_t kMostBytesCopied = int64_t{256} << 20;
constexpr int64_t kBlocksSampled = 16;
constexpr int64_t kBytesOfABlock = 64;

/// Empty if the storage is too short, as after it was resized.
ByteSpan bytes_in(const c10::StorageImpl& storage, ByteRange range) {
  return std::cmp_greater(range.offset + range.size, storage.nbytes())
             ? ByteSpan{.device = storage.device()}
             : ByteSpan::of(storage).part(range.offset, range.size);
}

uint64_t sample_of(ByteSpan bytes) {
  if (!bytes.device.is_cpu()) {
    return bytes.size;
  }
  if (bytes.size <= kBlocksSampled * kBytesOfABlock) {
    return hash_bytes(bytes.data, bytes.size);
  }
  uint64_t hash = 0;
  for (int64_t block = 0; block < kBlocksSampled; ++block) {
    hash = hash_bytes(bytes.data + (bytes.size / kBlocksSampled * block), kBytesOfABlock, hash);
  }
  return hash;
}

bool is_shared_with_processes(const c10::Storage& storage) {
  const at::MapAllocator* mapping = at::MapAllocator::fromDataPtr(storage.data_ptr());
  return mapping != nullptr && mapping->flags() != 0;
}

}  // namespace

bool is_borrowed(const c10::DataPtr& data) {
  static const c10::DeleterFnPtr kOfBlobs = c10::InefficientStdFunctionContext::makeDataPtr(
                                                nullptr, [](void*) {}, c10::kCPU)
                                                .get_deleter();
  return data.get_context() == nullptr || data.get_deleter() == kOfBlobs;
}

bool is_shared_with_host(const c10::Storage& storage) {
  if (storage.resizable()) {
    return false;
  }
  // `numpy` makes a storage one that cannot be resized, and its array holds another tensor on it.
  // A file's memory cannot be resized either.
  const bool has_python_object =
      storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  return is_borrowed(storage.data_ptr()) || storage.use_count() > (has_python_object ? 2 : 1);
}

uint64_t sample_of(const c10::Storage& storage, ByteRange range) {
  return range.offset < 0 ? 0 : sample_of(bytes_in(*storage.unsafeGetStorageImpl(), range));
}

/// What one range held at some moment.
class MemoryWatch::Contents : public std::enable_shared_from_this<Contents> {
 public:
  struct Key {
    c10::StorageImpl* storage = nullptr;
    ByteRange range;
    Keeps keeps = Keeps::Nothing;
    /// A sample while the storage has our materializer. Otherwise a hash, if the host has one.
    uint64_t digest = 0;

    auto operator<=>(const Key&) const = default;
  };
  using Table = std::map<Key, Contents*>;

  /// The contents that later watches can share.
  struct Registry {
    std::mutex mutex;
    Table armed;
    Table hashed;
    int64_t bytes_copied = 0;
    torch::Library kernels{torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__};
    std::set<c10::DeviceType> devices_with_kernels;

    void add_kernels(ir::Device device) {
      if (devices_with_kernels.insert(device.type).second) {
        kernels.impl("_lazy_clone", torch::dispatch(runtime::dispatch_key_of(device), lazy_clone));
      }
    }

    bool arms(c10::StorageImpl* storage) const {
      const auto first = armed.lower_bound({.storage = storage});
      return first != armed.end() && first->first.storage == storage;
    }
  };

  /// Never freed, since a graph may be destroyed while the process exits.
  static Registry& registry() {
    static Registry* const instance = [] {
      const auto unlock = [] { registry().mutex.unlock(); };
      pthread_atfork([] { registry().mutex.lock(); }, unlock, unlock);
      return new Registry;
    }();
    return *instance;
  }

  /// The registry must be locked.
  static bool can_arm(const c10::Storage& storage) {
    c10::StorageImpl* impl = storage.unsafeGetStorageImpl();
    return has_materializer(*impl) ? registry().arms(impl)
                                   : materializers_work() && !is_shared_with_host(storage);
  }

  static std::shared_ptr<const Contents> of(const c10::Storage& storage, ByteRange range,
                                            Keeps keeps) {
    c10::StorageImpl* impl = storage.unsafeGetStorageImpl();
    const bool is_private = storage.resizable() || !is_shared_with_processes(storage);
    // To put a copy back would undo what other processes write meanwhile.
    keeps = is_private ? keeps : std::min(keeps, Keeps::Hash);
    const ByteSpan bytes = bytes_in(*impl, range);

    Registry& all = registry();
    const std::scoped_lock lock(all.mutex);
    const bool arms = can_arm(storage);
    const Checksum checksum = arms ? Checksum() : Checksum(bytes);
    const Key key{impl, range, keeps, arms ? sample_of(bytes) : checksum.on_host().value_or(0)};
    Table& table = arms ? all.armed : all.hashed;
    const auto known = arms || checksum.on_host() ? table.find(key) : table.end();
    std::shared_ptr<Contents> contents =
        known == table.end() ? nullptr : known->second->weak_from_this().lock();
    if (contents) {
      return contents;
    }
    contents = std::make_shared<Contents>(storage, key, is_private);
    table.insert_or_assign(key, contents.get());
    if (!arms) {
      contents->checksum_ = checksum;
      contents->evidence_ = contents->try_to_copy(bytes) ? Evidence::Copy : Evidence::Hash;
    } else if (!has_materializer(*impl)) {
      all.add_kernels(bytes.device);
      set_materializer(*impl, before_write);
    }
    return contents;
  }

  Contents(const c10::Storage& storage, const Key& key, bool is_private)
      : key_(key), storage_(storage.getWeakStorageImpl()), is_private_(is_private) {}
  Contents(const Contents&) = delete;
  Contents& operator=(const Contents&) = delete;
  ~Contents() {
    Registry& all = registry();
    const std::scoped_lock lock(all.mutex);
    all.bytes_copied -= copy_.bytes().size;
    const bool is_armed = evidence_ == Evidence::Untouched;
    Table& table = is_armed ? all.armed : all.hashed;
    if (const auto found = table.find(key_); found != table.end() && found->second == this) {
      table.erase(found);
      if (is_armed && !all.arms(key_.storage)) {
        clear_materializer(*key_.storage);
      }
    }
  }

  c10::Storage storage() const { return {storage_.lock()}; }
  bool is_on(const c10::Storage& other) const {
    return other.unsafeGetStorageImpl() == key_.storage;
  }
  ByteRange range() const { return key_.range; }
  bool is_exposed() const { return is_private_ && evidence_ != Evidence::Untouched; }

  const ByteCopy* copy() const { return evidence_ == Evidence::Copy ? &copy_ : nullptr; }

  bool has_changed() const {
    const Evidence evidence = evidence_;
    const auto storage = storage_.lock();
    if (!storage || evidence == Evidence::None) {
      return evidence == Evidence::None;
    }
    const ByteSpan bytes = bytes_in(*storage, key_.range);
    if (evidence == Evidence::Copy) {
      return !same_bytes(bytes, copy_.bytes());
    }
    return evidence == Evidence::Hash ? Checksum(bytes) != checksum_
                                      : sample_of(bytes) != key_.digest;
  }

 private:
  /// What there is to compare with. In the first and the last case, that is the key's sample.
  enum class Evidence : uint8_t { Untouched, None, Hash, Copy, Sample };

  /// A storage has one materializer, and copy-on-write needs it.
  static at::Tensor lazy_clone(const at::Tensor& tensor) {
    c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    if (std::unique_lock lock(registry().mutex); registry().arms(storage)) {
      lock.unlock();
      storage->mutable_data();
    }
    return at::native::_lazy_clone(tensor);
  }

  /// torch takes the materializer off when this returns.
  static void before_write(c10::StorageImpl* storage) {
    // This may need the GIL, so it comes before the lock.
    const c10::Storage held(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
    Registry& all = registry();
    const std::scoped_lock lock(all.mutex);
    auto next = all.armed.lower_bound({.storage = storage});
    for (; next != all.armed.end() && next->first.storage == storage;
         next = all.armed.erase(next)) {
      next->second->preserve(held);
    }
  }

  void preserve(const c10::Storage& storage) {
    if (key_.keeps == Keeps::Nothing) {
      evidence_ = Evidence::None;
      return;
    }
    held_ = storage;
    // It is too late if the storage was emptied to save memory, and is now being filled again.
    const ByteSpan bytes = bytes_in(*key_.storage, key_.range);
    if (sample_of(bytes) != key_.digest) {
      evidence_ = Evidence::Sample;
    } else if (try_to_copy(bytes)) {
      evidence_ = Evidence::Copy;
    } else {
      checksum_ = Checksum(bytes);
      evidence_ = Evidence::Hash;
    }
  }

  bool try_to_copy(ByteSpan bytes) {
    int64_t& total = registry().bytes_copied;
    if (key_.keeps == Keeps::Copy && total + bytes.size <= kMostBytesCopied) {
      copy_ = ByteCopy(bytes);
      total += bytes.size;
    }
    return copy_.bytes().size > 0;
  }

  const Key key_;
  const c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  const bool is_private_;
  /// The members below are final once this has left `Untouched`.
  std::atomic<Evidence> evidence_ = Evidence::Untouched;
  c10::Storage held_;
  Checksum checksum_;
  ByteCopy copy_;
};

MemoryWatch::MemoryWatch(const c10::Storage& storage, ByteRange range, Keeps keeps)
    : contents_(Contents::of(storage, range, keeps)) {}

bool MemoryWatch::must_hash(const c10::Storage& storage) {
  if (storage.resizable() && materializers_work()) {
    return false;
  }
  const std::scoped_lock lock(Contents::registry().mutex);
  return !Contents::can_arm(storage);
}

void MemoryWatch::weaken() {
  if (const c10::Storage watched = storage()) {
    had_changed_ = had_changed_ || (is_exposed() && has_changed());
    contents_ = Contents::of(watched, range(), Keeps::Nothing);
  }
}

bool MemoryWatch::is_on(const c10::Storage& storage) const { return contents_->is_on(storage); }
c10::Storage MemoryWatch::storage() const { return contents_->storage(); }
ByteRange MemoryWatch::range() const { return contents_->range(); }
bool MemoryWatch::is_exposed() const { return contents_->is_exposed(); }
bool MemoryWatch::has_changed() const { return had_changed_ || contents_->has_changed(); }
const ByteCopy* MemoryWatch::copy() const { return contents_->copy(); }

}  // namespace stoker::capture
