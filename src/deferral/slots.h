#pragma once

// The memory that the ops of a segment use.

#include <c10/util/flat_hash_map.h>

#include "deferral/host_access.h"
#include "deferral/op_key.h"

namespace stoker::deferral {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

inline WeakStorage weaken(c10::StorageImpl* storage) {
  return WeakStorage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
}

/// Either a result of one of the ops, which is a whole storage, or an *input*: a stretch of a
/// storage that they found. Where an input starts is not matched, so each batch may be a new slice
/// of a data set.
struct Slot {
  enum class Kind : uint8_t {
    Made,
    Input,
    /// An input in exposed memory, as it was when an op read it.
    Snapshot,
  };

  /// Whether a snapshot's source, which the host must not have freed, still holds the same bytes.
  bool is_current() const;
  /// Where an input starts in `memory`.
  int64_t start() const { return kind == Kind::Snapshot ? 0 : byte_offset; }

  Kind kind = Kind::Made;
  /// What the host's tensors refer to. Null for a result that was never made.
  c10::StorageImpl* storage = nullptr;
  int64_t byte_offset = 0;
  int64_t bytes = 0;
  /// What the ops read, for an input. A result lives only as long as the host keeps it.
  c10::Storage memory;
  /// Keeps the address of `storage` from being reused, if `memory` does not.
  WeakStorage weak{c10::intrusive_ptr<c10::StorageImpl>()};
  bool is_written = false;
  /// The previous slot of this storage, or -1.
  int previous = -1;
  /// Whether it may have others, earlier or later.
  bool shares_storage = false;
  /// Set while a claim stands in for it.
  std::optional<c10::Allocator*> allocator;
};

/// A thread has one at a time.
class Slots {
 public:
  explicit Slots(Claim& claim) : Slots(claim, table_of_this_thread()) {}
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;
  ~Slots() { truncate(0); }

  int size() const { return static_cast<int>(slots_.size()); }
  const Slot& operator[](int index) const { return slots_[index]; }
  /// The latest slot of the storage, or -1.
  int find(const c10::StorageImpl& storage) const;
  /// Whether an access to the storage has to wait for the ops.
  bool conflict(const c10::StorageImpl& storage, bool writes) const;

  /// Whether an input may overlap another, with one of them written.
  bool may_be_aliased(const Slot& slot) const {
    return slot.shares_storage && conflict(*slot.storage, /*writes=*/false);
  }

  /// Finds or adds the slot of each of the call's tensors, and adds that to its key. Exposed memory
  /// is copied if `takes_snapshots`. Returns false if some tensor cannot have a slot.
  bool assign(OpKey& key, bool takes_snapshots);
  /// The call has been accepted. Other threads are told of it if `is_pending`.
  void note_uses(const OpKey& key, bool is_pending);
  /// Whether the inputs keep too much memory alive that the host has dropped.
  bool holds_too_much();
  void truncate(int count);

  void add_result(const at::Tensor& result, int64_t bytes);
  /// Adds results that nothing refers to, until there are `count` slots.
  void skip_to(int count) { slots_.resize(count); }
  /// Makes such a slot an input that pending ops read.
  void add_input(int index, c10::StorageImpl& storage, int64_t byte_offset, int64_t bytes);
  /// Gives such a slot a storage with no memory yet.
  c10::Storage make_placeholder(int index, int64_t bytes, ir::Device device);
  /// Moves the memory of `result` into the slot's placeholder, if that is still alive. If
  /// there is no result, any use of its memory will throw.
  void fill(int index, const at::Tensor& result);
  /// The ops have run.
  void release_claims();

 private:
  bool assign(OpKey& key, OpKey::Tensor& tensor, bool takes_snapshots);
  void set_input(int index, c10::StorageImpl& storage, int64_t byte_offset, int64_t bytes,
                 bool is_snapshot);
  void add_overlaps(OpKey& key, const OpKey::Tensor& tensor) const;
  void stake_claim(Slot& slot);
  void link(int index, c10::StorageImpl* storage);
  static void release_claim(Slot& slot);

  /// Its memory serves all the calls of a thread.
  struct Table {
    std::vector<Slot> slots;
    ska::flat_hash_map<const c10::StorageImpl*, int> latest;
  };
  Slots(Claim& claim, Table& table) : claim_(claim), slots_(table.slots), latest_(table.latest) {}
  static Table& table_of_this_thread();

  Claim& claim_;
  int64_t bytes_since_count_ = 0;
  std::vector<Slot>& slots_;
  ska::flat_hash_map<const c10::StorageImpl*, int>& latest_;
};

}  // namespace stoker::deferral
