// None of this is written in Python, so Dynamo finds no frame to trace.

#include "python/host/backward_engine.h"

#include <stoker/errors.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/python_anomaly_mode.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <array>
#include <optional>
#include <string_view>

#include "capture/recording.h"
#include "compiled_autograd/scope.h"
#include "engine/graph_walk.h"
#include "python/cpython/frame.h"
#include "python/cpython/objects.h"
#include "python/snapshot/source.h"
#include "support/check.h"
#include "support/torch_version.h"

namespace stoker::python {
namespace {

using compiled_autograd::Scope;
using engine::Edge;

class PythonHost final : public compiled_autograd::BackwardHost {
 public:
  void locked(c10::function_ref<void()> work) const override {
    const py::gil_scoped_acquire gil;
    work();
  }

  capture::Location forward_line(torch::autograd::AnomalyMetadata& stack) const override {
    using torch::autograd::PyAnomalyMetadata;
    // torch does not export the class, so only its name can be compared.
    if (!std::string_view(typeid(stack).name()).ends_with("PyAnomalyMetadataE")) {
      return {};
    }
    const py::gil_scoped_acquire gil;
    const DynamoPause pause;
    const py::handle stored = PyDict_GetItemString(static_cast<PyAnomalyMetadata&>(stack).dict(),
                                                   PyAnomalyMetadata::ANOMALY_TRACE_KEY);
    const py::object frames_in = py::module_::import("stoker._stack").attr("frames_in");
    const py::list frames = frames_in(stored ? py::str().attr("join")(stored) : py::str());
    if (frames.empty()) {
      return {};
    }
    const py::object innermost = frames[frames.size() - 1];
    return {innermost.attr("file").cast<std::string>(), innermost.attr("line").cast<int>()};
  }

  void warn(const capture::Location& where, const std::string& message) const override {
    const py::gil_scoped_acquire gil;
    const DynamoPause pause;
    static PyObject* const category = imported("stoker._C", "EagerWarning");
    const capture::Location line = where.file.empty() ? running_line() : where;
    check(PyErr_WarnExplicit(category, message.c_str(), line.file.c_str(), line.line, nullptr,
                             nullptr));
  }
};

const at::Tensor* plain_tensor(py::handle object) {
  if (!THPVariable_Check(object.ptr())) {
    return nullptr;
  }
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  return tensor.key_set().has(c10::DispatchKey::Batched) ? nullptr : &tensor;
}

/// Of a tensor or a `GradientEdge`. Invalid for anything that the engine would reject.
Edge edge_of(py::handle object) {
  if (const at::Tensor* tensor = plain_tensor(object)) {
    return tensor->requires_grad() ? torch::autograd::impl::gradient_edge(*tensor) : Edge();
  }
  if (!py::isinstance(object, THPGradientEdgeClass)) {
    return {};
  }
  const py::object node = object.attr("node");
  const auto input = object.attr("output_nr").cast<uint32_t>();
  if (THPFunction_Check(node.ptr())) {
    return {node_of_context(*reinterpret_cast<THPFunction*>(node.ptr())), input};
  }
  if (torch::autograd::THPCppFunction_Check(node.ptr())) {
    return {reinterpret_cast<torch::autograd::THPCppFunction*>(node.ptr())->cdata, input};
  }
  return {};
}

/// The arguments of the engine's `run_backward`.
struct BackwardCall {
  BackwardRequest request;
  bool allow_unused = false;
};

/// None for a call that is left to the engine: one that it would reject with an error of its own,
/// or that asks for its check on sums.
std::optional<BackwardCall> parse(PyObject* arguments, PyObject* keywords) {
  static std::array<const char*, 9> names = {
      "tensors", "grad_tensors",      "keep_graph",      "create_graph",
      "inputs",  "allow_unreachable", "accumulate_grad", "disallow_implicit_grad_accumulation",
      nullptr};
  PyObject* roots = nullptr;
  PyObject* gradients = nullptr;
  PyObject* inputs = nullptr;
  int keep = 0;
  int create = 0;
  int allow_unused = 0;
  int accumulate = 0;
  int forbids_sums = 0;
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the C API's signature
  if (PyArg_ParseTupleAndKeywords(arguments, keywords, "O!O!ii|O!iip",
                                  const_cast<char**>(names.data()), &PyTuple_Type, &roots,
                                  &PyTuple_Type, &gradients, &keep, &create, &PyTuple_Type, &inputs,
                                  &allow_unused, &accumulate, &forbids_sums) == 0 ||
      forbids_sums != 0) {
    PyErr_Clear();
    return std::nullopt;
  }

  BackwardRequest request{
      .keep_graph = keep != 0, .create_graph = create != 0, .accumulate = accumulate != 0};
  for (const py::handle root : py::handle(roots)) {
    if (!request.roots.emplace_back(edge_of(root)).is_valid()) {
      return std::nullopt;
    }
  }
  for (const py::handle gradient : py::handle(gradients)) {
    const at::Tensor* tensor = plain_tensor(gradient);
    if (tensor == nullptr) {
      return std::nullopt;
    }
    request.gradients.push_back(*tensor);
  }
  for (const py::handle input :
       inputs != nullptr ? py::reinterpret_borrow<py::tuple>(inputs) : py::tuple()) {
    if (!request.outputs.emplace_back(edge_of(input)).is_valid()) {
      return std::nullopt;
    }
    if (const at::Tensor* tensor = plain_tensor(input); tensor != nullptr && request.accumulate) {
      tensor->retain_grad();
    }
  }
  if (request.roots.size() != request.gradients.size() ||
      (!request.accumulate && request.outputs.empty())) {
    return std::nullopt;
  }
  return BackwardCall{std::move(request), allow_unused != 0};
}

/// PyTorch's own compiled autograd takes every graph that reaches the engine, and could not take
/// ours.
bool is_torch_compiling_backward() {
  static PyObject* const name = intern("torch._dynamo.compiled_autograd");
  const py::handle module = PyDict_GetItem(PyImport_GetModuleDict(), name);
  return module && py::getattr(module, "compiled_autograd_enabled", py::none()).ptr() == Py_True;
}

py::object run_compiled(Scope& scope, BackwardCall call) {
  const bool accumulate = call.request.accumulate;
  engine::variable_list gradients;
  {
    const py::gil_scoped_release released;
    gradients = scope.execute(std::move(call.request));
  }
  if (accumulate) {
    return py::none();
  }
  py::tuple results(gradients.size());
  for (size_t i = 0; i < gradients.size(); ++i) {
    TORCH_CHECK(call.allow_unused || gradients[i].defined(), unused_input_name(i),
                " appears to not have been used in the graph. Set allow_unused=True if this is the "
                "desired behavior.");
    results[i] = checked(THPVariable_Wrap(gradients[i]));
  }
  return results;
}

PyObject* run_backward(PyObject* /*self*/, PyObject* arguments, PyObject* keywords);

/// Stands in for `Variable._execution_engine` for as long as any thread has a scope. The GIL guards
/// it, and it is never destroyed.
class StandIn {
 public:
  static StandIn& instance() {
    static StandIn& stand_in = *new StandIn();
    return stand_in;
  }

  // A scope inside a recording has nothing to do, and must leave the watched state alone.
  void retain() {
    if (!capture::is_recording() && scopes_++ == 0) {
      real_ = variable_.attr(kAttribute);
      variable_.attr(kAttribute) = engine_;
      real_current_node_ = bindings_.attr(kCurrentNode);
      bindings_.attr(kCurrentNode) = current_node_;
    }
  }

  void release() {
    if (capture::is_recording() || scopes_ == 0) {
      return;
    }
    if (--scopes_ == 0) {
      variable_.attr(kAttribute) = real_;
      bindings_.attr(kCurrentNode) = real_current_node_;
    }
  }

  const py::object& real() const { return real_; }

 private:
  static constexpr const char* kAttribute = "_execution_engine";
  /// The engine's own node is the one for the whole pass.
  static constexpr const char* kCurrentNode = "_current_autograd_node";

  static py::object make_current_node() {
    static PyMethodDef method = {kCurrentNode,
                                 [](PyObject* /*self*/, PyObject* /*none*/) {
                                   engine::Node* node = engine::current_node();
                                   return node == nullptr
                                              ? Py_NewRef(Py_None)
                                              : torch::autograd::functionToPyObject(node->getptr());
                                 },
                                 METH_NOARGS, nullptr};
    return checked(PyCFunction_NewEx(&method, nullptr, py::str("torch._C").ptr()));
  }

  static py::object make_engine() {
    static PyMethodDef method = {
        "run_backward", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run_backward)),
        METH_VARARGS | METH_KEYWORDS, nullptr};
    const py::str module("stoker._C");
    const py::dict members(
        py::arg("__module__") = module, py::arg("__slots__") = py::tuple(),
        py::arg("run_backward") = checked(PyCFunction_NewEx(&method, nullptr, module.ptr())));
    const py::tuple bases = py::make_tuple(py::handle(imported("torch._C", "_ImperativeEngine")));
    return py::handle(as_object(&PyType_Type))("CompilingEngine", bases, members)();
  }

  py::handle variable_ = imported("torch.autograd", "Variable");
  py::object engine_ = make_engine();
  py::object real_;
  py::object bindings_ = py::module_::import("torch._C");
  py::object current_node_ = make_current_node();
  py::object real_current_node_;
  int scopes_ = 0;
};

PyObject* run_backward(PyObject* /*self*/, PyObject* arguments, PyObject* keywords) {
  HANDLE_TH_ERRORS
  try {
    if (const auto scope = Scope::current(); scope && !is_torch_compiling_backward()) {
      if (std::optional<BackwardCall> call = parse(arguments, keywords)) {
        return run_compiled(*scope, std::move(*call)).release().ptr();
      }
    }
    const py::object real = StandIn::instance().real().attr("run_backward");
    return PyObject_Call(real.ptr(), arguments, keywords);
  } catch (const Unsupported& refusal) {
    static PyObject* const type = imported("stoker._C", "Unsupported");
    PyErr_SetString(type, refusal.what());
    return nullptr;
  }
  END_HANDLE_TH_ERRORS
}

}  // namespace

std::shared_ptr<Scope> make_backward_scope(const driver::Settings& settings) {
  static const PythonHost host;
  return std::make_shared<Scope>(settings, host);
}

void enter_backward_scope(Scope& scope) {
  StandIn::instance().retain();
  scope.enter();
}

bool leave_backward_scope(Scope& scope) {
  const bool was_entered = scope.leave();
  if (was_entered) {
    const py::error_scope pending;
    StandIn::instance().release();
  }
  return was_entered;
}

}  // namespace stoker::python
