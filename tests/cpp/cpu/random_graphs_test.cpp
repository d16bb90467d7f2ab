#include "random_graphs.h"

#include "symbolic.h"

namespace stoker::test {
namespace {

void check_graphs(int64_t rows, uint64_t first, uint64_t count) {
  for (const uint64_t seed : graph_seeds(first, count)) {
    const ir::Graph graph = GraphMaker(seed, rows).make();
    ASSERT_TRUE(matches_reference(graph, "cpu", graph_trial(seed)))
        << "seed " << seed << "\n"
        << make_backend("cpu")->compile(std::make_shared<const ir::Graph>(graph))->describe();
  }
}

TEST(RandomGraphs, MatchTheReferenceWhenSmall) { check_graphs(6, 0, 30); }
TEST(RandomGraphs, MatchTheReferenceInTiles) { check_graphs(1002, 1000, 20); }

TEST(RandomGraphs, MatchTheReferenceAtSizesTheyWereNotCompiledFor) {
  int64_t runs = 0;
  const auto seeds = graph_seeds(2000, 24);
  for (const uint64_t seed : seeds) {
    // Sizes that are equal by chance, and a first schedule with or without tiles.
    const Symbolic graph(seed % 2 == 0 ? ir::Dims{6, 6, 6} : ir::Dims{600, 8, 5},
                         [&] { return GraphMaker(seed, ir::Size::symbol(0)).make(); });
    for (const ir::Dims& values :
         std::vector<ir::Dims>{{2, 2, 2}, {7, 4, 9}, {401, 5, 4}, {768, 7, 6}, {9, 9, 5}}) {
      if (graph.admits(values)) {
        ASSERT_TRUE(graph.matches_reference(values, graph_trial(seed))) << "seed " << seed;
        ++runs;
      }
    }
  }
  EXPECT_GT(runs, 3 * std::ssize(seeds));
}

}  // namespace
}  // namespace stoker::test
