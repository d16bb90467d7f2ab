#pragma once

// `torch.utils.swap_tensors` refuses a tensor that C++ refers to, even weakly. Compiled functions
// drop their references when it inspects the tensor. Everything here needs the GIL.

#include <ATen/core/Tensor.h>

#include <vector>

namespace stoker::python {

void allow_swapping_tensors();

/// Strong references that are held only for speed, and so may be dropped. A replay takes a
/// reference to each tensor, and torch calls into Python whenever a count passes between one and
/// two.
class RetainedTensors {
 public:
  RetainedTensors();
  RetainedTensors(const RetainedTensors&) = delete;
  RetainedTensors& operator=(const RetainedTensors&) = delete;
  ~RetainedTensors();

  void add(const at::Tensor& tensor) { tensors_.push_back(tensor); }
  static void drop_everywhere(const at::Tensor& tensor);

 private:
  std::vector<at::Tensor> tensors_;
};

}  // namespace stoker::python
