// The Python API of compiled autograd.

#include "engine/graph_walk.h"
#include "python/bindings/bindings.h"
#include "python/cpython/frame.h"
#include "python/host/backward_engine.h"

namespace stoker::python {
namespace {

using compiled_autograd::Scope;

std::shared_ptr<Scope> make_scope(const py::kwargs& given) {
  const DynamoPause pause;
  static const py::handle complete = imported("stoker._compile", "complete_options");
  return make_backward_scope(settings_of(complete(given, "stoker.compiled_autograd")));
}

}  // namespace

void bind_compiled_autograd(py::module_& module) {
  py::class_<Scope, std::shared_ptr<Scope>>(
      module, "compiled_autograd",
      "Inside this context manager, the backward passes that the thread starts are compiled, "
      "whatever built their graphs. It takes the options of stoker.compile. Programs are cached by "
      "the graph's structure and outlive the scope.")
      .def(py::init(&make_scope))
      .def("__enter__",
           [](const std::shared_ptr<Scope>& scope) {
             enter_backward_scope(*scope);
             return scope;
           })
      .def("__exit__",
           [](Scope& scope, const py::args& /*exception*/) {
             TORCH_CHECK(leave_backward_scope(scope),
                         "stoker.compiled_autograd: this thread is not in the scope");
           })
      .def("explain", &Scope::explain, py::kw_only(), py::arg("kernels") = false,
           "The programs that this scope used, why each was made, and what ran between them.")
      .def("graph", &Scope::graph, py::arg("stage") = "optimized",
           "The IR of each program of the latest backward pass, at one stage of compilation.")
      .def("stats", &Scope::stats, "The counters of this scope's backward passes.");
  module.def("is_running_a_node",
             [] { return engine::current_node() != torch::autograd::get_current_node().get(); });
}

}  // namespace stoker::python
