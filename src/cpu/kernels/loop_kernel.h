#pragma once

// The machine code of a loop. Free of LLVM's headers.
//
// A kernel knows the loop's instructions, and of each stride only whether it is 0, 1 or something
// else. Extents, other strides, offsets and constants are arguments. One kernel therefore serves
// every layer and parameter of a model, every tile of a loop, and every size that comes later.

#include "jit/jit.h"
#include "loops/step.h"

namespace stoker::cpu {

/// Takes the address of the first point of each access, and the extents of the part to run.
using LoopFunction = void(void* const* pointers, const int64_t* extents, const int64_t* arguments);

struct LoopKernel {
  jit::Kernel kernel;
  std::vector<int64_t> arguments;
  /// The arguments that `bind` sets, by position.
  std::vector<std::pair<int32_t, ir::Size>> symbolic;

  void add_argument(ir::Size size) {
    if (!size.is_constant()) {
      symbolic.emplace_back(arguments.size(), size);
    }
    arguments.push_back(size.is_constant() ? size.at({}) : 0);
  }
  void bind(ir::SymbolValues values) {
    for (const auto& [position, size] : symbolic) {
      arguments[position] = size.at(values);
    }
  }
};

/// `step` lasts until `kernels` has been compiled.
LoopKernel add_loop_kernel(const loops::Step& step, jit::KernelBatch& kernels);

/// Whether the kernel combines into the memory of a Reduce access, which must then hold the
/// identity beforehand. It stores outright only what it reduces along the last axis alone.
bool accumulates(const loops::Access& access);

}  // namespace stoker::cpu
