#include "support/log.h"

#include <cstdio>

#include "support/check.h"
#include "support/environment.h"

namespace stoker {

bool log_enabled() { return env_flag("STOKER_LOG"); }

void log_line(std::string_view message) {
  if (log_enabled()) {
    const std::string text = concat("stoker: ", message, "\n");
    std::fwrite(text.data(), 1, text.size(), stderr);
  }
}

}  // namespace stoker
