#include "python/guards/taped_instructions.h"

#include <vector>

#include "python/guards/calls.h"
#include "python/guards/follower.h"

namespace stoker::python {

std::optional<Continuation> follow_values(const Instruction& instruction) {
  static const std::array followers = [] {
    std::vector rows(moving_followers().begin(), moving_followers().end());
    rows.insert(rows.end(), computing_followers().begin(), computing_followers().end());
    return by_opcode<Follower>(rows, {});
  }();
  const Follower& follower = followers[instruction.opcode];
  Shadow& shadow = shadow_of(instruction);
  shadow.flight().pushes = follower.pushes;
  return follower.only_moves && !shadow.has_slots() ? std::nullopt : follower.follow(instruction);
}

void land_instruction(Reader& reader, const Frame& frame, const Continuation& continuation) {
  TapeWriter& tape = reader.tape();
  Shadow& shadow = tape.shadow();
  Shadow::Flight& flight = shadow.flight();
  if (flight.is_idle() && !shadow.has_slots() && !continuation.concerns_result()) {
    flight.takes_offers = true;
    flight.calls_function = false;
    return;
  }
  // From Python 3.13, a null lies above an attribute that is about to be called.
  const std::span<Slot> stack = frame.stack();
  Slot* result = stack.empty()
                     ? nullptr
                     : &stack.last(stack.back() == nullptr && stack.size() > 1 ? 2 : 1).front();
  Operand value;
  if (flight.call != kNoValue) {
    flight.scope.reset();
    value = tape.end_call(flight.call, flight.pushes == 0 ? nullptr : result);
  }
  if (flight.calls_function && !flight.passed.empty() && PyGen_CheckExact(*result)) {
    const py::object unbegun = py::handle(*result).attr("gi_frame");
    shadow.pass_to_generator(Frame(reinterpret_cast<PyFrameObject*>(unbegun.ptr())));
  }
  flight.takes_offers &= continuation.kind == Continuation::Kind::kDirect;
  if (const Operand offer = shadow.land(stack, result == nullptr ? nullptr : *result);
      offer.is_value()) {
    value = tape.adopt(*result, offer);
  }
  if (value.is_value()) {
    shadow.put(result, value);
  }
  if (continuation.concerns_result() && result != nullptr) {
    note_result(reader, continuation, *result);
  }
}

void abandon_instruction(Reader& reader) {
  Shadow& shadow = reader.tape().shadow();
  shadow.flight().scope.reset();
  if (const ValueId call = shadow.flight().call; call != kNoValue) {
    reader.tape().fail_call(call);
  }
  shadow.abandon();
}

}  // namespace stoker::python
