#pragma once

// The disk cache: a private folder of checksummed files that any number of processes share without
// locks. Nothing that is wrong with the folder or a file is an error; it is a miss.

#include <compare>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "support/hash.h"

namespace stoker::cache {

struct Info {
  std::filesystem::path folder;
  int64_t entries = 0;
  /// On disk, in whole blocks.
  int64_t bytes = 0;
  int64_t limit = 0;
  /// Why the cache is not in use, or empty if it is.
  std::string problem;
};

class DiskCache {
 public:
  /// A disabled cache: every load misses, and a save does nothing.
  DiskCache() = default;
  /// Makes the folder if it is missing. `limit` is in bytes, and 0 turns the cache off.
  DiskCache(std::filesystem::path folder, int64_t limit);

  /// The cache that the environment names. Warns, once for each cause, if it cannot be used.
  static DiskCache open();

  /// Only what this very build of stoker saved, with this LLVM and this torch, is ever found.
  std::optional<std::string> load(const Digest& key) const;
  /// Readers see all of the entry or none. Evicts the least recently used beyond the limit.
  void save(const Digest& key, std::string_view bytes) const;

  Info info() const;
  /// Removes every entry, of any build, and no other file. Returns how many there were.
  int64_t clear() const;

 private:
  class Folder;

  std::filesystem::path path_;
  int64_t limit_ = 0;
  std::string problem_;
  /// Null unless the cache is in use.
  std::shared_ptr<const Folder> folder_;
};

}  // namespace stoker::cache
