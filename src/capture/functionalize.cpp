#include "capture/functionalize.h"

#include <algorithm>

#include "capture/stretches.h"
#include "support/check.h"
#include "support/rounding.h"

namespace stoker::capture {
namespace {

using ir::DType;
using ir::Type;
using ir::Value;

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

/// A run of the elements of `model` that covers so many bytes.
Type flat(const Type& model, ir::Size bytes) {
  return Type::contiguous(model.dtype, {divide_up(bytes, ir::byte_size(model.dtype))},
                          model.device);
}

}  // namespace

Wiring Functionalizer::add(const Trace& trace) {
  Wiring wiring;
  cells_.resize(trace.buffers.size());
  builder_.set_origin(nullptr);
  forget_inputs_written_by(trace);
  declare_memory(trace, wiring);
  declare_streams(trace, wiring);
  for (const Event& event : trace.events) {
    builder_.set_origin(event.origin);
    add_event(event);
  }
  add_results(trace, wiring);
  if (pass_++ == 0) {
    first_inputs_ = inputs_.size();
    first_outputs_ = outputs_.size();
  }
  return wiring;
}

Value Functionalizer::add_input(Type type) {
  return inputs_.emplace_back(builder_.input(std::move(type)));
}

/// What a backward pass updates may have changed since the forward, so it is an input of its own.
void Functionalizer::forget_inputs_written_by(const Trace& trace) {
  const auto forget = [&](const Region& region) {
    std::erase_if(cells_[region.buffer], [&](const Cell& cell) {
      return cell.input && cell.begin.hint() < region.end().hint() &&
             region.begin().hint() < cell.end.hint();
    });
  };
  for (const Event& event : trace.events) {
    if (const auto* dispatch = std::get_if<Event::Dispatch>(&event.what)) {
      for (const int operand : dispatch->spec.mutated) {
        forget(event.operands[operand]);
      }
    }
  }
}

void Functionalizer::declare_memory(const Trace& trace, Wiring& wiring) {
  std::vector<Region> accesses;
  const auto note = [&](const Region& region, bool is_result) {
    if (region.buffer < 0 || region.empty() || trace.buffers[region.buffer].made) {
      return;
    }
    if (find_cell(region) == nullptr) {
      accesses.push_back(region);
    } else if (is_result) {
      throw Inexpressible{{.cause = "its backward pass returns an input of the forward pass",
                           .remedy = "Return a clone of it."}};
    }
  };
  for (const Event& event : trace.events) {
    for (const Region& operand : event.operands) {
      note(operand, false);
    }
  }
  for (const Result& result : trace.results) {
    note(result.region, true);
  }
  for (Stretch& stretch : find_stretches(trace.roots, accesses)) {
    const int input = static_cast<int>(inputs_.size());
    cells_[stretch.buffer].push_back({.begin = stretch.begin,
                                      .end = stretch.begin + stretch.memory.bytes,
                                      .value = add_input(std::move(stretch.type)),
                                      .input = input,
                                      .memory = static_cast<int>(wiring.memory.size()),
                                      .pass = pass_});
    wiring.memory.push_back(std::move(stretch.memory));
  }
}

void Functionalizer::declare_streams(const Trace& trace, Wiring& wiring) {
  const auto& states = trace.generator_states;
  generator_values_.resize(states.size());
  for (; streams_declared_ < trace.streams.size(); ++streams_declared_) {
    if (const Stream& stream = trace.streams[streams_declared_]; stream.is_drawn_from) {
      generator_values_[stream.start] =
          add_input(Type::contiguous(DType::U8, {std::ssize(states[stream.start].bytes)}));
      wiring.generators.push_back(stream.generator);
    }
  }
}

Functionalizer::Cell* Functionalizer::find_cell(const Region& region) {
  auto& cells = cells_[region.buffer];
  const auto found = std::ranges::find_if(
      cells, [&](const Cell& cell) { return region.lies_within(cell.begin, cell.end); });
  return found == cells.end() ? nullptr : &*found;
}

/// A buffer that the call made has one cell, which grows as `resize_` grows the buffer.
Functionalizer::Cell& Functionalizer::cell_for(const Region& region) {
  if (Cell* cell = find_cell(region)) {
    cell->read_later = cell->read_later || cell->pass < pass_;
    return *cell;
  }
  auto& cells = cells_[region.buffer];
  if (cells.empty()) {
    cells.push_back({.pass = pass_});
  }
  Cell& cell = cells.front();
  STOKER_ASSERT(!cell.input, "an access outside every input");
  cell.end = region.end();
  if (cell.value) {
    const Type old = flat(builder_.type(*cell.value), builder_.type(*cell.value).bytes());
    cell.value = builder_.update(builder_.empty(flat(old, cell.end)),
                                 builder_.view(*cell.value, old), {.strides = {1}});
  }
  return cell;
}

Value Functionalizer::read(const Region& region) {
  if (region.empty()) {
    return builder_.empty(region.type);
  }
  const Cell& cell = cell_for(region);
  if (!cell.value) {
    return builder_.empty(region.type);
  }
  const int64_t width = ir::byte_size(region.type.dtype);
  STOKER_ASSERT((region.begin() - cell.begin) % width == 0, "a misaligned view");
  return builder_.view(*cell.value, region.type, (region.begin() - cell.begin) / width);
}

void Functionalizer::write(const Region& region, Value value) {
  if (region.empty()) {
    return;
  }
  Cell& cell = cell_for(region);
  if (cell.input && cell.pass < pass_) {
    throw Inexpressible{{.cause = "its backward pass writes to an input of the forward pass",
                         .remedy = "Write to a tensor that only the backward uses."}};
  }
  cell.written = true;
  if (region.begin() == cell.begin && region.end() == cell.end && region.type.is_dense()) {
    cell.value = builder_.with_type(value, region.type);
    return;
  }
  // Ops such as `fill_` accept a broadcast tensor, since all that they store there is equal.
  for (int64_t axis = 0; axis < region.type.rank(); ++axis) {
    if (region.type.strides[axis] == 0 && region.type.sizes[axis] > 1) {
      value = builder_.slice(value, axis, 0, 1);
    }
  }
  const Value base = cell.value ? *cell.value : builder_.empty(flat(region.type, cell.end));
  const ir::Size offset = (region.begin() - cell.begin) / ir::byte_size(region.type.dtype);
  cell.value = builder_.update(base, value, {.offset = offset, .strides = region.type.strides});
}

void Functionalizer::add_event(const Event& event) {
  const auto add_literal = [&](const Event::Literal& literal) {
    const Region& region = event.fresh[0];
    const Type type = flat(region.type, region.type.bytes());
    std::vector<std::byte> bytes = literal.bytes;
    const bool is_splat = bytes.empty() && !ir::is_opaque(type.dtype);
    bytes.resize(is_splat ? ir::Size(0) : type.bytes());
    const Value value =
        is_splat ? builder_.constant(type, {}) : builder_.data(type, std::move(bytes));
    write({.buffer = region.buffer, .type = type, .offset = region.offset}, value);
  };
  std::visit(Overloaded{[&](const Event::Dispatch& dispatch) { add_call(event, dispatch); },
                        [&](const Event::Splice& splice) { add_splice(event, *splice.graph); },
                        add_literal},
             event.what);
}

void Functionalizer::add_call(const Event& event, const Event::Dispatch& dispatch) {
  auto spec = std::make_shared<ir::CallSpec>(dispatch.spec);
  std::vector<Value> operands;
  operands.reserve(event.operands.size() + 1);
  for (const Region& operand : event.operands) {
    operands.push_back(read(operand));
  }
  if (dispatch.draw) {
    const std::optional<Value> state = generator_values_[dispatch.draw->from];
    STOKER_ASSERT(state.has_value(), "a draw from an unknown state");
    operands.push_back(*state);
    spec->results.push_back(builder_.type(*state));
    spec->randomness = ir::Randomness::State;
  }
  const std::vector<Value> results = builder_.call(spec, operands);
  auto next = results.begin();
  for (const Region& region : event.fresh) {
    write(region, *next++);
  }
  for (const int operand : spec->mutated) {
    write(event.operands[operand], *next++);
  }
  if (dispatch.draw && !generator_values_[dispatch.draw->to]) {
    generator_values_[dispatch.draw->to] = *next;
  }
}

void Functionalizer::add_splice(const Event& event, const ir::Graph& graph) {
  std::vector<Value> operands;
  operands.reserve(event.operands.size());
  for (const Region& operand : event.operands) {
    operands.push_back(read(operand));
  }
  const std::vector<Value> values = builder_.splice(graph, operands);
  for (size_t i = 0; i < event.fresh.size(); ++i) {
    write(event.fresh[i], values[graph.outputs()[i]]);
  }
  for (const ir::Write& written : graph.writes()) {
    write(event.operands[written.input], values[written.value]);
  }
}

void Functionalizer::add_results(const Trace& trace, Wiring& wiring) {
  const size_t first_output = outputs_.size();
  for (const Result& result : trace.results) {
    if (result.region.buffer >= 0 && !result.region.empty()) {
      cell_for(result.region);
    }
  }
  for (const Result& result : trace.results) {
    Wiring::Source& source = wiring.sources.emplace_back();
    const Region& region = result.region;
    if (region.buffer < 0 || region.empty()) {
      continue;
    }
    const Cell& cell = cell_for(region);
    source.byte_offset = region.begin() - cell.begin;
    if (cell.input) {
      source.memory = cell.memory;
      continue;
    }
    const auto own = std::span(output_buffers_).subspan(first_output);
    source.output = static_cast<int>(std::ranges::find(own, region.buffer) - own.begin());
    if (*source.output == wiring.outputs) {
      ++wiring.outputs;
      output_buffers_.push_back(region.buffer);
      const bool fills_cell = region.type.is_dense() && region.type.bytes() == cell.end;
      outputs_.push_back(fills_cell
                             ? read(region)
                             : cell.value.value_or(builder_.empty(flat(region.type, cell.end))));
    }
  }

  for (const auto& cells : cells_) {
    for (const Cell& cell : cells) {
      if (cell.input && cell.value && cell.written && cell.pass == pass_) {
        wiring.memory[cell.memory].written = true;
        writes_.push_back(
            {.input = *cell.input,
             .value = builder_.view(*cell.value, Type(builder_.type(inputs_[*cell.input])))});
      }
    }
  }
  auto input = static_cast<int64_t>(inputs_.size() - wiring.generators.size());
  for (const Stream& stream : trace.streams) {
    const auto start = generator_values_[stream.start];
    if (input < std::ssize(inputs_) && start == inputs_[input]) {
      if (const auto end = generator_values_[stream.end]) {
        writes_.push_back({.input = input, .value = *end});
      }
      ++input;
    }
  }
}

std::vector<bool> Functionalizer::inputs_read_later() const {
  std::vector<bool> read(first_inputs_);
  for (const auto& cells : cells_) {
    for (const Cell& cell : cells) {
      if (cell.input && cell.pass == 0) {
        read[*cell.input] = cell.read_later;
      }
    }
  }
  return read;
}

std::vector<bool> Functionalizer::outputs_read_later() const {
  std::vector<bool> read(first_outputs_);
  for (size_t i = 0; i < first_outputs_; ++i) {
    read[i] = cells_[output_buffers_[i]].front().read_later;
  }
  return read;
}

ir::Graph Functionalizer::finish() && {
  std::ranges::sort(writes_, {}, &ir::Write::input);
  return std::move(builder_).finish(std::move(outputs_), std::move(writes_));
}

}  // namespace stoker::capture
