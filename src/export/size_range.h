#pragma once

// The sizes for which an exported graph may run.

#include <string>
#include <vector>

#include "export/package.h"

namespace stoker::exporting {

/// The first size of an argument that is just this symbol. It gives the symbol its value.
struct SizeSource {
  int symbol;
  int64_t argument;
  int64_t axis;
};

/// Such as "size 1 of argument 0".
std::string to_text(const SizeSource& source);

std::vector<SizeSource> size_sources(const Package& package);

/// Throws `std::invalid_argument` unless each symbol of the graph and the guards is either a size
/// of an argument or defined by a call, and no input depends on a call.
void check_symbols(const Package& package);

/// An upper limit for each symbol, within which no size of `graph` or of `guards` overflows, so
/// that the guards mean what they say. The limits are as far above the hints as that allows.
ir::Guards overflow_limits(const ir::Graph& graph, const ir::Guards& guards,
                           ir::SymbolValues hints);

}  // namespace stoker::exporting
