#include <stoker/backend.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "cpu/backend.h"
#include "reference/backend.h"
#include "support/check.h"

namespace stoker {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, BackendFactory> factories{
      {"cpu", cpu::make_backend},
      {"reference", reference::make_backend},
  };
};

/// Made on first use, since a backend may register itself from a static initialiser.
Registry& registry() {
  static Registry instance;
  return instance;
}

BackendFactory factory_named(const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  const auto& factories = registry().factories;
  if (const auto found = factories.find(name); found != factories.end()) {
    return found->second;
  }
  std::string known;
  for (const auto& entry : factories) {
    known += concat(known.empty() ? "'" : ", '", entry.first, "'");
  }
  throw std::invalid_argument(concat("backend must be one of ", known, ", not '", name, "'"));
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): it is moved into the registry.
void register_backend(const std::string& name, BackendFactory factory) {
  if (!factory) {
    throw std::invalid_argument(concat("register_backend: the factory for '", name, "' is empty"));
  }
  const std::scoped_lock lock(registry().mutex);
  if (!registry().factories.try_emplace(name, std::move(factory)).second) {
    throw std::invalid_argument(concat("register_backend: the name '", name, "' is taken"));
  }
}

std::unique_ptr<Backend> make_backend(const std::string& name) {
  std::unique_ptr<Backend> backend = factory_named(name)();
  if (!backend) {
    throw std::invalid_argument(concat("the factory of the backend '", name, "' returned null"));
  }
  return backend;
}

}  // namespace stoker
