#include "python/guards/source.h"

#include <frameobject.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "python/guards/values.h"

namespace stoker::python {
namespace {

std::string folder_of(const char* module) {
  const std::string_view file = text_of(imported(module, "__file__"));
  return std::string(file.substr(0, file.rfind('/') + 1));
}

/// Where installed packages lie, each with a final slash. `site` adds Debian's and the user's own.
std::vector<std::string> package_folders() {
  const py::object path_of = py::module_::import("sysconfig").attr("get_path");
  const py::module_ site = py::module_::import("site");
  py::list folders = site.attr("getsitepackages")();
  folders.append(site.attr("getusersitepackages")());
  folders.append(path_of("purelib"));
  folders.append(path_of("platlib"));
  std::vector<std::string> found;
  for (const py::handle folder : folders) {
    if (PyUnicode_Check(folder.ptr())) {
      found.push_back(std::string(text_of(folder.ptr())) + '/');
    }
  }
  return found;
}

}  // namespace

capture::Location location_of(Line line) {
  if (line.code == nullptr) {
    return {};
  }
  return {std::string(text_of(line.code->co_filename)), PyCode_Addr2Line(line.code, line.offset)};
}

CodeOwner owner_of(PyCodeObject* code) {
  static const std::string standard_library = folder_of("functools");
  static const std::string torch = folder_of("torch");
  static const std::string stoker = folder_of("stoker");
  static const std::vector<std::string> packages = package_folders();
  const std::string_view file = text_of(code->co_filename);
  if (file.starts_with(torch) || file.starts_with(stoker) || file.starts_with("<frozen ")) {
    return CodeOwner::kPlatform;
  }
  if (std::ranges::any_of(packages,
                          [&](const std::string& folder) { return file.starts_with(folder); })) {
    return CodeOwner::kPackage;
  }
  return file.starts_with(standard_library) ? CodeOwner::kPlatform : CodeOwner::kUser;
}

capture::Location running_line() {
  const auto own = [](auto* object) {
    return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
  };
  capture::Location location;
  py::object held = own(PyThreadState_GetFrame(PyThreadState_Get()));
  for (bool is_innermost = true; held; is_innermost = false) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const py::object held_code = own(PyFrame_GetCode(frame));
    auto* code = reinterpret_cast<PyCodeObject*>(held_code.ptr());
    const bool is_found = owner_of(code) != CodeOwner::kPlatform;
    if (is_found || is_innermost) {
      location = {std::string(text_of(code->co_filename)), PyFrame_GetLineNumber(frame)};
    }
    held = is_found ? py::object() : own(PyFrame_GetBack(frame));
  }
  return location;
}

}  // namespace stoker::python
