// Does the work of PyTorch's `AccumulateGrad`, and reads its private autograd metadata.

#include "deferral/shortcut.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <cstring>

#include "capture/pending_use.h"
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

/// Autograd makes these by itself, with no op to show what they save, for a view whose base has been
/// written.
bool is_rebuilt_view(Node& node) { return std::strstr(typeid(node).name(), "AsStrided") != nullptr; }

bool is_ordinary_leaf(AccumulateGrad& leaf) {
  const at::Tensor& variable = leaf.variable;
  const auto* meta = torch::autograd::impl::get_autograd_meta(variable);
  return variable.requires_grad() && is_plain(*variable.unsafeGetTensorImpl()) &&
         !meta->grad_fn_ && !meta->grad_dtype_ && !meta->allow_grad_dtype_mismatch_ &&
         !leaf.tensor_post_acc_grad_hooks();
}

const at::Tensor& gradient_of(const AccumulateGrad& leaf) {
  return leaf.variable.unsafeGetTensorImpl()->grad();
}

const std::string& argument_name(const Step& step, const Step::Scalar& scalar) {
  return step.operation->op->schema().arguments()[scalar.place.position].name();
}

/// Finds where the numbers that one node saved turn up among those of the pass.
class NumberFollower {
 public:
  NumberFollower(Shortcut& shortcut, std::span<const Number> numbers,
                 std::span<const Shortcut::Walked> walked)
      : shortcut_(shortcut), numbers_(numbers), first_(walked.front().first->first_number()) {
    for (const auto& [step, node] : walked) {
      steps_.emplace(node, step);
    }
  }

  void add(const NodeHistory::Saver& saver, bool has_run) {
    const Step& step = *saver.step;
    std::vector<PendingUse> all;
    for (size_t i = 0; i < step.scalars.size(); ++i) {
      std::ranges::move(uses_of(step, i), std::back_inserter(all));
    }
    for (size_t i = 0; i < step.scalars.size(); ++i) {
      const int index = step.first_number() + static_cast<int>(i);
      const std::vector<PendingUse> own = uses_of(step, i);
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

  std::vector<PendingUse> uses_of(const Step& step, size_t scalar) const {
    return capture::pending_uses(rule_of(step, scalar)->derivative,
                                 argument_name(step, step.scalars[scalar]),
                                 numbers_[step.first_number() + scalar].scalar(), {});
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
  std::span<const Number> numbers_;
  int first_;
  std::unordered_multimap<uint64_t, const Step*> steps_;
};

/// Lists the inputs that the pass reads. Returns false if it finds new ones, draws, or writes one
/// that `start` does not.
bool find_inputs(Shortcut& shortcut, const Slots& slots, const Step& start) {
  for (const Step* step : shortcut.end->path(&start)) {
    if (step->operation->draws || step->first_made_slot() != step->parent->slots) {
      return false;
    }
    for (const Step::Operand& operand : step->operands) {
      if (slots[operand.slot].kind == Slot::Kind::Made) {
        continue;
      }
      shortcut.inputs.push_back(operand.slot);
      if (operand.is_written && std::ranges::none_of(start.operands, [&](const auto& declared) {
            return declared.is_written && declared.slot == operand.slot;
          })) {
        return false;
      }
    }
  }
  return true;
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
    const int slot =
        is_plain(impl) ? segment.slots().find(*impl.unsafe_storage().unsafeGetStorageImpl()) : -1;
    if (slot < start.slots) {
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

void NodeHistory::restart() {
  first_node_ = next_node_ = at::sequence_number::peek();
  words_.clear();
  savers_.clear();
}

bool NodeHistory::has_new_node() const { return at::sequence_number::peek() != next_node_; }

void NodeHistory::note_step(const Step& step, const OpKey& key) {
  const uint64_t before = std::exchange(next_node_, at::sequence_number::peek());
  const bool may_save = key.needs_gradient && !step.scalars.empty();
  if (next_node_ != before || may_save) {
    words_.append({step.id, (next_node_ - first_node_) << 1 | (may_save ? 1 : 0)});
  }
  if (may_save) {
    savers_.push_back({&step, next_node_ == before + 1 ? std::optional(before) : std::nullopt});
  }
}

void NodeHistory::note_view(const OpKey& key) {
  next_node_ = at::sequence_number::peek();
  words_.push_back(next_node_ - first_node_);
  words_.append(key.words);
  words_.append(key.constants);
}

std::optional<BackwardGraph> BackwardGraph::of(const engine::BackwardRequest& request,
                                               const NodeHistory& history) {
  std::optional<BackwardGraph> graph;
  if (request.create_graph || !request.accumulate || !request.outputs.empty()) {
    return graph;
  }
  auto& [words, nodes, leaves] = graph.emplace();
  words = history.words();
  words.push_back(request.keep_graph ? 1 : 0);
  const uint64_t thread = at::RecordFunction::currentThreadId();
  c10::SmallVector<bool, 64> is_listed(at::sequence_number::peek() - history.first_node());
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
      append_layout(words, *leaf->variable.unsafeGetTensorImpl());
      return true;
    }
    const uint64_t number = node->sequence_nr() - history.first_node();
    if (node->thread_id() != thread || number >= is_listed.size()) {
      return false;
    }
    words.push_back((number << 30 | edge.input_nr) << 2 | 2);
    if (!std::exchange(is_listed[number], true)) {
      nodes.push_back(node);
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
  }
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
      !find_inputs(*shortcut, segment.slots(), start) ||
      !find_gradients(*shortcut, segment, start, graph, had_gradient)) {
    return nullptr;
  }
  shortcut->numbers.assign(segment.numbers().begin() + start.numbers, segment.numbers().end());
  std::vector<uint64_t> reached;
  std::ranges::transform(graph.nodes, std::back_inserter(reached), &Node::sequence_nr);
  std::ranges::sort(reached);
  NumberFollower follower(*shortcut, segment.numbers(), walked);
  for (const NodeHistory::Saver& saver : history.savers()) {
    follower.add(saver, saver.node && std::ranges::binary_search(reached, *saver.node));
  }
  return shortcut;
}

bool Shortcut::applies(const Segment& segment) const {
  const std::span<const Number> given = segment.numbers();
  const auto takes_same_branch = [&](const Followed& one) {
    const c10::Scalar number = given[one.number].scalar();
    return one.rule->derivative_domain.holds_at(number) &&
           (number.toDouble() != 1 ||
            std::ranges::none_of(one.rule->derivative, &capture::ScalarUse::skips_one));
  };
  return std::ranges::all_of(pinned, [&](const auto& one) { return given[one.first] == one.second; }) &&
         std::ranges::all_of(followed, takes_same_branch) &&
         std::ranges::all_of(inputs, [&](int slot) { return segment.slots()[slot].is_current(); });
}

void Shortcut::take(Segment& segment, const BackwardGraph& graph) const {
  c10::SmallVector<Number, 32> values(numbers.begin(), numbers.end());
  for (const auto& [source, target, function] : derived) {
    const Number saved = segment.numbers()[source];
    const double value = saved.scalar().toDouble();
    values[target] =
        values[target].is_integer ? saved : Number::of(function ? function.on_host(value) : value);
  }
  segment.skip_to(*end, values);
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
}

}  // namespace stoker::deferral
