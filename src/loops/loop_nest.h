#pragma once

// Edits to a step that is a loop. None changes what it computes.

#include "loops/step.h"

namespace stoker::loops {

/// An axis this short would leave most of each vector idle, and pay for a mask besides.
constexpr int64_t kShortAxis = 3;

/// Appends an instruction unless the loop has an equal one.
Register append(Step& step, const Instruction& instruction);
/// The same for one that reads through `access`.
Register append(Step& step, Instruction instruction, const Access& access);

/// Appends the body and the writes of `source`, which has the same extents. A load of what `step`
/// stores at the same point becomes the stored register.
void append_loop(Step& step, const Step& source);

/// Drops the instructions and reads that no write needs.
void prune(Step& step);

/// Makes two axes of one; the inner has extent `inner`, which divides the old extent.
void split_axis(Step& step, int axis, ir::Size inner);

/// Orders the axes by descending `weights`, and joins neighbours wherever every access allows it.
void sort_axes(Step& step, const ir::Dims& weights);

/// Gives the loop the order of axes in which it will run. The last one is vectorised.
void choose_axis_order(Step& step);

}  // namespace stoker::loops
