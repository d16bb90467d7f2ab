// This file relies on a private interface of PyTorch. The `step` of every stock optimizer asks
// `self._init_group(group, parameters, ...)` to make missing state and to fill some lists, and
// hands those lists to a function that updates what they hold. Our `_init_group` does the update
// itself and leaves the lists empty, so that all the rest of `step`, and whatever wraps it, runs as
// usual.

#include "python/optim/optimizers.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <deque>
#include <unordered_map>
#include <utility>

#include "capture/recording.h"
#include "python/guards/swap_tensors.h"
#include "python/optim/optimizer_guard.h"
#include "python/optim/stock_step.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"

namespace stoker::python {
namespace {

constexpr const char* substituted_method = "_init_group";

/// A method of torch.optim that the optimizer guard covers.
struct StockMethod {
  enum class Role { step, init_group, zero_grad, check };

  Role role;
  py::object function;
  /// For the methods of one optimizer.
  std::shared_ptr<const StockStep> step;
};

/// A method under its decorators, or null if someone has put their own in its place.
py::object stock_function(const py::module_& module, const std::string& type, const char* method) {
  py::object function = py::getattr(module.attr(type.c_str()), method, py::none());
  while (py::hasattr(function, "__wrapped__")) {
    function = function.attr("__wrapped__");
  }
  const bool is_stock = PyFunction_Check(function.ptr()) &&
                        PyFunction_GetGlobals(function.ptr()) == PyModule_GetDict(module.ptr());
  return is_stock ? function : py::object();
}

/// By code object.
std::unordered_map<PyObject*, StockMethod> find_stock_methods() {
  using enum StockMethod::Role;
  std::unordered_map<PyObject*, StockMethod> methods;
  const auto add = [&](const StockMethod& method) {
    if (method.function) {
      methods.emplace(Py_NewRef(PyFunction_GET_CODE(method.function.ptr())), method);
    }
  };
  const py::module_ base = py::module_::import("torch.optim.optimizer");
  add({zero_grad, stock_function(base, "Optimizer", "zero_grad")});
  add({check, stock_function(base, "Optimizer", "_accelerator_graph_capture_health_check")});
  for (const optim::Rule& rule : optim::rules()) {
    const std::string type(rule.name);
    std::string path = "torch.optim." + type;
    std::ranges::transform(path, path.begin(), [](unsigned char c) { return std::tolower(c); });
    const py::module_ module = py::module_::import(path.c_str());
    if (const py::object function = stock_function(module, type, "step")) {
      const auto stock = std::make_shared<StockStep>(rule, module.attr(type.c_str()), function);
      add({step, function, stock});
      add({init_group, stock_function(module, type, substituted_method), stock});
    }
  }
  return methods;
}

const StockMethod* stock_method(py::handle code) {
  static const auto& methods = *new auto(find_stock_methods());
  const auto found = methods.find(code.ptr());
  return found == methods.end() ? nullptr : &found->second;
}

const StockMethod* stock_method_in(PyFrameObject* frame) {
  return stock_method(
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame))));
}

/// What the options of a group ask for that only the stock code does.
std::optional<std::string> obstacle_in_options(const py::dict& group) {
  const bool is_differentiable =
      c10::GradMode::is_enabled() ||
      (group.contains("differentiable") && py::bool_(py::object(group["differentiable"])));
  return is_differentiable ? std::optional("differentiable=True") : std::nullopt;
}

bool has_sparse_gradient(py::handle optimizer) {
  const auto is_sparse = [](py::handle parameter) {
    return is_tensor(parameter.ptr()) &&
           THPVariable_Unpack(parameter.ptr()).unsafeGetTensorImpl()->grad().is_sparse();
  };
  for (const py::handle group : py::getattr(optimizer, "param_groups", py::tuple())) {
    for (const py::handle parameter : group["params"]) {
      if (is_sparse(parameter)) {
        return true;
      }
    }
  }
  return false;
}

class AllAssumptions final : public OptimizerGuard {
 public:
  explicit AllAssumptions(std::deque<OptimizerAssumptions> optimizers)
      : optimizers_(std::move(optimizers)) {
    std::vector<driver::NamedTensor> state;
    AllAssumptions::list_state(state);
    for (const driver::NamedTensor& named : state) {
      retained_.add(named.tensor);
    }
  }

  std::optional<std::string> first_change() const override {
    for (const OptimizerAssumptions& optimizer : optimizers_) {
      if (auto change = optimizer.first_change()) {
        return change;
      }
    }
    return std::nullopt;
  }

  bool has_same_containers() const override {
    return std::ranges::none_of(optimizers_, [](const OptimizerAssumptions& optimizer) {
      return optimizer.changed_container().has_value();
    });
  }

  void list_state(std::vector<driver::NamedTensor>& state) const override {
    for (const OptimizerAssumptions& optimizer : optimizers_) {
      optimizer.list_state(state);
    }
  }

  int traverse(visitproc visit, void* argument) const override {
    for (const OptimizerAssumptions& optimizer : optimizers_) {
      if (const int status = optimizer.traverse(visit, argument)) {
        return status;
      }
    }
    return 0;
  }

 private:
  std::deque<OptimizerAssumptions> optimizers_;
  RetainedTensors retained_;
};

}  // namespace

class OptimizerScope::Impl {
 public:
  explicit Impl(Reader& reader) : reader_(reader), self_(std::make_shared<Impl*>(this)) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { restore(); }

  bool covers(PyFrameObject* frame) {
    const StockMethod* method = stock_method_in(frame);
    if (method == nullptr) {
      return false;
    }
    const py::object optimizer =
        py::handle(reinterpret_cast<PyObject*>(frame)).attr("f_locals")["self"];
    if (!covers_method(*method, optimizer)) {
      return false;
    }
    reader_.snapshot().adopt(method->function.ptr(), nullptr);
    return true;
  }

  std::unique_ptr<OptimizerGuard> finish() {
    restore();
    // The reader's refusal names the cause better, such as a scheduler that changed the rate.
    if (!reader_.refusal()) {
      for (const OptimizerAssumptions& optimizer : optimizers_) {
        optimizer.finish(reader_.snapshot());
      }
    }
    return optimizers_.empty() ? nullptr : std::make_unique<AllAssumptions>(std::move(optimizers_));
  }

 private:
  bool covers_method(const StockMethod& method, const py::object& optimizer) {
    switch (method.role) {
      case StockMethod::Role::step:
        return substitute(optimizer, *method.step);
      case StockMethod::Role::init_group:
        return making_state_;
      case StockMethod::Role::zero_grad: {
        const OptimizerAssumptions* assumptions = assumptions_of(optimizer);
        return assumptions != nullptr && !assumptions->changed_container();
      }
      case StockMethod::Role::check:
        return is_substituted(optimizer);
    }
    return false;
  }

  /// Guards what `step` looks up on the way to its kernels, since its frame is not traced.
  void guard_lookups(py::handle optimizer, const StockStep& step, py::handle init_group) {
    reader_.snapshot().adopt(optimizer.ptr(), nullptr);
    reader_.get_attribute(optimizer.ptr(), py::str(substituted_method).ptr());
    if (PyMethod_Check(init_group.ptr())) {
      reader_.snapshot().adopt(PyMethod_GET_FUNCTION(init_group.ptr()), nullptr);
    }
    for (const char* attribute : kScalerAttributes) {
      reader_.get_attribute(optimizer.ptr(), py::str(attribute).ptr());
    }
    step.guard_functions(reader_);
  }

  OptimizerAssumptions* assumptions_of(py::handle optimizer) {
    for (OptimizerAssumptions& known : optimizers_) {
      if (known.optimizer().is(optimizer)) {
        return &known;
      }
    }
    auto fresh = OptimizerAssumptions::of(optimizer, optim::optimizer_name(optimizers_.size()));
    return fresh ? &optimizers_.emplace_back(*std::move(fresh)) : nullptr;
  }

  bool is_substituted(py::handle optimizer) const {
    return std::ranges::any_of(substituted_, [&](const auto& one) { return one.is(optimizer); });
  }

  bool substitute(const py::object& optimizer, const StockStep& step) {
    if (is_substituted(optimizer)) {
      return true;
    }
    // The rules are for dense gradients. torch's own step is then traced as any other code is.
    if (has_sparse_gradient(optimizer)) {
      return false;
    }
    const py::object stock = optimizer.attr(substituted_method);
    // The first torch.compile in a process wraps this method in every stock class.
    const py::object unwrapped = py::getattr(stock, "_torchdynamo_orig_callable", stock);
    const StockMethod* method = stock_method(py::getattr(unwrapped, "__code__", py::none()));
    if (method == nullptr || method->step.get() != &step) {
      return false;
    }
    OptimizerAssumptions* assumptions = assumptions_of(optimizer);
    if (assumptions == nullptr) {
      return false;
    }
    guard_lookups(optimizer, step, stock);
    optimizer.attr("__dict__")[substituted_method] = py::cpp_function(
        [scope = std::weak_ptr(self_), stock, assumptions, &step](const py::args& arguments) {
          const StockMethod* caller = stock_method_in(PyEval_GetFrame());
          const std::shared_ptr<Impl*> self = scope.lock();
          if (!self || caller == nullptr || !capture::is_recording()) {
            return py::object(stock(*arguments));
          }
          return (*self)->update_group(*assumptions, step, stock, arguments);
        });
    substituted_.push_back(optimizer);
    // The substitute is not among the writes that a host call has to see.
    const py::object names = optimizer.attr("__dict__");
    const py::str name(substituted_method);
    Snapshot& snapshot = reader_.snapshot();
    const EntryId place = snapshot.enter(snapshot.find(names.ptr()), Accessor::item(name.ptr()));
    snapshot[place].stored = snapshot.keep(names[name]);
    hidden_.push_back(place);
    return true;
  }

  /// `arguments` are the group and the lists to fill, of which the parameters come first.
  py::object update_group(OptimizerAssumptions& assumptions, const StockStep& step,
                          const py::object& stock, const py::args& arguments) {
    py::object result;
    {
      const capture::Pause pause;
      making_state_ = true;
      result = py::reinterpret_steal<py::object>(PyObject_CallObject(stock.ptr(), arguments.ptr()));
      making_state_ = false;
    }
    if (!result) {
      throw py::error_already_set();
    }
    const py::dict group = arguments[0];
    auto obstacle = obstacle_in_options(group);
    if (!obstacle) {
      obstacle = assumptions.update(reader_, step, group, arguments[1]);
    }
    if (obstacle) {
      optim::refuse_update(step.rule(), *obstacle);
      return result;
    }
    for (size_t i = 1; i < arguments.size(); ++i) {
      PyList_SetSlice(py::object(arguments[i]).ptr(), 0, PY_SSIZE_T_MAX, nullptr);
    }
    return result;
  }

  void restore() {
    self_.reset();
    for (const EntryId place : std::exchange(hidden_, {})) {
      reader_.snapshot()[place].stored.reset();
    }
    const py::error_scope pending;
    for (const py::object& optimizer : std::exchange(substituted_, {})) {
      const auto attributes =
          py::reinterpret_steal<py::object>(PyObject_GenericGetDict(optimizer.ptr(), nullptr));
      if (!attributes || PyDict_DelItemString(attributes.ptr(), substituted_method) != 0) {
        PyErr_Clear();
      }
    }
  }

  Reader& reader_;
  /// Lets a substitute that outlives the scope find that out.
  std::shared_ptr<Impl*> self_;
  std::deque<OptimizerAssumptions> optimizers_;
  std::vector<py::object> substituted_;
  std::vector<EntryId> hidden_;
  bool making_state_ = false;
};

OptimizerScope::OptimizerScope(Reader& reader) : impl_(std::make_unique<Impl>(reader)) {}
OptimizerScope::~OptimizerScope() = default;

bool OptimizerScope::covers(PyFrameObject* frame) { return impl_->covers(frame); }

std::unique_ptr<OptimizerGuard> OptimizerScope::finish() { return impl_->finish(); }

}  // namespace stoker::python
