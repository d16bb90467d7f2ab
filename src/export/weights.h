#pragma once

#include <stoker/export.h>

namespace stoker::exporting {

/// Bumps the tensor's version, for a write that bypassed autograd.
void note_change(const at::Tensor& tensor);

/// See `LoadedStep::copy_to`. To be called under `runtime::PlainDispatch`.
std::vector<std::string> copy_weights(const NamedTensors& state, const NamedTensors& targets,
                                      const std::optional<std::string>& prefix);

}  // namespace stoker::exporting
