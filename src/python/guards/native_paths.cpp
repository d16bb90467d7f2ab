#include "python/guards/native_paths.h"

namespace stoker::python {
namespace {

/// Notes one step, and returns where it leads, or null if only taking it would tell.
py::object take_step(Reader& reader, PyObject* object, py::handle step, bool is_last) {
  PyObject* key = PyTuple_GET_ITEM(step.ptr(), 1);
  const bool is_attribute = PyTuple_GET_ITEM(step.ptr(), 0) == Py_True;
  const Continuation continuation =
      is_attribute ? reader.get_attribute(object, key) : reader.get_item(object, key);
  Shadow& shadow = reader.tape().shadow();
  shadow.pin_ints(shadow.flight());
  if (continuation.concerns_result() ||
      (continuation.kind != Continuation::Kind::kDirect && !is_last)) {
    reader.refuse("it reads a chain of attributes in native code, by way of other native code",
                  "Spell the chain out with dots.");
  }
  return is_attribute ? peek_attribute(object, key) : peek_item(object, key);
}

void follow(Reader& reader, PyObject* start, py::handle path, size_t first, Depth depth) {
  auto object = borrow(start);
  const size_t length = py::len(path);
  for (size_t index = first; index < length && object; ++index) {
    object = take_step(reader, object.ptr(), PyList_GET_ITEM(path.ptr(), index),
                       index + 1 == length && depth == Depth::kClass);
  }
  reader.use(object.ptr(), depth);
}

}  // namespace

py::list dotted_path(py::handle name) {
  py::list path;
  for (const py::handle part : name.attr("split")(".")) {
    path.append(py::make_tuple(true, part));
  }
  return path;
}

py::list paths_of_fields(py::handle text, bool from_mapping) {
  static const py::handle parse = imported("_string", "formatter_parser");
  static const py::handle split = imported("_string", "formatter_field_name_split");
  py::list paths;
  // The format of a field may have fields in it.
  py::list texts;
  texts.append(text);
  try {
    for (size_t index = 0; index < texts.size(); ++index) {
      for (const py::handle parsed : parse(texts[index])) {
        if (const py::object field = parsed[py::int_(1)]; !field.is_none()) {
          const py::tuple parts = split(field);
          py::list path(parts[1]);
          if (from_mapping) {
            path.insert(0, py::make_tuple(false, parts[0]));
          }
          paths.append(path);
          texts.append(parsed[py::int_(2)]);
        }
      }
    }
  } catch (py::error_already_set& error) {
    // Formatting is about to raise the same.
    error.restore();
    clear_error_of(PyExc_ValueError);
  }
  return paths;
}

Continuation follow_paths(Reader& reader, PyObject* object, const py::list& paths, Depth depth) {
  bool has_several_steps = false;
  for (const py::handle path : paths) {
    follow(reader, object, path, 0, depth);
    has_several_steps = has_several_steps || py::len(path) > 1;
  }
  if (has_several_steps) {
    return {Continuation::Kind::kPaths, reader.keep(paths)};
  }
  return depth == Depth::kClass ? kDirect : kNative;
}

void resume_paths(Reader& reader, PyObject* object, PyObject* paths) {
  for (const py::handle path : py::handle(paths)) {
    for (size_t first = 1; first < py::len(path); ++first) {
      follow(reader, object, path, first, Depth::kDeep);
    }
  }
}

}  // namespace stoker::python
