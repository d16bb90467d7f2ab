#pragma once

// Where a program's time and memory go, as a backend has measured it.

#include <stoker/ir/graph.h>

#include <string>
#include <vector>

namespace stoker::report {

struct TimedKernel {
  /// Such as "matmul [64,10,128]".
  std::string name;
  std::vector<ir::Origin> origins;
  /// An estimate of its part of the stage's time. The shares of a stage sum to 1.
  double share = 1;
};

/// Kernels that run interleaved, tile by tile, and so are timed together.
struct TimedStage {
  std::vector<TimedKernel> kernels;
  /// 0 until the program has run.
  double seconds = 0;
  int64_t live_bytes = 0;
};

using Timeline = std::vector<TimedStage>;

/// An `Executable` that also derives from this appears in reports.
class Timed {
 public:
  virtual Timeline timeline() const = 0;

 protected:
  ~Timed() = default;
};

}  // namespace stoker::report
