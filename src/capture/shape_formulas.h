#pragma once

// The shape rules that no signature can express. shape_rules.cpp says which ops they are for.

#include "capture/shape_rules.h"

namespace stoker::capture::formulas {

inline Shapes one(ir::Sizes sizes) { return std::vector{std::move(sizes)}; }

// shape_formulas.cpp

/// The operands broadcast to each other, and every result has those sizes.
Shapes broadcast(ShapeCall& call);
/// The same for item i of each list, and result i.
Shapes broadcast_items(ShapeCall& call);
/// Over `dim`, or over all axes.
Shapes reduced(ShapeCall& call);
/// NumPy's advanced indexing, to read or to write.
Shapes indexed(ShapeCall& call);
/// `gather` and the `scatter` family.
Shapes gathered(ShapeCall& call);
/// `src` or `grad_output` fills a view of the result.
Shapes embedded(ShapeCall& call);
Shapes diagonal_embedded(ShapeCall& call);
Shapes bagged(ShapeCall& call);
Shapes recurrent(ShapeCall& call);
Shapes strided(ShapeCall& call);
Shapes range(ShapeCall& call);
Shapes concatenated(ShapeCall& call);
Shapes stacked(ShapeCall& call);
Shapes repeated(ShapeCall& call);
Shapes halved(ShapeCall& call);

// Sizes that depend on values.
Shapes nonzero(ShapeCall& call);
Shapes selected(ShapeCall& call);
Shapes unique(ShapeCall& call);

// shape_windows.cpp: ops on images.

Shapes padded(ShapeCall& call);
Shapes padded_with_constant(ShapeCall& call);
Shapes reflected(ShapeCall& call);
Shapes convolved(ShapeCall& call);
Shapes convolved_backward(ShapeCall& call);
Shapes pooled(ShapeCall& call, size_t axes);
Shapes to_columns(ShapeCall& call);
Shapes from_columns(ShapeCall& call);
Shapes shuffled(ShapeCall& call);
Shapes unshuffled(ShapeCall& call);

/// For the backward op of one that gave `forward`, with the same arguments.
Shapes gradient_of(ShapeCall& call, Shapes forward);

}  // namespace stoker::capture::formulas
