#pragma once

#include <stoker/ir/graph.h>

#include <string>

#include "support/check.h"
#include "support/redact.h"

namespace stoker::runtime {

/// The message of a failed check or call, with the user's line if it is known.
inline std::string failure_at(const ir::Node& node, const std::string& message) {
  return node.origin ? message + cite_line(node.origin->file, node.origin->line) : message;
}

}  // namespace stoker::runtime
