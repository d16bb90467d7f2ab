// Uses PyTorch's private interfaces: `Node::compiled_args`.

#include "compiled_autograd/node_run.h"

#include <ATen/ScalarOps.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <utility>

#include "capture/facts.h"
#include "compiled_autograd/saved_scalars.h"
#include "compiled_autograd/shown_sizes.h"
#include "driver/forward/host_code.h"
#include "driver/variants/program_cache.h"
#include "runtime/aten_types.h"
#include "support/check.h"
#include "support/hash.h"

namespace stoker::compiled_autograd {
namespace {

namespace dynamo = torch::dynamo::autograd;
using Field = Details::Field;
using torch::autograd::AccumulateGrad;
using torch::autograd::AnomalyMode;
using torch::autograd::SavedVariable;

/// A run unpacks all its saved tensors before it starts. Hooks pack them to save memory, so only so
/// many may be unpacked at once.
constexpr size_t kMaxPacked = 64;

/// Applied under the recorder, the node splices in its backward graph, which reads these.
void collect_inlined(const driver::CompiledBackward& node, dynamo::CompiledNodeArgs& collected) {
  for (const SavedVariable& saved : node.saved()) {
    collected.collect(saved, /*is_output=*/false);
  }
  collected.collect(node.roots_read());
}

c10::Scalar number_in(const at::Tensor& wrapped) {
  switch (wrapped.scalar_type()) {
    case at::kDouble:
      return *wrapped.const_data_ptr<double>();
    case at::kLong:
      return *wrapped.const_data_ptr<int64_t>();
    default:
      return wrapped.item();
  }
}

std::array<int64_t, 3> bits_of_number(const c10::Scalar& number) {
  std::array<int64_t, 3> bits{static_cast<int64_t>(number.type())};
  std::memcpy(&bits[1], number.data_ptr(), c10::elementSize(number.type()));
  return bits;
}

at::Tensor tensor_holding(int64_t value) {
  at::Tensor tensor = runtime::allocate_tensor({.dtype = ir::DType::I64});
  *tensor.mutable_data_ptr<int64_t>() = value;
  return tensor;
}

}  // namespace

/// Accepts the runs that have the recorded run's details, but for the sizes that are symbols.
class NodeRun::Guard final : public driver::HostGuard {
 public:
  Guard(driver::SizePattern pattern, std::vector<size_t> filled_exits)
      : pattern_(std::move(pattern)), filled_exits_(std::move(filled_exits)) {}

  const driver::SizePattern& pattern() const { return pattern_; }

  bool accepts(driver::Call& call, driver::Tensors& arguments) override {
    ir::Dims values;
    if (!pattern_.matches(run_of(call).details_.words(), values)) {
      return false;
    }
    std::ranges::transform(values, std::back_inserter(arguments), tensor_holding);
    arguments.append(run_of(call).arguments_);
    return true;
  }

  std::string why_not(driver::Call& call) override {
    const NodeRun& run = run_of(call);
    const std::span<const int64_t> words = run.details_.words();
    ir::Dims values;
    for (const size_t source : pattern_.sources) {
      const bool is_size = words.size() == pattern_.integers.size() && words[source] >= 2;
      values.push_back(is_size ? words[source] : pattern_.integers[source]);
    }
    const auto difference = run.details_.difference_from(Details(pattern_.at(values)));
    return difference ? concat(run.program_->describe_node(difference->node), " ", difference->text)
                      : std::string();
  }

  void deliver(driver::Call& call, std::span<at::Tensor> results) override {
    NodeRun& run = run_of(call);
    run.was_replayed_ = true;
    run.leaf_locks_.clear();
    for (size_t i = 0; i < results.size(); ++i) {
      run.walk_[run.exits_[filled_exits_[i]]] = std::move(results[i]);
    }
  }

  driver::Tensors rerun(std::span<const at::Tensor> /*arguments*/, const void* /*memo*/) override {
    throw InternalError("a backward program is never differentiated");
  }

 private:
  static NodeRun& run_of(driver::Call& call) { return static_cast<NodeRun&>(call); }

  driver::SizePattern pattern_;
  /// For each result, its position among the exits. The other exits get no gradient.
  std::vector<size_t> filled_exits_;
};

NodeRun::NodeRun(GraphWalk& walk, Visits visits, const BackwardHost& host)
    : walk_(walk), visits_(visits), host_(host), collector_(dynamo::SizeInput::STATIC) {
  details_.reserve(visits.size());
  details_.add(Field::NanChecks,
               AnomalyMode::is_enabled() && AnomalyMode::should_check_nan() ? 1 : 0);
  arguments_.reserve(visits.size());
  size_t taken = 0;
  host.locked([&] {
    while (taken < visits.size() && collect(taken)) {
      ++taken;
    }
  });
  visits_ = visits.first(taken);
  connect();
}

bool NodeRun::collect(size_t index) {
  Node& node = *visits_[index]->node;
  if (const auto* accumulator = engine::exactly<AccumulateGrad>(node)) {
    details_.add(Field::Node, static_cast<int64_t>(index));
    details_.add_tensor(Field::Leaf, accumulator->variable);
    details_.add_tensor(Field::Grad, accumulator->variable.grad());
    arguments_.push_back(accumulator->variable);
    leaf_mutexes_.push_back(&engine::mutex_of(node));
    return true;
  }
  if (!collect_saved(index)) {
    return false;
  }
  if (auto* stack = engine::stack_of(node)) {
    const capture::Location line = host_.forward_line(*stack);
    details_.add(Field::Line, static_cast<int64_t>(hash_of(line.file, line.line)));
  }
  return true;
}

bool NodeRun::collect_saved(size_t index) {
  const GraphWalk::Visit& visit = *visits_[index];
  const size_t first_tensor = collector_.tensor_args.inputs.size();
  const size_t first_hook = collector_.hooks.size();
  collector_.all_size_inputs.clear();
  collector_.sv_to_hooks.clear();

  dynamo::NodeCall node_call(0, visit.node->getptr());
  dynamo::CompiledNodeArgs collected(collector_, node_call);
  const SavedScalars scalars = collect_scalars(*visit.node, collected);
  const size_t scalar_bytes = collected.key().key_size;
  const auto* compiled = driver::as_compiled(*visit.node);
  try {
    if (compiled != nullptr) {
      collect_inlined(*compiled, collected);
    } else {
      visit.node->compiled_args(collected);
    }
  } catch (const c10::Error&) {
    return false;
  }
  const dynamo::CacheKey key = collected.key();
  const auto is_nested = [](const Edge& edge) {
    return edge.is_valid() && edge.function->input_metadata(edge.input_nr).is_nested_tensor();
  };
  if (std::ranges::any_of(visit.node->next_edges(), is_nested) ||
      !admit_packed(index, first_hook)) {
    return false;
  }

  details_.add(Field::Node, static_cast<int64_t>(index));
  if (compiled != nullptr) {
    details_.add(Field::Program, static_cast<int64_t>(compiled->inline_key()));
  }
  c10::SmallVector<int64_t, 16> integers;
  for (const Edge& edge : visit.node->next_edges()) {
    if (edge.is_valid()) {
      const torch::autograd::InputMetadata& wanted = edge.function->input_metadata(edge.input_nr);
      const auto dtype = wanted.was_default_constructed() ? std::nullopt : wanted.grad_dtype();
      integers.assign(1, static_cast<int64_t>(dtype.value_or(c10::ScalarType::Undefined)));
      for (const c10::SymInt& size : wanted.shape_as_dim_vector()) {
        integers.push_back(size.guard_int(__FILE__, __LINE__));
      }
      details_.add(Field::Outgoing, integers);
      if (const c10::Device device = wanted.device(); !device.is_cpu()) {
        details_.add(Field::Device, static_cast<int64_t>(std::hash<c10::Device>()(device)));
      }
    }
  }
  for (const at::Tensor& saved : std::span(collector_.tensor_args.inputs).subspan(first_tensor)) {
    add_saved(index, saved);
  }
  integers.clear();
  for (const dynamo::SizeInput& size : collector_.all_size_inputs) {
    integers.push_back(size.value);
  }
  details_.add(Field::Integers, integers);
  // The scalars were collected twice. If another torch puts them elsewhere, they stay constants.
  std::span<const uint8_t> attributes = std::span(key.key, key.key_size).subspan(scalar_bytes);
  if (attributes.size() >= scalar_bytes &&
      std::equal(key.key, key.key + scalar_bytes, attributes.begin())) {
    attributes = attributes.subspan(scalar_bytes);
    for (const capture::SavedScalar& scalar : scalars) {
      numbers_.push_back({.node = index, .member = scalar});
    }
  }
  details_.add_bytes(Field::Attributes, attributes);
  return true;
}

/// Each checkpointed region has a hook of its own, and is recomputed when its first tensor is
/// unpacked. A run therefore ends where the hook changes.
bool NodeRun::admit_packed(size_t index, size_t first_hook) {
  const auto& hooks = collector_.hooks;
  if (first_hook == hooks.size()) {
    return true;
  }
  const auto identity = [](const c10::SafePyObject& hook) {
    return hook.ptr(&hook.pyinterpreter());
  };
  if (first_hook != 0 &&
      (hooks.size() > kMaxPacked || identity(hooks[first_hook]) != identity(hooks.front()))) {
    return false;
  }
  packed_.resize(hooks.size());
  for (const auto& [variable, positions] : collector_.sv_to_hooks) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it belongs to a node that we may run.
    packed_[positions.first] = {index, const_cast<SavedVariable*>(variable)};
  }
  return true;
}

void NodeRun::add_saved(size_t index, at::Tensor tensor) {
  if (tensor.defined() && tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    numbers_.push_back({.node = index, .tensor = std::move(tensor)});
    return;
  }
  details_.add_tensor(Field::Saved, tensor);
  if (tensor.defined()) {
    arguments_.push_back(std::move(tensor));
  }
}

/// A constant can be folded, and need not be sent to a device, so a number is one until it changes.
void NodeRun::add_numbers() {
  for (auto& [node, tensor, member] : numbers_) {
    const c10::Scalar number = member ? member->number : number_in(tensor);
    const bool is_real = number.type() == at::kDouble || number.type() == at::kLong;
    details_.add(Field::Node, static_cast<int64_t>(node));
    if (member) {
      // A clamp may have either of its bounds.
      details_.add(Field::Attributes, reinterpret_cast<intptr_t>(member->argument.data()));
    }
    if (!is_real || !program_->has_changed(node) || (member && !member->can_vary())) {
      details_.add(Field::Number, bits_of_number(number));
      continue;
    }
    details_.add(Field::Scalar, static_cast<int64_t>(number.type()));
    tensor = member ? c10::scalar_to_tensor(number) : tensor;
    arguments_.push_back(tensor);
  }
}

/// Numbers the slots in the order in which the nodes mention them, which is the same for every run
/// of this structure.
void NodeRun::connect() {
  constexpr int64_t kDroppedWire = -1;
  struct Mention {
    Slot slot;
    bool consumed;
  };
  std::vector<Mention> mentions;
  ska::flat_hash_map<Slot, int64_t> wires(2 * visits_.size());
  structure_.reserve(visits_.size());

  const auto mention = [&](size_t index, Slot slot, bool consumed) {
    const auto [wire, is_new] = wires.emplace(slot, static_cast<int64_t>(mentions.size()));
    if (is_new) {
      mentions.push_back({slot, false});
      if (const at::Tensor& waiting = walk_[slot]; waiting.defined()) {
        details_.add(Field::Node, static_cast<int64_t>(index));
        details_.add_tensor(Field::Incoming, waiting);
        details_.add(Field::Attributes, wire->second);
        arguments_.push_back(waiting);
      }
    }
    mentions[wire->second].consumed = consumed;
    structure_.add_wire(wire->second);
  };

  for (size_t index = 0; index < visits_.size(); ++index) {
    const GraphWalk::Visit& visit = *visits_[index];
    Node& worker = engine::innermost(*visit.node);
    structure_.add_node(typeid(worker));
    structure_.add_wire(2 * int64_t{visit.node->num_inputs()} + (&worker != visit.node ? 1 : 0));
    for (uint32_t i = 0; i < visit.node->num_inputs(); ++i) {
      mention(index, visit.first_slot + i, true);
    }
    for (const Slot target : walk_.targets(visit)) {
      if (target == GraphWalk::kDropped) {
        structure_.add_wire(kDroppedWire);
      } else {
        mention(index, target, false);
      }
    }
  }
  for (const auto& [slot, consumed] : mentions) {
    if (!consumed) {
      exits_.push_back(slot);
    }
  }
}

void NodeRun::unpack() {
  for (Packed& packed : packed_) {
    packed.unpacked = packed.variable->unpack(visits_[packed.node]->node->getptr());
    details_.add(Field::Node, static_cast<int64_t>(packed.node));
    add_saved(packed.node, packed.unpacked);
  }
}

/// Threads may share leaves, and AccumulateGrad's mutex is what makes their updates atomic.
void NodeRun::lock_leaves() {
  std::ranges::sort(leaf_mutexes_);
  leaf_locks_.reserve(leaf_mutexes_.size());
  for (std::mutex* mutex : leaf_mutexes_) {
    leaf_locks_.emplace_back(*mutex);
  }
}

void NodeRun::call(Scope& scope, const std::shared_ptr<BackwardProgram>& program) {
  program_ = program.get();
  unpack();
  add_numbers();
  // The pass builds no graph, so the hooks that would pack saved tensors do not apply.
  std::optional<capture::Isolation> without_hooks;
  if (capture::has_saved_tensor_hooks()) {
    without_hooks.emplace();
  }
  lock_leaves();
  scope.call(program, *this);
  if (!was_replayed_) {
    program->note_miss(details_);
  }
  for (const GraphWalk::Visit* visit : visits_) {
    walk_.retire(*visit);
  }
}

void NodeRun::run(c10::function_ref<void(size_t)> evaluate) {
  leaf_locks_.clear();

  // The hooks have been called, so the nodes are given plain saved tensors while they run. Unless
  // the graph is kept, a node destroys those when it has run, and there is nowhere to put the
  // others back.
  const bool is_kept = torch::autograd::get_current_graph_task_keep_graph();
  std::vector<SavedVariable> originals;
  const auto restore = c10::make_scope_exit([&] {
    for (size_t i = 0; is_kept && i < originals.size(); ++i) {
      *packed_[i].variable = std::move(originals[i]);
    }
  });
  for (Packed& packed : packed_) {
    originals.push_back(std::exchange(*packed.variable, SavedVariable(packed.unpacked, false)));
  }

  for (size_t index = 0; index < visits_.size(); ++index) {
    evaluate(index);
  }
}

driver::Preparation NodeRun::prepare(driver::HostGuard* model) {
  leaf_locks_.clear();
  is_spot_check_ = model != nullptr;
  pattern_ =
      model != nullptr ? static_cast<Guard*>(model)->pattern() : program_->generalize(details_);
  pattern_.integers.assign(details_.words().begin(), details_.words().end());
  for (const size_t source : pattern_.sources) {
    symbols_.push_back(tensor_holding(pattern_.integers[source]));
  }
  return {};
}

driver::Observation NodeRun::observe() {
  program_->note_recording(details_, pattern_);
  const driver::HostSymbols symbols(symbols_, program_->function().programs().varying_sizes());
  ShownSizes shown(pattern_, symbols);
  shown.show_arguments(details_, arguments_);
  shown.show_nodes(details_, visits_, collector_.tensor_args);
  for (const auto& [node, tensor, member] : numbers_) {
    if (member && tensor.defined()) {
      member->follow(tensor);
    }
  }
  run([&](size_t node) {
    const GraphWalk::Visit& visit = *visits_[node];
    const size_t pins = symbols.pins();
    // A formula that takes no symbols says so by throwing. It has changed nothing by then.
    if (!pattern_.is_exact() && engine::is_built_in(engine::innermost(*visit.node))) {
      walk_.evaluate(visit, [&] { shown.withdraw(); });
    } else {
      walk_.evaluate(visit);
    }
    if (symbols.pins() != pins && !is_spot_check_) {
      program_->note_pin(node);
    }
  });
  driver::Observation observation;
  std::vector<size_t> filled_exits;
  for (size_t i = 0; i < exits_.size(); ++i) {
    if (const at::Tensor& gradient = walk_[exits_[i]]; gradient.defined()) {
      observation.results.push_back(gradient);
      filled_exits.push_back(i);
    }
  }
  observation.guard = std::make_shared<Guard>(pattern_, std::move(filled_exits));
  return observation;
}

capture::Location NodeRun::locate() {
  Node* node = engine::current_node();
  auto* stack = node == nullptr ? nullptr : engine::stack_of(*node);
  return stack == nullptr ? capture::Location() : host_.forward_line(*stack);
}

void NodeRun::warn(const capture::Location& where, const std::string& message) {
  host_.warn(where, message);
}

}  // namespace stoker::compiled_autograd
