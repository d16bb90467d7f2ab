#pragma once

#include <stoker/ir/type.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace stoker::jit {

enum class Isa : uint8_t { Sse4, Avx2, Avx512, Neon, Ptx };

/// The processor that code is generated for. A kernel depends on `isa` alone; the rest decides
/// only which kernels are asked for, and how work is cut into blocks.
struct Target {
  Isa isa;
  std::string_view name;
  int vector_bytes;
  int vector_registers;
  bool has_fma;
  /// Whether a masked store costs about as much as a plain one. With AVX2 it is some twenty times
  /// slower on AMD's cores, and SSE and NEON branch on every lane, for masked loads too.
  bool has_cheap_masks;
  /// Data cache of one core, in bytes.
  int64_t l1_bytes = int64_t{32} << 10;
  int64_t l2_bytes = int64_t{512} << 10;
  /// Whether it has bfloat16 products of any kind.
  bool multiplies_bf16 = false;
  /// Whether those are on whole matrices, and so are many times as fast as f32 and not just twice.
  bool has_bf16_tiles = false;

  /// The best that this machine runs, or the lesser one that `STOKER_ISA` names.
  static const Target& host();
  /// Any instruction set, with typical caches.
  static Target of(Isa isa);

  /// Takes the caches from the folder in which Linux describes those of one processor. A cache that
  /// several share counts for its share.
  void read_caches(const std::string& folder);

  bool runs_here() const;
  /// Whether `VectorBuilder::multiply_add_pairs` can be used.
  bool has_bf16_pairs() const { return isa == Isa::Avx512 && multiplies_bf16; }
  /// Whether its quickest bfloat16 products are not those.
  bool has_other_bf16_products() const {
    return has_bf16_tiles || (multiplies_bf16 && isa == Isa::Neon);
  }
  int lanes(ir::DType dtype) const { return vector_bytes / static_cast<int>(ir::byte_size(dtype)); }
};

}  // namespace stoker::jit
