#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include <memory>
#include <optional>
#include <span>

#include "driver/forward/call_node.h"
#include "driver/forward/rewind.h"
#include "driver/variants/program_cache.h"

namespace stoker::capture {
class Recorder;
}  // namespace stoker::capture

namespace stoker::driver {

/// The backward passes of a replayed forward.
///
/// It runs one of the variant's backward programs. A pass that none of them covers, such as one
/// with `create_graph` or with gradients for other results, runs the forward again eagerly, as a
/// checkpoint does. That pass and all later ones go through the graph that this makes.
class CompiledBackward final : public CallBackward {
 public:
  /// `bound` is that of a run whose results have not been made yet.
  CompiledBackward(const std::shared_ptr<ProgramCache>& programs, VariantRef variant,
                   const BoundTensors& bound, StartingState start);
  CompiledBackward(const CompiledBackward&) = delete;
  CompiledBackward& operator=(const CompiledBackward&) = delete;
  ~CompiledBackward() override { note_updates(); }

  /// Saves what the backward programs read. `hooks` is null unless saved-tensor hooks are in force.
  void save(const BoundTensors& bound, std::shared_ptr<HookRecord> hooks);

  std::string name() const override { return "StokerBackward"; }

  /// The same for calls that would splice the same graph into a recording, and never reused. It is
  /// 0 if there is no program that this one could run.
  uint64_t inline_key() const;
  ir::SymbolValues symbols() const { return symbols_; }
  /// The tensors that the programs read.
  std::span<const torch::autograd::SavedVariable> saved() const { return saved_; }
  /// The forward's inputs that the programs read directly, as a custom backward may.
  std::vector<at::Tensor> roots_read() const;

 private:
  /// A tensor, and the version that it had after the call.
  struct Watched {
    at::Tensor tensor;
    int64_t version;
  };
  /// The same, without keeping the tensor's memory.
  struct WatchedOutput {
    c10::VariableVersion counter;
    int64_t version;
    /// None if eager is known not to save it.
    std::optional<capture::MemoryWatch> memory;

    bool is_modified() const { return counter.current_version() != version; }
    /// As by a write through `.data`.
    bool has_changed() const {
      return memory && memory->is_exposed() && !is_modified() && memory->has_changed();
    }
  };
  /// A pass that a program served, and in which eager would have freed nodes.
  struct Release {
    std::vector<bool> results;
    Wanted wanted;
  };
  struct Rerun;

  std::optional<variable_list> run_compiled(variable_list& gradients, const Wanted& wanted,
                                            Handover* handover) override;
  void prepare_eager_graph() override;
  void release(const std::vector<bool>& results, const Wanted& wanted) override;
  void list_edges(edge_list& edges) const override;
  void drop_all();
  void weaken_arguments();
  void note_updates() const;

  /// Whether it still has all that the programs read.
  bool has_saved() const;
  /// The error that eager gives if a tensor that it saved for this pass has been modified.
  std::optional<std::string> modification(const Backward& backward) const;
  /// Whether a tensor that eager saved for this pass has changed without a new version. Eager then
  /// mixes its new values with what it computed from the old, at other points than a program does.
  bool sees_changed_data(const Backward& backward) const;
  std::optional<variable_list> replay(const variable_list& gradients, const Wanted& wanted,
                                      Handover* handover);
  std::optional<variable_list> run_program(const Backward& backward, BoundTensors& bound,
                                           Handover* handover);

  /// Unpacks what this pass has not. Hooks count on that, to recompute or to free what they hold.
  void unpack_the_rest();

  /// A root that has been changed for good since the call, so that there can be no rerun.
  std::optional<int> changed_input();
  std::string function_name() const;
  void charge_rerun() const;
  /// Runs the user's function again. The autograd graph of that run becomes the eager graph.
  Rerun rerun(bool records);
  /// None if it did not draw the replay's random numbers.
  std::optional<Rerun> try_rerun(bool records, DrawRewind::Generators generators);
  void call_again(Rerun& rerun, capture::Recorder* recorder) const;
  InnerGraph graph_of(Rerun& rerun, edge_list roots) const;
  void apply_releases(const Rerun& rerun);
  /// Records the backward of a rerun, for a variant that takes this one's place. None if it cannot.
  std::optional<variable_list> record_again(ProgramCache& programs, variable_list& gradients,
                                            const Wanted& wanted);

  std::weak_ptr<ProgramCache> programs_;
  VariantRef variant_;
  /// Those of the call. Whatever looks at the variant's sizes opens an `ir::SizeScope` on them.
  ir::Dims symbols_;
  /// Empty once no program can run any more.
  std::vector<torch::autograd::SavedVariable> saved_;
  std::vector<Watched> roots_;
  WeakMemory weak_arguments_;
  c10::SmallVector<WatchedOutput, 2> outputs_;
  /// None once the forward cannot, or need not, run again.
  std::optional<StartingState> start_;
  /// Whether a rerun has to undo an in-place update of an input.
  bool has_outlived_update_ = false;
  capture::CallLog calls_;
  std::shared_ptr<void> memo_;
  std::vector<Release> releases_;

  // See Note [Saved-tensor hooks]. A checkpoint's hooks need only the first.
  std::shared_ptr<HookRecord> hook_record_;
  std::optional<at::impl::SavedTensorDefaultHooksTLS> hooks_;
  std::vector<Fingerprint> fingerprints_;
  /// For each of `saved_`, the last graph task that unpacked it.
  std::vector<int> unpacked_in_;
};

/// Stands in for an argument. The argument itself would make a cycle if an in-place op later gave
/// it a history that leads to this call's nodes, as `x += f(x)` does.
at::Tensor stand_in(const at::Tensor& argument);

/// The variant's program for a pass with these gradients, with `bound` bound to it, or null.
/// `bound` has the forward's symbols.
const Backward* find_backward(const Variant& variant, const variable_list& gradients,
                              RootLookup root_at, BoundTensors& bound,
                              std::string* reason = nullptr);

/// Whether this thread is in a rerun. A compiled function that it calls must simply run, as it did
/// in the recording.
bool is_rerunning();

}  // namespace stoker::driver
