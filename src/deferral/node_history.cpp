#include "deferral/node_history.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>

namespace stoker::deferral {
namespace {

/// A whole training loop may be one call.
constexpr size_t kMostSegmentsRemembered = 256;

}  // namespace

void NodeHistory::restart() {
  next_node_ = at::sequence_number::peek();
  marks_.assign(1, Mark{next_node_});
  words_.clear();
  sizes_.clear();
  savers_.clear();
  memory_.clear();
  numbers_.clear();
  is_freed_.clear();
  memory_at_passes_ = {};
}

bool NodeHistory::has_new_node() const { return at::sequence_number::peek() != next_node_; }

void NodeHistory::note_step(const Step& step, const OpKey& key) {
  const uint64_t before = std::exchange(next_node_, at::sequence_number::peek());
  const bool may_save = key.needs_gradient && !step.scalars.empty();
  // A write may make a saved tensor unusable.
  if (next_node_ != before || may_save ||
      (step.operation->op && std::ranges::any_of(key.tensors, &OpKey::Tensor::is_written) &&
       !step.is_in_backward)) {
    words_.append({step.own_form, (next_node_ - before) << 1 | (may_save ? 1 : 0)});
    if (step.sizes.is_exact()) {
      sizes_.push_back(static_cast<int64_t>(step.hash_of_sizes));
    } else {
      sizes_.append(key.sizes);
    }
  }
  if (may_save) {
    savers_.push_back({&step, static_cast<int>(numbers_.size()) + step.first_number(),
                       next_node_ == before + 1 ? std::optional(before) : std::nullopt});
  }
}

void NodeHistory::note_view(const OpKey& key) {
  const uint64_t before = std::exchange(next_node_, at::sequence_number::peek());
  words_.push_back(next_node_ - before);
  words_.append(key.words);
  words_.append(key.constants);
  sizes_.append(key.sizes);
}

void NodeHistory::note_cut(const Segment& segment) {
  if (has_new_node() || next_node_ == first_node() || marks_.size() == kMostSegmentsRemembered) {
    return restart();
  }
  words_.append({static_cast<uint64_t>(segment.position().slots), segment.numbers().size()});
  for (int index = 0; index < segment.position().slots; ++index) {
    const Slot& slot = segment.slots()[index];
    memory_.push_back(
        {slot.kind == Slot::Kind::Input ? weaken(slot.storage) : slot.weak,
         slot.kind == Slot::Kind::Made ? std::nullopt : std::optional(slot.byte_offset)});
  }
  numbers_.insert(numbers_.end(), segment.numbers().begin(), segment.numbers().end());
  marks_.push_back({next_node_, words_.size(), sizes_.size(), savers_.size(), memory_.size()});
}

void NodeHistory::note_freed(std::span<torch::autograd::Node* const> nodes) {
  is_freed_.resize(at::sequence_number::peek() - first_node());
  for (const torch::autograd::Node* node : nodes) {
    is_freed_[node->sequence_nr() - first_node()] = true;
  }
  // What is left of each dead storage would keep malloc from joining the free blocks around it. The
  // memory of a loop's turn is dead two turns later.
  for (Memory& memory : std::span(memory_).subspan(memory_at_passes_[0])) {
    if (memory.storage.expired()) {
      memory.storage.reset();
    }
  }
  std::shift_left(memory_at_passes_.begin(), memory_at_passes_.end(), 1);
  memory_at_passes_.back() = memory_.size();
}

bool NodeHistory::is_freed(uint64_t node) const {
  return node - first_node() < is_freed_.size() && is_freed_[node - first_node()];
}

const NodeHistory::Mark& NodeHistory::mark_before(uint64_t node) const {
  return *std::prev(std::ranges::upper_bound(marks_, node, {}, &Mark::node));
}

}  // namespace stoker::deferral
