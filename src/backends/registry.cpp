#include <stoker/backend.h>

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "backends/router.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "reference/backend.h"
#include "runtime/devices.h"
#include "support/check.h"

namespace stoker {
namespace {

struct Registration {
  std::string name;
  BackendFactory factory;
  /// None for a backend that serves any.
  std::optional<c10::DeviceType> device;
  bool is_opt_in = false;

  std::unique_ptr<Backend> make() const {
    std::unique_ptr<Backend> backend = factory();
    if (!backend) {
      throw std::invalid_argument(concat("the factory of the backend '", name, "' returned null"));
    }
    return backend;
  }
};

struct Registry {
  std::mutex mutex;
  /// The first for a device is its default, unless that is opt-in.
  std::vector<Registration> entries{
      {"cpu", cpu::make_backend, c10::kCPU},
      {"auto", cpu::make_backend, c10::kCPU},
      {"cuda", cuda::make_backend, c10::kCUDA, /*is_opt_in=*/true},
      {"reference", reference::make_backend},
  };
};

/// Made on first use, since a backend may register itself from a static initialiser.
Registry& registry() {
  static Registry instance;
  return instance;
}

Registration registration_named(const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  const auto& entries = registry().entries;
  if (const auto found = std::ranges::find(entries, name, &Registration::name);
      found != entries.end()) {
    return *found;
  }
  std::vector<std::string> names;
  for (const Registration& entry : entries) {
    names.push_back(concat("'", entry.name, "'"));
  }
  std::ranges::sort(names);
  throw std::invalid_argument(
      concat("backend must be one of ", c10::Join(", ", names), ", not '", name, "'"));
}

Registration default_registration(ir::Device device) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = std::ranges::find(registry().entries, device.type, &Registration::device);
  if (found == registry().entries.end()) {
    throw Unsupported(concat("no backend is registered for ", c10::Device(device)));
  }
  if (found->is_opt_in) {
    throw Unsupported(
        concat(c10::Device(device), " is compiled for only with backend=\"", found->name, '"'));
  }
  return *found;
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): it is moved into the registry.
void register_backend(const std::string& name, BackendFactory factory, c10::DeviceType device) {
  if (!factory) {
    throw std::invalid_argument(concat("register_backend: the factory for '", name, "' is empty"));
  }
  const std::scoped_lock lock(registry().mutex);
  auto& entries = registry().entries;
  if (std::ranges::count(entries, name, &Registration::name) > 0) {
    throw std::invalid_argument(concat("register_backend: the name '", name, "' is taken"));
  }
  entries.push_back({name, std::move(factory), device});
  runtime::note_backend(device);
}

std::unique_ptr<Backend> make_backend(const std::string& name) {
  const Registration named = registration_named(name);
  if (named.is_opt_in || !named.device) {
    runtime::note_backend(c10::kCUDA);
  }
  if (!named.device) {
    return named.make();
  }
  return backends::make_router(
      [named](ir::Device device) {
        return (device.type == named.device ? named : default_registration(device)).make();
      },
      *named.device);
}

}  // namespace stoker
