#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <vector>

#include "export/package.h"

namespace stoker::exporting {

/// A generator of a loaded step, whose state stays in the package. The graph takes that state and
/// writes it, unless its input is i64[n]: it then takes n seeds, which are drawn here.
class LoadedGenerator {
 public:
  /// Throws `std::invalid_argument` if the state is not valid.
  LoadedGenerator(const Package& package, size_t index);

  /// The graph's input for the next run.
  void* input();
  /// After a run that succeeded.
  void commit();

 private:
  /// Draws the first `count` seeds from the state.
  void draw_seeds(int64_t count);

  at::Tensor state_;
  at::Generator scratch_;
  std::vector<int64_t> seeds_;
  int64_t consumed_;
};

}  // namespace stoker::exporting
