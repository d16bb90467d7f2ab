#pragma once

#include <string>
#include <utility>
#include <vector>

namespace stoker::cpu {

/// Describes this build and the processor that it detects, as labelled lines for people.
std::vector<std::pair<std::string, std::string>> about();

}  // namespace stoker::cpu
