#include "deferral/exposure.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "capture/memory_watch.h"
#include "support/redact.h"
#include "support/redirect.h"

namespace stoker::deferral {
namespace {

using Code = std::vector<std::span<const std::byte>>;

// What the hooks use is never freed, since they last beyond `main`.
std::atomic<const Code*> library_code = nullptr;

/// Whether a loaded file is torch's or stoker's, whose code keeps no pointer.
bool is_library(std::string_view file) {
  constexpr std::array kPrefixes{"libtorch.",     "libtorch_cpu.", "libtorch_cuda",
                                 "libtorch_hip.", "libtorch_xpu",  "libtorch_python.",
                                 "libc10",        "libstoker.",    "libstoker_asan."};
  return std::ranges::any_of(kPrefixes,
                             [&](const char* prefix) { return file.starts_with(prefix); });
}

bool holds(const Code& code, const void* address) {
  return std::ranges::any_of(code, [&](std::span<const std::byte> part) {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(part.data()) <
           part.size();
  });
}

/// The library that frees a device's memory has its kernels too.
const Code& kernels_for(const c10::StorageImpl& storage) {
  static std::array<std::once_flag, c10::COMPILE_TIME_MAX_DEVICE_TYPES> found;
  static std::array<const Code*, c10::COMPILE_TIME_MAX_DEVICE_TYPES> kernels;
  const auto type = static_cast<size_t>(storage.device_type());
  std::call_once(found[type], [&] {
    Dl_info owner{.dli_fname = ""};
    dladdr(reinterpret_cast<void*>(storage.data_ptr().get_deleter()), &owner);
    kernels[type] = new Code(
        code_of([&](std::string_view file) { return file == file_name(owner.dli_fname); }));
  });
  return *kernels[type];
}

class ExposedOnDevices {
 public:
  static ExposedOnDevices& instance() {
    static ExposedOnDevices& exposed = *new ExposedOnDevices;
    return exposed;
  }

  void add(c10::StorageImpl& storage) {
    const std::scoped_lock lock(mutex_);
    storages_.try_emplace(&storage, c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
    if (storages_.size() > 2 * alive_) {
      std::erase_if(storages_, [](const auto& entry) { return entry.second.expired(); });
      alive_ = storages_.size();
    }
  }

  bool contains(const c10::StorageImpl& storage) {
    if (alive_ == 0) {
      return false;
    }
    const std::scoped_lock lock(mutex_);
    return storages_.contains(&storage);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  /// When they were last counted.
  std::atomic<size_t> alive_ = 0;
};

bool is_lent(const c10::StorageImpl& storage) {
  return !storage.resizable() && capture::is_borrowed(storage.data_ptr());
}

}  // namespace

void find_libraries() {
  static auto& all = *new std::deque<Code>;
  if (Code code = code_of(is_library); all.empty() || code.size() != all.back().size()) {
    library_code = &all.emplace_back(std::move(code));
  }
}

bool is_in_library(const void* address) {
  return holds(*library_code.load(std::memory_order_acquire), address);
}

void note_access(c10::StorageImpl& storage, const void* caller) {
  // On the CPU this flag means nothing, and it costs less than a table.
  if (storage.device_type() == c10::kCPU) {
    if (!storage.received_cuda()) {
      storage.set_received_cuda(true);
    }
  } else if (storage.data_ptr().get() != nullptr && !is_lent(storage) &&
             !holds(kernels_for(storage), caller)) {
    ExposedOnDevices::instance().add(storage);
  }
}

bool is_exposed(c10::StorageImpl& storage) {
  return is_lent(storage) ||
         (storage.device_type() == c10::kCPU ? storage.received_cuda()
                                             : ExposedOnDevices::instance().contains(storage));
}

}  // namespace stoker::deferral
