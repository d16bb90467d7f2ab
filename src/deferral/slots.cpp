#include "deferral/slots.h"

#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "deferral/exposure.h"
#include "driver/policy/policy.h"
#include "support/torch_version.h"

namespace stoker::deferral {
namespace {

const std::byte* source_of(const Slot& slot) {
  return static_cast<const std::byte*>(slot.storage->data()) + slot.byte_offset;
}

int64_t bytes_besides(const OpKey& key, const OpKey::Tensor& tensor) {
  int64_t bytes = 0;
  for (const OpKey::Tensor& other : key.tensors) {
    bytes += &other != &tensor ? other.bytes : 0;
  }
  return bytes;
}

}  // namespace

bool Slot::is_current() const {
  return kind != Kind::Snapshot || bytes == 0 ||
         (!weak.expired() && std::memcmp(memory.data(), source_of(*this), bytes) == 0);
}

Slots::Table& Slots::table_of_this_thread() {
  thread_local Table table;
  return table;
}

int Slots::find(const c10::StorageImpl& storage) const {
  const auto found = latest_.find(&storage);
  return found != latest_.end() ? found->second : -1;
}

bool Slots::conflict(const c10::StorageImpl& storage, bool writes) const {
  for (int index = find(storage); index >= 0; index = slots_[index].previous) {
    if (const Slot& slot = slots_[index];
        slot.kind != Slot::Kind::Snapshot && (writes || slot.is_written)) {
      return true;
    }
  }
  return false;
}

bool Slots::assign(OpKey& key, bool takes_snapshots) {
  return std::ranges::all_of(
      key.tensors, [&](OpKey::Tensor& tensor) { return assign(key, tensor, takes_snapshots); });
}

bool Slots::assign(OpKey& key, OpKey::Tensor& tensor, bool takes_snapshots) {
  int index = find(*tensor.storage);
  if (index >= 0 && slots_[index].kind == Slot::Kind::Made) {
    tensor.slot = index;
    key.constants.push_back(index);
    key.sizes.push_back(tensor.tensor->storage_offset());
    return tensor.bytes == 0 || tensor.byte_offset + tensor.bytes <= slots_[index].bytes;
  }
  key.sizes.push_back(0);
  while (index >= 0 && slots_[index].byte_offset != tensor.byte_offset) {
    index = slots_[index].previous;
  }
  const bool is_snapshot = takes_snapshots && is_exposed(*tensor.storage);
  const Slot::Kind kind = is_snapshot ? Slot::Kind::Snapshot : Slot::Kind::Input;
  if (index >= 0 && slots_[index].kind == kind && tensor.bytes <= slots_[index].bytes &&
      slots_[index].is_current()) {
    tensor.slot = index;
    key.constants.push_back(index);
    if (tensor.is_written && !slots_[index].is_written) {
      add_overlaps(key, tensor);
    }
    return true;
  }
  if (is_snapshot &&
      !driver::DeferralPolicy::is_worth_a_copy(tensor.bytes, bytes_besides(key, tensor))) {
    return false;
  }
  // Which slot it supersedes decides where a skipped backward pass finds a saved tensor.
  tensor.slot = size();
  key.constants.push_back(static_cast<uint64_t>(index + 1) << 32 | tensor.slot);
  slots_.emplace_back();
  set_input(tensor.slot, *tensor.storage, tensor.byte_offset, tensor.bytes, is_snapshot);
  add_overlaps(key, tensor);
  return true;
}

/// A program is made for one way in which written inputs overlap. So a view that moves within such
/// a tensor, as in a ring buffer, counts as a constant that changes.
void Slots::add_overlaps(OpKey& key, const OpKey::Tensor& tensor) const {
  const Slot& slot = slots_[tensor.slot];
  if (!slot.shares_storage || slot.kind != Slot::Kind::Input) {
    return;
  }
  for (int index = find(*slot.storage); index >= 0; index = slots_[index].previous) {
    const Slot& other = slots_[index];
    const int64_t distance = other.byte_offset - slot.byte_offset;
    if (index != tensor.slot && other.kind == Slot::Kind::Input &&
        (tensor.is_written || other.is_written) && distance < slot.bytes &&
        -distance < other.bytes) {
      key.constants.append({static_cast<uint64_t>(index), static_cast<uint64_t>(distance)});
    }
  }
}

bool Slots::holds_too_much() {
  const int64_t most = driver::DeferralPolicy::most_bytes_held();
  if (bytes_since_count_ <= most) {
    return false;
  }
  bytes_since_count_ = 0;
  // Of a storage with several slots, only the latest has the full count.
  const auto count_holders = [&](const Slot& slot) {
    size_t count = 1;
    for (int index = slot.previous; slot.kind == Slot::Kind::Input && index >= 0;
         index = slots_[index].previous) {
      count += slots_[index].kind == Slot::Kind::Input ? 1 : 0;
    }
    return count;
  };
  int64_t held = 0;
  for (const Slot& slot : slots_) {
    held += slot.memory && slot.memory.use_count() == count_holders(slot)
                ? static_cast<int64_t>(slot.memory.nbytes())
                : 0;
  }
  return held > most / 2;
}

void Slots::set_input(int index, c10::StorageImpl& storage, int64_t byte_offset, int64_t bytes,
                      bool is_snapshot) {
  Slot& slot = slots_[index];
  slot.kind = is_snapshot ? Slot::Kind::Snapshot : Slot::Kind::Input;
  slot.byte_offset = byte_offset;
  slot.bytes = bytes;
  bytes_since_count_ +=
      is_snapshot || find(storage) >= 0 ? bytes : static_cast<int64_t>(storage.nbytes());
  link(index, &storage);
  if (!is_snapshot) {
    slot.memory = c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage);
    return;
  }
  slot.weak = weaken(&storage);
  slot.memory = c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator());
  std::copy_n(source_of(slot), bytes, static_cast<std::byte*>(slot.memory.mutable_data()));
}

void Slots::add_input(int index, c10::StorageImpl& storage, int64_t byte_offset, int64_t bytes) {
  set_input(index, storage, byte_offset, bytes, is_exposed(storage));
  stake_claim(slots_[index]);
}

void Slots::stake_claim(Slot& slot) {
  // A materializer would allocate through the claim.
  if (slot.kind == Slot::Kind::Input && !slot.allocator && !has_materializer(*slot.storage)) {
    slot.allocator = claim_.stake(*slot.storage);
  }
}

void Slots::note_uses(const OpKey& key, bool is_pending) {
  for (const OpKey::Tensor& tensor : key.tensors) {
    Slot& slot = slots_[tensor.slot];
    slot.is_written |= tensor.is_written;
    if (is_pending) {
      stake_claim(slot);
    }
  }
}

void Slots::truncate(int count) {
  bytes_since_count_ = count > 0 ? bytes_since_count_ : 0;
  for (; size() > count; slots_.pop_back()) {
    Slot& slot = slots_.back();
    release_claim(slot);
    if (slot.previous >= 0) {
      latest_[slot.storage] = slot.previous;
    } else if (slot.storage != nullptr) {
      latest_.erase(slot.storage);
    }
  }
}

void Slots::link(int index, c10::StorageImpl* storage) {
  slots_[index].storage = storage;
  if (const auto [latest, is_new] = latest_.emplace(storage, index); !is_new) {
    slots_[index].shares_storage = slots_[latest->second].shares_storage = true;
    slots_[index].previous = std::exchange(latest->second, index);
  }
}

void Slots::add_result(const at::Tensor& result, int64_t bytes) {
  c10::StorageImpl* storage = storage_in(result);
  slots_.push_back({.bytes = bytes, .weak = weaken(storage), .is_written = true});
  link(size() - 1, storage);
}

c10::Storage Slots::make_placeholder(int index, int64_t bytes, ir::Device device) {
  auto storage = c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), bytes,
                                                       c10::DataPtr(nullptr, device), &claim_,
                                                       /*resizable=*/true);
  Slot& slot = slots_[index];
  slot.bytes = bytes;
  slot.weak = storage;
  slot.is_written = true;
  link(index, storage.get());
  return {std::move(storage)};
}

void Slots::fill(int index, const at::Tensor& result) {
  const auto placeholder = slots_[index].weak.lock();
  if (placeholder && result.defined()) {
    c10::StorageImpl& source = *storage_in(result);
    placeholder->set_data_ptr_noswap(source.set_data_ptr(c10::DataPtr(nullptr, source.device())));
    Claim::give_up(*placeholder, source.allocator());
  } else if (placeholder) {
    placeholder->release_data_and_set_meta_custom_data_ptr_error_msg_(
        "stoker: this tensor has no value. A compiled function kept it from a call that threw, and "
        "it depends on the op that failed. Give it a new value after catching that error.");
    Claim::give_up(*placeholder, nullptr);
  }
}

void Slots::release_claims() { std::ranges::for_each(slots_, release_claim); }

void Slots::release_claim(Slot& slot) {
  if (const auto allocator = std::exchange(slot.allocator, std::nullopt)) {
    Claim::give_up(*slot.storage, *allocator);
  }
}

}  // namespace stoker::deferral
