#pragma once

// Tensors that report symbolic sizes while they go on holding real data. See Note [Recording
// sizes].

#include <c10/core/TensorImpl.h>

#include "capture/weak_tensor.h"

namespace stoker::capture {

/// Whether it is a tensor of torch's plain class for its layout, or has been made symbolic.
bool can_be_symbolic(const c10::TensorImpl& tensor);

/// While one lives, a thread's `SizeTracker` answers for the tensor's sizes, whenever it has one.
/// Several threads may record with one tensor at once. torch refuses to resize it meanwhile.
class SymbolicTensor {
 public:
  explicit SymbolicTensor(WeakTensor tensor);
  SymbolicTensor(const SymbolicTensor&) = delete;
  SymbolicTensor& operator=(const SymbolicTensor&) = delete;
  ~SymbolicTensor();

 private:
  WeakTensor tensor_;
  const c10::TensorImpl* address_;
};

}  // namespace stoker::capture
