#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "python/guards/continuation.h"
#include "python/snapshot/refusal.h"
#include "python/snapshot/snapshot.h"
#include "python/tape/writer.h"

namespace stoker::python {

/// How far native code may look into an object that it is given.
enum class Depth : uint8_t {
  /// Its class alone, as `isinstance` does.
  kClass,
  /// Also a container's length.
  kLength,
  /// Also which items a container holds.
  kItems,
  /// Into the items too, through any number of containers.
  kDeep,
};

/// Knows which places each operation of the language reads and writes, and notes them in a
/// snapshot. Every method is called just before the operation happens. Python code that the
/// operation runs, such as a property, is traced separately. See Note
/// [Guards on Python state].
class Reader {
 public:
  /// What a call made, and its backward pass may come across.
  struct Fresh {
    /// Of cells, classes and the code of functions. No lasting object can share an address with a
    /// fresh one, so these need not be kept alive.
    std::unordered_set<const void*> addresses;
    /// The values of its tape that no guard has fixed.
    std::vector<PyObject*> values;
    std::vector<HeldSize> sizes;
  };

  Reader(Snapshot& snapshot, Fresh& fresh);

  /// Returns the name of an object that is lasting although this snapshot has no entry for it, and
  /// null for any other.
  std::function<PyObject*(PyObject*)> recognise;
  /// Is given each lasting tensor whose `.grad` is about to be read.
  std::function<void(PyObject*)> before_grad;
  /// What was being handled when the call began, or `None`.
  py::object callers_exception = handled_exception();
  /// The user's line that is running.
  Line line;
  /// See `driver::Observation`.
  bool set_saved_tensor_hooks = false;
  /// Whether a custom op ran Python code. See custom_ops.h.
  bool ran_custom_ops = false;
  /// Whether a lasting place has been written so far, and whether that was so when such an op ran.
  bool has_written = false;
  bool wrote_before_custom_op = false;

  // `directly` is for calls such as `object.__setattr__`, which pass over the class's own special
  // method. A null `value` deletes.

  Continuation get_attribute(PyObject* object, PyObject* name, bool directly = false);
  Continuation get_inherited_attribute(PyObject* after_class, PyObject* self, PyObject* name);
  void set_attribute(PyObject* object, PyObject* name, PyObject* value, bool directly = false);
  Continuation get_through(PyObject* descriptor, PyObject* object);
  void set_through(PyObject* descriptor, PyObject* object, PyObject* value);
  /// Native code reads a member of one of its own objects. Returns it, borrowed.
  PyObject* get_field(PyObject* object, const char* name);

  Continuation get_item(PyObject* container, PyObject* key, bool directly = false);
  void set_item(PyObject* container, PyObject* key, PyObject* value, bool directly = false);
  /// As `get_item`, but no special method is called.
  void look_up(PyObject* container, PyObject* key);
  void test_membership(PyObject* container, PyObject* item);
  /// If `number` is the `id` of a lasting object, pins that object.
  EntryId pin_object_with_id(PyObject* number);

  void get_global(PyObject* globals, PyObject* builtins, PyObject* name);
  void set_global(PyObject* globals, PyObject* name, PyObject* value);
  /// Modules come from `sys.modules`. Loading one is not followed.
  void get_module(PyObject* name);
  void get_cell(PyObject* cell, PyObject* name);
  void set_cell(PyObject* cell, PyObject* name, PyObject* value);
  void enter_function(PyObject* function);
  void note_fresh(const void* cell_or_code) { fresh_.addresses.insert(cell_or_code); }
  void note_new_definition(PyObject* object);

  /// Native code, an operator or a function, is about to work on `object`, which may be null.
  void use(PyObject* object, Depth depth);
  /// It is about to list or copy the object's own attributes.
  void use_attributes(PyObject* object);
  /// Autograd is about to run the hooks of the tensors seen so far.
  void use_tensor_hooks();

  /// Guards the result of this native function, by calling it again before each replay. The
  /// arguments are constants.
  void guard_result(PyObject* function, std::string_view name,
                    std::span<PyObject* const> arguments);
  /// Guards this native property of the lasting tensors in the storage of `tensor`.
  void guard_property_of_aliases(PyObject* tensor, const char* property);
  /// Allows the use of this lasting native object, whose state does not affect the call.
  void ignore_state_of(PyObject* object) { ignored_.insert(object); }

  /// The entry for a lasting object, or `kNoEntry`.
  EntryId find(PyObject* object);
  /// How a message refers to an object.
  std::string mention(PyObject* object);
  /// The first refusal is the call's.
  void refuse(std::string cause, std::string remedy);
  void refuse(HostRefusal refusal);

  /// Holds on to an object for as long as the reader lives.
  KeepAlive keep;

  Snapshot& snapshot() { return snapshot_; }
  TapeWriter& tape() { return tape_; }
  const std::optional<HostRefusal>& refusal() const { return refusal_; }
  /// The first refusal in each of the calls inside, for descent to choose by.
  const std::vector<HostRefusal>& refusals() const { return refusals_; }

 private:
  EntryId adopt_class(PyTypeObject* type);
  EntryId find_or_adopt(PyObject* object);
  EntryId find_cell(PyObject* cell);
  void read_from_class(PyTypeObject* type, const Accessor& place);
  PyObject* get_class_attribute(PyTypeObject* type, PyObject* name);
  bool get_own_attribute(PyObject* object, PyObject* name, PyObject* descriptor);
  Continuation get_missing_attribute(PyObject* object, PyObject* name);
  Continuation get_native_property(PyObject* descriptor, PyObject* object);
  Continuation get_tensor_property(PyObject* descriptor, PyObject* tensor, PyObject* name);
  void guard_property(EntryId owner, PyObject* function, std::string_view name);
  /// The instruction's result is what is in the place, if nothing else takes its place. `id` is the
  /// entry of `owner`, if it has one.
  void load(PyObject* owner, EntryId id, const Accessor& accessor);
  void write(PyObject* owner, EntryId id, const Accessor& accessor, PyObject* value);
  void get_named_item(PyObject* tuple, PyObject* descriptor);
  std::optional<Accessor> place_in_fresh(PyObject* container, PyObject* key);
  std::optional<Accessor> place_of_item(EntryId container, PyObject* key);

  /// What a `use` has yet to go through.
  using Pending = std::vector<PyObject*>;
  void use_hooks(EntryId tensor);
  void use_once(PyObject* object, Depth depth, Pending& pending);
  void use_special_methods(PyObject* object, ObjectKind object_kind, Depth& depth);
  void use_container(PyObject* container, Depth depth, Pending& pending);
  void use_native(PyObject* object, Depth depth, Pending& pending);

  Snapshot& snapshot_;
  Fresh& fresh_;
  TapeWriter tape_;
  std::optional<HostRefusal> refusal_;
  std::vector<HostRefusal> refusals_;
  std::unordered_set<int> refused_calls_;
  /// Each class that has been met, with those of its special methods that are neither Python
  /// functions nor its native base's own.
  std::unordered_map<PyTypeObject*, std::vector<PyObject*>> classes_;
  /// The objects on which such methods are being noted.
  std::unordered_set<PyObject*> in_special_method_;
  std::unordered_set<EntryId> entered_;
  std::unordered_set<PyObject*> ignored_;
};

/// The class's own special method of that name, or null if it has its native base's or none.
PyObject* override_of(PyTypeObject* type, PyObject* name);

// What a read would give, or null if only running code would tell.
py::object peek_attribute(PyObject* object, PyObject* name);
py::object peek_item(PyObject* container, PyObject* key);

}  // namespace stoker::python
