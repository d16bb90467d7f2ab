#include "python/tape/shadow.h"

#include <algorithm>

namespace stoker::python {
namespace {

/// The parameter of that name, or -1.
Py_ssize_t parameter_named(PyCodeObject* code, PyObject* name) {
  const py::tuple names = py::handle(reinterpret_cast<PyObject*>(code)).attr("co_varnames");
  for (Py_ssize_t i = code->co_posonlyargcount; i < code->co_argcount + code->co_kwonlyargcount;
       ++i) {
    if (same_value(name, PyTuple_GET_ITEM(names.ptr(), i))) {
      return i;
    }
  }
  return -1;
}

}  // namespace

void Shadow::pin(const Operand& operand) const {
  if (operand.is_value()) {
    pin_(operand.value);
  }
}

/// Finds the parameter that the operand has become, in the frame that has just begun.
void Shadow::receive(const Frame& frame, Flight::Passed& passed) {
  PyCodeObject* code = frame.code();
  const std::span<Slot> variables = frame.variables();
  const Py_ssize_t named = code->co_argcount + code->co_kwonlyargcount;
  const bool takes_more = (code->co_flags & CO_VARARGS) != 0;
  const auto contents = [](PyObject* variable) {
    return variable != nullptr && PyCell_Check(variable) ? PyCell_GET(variable) : variable;
  };
  const auto arrive = [&](PyObject* owner, const Accessor& accessor) {
    if (owner != nullptr && accessor.read(owner) == passed.operand.object) {
      put(owner, accessor, passed.operand);
      passed.has_arrived = true;
    }
  };

  if (passed.is_for_handler) {
    constexpr Py_ssize_t kArguments = 3;
    if (text_of(code->co_name) != "__torch_function__" || code->co_argcount != kArguments + 2) {
      return;
    }
    PyObject* holder = contents(variables[kArguments + (passed.keyword != nullptr ? 1 : 0)]);
    if (passed.keyword != nullptr && PyDict_Check(holder)) {
      arrive(holder, Accessor::item(passed.keyword));
    } else if (passed.position >= 0 && PyTuple_Check(holder)) {
      arrive(holder, Accessor::index(passed.position));
    }
    passed.has_arrived |= passed.keyword == nullptr && passed.position < 0;
    return;
  }
  const Py_ssize_t index =
      passed.keyword != nullptr ? parameter_named(code, passed.keyword) : passed.position;
  if (passed.keyword != nullptr && index < 0) {
    if ((code->co_flags & CO_VARKEYWORDS) != 0) {
      arrive(contents(variables[named + (takes_more ? 1 : 0)]), Accessor::item(passed.keyword));
    }
  } else if (passed.keyword == nullptr && index >= code->co_argcount) {
    if (takes_more) {
      arrive(contents(variables[named]), Accessor::index(index - code->co_argcount));
    }
  } else if (index >= 0 && variables[index] == passed.operand.object) {
    put(&variables[index], passed.operand);
    passed.has_arrived = true;
  } else if (index >= 0 && variables[index] != nullptr && PyCell_Check(variables[index])) {
    arrive(variables[index], cell_contents(nullptr));
  }
}

void Shadow::enter(const Frame& frame, bool is_followed) {
  Flight& caller = flight();
  const bool may_resume = (frame.code()->co_flags & (CO_GENERATOR | CO_COROUTINE)) != 0;
  frames_.push_back({.stack = frame.stack_bottom(),
                     .is_followed = is_followed,
                     .resumable = borrow(may_resume ? frame.object() : nullptr)});
  if (const auto suspended = suspended_.find(frame.object()); suspended != suspended_.end()) {
    frames_.back().slots = std::move(suspended->second.slots);
    suspended_.erase(suspended);
    if (!is_followed) {
      pin_variables();
    }
  }
  if (caller.call != kNoValue) {
    return;
  }
  caller.calls_function = false;
  // What the callee does may depend on these, so their guards come first.
  pin_ints(caller);
  for (const Operand& offer : std::exchange(caller.offers, {})) {
    pin(offer);
  }
  for (Flight::Passed& passed : caller.passed) {
    passed.has_arrived = false;
    if (is_followed && !may_resume) {
      receive(frame, passed);
    }
    if (!passed.has_arrived) {
      pin(passed.operand);
    }
  }
}

void Shadow::pass_to_generator(const Frame& generator) {
  Flight& caller = flight();
  frames_.push_back({.resumable = borrow(generator.object())});
  for (Flight::Passed& passed : caller.passed) {
    receive(generator, passed);
  }
  leave();
}

void Shadow::hand_back(const Operand& result) {
  Activation& caller = frames_[frames_.size() - 2];
  if (caller.is_followed && result.is_value()) {
    caller.flight.offers.push_back(result);
  } else {
    pin(result);
  }
}

void Shadow::pin_ints(Flight& flight) {
  flight.scope.reset();
  for (const auto& [position, value] : std::exchange(flight.ints, {})) {
    pin({.value = value});
  }
}

void Shadow::pin_loose_ends(Flight& flight) {
  pin_ints(flight);
  for (const Flight::Passed& passed : flight.passed) {
    pin(passed.has_arrived ? Operand() : passed.operand);
  }
  for (const Operand& offer : flight.offers) {
    pin(offer);
  }
  for (const auto& [accessor, operand] : flight.items) {
    pin(operand);
  }
}

void Shadow::leave() {
  Activation& frame = frames_.back();
  pin_loose_ends(frame.flight);
  if (frame.resumable && !frame.slots.empty()) {
    PyObject* key = frame.resumable.ptr();
    suspended_.insert_or_assign(
        key, Activation{.slots = std::move(frame.slots), .resumable = frame.resumable});
  }
  frames_.pop_back();
}

/// Returns the one that is the result, if any.
Operand Shadow::land_ints(Flight& flight, PyObject* result) {
  Operand whole;
  std::erase_if(flight.ints, [&](const auto& one) {
    const auto [position, value] = one;
    if (result != nullptr && position == Flight::kWhole && PyLong_CheckExact(result)) {
      whole = {result, value};
      return true;
    }
    const bool fits =
        result != nullptr && PyTuple_Check(result) && position >= 0 && position < Py_SIZE(result);
    if (fits) {
      put(result, Accessor::index(position), {PyTuple_GET_ITEM(result, position), value});
    }
    return fits;
  });
  return whole;
}

void Shadow::land_items(Flight& flight, PyObject* container) {
  std::erase_if(flight.items, [&](const auto& item) {
    const auto& [accessor, operand] = item;
    const bool fits = container != nullptr &&
                      (accessor.kind == Accessor::Kind::kItem
                           ? PyDict_Check(container)
                           : PyTuple_Check(container) || PyList_Check(container)) &&
                      accessor.read(container) == operand.object;
    if (fits) {
      put(container, accessor, operand);
    }
    return fits;
  });
}

Operand Shadow::land(std::span<Slot> stack, PyObject* result) {
  Activation& frame = frames_.back();
  Flight& flight = frame.flight;
  Operand offer = land_ints(flight, flight.takes_offers ? result : nullptr);
  if (!flight.offers.empty() && flight.takes_offers && flight.offers.back().object == result) {
    offer = flight.offers.back();
    flight.offers.clear();
  }
  land_items(flight, flight.items_depth == 0 ? result : stack.last(flight.items_depth + 1).front());
  pin_loose_ends(flight);

  // A frame's variables lie below its stack.
  const Slot* kept = stack.data() + std::max<Py_ssize_t>(std::ssize(stack) - flight.pushes, 0);
  std::erase_if(frame.slots, [&](const Held& slot) {
    const bool is_lost = slot.address >= kept || *slot.address != slot.operand.object;
    pin(is_lost ? slot.operand : Operand());
    return is_lost;
  });
  flight = {};
  return offer;
}

void Shadow::abandon() {
  Activation& frame = frames_.back();
  pin_loose_ends(frame.flight);
  frame.flight = {.pushes = 0};
  std::erase_if(frame.slots, [&](const Held& slot) {
    pin(slot.address >= frame.stack ? slot.operand : Operand());
    return slot.address >= frame.stack;
  });
}

void Shadow::pin_variables() {
  for (const Held& slot : frames_.back().slots) {
    pin(slot.operand);
  }
  // Its cells are among these.
  for (const auto& [owner, held] : places_) {
    for (const auto& [accessor, operand] : held.places) {
      pin(PyCell_Check(owner) ? operand : Operand());
    }
  }
}

ValueId Shadow::at(const Slot* slot) const {
  const std::vector<Held>& slots = frames_.back().slots;
  const auto found = std::ranges::find(slots, slot, &Held::address);
  return found == slots.end() ? kNoValue : found->operand.value;
}

void Shadow::put(const Slot* slot, const Operand& operand) {
  take(slot);
  if (operand.is_value()) {
    frames_.back().slots.push_back({slot, operand});
  }
}

Operand Shadow::take(const Slot* slot) {
  std::vector<Held>& slots = frames_.back().slots;
  const auto found = std::ranges::find(slots, slot, &Held::address);
  if (found == slots.end()) {
    return {};
  }
  const Operand operand = found->operand;
  slots.erase(found);
  return operand;
}

std::span<const std::pair<Accessor, Operand>> Shadow::places_of(PyObject* owner) const {
  const auto found = places_.find(owner);
  return found == places_.end() ? std::span<const std::pair<Accessor, Operand>>()
                                : found->second.places;
}

ValueId Shadow::at(PyObject* owner, const Accessor& accessor) const {
  for (const auto& [place, operand] : places_of(owner)) {
    if (place == accessor && accessor.read(owner) == operand.object) {
      return operand.value;
    }
  }
  return kNoValue;
}

void Shadow::put(PyObject* owner, const Accessor& accessor, const Operand& operand) {
  if (const auto found = places_.find(owner); found != places_.end()) {
    std::erase_if(found->second.places, [&](const auto& one) { return one.first == accessor; });
  }
  if (operand.is_value()) {
    keys_(accessor.key);
    places_.try_emplace(owner, Places{borrow(owner)})
        .first->second.places.emplace_back(accessor, operand);
  }
}

ValueId Shadow::store(PyObject* owner, const Accessor& accessor, PyObject* object) {
  Operand stored;
  if (std::vector<Flight::Passed>& passed = flight().passed;
      !passed.empty() && passed.back().may_be_stored && passed.back().operand.object == object) {
    stored = passed.back().operand;
    passed.back().has_arrived = true;
  }
  put(owner, accessor, stored);
  return stored.value;
}

bool Shadow::is_spared(PyObject* object) const {
  return std::ranges::count(frames_.back().flight.spared, object) != 0;
}

void Shadow::release(PyObject* owner) {
  if (places_.empty() || is_spared(owner)) {
    return;
  }
  if (const auto node = places_.extract(owner)) {
    for (const auto& [accessor, operand] : node.mapped().places) {
      pin(operand);
    }
  }
}

void Shadow::visit_places(
    c10::function_ref<void(PyObject*, const Accessor&, const Operand&)> report) {
  // Dropping one object may leave others unused.
  for (size_t dropped = 1; dropped != 0;) {
    dropped = std::erase_if(places_, [](const auto& one) { return Py_REFCNT(one.first) == 1; });
  }
  for (const auto& [owner, held] : places_) {
    for (const auto& [accessor, operand] : held.places) {
      report(owner, accessor, operand);
    }
  }
}

}  // namespace stoker::python
