#pragma once

#include <stoker/stats.h>

namespace stoker::driver {

/// The counters of one function. What is added here is added to the process's too.
class Counters {
 public:
  void add(int64_t Stats::* counter, int64_t amount = 1);
  Stats read() const;

 private:
  mutable Stats stats_;
};

}  // namespace stoker::driver
