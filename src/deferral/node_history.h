#pragma once

// Which of a call's ops made autograd's nodes, and so what those have saved. See Note [Skipping a
// backward pass].

#include <array>
#include <optional>
#include <vector>

#include "deferral/segment.h"
#include "engine/nodes.h"

namespace stoker::deferral {

class NodeHistory {
 public:
  /// A step with numbers that autograd may have saved, and its node where that is certain.
  struct Saver {
    const Step* step;
    /// Counted through all the segments of the history.
    int first_number;
    std::optional<uint64_t> node;
  };
  /// A slot of an earlier segment.
  struct Memory {
    WeakStorage storage;
    /// None for a result, which is its whole storage.
    std::optional<int64_t> byte_offset;
  };
  /// Where a segment starts in each of the history's lists.
  struct Mark {
    uint64_t node = 0;
    size_t words = 0;
    size_t sizes = 0;
    size_t savers = 0;
    size_t memory = 0;
  };

  /// No pass that reaches an earlier node will be skipped.
  void restart();
  /// Whether a node has been made for the op that has just arrived.
  bool has_new_node() const;
  void note_step(const Step& step, const OpKey& key);
  /// For an op that is no step, and has a new node.
  void note_view(const OpKey& key);
  /// The segment is about to be reset.
  void note_cut(const Segment& segment);
  /// A pass is about to free what these have saved. None was made before the history starts.
  void note_freed(std::span<torch::autograd::Node* const> nodes);

  bool is_freed(uint64_t node) const;
  uint64_t first_node() const { return marks_.front().node; }
  /// The start of the segment that made this node.
  const Mark& mark_before(uint64_t node) const;
  std::span<const uint64_t> words_since(const Mark& mark) const {
    return std::span(words_).subspan(mark.words);
  }
  /// The integers that those words leave out.
  std::span<const int64_t> sizes_since(const Mark& mark) const {
    return std::span(sizes_).subspan(mark.sizes);
  }
  std::span<const Saver> savers_since(const Mark& mark) const {
    return std::span(savers_).subspan(mark.savers);
  }
  std::span<const Memory> memory_since(const Mark& mark) const {
    return std::span(memory_).subspan(mark.memory);
  }
  std::span<const Number> earlier_numbers() const { return numbers_; }

 private:
  c10::SmallVector<Mark, 4> marks_;
  uint64_t next_node_ = 0;
  Words words_;
  Integers sizes_;
  c10::SmallVector<Saver, 32> savers_;
  std::vector<Memory> memory_;
  /// Its size at each of the latest passes.
  std::array<size_t, 3> memory_at_passes_{};
  std::vector<Number> numbers_;
  c10::SmallVector<bool, 128> is_freed_;
};

}  // namespace stoker::deferral
