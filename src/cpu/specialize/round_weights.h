#pragma once

#include "loops/step.h"

namespace stoker::cpu {

/// Autocast rounds each weight to bfloat16 before a product, which then packs it. This has the
/// product read the input itself and round it as it packs, which leaves the copy unread. The inputs
/// must not have been written yet.
void round_weights_in_products(loops::LoweredGraph& lowered);

}  // namespace stoker::cpu
