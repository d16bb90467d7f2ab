#pragma once

#include <stoker/ir/builder.h>

#include "jit/target.h"

namespace stoker::cpu {

/// These give the fresh results of `aten::convolution` and `aten::convolution_backward`, in any
/// layout, or none if the call must stay with ATen. The operands have one float dtype and are not
/// empty.
std::vector<ir::Value> lower_convolution(ir::Builder& builder, const jit::Target& target,
                                         const ir::CallSpec& spec,
                                         std::span<const ir::Value> operands);
std::vector<ir::Value> lower_convolution_backward(ir::Builder& builder, const jit::Target& target,
                                                  const ir::CallSpec& spec,
                                                  std::span<const ir::Value> operands);

}  // namespace stoker::cpu
