#pragma once

// The two ways in which a C++ function is served.

#include <stoker/stoker.h>

#include <memory>

#include "driver/function.h"

namespace stoker::detail {

class CompiledBase::Host {
 public:
  virtual ~Host() = default;

  virtual void call(Invocation& invocation) = 0;
  /// Whose programs, counters and history they are.
  virtual driver::Function& function() = 0;
  virtual void export_to(const std::filesystem::path& path) = 0;
};

}  // namespace stoker::detail

namespace stoker::api {

using Host = detail::CompiledBase::Host;

/// Runs the function on every call. See Note [Deferral].
std::shared_ptr<Host> make_deferring_host(Options options, driver::Settings settings,
                                          capture::Location where);
/// Skips it, on the user's promise.
std::shared_ptr<Host> make_pure_host(Options options, driver::Settings settings,
                                     capture::Location where, detail::Rerun rerun);

}  // namespace stoker::api
