#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "report/timeline.h"

namespace stoker::report {

struct Section {
  /// Such as "Forward".
  std::string title;
  Timeline timeline;
};

struct Report {
  std::string function;
  /// The programs of one call, in the order in which they run.
  std::vector<Section> parts;
  std::string explanation;
};

/// One self-contained HTML page, with no script. It quotes the source files that the origins name.
/// See Note [What messages may show].
std::string render(const Report& report);

/// As `save_file`.
void write(const Report& report, const std::filesystem::path& path);

}  // namespace stoker::report
