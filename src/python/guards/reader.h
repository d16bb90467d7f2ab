#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "python/guards/numbers.h"
#include "python/guards/objection.h"
#include "python/guards/schedulers.h"
#include "python/guards/sequel.h"
#include "python/guards/snapshot.h"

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
/// operation runs, such as a property, is not its concern: that is traced in its turn. See Note
/// [Guards on Python state].
class Reader {
 public:
  /// What a call made, and its backward pass may come across.
  struct Fresh {
    /// Of cells, classes and the code of functions. No lasting object can share an address with a
    /// fresh one, so these need not be kept alive.
    std::unordered_set<const void*> addresses;
    /// Those that it read from tensors and left unchecked.
    std::vector<PyObject*> numbers;
  };

  Reader(Snapshot& snapshot, Fresh& fresh) : snapshot_(snapshot), fresh_(fresh) {
    numbers_.forbid(fresh.numbers);
  }

  /// Tells of objects that are lasting although this snapshot has not come across them, by naming
  /// them, and returns null for any other.
  std::function<PyObject*(PyObject*)> recognise;
  /// Is given each lasting tensor whose `.grad` is about to be read.
  std::function<void(PyObject*)> before_grad;
  /// The user's line that is running.
  Line line;
  /// See `driver::Observation`.
  bool set_saved_tensor_hooks = false;
  /// Whether a custom op ran Python code. See kernels.h.
  bool ran_kernels = false;
  /// Whether a lasting place has been written so far, and whether that was so when such an op ran.
  bool has_written = false;
  bool wrote_before_kernel = false;
  /// Null where nothing can be left for after the call.
  Schedulers* schedulers = nullptr;

  // `directly` is for calls such as `object.__setattr__`, which pass over the class's own special
  // method. A null `value` deletes.

  Sequel get_attribute(PyObject* object, PyObject* name, bool directly = false);
  Sequel get_inherited_attribute(PyObject* after_class, PyObject* self, PyObject* name);
  void set_attribute(PyObject* object, PyObject* name, PyObject* value, bool directly = false);
  Sequel get_through(PyObject* descriptor, PyObject* object);
  void set_through(PyObject* descriptor, PyObject* object, PyObject* value);
  /// Native code reads a member of one of its own objects. Returns it, borrowed.
  PyObject* get_field(PyObject* object, const char* name);

  Sequel get_item(PyObject* container, PyObject* key, bool directly = false);
  void set_item(PyObject* container, PyObject* key, PyObject* value, bool directly = false);
  /// As `get_item`, but no special method is called.
  void look_up(PyObject* container, PyObject* key);
  void test_membership(PyObject* container, PyObject* item);
  /// If `number` is the `id` of a lasting object, only that object will do from now on.
  EntryId pin_addressee(PyObject* number);

  void get_global(PyObject* globals, PyObject* builtins, PyObject* name);
  void set_global(PyObject* globals, PyObject* name);
  /// Modules come from `sys.modules`. Loading one is not followed.
  void get_module(PyObject* name);
  void get_cell(PyObject* cell, PyObject* name);
  void set_cell(PyObject* cell, PyObject* name);
  void enter_function(PyObject* function);
  void note_fresh(const void* cell_or_code) { fresh_.addresses.insert(cell_or_code); }
  void note_new_class(PyObject* type);

  /// Native code, an operator or a function, is about to work on `object`, which may be null.
  void use(PyObject* object, Depth depth);
  /// It is about to list or copy the object's own attributes.
  void use_attributes(PyObject* object);
  /// Autograd is about to run the hooks of the tensors seen so far.
  void use_tensor_hooks();

  /// A replay is to ask this native function again. The arguments are constants.
  void ask(PyObject* function, std::string_view name, std::span<PyObject* const> arguments);
  /// A replay is to ask for this native property of the lasting tensors in the storage of `tensor`.
  void ask_tensors_behind(PyObject* tensor, const char* property);
  /// The state of this lasting native object has no bearing on the call.
  void excuse(PyObject* object) { excused_.insert(object); }
  /// If `object` is a NumPy array, ops may come to read and write its memory.
  void lend_to_tensor(PyObject* object);

  /// Runs the scheduler steps that were postponed, as the code is about to depend on them.
  void catch_up();

  /// The entry for a lasting object, or `kNoEntry`.
  EntryId find(PyObject* object);
  /// How a message refers to an object.
  std::string mention(PyObject* object);
  /// Only the first objection is kept.
  void object(std::string cause, std::string remedy);
  void object(Objection objection);

  /// Holds on to an object for as long as the reader lives.
  Keep keep;

  Snapshot& snapshot() { return snapshot_; }
  Numbers& numbers() { return numbers_; }
  const std::optional<Objection>& objection() const { return objection_; }

 private:
  EntryId adopt_class(PyTypeObject* type);
  EntryId find_or_adopt(PyObject* object);
  EntryId find_cell(PyObject* cell);
  void read_from_class(PyTypeObject* type, const Access& place);
  PyObject* get_class_attribute(PyTypeObject* type, PyObject* name);
  bool get_own_attribute(PyObject* object, PyObject* name, PyObject* descriptor);
  Sequel get_missing_attribute(PyObject* object, PyObject* name);
  Sequel get_native_property(PyObject* descriptor, PyObject* object);
  Sequel get_tensor_property(PyObject* descriptor, PyObject* tensor, PyObject* name);
  void ask_owner(EntryId owner, PyObject* function, std::string_view name);
  void write(EntryId owner, const Access& access);
  std::optional<Access> place_of_item(EntryId container, PyObject* key);

  /// What a `use` has yet to go through.
  using Pending = std::vector<PyObject*>;
  void use_hooks(EntryId tensor);
  void use_once(PyObject* object, Depth depth, Pending& pending);
  void use_special_methods(PyObject* object, Nature nature, Depth& depth);
  void use_container(PyObject* container, Depth depth, Pending& pending);
  void use_native(PyObject* object, Depth depth, Pending& pending);

  Snapshot& snapshot_;
  Fresh& fresh_;
  Numbers numbers_;
  std::optional<Objection> objection_;
  /// Each class that has been met, with those of its special methods that are neither Python
  /// functions nor its native base's own.
  std::unordered_map<PyTypeObject*, std::vector<PyObject*>> classes_;
  /// The objects on which such methods are being noted.
  std::unordered_set<PyObject*> in_special_method_;
  std::unordered_set<EntryId> entered_;
  std::unordered_set<PyObject*> excused_;
  /// The owners of the memory of arrays that tensors may share.
  std::unordered_set<PyObject*> lent_;
};

/// The class's own special method of that name, or null if it has its native base's or none.
PyObject* override_of(PyTypeObject* type, PyObject* name);

// What a read would give, or null if only running code would tell.
py::object peek_attribute(PyObject* object, PyObject* name);
py::object peek_item(PyObject* container, PyObject* key);

}  // namespace stoker::python
