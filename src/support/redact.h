#pragma once

// Note [What messages may show]
// People paste warnings, `explain()` and reports into bug reports, and send exported files to
// others. So these name a source file without its folder. They show no string that the user's code
// holds, since any may be a secret, and no number that an environment variable holds. Text that is
// of no use unless it is shown, such as a key, a source line or another library's error, passes
// through `redacted`.

#include <string>
#include <string_view>

namespace stoker {

/// A source file's name, without its folder.
inline std::string_view file_name(std::string_view path) {
  return path.substr(path.rfind('/') + 1);
}

/// Such as " (model.py:3)", to follow a message. Empty if there is no file.
std::string cite_line(std::string_view file, int line);

/// Whether an environment variable has just this value. Very short values match by chance, and so
/// do not count.
bool is_environment_value(std::string_view text);

/// With `$NAME` for each long value of an environment variable, and `<path>` for each absolute
/// path.
std::string redacted(std::string_view text);

}  // namespace stoker
