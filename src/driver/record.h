#pragma once

#include <memory>
#include <string>

#include "driver/request.h"
#include "driver/variants/spot_check.h"

namespace stoker::driver {

/// Serves the call by running the user's code under a recorder. If the recording may be replayed it
/// is compiled, and if not the recording policy is told why. `cause` is why nothing was replayed.
void record(const Request& request, const std::string& cause);

/// Serves the call by a recording that is compared with a variant, unless one of the variant's
/// checks is known to fail. See Note [Spot checks].
bool spot_check(Request& request, const Variant& variant, const std::shared_ptr<SpotCheck>& check);

}  // namespace stoker::driver
