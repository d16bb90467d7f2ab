#pragma once

#include "export/package.h"

namespace stoker::exporting {

/// Leaves out the bytes of state that the graph neither reads nor writes. A tensor of which some
/// remain loses its name, unless the graph updates them: each such part is then named as a slice,
/// such as "queue[0:8:1,0:4:1]". Throws if a part cannot be cut out. The guards are left to the
/// caller, whose `ir::SizeScope` gets those that trimming needs.
Package trim(const Package& package);

}  // namespace stoker::exporting
