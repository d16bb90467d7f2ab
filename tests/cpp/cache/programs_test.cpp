#include "cache/programs.h"

#include <gtest/gtest.h>
#include <stoker/ir/text.h>

#include "ir/shape_env.h"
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

TEST_F(ProgramsTest, AnEntryServesTheHintsForWhichItsGuardsHold) {
  const auto is_short = [&](int64_t hint) {
    ir::ShapeEnv env(std::array{hint});
    const ir::SizeScope scope(env);
    const ir::Graph graph = ir::parse("%x: f32[s0] = input\nreturn %x");
    // What the caller has assumed must not hide what the passes ask.
    env.assume({ir::Guard::Kind::NonNegative, hint - ir::Size::symbol(0)});
    const Prepared found = prepare(disk_, graph, {}, [&] {
      ++made_;
      return Prepared{{graph}, {graph.type(0).sizes[0] < 100}};
    });
    EXPECT_TRUE(hint < 100 || ir::first_failing(env.guards(), std::array{int64_t{99}}) != nullptr);
    return found.numbers[0] != 0;
  };
  for (const int64_t hint : {7, 200, 99, 100, 2, 5000}) {
    EXPECT_EQ(is_short(hint), hint < 100);
  }
  EXPECT_EQ(made_, 2);
}

}  // namespace
}  // namespace stoker::cache
