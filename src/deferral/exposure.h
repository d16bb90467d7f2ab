#pragma once

// A pointer into a tensor may be kept and used later, as an accessor is, and no hook sees that use.
// So a storage is *exposed*, for as long as it lives, once the user's code has had its address.
// Memory under `from_blob` is exposed too. A deferred op reads a copy of exposed memory. If it
// writes any, or the memory is a device's, it runs at once.

#include <c10/core/StorageImpl.h>

namespace stoker::deferral {

/// Must be called before the next, and again to learn of libraries that have been loaded since.
void find_libraries();
/// Whether it is in the code of torch or of stoker, which keeps no pointer.
bool is_in_library(const void* address);

/// The code at `caller`, which is in no such library, has been given a way to the storage's memory.
void note_access(c10::StorageImpl& storage, const void* caller);
bool is_exposed(c10::StorageImpl& storage);

}  // namespace stoker::deferral
