// Does the work of PyTorch's `AccumulateGrad`, and reads its private autograd metadata.

#include "deferral/shortcut.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <unordered_map>

#include "capture/pending_use.h"
#include "deferral/exposure.h"
#include "driver/program/aliases.h"
#include "engine/graph_walk.h"
#include "runtime/aten_types.h"

namespace stoker::deferral {
namespace {

using capture::PendingUse;
using engine::Node;
using torch::autograd::AccumulateGrad;

bool has_hooks(Node& node) {
  return engine::GraphWalk::has_pre_hooks(node) || !node.post_hooks().empty();
}

/// Autograd makes these by itself, with no op to show what they save, for a view whose base has
/// been written.
bool is_rebuilt_view(Node& node) {
  return std::strstr(typeid(node).name(), "AsStrided") != nullptr;
}

bool is_ordinary_leaf(AccumulateGrad& leaf) {
  const at::Tensor& variable = leaf.variable;
  const auto* meta = torch::autograd::impl::get_autograd_meta(variable);
  return variable.requires_grad() && is_plain(*variable.unsafeGetTensorImpl()) && !meta->grad_fn_ &&
         !meta->grad_dtype_ && !meta->allow_grad_dtype_mismatch_ &&
         !leaf.tensor_post_acc_grad_hooks();
}

const at::Tensor& gradient_of(const AccumulateGrad& leaf) {
  return leaf.variable.unsafeGetTensorImpl()->grad();
}

const std::string& argument_name(const Step& step, const Step::Scalar& scalar) {
  return step.operation->op->schema().arguments()[scalar.place.position].name();
}

/// The numbers of a call. See `Shortcut::Followed`.
struct Numbers {
  Numbers(const NodeHistory& history, const Segment& segment)
      : earlier(history.earlier_numbers()), present(segment.numbers()) {}

  Number operator[](int index) const {
    return index < 0 ? earlier[std::ssize(earlier) + index] : present[index];
  }

  std::span<const Number> earlier;
  std::span<const Number> present;
};

/// Finds where the numbers that one node saved turn up among those of the pass.
class NumberFollower {
 public:
  NumberFollower(Shortcut& shortcut, Numbers numbers, std::span<const Shortcut::Walked> walked)
      : shortcut_(shortcut), numbers_(numbers), first_(walked.front().first->first_number()) {
    for (const auto& [step, node] : walked) {
      steps_.emplace(node, step);
    }
  }

  void add(const NodeHistory::Saver& saver, bool has_run) {
    const Step& step = *saver.step;
    const int first = saver.first_number - static_cast<int>(numbers_.earlier.size());
    const auto uses_of = [&](size_t i) {
      return capture::pending_uses(rule_of(step, i)->derivative,
                                   argument_name(step, step.scalars[i]),
                                   numbers_[first + static_cast<int>(i)].scalar(), {});
    };
    std::vector<PendingUse> all;
    for (size_t i = 0; i < step.scalars.size(); ++i) {
      std::ranges::move(uses_of(i), std::back_inserter(all));
    }
    for (size_t i = 0; i < step.scalars.size(); ++i) {
      const int index = first + static_cast<int>(i);
      const std::vector<PendingUse> own = uses_of(i);
      const bool is_wrapped = step.scalars[i].is_wrapped;
      if ((own.empty() && !is_wrapped) || (saver.node && !has_run)) {
        continue;
      }
      const capture::ScalarRule* rule = rule_of(step, i);
      if (saver.node && !is_wrapped && rule->derivative_domain.holds_at(numbers_[index].scalar()) &&
          capture::can_follow(own, all) && find_uses(index, own, *saver.node)) {
        shortcut_.followed.push_back({index, rule});
      } else {
        shortcut_.pinned.emplace_back(index, numbers_[index]);
      }
    }
  }

 private:
  static const capture::ScalarRule* rule_of(const Step& step, size_t scalar) {
    return step.operation->parameters[step.scalars[scalar].place.position].rule;
  }

  bool find_uses(int source, std::span<const PendingUse> uses, uint64_t node) {
    const size_t before = shortcut_.derived.size();
    for (auto [found, end] = steps_.equal_range(node); found != end; ++found) {
      const Step& step = *found->second;
      for (int index = step.first_number(); const Step::Scalar& scalar : step.scalars) {
        const auto use = std::ranges::find_if(uses, [&](const PendingUse& pending) {
          return pending.use.op == capture::rule_name(step.operation->name) &&
                 pending.use.argument == argument_name(step, scalar) &&
                 capture::is_same_number(numbers_[index].scalar(), pending.number_passed());
        });
        if (use != uses.end()) {
          shortcut_.derived.push_back({source, index - first_, use->use.function});
        }
        ++index;
      }
    }
    return shortcut_.derived.size() > before;
  }

  Shortcut& shortcut_;
  Numbers numbers_;
  int first_;
  std::unordered_multimap<uint64_t, const Step*> steps_;
};

/// Lists the inputs that the pass reads. Returns false if it draws, writes one that `start` does
/// not, or finds one that no step has had.
bool find_reads(Shortcut& shortcut, const Slots& slots, const Step& start,
                std::span<const NodeHistory::Memory> earlier) {
  std::unordered_multimap<const c10::StorageImpl*, int> indices;
  for (int index = 0; index < std::ssize(earlier); ++index) {
    indices.emplace(earlier[index].storage._unsafe_get_target(), index);
  }
  std::set<int> read;
  for (const Step* step : shortcut.end->path(&start)) {
    for (const Step::Operand& operand : step->operands) {
      if (slots[operand.slot].kind == Slot::Kind::Made) {
        continue;
      }
      read.insert(operand.slot);
      if (operand.is_written && std::ranges::none_of(start.operands, [&](const auto& declared) {
            return declared.is_written && declared.slot == operand.slot;
          })) {
        return false;
      }
    }
    if (step->operation->draws) {
      return false;
    }
  }
  for (const int index : read) {
    const Slot& slot = slots[index];
    Shortcut::Read& added = shortcut.reads.emplace_back(
        Shortcut::Read{.slot = index, .bytes = slot.bytes, .byte_offset = slot.byte_offset});
    for (auto [found, end] = indices.equal_range(slot.storage); found != end; ++found) {
      if (earlier[found->second].byte_offset.value_or(slot.byte_offset) == slot.byte_offset) {
        added.earlier.push_back(found->second);
      }
    }
    if (index >= start.slots && added.earlier.empty()) {
      return false;
    }
  }
  return true;
}

struct Stretch {
  c10::StorageImpl* storage = nullptr;
  int64_t byte_offset = 0;

  bool operator==(const Stretch&) const = default;
};

/// What the pass would read now. None if the slots that it may be are no longer one.
std::optional<Stretch> locate(const Shortcut::Read& read, const Slots& slots,
                              std::span<const NodeHistory::Memory> earlier) {
  std::optional<Stretch> found;
  if (read.slot < slots.size()) {
    if (!slots[read.slot].is_current()) {
      return std::nullopt;
    }
    found = {slots[read.slot].storage, slots[read.slot].byte_offset};
  }
  for (const int index : read.earlier) {
    const auto& [storage, byte_offset] = earlier[index];
    const Stretch stretch{storage._unsafe_get_target(), byte_offset.value_or(read.byte_offset)};
    // The host may have shrunk the storage, and another thread may have yet to write it.
    if (storage.expired() || found.value_or(stretch) != stretch ||
        stretch.byte_offset + read.bytes > static_cast<int64_t>(stretch.storage->nbytes()) ||
        (Claim::on(*stretch.storage) != nullptr && slots.find(*stretch.storage) < 0)) {
      return std::nullopt;
    }
    // There are no snapshots on a device.
    if (stretch.storage->device_type() != c10::kCPU && is_exposed(*stretch.storage)) {
      return std::nullopt;
    }
    found = stretch;
  }
  return found;
}

bool admits(const Shortcut& shortcut, const Numbers& given) {
  const auto takes_same_branch = [&](const Shortcut::Followed& one) {
    const c10::Scalar number = given[one.number].scalar();
    return one.rule->derivative_domain.holds_at(number) &&
           (number.toDouble() != 1 ||
            std::ranges::none_of(one.rule->derivative, &capture::ScalarUse::skips_one));
  };
  return std::ranges::all_of(shortcut.pinned,
                             [&](const auto& one) { return given[one.first] == one.second; }) &&
         std::ranges::all_of(shortcut.followed, takes_same_branch);
}

/// Returns false unless what is left of the pass's results is one for each new gradient.
bool find_gradients(Shortcut& shortcut, const Segment& segment, const Step& start,
                    const BackwardGraph& graph, const std::vector<bool>& had_gradient) {
  std::vector<int> kept;
  for (int leaf = 0; leaf < std::ssize(graph.leaves); ++leaf) {
    const at::Tensor& gradient = gradient_of(*graph.leaves[leaf]);
    if (had_gradient[leaf] || !gradient.defined()) {
      continue;
    }
    const c10::TensorImpl& impl = *gradient.unsafeGetTensorImpl();
    const int slot = is_plain(impl) ? segment.slots().find(*storage_in(impl)) : -1;
    if (slot < start.slots || segment.slots()[slot].kind != Slot::Kind::Made) {
      return false;
    }
    kept.push_back(slot);
    shortcut.new_gradients.push_back({leaf, slot, segment.slots()[slot].bytes,
                                      runtime::type_of(gradient), runtime::byte_offset(impl)});
  }
  std::vector<int> live = segment.live_slots();
  std::erase_if(live, [&](int slot) { return slot < start.slots; });
  std::ranges::sort(kept);
  return kept == live;
}

}  // namespace

std::optional<BackwardGraph> BackwardGraph::of(const BackwardRequest& request,
                                               const NodeHistory& history) {
  std::optional<BackwardGraph> graph;
  if (request.create_graph || !request.accumulate || !request.outputs.empty()) {
    return graph;
  }
  auto& [since, words, sizes, nodes, leaves] = graph.emplace();
  words.push_back(request.keep_graph ? 1 : 0);
  const uint64_t thread = at::RecordFunction::currentThreadId();
  const uint64_t end = at::sequence_number::peek();
  uint64_t oldest = end;
  c10::SmallVector<bool, 256> is_listed(end - history.first_node());
  thread_local ska::flat_hash_map<const Node*, uint64_t> leaf_numbers;
  const auto add_edge = [&](const engine::Edge& edge) {
    Node* const node = edge.function.get();
    if (node == nullptr) {
      words.push_back(0);
      return true;
    }
    if (auto* leaf = engine::exactly<AccumulateGrad>(*node)) {
      const auto [known, is_new] = leaf_numbers.emplace(node, leaves.size());
      words.push_back(known->second << 2 | 1);
      if (!is_new) {
        return true;
      }
      leaves.push_back(leaf);
      if (has_hooks(*node) || !is_ordinary_leaf(*leaf)) {
        return false;
      }
      append_layout(words, sizes, *leaf->variable.unsafeGetTensorImpl());
      return true;
    }
    const uint64_t number = end - 1 - node->sequence_nr();
    if (node->thread_id() != thread || number >= is_listed.size() ||
        history.is_freed(node->sequence_nr())) {
      return false;
    }
    words.push_back((number << 30 | edge.input_nr) << 2 | 2);
    if (!std::exchange(is_listed[number], true)) {
      nodes.push_back(node);
      oldest = std::min(oldest, node->sequence_nr());
    }
    return true;
  };
  bool is_skippable = std::ranges::all_of(request.roots, add_edge);
  for (size_t i = 0; is_skippable && i < nodes.size(); ++i) {
    Node& node = *nodes[i];
    words.push_back(reinterpret_cast<uintptr_t>(&typeid(node)));
    is_skippable = !has_hooks(node) && std::ranges::all_of(node.next_edges(), add_edge);
  }
  for (const Node* leaf : leaves) {
    leaf_numbers.erase(leaf);
  }
  if (!is_skippable) {
    graph.reset();
    return graph;
  }
  since = history.mark_before(oldest);
  words.append(history.words_since(since).begin(), history.words_since(since).end());
  sizes.append(history.sizes_since(since).begin(), history.sizes_since(since).end());
  return graph;
}

std::shared_ptr<Shortcut> Shortcut::learn(const Segment& segment, std::span<const Walked> walked,
                                          const NodeHistory& history, const BackwardGraph& graph,
                                          const std::vector<bool>& had_gradient) {
  const Step& start = *walked.front().first->parent;
  auto shortcut = std::make_shared<Shortcut>();
  shortcut->end = &segment.position();
  const auto is_formula = [](Node* node) {
    return engine::is_built_in(*node) && !is_rebuilt_view(*node);
  };
  if (!std::ranges::all_of(graph.nodes, is_formula) ||
      !find_reads(*shortcut, segment.slots(), start, history.memory_since(graph.since)) ||
      !find_gradients(*shortcut, segment, start, graph, had_gradient)) {
    return nullptr;
  }
  shortcut->sizes.assign(graph.sizes.begin(), graph.sizes.end());
  shortcut->symbols.assign(segment.symbols().begin(), segment.symbols().end());
  shortcut->numbers.assign(segment.numbers().begin() + start.numbers, segment.numbers().end());
  std::vector<uint64_t> reached;
  std::ranges::transform(graph.nodes, std::back_inserter(reached), &Node::sequence_nr);
  std::ranges::sort(reached);
  NumberFollower follower(*shortcut, {history, segment}, walked);
  for (const NodeHistory::Saver& saver : history.savers_since(graph.since)) {
    follower.add(saver, saver.node && std::ranges::binary_search(reached, *saver.node));
  }
  return shortcut;
}

bool Shortcut::has_sizes_of(const Segment& segment, const BackwardGraph& graph) const {
  return std::ranges::equal(segment.symbols(),
                            std::span(symbols).first(segment.symbols().size())) &&
         std::ranges::equal(graph.sizes, sizes);
}

bool Shortcut::take(Segment& segment, const NodeHistory& history,
                    const BackwardGraph& graph) const {
  const Numbers given(history, segment);
  if (!has_sizes_of(segment, graph) || !admits(*this, given)) {
    return false;
  }
  c10::SmallVector<std::pair<const Read*, Stretch>, 32> new_inputs;
  for (const Read& read : reads) {
    const auto stretch = locate(read, segment.slots(), history.memory_since(graph.since));
    if (!stretch) {
      return false;
    }
    if (read.slot >= segment.slots().size()) {
      new_inputs.emplace_back(&read, *stretch);
    }
  }
  c10::SmallVector<Number, 32> values(numbers.begin(), numbers.end());
  for (const auto& [source, target, function] : derived) {
    const Number saved = given[source];
    const double value = saved.scalar().toDouble();
    values[target] =
        values[target].is_integer ? saved : Number::of(function ? function.on_host(value) : value);
  }
  segment.skip_to(*end, values, symbols);
  for (const auto& [read, stretch] : new_inputs) {
    segment.slots().add_input(read->slot, *stretch.storage, stretch.byte_offset, read->bytes);
  }
  for (const AccumulateGrad* leaf : graph.leaves) {
    if (const at::Tensor& sum = gradient_of(*leaf); sum.defined()) {
      torch::autograd::impl::bump_version(sum);
    }
  }
  for (const Gradient& gradient : new_gradients) {
    graph.leaves[gradient.leaf]->variable.mutable_grad() = driver::tensor_on(
        segment.slots().make_placeholder(gradient.slot, gradient.slot_bytes, gradient.type.device),
        gradient.type, gradient.byte_offset);
  }
  return true;
}

}  // namespace stoker::deferral
