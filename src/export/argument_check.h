#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "export/size_range.h"

namespace stoker::exporting {

/// Tells whether a loaded step can take some arguments, and which values they give its symbols.
class ArgumentCheck {
 public:
  /// The package must outlive it. Of `guards`, it keeps those that the arguments decide.
  ArgumentCheck(const Package& package, const ir::Guards& guards);

  /// By symbol, with 0 for those that no argument gives. Throws `std::invalid_argument`, naming
  /// the argument, or the size and the condition that it breaks.
  ir::Dims bind(std::span<const at::Tensor> arguments) const;

 private:
  [[noreturn]] void reject(int64_t position, const at::Tensor& given, const ir::Dims& values) const;
  /// Such as ", where s0 is size 1 of argument 0, here 7".
  std::string explain(const std::vector<int>& symbols, const ir::Dims& values) const;

  const Package& package_;
  std::vector<SizeSource> sources_;
  ir::Guards guards_;
};

}  // namespace stoker::exporting
