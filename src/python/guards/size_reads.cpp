#include "python/guards/size_reads.h"

#include <numeric>

#include "capture/sizes.h"

namespace stoker::python {
namespace {

/// A `__torch_function__` asks again, by an instruction of its own.
std::optional<ir::Sizes> sizes_to_follow(PyObject* tensor, Measure measure) {
  return has_symbols() && !diverts_ops(tensor) ? varying_sizes(tensor, measure) : std::nullopt;
}

void expect_size(TapeWriter& tape, ir::Size size, Py_ssize_t item = Shadow::Flight::kWhole) {
  const ValueId value = tape.add_size(size);
  Shadow::Flight& flight = tape.shadow().flight();
  flight.ints.emplace_back(item, value);
  if (!flight.scope) {
    flight.scope = std::make_shared<capture::PlainSizes>();
  }
}

}  // namespace

void read_sizes(TapeWriter& tape, PyObject* tensor, Measure measure, PyObject* axis) {
  const std::optional<ir::Sizes> sizes = sizes_to_follow(tensor, measure);
  if (!sizes) {
    return;
  }
  const Py_ssize_t rank = std::ssize(*sizes);
  for (Py_ssize_t index = 0; axis == Py_None && index < rank; ++index) {
    expect_size(tape, (*sizes)[index], index);
  }
  if (const Py_ssize_t index = PyLong_CheckExact(axis) ? PyNumber_AsSsize_t(axis, nullptr) : rank;
      index >= -rank && index < rank) {
    expect_size(tape, (*sizes)[(index + rank) % rank]);
  }
}

void read_element_count(TapeWriter& tape, PyObject* tensor) {
  if (const std::optional<ir::Sizes> sizes = sizes_to_follow(tensor, Measure::kShape)) {
    expect_size(tape, std::reduce(sizes->begin(), sizes->end(), ir::Size(1), std::multiplies()));
  }
}

}  // namespace stoker::python
