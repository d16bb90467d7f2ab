#include "support/file.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "support/check.h"

namespace stoker {

File::~File() {
  if (descriptor_ >= 0) {
    close(descriptor_);
  }
}

std::optional<struct stat> File::status() const {
  struct stat result{};
  return fstat(descriptor_, &result) == 0 ? std::optional(result) : std::nullopt;
}

bool File::read(void* data, size_t size) const {
  return ::read(descriptor_, data, size) == static_cast<ssize_t>(size);
}

int64_t system_call(int64_t result) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category());
  }
  return result;
}

void write_all(int descriptor, FileParts parts) {
  for (std::span<const std::byte> part : parts) {
    while (!part.empty()) {
      part = part.subspan(
          system_call(TEMP_FAILURE_RETRY(write(descriptor, part.data(), part.size()))));
    }
  }
}

std::string unique_stem() { return concat(getpid(), '-', std::random_device()()); }

void replace_file(int folder, const std::filesystem::path& target,
                  const std::filesystem::path& draft, mode_t mode, FileParts parts,
                  c10::function_ref<void(const File&)> finish) {
  const File file(openat(folder, draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  system_call(file.descriptor());
  auto discards = c10::make_scope_exit([&] { unlinkat(folder, draft.c_str(), 0); });
  write_all(file.descriptor(), parts);
  if (finish) {
    finish(file);
  }
  system_call(renameat(folder, draft.c_str(), folder, target.c_str()));
  discards.release();
}

}  // namespace stoker
