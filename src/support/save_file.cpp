#include "support/save_file.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <system_error>

#include "support/check.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

constexpr const char* kAccessList = "system.posix_acl_access";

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
    system_call(fsetxattr(to, kAccessList, list.data(), size, 0));
  } else {
    fremovexattr(to, kAccessList);
  }
  system_call(fchmod(to, mode));
}

/// The new file gets the name only once it is safely on disk.
void replace(const fs::path& target, FileParts parts) {
  struct stat status{};
  const bool exists = stat(target.c_str(), &status) == 0;
  if (exists) {
    system_call(faccessat(AT_FDCWD, target.c_str(), W_OK, AT_EACCESS));
  }
  const fs::path draft = target.parent_path() / concat("stoker-", unique_stem(), ".partial");
  const mode_t mode = exists ? status.st_mode & S_IRWXU : DEFFILEMODE;
  replace_file(AT_FDCWD, target, draft, mode, parts, [&](const File& file) {
    if (exists) {
      copy_permissions(target, status, file.descriptor());
    }
    system_call(fsync(file.descriptor()));
  });
}

void save(fs::path path, FileParts parts) {
  // This throws for a cycle of links.
  const fs::file_status status = fs::status(path);
  for (; fs::is_symlink(path); path = path.parent_path() / fs::read_symlink(path)) {
    if (names_a_descriptor(path)) {
      return write_all(std::stoi(path.filename()), parts);
    }
  }
  if (!fs::exists(status) || fs::is_regular_file(status)) {
    return replace(path, parts);
  }
  const File stream(open(path.c_str(), O_WRONLY | O_NOCTTY | O_CLOEXEC));
  system_call(stream.descriptor());
  write_all(stream.descriptor(), parts);
}

}  // namespace

void save_file(const fs::path& path, FileParts parts) {
  try {
    save(path, parts);
  } catch (const std::system_error& error) {
    throw fs::filesystem_error("cannot write the file", path, error.code());
  }
}

}  // namespace stoker
