#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "capture/size_tracker.h"

namespace stoker::driver {

/// The symbols of a host's `SizePattern`s, inside a recording that has no others among its
/// arguments. See Note [Sizes that the host computed].
class HostSymbols {
 public:
  /// For a recording with no arguments yet. `numbers` become its first: 0-dim int64 tensors with
  /// the values of the symbols. The program checks each that `varies`, which may be null, turns
  /// down.
  HostSymbols(std::span<const at::Tensor> numbers, const capture::Varies& varies);
  /// For a recording that is never replayed, whose first symbols are then these very ones.
  explicit HostSymbols(ir::SymbolValues values);

  c10::SymInt to_sym_int(ir::Size size) const;
  /// Shows the recording how the tensor's layout varies, before any op has used it. Its offset is
  /// taken to be a constant unless one is given.
  void show(const at::Tensor& tensor, ir::Sizes sizes, ir::Sizes strides,
            std::optional<ir::Size> offset = std::nullopt) const;
  /// The same for a copy of a tensor that has been shown, which shares its memory and its layout.
  void show_as(const at::Tensor& copy, const at::Tensor& shown) const;
  void pin(ir::Size size) const;
  /// How many sizes the recording has pinned so far.
  size_t pins() const { return tracker_.symbols().pins.size(); }
  /// Makes the recording hold only where the two are equal, as they are now.
  void unify(ir::Size a, ir::Size b) const;

 private:
  capture::SizeTracker& tracker_;
  /// What each is in the recording.
  ir::Sizes symbols_;
};

}  // namespace stoker::driver
