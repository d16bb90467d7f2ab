#pragma once

// Compiles a graph with symbols once, and runs it at other sizes.

#include <c10/util/FunctionRef.h>

#include "differential.h"
#include "ir/symbols.h"

namespace stoker::test {

class Symbolic {
 public:
  /// `make` and the CPU backend see these values of the symbols.
  Symbolic(const ir::Dims& hints, c10::function_ref<ir::Graph()> make) : env_(hints) {
    const ir::SizeScope scope(env_);
    graph_ = std::make_shared<const ir::Graph>(make());
    const ir::Guards before = env_.guards();
    executable_ = backend_->compile(graph_);
    for (const ir::Guard& guard : env_.guards()) {
      EXPECT_EQ(std::ranges::count(before, guard), 1) << "compiling assumed " << to_text(guard);
    }
  }
  Symbolic(const ir::Dims& hints, std::string_view text)
      : Symbolic(hints, [&] { return ir::parse(text); }) {}

  const Executable& executable() const { return *executable_; }
  /// Whether the graph itself holds for these values.
  bool admits(const ir::Dims& values) const {
    return ir::first_failing(env_.guards(), values) == nullptr;
  }
  ir::Graph graph_at(const ir::Dims& values) const { return ir::specialized(*graph_, values); }

  Results run(const ir::Dims& values, Buffers inputs) const {
    const ir::SizeScope scope(values);
    Buffers outputs;
    for (const ir::Value output : graph_->outputs()) {
      outputs.emplace_back(ir::specialized(graph_->type(output), values));
    }
    return test::run(*executable_, std::move(inputs), std::move(outputs));
  }

  testing::AssertionResult matches_reference(const ir::Dims& values,
                                             const Trial& trial = {}) const {
    if (!admits(values)) {
      return testing::AssertionFailure() << "a guard fails";
    }
    const ir::Graph graph = graph_at(values);
    const Buffers inputs = random_inputs(graph, trial);
    auto same = agree(run(values, inputs), test::run("reference", graph, inputs), trial.tolerance);
    return same ? same : same << "\n" << ir::to_text(*graph_) << executable_->describe();
  }

 private:
  ir::ShapeEnv env_;
  std::shared_ptr<const ir::Graph> graph_;
  std::unique_ptr<Backend> backend_ = make_backend("cpu");
  std::unique_ptr<Executable> executable_;
};

}  // namespace stoker::test
