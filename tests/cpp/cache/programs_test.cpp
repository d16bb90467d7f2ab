#include "cache/programs.h"

#include <gtest/gtest.h>
#include <stoker/ir/text.h>

#include "passes/simplify.h"
#include "support/check.h"
#include "temporary_folder.h"

namespace stoker::cache {
namespace {

ir::Graph source(int line, std::string_view op = "exp") {
  return ir::parse(concat("%x: f32[4] = input\n%dead = neg %x @ \"a.py\":1\n%y = ", op,
                          " %x @ \"a.py\":", line, "\nreturn %y\n"));
}

class ProgramsTest : public testing::Test {
 protected:
  Prepared prepared(const ir::Graph& graph, int64_t setting = 0) {
    return prepare(disk_, graph, std::array{setting}, [&] {
      ++made_;
      return Prepared{{passes::remove_dead_code(graph), graph}, {setting, -1}};
    });
  }

  test::TemporaryFolder folder_;
  DiskCache disk_{folder_.path(), 1 << 20};
  int made_ = 0;
};

TEST_F(ProgramsTest, AHitRunsNoPassAndShowsTodaysLines) {
  prepared(source(7));
  const Prepared hit = prepared(source(8));
  EXPECT_EQ(made_, 1);
  ASSERT_EQ(hit.graphs.size(), 2);
  EXPECT_EQ(ir::to_text(hit.graphs[0]), ir::to_text(passes::remove_dead_code(source(8))));
  EXPECT_EQ(ir::to_text(hit.graphs[1]), ir::to_text(source(8)));
  EXPECT_EQ(hit.numbers, (std::vector<int64_t>{0, -1}));
}

TEST_F(ProgramsTest, AnotherGraphOrSettingMisses) {
  prepared(source(7));
  EXPECT_EQ(prepared(source(7, "sin")).graphs[0][1].op, ir::Op::Sin);
  EXPECT_EQ(prepared(source(7), 5).numbers[0], 5);
  EXPECT_EQ(made_, 3);
}

}  // namespace
}  // namespace stoker::cache
