#pragma once

// Enters code of other libraries that offers no hook, by editing the tables that calls go through.

#include <c10/util/FunctionRef.h>

#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace stoker {

/// Makes calls of shared libraries' functions go elsewhere. It reaches the calls that the dynamic
/// linker binds, virtual ones included. `replacement_for` is asked about each symbol that each
/// loaded file uses, and gives null to leave it. Where the file defines the symbol, libraries that
/// are loaded later are redirected too. Returns false if it could not make some change.
bool redirect_calls(
    c10::function_ref<void*(std::string_view file, const char* symbol)> replacement_for);

/// For one function, from all libraries that are loaded now or later. The library that defines
/// `symbol` must call it itself. Returns false if it may have missed some calls.
bool redirect_function(std::string_view symbol, void* replacement);

/// Writes a word of a loaded file, be it read-only. Returns false if it cannot.
bool overwrite_word(void*& word, void* value);

/// The entry for a virtual `method` in the table of the object's class. The method is called as a
/// function whose first argument is `this`.
template <class Method>
void*& virtual_entry(const void* object, Method method) {
  // In the Itanium ABI it begins with the entry's offset, to which x86 adds 1.
  const auto offset = std::bit_cast<std::array<uintptr_t, 2>>(method)[0];
  return (*static_cast<void** const*>(object))[offset / sizeof(void*)];
}

/// The machine code of the loaded files whose names are chosen.
std::vector<std::span<const std::byte>> code_of(
    c10::function_ref<bool(std::string_view file)> is_chosen);

}  // namespace stoker
