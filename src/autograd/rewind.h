#pragma once

// What it takes to run a forward a second time, as it ran the first.

#include <optional>
#include <span>
#include <vector>

#include "capture/private_draws.h"
#include "driver/generator_loan.h"
#include "driver/variant.h"

namespace stoker::autograd {

/// What a replay and its backward pass are about to change: generators, and inputs.
class StartingState {
 public:
  StartingState(const driver::Variant& variant, const driver::Frame& frame);

  /// To be called after the replay. Only its loan knows where it began to draw, since other threads
  /// may draw at any time.
  void note_draws(const driver::Variant& variant);
  /// Whether a rewind puts this stretch of the program's memory back.
  bool covers(size_t stretch) const;
  /// What this root showed before the forward assigned to its `.data`, or else the root.
  const at::Tensor& data_of(const at::Tensor& root) const;
  /// Its own aliases of those stretches.
  std::vector<at::Tensor> aliases() const;

 private:
  friend class Rewind;
  friend class DrawRewind;

  struct Memory {
    size_t stretch = 0;
    at::Tensor tensor;
    std::vector<std::byte> bytes;
    int64_t version = 0;
  };

  /// An input whose `.data` the forward assigns to.
  struct Rebound {
    at::Tensor tensor;
    at::Tensor data;
  };

  std::span<const at::Generator> generators_;
  std::vector<driver::GeneratorLoan::Lent> draws_;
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
  /// a generator's state know only the shared ones.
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
  /// What the shared ones go back to.
  std::vector<runtime::GeneratorState> states_;
};

/// Lets the memory of some tensors die with its other owners. The tensors must be aliases that
/// nobody else has, and must not be read until they are restored.
class WeakMemory {
 public:
  void add(const at::Tensor& alias);
  bool empty() const { return aliases_.empty(); }
  /// Gives each its memory back, or returns false if any has died.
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
    const capture::Wiring::Memory* memory;
    int64_t version;
    uint64_t sample;
  };

  std::vector<Input> inputs_;
  int64_t bytes_written_ = 0;
};

/// 0 for a tensor that has none.
int64_t version_of(const at::Tensor& tensor);

/// A hash of a stretch of memory, to catch the writes that no version counter sees. A large stretch
/// is only sampled. `root` is its first root.
uint64_t sample_of(const capture::Wiring::Memory& memory, const at::Tensor& root);

}  // namespace stoker::autograd
