#pragma once

#include <stoker/ir/size.h>

namespace stoker::ir {

/// The size of the operand of an Unpack that gives `count` elements. It ends in padding, so that a
/// kernel may load eight bytes at the byte of any element.
constexpr Size packed_bytes(Size count) { return ((count + 7) / 8) + 7; }

}  // namespace stoker::ir
