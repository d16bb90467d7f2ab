#pragma once

#include <string_view>

namespace stoker {

/// Whether `STOKER_LOG` is on. Worth asking only before a message that is costly to make.
bool log_enabled();
/// Under `STOKER_LOG`, it writes to standard error. Messages of two threads never interleave.
void log_line(std::string_view message);

}  // namespace stoker
