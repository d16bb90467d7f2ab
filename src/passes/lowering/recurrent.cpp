// One layer and direction of `nn.LSTM`, which reaches the recorder whole, unrolled over time. All
// that does not depend on the previous state is one product for the whole sequence.
//
// ATen's backward reads the gates from an opaque workspace. Ours repeats the forward pass, and
// where both are in one graph, common subexpression elimination merges the two.

#include <ranges>
#include <vector>

#include "passes/lowering/rule.h"

namespace stoker::passes::lowering {
namespace {

/// A step in time is some 80 nodes, and compile time grows with them.
constexpr int64_t kLongestSequence = 128;
/// Beyond this width, ATen's backward is faster than ours with a forward pass of its own.
constexpr int64_t kWidestToRepeat = 64;
constexpr int64_t kLstmMode = 2;
constexpr int64_t kGates = 4;

Expr transposed(Expr matrix) { return matrix.permute({1, 0}); }
/// A sequence, [time, batch, features], as one matrix.
Expr rows(Expr sequence) { return sequence.regroup(0, 2, {sequence.count({0, 1})}); }
Expr at_time(Expr sequence, int64_t time) { return rows(sequence.slice(0, time, 1)); }

Expr empty_sequence(Expr like, int64_t features) {
  const auto type = ir::Type::contiguous(like.dtype(), {like.size(0), like.size(1), features});
  return like.sibling(like.builder().empty(type));
}

/// `sequence` with `value` for the features from `first` on, at one time.
Expr with_step(Expr sequence, int64_t time, Expr value, int64_t first = 0) {
  return Part(sequence).slice(0, time, 1).slice(2, first, value.size(1)).replaced_with(value);
}

struct Weights {
  Expr input;
  Expr hidden;
  OptionalExpr bias;
};

struct State {
  Expr hidden;
  Expr cell;
};

struct TimeStep {
  int64_t time;
  State before;
  Expr admit;
  Expr retain;
  Expr candidate;
  Expr emit;
  State after;
};

/// The steps in the order that they run. A sequence whose length varies is left to ATen.
std::vector<TimeStep> unroll(Expr x, const Weights& weights, State state, bool reverse,
                             int64_t mode) {
  const int64_t length = x.size(0);
  decline_unless(mode == kLstmMode && x.dtype() == DType::F32 && x.rank() == 3 && x.numel() != 0 &&
                 state.hidden.rank() == 2 && length <= kLongestSequence);
  const int64_t width = state.hidden.size(1);
  Expr driven = matmul(rows(x), transposed(weights.input));
  driven = (weights.bias ? driven + *weights.bias : driven).regroup(0, 1, {x.size(0), x.size(1)});

  std::vector<TimeStep> steps;
  for (int64_t count = 0; count < length; ++count) {
    const int64_t time = reverse ? length - 1 - count : count;
    const Expr gates = matmul(state.hidden, transposed(weights.hidden)) + at_time(driven, time);
    const auto gate = [&](int64_t index) { return gates.slice(1, index * width, width); };
    TimeStep step{time, state, sigmoid(gate(0)), sigmoid(gate(1)), tanh(gate(2)), sigmoid(gate(3))};
    state.cell = fma(step.retain, state.cell, step.admit * step.candidate);
    state.hidden = step.emit * tanh(state.cell);
    step.after = state;
    steps.push_back(step);
  }
  return steps;
}

/// Without biases, ATen passes two dummy tensors in their place.
Weights weights_of(Expr input, Expr hidden, Expr input_bias, Expr hidden_bias, bool has_biases) {
  return {input, hidden, has_biases ? OptionalExpr(input_bias + hidden_bias) : std::nullopt};
}

Results lstm(Expr x, Expr input_weight, Expr hidden_weight, Expr input_bias, Expr hidden_bias,
             Expr hidden, Expr cell, bool reverse, const Dims& batch_sizes, int64_t mode,
             int64_t width, Unused /*layers*/, bool has_biases, Rest /*options*/) {
  decline_unless(batch_sizes.empty());
  const Weights weights =
      weights_of(input_weight, hidden_weight, input_bias, hidden_bias, has_biases);
  const std::vector<TimeStep> steps = unroll(x, weights, {hidden, cell}, reverse, mode);
  Expr output = empty_sequence(x, width);
  for (const TimeStep& step : steps) {
    output = with_step(output, step.time, step.after.hidden);
  }
  return {output, steps.back().after.hidden, steps.back().after.cell, Expr()};
}

Results lstm_backward(Expr x, Expr input_weight, Expr hidden_weight, Expr input_bias,
                      Expr hidden_bias, Expr hidden, Expr cell, Unused /*output*/,
                      Unused /*last_hidden*/, Unused /*last_cell*/, OptionalExpr grad_output,
                      OptionalExpr grad_hidden, OptionalExpr grad_cell, bool reverse, int64_t mode,
                      int64_t width, Unused /*layers*/, bool has_biases, Unused /*train*/,
                      Unused /*bidirectional*/, const Dims& batch_sizes, Unused /*batch_first*/,
                      Expr workspace) {
  decline_unless(batch_sizes.empty());
  const bool forward_was_eager = x.builder()[workspace.value()].op == ir::Op::Input;
  decline_unless(!forward_was_eager || width <= kWidestToRepeat);
  const Weights weights =
      weights_of(input_weight, hidden_weight, input_bias, hidden_bias, has_biases);
  const std::vector<TimeStep> steps = unroll(x, weights, {hidden, cell}, reverse, mode);
  const Expr zeros = x.full(hidden.sizes(), 0);
  State grad{grad_hidden.value_or(zeros), grad_cell.value_or(zeros)};
  Expr grad_gates = empty_sequence(x, kGates * width);
  Expr history = empty_sequence(x, width);
  for (const TimeStep& step : std::views::reverse(steps)) {
    const Expr outward = grad_output ? grad.hidden + at_time(*grad_output, step.time) : grad.hidden;
    const Expr squashed = tanh(step.after.cell);
    const Expr inward = fma(outward * step.emit, 1 - square(squashed), grad.cell);
    const auto slope = [](Expr gate) { return gate * (1 - gate); };
    for (int64_t first = 0; const Expr part : {inward * step.candidate * slope(step.admit),
                                               inward * step.before.cell * slope(step.retain),
                                               inward * step.admit * (1 - square(step.candidate)),
                                               outward * squashed * slope(step.emit)}) {
      grad_gates = with_step(grad_gates, step.time, part, first);
      first += width;
    }
    history = with_step(history, step.time, step.before.hidden);
    grad = {matmul(at_time(grad_gates, step.time), hidden_weight), inward * step.retain};
  }
  const Expr gates = rows(grad_gates);
  const Expr grad_bias = sum(gates, {0});
  return {matmul(gates, input_weight),
          matmul(transposed(gates), rows(x)),
          matmul(transposed(gates), rows(history)),
          grad_bias,
          grad_bias,
          grad.hidden,
          grad.cell};
}

}  // namespace

void add_recurrent_rules(Rules& rules) {
  rules.add({{"mkldnn_rnn_layer", lstm}, {"mkldnn_rnn_layer_backward", lstm_backward}});
}

}  // namespace stoker::passes::lowering
