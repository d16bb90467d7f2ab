#include "python/bindings/exportable.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "capture/roots.h"
#include "export/choice.h"
#include "python/bindings/reach.h"
#include "python/host/guard.h"
#include "python/snapshot/tensors.h"

namespace stoker::python {
namespace {

using exporting::decline;
using Kind = Accessor::Kind;

const Guard::Parts& parts_of(const driver::Variant& variant) {
  return dynamic_cast<const Guard&>(*variant.guard).parts();
}

bool is_a(PyObject* object, const char* module, const char* type) {
  return PyObject_TypeCheck(object, as_type(py::module_::import(module).attr(type).ptr())) != 0;
}

/// Adds the attributes and variables that the code assigns to. If it uses `setattr`, any string in
/// it may be one.
// NOLINTNEXTLINE(misc-no-recursion): as deep as functions are nested
void add_assigned_names(py::handle code, std::set<std::string>& names) {
  const bool uses_setattr = code.attr("co_names").contains("setattr");
  for (const py::handle instruction : py::module_::import("dis").attr("get_instructions")(code)) {
    const auto op = instruction.attr("opname").cast<std::string>();
    const py::object operand = instruction.attr("argval");
    if (PyCode_Check(operand.ptr())) {
      add_assigned_names(operand, names);
    } else if (op == "STORE_ATTR" || op == "STORE_GLOBAL" || op == "STORE_DEREF" ||
               (uses_setattr && op == "LOAD_CONST")) {
      names.emplace(text_of(operand.ptr()));
    }
  }
}

/// What the work that a step defers may change, of all that the step depends on.
class DeferredWork {
 public:
  explicit DeferredWork(const driver::Variant& variant)
      : program_(variant.program), parts_(parts_of(variant)), entries_(parts_.table.entries()) {
    std::vector<bool> is_read_into(entries_.size());
    for (const Entry& entry : entries_) {
      if (entry.owner != kNoEntry && entry.expect != Entry::Expect::kAnything) {
        is_read_into[entry.owner] = true;
      }
    }
    for (EntryId id = 0; id < std::ssize(entries_); ++id) {
      // An optimizer's groups are roots, and have a guard of their own.
      if (is_read_into[id] || entries_[id].size >= 0 || entries_[id].accessor.kind == Kind::kRoot) {
        read_into_.emplace(parts_.paths.look_up(entries_, id).value_or(nullptr), id);
      }
    }
  }

  /// Such as "`model`".
  std::optional<std::string> first_conflict() const {
    const auto supply = [this](Recipe::Kind kind, int32_t index) { return stand_in(kind, index); };
    Recipe::Builder builder(parts_.tape.recipe, supply);
    for (const Recipe::PieceId piece : parts_.tape.deferred) {
      const py::object work = builder.build(piece);
      const py::list reached = reach_of(work.ptr());
      if (std::ranges::any_of(reached, [](py::handle object) {
            return is_a(object.ptr(), "torch.optim.lr_scheduler", "LRScheduler");
          })) {
        decline(
            "it defers a scheduler's step, which stays behind. Step the scheduler directly, or "
            "give the loaded step its rates with set_learning_rate.");
      }
      for (const py::handle object : reached) {
        if (auto conflict = conflict_in(object.ptr())) {
          return conflict;
        }
      }
    }
    return std::nullopt;
  }

 private:
  std::string name(EntryId id) const { return concat('`', name_of(entries_, id), '`'); }

  /// A placeholder for what a replay would pass to the work, sharing the parts that outlive a call.
  py::object stand_in(Recipe::Kind kind, int32_t index) const {
    if (kind == Recipe::Kind::kValue && parts_.tape.instructions[index].op == Tape::Op::kLoad) {
      const EntryId id = parts_.tape.instructions[index].entry;
      PyObject* object = parts_.paths.look_up(entries_, id).value_or(nullptr);
      return borrow(object != nullptr ? object : as_object(entries_[id].type));
    }
    if (kind == Recipe::Kind::kValue) {
      return py::float_(0.0);
    }
    at::Tensor viewed;
    if (const std::optional<int> stretch = program_.sources()[index].memory) {
      const driver::Signature& signature = program_.signature();
      viewed = capture::lock(signature.roots()[signature.memory()[*stretch].roots[0].first].tensor);
    }
    return checked(THPVariable_Wrap(viewed.defined() ? viewed : at::empty({0})));
  }

  std::optional<std::string> conflict_in(PyObject* object) const {
    static PyObject* const set_attribute = imported("builtins", "setattr");
    if (is_tensor(object)) {
      return conflict_in(THPVariable_Unpack(object));
    }
    if (PyFunction_Check(object)) {
      return conflict_in(reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(object)));
    }
    if (is_a(object, "torch.optim", "Optimizer")) {
      return "an optimizer";
    }
    if (object == set_attribute) {
      return "any attribute";
    }
    // Other objects change only by assignments, but these have methods that are not looked into.
    const auto known = read_into_.find(object);
    const bool has_methods = (is_container(kind_of(object)) && !PyTuple_Check(object)) ||
                             is_a(object, "torch.nn", "Module");
    return known != read_into_.end() && has_methods ? std::optional(name(known->second))
                                                    : std::nullopt;
  }

  std::optional<std::string> conflict_in(const at::Tensor& tensor) const {
    const std::span<const capture::Root> roots = program_.signature().roots();
    for (int root = 0; root < std::ssize(roots); ++root) {
      const at::Tensor state = capture::lock(roots[root].tensor);
      if (roots[root].guarded && state.defined() && state.is_alias_of(tensor)) {
        return capture::label(roots, root);
      }
    }
    return std::nullopt;
  }

  std::optional<std::string> conflict_in(PyCodeObject* code) const {
    std::set<std::string> assigned;
    if (owner_of(code) != CodeOwner::kPlatform) {
      add_assigned_names(reinterpret_cast<PyObject*>(code), assigned);
      assigned.erase("");
    }
    for (EntryId id = 0; id < std::ssize(entries_) && !assigned.empty(); ++id) {
      const Entry& entry = entries_[id];
      if (entry.owner != kNoEntry && entry.expect != Entry::Expect::kAnything &&
          assigned.contains(std::string(text_of(entry.accessor.key)))) {
        return name(id);
      }
    }
    return std::nullopt;
  }

  const driver::Program& program_;
  const Guard::Parts& parts_;
  std::span<const Entry> entries_;
  /// The objects whose contents the step depends on.
  std::unordered_map<PyObject*, EntryId> read_into_;
};

bool asks_for_a_mode(const Entry& entry) {
  const std::string_view name = text_of(entry.accessor.key);
  return name == "is_grad_enabled" || name == "is_inference_mode_enabled" ||
         name == "is_autocast_enabled";
}

/// Whether the function names an optimizer or is given one, even if no call has used it yet.
bool reaches_an_optimizer(const driver::Variant& variant, py::handle function) {
  const Guard::Parts& parts = parts_of(variant);
  const std::span<const Entry> entries = parts.table.entries();
  py::list starts;
  starts.append(function);
  for (EntryId id = 0; id < std::ssize(entries); ++id) {
    if (entries[id].accessor.kind == Kind::kArgument) {
      if (PyObject* argument = parts.paths.look_up(entries, id).value_or(nullptr)) {
        starts.append(py::handle(argument));
      }
    }
  }
  return std::ranges::any_of(reach_of(starts.ptr()), [](py::handle object) {
    return is_a(object.ptr(), "torch.optim", "Optimizer");
  });
}

/// From the argument of the call, or the root, down to the entry.
std::vector<EntryId> path_to(std::span<const Entry> entries, EntryId id) {
  std::vector<EntryId> path;
  for (; id != kNoEntry; id = entries[id].owner) {
    path.insert(path.begin(), id);
  }
  return path;
}

}  // namespace

void check_exportable(const driver::Variant& variant, py::handle function) {
  const capture::Modes now = capture::Modes::current();
  if (variant.modes != now && !variant.ran_backward &&
      std::ranges::any_of(parts_of(variant).table.entries(), asks_for_a_mode)) {
    decline("it asks which modes are on, and ", variant.modes.difference(now),
            " since it was recorded. Export it under the modes that it is called under.");
  }
  if (exporting::only_accumulates(variant.program) && reaches_an_optimizer(variant, function)) {
    decline(
        "it only accumulates gradients, and leaves its optimizer's step to other calls. A file "
        "holds one program: compile a function that runs a whole cycle, and export that.");
  }
  if (const auto conflict = DeferredWork(variant).first_conflict()) {
    decline("the work that it defers stays behind, and may change ", *conflict,
            ", which the step depends on. Do that work outside the function.");
  }
}

std::vector<int> order_arguments(const driver::Variant& variant, const py::list& parameters) {
  const Guard::Parts& parts = parts_of(variant);
  const std::span<const Entry> entries = parts.table.entries();
  const driver::Signature& signature = variant.program.signature();
  // Keywords that no parameter names come last, with the tensors that attributes hold.
  const auto last = static_cast<Py_ssize_t>(parameters.size()) + parts.table.positional();
  const auto rank_of = [&](EntryId root) {
    const Accessor& accessor = entries[root].accessor;
    if (accessor.kind != Kind::kArgument) {
      return last;
    }
    if (accessor.number < parts.table.positional()) {
      return accessor.number;
    }
    const py::handle keyword = accessor.key;
    return parameters.contains(keyword)
               ? parts.table.positional() + parameters.attr("index")(keyword).cast<Py_ssize_t>()
               : last;
  };
  const auto is_ordered = [&](EntryId first, EntryId second) {
    const std::vector<EntryId> path = path_to(entries, first);
    const std::vector<EntryId> other = path_to(entries, second);
    const auto [here, there] = std::ranges::mismatch(path, other);
    const Entry& fork = entries[*here];
    if (fork.owner == kNoEntry) {
      return rank_of(*here) != rank_of(*there);
    }
    // An argument is flattened in the order of its own items. Stored tensors have only the order in
    // which the code happened to read them.
    return fork.accessor.kind != Kind::kItem || entries[fork.owner].transient;
  };
  const auto are_alike = [&](int first, int second) {
    const auto a = signature.root_of_argument(first);
    const auto b = signature.root_of_argument(second);
    return a && b && signature.roots()[*a].facts.dtype == signature.roots()[*b].facts.dtype &&
           signature.roots()[*a].facts.sizes == signature.roots()[*b].facts.sizes;
  };

  std::vector<int> order(parts.arguments.size());
  std::iota(order.begin(), order.end(), 0);
  for (const int i : order) {
    for (int j = 0; j < i; ++j) {
      if (are_alike(j, i) && !is_ordered(parts.arguments[j], parts.arguments[i])) {
        decline("`", name_of(entries, parts.arguments[j]), "` and `",
                name_of(entries, parts.arguments[i]),
                "` have the same dtype and shape and no fixed order, so a loaded step, which takes "
                "tensors by position, could swap them. Make each a parameter of the function.");
      }
    }
  }
  std::ranges::stable_sort(
      order, {}, [&](int i) { return rank_of(path_to(entries, parts.arguments[i]).front()); });
  return order;
}

}  // namespace stoker::python
