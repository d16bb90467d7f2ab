#pragma once

// What a front end may ask of a recording about the sizes that vary. See Note [Recording sizes].

#include <ATen/core/Tensor.h>

#include <optional>

#include "ir/shape_env.h"

namespace stoker::capture {

/// The symbols and the guards of this thread's recording. Null outside one, and where its backend
/// takes no symbols.
ir::ShapeEnv* shape_env();

/// Empty unless the node is an integer of this thread's recording.
std::optional<ir::Size> size_of(c10::SymNodeImpl& node);
/// For an op that takes a `SymInt` or a `Scalar`. Where it takes a plain integer, that pins it.
c10::SymInt to_sym_int(ir::Size size);

/// A 0-dim int64 tensor of the recording that holds the size.
at::Tensor tensor_of(ir::Size size);
/// The reverse, for a 0-dim int64 tensor that the recording knows: a new symbol. A number below 2,
/// or one that cannot be a symbol here, is checked instead, and comes back as a constant.
ir::Size symbol_for(const at::Tensor& number);

/// Whether the arguments so far give the size, so that a replay knows it before its program runs.
bool is_known_early(ir::Size size);

/// While one lives, this thread reads the sizes of tensors as they are, and pins none. That is for
/// stoker's own code, where no result of the user's depends on what it reads.
class PlainSizes {
 public:
  PlainSizes();
  PlainSizes(const PlainSizes&) = delete;
  PlainSizes& operator=(const PlainSizes&) = delete;
  ~PlainSizes();

 private:
  bool was_plain_;
};

}  // namespace stoker::capture
