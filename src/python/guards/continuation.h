#pragma once

#include <Python.h>

#include <cstdint>

namespace stoker::python {

/// What remains to be done about an instruction or a call, once it has run.
struct Continuation {
  enum class Kind : uint8_t {
    /// What the Python functions that it runs return goes straight to the caller.
    kDirect,
    /// Native code may look at what they return.
    kNative,
    /// It may also go on from there along the paths in `subject`. See `follow_paths`.
    kPaths,
    /// Native code collects it from a `map`, and looks into no array.
    kMapped,
    /// It sets another trace function.
    kDebugs,
    /// The result is a number read from a tensor. `subject` is `True` if that holds floats.
    kNumber,
    /// The result comes out of the `lru_cache` that `subject` describes. See caches.h.
    kCached,
    /// The result existed before the call. `subject` names it.
    kLasting,
    /// The result is a class or a code object that the call has just made.
    kNewDefinition,
  };
  Kind kind = Kind::kNative;
  PyObject* subject = nullptr;

  bool concerns_result() const { return kind >= Kind::kNumber; }
};

inline constexpr Continuation kDirect{.kind = Continuation::Kind::kDirect};
inline constexpr Continuation kNative{.kind = Continuation::Kind::kNative};

}  // namespace stoker::python
