#pragma once

#include <cstdint>

namespace stoker::ir {

/// The size of the operand of an Unpack that gives `count` elements. It ends in padding, so that a
/// kernel may load eight bytes at the byte of any element.
constexpr int64_t packed_bytes(int64_t count) { return ((count + 7) / 8) + 7; }

}  // namespace stoker::ir
