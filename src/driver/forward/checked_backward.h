#pragma once

#include <memory>
#include <vector>

#include "driver/forward/inner_graph.h"
#include "driver/variants/spot_check.h"

namespace stoker::driver {

/// As `attach_recorded_backward`, but the first backward pass is compared with the variant's own
/// program for it, and nothing is compiled. See Note [Spot checks].
void attach_checked_backward(std::shared_ptr<SpotCheck> check,
                             const std::shared_ptr<ProgramCache>& programs,
                             const std::shared_ptr<const Capture>& forward, InnerGraph inner,
                             std::vector<at::Tensor>& results);

}  // namespace stoker::driver
