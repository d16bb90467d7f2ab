// What takes another process. tests/python/test_saving.py has the rest.

#include "support/save_file.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>

#include "child_process.h"
#include "temporary_folder.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

class SaveFile : public testing::Test {
 protected:
  SaveFile() { std::ofstream(path_) << "old"; }

  void save() const {
    const std::string contents(1000, 'x');
    save_file(path_, std::array{std::as_bytes(std::span(contents))});
  }

  test::TemporaryFolder folder_;
  fs::path path_ = folder_.path() / "file";
};

TEST_F(SaveFile, AKilledWriterLeavesTheOldFileAndAPrivateDraft) {
  fs::permissions(path_, fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_FALSE(test::ChildProcess([&] {
                 const rlimit limit{100, 100};
                 setrlimit(RLIMIT_FSIZE, &limit);
                 signal(SIGXFSZ, [](int) { raise(SIGKILL); });
                 save();
                 return true;
               }).succeeds());
  EXPECT_EQ(fs::file_size(path_), 3);
  int files = 0;
  for (const auto& entry : fs::directory_iterator(folder_.path())) {
    EXPECT_EQ(entry.status().permissions(), fs::status(path_).permissions());
    ++files;
  }
  EXPECT_EQ(files, 2);
}

TEST_F(SaveFile, AReadOnlyFileIsAnError) {
  fs::permissions(folder_.path(), fs::perms::all);
  fs::permissions(path_, fs::perms::owner_read);
  EXPECT_TRUE(test::ChildProcess([&] {
                // Root may write to any file.
                constexpr uid_t kNobody = 65534;
                std::ignore = seteuid(kNobody);
                try {
                  save();
                } catch (const fs::filesystem_error& error) {
                  return error.code() == std::errc::permission_denied && error.path1() == path_;
                }
                return false;
              }).succeeds());
  EXPECT_EQ(fs::file_size(path_), 3);
}

}  // namespace
}  // namespace stoker
