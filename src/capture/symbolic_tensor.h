#pragma once

// Tensors that report symbolic sizes while they go on holding real data. See Note [Recording
// sizes].

#include <c10/core/TensorImpl.h>

namespace stoker::capture {

/// Whether it is a tensor of torch's plain class, or has been made symbolic.
bool can_be_symbolic(const c10::TensorImpl& tensor);

/// From now on, this thread's `SizeTracker` answers for the tensor's sizes, whenever there is one.
void make_symbolic(c10::TensorImpl& tensor);
/// Undoes that, if it was done. torch refuses to resize a symbolic tensor.
void make_plain(c10::TensorImpl& tensor);

}  // namespace stoker::capture
