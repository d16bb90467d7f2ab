#pragma once

#include <optional>
#include <span>
#include <vector>

#include "python/cpython/frame.h"
#include "python/snapshot/source.h"

namespace stoker::python {

/// Tells apart the calls that descent decides on separately. It holds no references: an address
/// that is used again can only mislead a choice, since guards decide what is replayed.
struct CallKey {
  const PyCodeObject* code = nullptr;
  const PyCodeObject* caller = nullptr;
  /// The module or the optimizer that the call works on, if its first argument or its closure leads
  /// straight to one. Those of one class share their code, but each has state of its own.
  PyObject* receiver = nullptr;
  /// The code of the first function in its closure: what a decorator's wrapper calls.
  const PyObject* wrapped = nullptr;

  /// `variables` are the frame's, arguments first.
  static CallKey of(PyCodeObject* code, const PyCodeObject* caller, PyObject* function,
                    std::span<Slot> variables);
  bool operator==(const CallKey&) const = default;

  struct Hash {
    size_t operator()(const CallKey& key) const;
  };
};

/// Whether the object is a module or an optimizer.
bool is_receiver(PyObject* object);

/// The calls of Python functions in one recording, in the order in which they began.
class CallTree {
 public:
  /// Returns the new call's position. `parent` is -1 for an outermost call.
  int enter(const Frame& frame, int parent, CodeOwner owner);
  void leave(int call);

  /// The call and those around it. None for -1.
  std::vector<CallKey> path_to(int call) const;
  /// The code of the outermost call around this one, itself included, that ran no op and that a
  /// replay could make in its place. Null if there is none.
  PyObject* host_call_around(int call) const;
  /// The calls that are the recorded call in all but name: itself, and while it is a wrapper of the
  /// platform's, the call that it leaves its work to.
  std::vector<CallKey> wrappers() const;

 private:
  struct Call {
    CallKey key;
    int parent;
    CodeOwner owner;
    /// The recording's count of ops when it began and when it ended.
    int64_t first_op;
    std::optional<int64_t> last_op;
  };

  std::vector<Call> calls_;
};

}  // namespace stoker::python
