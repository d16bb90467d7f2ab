// The patterns are those that passes/lowering makes of a log-softmax, of a negative log-likelihood,
// and of their backwards. The logits and their gradient may be rounded on the way, but only to the
// half float that the product multiplies.

#include "cpu/specialize/find_cross_entropy.h"

#include <algorithm>
#include <map>

#include "cpu/products/cross_entropy.h"
#include "cpu/specialize/pattern.h"
#include "loops/sizes.h"
#include "support/rounding.h"

namespace stoker::cpu {
namespace {

using ir::Op;
using ir::Value;

enum LossSlot : uint8_t { kLogits, kShifted, kLogProbabilities, kOneHot, kClass, kTarget, kSlope };

const Pattern& log_softmax_pattern() {
  static const Pattern shifted =
      capture(kShifted, capture(kLogits) - per_row(row_max(capture(kLogits))));
  static const Pattern pattern = shifted - per_row(apply(Op::Log, {row_sum(exp(shifted))}));
  return pattern;
}

const Pattern& logit_gradient_pattern() {
  static const Pattern is_target =
      apply(Op::Eq, {capture(kClass), per_row(apply(Op::Convert, {capture(kTarget)}))});
  static const Pattern one_hot =
      capture(kOneHot, apply(Op::Select, {is_target, per_row(capture(kSlope)), constant(0)}));
  static const Pattern pattern = apply(
      Op::Fma,
      {exp(capture(kLogProbabilities)), per_row(apply(Op::Neg, {row_sum(one_hot)})), one_hot});
  return pattern;
}

/// The results of the call, in its order.
enum LossResult : uint8_t { kPicked = 1, kOfInput, kOfWeight, kOfBias, kLossResults };

struct Loss {
  Value product;
  Source input;
  /// [classes, features]
  Source weight;
  std::optional<Source> bias;
  std::optional<Value> targets;
  std::optional<Value> slopes;
  /// By `LossResult`.
  std::array<std::optional<Value>, kLossResults> results;
  bool rounds_logits = false;
  bool is_weight_gradient_transposed = false;
};

/// As `CrossEntropyOptions::chunk_rows`.
int64_t chunk_rows(const Loss& loss) {
  // Each chunk passes over the weight and its gradient, which costs 3% more at 128 rows than at
  // 256.
  constexpr int64_t kLeastRows = 256;
  constexpr int64_t kMostRows = 512;
  constexpr int64_t kChunkBytes = int64_t{16} << 20;
  const ir::Size rows = loss.input.type.sizes[0];
  const ir::Sizes& weight = loss.weight.type.sizes;
  if (!loss.slopes) {
    return kMostRows;
  }
  if (loss.results[kOfWeight] && !loss.is_weight_gradient_transposed && rows.is_constant() &&
      weight[1].is_constant() && round_up(rows, 16) <= weight[1]) {
    return 0;
  }
  const int64_t fit = kChunkBytes / 4 / loops::estimate(weight[0]) / 64 * 64;
  const int64_t wanted = std::clamp<int64_t>(fit, kLeastRows, kMostRows);
  return rows.is_constant() ? std::min(wanted, round_up(int64_t{rows}, 64)) : wanted;
}

std::vector<Scaled> emit_loss(ir::Rewriter& r, const Loss& loss) {
  ir::Builder& b = r.builder();
  const ir::DType dtype = r.source().type(loss.product).dtype;
  const ir::Size rows = loss.input.type.sizes[0];
  const ir::Size features = loss.input.type.sizes[1];
  const ir::Size classes = loss.weight.type.sizes[0];
  const auto dense = [&](Value x, ir::Size count) {
    return b.with_type(b.reshape(x, {count}), ir::Type::contiguous(b.type(x).dtype, {count}));
  };
  std::vector<Value> operands{loss.input.in(r), loss.weight.in(r),
                              dense(r(loss.targets.value_or(0)), rows)};
  if (loss.bias) {
    operands.push_back(dense(loss.bias->in(r), classes));
  }
  if (loss.slopes) {
    operands.push_back(dense(r(*loss.slopes), rows));
  }
  const products::CrossEntropyOptions options{chunk_rows(loss),
                                              loss.bias.has_value(),
                                              loss.rounds_logits,
                                              loss.results[kOfInput].has_value(),
                                              loss.results[kOfWeight].has_value(),
                                              loss.results[kOfBias].has_value()};
  const std::array<ir::Sizes, kLossResults> sizes{{{classes, loss.slopes ? options.chunk_rows : 0},
                                                   {rows},
                                                   {rows, features},
                                                   {classes, features},
                                                   {classes}}};
  std::vector<ir::Type> types;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (i <= kPicked || loss.results.at(i)) {
      types.push_back(ir::Type::contiguous(dtype, sizes.at(i)));
    }
    if (i == kOfWeight && loss.is_weight_gradient_transposed) {
      types.back().strides = {1, classes};
    }
  }
  const std::vector<Value> all =
      products::add_native_call(b, products::kCrossEntropy, operands, options.arguments(), types);
  std::vector<Scaled> results;
  for (size_t i = kPicked, next = kPicked; i < sizes.size(); ++i) {
    if (loss.results.at(i)) {
      const bool flips = i == kOfWeight && loss.is_weight_gradient_transposed;
      results.push_back({flips ? b.permute(all[next], {1, 0}) : all[next]});
    }
    next += i == kPicked || loss.results.at(i) ? 1 : 0;
  }
  return results;
}

class LossFinder {
 public:
  LossFinder(const ir::Graph& graph, const jit::Target& target)
      : graph_(graph), originals_(graph), target_(target) {}

  std::vector<Fusion> run() && {
    for (Value value = 0; value < graph_.size(); ++value) {
      const ir::Node& node = graph_[value];
      if (node.op == Op::Gather) {
        find_picked(value);
      } else if (node.op == Op::MatMul && node.type.rank() == 2) {
        find_product_gradient(value);
      } else if (node.op == Op::Reduce) {
        find_bias_gradient(value);
      }
    }
    std::vector<Fusion> fusions;
    for (auto& [value, loss] : losses_) {
      if (std::ranges::any_of(loss.results,
                              [](const auto& result) { return result.has_value(); })) {
        loss.weight = as_packed(loss.weight);
        fusions.push_back(fusion_of(std::move(loss)));
      }
    }
    return fusions;
  }

 private:
  struct Unrounded {
    Value value;
    /// What it was rounded to, if anything.
    std::optional<ir::DType> half;
  };

  /// Before any rounding of an f32 to one kind of half float, and back.
  Unrounded unrounded(Value value) const {
    Unrounded found{unreshaped(graph_, value)};
    while (graph_[found.value].op == Op::Convert) {
      const Value operand = graph_[found.value].operands[0];
      const auto [narrow, wide] =
          std::minmax(graph_.type(found.value).dtype, graph_.type(operand).dtype);
      if (!ir::is_half(narrow) || wide != ir::DType::F32 || found.half.value_or(narrow) != narrow) {
        break;
      }
      found = {unreshaped(graph_, operand), narrow};
    }
    return found;
  }

  /// From before a rounding that packing can do.
  Source as_packed(Source weight) const {
    const ir::Node& node = graph_[weight.owner];
    if (target_.has_bf16_pairs() && node.op == Op::Convert &&
        weight.type.dtype == ir::DType::BF16) {
      const Source wide = Source::of(graph_, node.operands[0]);
      if (wide.type.dtype == ir::DType::F32 && ir::same_layout(wide.type, node.type)) {
        weight.type.dtype = wide.type.dtype;
        return {wide.owner, weight.type, wide.offset + weight.offset};
      }
    }
    return weight;
  }

  /// The row that `value` repeats, if it repeats one.
  std::optional<Source> as_row(Value value) const {
    Source source = Source::of(graph_, value);
    ir::Type& type = source.type;
    if (type.rank() < 2 ||
        std::count(type.strides.begin(), type.strides.end() - 1, 0) < type.rank() - 1) {
      return std::nullopt;
    }
    type = {type.dtype, {type.sizes.back()}, {type.strides.back()}};
    return source;
  }

  bool counts_classes(Value value) const {
    const std::optional<Source> row = as_row(value);
    return row && row->offset == 0 && row->type.strides[0] == 1 &&
           graph_[row->owner].op == Op::Convert && row->type.dtype == ir::DType::I32 &&
           graph_.type(row->owner).is_contiguous() &&
           graph_[unreshaped(graph_, graph_[row->owner].operands[0])].op == Op::Iota;
  }

  /// Null unless it is the log-softmax of a large product.
  Loss* loss_of(Value log_probabilities) {
    log_probabilities = originals_(log_probabilities);
    if (const auto known = losses_.find(log_probabilities); known != losses_.end()) {
      return &known->second;
    }
    const ir::Type& type = graph_.type(log_probabilities);
    const auto captures =
        type.rank() >= 2 && loops::estimate(type.bytes()) >= 8 * target_.l2_bytes &&
                loops::estimate(type.sizes.back()) >= kLeastClasses
            ? match(graph_, originals_, log_softmax_pattern(), log_probabilities, type.sizes.back())
            : std::nullopt;
    if (!captures) {
      return nullptr;
    }
    const auto [logits, half] = unrounded((*captures)[kLogits].value_or(0));
    Loss loss{.product = logits, .rounds_logits = half.has_value()};
    if (const ir::Node& sum = graph_[loss.product]; sum.op == Op::Add) {
      const int side = as_row(sum.operands[1]) ? 1 : 0;
      loss.bias = as_row(sum.operands[side]);
      if (!loss.bias || loss.bias->type.sizes[0] != type.sizes.back()) {
        return nullptr;
      }
      loss.product = unreshaped(graph_, sum.operands[1 - side]);
    }
    const ir::Node& product = graph_[loss.product];
    if (product.op != Op::MatMul || product.type.rank() != 2 || product.type.dtype != type.dtype ||
        product.type.sizes[1] != type.sizes.back() ||
        graph_.type(product.operands[0]).numel() == 0) {
      return nullptr;
    }
    const ir::DType term = graph_.type(product.operands[0]).dtype;
    if (half.value_or(term) != term ||
        (term == ir::DType::BF16 && target_.has_other_bf16_products())) {
      return nullptr;
    }
    loss.input = Source::of(graph_, product.operands[0]);
    loss.weight = Source::of(graph_, product.operands[1]).transposed();
    return &losses_.emplace(log_probabilities, std::move(loss)).first->second;
  }

  /// Sets `known` unless it is another value.
  bool agrees(std::optional<Value>& known, Value value) const {
    known = known.value_or(value);
    return originals_(*known) == originals_(value);
  }

  /// Null unless it is the gradient of the logits of a loss.
  Loss* loss_of_gradient(Value rounded) {
    const auto [value, half] = unrounded(rounded);
    const ir::Node& node = graph_[value];
    const auto captures =
        node.op == Op::Fma && node.type.rank() >= 2
            ? match(graph_, originals_, logit_gradient_pattern(), value, node.type.sizes.back())
            : std::nullopt;
    Loss* loss = captures ? loss_of((*captures)[kLogProbabilities].value_or(0)) : nullptr;
    return loss != nullptr && half.value_or(node.type.dtype) == loss->input.type.dtype &&
                   loss->weight.type.sizes[0] == node.type.sizes.back() &&
                   counts_classes((*captures)[kClass].value_or(0)) &&
                   graph_.type((*captures)[kTarget].value_or(0)).dtype == ir::DType::I64 &&
                   agrees(loss->targets, (*captures)[kTarget].value_or(0)) &&
                   agrees(loss->slopes, (*captures)[kSlope].value_or(0))
               ? loss
               : nullptr;
  }

  void find_picked(Value gather) {
    const ir::Node& node = graph_[gather];
    if (node.get<ir::Along>().axis != node.type.rank() - 1 || node.type.sizes.back() != 1) {
      return;
    }
    Loss* loss = loss_of(unreshaped(graph_, node.operands[0]));
    if (loss != nullptr && loss->input.type.sizes[0] == node.type.numel() &&
        agrees(loss->targets, unreshaped(graph_, node.operands[1]))) {
      agrees(loss->results[kPicked], gather);
    }
  }

  void find_product_gradient(Value product) {
    const Value left = graph_[product].operands[0];
    const Value right = graph_[product].operands[1];
    const Source a = Source::of(graph_, left);
    const Source b = Source::of(graph_, right);
    if (Loss* loss = loss_of_gradient(left);
        loss != nullptr && b.is_same(loss->weight, originals_)) {
      agrees(loss->results[kOfInput], product);
    }
    if (const std::optional<Value> gradient = untransposed(graph_, left)) {
      if (Loss* loss = loss_of_gradient(*gradient);
          loss != nullptr && b.is_same(loss->input, originals_)) {
        agrees(loss->results[kOfWeight], product);
      }
    }
    if (Loss* loss = loss_of_gradient(right); loss != nullptr &&
                                              a.transposed().is_same(loss->input, originals_) &&
                                              agrees(loss->results[kOfWeight], product)) {
      loss->is_weight_gradient_transposed = true;
    }
  }

  void find_bias_gradient(Value sum) {
    const ir::Node& node = graph_[sum];
    Loss* loss = loss_of_gradient(node.operands[0]);
    if (loss != nullptr && node.get<ir::Reduction>().combine == ir::Combine::Add &&
        node.type.dtype == graph_.type(loss->product).dtype &&
        node.type.numel() == loss->weight.type.sizes[0] &&
        node.type.sizes.back() == node.type.numel()) {
      agrees(loss->results[kOfBias], sum);
    }
  }

  static Fusion fusion_of(Loss loss) {
    Fusion fusion{loss.product, {loss.input.owner, loss.weight.owner}};
    for (const std::optional<Value> result : loss.results) {
      if (result) {
        fusion.results.push_back(*result);
      }
    }
    if (fusion.results.back() == loss.results[kPicked]) {
      loss.slopes.reset();
    }
    for (const std::optional<Value> operand :
         {loss.targets, loss.slopes, loss.bias ? std::optional(loss.bias->owner) : std::nullopt}) {
      if (operand) {
        fusion.operands.push_back(*operand);
      }
    }
    fusion.emit = [loss](ir::Rewriter& r) { return emit_loss(r, loss); };
    return fusion;
  }

  /// With fewer, a chain takes the rows through the loss tile by tile.
  static constexpr int64_t kLeastClasses = 2048;

  const ir::Graph& graph_;
  Originals originals_;
  const jit::Target& target_;
  /// By their log-probabilities.
  std::map<Value, Loss> losses_;
};

}  // namespace

std::vector<Fusion> find_cross_entropy(const ir::Graph& graph, const jit::Target& target) {
  return LossFinder(graph, target).run();
}

}  // namespace stoker::cpu
