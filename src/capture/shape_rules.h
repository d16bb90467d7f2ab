#pragma once

// The sizes of an op's results, in terms of those of its operands. See Note [Recording sizes].
//
// A rule runs after its op, so the arguments are valid for the hints. It must leave guards for all
// that the op requires of other sizes, and for each choice that it makes. An op is in a table only
// once the sweep over sizes in tests/conformance has tried it.

#include <functional>

#include "capture/shape_call.h"

namespace stoker::capture {

/// One for each tensor that the op makes, or writes to as `out=`. Empty if the rule does not cover
/// the call, whose sizes are then pinned.
using Shapes = std::optional<std::vector<ir::Sizes>>;
using ShapeRule = std::function<Shapes(ShapeCall&)>;

/// For an op that moves no data: the layout of each result, in the storage of `self`.
using Layouts = std::optional<std::vector<Layout>>;
using ViewRule = Layouts (*)(ShapeCall&);

/// Null if there is none. The in-place and `out=` forms of an op share its rule.
ShapeRule find_shape_rule(const c10::OperatorHandle& op);
ViewRule find_view_rule(const c10::OperatorHandle& op);

/// For an op such as `slice_scatter` or `slice_backward`: the sizes of the view that it names, of a
/// tensor with these.
std::optional<ir::Sizes> viewed_sizes(ShapeCall& call, const ir::Sizes& whole);

/// Whether the op and its derivative take a symbolic number as this `Scalar`. Most would fail.
bool takes_symbolic_scalar(const c10::OperatorHandle& op, const c10::Argument& parameter);

/// "aten::add_" gives "add". Empty for an op that is not ATen's.
std::string_view base_name(const c10::OperatorHandle& op);

}  // namespace stoker::capture
