#include "backends/router.h"

#include <stoker/backend_tools.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "backends/segmented.h"
#include "backends/specializer.h"
#include "passes/split_by_device.h"
#include "reference/backend.h"

namespace stoker::backends {
namespace {

class Router final : public Backend {
 public:
  Router(std::function<std::unique_ptr<Backend>(ir::Device)> make, c10::DeviceType home)
      : make_(std::move(make)), home_(home) {
    backend_for(ir::Device::Cpu);
  }

  std::unique_ptr<Executable> compile(std::shared_ptr<const ir::Graph> graph) override {
    if (passes::is_on_cpu(*graph)) {
      return backend_for(ir::Device::Cpu).compile(std::move(graph));
    }
    return std::make_unique<SegmentedExecutable>(
        passes::split_by_device(*graph),
        [this](const passes::Segment& segment) -> Backend& { return backend_for(segment.device); });
  }

  bool takes_symbols() const override {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(backends_, [&](const Entry& e) { return e.first.type == home_; }) &&
           std::ranges::all_of(backends_, [](const Entry& e) { return e.second->takes_symbols(); });
  }

  void release_memory() override {
    const std::scoped_lock lock(mutex_);
    for (const auto& [device, backend] : backends_) {
      backend->release_memory();
    }
  }

 private:
  using Entry = std::pair<ir::Device, std::unique_ptr<Backend>>;

  Backend& backend_for(ir::Device device) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(backends_, device, &Entry::first);
    return found != backends_.end()
               ? *found->second
               : *backends_.emplace_back(device, with_specialization(make_(device))).second;
  }

  std::function<std::unique_ptr<Backend>(ir::Device)> make_;
  c10::DeviceType home_;
  mutable std::mutex mutex_;
  std::vector<Entry> backends_;
};

class WithFallback final : public Backend {
 public:
  WithFallback(std::unique_ptr<Backend> partial, passes::Supports supports)
      : partial_(std::move(partial)), supports_(std::move(supports)) {}

  std::unique_ptr<Executable> compile(std::shared_ptr<const ir::Graph> graph) override {
    return std::make_unique<SegmentedExecutable>(
        passes::split_by_support(*graph, supports_),
        [this](const passes::Segment& segment) -> Backend& {
          return segment.is_fallback ? *reference_ : *partial_;
        });
  }

  bool takes_symbols() const override { return partial_->takes_symbols(); }
  void release_memory() override { partial_->release_memory(); }

 private:
  std::unique_ptr<Backend> partial_;
  passes::Supports supports_;
  std::unique_ptr<Backend> reference_ = reference::make_backend();
};

}  // namespace

std::unique_ptr<Backend> make_router(std::function<std::unique_ptr<Backend>(ir::Device)> make,
                                     c10::DeviceType home) {
  return std::make_unique<Router>(std::move(make), home);
}

}  // namespace stoker::backends

std::unique_ptr<stoker::Backend> stoker::with_fallback(std::unique_ptr<Backend> partial,
                                                       passes::Supports supports) {
  return std::make_unique<backends::WithFallback>(std::move(partial), std::move(supports));
}
