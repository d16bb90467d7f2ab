#pragma once

// Arithmetic on sizes and strides. Throughout, the stride of an axis of size 1 means nothing.

#include <stoker/ir/graph.h>

#include <span>

namespace stoker::ir {

/// What an axis adds to the strides outside it. A symbolic size is never 0.
inline Size at_least_one(Size size) { return size.is_constant() && size < 1 ? Size(1) : size; }

/// Whether an axis may have more than one element.
inline bool is_long(Size size) { return !size.is_constant() || size > 1; }

/// Unlike `std::min` and `std::max`, these leave no guard if one of the two never exceeds the
/// other.
Size lesser(Size a, Size b);
inline Size greater(Size a, Size b) { return lesser(a, b) == a ? b : a; }

/// `distance / stride` for constants. Symbolic sizes are divided term by term, so that what is left
/// over is no more intricate than they are. It may then exceed the stride. Leaves no guard.
Size whole_steps(Size distance, Size stride);

/// Elements from the first one addressed to the last, both included; 0 when empty.
Size span_of(const Sizes& sizes, const Sizes& strides);

/// The axes longer than 1, by ascending stride.
Dims inner_to_outer(const Sizes& sizes, const Sizes& strides);

/// Dense strides for `sizes`, in the memory order of `models`, which have that rank. The first
/// model that can order two axes decides; where none can, they stay row-major.
Sizes dense_strides(const Sizes& sizes, std::span<const Type* const> models);

/// Whether two elements may share an address. Exact but for large, interleaved layouts.
bool may_overlap(const Sizes& sizes, const Sizes& strides);

/// The strides that read the elements of `type` in row-major order under other `sizes`, if any do.
std::optional<Sizes> reshaped_strides(const Type& type, const Sizes& sizes);

/// What a conclusion may rest on, where it depends on the values of symbols.
enum class Grounds : uint8_t { Guards, EvidentFacts };

/// Follows a window from one layout of a value to another. `window`, of the given `sizes`,
/// addresses memory that holds a value in the layout `from`, which has no overlap. The result
/// addresses the same elements in the layout `to`. Empty if the window leaves the value's elements,
/// or if no offset and strides describe it there.
std::optional<Window> relocated(const Sizes& sizes, const Window& window, const Type& from,
                                const Type& to, Grounds grounds = Grounds::Guards);

}  // namespace stoker::ir
