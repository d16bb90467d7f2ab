// Rules about where elements lie. Recorded mutation arrives as chains of updates and views; these
// turn as much of it as they can back into plain flow from producer to consumer.

#include <algorithm>
#include <utility>

#include "ir/layout.h"
#include "ir/polynomial.h"
#include "passes/simplify/simplifier.h"

namespace stoker::passes::simplification {
namespace {

using ir::always_at_most;
using ir::Window;

/// How far a chain of updates is followed for one node. They keep the pass linear.
constexpr int kLongestSearch = 512;
constexpr size_t kMostPieces = 8;

/// Some elements of an owner's memory.
struct Region {
  Type type;
  Size offset = 0;

  Window window() const { return {offset, type.strides}; }
};

Region stored_by(const Simplifier& s, const Node& update) {
  const Type& value = s.type(update.operands[1]);
  const auto& window = update.get<Window>();
  return {{value.dtype, value.sizes, window.strides, value.device}, window.offset};
}

bool coincide(const Region& a, const Region& b) {
  return a.type.dtype == b.type.dtype && a.offset == b.offset && ir::same_layout(a.type, b.type);
}

/// Bounds on a region's addresses, less multiples of `period`. Empty unless they lie within one.
std::optional<std::pair<Size, Size>> residues(const Region& region, Size period) {
  bool ascends = true;
  const auto residue = [&](Size distance) {
    const Size rest = distance - (ir::whole_steps(distance, period) * period);
    ascends = ascends && always_at_most(0, rest);
    return rest;
  };
  const Size first = residue(region.offset);
  Size last = first;
  for (int64_t axis = 0; axis < region.type.rank(); ++axis) {
    last += (region.type.sizes[axis] - 1) * residue(region.type.strides[axis]);
  }
  return ascends && always_at_most(last + 1, period) ? std::optional(std::pair(first, last))
                                                     : std::nullopt;
}

/// Two slices are apart if they are so along one axis, whose outer stride is then a period.
bool disjoint(const Region& a, const Region& b) {
  if (a.type.dtype != b.type.dtype) {
    return false;
  }
  const auto apart = [&](Size period) {
    if (!ir::is_long(period)) {
      return false;
    }
    const auto of_a = residues(a, period);
    const auto of_b = residues(b, period);
    return of_a && of_b &&
           (always_at_most(of_a->second + 1, of_b->first) ||
            always_at_most(of_b->second + 1, of_a->first));
  };
  return always_at_most(a.offset + a.type.span(), b.offset) ||
         always_at_most(b.offset + b.type.span(), a.offset) ||
         std::ranges::any_of(a.type.strides, apart) || std::ranges::any_of(b.type.strides, apart);
}

/// `wanted` as a view of `value`, if it lies within the region that `value` was stored in.
Rewritten read_stored(Simplifier& s, Value value, const Region& stored, Region wanted) {
  if (wanted.type.dtype != stored.type.dtype) {
    return std::nullopt;
  }
  wanted.offset -= stored.offset;
  std::optional<Window> window = ir::relocated(wanted.type.sizes, wanted.window(), stored.type,
                                               s.type(value), ir::Grounds::EvidentFacts);
  if (!window) {
    return std::nullopt;
  }
  wanted.type.strides = std::move(window->strides);
  return s.view(value, std::move(wanted.type), window->offset);
}

/// Reads from the value that was stored, or from the memory under all the updates. It never reads
/// from an update in between, which would then have to outlive its successor and so be copied.
Rewritten forward_view(Simplifier& s, const Node& node) {
  Value memory = node.operands[0];
  if (s[memory].op != Op::Update) {
    return std::nullopt;
  }
  const Region wanted{node.type, node.get<Window>().offset};
  for (int depth = 0; s[memory].op == Op::Update; ++depth) {
    const Region stored = stored_by(s, s[memory]);
    if (depth == kLongestSearch || !disjoint(stored, wanted)) {
      return read_stored(s, s[memory].operands[1], stored, wanted);
    }
    memory = s[memory].operands[0];
  }
  if (s.type(memory).dtype != wanted.type.dtype) {
    return std::nullopt;
  }
  return s.view(memory, wanted.type, wanted.offset);
}

Rewritten update_changes_nothing(Simplifier& s, const Node& node) {
  const Value base = node.operands[0];
  const Node& value = s[node.operands[1]];
  const bool same_constant = s.number(base) && s.number(base) == s.number(node.operands[1]) &&
                             value.type.dtype == node.type.dtype;
  const bool stored_back = value.op == Op::View && value.operands[0] == base &&
                           coincide({value.type, value.get<Window>().offset}, stored_by(s, node));
  return value.type.numel() == 0 || same_constant || stored_back ? Rewritten(base) : std::nullopt;
}

Rewritten update_covers_everything(Simplifier& s, const Node& node) {
  return read_stored(s, node.operands[1], stored_by(s, node), {node.type});
}

Rewritten update_hides_previous(Simplifier& s, const Node& node) {
  const Node& previous = s[node.operands[0]];
  if (previous.op != Op::Update || !coincide(stored_by(s, previous), stored_by(s, node))) {
    return std::nullopt;
  }
  return s.update(node.type, previous.operands[0], node.operands[1], node.get<Window>());
}

/// If a few updates fill the memory between them, what was there before is not needed.
Rewritten updates_tile_the_base(Simplifier& s, const Node& node) {
  std::vector<std::pair<Value, Region>> pieces;
  const Node* update = &node;
  for (Size missing = node.type.numel(); missing != 0; update = &s[update->operands[0]]) {
    if (update->op != Op::Update || pieces.size() == kMostPieces) {
      return std::nullopt;
    }
    Region region = stored_by(s, *update);
    if (region.type.dtype != node.type.dtype ||
        !std::ranges::all_of(pieces,
                             [&](const auto& piece) { return disjoint(piece.second, region); })) {
      return std::nullopt;
    }
    missing -= region.type.numel();
    pieces.emplace_back(update->operands[1], std::move(region));
  }
  if (update->op == Op::Empty) {
    return std::nullopt;
  }
  Value memory = s.add({.op = Op::Empty, .type = node.type});
  for (auto piece = pieces.rbegin(); piece != pieces.rend(); ++piece) {
    memory = s.update(node.type, memory, piece->first, piece->second.window());
  }
  return memory;
}

/// Whether `value` is zeros with something stored in one window, as the gradient of a slice is.
bool is_padded(const Simplifier& s, Value value) {
  const Node& node = s[value];
  return node.op == Op::Update && s.number(node.operands[0]) == Number{} &&
         s.type(node.operands[1]).dtype == node.type.dtype;
}

/// `x` + 0, which is `x` with -0 turned into +0. Padding stays padding.
Value without_negative_zero(Simplifier& s, Value x, const Type& type) {
  if (!is_padded(s, x)) {
    return s.pointwise(Op::Add, type, {x, s.constant(type, {})});
  }
  const Node padded = s[x];
  const Type part = Type::dense_like(type.dtype, stored_by(s, padded).type);
  const Value stored = s.pointwise(Op::Add, part, {padded.operands[1], s.constant(part, {})});
  return s.update(padded.type, padded.operands[0], stored, padded.get<Window>());
}

/// x + padded changes only the window, so the gradients of n slices cost one pass and not n. Where
/// x has -0, the sum differs outside the window too; that is put right once, and known thereafter.
Rewritten add_within_window(Simplifier& s, const Node& node) {
  Value x = node.operands[0];
  Value padded = node.operands[1];
  if (!is_padded(s, padded)) {
    std::swap(x, padded);
  }
  if (!is_padded(s, padded) || s.number(x)) {
    return std::nullopt;
  }
  const Type whole = s.type(padded);
  const Value term = s[padded].operands[1];
  const Region region = stored_by(s, s[padded]);
  const Value base = s.laid_out(without_negative_zero(s, x, whole), whole);
  // Inside the window, -0 + -0 must stay -0.
  const Value exact = s.facts(x).may_be_negative_zero ? s.laid_out(x, whole) : base;
  const Value before = s.view(exact, region.type, region.offset);
  const Value sum =
      s.pointwise(Op::Add, Type::dense_like(whole.dtype, region.type), {before, term});
  return s.update(whole, base, sum, region.window());
}

/// Computes once what every operand merely repeats, and broadcasts the result.
Rewritten shrink_broadcast(Simplifier& s, const Node& node) {
  ir::Sizes sizes = node.type.sizes;
  bool shrinks = false;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const auto repeats = [&](Value x) { return s.number(x) || s.type(x).strides[axis] == 0; };
    if (ir::is_long(sizes[axis]) && std::ranges::all_of(node.operands, repeats)) {
      sizes[axis] = 1;
      shrinks = true;
    }
  }
  if (!shrinks) {
    return std::nullopt;
  }
  const auto shrunk = [&](Type type) {
    type.sizes = sizes;
    return type;
  };
  Node small = node;
  for (Value& operand : small.operands) {
    operand = s.view(operand, shrunk(s.type(operand)), 0);
  }
  small.type = Type::dense_like(node.type.dtype, shrunk(node.type));
  const Value result = s.add(std::move(small));
  Type repeated = node.type;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    repeated.strides[axis] = sizes[axis] == 1 ? Size(0) : s.type(result).strides[axis];
  }
  return s.view(result, std::move(repeated), 0);
}

/// Indices that advance evenly, as positions do, select a view.
Rewritten gather_is_a_view(Simplifier& s, const Node& node) {
  const int64_t axis = node.get<ir::Along>().axis;
  const Node& index = s[node.operands[1]];
  const bool counts =
      index.op == Op::Iota || (index.op == Op::View && s[index.operands[0]].op == Op::Iota);
  if (!counts && index.op != Op::Constant) {
    return std::nullopt;
  }
  const Facts range = s.facts(node.operands[1]);
  Type type = s.type(node.operands[0]);
  if (range.low < 0 || !always_at_most(range.at_most(), type.sizes[axis] - 1)) {
    return std::nullopt;
  }
  const Size step = std::exchange(type.strides[axis], 0);
  type.sizes = node.type.sizes;
  for (int64_t i = 0; counts && i < type.rank(); ++i) {
    type.strides[i] += ir::is_long(type.sizes[i]) ? step * index.type.strides[i] : Size(0);
  }
  const Size first = index.op == Op::View ? index.get<Window>().offset : Size(range.low);
  return s.view(node.operands[0], std::move(type), first * step);
}

}  // namespace

void add_memory_rules(Rules& rules) {
  rules.add_for_pointwise(shrink_broadcast);
  rules.add({
      {Op::View, forward_view},
      {Op::Update, update_changes_nothing},
      {Op::Update, update_covers_everything},
      {Op::Update, update_hides_previous},
      {Op::Update, updates_tile_the_base},
      {Op::Add, add_within_window},
      {Op::Gather, gather_is_a_view},
  });
}

}  // namespace stoker::passes::simplification
