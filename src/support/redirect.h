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

struct Redirected {
  /// It made every change that it tried.
  bool succeeded = true;
  /// A file that defines a symbol uses it too, so libraries that are loaded later are redirected.
  bool found_definition = false;
};

/// Makes calls of shared libraries' functions go elsewhere. It reaches the calls that the dynamic
/// linker binds, virtual ones included. `replacement_for` is asked about each symbol that each
/// loaded file uses, and gives null to leave it. That takes milliseconds.
Redirected redirect_calls(c10::function_ref<void*(const char* symbol)> replacement_for);

/// For one function, from all libraries that are loaded now or later. The library that defines
/// `symbol` must call it itself. Returns false if it may have missed some calls.
bool redirect_function(std::string_view symbol, void* replacement);

/// It grows whenever a library is loaded.
uint64_t count_loads();

/// Null if libtorch_cpu has no such symbol.
void* find_in_torch(const char* symbol);

/// Writes a word of a loaded file, be it read-only. Returns false if it cannot.
bool overwrite_word(void*& word, void* value);

/// Puts `replacement` in place of a virtual `method` of the object's class, having set `original`.
/// Both take `this` as their first argument. Returns false if it cannot.
template <class Method, class Function>
bool replace_virtual(const void* object, Method method, Function* replacement,
                     Function*& original) {
  // In the Itanium ABI it begins with the entry's offset, to which x86 adds 1.
  const auto offset = std::bit_cast<std::array<uintptr_t, 2>>(method)[0];
  void*& entry = (*static_cast<void** const*>(object))[offset / sizeof(void*)];
  original = reinterpret_cast<Function*>(entry);
  return overwrite_word(entry, reinterpret_cast<void*>(replacement));
}

/// The machine code of the loaded files whose names are chosen.
std::vector<std::span<const std::byte>> code_of(
    c10::function_ref<bool(std::string_view file)> is_chosen);

}  // namespace stoker
