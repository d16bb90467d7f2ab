#include "python/tape/host_log.h"

#include <algorithm>

#include "python/cpython/frame.h"

namespace stoker::python {

bool is_own_array(PyObject* object) {
  return object != nullptr && Py_REFCNT(object) == 1 && is_array(object) &&
         py::handle(object).attr("flags").attr("owndata").cast<bool>();
}

py::object HostLog::Call::outcome() const {
  if (error) {
    PyErr_SetObject(as_object(Py_TYPE(error.ptr())), error.ptr());
    throw py::error_already_set();
  }
  return is_own_array ? result.attr("copy")("K") : result;
}

void HostLog::rewind() {
  // Reading the clock again does no harm, unless a call with an effect has followed.
  while (least_ == Effect::kReadsClock && !calls_.empty() && calls_.back().effect == least_) {
    calls_.pop_back();
  }
  next_ = 0;
  for (const auto& [generator, restore] : std::exchange(generators_, {})) {
    const DynamoPause pause;
    restore();
  }
}

size_t HostLog::position_for(const Line& line) const {
  const auto is_left_off = [&](const Call& call) {
    const Tape::Instruction* made = call.instruction;
    return made != nullptr && made->mentions_sizes && made->effect == Effect::kReadsData &&
           (made->line.code != line.code || made->line.offset != line.offset);
  };
  size_t position = next_;
  while (position < calls_.size() && is_left_off(calls_[position])) {
    ++position;
  }
  return position;
}

const Tape::Instruction* HostLog::next_instruction(const Line& line) const {
  const size_t position = position_for(line);
  return position < calls_.size() ? calls_[position].instruction : nullptr;
}

size_t HostLog::skip_to(const Line& line) {
  const size_t first = std::exchange(next_, position_for(line));
  return next_ - first;
}

HostLog::Call* HostLog::take(Effect effect) {
  if (effect < least_ || !has_more()) {
    return nullptr;
  }
  Call& call = calls_[next_++];
  call.rollback.reset();
  return &call;
}

HostLog::Call& HostLog::add(Call call) {
  next_ = calls_.size() + 1;
  return calls_.emplace_back(std::move(call));
}

void HostLog::save(PyObject* generator) {
  static const py::handle restorer = imported("stoker._tape", "restorer");
  if (std::ranges::none_of(generators_, [&](auto& one) { return one.first.ptr() == generator; })) {
    generators_.emplace_back(borrow(generator), restorer(py::handle(generator)));
  }
}

}  // namespace stoker::python
