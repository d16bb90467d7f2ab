#pragma once

#include <stdexcept>

namespace stoker {

/// Thrown under `fullgraph` where the function would otherwise run eagerly. The message names the
/// user's line, the cause and the remedy.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A fault in stoker itself. A compiled function falls back to running eagerly.
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

}  // namespace stoker
