#pragma once

#include <stoker/ir/graph.h>

#include <string_view>

namespace stoker::ir {

/// As `parse` in text.h, for a text that was printed without its origins. Node `i` gets
/// `origins[i]`. Its symbols must be those of the current `SizeScope`.
Graph parse(std::string_view text, std::span<const OriginRef> origins);

}  // namespace stoker::ir
