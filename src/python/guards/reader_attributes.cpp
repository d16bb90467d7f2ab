// The part of a reader that knows classes, attributes and descriptors.

#include <algorithm>
#include <array>
#include <cstddef>
#include <sstream>
#include <string_view>

#include "python/cpython/version.h"
#include "python/guards/calls.h"
#include "python/guards/reader.h"
#include "python/guards/size_reads.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"

// NOLINTBEGIN(misc-no-recursion): see kDeepestWrapping

namespace stoker::python {
namespace {

using namespace std::string_view_literals;

constexpr Accessor kNamespace{.kind = Accessor::Kind::kNamespace};

/// What the interpreter and torch look up in a class without an instruction that names it.
struct SpecialMethod {
  Accessor place;
  /// Whether each call of it is noted where it happens. Any use of an object may call the others.
  bool is_noted = false;
};

const std::vector<SpecialMethod>& special_methods() {
  static const std::vector<SpecialMethod> methods = [] {
    std::vector<SpecialMethod> all;
    const auto add = [&all](const char* names, const char* prefix, bool is_noted) {
      std::istringstream words(names);
      for (std::string name; words >> name;) {
        all.push_back(
            {Accessor::class_attribute(intern(concat(prefix, name, "__").c_str())), is_noted});
      }
    };
    add("new init call getattr getattribute setattr delattr torch_function", "__", true);
    add("get set delete len bool iter next reversed getitem setitem delitem missing contains enter "
        "exit eq ne lt le gt ge hash neg pos abs invert index int float complex str repr format "
        "round trunc floor ceil instancecheck subclasscheck class_getitem array",
        "__", false);
    for (const char* form : {"__", "__r", "__i"}) {
      add("add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift", form,
          false);
    }
    return all;
  }();
  return methods;
}

bool is_mutable(PyTypeObject* type) {
  return PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) == 0;
}

bool is_data_descriptor(PyObject* attribute) {
  return attribute != nullptr && Py_TYPE(attribute)->tp_descr_set != nullptr;
}

bool is_property(PyObject* attribute) {
  return PyObject_TypeCheck(attribute, &PyProperty_Type) != 0;
}

bool is_written_in_python(PyObject* descriptor) {
  return native_base(Py_TYPE(descriptor)) == &PyBaseObject_Type;
}

bool is_getter(PyObject* descriptor) {
  return Py_TYPE(descriptor) == &PyGetSetDescr_Type || Py_TYPE(descriptor) == &PyMemberDescr_Type;
}

/// pybind11 makes a property of a member from functions that have no name.
bool is_member_accessor(PyObject* function) {
  function = PyInstanceMethod_Check(function) ? PyInstanceMethod_GET_FUNCTION(function) : function;
  return PyCFunction_Check(function) &&
         *reinterpret_cast<PyCFunctionObject*>(function)->m_ml->ml_name == '\0';
}

bool has_own_attribute(PyObject* object, PyObject* name) {
  return Accessor{Accessor::Kind::kOwnAttribute, name}.read(object) != nullptr;
}

/// A descriptor that is called by name may be given anything, and then raises.
bool fits(PyObject* descriptor, PyObject* object) {
  return !is_getter(descriptor) || PyObject_TypeCheck(object, PyDescr_TYPE(descriptor)) != 0;
}

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

/// Whether the driver's guards determine the property.
bool is_guarded_of_tensors(std::string_view name) {
  return name.starts_with("is_") ||
         is_among(name, {"ndim", "dtype", "device", "layout", "itemsize", "nbytes", "requires_grad",
                         "grad", "_grad", "data", "T", "H", "mT", "mH", "real", "imag",
                         "_python_dispatch", "_has_symbolic_sizes_strides"});
}

/// Whether the driver assigns the property on a replay.
bool is_replayed_of_tensors(std::string_view name) {
  return is_among(name, {"grad", "_grad", "data", "requires_grad", "real", "imag"});
}

/// The field that leads to where a native wrapper gets the attributes that it lacks, or null.
const char* forwarded_to(PyObject* object) {
  if (PyMethod_Check(object) || PyInstanceMethod_Check(object)) {
    return "__func__";
  }
  return Py_TYPE(object) == &Py_GenericAliasType ? "__origin__" : nullptr;
}

/// Native code stands between the caller and whatever Python code runs.
Continuation by_way_of_native_code(PyObject* method, const Continuation& continuation) {
  return continuation.kind == Continuation::Kind::kDirect && !PyFunction_Check(method)
             ? kNative
             : continuation;
}

}  // namespace

PyObject* override_of(PyTypeObject* type, PyObject* name) {
  PyObject* method = _PyType_Lookup(type, name);
  if (method == nullptr || method == Py_None || method == _PyType_Lookup(native_base(type), name)) {
    return nullptr;
  }
  const bool is_native_method =
      Py_TYPE(method) == &PyWrapperDescr_Type || Py_TYPE(method) == &PyMethodDescr_Type;
  return is_native_method && PyDescr_NAME(method) == name ? nullptr : method;
}

py::object peek_attribute(PyObject* object, PyObject* name) {
  static PyObject* const hook = intern("__getattribute__");
  const auto runs_code = [](PyObject* attribute) {
    return attribute != nullptr && Py_TYPE(attribute)->tp_descr_get != nullptr &&
           (is_property(attribute) || is_written_in_python(attribute));
  };
  PyTypeObject* type = Py_TYPE(object);
  if (override_of(type, hook) != nullptr || runs_code(_PyType_Lookup(type, name)) ||
      (PyType_Check(object) && runs_code(_PyType_Lookup(as_type(object), name)))) {
    return {};
  }
  PyObject* value = PyType_Check(object) ? PyType_Type.tp_getattro(object, name)
                                         : PyObject_GenericGetAttr(object, name);
  clear_error_of(PyExc_Exception);
  return py::reinterpret_steal<py::object>(value);
}

EntryId Reader::adopt_class(PyTypeObject* type) {
  static const Accessor order = Accessor::field(intern("__mro__"), offsetof(PyTypeObject, tp_mro));
  if (!is_mutable(type)) {
    return kNoEntry;
  }
  const auto [known, is_new] = classes_.try_emplace(type);
  if (!is_new) {
    return snapshot_.find(as_object(type));
  }
  EntryId id = kNoEntry;
  if (!fresh_.addresses.contains(type)) {
    id = snapshot_.adopt(as_object(type), py::str(type->tp_name).ptr());
    snapshot_.pin(snapshot_.read(id, order));
  }
  for (const auto& [place, is_noted] : special_methods()) {
    read_from_class(type, place);
    if (PyObject* method = is_noted ? nullptr : override_of(type, place.key);
        method != nullptr && !PyFunction_Check(method)) {
      known->second.push_back(method);
    }
  }
  return id;
}

/// A class that the call made can differ only in what it inherits.
void Reader::read_from_class(PyTypeObject* type, const Accessor& place) {
  if (const EntryId id = adopt_class(type); id != kNoEntry) {
    snapshot_.read(id, place);
  } else if (is_mutable(type)) {
    for (const py::handle base : py::handle(type->tp_bases)) {
      read_from_class(as_type(base.ptr()), place);
    }
  }
}

/// A metaclass may have looked at it already, and it then stays lasting.
void Reader::note_new_definition(PyObject* object) {
  if ((PyType_Check(object) || PyCode_Check(object)) && snapshot_.find(object) == kNoEntry) {
    note_fresh(keep(object));
  }
}

PyObject* Reader::get_class_attribute(PyTypeObject* type, PyObject* name) {
  const Accessor place = Accessor::class_attribute(name);
  PyObject* attribute = _PyType_Lookup(type, name);
  if (attribute == nullptr || !is_constant(attribute)) {
    read_from_class(type, place);
  } else if (const EntryId id = adopt_class(type);
             id != kNoEntry && place.read_own(as_object(type)) == attribute) {
    load(as_object(type), id, place);
  } else {
    // A write to a base is to another place, which would not show in this one.
    read_from_class(type, place);
    for (const py::handle base : py::handle(type->tp_mro)) {
      tape_.shadow().release(base.ptr());
    }
  }
  if (attribute == nullptr || !is_mutable(type) || PyFunction_Check(attribute) ||
      Py_TYPE(attribute)->tp_descr_get == nullptr) {
    return attribute;
  }
  use(attribute, Depth::kLength);
  if (Py_TYPE(attribute) == &PyStaticMethod_Type || Py_TYPE(attribute) == &PyClassMethod_Type) {
    get_field(attribute, "__func__");
  }
  return attribute;
}

PyObject* Reader::get_field(PyObject* object, const char* name) {
  PyObject* key = keep(checked(PyUnicode_InternFromString(name)));
  get_attribute(object, key, /*directly=*/true);
  return keep(checked(PyObject_GenericGetAttr(object, key)));
}

Continuation Reader::get_attribute(PyObject* object, PyObject* name, bool directly) {
  static PyObject* const hook = intern("__getattribute__");
  tape_.use(object);
  PyTypeObject* type = Py_TYPE(object);
  if (type == &PySuper_Type) {
    const py::handle proxy = object;
    return get_inherited_attribute(py::object(proxy.attr("__thisclass__")).ptr(),
                                   py::object(proxy.attr("__self__")).ptr(), name);
  }
  PyObject* descriptor = get_class_attribute(type, name);
  if (const char* field = forwarded_to(object);
      field != nullptr && !directly && (descriptor == nullptr || text_of(name) == "__doc__")) {
    return get_attribute(get_field(object, field), name);
  }
  if (PyObject* method = directly ? nullptr : override_of(type, hook)) {
    get_missing_attribute(object, name);
    return by_way_of_native_code(method, note_method_call(*this, method, object, {&name, 1}));
  }
  // A method reads nothing until it is called.
  const bool is_method =
      descriptor != nullptr && !is_data_descriptor(descriptor) && PyCallable_Check(descriptor) != 0;
  if (descriptor != nullptr && PyTuple_Check(object) && is_data_descriptor(descriptor) &&
      std::string_view(Py_TYPE(descriptor)->tp_name).ends_with("._tuplegetter")) {
    get_named_item(object, descriptor);
  } else if (const EntryId id = find_or_adopt(object);
             !is_method && (PyTuple_Check(object) ||
                            (id != kNoEntry && snapshot_[id].object_kind == ObjectKind::kNative))) {
    use(object, Depth::kItems);
  }
  if (is_data_descriptor(descriptor)) {
    // An empty slot and a property that raises end up there too.
    if (!directly && (!is_getter(descriptor) || Py_TYPE(descriptor) == &PyMemberDescr_Type)) {
      get_missing_attribute(object, name);
    }
    return get_through(descriptor, object);
  }
  return get_own_attribute(object, name, descriptor) || descriptor != nullptr || directly
             ? kDirect
             : get_missing_attribute(object, name);
}

/// `descriptor` is a field of a named tuple.
void Reader::get_named_item(PyObject* tuple, PyObject* descriptor) {
  const py::object arguments = py::handle(descriptor).attr("__reduce__")()[py::int_(1)];
  load(tuple, find(tuple), Accessor::index(arguments[py::int_(0)].cast<Py_ssize_t>()));
}

/// Returns whether there is one.
bool Reader::get_own_attribute(PyObject* object, PyObject* name, PyObject* descriptor) {
  if (PyType_Check(object)) {
    return get_class_attribute(as_type(object), name) != nullptr;
  }
  const EntryId id = find(object);
  if (id == kNoEntry || !has_namespace(Py_TYPE(object))) {
    const bool has_one = has_own_attribute(object, name);
    if (has_one && tape_.shadow().has_places()) {
      load(kNamespace.read(object), kNoEntry, Accessor::item(name));
    }
    return has_one;
  }
  if (text_of(name) == "__dict__") {
    snapshot_.read(id, kNamespace);
    return true;
  }
  // Few tensors and native containers have a dictionary, and reading it would make one.
  if (descriptor != nullptr && !has_own_attribute(object, name) &&
      (snapshot_[id].object_kind == ObjectKind::kTensor || !is_mutable(Py_TYPE(object)))) {
    snapshot_.read(id, {Accessor::Kind::kOwnAttribute, name});
    return false;
  }
  const EntryId names = snapshot_.read(id, kNamespace);
  const Accessor place = Accessor::item(name);
  const bool has_one = place.read(snapshot_[names].value) != nullptr;
  has_one ? load(snapshot_[names].value, names, place) : void(snapshot_.read(names, place));
  return has_one;
}

Continuation Reader::get_missing_attribute(PyObject* object, PyObject* name) {
  static PyObject* const hook = intern("__getattr__");
  if (PyModule_Check(object) && get_own_attribute(object, hook, nullptr)) {
    PyObject* function = PyDict_GetItem(PyModule_GetDict(object), hook);
    return by_way_of_native_code(function, note_call(*this, function, {&name, 1}));
  }
  PyObject* method = _PyType_Lookup(Py_TYPE(object), hook);
  return method == nullptr
             ? kDirect
             : by_way_of_native_code(method, note_method_call(*this, method, object, {&name, 1}));
}

Continuation Reader::get_through(PyObject* descriptor, PyObject* object) {
  if (!fits(descriptor, object)) {
    return kNative;
  }
  if (is_property(descriptor)) {
    PyObject* getter = get_field(descriptor, "fget");
    return is_member_accessor(getter)
               ? kDirect
               : by_way_of_native_code(getter, note_call(*this, getter, {&object, 1}));
  }
  if (const Accessor field = field_of(descriptor); field.kind == Accessor::Kind::kField) {
    load(object, find_or_adopt(object), field);
    return kDirect;
  }
  return is_getter(descriptor) ? get_native_property(descriptor, object) : kDirect;
}

Continuation Reader::get_native_property(PyObject* descriptor, PyObject* object) {
  PyObject* name = PyDescr_NAME(descriptor);
  const std::string_view text = text_of(name);
  const EntryId id = find_or_adopt(object);
  if (text == "__class__") {
    return kDirect;
  }
  if (text == "__dict__" && PyType_Check(object)) {
    tape_.shadow().release(object);
    if (id != kNoEntry) {
      snapshot_.read_contents(snapshot_.adopt(class_namespace(as_type(object)),
                                              py::str(as_type(object)->tp_name).ptr()));
    }
  } else if (text == "__dict__") {
    get_own_attribute(object, name, nullptr);
  } else if (is_tensor(object)) {
    return get_tensor_property(descriptor, object, name);
  } else if (PyFrame_Check(object) && text == "f_locals") {
    refuse("it reads the variables of a frame", "Pass them as arguments.");
  } else if (PyFrame_Check(object) && (text == "f_globals" || text == "f_builtins")) {
    return {.kind = Continuation::Kind::kLasting};
  } else if (id == kNoEntry && is_among(text, {"flat", "data", "ctypes"})) {
    use(object, Depth::kItems);  // These lead to the memory of an array.
  } else if (PyCell_Check(object)) {
    load(object, id, cell_contents(name));
  } else if (id != kNoEntry) {
    guard_property(id, descriptor, text);
  }
  return kDirect;
}

Continuation Reader::get_tensor_property(PyObject* descriptor, PyObject* tensor, PyObject* name) {
  const std::string_view text = text_of(name);
  const EntryId id = find(tensor);
  if (text == "_version" || text == "_cdata") {
    refuse(concat("it reads `", text, "` of a tensor"), std::string(kOutside));
  } else if (text == "shape") {
    read_sizes(tape_, tensor, Measure::kShape);
  } else if (text == "_base") {
    guard_property_of_aliases(tensor, "_base");
  } else if (before_grad && id != kNoEntry && is_among(text, {"grad", "_grad"})) {
    before_grad(tensor);
  } else if (id == kNoEntry || is_guarded_of_tensors(text)) {
    return kDirect;
  } else if (text == "grad_fn" || text == "_grad_fn") {
    // Whether there is one is guarded. Any use of the node is refused.
    return {Continuation::Kind::kLasting, keep(py::str(snapshot_.name(id) + ".grad_fn"))};
  } else if (text.ends_with("_hooks")) {
    use_hooks(id);
  } else {
    guard_property(id, descriptor, text);
  }
  return kDirect;
}

void Reader::guard_property(EntryId owner, PyObject* function, std::string_view name) {
  snapshot_.read(owner,
                 Accessor::query(make_query(function, py::tuple(), concat('.', name)).ptr()));
}

void Reader::guard_property_of_aliases(PyObject* tensor, const char* property) {
  static PyTypeObject* const base = as_type(imported("torch._C", "TensorBase"));
  for (EntryId id = 0, end = is_tensor(tensor) ? snapshot_.size() : 0; id < end; ++id) {
    if (snapshot_[id].object_kind == ObjectKind::kTensor && snapshot_[id].same_as == id &&
        share_storage(tensor, snapshot_[id].value)) {
      guard_property(id, PyDict_GetItemString(class_namespace(base), property), property);
    }
  }
}

Continuation Reader::get_inherited_attribute(PyObject* after_class, PyObject* self,
                                             PyObject* name) {
  const bool on_class =
      PyType_Check(self) && PyType_IsSubtype(as_type(self), as_type(after_class)) != 0;
  PyTypeObject* type = on_class ? as_type(self) : Py_TYPE(self);
  adopt_class(type);
  PyObject* found = nullptr;
  bool is_after = false;
  for (const py::handle base : py::handle(type->tp_mro)) {
    if (is_after && found == nullptr) {
      // This covers the bases of `base` too, which is more than is needed.
      get_class_attribute(as_type(base.ptr()), name);
      PyObject* names = class_namespace(as_type(base.ptr()));
      found = names == nullptr ? nullptr : PyDict_GetItem(names, name);
    }
    is_after = is_after || base.ptr() == after_class;
  }
  return !on_class && is_data_descriptor(found) ? get_through(found, self) : kDirect;
}

void Reader::set_attribute(PyObject* object, PyObject* name, PyObject* value, bool directly) {
  static const std::array hooks = {intern("__setattr__"), intern("__delattr__")};
  PyTypeObject* type = Py_TYPE(object);
  tape_.use(object);
  PyObject* descriptor = get_class_attribute(type, name);
  tape_.shadow().flight().offers.clear();
  const EntryId id = find_or_adopt(object);
  if (PyObject* method = directly ? nullptr : override_of(type, hooks[value == nullptr ? 1 : 0])) {
    const std::array arguments{name, value};
    note_unseen_result(*this,
                       note_method_call(*this, method, object,
                                        Operands(arguments).first(value == nullptr ? 1 : 2)));
    return;
  }
  if (id != kNoEntry && snapshot_[id].object_kind == ObjectKind::kNative) {
    use(object, Depth::kItems);
  }
  if (is_data_descriptor(descriptor)) {
    set_through(descriptor, object, value);
  } else if (id != kNoEntry && PyType_Check(object)) {
    write(object, id, Accessor::class_attribute(name), value);
  } else if (!PyType_Check(object) && has_namespace(type) &&
             (id != kNoEntry || tape_.shadow().has_places() ||
              !tape_.shadow().flight().is_idle())) {
    write(kNamespace.read(object), id == kNoEntry ? id : snapshot_.read(id, kNamespace),
          Accessor::item(name), value);
  }
}

void Reader::set_through(PyObject* descriptor, PyObject* object, PyObject* value) {
  if (is_written_in_python(descriptor) || !fits(descriptor, object)) {
    return;
  }
  if (is_property(descriptor)) {
    if (PyObject* setter = get_field(descriptor, value == nullptr ? "fdel" : "fset");
        !is_member_accessor(setter)) {
      const std::array arguments{object, value};
      note_call(*this, setter, Operands(arguments).first(value == nullptr ? 1 : 2));
      return;
    }
  }
  const EntryId id = find_or_adopt(object);
  if (const Accessor field = field_of(descriptor); field.kind == Accessor::Kind::kField) {
    write(object, id, field, value);
    return;
  }
  use(value, Depth::kDeep);
  const std::string_view name =
      is_getter(descriptor) ? text_of(PyDescr_NAME(descriptor)) : "a member";
  if (id == kNoEntry || (is_tensor(object) && is_replayed_of_tensors(name))) {
    return;
  }
  if (is_tensor(object) && name.ends_with("_hooks")) {
    refuse(concat("it registers a hook on ", mention(object), ", which outlives the call"),
           "Register the hook once, outside the function.");
  } else {
    refuse(concat("it sets `", name, "` of ", mention(object)), std::string(kOutside));
  }
}

void Reader::use_attributes(PyObject* object) {
  if (tape_.shadow().has_places() && !PyType_Check(object)) {
    tape_.shadow().release(object);
    tape_.shadow().release(has_namespace(Py_TYPE(object)) ? kNamespace.read(object) : nullptr);
  }
  const EntryId id = find(object);
  if (id == kNoEntry || PyType_Check(object)) {
    return;
  }
  for (const Accessor& field : fields_of(Py_TYPE(object))) {
    snapshot_.read(id, field);
  }
  if (has_namespace(Py_TYPE(object))) {
    snapshot_.read_contents(snapshot_.read(id, kNamespace));
  }
}

}  // namespace stoker::python

// NOLINTEND(misc-no-recursion)
