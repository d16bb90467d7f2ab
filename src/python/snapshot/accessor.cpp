// Uses three of CPython's private functions, which Python 3.10 to 3.14 all export.

#include "python/snapshot/accessor.h"

#include <structmember.h>

#include <utility>

#include "python/cpython/version.h"
#include "python/snapshot/tensors.h"
#include "python/snapshot/values.h"
#include "support/check.h"

namespace stoker::python {
namespace {

bool is_thread_local(PyTypeObject* type) {
  return PyType_IsSubtype(type, known_types().thread_local_data) != 0;
}

PyObject* read_namespace(PyObject* owner) {
  static PyTypeObject* const local = known_types().thread_local_data;
  static PyObject* const name = intern("__dict__");
  if (Py_TYPE(owner)->tp_basicsize >= local->tp_basicsize && is_thread_local(Py_TYPE(owner))) {
    return checked(local->tp_getattro(owner, name)).ptr();
  }
  PyObject** place = _PyObject_GetDictPtr(owner);
  return place != nullptr && *place != nullptr
             ? *place
             : checked(PyObject_GenericGetDict(owner, nullptr)).ptr();
}

PyObject* read_referent(PyObject* reference) {
  PyObject* referent = reinterpret_cast<PyWeakReference*>(reference)->wr_object;
  return referent == Py_None || Py_REFCNT(referent) == 0 ? nullptr : referent;
}

PyObject* read_context_value(PyObject* variable) {
  PyObject* value = nullptr;
  check(PyContextVar_Get(variable, nullptr, &value));
  Py_XDECREF(value);
  return value;
}

enum QueryPart : uint8_t { kFunction, kArguments, kLabel, kAnswer };

py::object answer_of(PyObject* owner, PyObject* function, PyObject* arguments) {
  const auto steal = [](PyObject* object) { return py::reinterpret_steal<py::object>(object); };
  if (function == owner) {
    return steal(PyObject_Call(function, arguments, nullptr));
  }
  if (PyTypeObject* type = Py_TYPE(function); type->tp_descr_set != nullptr) {
    return steal(type->tp_descr_get(function, owner, as_object(Py_TYPE(owner))));
  }
  return steal(PyObject_CallOneArg(function, owner));
}

PyObject* read_answer(PyObject* owner, PyObject* question) {
  PyObject** parts = PySequence_Fast_ITEMS(question);
  py::object answer = answer_of(owner, parts[kFunction], parts[kArguments]);
  if (!answer) {
    clear_error_of(PyExc_Exception);
    return nullptr;
  }
  if (PyList_CheckExact(answer.ptr()) && answer.ref_count() == 1) {
    answer = py::tuple(answer);
  }
  if (!same_value(parts[kAnswer], answer.ptr())) {
    check(PyList_SetItem(question, kAnswer, answer.release().ptr()));
  }
  return parts[kAnswer];
}

void write_item(PyObject* dictionary, const Accessor& accessor, PyObject* value) {
  const bool ordered = PyODict_Check(dictionary);
  if (value != nullptr) {
    check((ordered ? PyODict_SetItem : PyDict_SetItem)(dictionary, accessor.key, value));
  } else if (accessor.read(dictionary) != nullptr) {
    check((ordered ? PyODict_DelItem : PyDict_DelItem)(dictionary, accessor.key));
  }
}

}  // namespace

Accessor Accessor::item(PyObject* key) {
  const Py_hash_t hash = PyObject_Hash(key);
  check(hash == -1 ? -1 : 0);
  return {Kind::kItem, key, hash};
}

Accessor Accessor::class_attribute(PyObject* name) {
  return {Kind::kClassAttribute, name, item(name).number};
}

Accessor Accessor::query(PyObject* question) {
  return {Kind::kQuery, question,
          reinterpret_cast<Py_ssize_t>(PyList_GET_ITEM(question, kFunction))};
}

py::list make_query(py::handle function, const py::tuple& arguments, const std::string& label) {
  return py::make_tuple(function, arguments, label, py::none());
}

std::string_view label_of_query(PyObject* question) {
  return text_of(PyList_GET_ITEM(question, kLabel));
}

bool Accessor::operator==(const Accessor& other) const {
  if (kind != other.kind || number != other.number) {
    return false;
  }
  if (kind == Kind::kQuery) {
    return same_constant(PyList_GET_ITEM(key, kArguments), PyList_GET_ITEM(other.key, kArguments));
  }
  if ((kind != Kind::kItem && kind != Kind::kOwnAttribute && kind != Kind::kClassAttribute) ||
      key == other.key) {
    return true;
  }
  // As keys, 1 and 1.0 are the same.
  return is_constant(key) && is_constant(other.key) &&
         PyObject_RichCompareBool(key, other.key, Py_EQ) == 1;
}

PyObject* Accessor::read(PyObject* owner) const {
  switch (kind) {
    case Kind::kItem: {
      PyObject* value = _PyDict_GetItem_KnownHash(owner, key, number);
      check(value == nullptr && PyErr_Occurred() != nullptr ? -1 : 0);
      return value;
    }
    case Kind::kIndex:
      return number < Py_SIZE(owner) ? PySequence_Fast_ITEMS(owner)[number] : nullptr;
    case Kind::kField:
      return field_at(owner, number);
    case Kind::kNamespace:
      return read_namespace(owner);
    case Kind::kOwnAttribute: {
      PyObject** names = _PyObject_GetDictPtr(owner);
      return names != nullptr && *names != nullptr ? PyDict_GetItem(*names, key) : nullptr;
    }
    case Kind::kClassAttribute:
      return _PyType_Lookup(as_type(owner), key);
    case Kind::kReferent:
      return read_referent(owner);
    case Kind::kContextValue:
      return read_context_value(owner);
    case Kind::kQuery:
      return read_answer(owner, key);
    case Kind::kAccumulatorHooks:
      return accumulator_hooks(owner, /*after=*/number != 0);
    case Kind::kRoot:
    case Kind::kArgument:
      break;
  }
  return nullptr;
}

PyObject* Accessor::read_own(PyObject* owner) const {
  return kind == Kind::kClassAttribute ? item(key).read(class_namespace(as_type(owner)))
                                       : read(owner);
}

void Accessor::write(PyObject* owner, PyObject* value) const {
  switch (kind) {
    case Kind::kItem:
      write_item(owner, *this, value);
      return;
    case Kind::kIndex:
      check(PyList_SetItem(owner, number, Py_NewRef(value)));
      return;
    case Kind::kField:
      Py_XDECREF(std::exchange(field_at(owner, number), Py_XNewRef(value)));
      return;
    case Kind::kClassAttribute:
      if (value != nullptr || read_own(owner) != nullptr) {
        check(PyType_Type.tp_setattro(owner, key, value));
      }
      return;
    case Kind::kContextValue:
      checked(PyContextVar_Set(owner, value));
      return;
    default:
      STOKER_ASSERT(false, "this place cannot be written");
  }
}

Accessor field_of(PyObject* descriptor) {
  if (Py_TYPE(descriptor) != &PyMemberDescr_Type) {
    return {};
  }
  const PyMemberDef* member = reinterpret_cast<PyMemberDescrObject*>(descriptor)->d_member;
  if (member->type != T_OBJECT && member->type != T_OBJECT_EX) {
    return {};
  }
  return Accessor::field(PyDescr_NAME(descriptor), member->offset);
}

std::vector<Accessor> fields_of(PyTypeObject* type) {
  std::vector<Accessor> fields;
  for (; type != nullptr; type = type->tp_base) {
    for (const py::handle member : py::handle(as_object(type)).attr("__dict__").attr("values")()) {
      const Accessor field = field_of(member.ptr());
      if (field.kind == Accessor::Kind::kField && PyDescr_TYPE(member.ptr()) == type &&
          text_of(field.key) != "__dict__") {
        fields.push_back(field);
      }
    }
  }
  return fields;
}

bool has_namespace(PyTypeObject* type) { return type->tp_dictoffset != 0 || is_thread_local(type); }

}  // namespace stoker::python
