#pragma once

// One op's passage through a recording that has symbols. See Note [Recording sizes].

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include "capture/size_tracker.h"

namespace stoker::capture {

/// Above autograd: pins what the op cannot take as symbols, before autograd saves it, and runs it.
void call_with_sizes(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack& stack, c10::function_ref<void()> run);

/// Pins every size among the arguments.
void pin_arguments(SizeTracker& tracker, c10::ArrayRef<c10::IValue> arguments);

/// Below autograd, around the kernel: gives the op's results their symbolic layouts.
class SizedOp {
 public:
  /// Before the kernel runs.
  SizedOp(SizeTracker& tracker, const c10::OperatorHandle& op,
          c10::ArrayRef<c10::IValue> arguments);

  /// After a view op, whose first argument lay in `self`.
  void finish_view(Region self, c10::ArrayRef<c10::IValue> returns);
  /// After any other op, with the `fresh` tensors that it made. It may restate the event's operands
  /// in other terms, and tells `spec` which symbols the op defines.
  void finish_call(c10::ArrayRef<c10::IValue> returns, std::span<const at::Tensor> fresh,
                   Event& event, ir::CallSpec& spec);

 private:
  /// A tensor that the kernel may write to, and so resize.
  struct Written {
    at::Tensor tensor;
    Layout layout;
    bool is_out;
  };

  bool infer(std::span<const at::Tensor> fresh, Event& event, ir::CallSpec& spec);
  bool set_dense(const at::Tensor& tensor, const ir::Sizes& sizes, const Event& event);
  void give_up(std::span<const at::Tensor> results);

  SizeTracker& tracker_;
  const c10::OperatorHandle& op_;
  /// Empty if there is nothing to do.
  std::vector<c10::IValue> arguments_;
  std::vector<Written> written_;
};

}  // namespace stoker::capture
