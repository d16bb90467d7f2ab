// The patterns are those that passes/lowering/norms.cpp makes of a softmax and of its backward.

#include "cpu/specialize/find_attention.h"

#include <limits>
#include <map>

#include "cpu/specialize/lower_attention.h"
#include "cpu/specialize/pattern.h"
#include "ir/layout.h"
#include "loops/sizes.h"

namespace stoker::cpu {
namespace {

using ir::Op;
using ir::Value;
using products::Masking;

/// With fewer, the scores stay in the cache anyway, and a chain computes them only once.
constexpr int64_t kLeastKeys = 32;
constexpr int64_t kLeastQueries = 16;

enum AttentionSlot : uint8_t { kScores, kExponentials, kIsEmpty, kWeights, kSlopes };

const Pattern& softmax_pattern() {
  static const Pattern pattern = [] {
    const Pattern scores = capture(kScores);
    const Pattern is_empty = capture(
        kIsEmpty,
        apply(Op::Eq, {row_max(scores), constant(-std::numeric_limits<double>::infinity())}));
    const auto softmax = [&](auto guard) {
      const Pattern exponentials =
          capture(kExponentials, exp(scores - per_row(guard(row_max(scores)))));
      return exponentials * per_row(guard(apply(Op::Div, {constant(1), row_sum(exponentials)})));
    };
    return either(softmax(std::identity()), softmax([&](const Pattern& x) {
                    return apply(Op::Select, {is_empty, constant(0), x});
                  }));
  }();
  return pattern;
}

const Pattern& softmax_backward_pattern() {
  static const Pattern pattern =
      capture(kWeights) *
      (capture(kSlopes) - per_row(row_sum(capture(kSlopes) * capture(kWeights))));
  return pattern;
}

/// A value with some of its elements replaced by a constant.
struct Filling {
  Value kept;
  Value condition;
  /// Whether it is the true elements that are replaced.
  bool fills_true;
  double number;
};

struct Dropout {
  Value coins;
  double kept_scale;
};

/// A softmax of scores, before dropout.
struct Weights {
  Value value;
  /// The product of the queries and the keys.
  Value product;
  /// [batch, heads, queries, keys]
  ir::Sizes sizes;
  double scale = 1;
  std::optional<Value> bias;
  std::optional<Filling> filling;
  bool is_safe = false;
  Source query;
  Source key;
};

/// What a call and its backward have in common.
struct Attention {
  Weights weights;
  std::optional<Dropout> dropout;
  Source value;

  std::vector<Value> operands() const {
    std::vector<Value> values{weights.query.owner, weights.key.owner, value.owner};
    if (weights.bias || weights.filling) {
      values.push_back(weights.bias ? *weights.bias : weights.filling->condition);
    }
    if (dropout) {
      values.push_back(dropout->coins);
    }
    return values;
  }

  double scale() const { return weights.scale * weights.query.factor * weights.key.factor; }

  AttentionCall call(ir::Rewriter& r) const {
    ir::Builder& b = r.builder();
    AttentionCall call{weights.query.in(r), weights.key.in(r), value.in(r)};
    call.options = {.scale = scale(), .is_safe = weights.is_safe};
    if (weights.bias) {
      call.mask = b.reshape(r(*weights.bias), weights.sizes);
      call.options.masking = Masking::Add;
    } else if (const std::optional<Filling>& filling = weights.filling) {
      const auto number = [&](bool where) {
        return b.real(value.type.dtype, {}, where == filling->fills_true ? filling->number : 0);
      };
      const Value condition = unbroadcast(b, b.reshape(r(filling->condition), weights.sizes));
      call.mask = b.pointwise(Op::Select, {condition, number(true), number(false)});
      call.options.masking = Masking::Fill;
    }
    if (dropout) {
      call.coins = r.exact(dropout->coins);
      call.options.kept_scale = dropout->kept_scale;
    }
    return call;
  }
};

/// The gradient of `Weights::product`, times `factor`.
struct ScoreGradient {
  Attention attention;
  Source output_gradient;
  double factor = 1;
};

class AttentionFinder {
 public:
  explicit AttentionFinder(const ir::Graph& graph) : graph_(graph), originals_(graph) {}

  std::vector<Fusion> run() && {
    std::vector<Value> products;
    for (Value value = 0; value < graph_.size(); ++value) {
      if (is_product(value)) {
        products.push_back(value);
        find_output(value);
        find_query_or_key_gradient(value);
      }
    }
    for (const Value product : products) {
      find_value_gradient(product);
    }
    for (const auto& [weights, backwards] : backwards_) {
      for (const Backward& backward : backwards) {
        fusions_.push_back(fusion_of(backward));
      }
    }
    return std::move(fusions_);
  }

 private:
  /// A product that is a result of the backward call, by position, times a factor.
  struct Gradient {
    Value product;
    int position;
    bool is_transposed;
    double factor;
  };
  struct Backward {
    Attention attention;
    Source output_gradient;
    std::vector<Gradient> gradients;
  };

  bool same(const Source& a, const Source& b) const { return a.is_same(b, originals_); }
  bool same(const std::optional<Dropout>& a, const std::optional<Dropout>& b) const {
    return a && b ? originals_(a->coins) == originals_(b->coins) && a->kept_scale == b->kept_scale
                  : !a && !b;
  }

  bool is_product(Value value) const {
    const ir::Node& node = graph_[value];
    return node.op == Op::MatMul && node.type.rank() == 3 && node.type.numel() != 0 &&
           graph_.type(node.operands[0]).dtype == node.type.dtype &&
           graph_.type(node.operands[0]).numel() != 0;
  }

  /// An operand of a product, with the batch and the heads as two axes.
  Source operand_of(Value product, int position, const ir::Sizes& sizes) const {
    Source source = Source::of(graph_, graph_[product].operands[position]);
    const auto& [dtype, matrices, strides, device] = source.type;
    const auto unless_one = [&](int axis, ir::Size stride) {
      return sizes[axis] == 1 ? ir::Size(0) : stride;
    };
    source.type = {
        dtype,
        {sizes[0], sizes[1], matrices[1], matrices[2]},
        {unless_one(0, sizes[1] * strides[0]), unless_one(1, strides[0]), strides[1], strides[2]}};
    return source.earliest(graph_);
  }

  /// Whether `type` is that of the matrices of scores, or of their transposes.
  static bool has_scores(const ir::Type& type, const ir::Sizes& sizes, bool is_transposed = false) {
    return type.sizes == ir::Sizes{sizes[0] * sizes[1], sizes[is_transposed ? 3 : 2],
                                   sizes[is_transposed ? 2 : 3]};
  }

  /// Takes a constant factor off `value`, if it has one.
  double take_factor(Value& value) const {
    const auto multiple = as_multiple(graph_, value);
    value = multiple ? unreshaped(graph_, multiple->first) : value;
    return multiple ? multiple->second : 1;
  }

  std::optional<Filling> as_filling(Value value) const {
    const ir::Node& node = graph_[value];
    for (int side = 1; node.op == Op::Select && side <= 2; ++side) {
      if (const std::optional<double> number = real_constant(graph_, node.operands[side])) {
        return Filling{unreshaped(graph_, node.operands[3 - side]), node.operands[0], side == 1,
                       *number};
      }
    }
    return std::nullopt;
  }

  /// Takes dropout off `value`, if it has any.
  std::optional<Dropout> take_dropout(Value& value) const {
    const ir::Node& node = graph_[value];
    for (int side = 0; node.op == Op::Mul && side < 2; ++side) {
      const ir::Node& factor = graph_[unreshaped(graph_, node.operands[side])];
      if (factor.op != Op::Select || real_constant(graph_, factor.operands[2]) != 0.0) {
        continue;
      }
      const ir::Node& kept = graph_[unreshaped(graph_, factor.operands[0])];
      if (const auto scale = real_constant(graph_, factor.operands[1]);
          scale && kept.op == Op::Unpack) {
        value = unreshaped(graph_, node.operands[1 - side]);
        return Dropout{kept.operands[0], *scale};
      }
    }
    return std::nullopt;
  }

  /// Takes the mask off the scores, if they have one.
  void take_mask(Value& scores, Weights& weights) const {
    if (const auto filling = as_filling(scores); filling && filling->number < 0) {
      weights.filling = filling;
      scores = filling->kept;
    } else if (const ir::Node& node = graph_[scores]; node.op == Op::Add) {
      Value first = unreshaped(graph_, node.operands[0]);
      take_factor(first);
      const int side = is_product(first) ? 0 : 1;
      weights.bias = node.operands[1 - side];
      scores = unreshaped(graph_, node.operands[side]);
    }
  }

  std::optional<Weights> as_weights(Value value) const {
    const ir::Sizes& shape = graph_.type(value).sizes;
    const auto captures = shape.size() >= 3
                              ? match(graph_, originals_, softmax_pattern(), value, shape.back())
                              : std::nullopt;
    if (!captures) {
      return std::nullopt;
    }
    Weights weights{.value = value, .is_safe = (*captures)[kIsEmpty].has_value()};
    weights.product = (*captures)[kScores].value_or(value);
    take_mask(weights.product, weights);
    weights.scale = take_factor(weights.product);
    if (!is_product(weights.product)) {
      return std::nullopt;
    }
    const ir::Sizes& matrices = graph_.type(weights.product).sizes;
    const ir::Size heads = shape.size() > 3 ? shape.end()[-3] : ir::Size(1);
    const std::optional<ir::Size> batch = ir::exact_quotient(matrices[0], heads);
    if (!batch || matrices[2] != shape.back() || loops::estimate(matrices[1]) < kLeastQueries ||
        loops::estimate(matrices[2]) < kLeastKeys) {
      return std::nullopt;
    }
    weights.sizes = {*batch, heads, matrices[1], matrices[2]};
    if (const auto mask = weights.filling ? weights.filling->condition : weights.bias;
        mask && !ir::reshaped_strides(graph_.type(*mask), weights.sizes)) {
      return std::nullopt;
    }
    weights.query = operand_of(weights.product, 0, weights.sizes);
    weights.key = operand_of(weights.product, 1, weights.sizes).transposed();
    return weights;
  }

  std::optional<ScoreGradient> as_score_gradient(Value value) const {
    const double factor = take_factor(value);
    const std::optional<Filling> filling = as_filling(value);
    value = filling ? filling->kept : value;
    const ir::Sizes& shape = graph_.type(value).sizes;
    const auto captures =
        !shape.empty() ? match(graph_, originals_, softmax_backward_pattern(), value, shape.back())
                       : std::nullopt;
    const auto weights =
        captures ? as_weights((*captures)[kWeights].value_or(value)) : std::nullopt;
    if (!weights || weights->sizes[3] != shape.back() || !fill_alike(weights->filling, filling)) {
      return std::nullopt;
    }
    Value product = (*captures)[kSlopes].value_or(value);
    const std::optional<Dropout> dropout = take_dropout(product);
    if (!is_product(product) || !has_scores(graph_.type(product), weights->sizes)) {
      return std::nullopt;
    }
    return ScoreGradient{{*weights, dropout, operand_of(product, 1, weights->sizes).transposed()},
                         operand_of(product, 0, weights->sizes),
                         factor};
  }

  bool fill_alike(const std::optional<Filling>& forward,
                  const std::optional<Filling>& backward) const {
    return forward && backward
               ? backward->number == 0 && forward->fills_true == backward->fills_true &&
                     same(Source::of(graph_, forward->condition),
                          Source::of(graph_, backward->condition))
               : !forward && !backward;
  }

  void find_output(Value product) {
    const Value left = graph_[product].operands[0];
    Value value = unreshaped(graph_, left);
    const std::optional<Dropout> dropout = take_dropout(value);
    const std::optional<Weights> weights = as_weights(value);
    if (weights && has_scores(graph_.type(left), weights->sizes)) {
      const Attention attention{*weights, dropout, operand_of(product, 1, weights->sizes)};
      fusions_.push_back(
          {weights->product, attention.operands(), {product}, [=](ir::Rewriter& r) {
             return std::vector<Scaled>{
                 {attention.call(r).forward(r.builder(), false)[0], attention.value.factor}};
           }});
    }
  }

  /// The queries' is `gradient @ keys`, and the keys' is `queries' @ gradient`, transposed.
  void find_query_or_key_gradient(Value product) {
    for (const int side : {0, 1}) {
      const Value operand = graph_[product].operands[side];
      const auto gradient = as_score_gradient(unreshaped(graph_, operand));
      if (!gradient || !has_scores(graph_.type(operand), gradient->attention.weights.sizes)) {
        continue;
      }
      const Attention& attention = gradient->attention;
      const Source other = operand_of(product, 1 - side, attention.weights.sizes);
      if (!same(other, side == 0 ? attention.weights.key : attention.weights.query.transposed())) {
        continue;
      }
      const auto is_same = [&](const Backward& known) {
        return same(known.attention.dropout, attention.dropout) &&
               same(known.attention.value, attention.value) &&
               same(known.output_gradient, gradient->output_gradient);
      };
      std::vector<Backward>& known = backwards_[originals_(attention.weights.value)];
      auto backward = std::ranges::find_if(known, is_same);
      if (backward == known.end()) {
        backward = known.insert(backward, {attention, gradient->output_gradient});
      }
      const double factor = gradient->factor * other.factor * attention.value.factor *
                            gradient->output_gradient.factor / attention.scale();
      backward->gradients.push_back({product, side, side == 1, factor});
    }
  }

  /// It is `weights' @ output gradient`.
  void find_value_gradient(Value product) {
    const Value left = graph_[product].operands[0];
    std::optional<Value> weights = untransposed(graph_, left);
    if (!weights) {
      return;
    }
    const std::optional<Dropout> dropout = take_dropout(*weights);
    const auto known = backwards_.find(originals_(*weights));
    for (size_t i = 0; known != backwards_.end() && i < known->second.size(); ++i) {
      Backward& backward = known->second[i];
      const ir::Sizes& sizes = backward.attention.weights.sizes;
      if (same(backward.attention.dropout, dropout) && has_scores(graph_.type(left), sizes, true) &&
          same(operand_of(product, 1, sizes), backward.output_gradient)) {
        backward.gradients.push_back({product, 2, false, backward.output_gradient.factor});
        return;
      }
    }
  }

  static Fusion fusion_of(const Backward& backward) {
    Fusion fusion{backward.attention.weights.product, backward.attention.operands()};
    fusion.operands.push_back(backward.output_gradient.owner);
    for (const Gradient& gradient : backward.gradients) {
      fusion.results.push_back(gradient.product);
    }
    fusion.emit = [backward](ir::Rewriter& r) {
      const std::vector<Value> all =
          backward.attention.call(r).backward(r.builder(), backward.output_gradient.in(r));
      std::vector<Scaled> results;
      for (const auto& [product, position, is_transposed, factor] : backward.gradients) {
        results.push_back(
            {is_transposed ? r.builder().permute(all[position], {0, 1, 3, 2}) : all[position],
             factor});
      }
      return results;
    };
    return fusion;
  }

  const ir::Graph& graph_;
  Originals originals_;
  std::vector<Fusion> fusions_;
  /// By their weights.
  std::map<Value, std::vector<Backward>> backwards_;
};

}  // namespace

std::vector<Fusion> find_attention(const ir::Graph& graph) { return AttentionFinder(graph).run(); }

}  // namespace stoker::cpu
