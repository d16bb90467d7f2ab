#include "python/snapshot/recipe.h"

#include <algorithm>
#include <cstddef>
#include <ranges>
#include <tuple>
#include <unordered_set>

#include "python/snapshot/values.h"
#include "support/check.h"
#include "support/hash.h"

// NOLINTBEGIN(misc-no-recursion): bounded by kDeepestNesting

namespace stoker::python {
namespace {

constexpr int kDeepestNesting = 100;

bool is_immutable_container(PyTypeObject* type) {
  return PyType_FastSubclass(type, Py_TPFLAGS_TUPLE_SUBCLASS) ||
         PyType_IsSubtype(type, &PyFrozenSet_Type) != 0;
}

py::object allocate(PyTypeObject* type, const py::tuple& arguments) {
  return checked(native_base(type)->tp_new(type, arguments.ptr(), nullptr));
}

/// As `Piece::items` lists them.
std::vector<PyObject*> items_of(PyObject* object) {
  if (PyTuple_Check(object) || PyList_Check(object)) {
    PyObject** items = PySequence_Fast_ITEMS(object);
    return {items, items + Py_SIZE(object)};
  }
  std::vector<PyObject*> items;
  if (PyDict_Check(object) || PyAnySet_Check(object)) {
    for (const py::handle member : members_of(object)) {
      items.push_back(member.ptr());
      if (PyDict_Check(object)) {
        items.push_back(Accessor::item(member.ptr()).read(object));
      }
    }
  }
  return items;
}

uint64_t hash_of_constant(PyObject* object) {
  if (object == nullptr || PyCode_Check(object) || !is_constant(object)) {
    return hash_of(object);
  }
  if (PyUnicode_Check(object)) {
    return Accessor::item(object).number;
  }
  // Unlike `hash`, this tells -1 from -2, and takes a NaN for a NaN.
  return hash_of(repr_of(object));
}

}  // namespace

bool Recipe::can_rebuild(PyTypeObject* type) {
  static PyObject* const finalizer = intern("__del__");
  PyTypeObject* base = native_base(type);
  if (_PyType_Lookup(type, finalizer) != nullptr || base->tp_new == nullptr) {
    return false;
  }
  return PyType_FastSubclass(base, Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_DICT_SUBCLASS) ||
         base == &PyList_Type || base == &PySet_Type || base == &PyFrozenSet_Type ||
         base == &PyCell_Type || base == known_types().simple_namespace ||
         (base == &PyBaseObject_Type && type != base);
}

py::tuple Recipe::Builder::build_items(const Piece& piece) {
  py::tuple items(piece.items.size());
  for (size_t index = 0; index < piece.items.size(); ++index) {
    PyTuple_SET_ITEM(items.ptr(), index, build(piece.items[index]).release().ptr());
  }
  return items;
}

void Recipe::Builder::fill(const Piece& piece, const py::object& object) {
  PyObject* container = object.ptr();
  if (PyDict_Check(container)) {
    for (size_t index = 0; index < piece.items.size(); index += 2) {
      const py::object key = build(piece.items[index]);
      Accessor{Accessor::Kind::kItem, key.ptr()}.write(container,
                                                       build(piece.items[index + 1]).ptr());
    }
    return;
  }
  for (const PieceId item : piece.items) {
    check((PyList_Check(container) ? PyList_Append : PySet_Add)(container, build(item).ptr()));
  }
}

py::object Recipe::Builder::build(PieceId id) {
  const Piece& piece = recipe_.pieces_[id];
  if (piece.kind == Kind::kConstant) {
    return borrow(piece.object);
  }
  if (piece.kind != Kind::kInstance && piece.kind != Kind::kCall) {
    return supply_(piece.kind, piece.index);
  }
  built_.resize(recipe_.pieces_.size());
  py::object& object = built_[id];
  if (object) {
    return object;
  }
  PyTypeObject* type = as_type(piece.object);
  if (piece.kind == Kind::kCall) {
    object = checked(PyObject_Call(piece.object, build_items(piece).ptr(), nullptr));
  } else if (type == &PyTuple_Type) {
    object = build_items(piece);
  } else if (is_immutable_container(type)) {
    object = allocate(type, py::make_tuple(build_items(piece)));
  } else {
    object = allocate(type, py::tuple());
    fill(piece, object);
  }
  for (const auto& [accessor, value] : piece.places) {
    if (accessor.kind == Accessor::Kind::kNamespace) {
      const py::object names = checked(PyObject_GenericGetDict(object.ptr(), nullptr));
      check(PyDict_Update(names.ptr(), build(value).ptr()));
    } else {
      accessor.write(object.ptr(), build(value).ptr());
    }
  }
  return object;
}

Recipe::PieceId Recipe::Writer::write(PyObject* object) {
  const auto id = static_cast<PieceId>(recipe_.pieces_.size());
  if (const auto [known, is_new] = written_.try_emplace(seen_(object), id); !is_new) {
    return known->second;
  }
  if (++depth_ > kDeepestNesting) {
    throw Unbuildable("a structure that is nested too deeply");
  }
  recipe_.pieces_.emplace_back();
  std::optional<Piece> piece = object == nullptr ? Piece() : leaf_(object);
  if (!piece) {
    piece = take_apart(object);
  }
  keep_(piece->object);
  recipe_.pieces_[id] = std::move(*piece);
  --depth_;
  return id;
}

Recipe::PieceId Recipe::Writer::write(PyObject* object, PyObject* owner, const Accessor& accessor) {
  const std::optional<int32_t> value = value_at_ ? value_at_(owner, accessor) : std::nullopt;
  return value ? recipe_.add_value(*value) : write(object);
}

Recipe::PieceId Recipe::add_value(int32_t index) {
  pieces_.push_back({.kind = Kind::kValue, .index = index});
  return static_cast<PieceId>(pieces_.size() - 1);
}

void Recipe::visit_leaves(PieceId id, c10::function_ref<void(const Piece&)> report) const {
  std::unordered_set<PieceId> seen;
  for (std::vector<PieceId> pending{id}; !pending.empty();) {
    const Piece& piece = pieces_[pending.back()];
    const bool is_new = seen.insert(pending.back()).second;
    pending.pop_back();
    if (is_new && (piece.kind == Kind::kTensor || piece.kind == Kind::kValue)) {
      report(piece);
    } else if (is_new) {
      for (const auto& place : std::views::reverse(piece.places)) {
        pending.push_back(place.second);
      }
      pending.insert(pending.end(), piece.items.rbegin(), piece.items.rend());
    }
  }
}

Recipe::Piece Recipe::Writer::call(PyObject* callable, std::initializer_list<PyObject*> arguments) {
  Piece piece{.kind = Kind::kCall, .object = callable};
  for (PyObject* argument : arguments) {
    piece.items.push_back(write(argument));
  }
  return piece;
}

void Recipe::Writer::add_places(Piece& piece, PyObject* object, std::vector<Accessor> places) {
  if (has_namespace(Py_TYPE(object))) {
    places.push_back({.kind = Accessor::Kind::kNamespace});
  }
  for (const Accessor& accessor : places) {
    PyObject* value = accessor.read(object);
    if (value != nullptr && (accessor.kind != Accessor::Kind::kNamespace || size_of(value) > 0)) {
      keep_(accessor.key);
      piece.places.emplace_back(accessor, write(value, object, accessor));
    }
  }
}

std::optional<Recipe::Piece> Recipe::Writer::take_apart_callable(PyObject* object) {
  static PyObject* const get_attribute = imported("builtins", "getattr");
  const py::handle callable = object;
  if (PyMethod_Check(object)) {
    return call(as_object(&PyMethod_Type),
                {PyMethod_GET_FUNCTION(object), PyMethod_GET_SELF(object)});
  }
  if (PyCFunction_Check(object)) {
    PyObject* self = PyCFunction_GET_SELF(object);
    if (self == nullptr || PyModule_Check(self)) {
      return Piece{.object = object};
    }
    return call(get_attribute, {self, py::object(callable.attr("__name__")).ptr()});
  }
  if (Py_TYPE(object) == &PyMethodDescr_Type || Py_TYPE(object) == &PyWrapperDescr_Type ||
      std::string_view(Py_TYPE(object)->tp_name).ends_with("cython_function_or_method")) {
    return Piece{.object = object};
  }
  if (Py_TYPE(object) == known_types().partial) {
    Piece piece = call(as_object(Py_TYPE(object)), {py::object(callable.attr("func")).ptr()});
    add_places(piece, object, fields_of(Py_TYPE(object)));
    return piece;
  }
  if (PyFunction_Check(object)) {
    const auto* function = reinterpret_cast<PyFunctionObject*>(object);
    const auto or_none = [](PyObject* part) { return part == nullptr ? Py_None : part; };
    Piece piece = call(as_object(&PyFunction_Type),
                       {function->func_code, function->func_globals, function->func_name,
                        or_none(function->func_defaults), or_none(function->func_closure)});
    add_places(piece, object,
               {Accessor::field(nullptr, offsetof(PyFunctionObject, func_kwdefaults))});
    return piece;
  }
  return std::nullopt;
}

Recipe::Piece Recipe::Writer::take_apart(PyObject* object) {
  // A tuple of constants may hold a value of the tape.
  const ObjectKind object_kind = PyTuple_Check(object) ? ObjectKind::kTuple : kind_of(object);
  if (object_kind == ObjectKind::kConstant || object_kind == ObjectKind::kClass ||
      object_kind == ObjectKind::kModule || PyCode_Check(object)) {
    return {.object = object};
  }
  if (std::optional<Piece> piece = take_apart_callable(object)) {
    return std::move(*piece);
  }
  PyTypeObject* type = Py_TYPE(object);
  if (PyWeakref_CheckRefExact(object) && py::handle(object).attr("__callback__").is_none()) {
    if (PyObject* referent = Accessor{.kind = Accessor::Kind::kReferent}.read(object)) {
      return call(as_object(type), {referent});
    }
  }
  if (!can_rebuild(type)) {
    throw Unbuildable(describe(object));
  }
  Piece piece{.kind = Kind::kInstance, .object = as_object(type)};
  const std::vector<PyObject*> items = items_of(object);
  for (size_t index = 0; index < items.size(); ++index) {
    if (!PyDict_Check(object)) {
      piece.items.push_back(write(items[index], object, Accessor::index(std::ssize(piece.items))));
    } else if (index % 2 == 1 && is_constant(items[index - 1])) {
      piece.items.push_back(write(items[index], object, Accessor::item(items[index - 1])));
    } else {
      piece.items.push_back(write(items[index]));
    }
  }
  if (type == &PyCell_Type) {
    add_places(piece, object, {cell_contents(nullptr)});
  } else {
    // The members of a tuple, as in `torch.return_types`, are its items.
    add_places(piece, object,
               object_kind == ObjectKind::kTuple ? std::vector<Accessor>() : fields_of(type));
  }
  return piece;
}

void Recipe::match(PieceId id, PyObject* object,
                   c10::function_ref<void(int32_t, PyObject*)> report) const {
  std::vector<bool> seen(pieces_.size());
  std::vector<std::pair<PieceId, PyObject*>> pending{{id, object}};
  while (!pending.empty()) {
    std::tie(id, object) = pending.back();
    pending.pop_back();
    const Piece& piece = pieces_[id];
    if (object == nullptr || seen[id]) {
      continue;
    }
    seen[id] = true;
    if (piece.kind == Kind::kTensor) {
      report(piece.index, object);
    } else if (piece.kind == Kind::kInstance && as_object(Py_TYPE(object)) == piece.object) {
      const std::vector<PyObject*> items = items_of(object);
      for (size_t index = 0; index < std::min(items.size(), piece.items.size()); ++index) {
        pending.emplace_back(piece.items[index], items[index]);
      }
      for (const auto& [accessor, value] : piece.places) {
        pending.emplace_back(value, accessor.read(object));
      }
    }
  }
}

uint64_t Recipe::hash(PieceId id) const {
  Hasher hasher;
  std::vector<PieceId> order{id};
  std::unordered_map<PieceId, size_t> positions{{id, 0}};
  const auto refer_to = [&](PieceId part) {
    const auto [known, is_new] = positions.try_emplace(part, order.size());
    if (is_new) {
      order.push_back(part);
    }
    hasher.add(known->second);
  };
  for (size_t next = 0; next < order.size(); ++next) {
    const Piece& piece = pieces_[order[next]];
    hasher.add(piece.kind, hash_of_constant(piece.object),
               piece.kind == Kind::kValue ? 0 : piece.index, piece.items.size());
    std::ranges::for_each(piece.items, refer_to);
    std::ranges::for_each(piece.places, refer_to, [](const auto& place) { return place.second; });
  }
  return hasher.finish().low;
}

}  // namespace stoker::python

// NOLINTEND(misc-no-recursion)
