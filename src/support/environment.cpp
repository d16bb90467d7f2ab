#include "support/environment.h"

#include <strings.h>

#include <algorithm>
#include <array>

namespace stoker {

bool env_flag(const char* name) {
  const std::string value = env_text(name);
  return std::ranges::none_of(std::array{"", "0", "false", "no", "off"},
                              [&](const char* off) { return strcasecmp(value.c_str(), off) == 0; });
}

}  // namespace stoker
