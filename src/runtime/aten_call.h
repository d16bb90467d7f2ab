#pragma once

// Runs a Call node. Free of torch headers, so that a backend's files stay quick to build.

#include <stoker/ir/graph.h>

#include <memory>
#include <optional>
#include <span>
#include <string>

namespace stoker::runtime {

class AtenCall {
 public:
  /// Resolves the op and prepares its arguments. Throws if the op is not registered. Symbols take
  /// their values in each run, from the `ir::SizeScope` of its thread.
  AtenCall(ir::CallRef spec, std::vector<ir::Type> operand_types);
  AtenCall(AtenCall&&) noexcept;
  AtenCall& operator=(AtenCall&&) noexcept;
  ~AtenCall();

  /// Calls the op below autograd and autocast, and leaves each result at its pointer, in the layout
  /// of its type. A null pointer drops a fresh result. The result for a mutated operand may have
  /// that operand's own address, if the layouts agree; the op then works in place. Returns why the
  /// call failed, if it threw or returned something other than the spec expects. Thread-safe.
  ///
  /// If there are `owners`, one for each result, a fresh result with a null pointer is left there
  /// instead, in the memory that ATen gave it. That saves a copy.
  std::optional<std::string> run(std::span<void* const> operands, std::span<void* const> results,
                                 std::span<std::shared_ptr<void>> owners = {}) const;
  /// For a call that defines symbols. It leaves all its results in `owners`, and the sizes that it
  /// found in `symbols`, which the thread's `ir::SizeScope` reads. A size below 2 is a failure.
  std::optional<std::string> define(std::span<void* const> operands,
                                    std::span<std::shared_ptr<void>> owners,
                                    std::span<int64_t> symbols) const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace stoker::runtime
