#pragma once

// What the ops of some versions of torch compute otherwise. These are defined in torch_version.cpp,
// so that a user of them needs none of torch's headers.

namespace stoker {

/// Whether `clamp` gives back its input if its only bound is a plain number, and that is NaN.
bool clamp_ignores_a_lone_nan();

/// Whether a double becomes a half float with one rounding, and not by way of the nearest float.
bool doubles_round_once();

}  // namespace stoker
