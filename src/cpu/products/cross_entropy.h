#pragma once

// A projection onto many classes, its log-softmax at one target for each row, and the gradients of
// both. It takes the rows in chunks, so the logits and their gradient never have memory of their
// own as a whole.

#include "cpu/products/native_call.h"

namespace stoker::cpu::products {

/// (input: [rows, features], weight: [classes, features], targets: i64[rows], optional bias:
/// [classes], optional slopes: [rows]) -> (workspace, log-probabilities: [rows], and then the
/// gradients that are wanted: of the input, of the weight, of the bias).
///
/// The first two have any strides, and dtypes that a `MatMul` takes. All else is dense,
/// in the dtype of their sums. A slope is the gradient of a log-probability, and is given if any
/// other is wanted. A target is clamped, as by a Gather, but only a class has a gradient.
constexpr std::string_view kCrossEntropy = "stoker::linear_cross_entropy";

struct CrossEntropyOptions {
  /// The workspace holds the logits of so many rows. If it is empty, the weight's gradient has room
  /// for those of all.
  int64_t chunk_rows = 0;
  bool has_bias = false;
  /// To the half float of the terms, as autocast does. Their gradient is rounded to it in any case.
  bool rounds_logits = false;
  bool wants_input_gradient = false;
  bool wants_weight_gradient = false;
  bool wants_bias_gradient = false;

  static CrossEntropyOptions of(const ir::CallSpec& spec);
  std::vector<ir::Argument> arguments() const;
  bool has_slopes() const {
    return wants_input_gradient || wants_weight_gradient || wants_bias_gradient;
  }
};

NativeRoutine make_cross_entropy(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                                 jit::KernelBatch& kernels);

}  // namespace stoker::cpu::products
