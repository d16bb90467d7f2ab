#pragma once

// Sizes, and what ATen computes from them, as torch's `SymInt`, `SymFloat` and `SymBool`.
//
// Note [Nodes that outlive their recording]
// Autograd saves symbolic integers in its nodes, and those may run after the recording has ended,
// on any thread. Such an integer is then simply its hint. But ATen's kernels refuse a list that
// holds one at all, so while any lives, a callback on autograd's nodes sends their ops through
// `kRecordingKey`, where the arguments are made plain.

#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>
#include <stoker/ir/builder.h>

#include <optional>
#include <span>

namespace stoker::capture {

/// `recording` tells whose symbols these are. See `SizeTracker::id`.
c10::SymInt make_sym_int(ir::Size size, int64_t hint, uint64_t recording);

/// Empty unless the node is one of that recording's integers.
std::optional<ir::Size> size_in(c10::SymNodeImpl& node, uint64_t recording);

/// Whether it is a symbolic number of any recording's, or a list with one.
bool is_symbolic_number(const c10::IValue& value);
/// Computes an integer or a float of the active recording, as an i64[] or an f64[].
ir::Value build_number(ir::Builder& builder, const c10::IValue& number);

/// Pins what a symbolic number, or a list of them, depends on.
void pin_numbers(const c10::IValue& value);
/// Replaces symbolic numbers with their hints, and leaves no guard.
void take_hints(std::span<c10::IValue> values);

}  // namespace stoker::capture
