// The graph is walked backwards. By the time a value is reached, every step that could read it has
// been built: it is needed exactly if it has been given a buffer, and a step that wants to
// overwrite an operand can see that nothing later reads it.

#include "loops/lower.h"

#include <algorithm>
#include <unordered_map>

#include "ir/shape_env.h"
#include "loops/expression.h"
#include "loops/recompute.h"
#include "runtime/combine.h"

namespace stoker::loops {
namespace {

using ir::DType;
using ir::Op;
using ir::Value;
using Home = Buffer::Home;
using Mode = Access::Mode;

/// Elements in memory.
struct Placed {
  BufferId buffer;
  ir::Type type;
  ir::Size offset = 0;
};

/// Loops cannot load opaque dtypes, so they copy them as pairs of integers.
Placed as_integers(Placed x) {
  if (ir::is_opaque(x.type.dtype)) {
    const int64_t half = ir::byte_size(x.type.dtype) / 2;
    x.type.dtype = half == 8   ? DType::I64
                   : half == 4 ? DType::I32
                   : half == 2 ? DType::I16
                               : DType::U8;
    x.offset *= 2;
    for (ir::Size& stride : x.type.strides) {
      stride *= 2;
    }
    x.type.sizes.push_back(2);
    x.type.strides.push_back(1);
  }
  return x;
}

/// Lowering drops the steps of empty values, and so must know which they are. A recorded size is at
/// least 2 anyway, so this leaves a new guard only for a size that a pass has made.
void guard_against_empty_axes(const ir::Graph& graph) {
  for (const ir::Node& node : graph.nodes()) {
    for (const ir::Size size : node.type.sizes) {
      if (!size.is_constant() && size < 1) {
        throw ir::NeedsConstant(size);
      }
    }
  }
}

class Lowering final : ValueMemory {
 public:
  Lowering(const ir::Graph& graph, bool recomputes, RoutineFactory& routines)
      : graph_(graph),
        routines_(routines),
        storage_(choose_storage(graph, recomputes)),
        recomputation_(recomputes ? Recomputation(graph, storage_) : Recomputation()),
        buffers_(graph.size(), kNoBuffer) {}

  LoweredGraph run() && {
    place_sources();
    place_results();
    for (Value value = graph_.size(); value-- > 0;) {
      if (buffers_[value] != kNoBuffer || ir::has_effect(graph_[value]) ||
          call_results_.contains(value)) {
        current_ = value;
        lower(value);
      }
    }
    std::ranges::reverse(lowered_.steps);
    return std::move(lowered_);
  }

 private:
  bool is_stored(Value owner) const override {
    return storage_.stored[owner] && !recomputation_.applies(owner, current_);
  }

  BufferId buffer_of(Value owner) override {
    if (buffers_[owner] == kNoBuffer) {
      assign(owner, temporary(graph_.type(owner)));
    }
    return buffers_[owner];
  }

  BufferId add_buffer(Home home, int64_t index, const ir::Type& type) {
    lowered_.buffers.push_back({home, index, type.bytes(), type.device});
    return static_cast<BufferId>(lowered_.buffers.size() - 1);
  }
  BufferId temporary(const ir::Type& type) { return add_buffer(Home::Arena, 0, type); }

  void assign(Value owner, BufferId buffer) {
    buffers_[owner] = buffer;
    storage_.stored[owner] = true;
  }

  Value owner_of(Value value) const { return resolve_view(graph_, value).owner; }
  bool is_uniform(Value value) const {
    return graph_[value].op == Op::Constant || graph_[value].op == Op::Empty;
  }

  /// Whether `value` can still be computed into a buffer of our choice.
  bool is_unplaced(Value value) const {
    return !is_uniform(value) && covers_owner(graph_, value) &&
           buffers_[owner_of(value)] == kNoBuffer;
  }

  /// Arranges for `value` to be in `to` before the steps pushed so far run.
  void deliver(Value value, const Placed& to) {
    if (is_unplaced(value) && ir::same_layout(graph_.type(value), to.type)) {
      assign(owner_of(value), to.buffer);
    } else if (graph_[value].op != Op::Empty) {
      push(copy(value, to));
    }
  }

  void place_sources() {
    for (size_t i = 0; i < graph_.inputs().size(); ++i) {
      const Value input = graph_.inputs()[i];
      assign(input, add_buffer(Home::Input, static_cast<int64_t>(i), graph_.type(input)));
    }
    for (Value value = 0; value < graph_.size(); ++value) {
      if (const ir::Node& node = graph_[value]; node.op == Op::Data) {
        assign(value, add_buffer(Home::Literal, std::ssize(lowered_.literals), node.type));
        lowered_.literals.push_back(node.get<ir::Bytes>().data->data());
      }
    }
  }

  void place_results() {
    // Every output gets its chance of being computed in place before any copy is built.
    std::vector<std::pair<Value, Placed>> copies;
    for (size_t i = 0; i < graph_.outputs().size(); ++i) {
      const Value output = graph_.outputs()[i];
      const BufferId buffer =
          add_buffer(Home::Output, static_cast<int64_t>(i), graph_.type(output));
      if (is_unplaced(output)) {
        assign(owner_of(output), buffer);
      } else {
        copies.push_back({output, {buffer, graph_.type(output)}});
      }
    }
    for (const auto& [position, value] : graph_.writes()) {
      const Value input = graph_.inputs()[position];
      const ir::Type& type = graph_.type(input);
      if (type.numel() == 0) {
        continue;
      }
      Placed staged{kNoBuffer, graph_.type(value)};
      if (is_unplaced(value)) {
        staged.buffer = buffer_of(owner_of(value));
      } else {
        staged.type = ir::Type::dense_like(type.dtype, type);
        staged.buffer = temporary(staged.type);
        copies.emplace_back(value, staged);
      }
      lowered_.commits.push_back(move(staged, {buffers_[input], type}));
    }
    for (const auto& [value, to] : copies) {
      push(copy(value, to));
    }
  }

  void lower(Value value) {
    const ir::Node& node = graph_[value];
    if (node.op == Op::Check) {
      lower_check(node);
    } else if (node.op == Op::Call) {
      lower_call(value);
    } else if (node.op == Op::Result) {
      lower_result(value);
    } else if (node.op == Op::Input || node.op == Op::Data || node.type.numel() == 0) {
      return;
    } else if (node.op == Op::Update || node.op == Op::Scatter) {
      lower_mutation(value);
    } else if (node.op == Op::Reduce) {
      lower_reduction(node.operands[0], node.get<ir::Reduction>().combine, placed(value));
    } else if (node.op == Op::Scan) {
      lower_unary(value,
                  routines_.scan(graph_.type(node.operands[0]), node.type, node.get<ir::Along>()));
    } else if (node.op == Op::Transfer) {
      lower_unary(value, {Routine::Kind::Transfer, "transfer"});
    } else if (node.op == Op::MatMul) {
      lower_product(value, buffers_[value], nullptr);
    } else if (const auto sum = storage_.product_sums.find(value);
               sum != storage_.product_sums.end()) {
      lower_product(sum->second.product, buffers_[value], &sum->second);
    } else {
      push(store(placed(value), [&](LoopBuilder& loop) { return loop.compute(value); }));
    }
  }

  void push(std::optional<Step> step) {
    if (step) {
      step->add_origin(graph_[current_].origin.get());
      if (auto* routine = std::get_if<Routine>(&step->work)) {
        routine->value = current_;
      }
      lowered_.steps.push_back(std::move(*step));
    }
  }

  Placed placed(Value value) {
    const auto [owner, offset] = resolve_view(graph_, value);
    return {buffer_of(owner), graph_.type(value), offset};
  }

  Step store(const Placed& to, c10::function_ref<Register(LoopBuilder&)> value) {
    return LoopBuilder::build(graph_, *this, to.type.sizes, [&](LoopBuilder& loop) {
      loop.write({to.buffer, to.type.dtype, loop.map(to.type.strides, to.offset), Mode::Write,
                  ir::Combine::Assign, value(loop)});
    });
  }

  Step fill(const Placed& to, ir::Number number) {
    const Placed plain = as_integers(to);
    return store(plain, [&](LoopBuilder& loop) { return loop.constant(plain.type.dtype, number); });
  }

  Step move(const Placed& from, const Placed& to) {
    const Placed plain = as_integers(from);
    return store(as_integers(to), [&](LoopBuilder& loop) {
      return loop.load(plain.buffer, plain.type.dtype, loop.map(plain.type.strides, plain.offset));
    });
  }

  std::optional<Step> copy(Value value, const Placed& to) {
    if (to.type.numel() == 0) {
      return std::nullopt;
    }
    if (ir::is_opaque(to.type.dtype)) {
      return is_uniform(value) ? fill(to, {}) : move(placed(value), to);
    }
    return store(to, [&](LoopBuilder& loop) { return loop.read(value); });
  }

  /// Pushes a step that is not a loop, with the memory of `operands` for its first accesses. Only
  /// such a step needs a constant or a rematerialised value in memory, and it gets a temporary
  /// buffer for each.
  void push_reader(Step step, std::span<const Value> operands) {
    std::vector<Step> fills;
    for (size_t i = 0; i < operands.size(); ++i) {
      Access& access = step.accesses[i];
      const ir::Node& node = graph_[operands[i]];
      access.dtype = node.type.dtype;
      if (access.buffer != kNoBuffer) {
        continue;
      }
      if (const auto [owner, offset] = resolve_view(graph_, operands[i]);
          recomputation_.applies(owner, current_)) {
        const Placed again{temporary(graph_.type(owner)), graph_.type(owner)};
        access.buffer = again.buffer;
        access.map.offset = offset;
        if (again.type.numel() != 0) {
          fills.push_back(store(again, [&](LoopBuilder& loop) { return loop.compute(owner); }));
        }
        continue;
      }
      if (!is_uniform(operands[i])) {
        const Placed operand = placed(operands[i]);
        access.buffer = operand.buffer;
        access.map.offset = operand.offset;
        continue;
      }
      access.buffer = temporary(node.type);
      if (node.op == Op::Constant && node.type.numel() != 0) {
        const auto flat = ir::Type::contiguous(access.dtype, {node.type.span()});
        fills.push_back(fill({access.buffer, flat}, node.get<ir::Number>()));
      }
    }
    push(std::move(step));
    for (Step& each : fills) {
      push(std::move(each));
    }
  }

  void lower_reduction(Value operand, ir::Combine combine, const Placed& to) {
    const ir::Type& from = graph_.type(operand);
    if (from.numel() == 0) {
      return push(fill(to, runtime::identity_of(combine, from.dtype)));
    }
    ir::Sizes strides = to.type.strides;
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      strides[axis] = to.type.sizes[axis] == 1 ? ir::Size(0) : strides[axis];
    }
    const Mode mode = from.numel() == to.type.numel() ? Mode::Write : Mode::Reduce;
    push(LoopBuilder::build(graph_, *this, from.sizes, [&](LoopBuilder& loop) {
      loop.write({to.buffer, from.dtype, loop.map(strides), mode, combine, loop.read(operand)});
    }));
  }

  std::optional<Step> scatter(const ir::Node& node, BufferId buffer) {
    const ir::Type& values = graph_.type(node.operands[2]);
    if (values.numel() == 0) {
      return std::nullopt;
    }
    const ir::Along& along = node.get<ir::Along>();
    ir::Sizes strides = node.type.strides;
    const ir::Size index_stride = std::exchange(strides[along.axis], 0);
    return LoopBuilder::build(graph_, *this, values.sizes, [&](LoopBuilder& loop) {
      if (along.combine == ir::Combine::Assign) {
        loop.keep_axes();  // The halves of a split axis could be reordered.
      }
      IndexMap map = loop.map(strides);
      map.index = loop.read(node.operands[1]);
      map.index_stride = index_stride;
      map.index_count = node.type.sizes[along.axis];
      loop.write(
          {buffer, values.dtype, map, Mode::Scatter, along.combine, loop.read(node.operands[2])});
    });
  }

  std::optional<Step> update(const ir::Node& node, BufferId buffer) {
    const auto& window = node.get<ir::Window>();
    const ir::Type& value = graph_.type(node.operands[1]);
    return copy(node.operands[1],
                {buffer, {value.dtype, value.sizes, window.strides}, window.offset});
  }

  void lower_mutation(Value value) {
    const ir::Node& node = graph_[value];
    const Value base = node.operands[0];
    const BufferId buffer = buffers_[value];
    const bool was_unplaced = is_unplaced(base) && ir::same_layout(graph_.type(base), node.type);
    std::optional<Step> step = node.op == Op::Update ? update(node, buffer) : scatter(node, buffer);

    // The step may itself be the last reader of the base, as in `x[window] += y`.
    if (step && was_unplaced && !is_unplaced(base)) {
      BufferId& own = buffers_[owner_of(base)];
      const Access& write = step->accesses.back();
      const auto is_safe = [&](const Access& read) {
        return read.buffer != own || in_lockstep(read, write) ||
               disjoint(read, write, step->extents);
      };
      if (std::ranges::all_of(step->accesses, is_safe)) {
        for (Access& access : step->accesses) {
          access.buffer = access.buffer == own ? buffer : access.buffer;
        }
        own = kNoBuffer;
      }
    }
    push(std::move(step));
    deliver(base, {buffer, node.type});
  }

  void lower_product(Value product, BufferId buffer, const ProductSum* sum) {
    const ir::Node& node = graph_[product];
    const ir::Type& c = node.type;
    const ir::Type& a = graph_.type(node.operands[0]);
    const ir::Size depth = a.sizes.back();
    if (depth == 0) {
      return push(fill({buffer, c}, {}));
    }
    Step step{.extents = c.sizes, .work = Product{product}};
    step.extents.push_back(depth);
    step.add_origin(node.origin.get());
    // Each matrix lacks one of the last three axes.
    const auto add = [&](ir::Sizes strides, int missing) -> Access& {
      strides.insert(strides.end() - 2 + missing, 0);
      return step.accesses.emplace_back(Access{.map = {.strides = strides}});
    };
    add(a.strides, 1);
    ir::Sizes& b = add(graph_.type(node.operands[1]).strides, 0).map.strides;
    std::swap(b.end()[-2], b.back());
    Access& result = add(c.strides, 2);
    result = {buffer, c.dtype, result.map, Mode::Reduce, ir::Combine::Add};
    if (sum != nullptr) {
      const Placed memory = placed(sum->addend);
      Access& read = add(sum->addend_strides, 2);
      read.buffer = memory.buffer;
      read.dtype = c.dtype;
      read.map.offset = memory.offset;
    }
    push_reader(std::move(step), node.operands);
  }

  void lower_unary(Value value, Routine routine) {
    const ir::Node& node = graph_[value];
    const Access result{buffers_[value], node.type.dtype, {}, Mode::Write};
    push_reader({.accesses = {{}, result}, .work = std::move(routine)}, node.operands);
  }

  void lower_check(const ir::Node& node) {
    const Value condition = node.operands[0];
    const auto type = ir::Type::contiguous(DType::Bool, ir::Dims(graph_.type(condition).rank(), 1),
                                           graph_.type(condition).device);
    const BufferId verdict = temporary(type);
    push(Step{.accesses = {{verdict}}, .work = routines_.check(node)});
    lower_reduction(condition, ir::Combine::Min, {verdict, type});
  }

  std::vector<BufferId>& results_of(Value call) {
    return call_results_.try_emplace(call, graph_[call].call().results.size(), kNoBuffer)
        .first->second;
  }

  void lower_result(Value value) {
    const ir::Node& node = graph_[value];
    BufferId& result = results_of(node.operands[0])[node.get<ir::Position>().index];
    if (result == kNoBuffer) {
      result = buffers_[value];
    } else if (node.type.numel() != 0) {
      push(move({result, node.type}, placed(value)));
    }
  }

  void lower_call(Value value) {
    const ir::Node& node = graph_[value];
    const ir::CallSpec& spec = node.call();
    std::vector<ir::Type> types;
    for (const Value operand : node.operands) {
      types.push_back(graph_.type(operand));
    }
    Step step{.accesses = std::vector<Access>(types.size()), .work = routines_.call(node, types)};

    const auto fresh = std::ranges::count(spec.returns, ir::Return::Kind::Fresh, &ir::Return::kind);
    std::vector<std::pair<Value, BufferId>> in_place;
    for (int64_t i = 0; i < std::ssize(spec.results); ++i) {
      BufferId buffer = results_of(value)[i];
      if (buffer == kNoBuffer && (i >= fresh || step.routine()->kind == Routine::Kind::Native)) {
        buffer = temporary(spec.results[i]);
      }
      step.accesses.push_back({.buffer = buffer, .mode = Mode::Write});
      if (i < fresh || i - fresh >= std::ssize(spec.mutated)) {
        continue;
      }
      const int position = spec.mutated[i - fresh];
      const Value operand = node.operands[position];
      const auto shares_memory = [&](Value other) { return owner_of(other) == owner_of(operand); };
      if (ir::same_layout(types[position], spec.results[i]) &&
          std::ranges::count_if(node.operands, shares_memory) == 1) {
        step.accesses[position].buffer = buffer;
        in_place.emplace_back(operand, buffer);
      }
    }
    push_reader(std::move(step), node.operands);
    for (const auto& [operand, buffer] : in_place) {
      deliver(operand, {buffer, graph_.type(operand)});
    }
  }

  const ir::Graph& graph_;
  RoutineFactory& routines_;
  Storage storage_;
  Recomputation recomputation_;
  std::vector<BufferId> buffers_;
  std::unordered_map<Value, std::vector<BufferId>> call_results_;
  /// The value being lowered.
  Value current_ = graph_.size() - 1;
  LoweredGraph lowered_;
};

}  // namespace

LoweredGraph lower(const ir::Graph& graph, bool recomputes, RoutineFactory& routines) {
  guard_against_empty_axes(graph);
  return Lowering(graph, recomputes, routines).run();
}

}  // namespace stoker::loops
