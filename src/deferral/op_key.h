#pragma once

// One call of an op, in the form in which it is compared with the recordings.

#include <c10/util/SmallVector.h>
#include <stoker/ir/type.h>

#include <bit>

#include "capture/facts.h"
#include "deferral/operation.h"

namespace stoker::deferral {

/// Among the arguments or the results of an op.
struct Place {
  int position = 0;
  /// Its index within a list, or -1.
  int item = -1;
};

inline const c10::IValue& value_at(c10::ArrayRef<c10::IValue> values, Place place) {
  const c10::IValue& value = values[place.position];
  return place.item < 0 ? value : value.toListRef()[place.item];
}

/// A double or an int64. Two are equal if their bits are.
struct Number {
  static Number of(double value) { return {std::bit_cast<uint64_t>(value), false}; }
  static Number of(int64_t value) { return {static_cast<uint64_t>(value), true}; }
  c10::Scalar scalar() const {
    return is_integer ? c10::Scalar(static_cast<int64_t>(bits)) : std::bit_cast<double>(bits);
  }
  bool operator==(const Number&) const = default;

  uint64_t bits = 0;
  bool is_integer = false;
};

/// With room for a small backward pass: a large allocation makes malloc merge its small free
/// blocks.
using Words = c10::SmallVector<uint64_t, 384>;

/// Sizes, strides, offsets and the like.
using Integers = c10::SmallVector<int64_t, 384>;

/// The bytes from its first element to the end of its last.
int64_t extent_of(const c10::TensorImpl& tensor);
/// Appends the tensor's dtype, device and rank to the one, and its sizes and strides to the other.
void append_layout(Words& words, Integers& sizes, const c10::TensorImpl& tensor);
/// Whether a program can take the tensor as it is.
bool is_plain(const c10::TensorImpl& tensor);

struct OpKey {
  struct Tensor {
    Place place;
    /// Valid until the op runs.
    const c10::TensorImpl* tensor;
    c10::StorageImpl* storage;
    int64_t byte_offset;
    int64_t bytes;
    bool is_written;
    /// Set by the segment.
    int slot = -1;
  };
  struct Scalar {
    Place place;
    Number value;
    bool is_wrapped;
  };

  void describe(const Operation& called, c10::ArrayRef<c10::IValue> arguments);
  /// Moves `sizes` to the words and the constants, for a call whose sizes cannot be symbols.
  void freeze_sizes();
  /// A hash of all but the integers that could be symbols. See Note [Steps for any size].
  uint64_t form() const;

  const Operation* operation = nullptr;
  capture::KernelSettings settings;
  bool grad_mode = false;
  /// What kind of call it is: those three, and the kinds of its arguments.
  Words words;
  /// The other things that a program is made for: where its tensors came from, axes, options and
  /// numbers with no rule. If these keep changing, the op runs on its own.
  Words constants;
  /// The sizes and strides of each tensor, then the arguments in `integers`, and then the offset of
  /// each tensor in its slot, which the segment adds.
  Integers sizes;
  /// The arguments that may be sizes.
  c10::SmallVector<Place, 8> integers;
  /// The operands that have a storage.
  c10::SmallVector<Tensor, 16> tensors;
  /// The numbers that may differ from one call to the next.
  c10::SmallVector<Scalar, 8> scalars;
  /// The first device other than the CPU, if there is one.
  ir::Device device;
  bool can_wait = true;
  /// Whether an operand keeps its contents elsewhere than in its storage, as a sparse one does.
  bool has_hidden_operands = false;
  bool needs_gradient = false;

 private:
  void add(const c10::IValue& value, Place place, bool is_written);
  void add_tensor(const c10::TensorImpl& tensor, Place place, bool is_written);
  void add_number(Number number, Place place, bool is_wrapped);
  void note_device(c10::Device other);
};

}  // namespace stoker::deferral
