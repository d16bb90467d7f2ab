#include "support/redirect.h"

#include <dlfcn.h>
#include <elf.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>

#include "support/redact.h"

namespace stoker {
namespace {

/// An executable or shared library in this process.
class LoadedObject {
 public:
  explicit LoadedObject(const dl_phdr_info& info)
      : file_(file_name(info.dlpi_name)),
        base_(info.dlpi_addr),
        segments_(info.dlpi_phdr, info.dlpi_phnum) {}

  std::string_view file() const { return file_; }
  uintptr_t base() const { return base_; }
  std::span<const Elf64_Phdr> segments() const { return segments_; }

  bool holds(const void* address) const {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - base_;
    return std::ranges::any_of(segments_, [&](const Elf64_Phdr& segment) {
      return segment.p_type == PT_LOAD && offset - segment.p_vaddr < segment.p_memsz;
    });
  }

  template <class Entry>
  Entry* table(int64_t tag) const {
    // glibc makes these addresses absolute, unless the dynamic section is read-only.
    const uintptr_t address = dynamic_entry(tag);
    return reinterpret_cast<Entry*>(address != 0 && address < base_ ? base_ + address : address);
  }

  std::span<const Elf64_Rela> relocations(int64_t tag, int64_t size_tag) const {
    const auto* first = table<const Elf64_Rela>(tag);
    return {first, first == nullptr ? 0 : dynamic_entry(size_tag) / sizeof(Elf64_Rela)};
  }

  bool overwrite(uint64_t& word, uint64_t value) const {
    const auto page_size = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
    const auto address = reinterpret_cast<uintptr_t>(&word);
    void* page = reinterpret_cast<void*>(address - (address % page_size));
    const int protection = protection_at(address - base_, page_size);
    if (mprotect(page, page_size, protection | PROT_WRITE) != 0) {
      return false;
    }
    std::atomic_ref(word).store(value);
    return mprotect(page, page_size, protection) == 0;
  }

 private:
  uint64_t dynamic_entry(int64_t tag) const {
    for (const Elf64_Phdr& segment : segments_) {
      if (segment.p_type != PT_DYNAMIC) {
        continue;
      }
      for (const auto* entry = reinterpret_cast<const Elf64_Dyn*>(base_ + segment.p_vaddr);
           entry->d_tag != DT_NULL; ++entry) {
        if (entry->d_tag == tag) {
          return entry->d_un.d_val;
        }
      }
    }
    return 0;
  }

  int protection_at(uintptr_t offset, uintptr_t page_size) const {
    int protection = PROT_READ;
    for (const Elf64_Phdr& segment : segments_) {
      const uintptr_t end = segment.p_vaddr + segment.p_memsz;
      if (offset < segment.p_vaddr || offset >= end) {
        continue;
      }
      // Only whole pages are made read-only after relocation.
      if (segment.p_type == PT_GNU_RELRO && offset < end - (end % page_size)) {
        return PROT_READ;
      }
      if (segment.p_type == PT_LOAD) {
        protection |= ((segment.p_flags & PF_W) != 0 ? PROT_WRITE : 0) |
                      ((segment.p_flags & PF_X) != 0 ? PROT_EXEC : 0);
      }
    }
    return protection;
  }

  std::string_view file_;
  uintptr_t base_;
  std::span<const Elf64_Phdr> segments_;
};

/// The dynamic linker's lock is held meanwhile, so no two threads change a page's protection.
void for_each_object(c10::function_ref<void(const LoadedObject&)> visit) {
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* data) {
        (*static_cast<decltype(visit)*>(data))(LoadedObject(*info));
        return 0;
      },
      &visit);
}

bool stores_an_address(const Elf64_Rela& relocation) {
  const auto type = ELF64_R_TYPE(relocation.r_info);
  return type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT || type == R_X86_64_64 ||
         type == R_AARCH64_JUMP_SLOT || type == R_AARCH64_GLOB_DAT || type == R_AARCH64_ABS64;
}

}  // namespace

Redirected redirect_calls(c10::function_ref<void*(const char* symbol)> replacement_for) {
  Redirected redirected;
  for_each_object([&](const LoadedObject& object) {
    auto* symbols = object.table<Elf64_Sym>(DT_SYMTAB);
    const char* names = object.table<const char>(DT_STRTAB);
    for (const auto& relocations :
         {object.relocations(DT_JMPREL, DT_PLTRELSZ), object.relocations(DT_RELA, DT_RELASZ)}) {
      for (const Elf64_Rela& relocation : relocations) {
        Elf64_Sym& entry = symbols[ELF64_R_SYM(relocation.r_info)];
        const auto replacement = reinterpret_cast<uintptr_t>(
            stores_an_address(relocation) ? replacement_for(names + entry.st_name) : nullptr);
        if (replacement == 0) {
          continue;
        }
        auto* slot = reinterpret_cast<uint64_t*>(object.base() + relocation.r_offset);
        redirected.succeeded &= object.overwrite(*slot, replacement);
        if (entry.st_shndx != SHN_UNDEF) {
          // Libraries that are loaded later look the function up here.
          redirected.succeeded &= object.overwrite(entry.st_value, replacement - object.base());
          redirected.found_definition = true;
        }
      }
    }
  });
  return redirected;
}

bool redirect_function(std::string_view symbol, void* replacement) {
  const Redirected redirected =
      redirect_calls([&](const char* used) { return symbol == used ? replacement : nullptr; });
  return redirected.succeeded && redirected.found_definition;
}

uint64_t count_loads() {
  uint64_t loads = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* data) {
        *static_cast<uint64_t*>(data) = info->dlpi_adds;
        return 1;
      },
      &loads);
  return loads;
}

void* find_in_torch(const char* symbol) {
  static void* const torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return dlsym(torch, symbol);
}

bool overwrite_word(void*& word, void* value) {
  bool succeeded = false;
  for_each_object([&](const LoadedObject& object) {
    if (object.holds(&word)) {
      succeeded =
          object.overwrite(reinterpret_cast<uint64_t&>(word), reinterpret_cast<uint64_t>(value));
    }
  });
  return succeeded;
}

std::vector<std::span<const std::byte>> code_of(
    c10::function_ref<bool(std::string_view file)> is_chosen) {
  std::vector<std::span<const std::byte>> code;
  for_each_object([&](const LoadedObject& object) {
    for (const Elf64_Phdr& segment : object.segments()) {
      if (segment.p_type == PT_LOAD && (segment.p_flags & PF_X) != 0 && is_chosen(object.file())) {
        code.emplace_back(reinterpret_cast<const std::byte*>(object.base() + segment.p_vaddr),
                          segment.p_memsz);
      }
    }
  });
  return code;
}

}  // namespace stoker
