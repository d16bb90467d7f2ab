// `stoker.export`, `stoker.load`, and what the `stoker` command asks of the library.

#include <pybind11/stl.h>
#include <stoker/export.h>
#include <stoker/ir/text.h>
#include <torch/csrc/utils/pybind.h>

#include <filesystem>

#include "cache/disk_cache.h"
#include "cpu/about.h"
#include "export/choice.h"
#include "export/exporter.h"
#include "python/bindings/bindings.h"
#include "python/bindings/exportable.h"
#include "python/bindings/exported_tape.h"

namespace stoker::python {
namespace {

using Unlocked = py::call_guard<py::gil_scoped_release>;

void translate_file_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  }
}

/// The GIL stays held, so that no other thread steps the model while it is being written. But the
/// reader of a pipe may be such a thread, so a pipe is given a copy.
void export_step(py::handle compiled, const std::string& path, const py::list& parameters) {
  const driver::VariantRef variant = exporting::choose_variant(function_of(compiled));
  check_exportable(*variant, compiled.attr("_callable"));
  exporting::Package package =
      exporting::package_of(variant->program, order_arguments(*variant, parameters),
                            schedule_of(dynamic_cast<Guard&>(*variant->guard)));
  std::optional<py::gil_scoped_release> unlocked;
  if (std::filesystem::is_other(path)) {
    for (exporting::Block& block : package.blocks) {
      const auto copy =
          std::make_shared<std::vector<std::byte>>(block.bytes.begin(), block.bytes.end());
      block = {copy, *copy};
    }
    unlocked.emplace();
  }
  exporting::write_package(package, path);
}

void bind_loaded_step(py::module_& module) {
  py::class_<LoadedStep>(module, "LoadedStep")
      .def(py::init([](const std::string& path, const std::string& backend) {
        const py::gil_scoped_release unlocked;
        return load(path, backend);
      }))
      .def("run", &LoadedStep::operator(), Unlocked())
      .def("state", &LoadedStep::state, Unlocked())
      .def("hyperparameters", &LoadedStep::hyperparameters, Unlocked())
      .def("set_hyperparameter", &LoadedStep::set_hyperparameter, Unlocked())
      .def("set_learning_rate", &LoadedStep::set_learning_rate, Unlocked())
      .def(
          "copy_to",
          [](const LoadedStep& step, const NamedTensors& targets,
             const std::optional<std::string>& prefix) { return step.copy_to(targets, prefix); },
          Unlocked())
      .def(
          "save", [](const LoadedStep& step, const std::string& path) { step.save(path); },
          Unlocked())
      .def("explain", &LoadedStep::explain, Unlocked());
}

void bind_command(py::module_& module) {
  module.def("about", &cpu::about);
  module.def("cache_clear", [] { return cache::DiskCache::open().clear(); });
  module.def("cache_info", [] {
    const cache::Info info = cache::DiskCache::open().info();
    return py::make_tuple(py::bytes(info.folder.string()), info.entries, info.bytes, info.limit,
                          info.problem);
  });
  module.def("inspect", [](const std::string& path, bool graph) {
    const exporting::Package package = exporting::read_package(path);
    return py::bytes(graph ? ir::to_text(*package.graph) : describe(package));
  });
}

}  // namespace

void bind_export(py::module_& module) {
  py::register_local_exception_translator(translate_file_error);
  module.def("export", &export_step);
  bind_loaded_step(module);
  bind_command(module);
}

}  // namespace stoker::python
