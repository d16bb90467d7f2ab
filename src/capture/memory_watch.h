#pragma once

// Note [Writes that no version counter sees]
// A write through `.data` or NumPy leaves a tensor's version as it was, and hashing every input of
// every call would cost as much as a small batch does. But torch calls a storage's *materializer*
// before it hands out a mutable pointer: to an in-place op, to `numpy`, to `data_ptr`. So a watch
// costs nothing until then, and may still copy the contents in time.
//
// An array that exists already has its pointer, so memory that is shared with one is hashed at
// once. For a pointer that nobody knows of, such as another process's, there are only samples, and
// on a device, where reading them would stall it, not even those.

#include <c10/core/Storage.h>

#include <cstdint>
#include <memory>
#include <vector>
#include "capture/bytes.h"

namespace stoker::capture {

/// As after `from_blob`, `from_numpy` or `from_dlpack`.
bool is_borrowed(const c10::DataPtr& data);
/// Whether NumPy or the like may hold the storage's address, and so reach it without an op.
bool is_shared_with_host(const c10::Storage& storage);

/// Bytes of a storage.
struct ByteRange {
  int64_t offset = 0;
  int64_t size = 0;

  auto operator<=>(const ByteRange&) const = default;
};

/// A hash of up to a kilobyte from all over the range, or on a device its size. 0 if the
/// storage is too short.
uint64_t sample_of(const c10::Storage& storage, ByteRange range);

/// Tells whether some memory has changed since the watch began. Watches on the same contents share
/// their work. Any thread may use one.
class MemoryWatch {
 public:
  /// What the watch saves just before a possible write. With `Nothing`, the contents count as
  /// changed. Otherwise it keeps the storage alive from then on. `Copy` falls back to `Hash` past a
  /// process-wide limit.
  enum class Keeps : uint8_t { Nothing, Hash, Copy };

  MemoryWatch(const c10::Storage& storage, ByteRange range, Keeps keeps);

  /// Whether a watch that began now would have to read all its memory.
  static bool must_hash(const c10::Storage& storage);

  /// Switches to `Keeps::Nothing`, so that the watch holds no memory.
  void weaken();

  bool is_on(const c10::Storage& storage) const;
  /// Null if the storage has been freed.
  c10::Storage storage() const;
  ByteRange range() const;

  /// Whether this process may have taken a mutable pointer to it. It reads no memory.
  bool is_exposed() const;
  bool has_changed() const;
  /// The contents as they were, or null.
  const ByteCopy* copy() const;

 private:
  class Contents;
  std::shared_ptr<const Contents> contents_;
  /// Whether the memory had changed before `weaken`.
  bool had_changed_ = false;
};

}  // namespace stoker::capture
