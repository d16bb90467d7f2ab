#pragma once

#include <stoker/export.h>

namespace stoker::exporting {

/// Lets autograd know of a write that was made below it.
void note_change(const at::Tensor& tensor);

/// See `LoadedStep::copy_to`. To be called under `runtime::PlainDispatch`.
std::vector<std::string> copy_weights(const NamedTensors& state, const NamedTensors& targets,
                                      const std::optional<std::string>& prefix);

}  // namespace stoker::exporting
