// Which ops a file may call: those of torch's libraries that only compute, and the custom ops that
// the loading process has chosen to register. An op can reach outside the process only by a name or
// a handle, so a handle is never allowed, and one of torch's ops may take a string only if its
// row in ir/traits.cpp says so.

#include "export/allowed_ops.h"

#include <algorithm>

#include "ir/arguments.h"
#include "ir/rules.h"
#include "ir/traits.h"
#include "support/check.h"

namespace stoker::exporting {
namespace {

/// Strings in a list do not count: they are the names of modes. See `ir::CallSpec::arguments`.
bool takes_a_string(const ir::CallSpec& spec) {
  return std::ranges::any_of(spec.arguments, [](const ir::Argument& argument) {
    return std::holds_alternative<std::string>(argument.value);
  });
}

std::string obstacle_in(const ir::CallSpec& spec) {
  if (ir::has_opaque(spec.arguments)) {
    return concat(spec.name, " takes an object of this process, such as a process group");
  }
  const auto is_off_the_cpu = [](const ir::Argument& argument) {
    const auto* device = std::get_if<ir::Device>(&argument.value);
    return device != nullptr && !device->is_cpu();
  };
  if (std::ranges::any_of(spec.arguments, is_off_the_cpu)) {
    return concat(spec.name, " is given another device than the CPU");
  }
  const std::string_view name = spec.name;
  const std::string_view out_of_place = name.substr(0, name.find_last_not_of('_') + 1);
  const bool is_allowed =
      has_trait(name, ir::Trait::OnlyComputes)
          ? !takes_a_string(spec) || has_trait(out_of_place, ir::Trait::HarmlessStrings)
          : !has_trait(name, ir::Trait::NeverExported);
  return is_allowed ? ""
                    : concat(name,
                             " is not among the ops that a file may call, which reach no other "
                             "files or processes");
}

}  // namespace

std::string obstacle_to_export(const ir::Graph& graph) {
  for (ir::Value value = 0; value < graph.size(); ++value) {
    const ir::Node& node = graph[value];
    if (const ir::Device device = ir::device_of(graph, value); !device.is_cpu()) {
      return concat("it uses ", c10::Device(device), ", and a file holds only steps on the CPU");
    }
    if (node.op == ir::Op::Group) {
      return "it has a group, which only a backend makes";
    }
    if (node.op == ir::Op::Call) {
      if (std::string obstacle = obstacle_in(node.call()); !obstacle.empty()) {
        return obstacle;
      }
    }
  }
  return {};
}

}  // namespace stoker::exporting
