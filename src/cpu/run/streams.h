#pragma once

#include "cpu/run/plan.h"

namespace stoker::cpu {

/// Says what the products of a bound stage fetch ahead. See Note [Lookahead].
void assign_streams(Stage& stage, const Chain& chain, const loops::LoweredGraph& lowered,
                    const Conditions& conditions);

/// With many threads a product is short, and the wait for its weight is not. So each product that
/// runs alone fetches the weight of the next, if a thread's share of that is small.
void assign_next_weights(Plan& plan, const loops::LoweredGraph& lowered,
                         const Conditions& conditions);

}  // namespace stoker::cpu
