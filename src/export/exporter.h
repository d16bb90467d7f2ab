#pragma once

#include <stoker/ir/builder.h>

#include <functional>
#include <optional>
#include <span>
#include "driver/program/program.h"
#include "export/package.h"

namespace stoker::exporting {

/// The host's arithmetic on single numbers around a program, such as a counter and a warm-up.
struct Schedule {
  struct Number {
    std::string name;
    /// 0-dim.
    at::Tensor value;
    bool is_hyperparameter = false;
  };
  std::vector<Number> state;
  /// Computes the program's last arguments from the state.
  std::function<std::vector<ir::Value>(ir::Builder&, std::span<const ir::Value> state)> before;
  /// Computes the step's results from the program's, and updates the state. Without it, they are
  /// the same.
  std::function<std::vector<ir::Value>(ir::Builder&, c10::function_ref<ir::Value(size_t)> result,
                                       std::span<ir::Value> state)>
      after;
};

/// The program with its state as it is now. Most blocks are the live tensors' memory, not copies.
/// `order` has the positions of the program's arguments as the file is to take them, if not as they
/// are. Throws `std::invalid_argument`, saying why, if it cannot be
/// exported.
Package package_of(const driver::Program& program, std::optional<std::vector<int>> order = {},
                   const Schedule& schedule = {});

}  // namespace stoker::exporting
