// Replaces PyTorch's default engine.

#include "engine/stand_in.h"

#include <torch/csrc/autograd/engine.h>

#include <array>
#include <atomic>
#include <mutex>

namespace stoker::engine {
namespace {

using torch::autograd::Engine;

/// It runs no task of its own.
struct StandInEngine final : EngineProxy {
  static StandInEngine& instance() {
    // Never destroyed: another thread may have been handed it just before it was released.
    static StandInEngine& engine = *new StandInEngine();
    return engine;
  }

  Engine& subject() override { return *real; }

  variable_list run(const BackwardRequest& request) override {
    for (const StandIn::Handler handler : handlers) {
      if (auto results = handler != nullptr ? handler(request) : std::nullopt) {
        return *std::move(results);
      }
    }
    return run_on_real_engine(request);
  }

  std::array<std::atomic<StandIn::Handler>, 2> handlers{};
  std::atomic<Engine*> real = nullptr;
  std::mutex mutex;
  int users = 0;
};

}  // namespace

Engine& real_engine() {
  Engine& engine = Engine::get_default_engine();
  const auto* stand_in = dynamic_cast<StandInEngine*>(&engine);
  return stand_in != nullptr ? *stand_in->real : engine;
}

variable_list run_on_real_engine(const BackwardRequest& request) {
  return request.run_on(real_engine());
}

void StandIn::retain(Client client, Handler handler) {
  StandInEngine& engine = StandInEngine::instance();
  const std::scoped_lock lock(engine.mutex);
  engine.handlers[static_cast<size_t>(client)] = handler;
  if (engine.users++ == 0) {
    engine.real = &Engine::get_default_engine();
    torch::autograd::set_default_engine_stub([]() -> Engine& { return StandInEngine::instance(); });
  }
}

void StandIn::release() {
  StandInEngine& engine = StandInEngine::instance();
  const std::scoped_lock lock(engine.mutex);
  if (--engine.users == 0) {
    torch::autograd::set_default_engine_stub(
        []() -> Engine& { return *StandInEngine::instance().real; });
  }
}

}  // namespace stoker::engine
