#pragma once

#include <stoker/ir/graph.h>

#include <vector>

namespace stoker::exporting {

/// Some elements of an input's memory.
struct Region {
  ir::Type type;
  /// In elements.
  int64_t offset = 0;

  int64_t element_bytes() const { return type.numel() * byte_size(type.dtype); }
  bool operator==(const Region&) const = default;
};
using Regions = std::vector<Region>;

struct Accesses {
  /// What the graph may read or write.
  Regions all;
  /// Those that it writes, unless it replaces the whole input.
  Regions writes;
};

/// By input.
std::vector<Accesses> find_accesses(const ir::Graph& graph);

}  // namespace stoker::exporting
