#include "compiled_autograd/backward_cache.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "driver/variants/program_cache.h"
#include "support/check.h"

namespace stoker::compiled_autograd {
namespace {

constexpr size_t kMaxPrograms = 256;
constexpr size_t kMaxMissesKept = 8;

}  // namespace

BackwardProgram::BackwardProgram(driver::Settings settings, Structure structure,
                                 std::vector<std::string> names, std::string why_new)
    : name_(settings.name),
      function_(std::move(settings)),
      structure_(std::move(structure)),
      node_names_(std::move(names)),
      why_new_(std::move(why_new)),
      number_changes_(node_names_.size()) {}

std::string BackwardProgram::describe_node(size_t node) const {
  return concat("node ", node, " (", node_names_[node], ")");
}

std::string BackwardProgram::explain(bool kernels) const {
  const size_t count = node_names_.size();
  const std::string nodes =
      count == 1 ? node_names_.front()
                 : concat(count, " nodes, from ", node_names_.front(), " to ", node_names_.back());
  return concat(name_, " covers ", nodes, ".\nIt was made because ", why_new_, ".\n",
                function_.explain({.kernels = kernels, .is_brief = true}));
}

void BackwardProgram::note_miss(const Details& details) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(missed_, details) == 0) {
    missed_.resize(std::min(missed_.size(), kMaxMissesKept - 1));
    missed_.insert(missed_.begin(), details);
  }
}

driver::SizePattern BackwardProgram::generalize(const Details& details) const {
  const bool takes_symbols = function_.programs().takes_symbols();
  const std::lock_guard lock(mutex_);
  return details.generalize(takes_symbols ? missed_ : std::span<const Details>());
}

void BackwardProgram::note_change(size_t node) {
  if (driver::BackwardPolicy::keeps_changing(++number_changes_[node])) {
    has_varying_nodes_ = true;
  }
}

void BackwardProgram::note_recording(const Details& details, const driver::SizePattern& pattern) {
  const std::lock_guard lock(mutex_);
  for (const size_t node : details.nodes_with_other_numbers(last_recorded_, pattern)) {
    note_change(node);
  }
  last_recorded_ = details;
}

void BackwardProgram::note_pin(size_t node) {
  for (size_t other = node; other < node_names_.size(); ++other) {
    if (node_names_[other] == node_names_[node]) {
      note_change(other);
    }
  }
}

bool BackwardProgram::has_changed(size_t node) const { return number_changes_[node] > 0; }

std::vector<size_t> BackwardProgram::varying_nodes() const {
  std::vector<size_t> nodes;
  if (has_varying_nodes_) {
    for (size_t node = 0; node < number_changes_.size(); ++node) {
      if (driver::BackwardPolicy::keeps_changing(number_changes_[node])) {
        nodes.push_back(node);
      }
    }
  }
  return nodes;
}

std::shared_ptr<BackwardCache> BackwardCache::of(const driver::Settings& settings) {
  if (settings.demand() == driver::Demand::Chosen) {
    return std::make_shared<BackwardCache>(settings);
  }
  using Options = std::tuple<bool, std::string, double, std::string>;
  static std::mutex mutex;
  // Never destroyed: programs hold tensors and machine code, whose owners may go first at exit.
  static auto& caches = *new std::map<Options, std::shared_ptr<BackwardCache>>();

  const Options options{settings.fullgraph, settings.rng, settings.memory_budget, settings.backend};
  const std::lock_guard lock(mutex);
  auto found = caches.find(options);
  if (found == caches.end()) {
    const driver::Function validated(settings);
    found = caches.emplace(options, std::make_shared<BackwardCache>(settings)).first;
  }
  return found->second;
}

std::shared_ptr<BackwardProgram> BackwardCache::find(
    const Structure& structure, c10::function_ref<std::string(size_t)> name_of_node) {
  const uint64_t hash = structure.hash();
  const std::lock_guard lock(mutex_);
  ++clock_;
  for (auto [next, end] = entries_.equal_range(hash); next != end; ++next) {
    if (Entry& entry = next->second; entry.program->structure() == structure) {
      entry.last_use = clock_;
      entry.reused = true;
      return entry.program;
    }
  }
  if (!is_worth_compiling(hash)) {
    return nullptr;
  }

  std::vector<std::string> names;
  for (size_t node = 0; node < structure.size(); ++node) {
    names.push_back(name_of_node(node));
  }
  std::string cause = why_new(structure, names);
  driver::Settings settings = settings_;
  settings.name = concat("backward program ", ++programs_made_);
  settings.pure = true;
  auto program = std::make_shared<BackwardProgram>(std::move(settings), structure, std::move(names),
                                                   std::move(cause));
  if (entries_.size() >= kMaxPrograms) {
    evict_oldest();
  }
  entries_.emplace(hash, Entry{program, clock_});
  return program;
}

bool BackwardCache::is_worth_compiling(uint64_t hash) {
  const ptrdiff_t unreused = std::ranges::count_if(entries_, [&](const auto& item) {
    return !item.second.reused && driver::BackwardPolicy::is_recent(clock_ - item.second.last_use);
  });
  return policy_.admits(hash, unreused);
}

std::string BackwardCache::why_new(const Structure& structure,
                                   const std::vector<std::string>& names) const {
  if (entries_.empty()) {
    return "the cache was empty";
  }
  const auto likeness = [&](const auto& item) {
    const auto [node, same_kind] = structure.difference_from(item.second.program->structure());
    return std::tuple(same_kind, node, item.second.last_use);
  };
  const BackwardProgram& nearest =
      *std::ranges::max_element(entries_, {}, likeness)->second.program;
  const auto [node, same_kind] = structure.difference_from(nearest.structure());
  if (same_kind) {
    return concat(nearest.describe_node(node), " is connected otherwise than in ", nearest.name());
  }
  const std::string here = node < names.size() ? names[node] : "missing";
  const std::string there = node < nearest.structure().size() ? nearest.node_name(node) : "none";
  return concat("node ", node, " is ", here, ", where ", nearest.name(), " has ", there);
}

void BackwardCache::evict_oldest() {
  entries_.erase(std::ranges::min_element(entries_, {},
                                          [](const auto& item) { return item.second.last_use; }));
}

}  // namespace stoker::compiled_autograd
