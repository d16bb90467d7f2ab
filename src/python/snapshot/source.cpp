#include "python/snapshot/source.h"

#include <frameobject.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "python/snapshot/values.h"
#include "support/redact.h"

namespace stoker::python {
namespace {

std::string folder_of(const char* module) {
  const std::string_view file = text_of(imported(module, "__file__"));
  return std::string(file.substr(0, file.rfind('/') + 1));
}

/// Each with a final slash. The first that holds a file decides.
std::vector<std::pair<std::string, CodeOwner>> code_folders;

}  // namespace

void find_code_folders() {
  code_folders = {{folder_of("torch"), CodeOwner::kPlatform},
                  {folder_of("stoker"), CodeOwner::kPlatform},
                  {"<frozen ", CodeOwner::kPlatform}};
  for (const py::handle folder : py::module_::import("stoker._stack").attr("package_folders")()) {
    code_folders.emplace_back(std::string(text_of(folder.ptr())) + '/', CodeOwner::kPackage);
  }
  // Last, since packages may lie inside the standard library's folder.
  code_folders.emplace_back(folder_of("functools"), CodeOwner::kPlatform);
}

std::string cite(Line line) {
  const capture::Location where = location_of(line);
  return cite_line(where.file, where.line);
}

capture::Location location_of(Line line) {
  if (line.code == nullptr) {
    return {.call = line.call};
  }
  return {std::string(text_of(line.code->co_filename)), PyCode_Addr2Line(line.code, line.offset),
          line.call};
}

CodeOwner owner_of(PyCodeObject* code) {
  const std::string_view file = text_of(code->co_filename);
  for (const auto& [folder, owner] : code_folders) {
    if (file.starts_with(folder)) {
      return owner;
    }
  }
  return CodeOwner::kUser;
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
