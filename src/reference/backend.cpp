#include "reference/backend.h"

#include <utility>

#include "runtime/interpreter.h"

namespace stoker::reference {
namespace {

class ReferenceBackend final : public Backend {
 public:
  std::unique_ptr<Executable> compile(std::shared_ptr<const ir::Graph> graph) override {
    return runtime::make_interpreter(std::move(graph));
  }
  bool takes_symbols() const override { return true; }
};

}  // namespace

std::unique_ptr<Backend> make_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace stoker::reference
