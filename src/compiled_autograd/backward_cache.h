#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "compiled_autograd/key.h"
#include "driver/function.h"

namespace stoker::compiled_autograd {

/// The compiled function that serves every run of one structure. Safe to use from several threads.
class BackwardProgram {
 public:
  BackwardProgram(driver::Settings settings, Structure structure, std::vector<std::string> names,
                  std::string why_new);

  driver::Function& function() { return function_; }
  const std::string& name() const { return name_; }
  const Structure& structure() const { return structure_; }
  const std::string& node_name(size_t node) const { return node_names_[node]; }
  /// Such as "node 3 (MulBackward0)".
  std::string describe_node(size_t node) const;
  std::string explain(bool kernels) const;

  /// Notes that no program served a run with these details.
  void note_miss(const Details& details);
  /// For a recording of such a run: formulas for the sizes that have differed between the misses.
  driver::SizePattern generalize(const Details& details) const;
  /// Notes that one was recorded, for all runs that fit `pattern`.
  void note_recording(const Details& details, const driver::SizePattern& pattern);
  /// Notes that this node of a recording pinned a size. It, and those of its kind, count as having
  /// changed a constant.
  void note_pin(size_t node);
  /// Whether the node's numbers have changed, as an annealed loss weight does. From then on, those
  /// that can be are run-time scalars.
  bool has_changed(size_t node) const;
  /// The nodes, in order, whose constants keep changing all the same, as an index may. These are
  /// better run between two programs than inside one.
  std::vector<size_t> varying_nodes() const;

 private:
  void note_change(size_t node);

  std::string name_;
  driver::Function function_;
  Structure structure_;
  std::vector<std::string> node_names_;
  std::string why_new_;

  mutable std::mutex mutex_;
  Details last_recorded_;
  /// The latest few, the newest first.
  std::vector<Details> missed_;
  /// By node. Every pass reads them.
  std::vector<std::atomic<int>> number_changes_;
  std::atomic<bool> has_varying_nodes_ = false;
};

/// The programs of all scopes with one set of options. Safe to use from several threads.
class BackwardCache {
 public:
  /// The process's cache for `settings`, or a new one for descent. Throws `std::invalid_argument`
  /// for a wrong setting.
  static std::shared_ptr<BackwardCache> of(const driver::Settings& settings);

  explicit BackwardCache(driver::Settings settings) : settings_(std::move(settings)) {}

  /// The program for `structure`, which is made if there is none. Null if graphs have lately been
  /// too varied for that, and this structure has not been seen before.
  std::shared_ptr<BackwardProgram> find(const Structure& structure,
                                        c10::function_ref<std::string(size_t)> name_of_node);

 private:
  struct Entry {
    std::shared_ptr<BackwardProgram> program;
    uint64_t last_use;
    bool reused = false;
  };

  bool is_worth_compiling(uint64_t hash);
  std::string why_new(const Structure& structure, const std::vector<std::string>& names) const;
  void evict_oldest();

  const driver::Settings settings_;
  std::mutex mutex_;
  std::unordered_multimap<uint64_t, Entry> entries_;
  driver::BackwardPolicy policy_;
  uint64_t clock_ = 0;
  int64_t programs_made_ = 0;
};

}  // namespace stoker::compiled_autograd
