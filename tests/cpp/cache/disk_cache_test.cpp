#include "cache/disk_cache.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <chrono>
#include <fstream>
#include <list>

#include "child_process.h"
#include "temporary_folder.h"

namespace stoker::cache {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

constexpr int64_t kLimit = 1 << 20;

Digest key(int number) { return digest_of("test", std::to_string(number)); }
std::string contents(int number) { return std::string(10'000 + number, static_cast<char>(number)); }

/// Lets this process write files of `bytes` at most. Beyond that it dies, or the write fails.
void limit_files(rlim_t bytes, bool fatal) {
  const rlimit limit{bytes, bytes};
  setrlimit(RLIMIT_FSIZE, &limit);
  signal(SIGXFSZ, fatal ? +[](int) { raise(SIGKILL); } : SIG_IGN);
}

class DiskCacheTest : public testing::Test {
 protected:
  std::vector<fs::path> files(std::string_view extension) const {
    std::vector<fs::path> paths;
    for (const auto& entry : fs::directory_iterator(folder_)) {
      if (entry.path().extension() == extension) {
        paths.push_back(entry.path());
      }
    }
    return paths;
  }

  test::TemporaryFolder root_;
  fs::path folder_ = root_.path() / "new" / "stoker";
  DiskCache disk_{folder_, kLimit};
};

TEST(Digest, CoversWhereEachPartEnds) {
  EXPECT_NE(digest_of("ab", "c"), digest_of("a", "bc"));
  EXPECT_NE(digest_of("a"), digest_of("a", ""));
}

TEST_F(DiskCacheTest, KeepsEntriesPrivately) {
  EXPECT_EQ(disk_.load(key(1)), std::nullopt);
  disk_.save(key(1), contents(1));
  disk_.save(key(2), "");
  EXPECT_EQ(DiskCache(folder_, kLimit).load(key(1)), contents(1));
  EXPECT_EQ(disk_.load(key(2)), "");
  for (const fs::path& path : {folder_, files(".stoker")[0]}) {
    EXPECT_EQ(fs::status(path).permissions() & ~fs::perms::owner_all, fs::perms::none);
  }
}

TEST_F(DiskCacheTest, DamagedEntriesMissAndAreReplaced) {
  disk_.save(key(1), contents(1));
  const fs::path path = files(".stoker")[0];
  const std::vector<std::function<void()>> damages{
      [&] { fs::resize_file(path, 0); },
      [&] { fs::resize_file(path, 7); },
      [&] { fs::resize_file(path, 5000); },
      [&] { fs::resize_file(path, 2 * kLimit); },
      [&] { std::fstream(path).seekp(9000) << 'x'; },
      [&] { fs::permissions(path, fs::perms::others_write, fs::perm_options::add); },
      [&] {
        disk_.save(key(2), contents(2));
        fs::rename(files(".stoker")[files(".stoker")[0] == path ? 1 : 0], path);
      }};
  for (const auto& damage : damages) {
    damage();
    EXPECT_EQ(disk_.load(key(1)), std::nullopt);
    disk_.save(key(1), contents(1));
    EXPECT_EQ(disk_.load(key(1)), contents(1));
  }
}

TEST_F(DiskCacheTest, EvictsWhatWasUsedLongestAgo) {
  for (int i = 0; i < 60; ++i) {
    disk_.save(key(i), contents(i));
  }
  for (const fs::path& path : files(".stoker")) {
    fs::last_write_time(path, fs::last_write_time(path) - std::chrono::hours(1));
  }
  ASSERT_EQ(disk_.load(key(0)), contents(0));
  for (int i = 60; i < 120; ++i) {
    disk_.save(key(i), contents(i));
    ASSERT_LE(disk_.info().bytes, kLimit);
  }
  EXPECT_EQ(disk_.load(key(0)), contents(0));
  EXPECT_EQ(disk_.load(key(1)), std::nullopt);
  EXPECT_EQ(disk_.load(key(119)), contents(119));
  disk_.save(key(200), std::string(kLimit, 'x'));
  EXPECT_EQ(disk_.load(key(200)), std::nullopt);
}

TEST_F(DiskCacheTest, ClearRemovesEntriesAndNothingElse) {
  disk_.save(key(1), contents(1));
  std::ofstream(folder_ / "notes.txt") << "mine";
  EXPECT_EQ(disk_.info().entries, 1);
  EXPECT_EQ(disk_.clear(), 1);
  EXPECT_EQ(disk_.info().bytes, 0);
  EXPECT_EQ(files(".txt").size(), 1);
}

TEST_F(DiskCacheTest, TouchesNothingThatOnlyLooksLikeItsOwn) {
  disk_.save(key(0), contents(0));
  const fs::path entry = files(".stoker")[0];
  std::vector<fs::path> mine;
  for (const std::string& name :
       {std::string("model.stoker"), key(1).text() + ".stoker", std::string("2024-01.stoker-draft"),
        key(1).text() + "-0123456789abcdef.stoker", std::string("stoker-ledger")}) {
    fs::copy_file(entry, mine.emplace_back(folder_ / name));
  }
  fs::create_directory(folder_ / "runs.stoker");
  fs::copy_file(entry, mine.emplace_back(folder_ / "runs.stoker" / entry.filename()));
  const auto size = fs::file_size(entry);
  fs::remove(entry);
  fs::create_symlink(mine[0], mine.emplace_back(entry));
  EXPECT_EQ(disk_.info().bytes, 0);

  for (int i = 1; i < 200; ++i) {
    disk_.save(key(i), contents(i));
  }
  EXPECT_EQ(disk_.load(key(1)), std::nullopt);
  EXPECT_GT(disk_.clear(), 0);
  for (const fs::path& path : mine) {
    EXPECT_EQ(fs::file_size(path), size) << path;
  }
}

TEST_F(DiskCacheTest, ClearRemovesTornEntriesAndThoseOfTheFirstRelease) {
  disk_.save(key(1), contents(1));
  fs::resize_file(files(".stoker")[0], 0);
  const std::string name = key(2).text() + ".stoker";
  const Digest checksum = digest_of(name, "old");
  std::ofstream(folder_ / name).write(reinterpret_cast<const char*>(&checksum), sizeof checksum)
      << "old";
  fs::permissions(folder_ / name, fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(disk_.clear(), 2);
  EXPECT_TRUE(fs::is_empty(folder_));
}

TEST_F(DiskCacheTest, RefusesAFolderThatOthersCanWriteWithOneWarning) {
  disk_.save(key(1), contents(1));
  fs::permissions(folder_, fs::perms::group_write, fs::perm_options::add);
  setenv("STOKER_CACHE_DIR", folder_.c_str(), 1);
  testing::internal::CaptureStderr();
  const DiskCache refused = DiskCache::open();
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("other users can write"));
  testing::internal::CaptureStderr();
  DiskCache::open().save(key(2), contents(2));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_EQ(refused.load(key(1)), std::nullopt);
  EXPECT_EQ(files(".stoker").size(), 1);
}

TEST_F(DiskCacheTest, FollowsTheEnvironment) {
  unsetenv("STOKER_CACHE_DIR");
  setenv("XDG_CACHE_HOME", root_.path().c_str(), 1);
  setenv("STOKER_CACHE_MB", "3", 1);
  EXPECT_EQ(DiskCache::open().info().folder, root_.path() / "stoker");
  EXPECT_EQ(DiskCache::open().info().limit, 3 << 20);
  setenv("STOKER_CACHE_MB", "3 GB", 1);
  testing::internal::CaptureStderr();
  EXPECT_GT(DiskCache::open().info().limit, 3 << 20);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("'3 GB'"));
  unsetenv("STOKER_CACHE_MB");
}

TEST_F(DiskCacheTest, AFolderThatCannotBeMadeIsOnlyAMiss) {
  std::ofstream(folder_ / "file") << "in the way";
  const DiskCache disk(folder_ / "file" / "cache", kLimit);
  disk.save(key(1), contents(1));
  EXPECT_EQ(disk.load(key(1)), std::nullopt);
  EXPECT_THAT(disk.info().problem, HasSubstr("Not a directory"));
}

TEST_F(DiskCacheTest, AFullDiskLeavesNothingBehind) {
  EXPECT_TRUE(test::ChildProcess([&] {
                limit_files(5000, false);
                disk_.save(key(1), contents(1));
                return !disk_.load(key(1));
              }).succeeds());
  EXPECT_EQ(disk_.info().bytes, 0);
}

TEST_F(DiskCacheTest, EightProcessesShareItWhileSomeAreKilledMidWrite) {
  std::list<test::ChildProcess> children;
  for (int child = 0; child < 8; ++child) {
    children.emplace_back([&] {
      const DiskCache disk(folder_, kLimit);
      for (int i = 0; i < 150; ++i) {
        const int number = (i + (7 * child)) % 120;
        if (child % 2 == 1 && i == 10 * child) {
          limit_files(5000, true);
        }
        disk.save(key(number), contents(number));
        if (disk.load(key(i)).value_or(contents(i)) != contents(i)) {
          return false;
        }
      }
      return true;
    });
  }
  for (int child = 0; test::ChildProcess& process : children) {
    EXPECT_EQ(process.succeeds(), child++ % 2 == 0);
  }
  for (int i = 0; i < 120; ++i) {
    EXPECT_EQ(disk_.load(key(i)).value_or(contents(i)), contents(i));
    disk_.save(key(i), contents(i));
    EXPECT_EQ(disk_.load(key(i)), contents(i));
  }
  EXPECT_LE(disk_.info().bytes, kLimit);
  EXPECT_THAT(files(".stoker-draft"), testing::IsEmpty());
}

}  // namespace
}  // namespace stoker::cache
