#pragma once

// Groups steps into chains. There is a barrier only between chains; inside one, each thread takes a
// tile through all of its steps while the data is in its cache. That is how a softmax passes over
// memory once, how a product gets its bias and activation, and how a small network runs forwards
// and backwards on a few rows at a time.

#include "cpu/schedule/cut.h"

namespace stoker::cpu {

struct Chain {
  struct Member {
    int32_t step;
    /// Means nothing unless the chain has several units.
    Cut cut;
  };
  std::vector<Member> members;
  /// The axis of every cut has a multiple of this extent. Tiles are counted in these units.
  ir::Size units = 1;
};

/// In an order that keeps every dependency, and otherwise stays close to that of the steps.
std::vector<Chain> form_chains(const loops::LoweredGraph& lowered, const Conditions& conditions);

}  // namespace stoker::cpu
