// The C++ front end. See Note [Taking over a backward pass].

#include <stoker/compiled_autograd.h>

#include "capture/dispatch.h"
#include "compiled_autograd/scope.h"

namespace stoker {
namespace {

/// A pass inside a deferred call is a part of that.
std::optional<engine::variable_list> run_in_scope(const BackwardRequest& request) {
  const auto scope = compiled_autograd::Scope::current();
  const bool takes_it = scope && !request.forbids_sums && !capture::Diversion::is_on();
  return takes_it ? std::optional(scope->execute(request)) : std::nullopt;
}

std::shared_ptr<compiled_autograd::Scope> make_scope(const CompiledAutograd::Options& options) {
  static const compiled_autograd::BackwardHost host;
  return std::make_shared<compiled_autograd::Scope>(
      driver::Settings{
          .fullgraph = options.fullgraph, .rng = options.rng, .backend = options.backend},
      host);
}

}  // namespace

CompiledAutograd::CompiledAutograd() : CompiledAutograd(Options()) {}

CompiledAutograd::CompiledAutograd(const Options& options) : scope_(make_scope(options)) {
  scope_->enter();
  engine::StandIn::retain(engine::StandIn::Client::CompiledAutograd, run_in_scope);
}

CompiledAutograd::~CompiledAutograd() {
  engine::StandIn::release();
  scope_->leave();
}

std::string CompiledAutograd::explain(bool kernels) const { return scope_->explain(kernels); }

std::string CompiledAutograd::graph(std::string_view stage) const { return scope_->graph(stage); }

Stats CompiledAutograd::stats() const { return scope_->stats(); }

}  // namespace stoker
