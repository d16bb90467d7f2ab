#pragma once

#include <string>
#include <string_view>

#include "driver/variants/program_cache.h"

namespace stoker::driver {

/// See `Function::explain`, `Function::graph` and `Function::report`.
std::string explain(ProgramCache& programs);
std::string graph_text(const ProgramCache& programs, std::string_view stage);
void write_report(ProgramCache& programs, const std::string& path);

}  // namespace stoker::driver
