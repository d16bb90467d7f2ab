// An entry is one file, named by its key and the build: a checksum of that name and the contents,
// and then the contents. It is written under another name and renamed, and never synced, since the
// checksum catches a file that a crash leaves incomplete.
//
// The folder may hold the user's files too, under any name. So each of our names ends in a hash of
// its beginning, and a file is touched only if that or its checksum proves it to be ours.
//
// Listing the folder on every save would cost more than a kernel does. So each save first appends
// one byte for each block to a usage file, and the folder is listed only when that is over the
// limit.

#include "cache/disk_cache.h"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <ctime>
#include <mutex>
#include <set>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include "cache/build_id.h"
#include "support/check.h"
#include "support/environment.h"
#include "support/file.h"
#include "support/rounding.h"

namespace stoker::cache {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultMegabytes = 256;
constexpr int64_t kBlock = 4096;
constexpr std::string_view kEntrySuffix = ".stoker";
constexpr std::string_view kDraftSuffix = ".stoker-draft";
constexpr size_t kSignatureDigits = 16;
/// A hit marks its entry as used only if the last mark is older than this.
constexpr int64_t kMarkSeconds = 60;

int64_t blocks(int64_t bytes) { return divide_up(bytes, kBlock); }

bool is_private(const struct stat& status) {
  return status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

std::string signed_name(std::string_view stem, std::string_view suffix) {
  return concat(stem, '-', digest_of(stem, suffix).text().substr(0, kSignatureDigits), suffix);
}

bool is_signed(std::string_view name, std::string_view suffix) {
  return name == signed_name(name.substr(0, name.rfind('-', name.rfind('.'))), suffix);
}

std::string name_of(const Digest& key) {
  return signed_name(digest_of(build_id(), key).text(), kEntrySuffix);
}

std::string usage_file_name() { return signed_name("ledger", ".stoker-ledger"); }

/// What the entry of that name holds, if `file` is that entry, whole and no larger than `limit`.
std::optional<std::string> read_entry(const File& file, std::string_view name, int64_t limit) {
  const auto status = file.status();
  Digest checksum;
  if (!status || !is_private(*status) || status->st_size > limit ||
      std::cmp_less(status->st_size, sizeof checksum) || !file.read(&checksum, sizeof checksum)) {
    return std::nullopt;
  }
  std::string bytes(status->st_size - sizeof checksum, '\0');
  if (!file.read(bytes.data(), bytes.size()) || checksum != digest_of(name, bytes)) {
    return std::nullopt;
  }
  return bytes;
}

void warn_once(const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> given;
  std::unique_lock lock(mutex);
  if (given.insert(message).second) {
    lock.unlock();
    TORCH_WARN("stoker: ", message);
  }
}

fs::path default_folder() {
  if (const fs::path chosen = env_text("STOKER_CACHE_DIR"); !chosen.empty()) {
    return chosen;
  }
  // The XDG specification has a relative path ignored.
  if (const fs::path caches = env_text("XDG_CACHE_HOME"); caches.is_absolute()) {
    return caches / "stoker";
  }
  const fs::path home = env_text("HOME");
  return home.empty() ? home : home / ".cache" / "stoker";
}

int64_t default_limit() {
  const std::string text = env_text("STOKER_CACHE_MB");
  uint32_t megabytes = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), megabytes);
  if (error == std::errc() && *end == '\0') {
    return int64_t{megabytes} << 20;
  }
  if (!text.empty()) {
    warn_once(concat("STOKER_CACHE_MB is '", text, "', which is not a number of megabytes; using ",
                     kDefaultMegabytes));
  }
  return kDefaultMegabytes << 20;
}

}  // namespace

/// Files are opened through the descriptor that was checked, so the folder cannot be swapped.
class DiskCache::Folder : public File {
 public:
  struct Item {
    std::string name;
    int64_t blocks;
    std::pair<int64_t, int64_t> used;
  };

  explicit Folder(const fs::path& path)
      : File(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)), path_(path) {}

  File open(const std::string& name, int flags) const {
    return File(openat(descriptor(), name.c_str(), flags | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC,
                       S_IRUSR | S_IWUSR));
  }
  bool remove(const std::string& name) const {
    return unlinkat(descriptor(), name.c_str(), 0) == 0;
  }

  /// Entries, and the temporary files of writers that are running or were killed.
  std::vector<Item> items() const {
    std::vector<Item> result;
    std::error_code error;
    for (fs::directory_iterator it(path_, error), end; !error && it != end; it.increment(error)) {
      const std::string name = it->path().filename();
      struct stat status{};
      if (fstatat(descriptor(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0 &&
          S_ISREG(status.st_mode) && is_ours(name)) {
        result.push_back(
            {name, blocks(status.st_size), {status.st_mtim.tv_sec, status.st_mtim.tv_nsec}});
      }
    }
    return result;
  }

  /// Frees space for `wanted` blocks within `limit`. Evicting a quarter at once keeps listings
  /// rare.
  void reserve(int64_t wanted, int64_t limit) const {
    const File usage = open(usage_file_name(), O_WRONLY | O_APPEND | O_CREAT);
    const auto before = usage.status();
    if (!before) {
      return;
    }
    // A new usage file does not count the entries that were there before it.
    if (before->st_size > 0 && before->st_size + wanted <= limit &&
        write(usage.descriptor(), std::string(wanted, '.').data(), wanted) == wanted) {
      return;
    }
    std::vector<Item> by_age = items();
    std::ranges::sort(by_age, std::greater(), &Item::used);
    int64_t kept = wanted;
    bool full = false;
    for (const Item& item : by_age) {
      full = full || kept + item.blocks > limit * 3 / 4;
      if (!full || !remove(item.name)) {
        kept += item.blocks;
      }
    }
    std::ignore = ftruncate(usage.descriptor(), kept);
  }

 private:
  /// The first release named an entry by its bare key.
  bool is_ours(const std::string& name) const {
    return is_signed(name, kEntrySuffix) || is_signed(name, kDraftSuffix) ||
           (name.size() == 2 * sizeof(Digest) + kEntrySuffix.size() &&
            name.ends_with(kEntrySuffix) &&
            read_entry(open(name, O_RDONLY), name, kDefaultMegabytes << 20));
  }

  fs::path path_;
};

DiskCache::DiskCache(fs::path folder, int64_t limit) : path_(std::move(folder)), limit_(limit) {
  if (limit_ == 0) {
    problem_ = "its size limit is 0";
    return;
  }
  if (path_.empty()) {
    problem_ = "there is no home folder";
    return;
  }
  std::error_code ignored;
  fs::create_directories((path_ / "").parent_path().parent_path(), ignored);
  const int error = mkdir(path_.c_str(), S_IRWXU) == 0 ? 0 : errno;
  auto opened = std::make_shared<const Folder>(path_);
  if (const auto status = opened->status(); !status) {
    problem_ = concat(path_, " cannot be opened as a folder (",
                      std::generic_category().message(error), ")");
  } else if (!is_private(*status)) {
    problem_ = concat("other users can write to ", path_, ", and the cache holds machine code");
  } else {
    folder_ = std::move(opened);
  }
}

DiskCache DiskCache::open() {
  DiskCache disk(default_folder(), default_limit());
  if (!disk.folder_ && disk.limit_ != 0) {
    warn_once(concat("the disk cache is off, because ", disk.problem_,
                     ". Set STOKER_CACHE_DIR to a folder that only you can write to."));
  }
  return disk;
}

std::optional<std::string> DiskCache::load(const Digest& key) const {
  if (!folder_) {
    return std::nullopt;
  }
  const std::string name = name_of(key);
  const File file = folder_->open(name, O_RDONLY);
  std::optional<std::string> bytes = read_entry(file, name, limit_);
  if (const auto status = file.status();
      bytes && status && std::time(nullptr) - status->st_mtim.tv_sec > kMarkSeconds) {
    futimens(file.descriptor(), nullptr);
  }
  return bytes;
}

void DiskCache::save(const Digest& key, std::string_view bytes) const {
  const int64_t size = blocks(static_cast<int64_t>(sizeof(Digest) + bytes.size()));
  if (!folder_ || size > limit_ / kBlock) {
    return;
  }
  const std::string name = name_of(key);
  const Digest checksum = digest_of(name, bytes);
  const std::array<std::span<const std::byte>, 2> parts{std::as_bytes(std::span(&checksum, 1)),
                                                        std::as_bytes(std::span(bytes))};
  folder_->reserve(size, limit_ / kBlock);
  try {
    replace_file(folder_->descriptor(), name, signed_name(unique_stem(), kDraftSuffix),
                 S_IRUSR | S_IWUSR, parts);
  } catch (const std::system_error&) {
    // As on a full disk. A later load is a miss.
  }
}

Info DiskCache::info() const {
  Info info{.folder = path_, .limit = limit_, .problem = problem_};
  if (folder_) {
    for (const Folder::Item& item : folder_->items()) {
      info.entries += item.name.ends_with(kEntrySuffix) ? 1 : 0;
      info.bytes += item.blocks * kBlock;
    }
  }
  return info;
}

int64_t DiskCache::clear() const {
  int64_t removed = 0;
  if (folder_) {
    for (const Folder::Item& item : folder_->items()) {
      removed += folder_->remove(item.name) && item.name.ends_with(kEntrySuffix) ? 1 : 0;
    }
    folder_->remove(usage_file_name());
  }
  return removed;
}

}  // namespace stoker::cache
