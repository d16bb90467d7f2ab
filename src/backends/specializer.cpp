#include "backends/specializer.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <set>

#include "backends/segmented.h"
#include "ir/symbols.h"
#include "support/check.h"

namespace stoker::backends {
namespace {

/// Enough for a batch, a short last one, and a few buckets of lengths.
constexpr size_t kMostSpecializations = 8;

class Specializer final : public Backend {
 public:
  explicit Specializer(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

  std::unique_ptr<Executable> compile(std::shared_ptr<const ir::Graph> graph) override;
  bool takes_symbols() const override { return false; }
  void release_memory() override { backend_->release_memory(); }

  /// Runs compile too, and a backend is promised one graph at a time.
  std::unique_ptr<Executable> compile_static(std::shared_ptr<const ir::Graph> graph) {
    const std::scoped_lock lock(mutex_);
    std::unique_ptr<Executable> executable = backend_->compile(std::move(graph));
    STOKER_ASSERT(executable != nullptr, "the backend returned nothing");
    return executable;
  }

 private:
  std::unique_ptr<Backend> backend_;
  std::mutex mutex_;
};

class Specializations final : public Executable, public report::Timed {
 public:
  /// Compiles for the hints at once, so that a graph that the backend refuses fails here.
  Specializations(Specializer& backend, ir::Subgraph graph)
      : backend_(backend), graph_(std::move(graph)) {
    for (const ir::Node& node : graph_->nodes()) {
      std::ranges::copy(ir::symbols_in(node), std::inserter(symbols_, symbols_.end()));
    }
    for_current_sizes();
  }

  Outcome run(std::span<void* const> inputs, std::span<void* const> outputs) override {
    std::shared_ptr<Executable> executable;
    try {
      executable = for_current_sizes();
    } catch (const std::exception& error) {
      return {.failure = concat("the backend cannot compile for these sizes: ", error.what())};
    }
    return executable->run(inputs, outputs);
  }

  std::string describe() const override { return latest()->describe(); }
  report::Timeline timeline() const override { return timeline_of(*latest()); }
  int64_t kernels_built() const override { return latest()->kernels_built(); }
  int64_t kernels_loaded() const override { return latest()->kernels_loaded(); }

 private:
  struct Entry {
    ir::Dims values;
    std::shared_ptr<Executable> executable;
  };

  std::shared_ptr<Executable> latest() const {
    const std::scoped_lock lock(mutex_);
    return entries_.front().executable;
  }

  std::shared_ptr<Executable> for_current_sizes() {
    const ir::SymbolValues all = ir::SizeScope::values();
    ir::Dims values;
    for (const int symbol : symbols_) {
      values.push_back(all[symbol]);
    }
    const std::scoped_lock lock(mutex_);
    if (const auto known = std::ranges::find(entries_, values, &Entry::values);
        known != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, known);
    } else {
      auto graph = std::make_shared<const ir::Graph>(ir::specialized(*graph_, all));
      entries_.push_front({std::move(values), backend_.compile_static(std::move(graph))});
      entries_.resize(std::min(entries_.size(), kMostSpecializations));
    }
    return entries_.front().executable;
  }

  Specializer& backend_;
  ir::Subgraph graph_;
  std::set<int> symbols_;
  mutable std::mutex mutex_;
  /// The most recently used first.
  std::list<Entry> entries_;
};

std::unique_ptr<Executable> Specializer::compile(std::shared_ptr<const ir::Graph> graph) {
  return ir::has_symbols(*graph) ? std::make_unique<Specializations>(*this, std::move(graph))
                                 : compile_static(std::move(graph));
}

}  // namespace

std::unique_ptr<Backend> with_specialization(std::unique_ptr<Backend> backend) {
  return backend->takes_symbols() ? std::move(backend)
                                  : std::make_unique<Specializer>(std::move(backend));
}

}  // namespace stoker::backends
