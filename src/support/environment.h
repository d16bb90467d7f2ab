#pragma once

#include <c10/util/env.h>

#include <string>

namespace stoker {

/// Empty for a variable that is not set.
inline std::string env_text(const char* name) { return c10::utils::get_env(name).value_or(""); }

/// Whether the variable is set to anything but "", "0", "false", "no" or "off", in any case.
bool env_flag(const char* name);

}  // namespace stoker
