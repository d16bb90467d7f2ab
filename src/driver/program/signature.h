#pragma once

#include <span>
#include <string>
#include <vector>

#include "capture/call_log.h"
#include "capture/functionalize.h"
#include "capture/trace.h"
#include "driver/host/host.h"
#include "driver/program/write_locks.h"

namespace stoker::driver {

/// The tensors of one replay.
struct BoundTensors {
  /// Graph inputs that the caller supplies, ahead of those that come from roots.
  Tensors leading;
  /// The values of the symbols. A backward pass is given those of its forward. Counts get theirs
  /// in the run.
  ir::Dims symbols;
  /// By root. Undefined for one that is not guarded.
  Tensors roots;
  /// The start of each stretch of memory in the wiring.
  c10::SmallVector<void*, 16> memory;
  Tensors outputs;
  Tensors results;
  /// The custom ops that the run called.
  capture::CallLog calls;
  /// See `Prologue`.
  std::shared_ptr<void> memo;
  /// The call that is being replayed, and the guard that accepted it. Null in a backward pass.
  Call* call = nullptr;
  HostGuard* guard = nullptr;
  /// What a backward pass has instead, if it has host code.
  const WatchedBackward* watched = nullptr;
  /// Held from the run until its gradients are assigned.
  GradientLocks gradient_locks;
};

/// The guards on the tensors of one recording: their metadata, their gradients, which of them are
/// one and the same, which overlap, and the device that new ones go to.
class Signature {
 public:
  /// `guards` are all that the recording and the compiler have assumed.
  Signature(const capture::Trace& trace, std::vector<capture::Wiring::Memory> memory,
            const ir::Guards& guards);

  /// Fills in `bound.symbols`, `bound.roots` and `bound.memory` if every guard holds. If not, says
  /// why in `reason`.
  bool bind(std::span<const at::Tensor> arguments, BoundTensors& bound,
            std::string* reason = nullptr) const;
  /// Whether the state, and these first arguments, have their recorded metadata.
  bool fits_so_far(std::span<const at::Tensor> arguments, std::string* reason) const;
  /// Empty unless these first arguments fit, and give all of its symbols.
  std::optional<int64_t> value_of(ir::Size size, std::span<const at::Tensor> arguments) const;
  /// After `bind`: whether the program and the host may use their memory in either order.
  bool is_apart_from(std::span<const HostMemory> memory, const BoundTensors& bound) const;
  /// A quick test on the metadata of the arguments that a guard accepts a call with. Lists of
  /// another length are not ruled out.
  bool rules_out(std::span<const at::Tensor> arguments) const;

  const capture::Symbols& symbols() const { return symbols_; }
  /// The guards that `bind` tests, and those on counts, which only the run can.
  const ir::Guards& guards() const { return guards_; }
  const ir::Guards& checks() const { return checks_; }
  std::span<const capture::Root> roots() const { return roots_; }
  std::span<const capture::Wiring::Memory> memory() const { return memory_; }
  /// See `capture::Trace`.
  std::span<const ir::Device> devices() const { return devices_; }
  std::span<const ir::Device> current_devices() const { return current_devices_; }
  bool guards_grads() const { return guards_grads_; }
  int arguments() const { return static_cast<int>(argument_roots_.size()); }
  /// None for an argument that was undefined.
  std::optional<int> root_of_argument(int position) const { return argument_roots_[position]; }

 private:
  bool bind_symbols(std::span<const at::Tensor> arguments, BoundTensors& bound,
                    std::string* reason) const;
  bool check_guards(const BoundTensors& bound, std::string* reason) const;
  bool bind_roots(std::span<const at::Tensor> arguments, BoundTensors& bound,
                  std::string* reason) const;
  bool check_current_devices(std::string* reason) const;
  bool check_identities(const BoundTensors& bound, std::string* reason) const;
  bool bind_memory(BoundTensors& bound, std::string* reason) const;
  bool check_overlaps(const BoundTensors& bound, ir::Device device, std::string* reason) const;

  capture::Symbols symbols_;
  ir::Guards guards_;
  ir::Guards checks_;
  std::vector<capture::Root> roots_;
  std::vector<capture::Wiring::Memory> memory_;
  std::vector<std::optional<int>> argument_roots_;
  /// The state tensors that are not also arguments, sorted.
  std::vector<const c10::TensorImpl*> state_;
  std::vector<ir::Device> devices_;
  std::vector<ir::Device> current_devices_;
  size_t made_arguments_;
  bool guards_grads_;
  bool guards_hooks_;
  bool writes_;
};

}  // namespace stoker::driver
