#pragma once

// A `b` that several tiles or several products read is packed once, before the first of them.

#include "cpu/run/plan.h"

namespace stoker::cpu {

class SharedPacks {
 public:
  /// Finds the products that read the same contents of a `b`.
  SharedPacks(const loops::LoweredGraph& lowered, const Schedule& schedule);

  /// Replaces the packs of a plan whose products are bound, and adds their allocations.
  void bind(Plan& plan) const;

 private:
  /// A product whose rows can all read one packed copy. No step of its chain writes to its `b`.
  struct Reader {
    int32_t stage;
    int32_t command;
    /// The first reader of the same `b`.
    int32_t first;
  };

  /// In the order of the stages.
  std::vector<Reader> readers_;
};

}  // namespace stoker::cpu
