#pragma once

// Note [Waves]
// An optimizer has a short chain for each parameter, and none depends on another. A run of such
// chains is a wave: one parallel region, whose tasks are the threads' shares of all of them. The
// buffers of a wave are live throughout it, so it takes no chain that fills much of the arena.
// Results are the same if its stages run one by one, as they do under a profiler.

#include "cpu/schedule/schedule.h"

namespace stoker::cpu {

/// Sets `schedule.waves`, given all the rest.
void form_waves(const loops::LoweredGraph& lowered, const Conditions& conditions,
                Schedule& schedule);

}  // namespace stoker::cpu
