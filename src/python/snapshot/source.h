#pragma once

#include <cstdint>

#include "capture/refusal.h"
#include "python/cpython/objects.h"

namespace stoker::python {

/// An instruction, by its offset in bytes. Turning it into a line number is left for when one is
/// needed.
struct Line {
  PyCodeObject* code = nullptr;
  int offset = 0;
  /// The innermost call that was running, as a position in the recording's `CallTree`.
  int call = -1;
};

capture::Location location_of(Line line);
/// Such as " (train.py:12)".
std::string cite(Line line);

/// Whose code it is, in ascending order of preference for the line that a message cites.
enum class CodeOwner : uint8_t {
  /// The standard library, torch and stoker.
  kPlatform,
  kPackage,
  kUser,
};

/// For `owner_of`, once, as the extension is imported. It runs Python code, which would deadlock
/// in a static initialiser: another thread could take the GIL and then wait for the initialiser.
void find_code_folders();
CodeOwner owner_of(PyCodeObject* code);

/// The innermost running line that is not the platform's, or failing that the innermost of all.
capture::Location running_line();

}  // namespace stoker::python
