#pragma once

// What it takes to run a forward a second time, as it ran the first.

#include <optional>
#include <span>
#include <vector>

#include "capture/bytes.h"
#include "capture/memory_watch.h"
#include "capture/private_draws.h"
#include "driver/program/borrowed_generators.h"
#include "driver/variants/capture.h"
#include "driver/variants/variant.h"

namespace stoker::driver {

/// Gives the tensor that a call had for a root of its variant.
using RootLookup = c10::function_ref<at::Tensor(int)>;

/// What a replay and its backward pass are about to change: generators, and inputs. It watches the
/// other inputs. See Note [Writes that no version counter sees].
class StartingState {
 public:
  StartingState(const Variant& variant, const BoundTensors& bound);

  /// To be called after the replay. Only its `BorrowedGenerators` knows where it began to draw,
  /// since other threads may draw at any time.
  void note_draws(const Variant& variant);
  /// To be called after the replay, before anything else refers to the inputs' storages. Unless
  /// `keeps_copies`, a change cannot be rewound.
  void watch_inputs(const BoundTensors& bound, bool keeps_copies);
  /// From now on it holds no memory for its watches.
  void weaken_watches();
  /// Whether one of these roots has other contents or other memory than it had, its version aside.
  bool has_changed(std::span<const int> roots, RootLookup root_at) const;
  /// Makes such changes part of a rewind. Returns a root for which it cannot.
  std::optional<int> cover_changes(RootLookup root_at);
  /// Makes an in-place update of a root part of a rewind, which gives the root `version` again. The
  /// graph of a rerun then raises where eager's does. Returns false if there is no copy.
  bool cover_update(size_t stretch, const at::Tensor& root, int64_t version);
  /// Tells the variant which inputs were copied, as it seems needlessly, on being updated. If
  /// later calls are to copy them all the same, a large copy counts as a loss.
  void note_updates(c10::function_ref<bool(int root)> is_updated, bool keeps_copying) const;

  /// Whether a rewind puts this stretch of the program's memory back.
  bool covers(size_t stretch) const;
  /// Its own aliases of those stretches.
  std::vector<at::Tensor> aliases() const;

 private:
  friend class Rewind;
  friend class DrawRewind;

  struct Memory {
    size_t stretch = 0;
    at::Tensor tensor;
    capture::ByteCopy bytes;
    int64_t version = 0;
  };

  /// An input whose `.data` is assigned to.
  struct Rebound {
    at::Tensor tensor;
    at::Tensor data;
  };

  /// A stretch that the program only reads.
  struct Input {
    size_t stretch = 0;
    capture::MemoryWatch watch;
    /// An assignment to `.data` would free it.
    c10::Storage storage;
  };

  /// Fills in each one's `bytes`.
  static void take_copies(std::vector<Memory>& memory);
  /// Whether the root, which starts `distance` bytes into the input, has been given other memory.
  bool is_rebound(const Input& input, int root, int64_t distance, const at::Tensor& tensor) const;

  const Signature& signature() const { return variant_->program.signature(); }

  const Variant* variant_;
  std::vector<Input> inputs_;
  bool keeps_copies_ = false;
  std::span<const at::Generator> generators_;
  std::vector<BorrowedGenerators::Borrowed> draws_;
  std::vector<Memory> memory_;
  std::vector<Rebound> rebound_;
  /// False if the written inputs were too large to keep.
  bool is_whole_ = true;
};

/// Puts the inputs of a starting state back for as long as it lives.
class Rewind {
 public:
  explicit Rewind(const StartingState& start);
  Rewind(const Rewind&) = delete;
  Rewind& operator=(const Rewind&) = delete;
  ~Rewind();

 private:
  std::vector<StartingState::Memory> memory_;
  std::vector<StartingState::Rebound> rebound_;
};

/// The same for its generators.
class DrawRewind {
 public:
  /// Private generators are safe from other threads. But recorders, checkpoints and code that sets
  /// a generator's state know only the shared ones. A device's is always shared, since its fused
  /// kernels take no other.
  enum class Generators : uint8_t { Private, Shared };

  DrawRewind(const StartingState& start, Generators generators);
  DrawRewind(const DrawRewind&) = delete;
  DrawRewind& operator=(const DrawRewind&) = delete;
  ~DrawRewind();

  /// Whether what has been drawn since is just what the replay drew.
  bool matches_replay() const;

 private:
  const StartingState& start_;
  std::optional<capture::PrivateDraws> private_;
  /// By stream.
  std::vector<at::Generator> generators_;
  /// The shared ones, and what they go back to.
  std::vector<std::pair<at::Generator, runtime::GeneratorState>> shared_;
};

/// Holds the storage of some tensors weakly, so that it is freed with its last other owner. The
/// tensors must be aliases that nobody else has, and must not be read until they are restored.
class WeakMemory {
 public:
  void add(const at::Tensor& alias);
  bool empty() const { return aliases_.empty(); }
  /// Gives each its memory back, or returns false if any has been freed.
  bool restore();

 private:
  std::vector<std::pair<at::Tensor, c10::weak_intrusive_ptr<c10::StorageImpl>>> aliases_;
};

/// Tells whether a recorded call could have been rerun, had it been a replay with no backward
/// program.
class RerunForecast {
 public:
  RerunForecast(std::span<const capture::Wiring::Memory> memory, std::span<const at::Tensor> roots);
  bool would_fail(std::span<const at::Tensor> roots) const;

 private:
  struct Input {
    int root;
    capture::ByteRange range;
    int64_t version;
    uint64_t sample;
  };

  std::vector<Input> inputs_;
  int64_t bytes_written_ = 0;
};

inline capture::Refusal update_refusal() {
  return {.cause =
              "its backward pass would have to run it again, but its inputs have been changed "
              "in place by then",
          .remedy = "Update them after the backward pass, or out of place."};
}

/// Set for a forward that writes more of its inputs than a `StartingState` keeps, so that a replay
/// of it could never be rerun.
std::optional<capture::Refusal> overwrite_refusal(const Capture& capture);

/// False if hashing the inputs that are shared with NumPy would cost about what a replay gains.
bool can_afford_watches(const Variant& variant, const BoundTensors& bound);

/// 0 for a tensor that has none.
int64_t version_of(const at::Tensor& tensor);

}  // namespace stoker::driver
