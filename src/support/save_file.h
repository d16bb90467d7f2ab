#pragma once

#include <filesystem>

#include "support/file.h"

namespace stoker {

/// Saves a file of the user's. An existing one is replaced at once or not at all, and keeps its
/// permissions. Links are followed. A pipe, a device or `/dev/stdout` is simply written to. Throws
/// `std::filesystem::filesystem_error`, also for a file that is read-only.
void save_file(const std::filesystem::path& path, FileParts parts);

}  // namespace stoker
