#include "support/files.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "support/check.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;
using Parts = std::span<const std::span<const std::byte>>;

constexpr const char* kAccessList = "system.posix_acl_access";

template <class Result>
Result checked(Result result) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category());
  }
  return result;
}

void write_all(int file, Parts parts) {
  for (std::span<const std::byte> part : parts) {
    while (!part.empty()) {
      part = part.subspan(checked(TEMP_FAILURE_RETRY(write(file, part.data(), part.size()))));
    }
  }
}

/// Such as /dev/fd/1, which stands for an open file, whatever has become of that file's name.
bool names_a_descriptor(const fs::path& link) {
  std::error_code ignored;
  return fs::equivalent(link.parent_path(), "/proc/self/fd", ignored);
}

void copy_permissions(const fs::path& from, const struct stat& status, int to) {
  mode_t mode = status.st_mode & ACCESSPERMS;
  // Only root may give a file away, and only a member may give it to a group.
  if (fchown(to, status.st_uid, status.st_gid) != 0 && fchown(to, -1, status.st_gid) != 0) {
    mode &= ~S_IRWXG;
  }
  // With an access list, the group's bits are only the limit for those whom it names.
  std::string list(XATTR_SIZE_MAX, '\0');
  if (const ssize_t size = getxattr(from.c_str(), kAccessList, list.data(), list.size());
      size > 0) {
    checked(fsetxattr(to, kAccessList, list.data(), size, 0));
  } else {
    fremovexattr(to, kAccessList);
  }
  checked(fchmod(to, mode));
}

/// Writes a draft beside `target`, and gives it that name once it is safely on disk.
void replace(const fs::path& target, Parts parts) {
  struct stat status{};
  const bool exists = stat(target.c_str(), &status) == 0;
  if (exists) {
    checked(faccessat(AT_FDCWD, target.c_str(), W_OK, AT_EACCESS));
  }
  const fs::path draft =
      target.parent_path() / concat("stoker-", getpid(), '-', std::random_device()(), ".partial");
  const int file = checked(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                                exists ? status.st_mode & S_IRWXU : DEFFILEMODE));
  const auto closes = c10::make_scope_exit([&] { close(file); });
  auto discards = c10::make_scope_exit([&] { unlink(draft.c_str()); });
  write_all(file, parts);
  if (exists) {
    copy_permissions(target, status, file);
  }
  checked(fsync(file));
  checked(rename(draft.c_str(), target.c_str()));
  discards.release();
}

void save(fs::path path, Parts parts) {
  // This throws for links that go round in a circle.
  const fs::file_status status = fs::status(path);
  for (; fs::is_symlink(path); path = path.parent_path() / fs::read_symlink(path)) {
    if (names_a_descriptor(path)) {
      return write_all(std::stoi(path.filename()), parts);
    }
  }
  if (!fs::exists(status) || fs::is_regular_file(status)) {
    return replace(path, parts);
  }
  const int stream = checked(open(path.c_str(), O_WRONLY | O_NOCTTY | O_CLOEXEC));
  const auto closes = c10::make_scope_exit([&] { close(stream); });
  write_all(stream, parts);
}

}  // namespace

void save_file(const fs::path& path, Parts parts) {
  try {
    save(path, parts);
  } catch (const std::system_error& error) {
    throw fs::filesystem_error("cannot write the file", path, error.code());
  }
}

}  // namespace stoker
