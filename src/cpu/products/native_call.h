#pragma once

// Calls that the CPU backend runs itself. `specialize` makes them, under names that begin with
// "stoker::", and they never leave the backend.

#include <stoker/ir/builder.h>

#include <functional>
#include <span>
#include <string_view>

#include "jit/jit.h"

namespace stoker::cpu::products {

/// Takes the operands and then the results, of which none is null. Thread-safe.
using NativeRoutine = std::function<void(std::span<void* const>)>;

bool is_native(const ir::CallSpec& spec);
/// For a native call without symbols. It can run once `kernels` has been compiled, and needs the
/// same kernels whatever the batch, the lengths and the sizes of images are.
NativeRoutine native_call(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                          jit::KernelBatch& kernels);

/// Adds a call without effects. Its arguments are all that it needs beside its operands' types.
std::vector<ir::Value> add_native_call(ir::Builder& builder, std::string_view name,
                                       std::span<const ir::Value> operands,
                                       std::vector<ir::Argument> arguments,
                                       std::vector<ir::Type> results);

/// A list of integers or of bools.
ir::Dims integers_of(const ir::Argument& argument);
ir::Argument list_of(const ir::Sizes& sizes);

}  // namespace stoker::cpu::products
