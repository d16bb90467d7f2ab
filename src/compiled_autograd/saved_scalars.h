#pragma once

// The numbers that PyTorch's nodes keep as members, and that a program may take as run-time
// scalars. The rest of a node's members are known only as the bytes that `compiled_args` gives.

#include <c10/core/Scalar.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "capture/runtime_scalars.h"

namespace stoker::compiled_autograd {

using SavedScalars = c10::SmallVector<capture::SavedScalar, 2>;

/// Returns the node's numbers, and collects the members that hold them. Those are the first that
/// its `compiled_args` collects, so that their bytes can be told from the rest.
SavedScalars collect_scalars(torch::autograd::Node& node,
                             torch::dynamo::autograd::CompiledNodeArgs& collected);

}  // namespace stoker::compiled_autograd
