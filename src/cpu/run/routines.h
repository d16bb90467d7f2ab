#pragma once

#include "jit/jit.h"
#include "loops/lower.h"

namespace stoker::cpu {

/// A call becomes one of this backend's native routines if there is one, and otherwise goes to
/// ATen.
class Routines final : public loops::RoutineFactory {
 public:
  explicit Routines(jit::KernelBatch& kernels) : kernels_(kernels) {}

  loops::Routine scan(const ir::Type& from, const ir::Type& to, const ir::Along& along) override;
  loops::Routine check(const ir::Node& check) override;
  loops::Routine call(const ir::Node& call, const std::vector<ir::Type>& operand_types) override;

 private:
  loops::Routine native(const ir::Node& call, const std::vector<ir::Type>& operand_types);

  jit::KernelBatch& kernels_;
};

}  // namespace stoker::cpu
