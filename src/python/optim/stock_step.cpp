// This file relies on private details of PyTorch: the names of the functions in each optimizer's
// module, and which attributes of an optimizer its `step` reads.

#include "python/optim/stock_step.h"

#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "optim/stock_check.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"

namespace stoker::python {
namespace {

using optim::Hyper;

py::object wrap(const at::Tensor& tensor) { return checked(THPVariable_Wrap(tensor)); }

at::Tensor tensor_in(py::handle state, const char* key) {
  PyObject* value = key == nullptr ? nullptr : PyDict_GetItemString(state.ptr(), key);
  return value != nullptr && is_tensor(value) ? THPVariable_Unpack(value) : at::Tensor();
}

/// Whether `function` is the one that was defined as `name` in `globals`, under no decorators but
/// torch's own.
bool is_original(py::object function, std::string_view name, py::handle globals) {
  while (PyFunction_Check(function.ptr())) {
    auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(function.ptr()));
    if (owner_of(code) != CodeOwner::kPlatform) {
      return false;
    }
    if (PyFunction_GET_GLOBALS(function.ptr()) == globals.ptr()) {
      return text_of(code->co_name) == name;
    }
    function = py::getattr(function, "__wrapped__", py::none());
  }
  return false;
}

/// Whether the group gives the hyperparameter as a tensor, which some kernels reject.
bool is_given_as_tensor(const py::dict& group, Hyper hyper) {
  const py::object value = group[key_of(hyper)];
  const bool is_pair = hyper == Hyper::beta1 || hyper == Hyper::beta2;
  return is_tensor((is_pair ? py::object(value[py::int_(hyper == Hyper::beta2)]) : value).ptr());
}

/// The user's group, options that we do not know included, with the sample's parameter and numbers.
py::dict sample_group(const optim::Rule& rule, const py::dict& group, const optim::Sample& sample) {
  const auto number = [&](Hyper hyper) -> py::object {
    const double value = sample.numbers[hyper];
    return is_given_as_tensor(group, hyper) ? wrap(at::scalar_tensor(value, at::kDouble))
                                            : py::float_(value);
  };
  py::dict copy = checked(PyDict_Copy(group.ptr()));
  copy["params"] = py::list(py::make_tuple(wrap(sample.value)));
  copy["initial_accumulator_value"] = 0.0;
  for (const Hyper hyper : rule.hypers) {
    copy[key_of(hyper)] =
        hyper == Hyper::beta2 ? py::make_tuple(number(Hyper::beta1), number(hyper)) : number(hyper);
  }
  return copy;
}

/// What `__init__` leaves for a parameter. Adagrad's `step` needs it in torch 2.11.
py::dict initial_state(const optim::Rule& rule, const py::dict& group, const at::Tensor& value) {
  if (std::string_view(rule.name) != "Adagrad") {
    return {};
  }
  const py::module_ torch = py::module_::import("torch");
  const py::handle counter_dtype = imported("torch.optim.optimizer", "_get_scalar_dtype");
  const py::object dtype = counter_dtype(group.attr("get")("fused"));
  return py::dict(py::arg("step") = torch.attr("zeros")(py::tuple(), py::arg("dtype") = dtype,
                                                        py::arg("device") = "cpu"),
                  py::arg("sum") = torch.attr("zeros_like")(wrap(value)));
}

/// Runs neither `__init__` nor the decorators of `step`, and so none of the user's hooks.
optim::Parameter run_stock(const optim::Rule& rule, py::handle type, py::handle step,
                           const py::dict& group, const optim::Sample& sample) {
  const py::object optimizer = py::handle(as_object(&PyBaseObject_Type)).attr("__new__")(type);
  const py::dict copy = sample_group(rule, group, sample);
  const py::dict state = initial_state(rule, group, sample.value);
  const py::dict attributes = optimizer.attr("__dict__");
  attributes["_warned_capturable_if_run_uncaptured"] = true;
  attributes["defaults"] = copy;
  attributes["param_groups"] = py::list(py::make_tuple(copy));
  attributes["state"] = py::dict(py::make_tuple(py::make_tuple(wrap(sample.value), state)));
  for (const at::Tensor& gradient : sample.gradients) {
    sample.value.mutable_grad() = gradient;
    step(optimizer);
  }
  optim::Parameter parameter{
      .value = sample.value,
      .grad = sample.value.grad(),
      .counters = {tensor_in(state, "step"), tensor_in(state, "mu_product")}};
  std::ranges::transform(rule.buffers, parameter.buffers.begin(),
                         [&](const char* key) { return tensor_in(state, key); });
  return parameter;
}

}  // namespace

const char* key_of(Hyper hyper) {
  return hyper == Hyper::beta1 || hyper == Hyper::beta2 ? "betas" : name_of(hyper);
}

StockStep::StockStep(const optim::Rule& rule, py::object type, py::object function)
    : rule_(rule), type_(std::move(type)), function_(std::move(function)) {
  for (const py::handle constant : function_.attr("__code__").attr("co_consts")) {
    const std::string_view text = text_of(constant.ptr());
    const auto is_its_key = [&](Hyper hyper) { return key_of(hyper) == text; };
    if (!text.empty() && text != "params" && std::ranges::none_of(rule.hypers, is_its_key)) {
      options_.push_back(borrow(constant));
    }
  }
}

py::dict StockStep::globals() const { return function_.attr("__globals__"); }

void StockStep::guard_functions(Reader& reader) const {
  Snapshot& snapshot = reader.snapshot();
  const EntryId module = snapshot.adopt(globals().ptr(), nullptr);
  for (const auto& [name, value] : globals()) {
    if (PyFunction_Check(value.ptr())) {
      snapshot.pin(snapshot.read(module, Accessor::item(name.ptr())));
      reader.enter_function(value.ptr());
    }
  }
}

/// The kernels of `torch.optim.sgd` are `sgd`, `_single_tensor_sgd` and so on. A patch may do
/// anything with the real parameters, so a test on a sample proves nothing.
std::optional<std::string> StockStep::patched_kernel() const {
  const auto module = globals()["__name__"].cast<std::string>();
  const std::string kernel = module.substr(module.rfind('.') + 1);
  for (const auto& [key, value] : globals()) {
    const std::string_view name = text_of(key.ptr());
    const bool is_kernel = name == kernel || (name.starts_with('_') && name.ends_with(kernel));
    if (is_kernel && !is_original(borrow(value), name, globals())) {
      return concat("a patched `", module, ".", name, "`");
    }
  }
  return std::nullopt;
}

/// All that the outcome of a check depends on.
py::tuple StockStep::configuration(const py::dict& group, const optim::Flags& flags) const {
  py::list parts(
      py::make_tuple(function_, flags.decays, flags.has_momentum, flags.foreach, flags.exact));
  for (const auto& [name, value] : globals()) {
    if (PyFunction_Check(value.ptr())) {
      parts.append(py::make_tuple(value, value.attr("__code__")));
    }
  }
  for (const Hyper hyper : rule_.hypers) {
    parts.append(is_given_as_tensor(group, hyper));
  }
  for (const py::object& key : options_) {
    if (group.contains(key)) {
      const py::object value = group[key];
      parts.append(py::make_tuple(key, is_constant(value.ptr()) ? value : py::bool_(value)));
    }
  }
  return parts;
}

StockStep::Comparison StockStep::compare(const py::dict& group, const optim::Flags& flags,
                                         at::Device device) const {
  if (auto patched = patched_kernel()) {
    return {patched};
  }
  // `bumps_version`, for each configuration that has passed.
  static auto& passed = *new py::dict;
  try {
    const py::tuple key = py::make_tuple(configuration(group, flags), device.str());
    if (passed.contains(key)) {
      return {.bumps_version = passed[key].cast<bool>()};
    }
    Comparison comparison;
    comparison.obstacle =
        optim::check_against_stock(rule_, flags, device, [&](const optim::Sample& sample) {
          const auto version = sample.value._version();
          optim::Parameter parameter = run_stock(rule_, type_, function_, group, sample);
          comparison.bumps_version = sample.value._version() != version;
          return parameter;
        });
    if (!comparison.obstacle) {
      passed[key] = comparison.bumps_version;
    }
    return comparison;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) {
      throw;
    }
    return {
        concat("options for which torch's own step raises ", std::string(py::repr(error.value())))};
  }
}

}  // namespace stoker::python
