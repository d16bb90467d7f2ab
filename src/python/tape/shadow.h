#pragma once

// Note [Following values]
// The tape has to know which objects are its values, and never goes by what they equal. An object
// that was made for one value is known by its identity, wherever it goes. But Python shares small
// ints, bools and short strings among all their uses. For those a *shadow* notes each slot of a
// frame, and each place of an object, that holds one as a value.
//
// A shadow is moved by the instructions that are known only to move its object. If it is lost in
// any other way, the value is *pinned*: guarded to be what it is now. So a gap costs a guard, and
// never a stale result.

#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "python/cpython/frame.h"
#include "python/tape/tape.h"

namespace stoker::python {

/// An object, and the value of the tape that it is, if any.
struct Operand {
  PyObject* object = nullptr;
  ValueId value = kNoValue;

  bool is_value() const { return value != kNoValue; }
};

/// See Note [Following values].
class Shadow {
 public:
  /// What is known of the instruction that a frame is running.
  struct Flight {
    /// An operand that the instruction hands to a Python function, or stores.
    struct Passed {
      Operand operand;
      /// In the callee, unless it has a keyword. -1 if neither is known.
      Py_ssize_t position = -1;
      PyObject* keyword = nullptr;
      bool may_be_stored = false;
      /// For an op's `__torch_function__`, where the position is in `args`. One with no position or
      /// keyword is in a container there, which has its shadow.
      bool is_for_handler = false;
      bool has_arrived = false;
    };

    static constexpr Py_ssize_t kWhole = -1;

    /// How many slots at the top of the stack it writes, other than by moves that are noted.
    int pushes = 1;
    std::vector<Passed> passed;
    /// What its result may be. The last counts.
    std::vector<Operand> offers;
    bool takes_offers = true;
    /// What the container that it makes will hold.
    std::vector<std::pair<Accessor, Operand>> items;
    /// How many of its results lie above that container.
    int items_depth = 0;
    /// The ints that native code will make anew, by their positions in the result, or as the
    /// `kWhole` of it.
    std::vector<std::pair<Py_ssize_t, ValueId>> ints;
    /// The objects that native code only takes items from, or that an op takes as scalars.
    std::vector<PyObject*> spared;
    /// What has been taken out of its slots, and may still be referred to.
    std::vector<py::object> replaced;
    /// The call on the tape that it makes.
    ValueId call = kNoValue;
    /// Whether it calls a Python function directly, and no frame has begun yet.
    bool calls_function = false;
    /// Lives until it has run, or until it runs Python code other than that call.
    std::shared_ptr<void> scope;

    bool is_idle() const {
      return call == kNoValue && !scope && passed.empty() && offers.empty() && items.empty() &&
             ints.empty() && spared.empty() && replaced.empty();
    }
  };

  explicit Shadow(std::function<void(ValueId)> pin) : pin_(std::move(pin)) {}
  Shadow(const Shadow&) = delete;
  Shadow& operator=(const Shadow&) = delete;
  ~Shadow() = default;

  // Frames. The first stands for the caller.

  /// A frame begins, whose instructions are followed or not.
  void enter(const Frame& frame, bool is_followed);
  void leave();
  /// The instruction has made a generator of the function that it called, which has yet to begin.
  void pass_to_generator(const Frame& generator);
  /// The innermost frame is about to return this to its caller's instruction.
  void hand_back(const Operand& result);
  Flight& flight() { return frames_.back().flight; }
  /// The innermost frame's instruction has run. Returns the offer that its result is, if any.
  /// `result` may be null.
  Operand land(std::span<Slot> stack, PyObject* result);

  /// It has raised an error. The handler, if any, may drop any part of the stack.
  void abandon();
  /// The ints that it was to give may go elsewhere. This ends its scope.
  void pin_ints(Flight& flight);
  /// Native code is about to read the frame's variables.
  void pin_variables();

  bool has_slots() const { return !frames_.back().slots.empty(); }
  ValueId at(const Slot* slot) const;
  /// The slot is about to hold `operand`.
  void put(const Slot* slot, const Operand& operand);
  /// Removes the slot's shadow. The caller has to see to the value.
  Operand take(const Slot* slot);
  void pin(const Operand& operand) const;

  // Places in objects.

  bool has_places() const { return !places_.empty(); }
  std::span<const std::pair<Accessor, Operand>> places_of(PyObject* owner) const;
  ValueId at(PyObject* owner, const Accessor& accessor) const;
  void put(PyObject* owner, const Accessor& accessor, const Operand& operand);
  /// The instruction stores `object`, which may be null, in the place. Returns its value.
  ValueId store(PyObject* owner, const Accessor& accessor, PyObject* object);
  /// Native code is about to look into the object, or to move its items.
  void release(PyObject* owner);
  /// Reports the places of the objects that are still in use.
  void visit_places(c10::function_ref<void(PyObject*, const Accessor&, const Operand&)> report);
  bool is_spared(PyObject* object) const;

 private:
  struct Held {
    const Slot* address;
    Operand operand;
  };
  struct Activation {
    std::vector<Held> slots;
    Flight flight;
    /// The bottom of its stack.
    const Slot* stack = nullptr;
    bool is_followed = true;
    /// The frame, if it may be resumed.
    py::object resumable;
  };
  struct Places {
    py::object owner;
    std::vector<std::pair<Accessor, Operand>> places;
  };

  void receive(const Frame& frame, Flight::Passed& passed);
  void pin_loose_ends(Flight& flight);
  Operand land_ints(Flight& flight, PyObject* result);
  void land_items(Flight& flight, PyObject* container);

  std::function<void(ValueId)> pin_;
  std::deque<Activation> frames_{1};
  /// The generators that have shadows, by their frames.
  std::unordered_map<PyObject*, Activation> suspended_;
  std::unordered_map<PyObject*, Places> places_;
  KeepAlive keys_;
};

}  // namespace stoker::python
