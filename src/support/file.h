#pragma once

#include <c10/util/FunctionRef.h>
#include <sys/stat.h>

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

namespace stoker {

/// The contents of a file, one part after another.
using FileParts = std::span<const std::span<const std::byte>>;

/// Owns a file descriptor, which is negative if the file could not be opened.
class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  std::optional<struct stat> status() const;
  /// For a regular file, which gives fewer bytes only at its end.
  bool read(void* data, size_t size) const;

 private:
  int descriptor_;
};

/// Passes on the result of a system call, or throws `std::system_error` if it failed.
int64_t system_call(int64_t result);

/// Throws `std::system_error`.
void write_all(int descriptor, FileParts parts);

/// For the name of a temporary file. Process ids alone repeat between containers that share a
/// folder.
std::string unique_stem();

/// Replaces `target` atomically: writes the new file `draft`, lets `finish` work on it, and renames
/// it. Relative paths start at the open `folder`. Throws `std::system_error`, and then removes
/// `draft`.
void replace_file(int folder, const std::filesystem::path& target,
                  const std::filesystem::path& draft, mode_t mode, FileParts parts,
                  c10::function_ref<void(const File&)> finish = nullptr);

}  // namespace stoker
