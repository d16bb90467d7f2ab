#pragma once

#include <stoker/ir/graph.h>

#include <vector>

namespace stoker::exporting {

/// Some elements of an input's memory.
struct InputRegion {
  ir::Type type;
  /// In elements.
  int64_t offset = 0;

  int64_t element_bytes() const { return type.numel() * byte_size(type.dtype); }
  bool operator==(const InputRegion&) const = default;
};
using InputRegions = std::vector<InputRegion>;

struct InputUse {
  /// What the graph may read or write.
  InputRegions all;
  /// Those that it writes, unless it replaces the whole input.
  InputRegions writes;
};

/// By input.
std::vector<InputUse> find_input_uses(const ir::Graph& graph);

}  // namespace stoker::exporting
