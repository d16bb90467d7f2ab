#pragma once

#include <stoker/ir/text.h>

#include <string>
#include <vector>

#include "support/check.h"

namespace stoker::test {

/// A graph of one call, such as `call_graph({"f32[3]"}, "neg($0)", {"f32[3]"})`.
inline ir::Graph call_graph(const std::vector<std::string>& operands, const std::string& call,
                            const std::vector<std::string>& results,
                            const std::string& traits = "") {
  std::string text;
  std::string names;
  for (size_t i = 0; i < operands.size(); ++i) {
    text += concat("%x", i, ": ", operands[i], " = input\n");
    names += concat(i > 0 ? ", %x" : "%x", i);
  }
  std::string types;
  std::string reads;
  std::string outputs;
  for (size_t i = 0; i < results.size(); ++i) {
    types += concat(i > 0 ? ", " : "", results[i]);
    reads += concat("%y", i, " = result %call ", i, "\n");
    outputs += concat(i > 0 ? ", %y" : "%y", i);
  }
  return ir::parse(concat(text, "%call = call ", names, " aten::", call, " -> (", types, ") ",
                          traits, "\n", reads, "return ", outputs));
}

}  // namespace stoker::test
