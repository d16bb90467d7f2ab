#include <stoker/stoker.h>

#include <algorithm>
#include <stdexcept>

#include "api/host.h"
#include "api/stock_steps.h"
#include "deferral/host_access.h"
#include "support/check.h"
#include "support/thread_end.h"

namespace stoker::detail {
namespace {

void check_lists(const Options& options) {
  for (size_t i = 0; i < options.modules.size(); ++i) {
    if (options.modules[i].pointer == nullptr) {
      throw std::invalid_argument(concat("stoker::compile: modules[", i, "] is null"));
    }
  }
  for (size_t i = 0; i < options.optimizers.size(); ++i) {
    torch::optim::Optimizer* optimizer = options.optimizers[i];
    if (optimizer == nullptr || std::ranges::count(options.optimizers, optimizer) > 1) {
      throw std::invalid_argument(concat("stoker::compile: optimizers[", i, "] is ",
                                         optimizer == nullptr ? "null" : "listed twice"));
    }
  }
}

}  // namespace

PointerWatch::PointerWatch() { deferral::watch_host_accesses(); }

CompiledBase::CompiledBase(Options options, Rerun rerun, const std::source_location& where) {
  check_lists(options);
  api::redirect_stock_steps();
  driver::Settings settings{.name = "the compiled function",
                            .fullgraph = options.fullgraph,
                            .rng = options.rng,
                            .memory_budget = options.memory_budget,
                            .backend = options.backend};
  capture::Location location{where.file_name(), static_cast<int>(where.line())};
  host_ = options.pure ? api::make_pure_host(std::move(options), std::move(settings),
                                             std::move(location), std::move(rerun))
                       : api::make_deferring_host(std::move(options), std::move(settings),
                                                  std::move(location));
}

void CompiledBase::call(Invocation& invocation) const {
  is_thread_ending() ? invocation.run() : host_->call(invocation);
}

std::string CompiledBase::explain(bool kernels) const {
  return host_->function().explain({.kernels = kernels});
}
std::string CompiledBase::graph(std::string_view stage) const {
  return host_->function().graph(stage);
}
void CompiledBase::report(const std::string& path) const { host_->function().report(path); }
Stats CompiledBase::stats() const { return host_->function().stats(); }
void CompiledBase::export_to(const std::filesystem::path& path) const { host_->export_to(path); }

}  // namespace stoker::detail
