#include "jit/target.h"

#include <sys/auxv.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <fstream>
#include <stdexcept>

#include "support/check.h"
#include "support/environment.h"

namespace stoker::jit {
namespace {

/// In the order of `Isa`, which puts the better of two that one machine runs later.
constexpr std::array<Target, 5> kTargets{{
    {Isa::Sse4, "sse4", 16, 16, false, false},
    {Isa::Avx2, "avx2", 32, 16, true, false},
    {Isa::Avx512, "avx512", 64, 32, true, true},
    {Isa::Neon, "neon", 16, 32, true, false},
    {Isa::Ptx, "ptx", 4, 255, true, true},
}};

Target choose() {
  const std::string wanted = env_text("STOKER_ISA");
  const Target* chosen = nullptr;
  std::string available;
  for (const Target& target : kTargets) {
    if (target.runs_here()) {
      available += concat(" ", target.name);
      if (wanted.empty() || wanted == target.name) {
        chosen = &target;
      }
    }
  }
  if (available.empty()) {
    throw Unsupported("stoker generates code for x86-64 with SSE4.2 and for AArch64 only");
  }
  if (chosen == nullptr) {
    throw std::invalid_argument(
        concat("STOKER_ISA is '", wanted, "', but this processor runs only:", available));
  }
  return *chosen;
}

#ifdef __x86_64__
bool has_amx_bf16() {
  std::array<unsigned, 4> r{};
  return __get_cpuid_count(7, 0, r.data(), &r[1], &r[2], &r[3]) != 0 && (r[3] & (1U << 22)) != 0;
}
#endif

/// Of a mask such as "0000,000000f0".
int count_processors(std::string_view mask) {
  int count = 0;
  for (const char& digit : mask) {
    unsigned bits = 0;
    std::from_chars(&digit, &digit + 1, bits, 16);
    count += std::popcount(bits);
  }
  return count;
}

Target detect() {
  Target target = choose();
#ifdef __x86_64__
  // Virtual machines may report 0.
  if (const int64_t bytes = sysconf(_SC_LEVEL1_DCACHE_SIZE); bytes > 0) {
    target.l1_bytes = bytes;
  }
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) {
    target.l2_bytes = bytes;
  }
  target.multiplies_bf16 = __builtin_cpu_supports("avx512bf16");
  target.has_bf16_tiles = has_amx_bf16();
#elif defined(__aarch64__)
  // Only the kernel may ask the processor about its caches, so `sysconf` gives 0.
  target.read_caches("/sys/devices/system/cpu/cpu0/cache");
  // HWCAP2_BF16, which the headers of glibc 2.28 lack.
  target.multiplies_bf16 = (getauxval(AT_HWCAP2) & (1U << 14)) != 0;
#endif
  return target;
}

}  // namespace

const Target& Target::host() {
  static const Target target = detect();
  return target;
}

Target Target::of(Isa isa) { return kTargets.at(static_cast<size_t>(isa)); }

void Target::read_caches(const std::string& folder) {
  for (int index = 0;; ++index) {
    const auto read = [&]<class T>(const char* name, T value) {
      std::ifstream(concat(folder, "/index", index, "/", name)) >> value;
      return value;
    };
    const int level = read("level", 0);
    if (level == 0) {
      return;
    }
    // A size reads "64K", and is missing where the firmware does not give it.
    const int64_t share = (read("size", int64_t{0}) << 10) /
                          std::max(count_processors(read("shared_cpu_map", std::string())), 1);
    if (level <= 2 && share > 0 && read("type", std::string()) != "Instruction") {
      (level == 1 ? l1_bytes : l2_bytes) = share;
    }
  }
}

bool Target::runs_here() const {
#ifdef __x86_64__
  const bool sse4 = __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("popcnt");
  const bool avx2 = sse4 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return (isa == Isa::Sse4 && sse4) || (isa == Isa::Avx2 && avx2) || (isa == Isa::Avx512 && avx512);
#elif defined(__aarch64__)
  return isa == Isa::Neon;
#else
  return false;
#endif
}

}  // namespace stoker::jit
