#pragma once

// The generated kernels under every product, each for one block on one thread. Sizes and strides
// are arguments, so the kernels of a dtype serve all shapes. Strides here count bytes.
//
// A register tile is six rows of a few vectors. At each step in depth it loads one row of `b` and
// broadcasts one element from each row of `a`, so `a` may have any strides, while `b` is read in
// panels: strips as wide as the tile, with contiguous rows.
//
// Note [Pairs]
// Where the processor multiplies bfloat16, a step takes two terms of each sum at once, which lie
// side by side in one word. So the rows of `a` are contiguous, and a panel interleaves each even
// row of `b` with the next. Depths and strides still count single terms, but a part of a panel can
// start only at an even row. A depth may be odd: the kernel ignores the rest of its last word.

#include <array>
#include <cstddef>
#include <span>

#include "cpu/products/lookahead.h"
#include "jit/jit.h"
#include "support/rounding.h"

namespace stoker::cpu::products {

/// `data + bytes`, where `data` may be the null of a matrix that is absent or empty.
inline std::byte* moved(std::byte* data, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<std::byte*>(reinterpret_cast<intptr_t>(data) + bytes);
}

struct Strided {
  std::byte* data = nullptr;
  int64_t row = 0;
  int64_t column = 0;

  Strided at(int64_t i, int64_t j) const {
    return {moved(data, (i * row) + (j * column)), row, column};
  }
  Strided transposed() const { return {data, column, row}; }
  template <class T>
  T& get(int64_t i, int64_t j) const {
    return *reinterpret_cast<T*>(at(i, j).data);
  }
};

/// A stride of at least `bytes`: an odd number of cache lines, so that it uses every cache set.
inline int64_t spread(int64_t bytes) { return round_up(bytes, 128) + 64; }

/// Calls `body` with a float or a double, whichever has so many bytes.
void with_real(int64_t bytes, auto body) { bytes == sizeof(float) ? body(0.0F) : body(0.0); }

/// A matrix whose rows can be read up to the end of their last vector.
struct Panels {
  std::byte* data = nullptr;
  int64_t row = 0;
  /// From one panel to the next.
  int64_t panel = 0;

  Panels at(int64_t i, int64_t p) const {
    return {moved(data, (i * row) + (p * panel)), row, panel};
  }
};

struct Extent {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;

  bool operator==(const Extent&) const = default;
};

/// Lets a product gather its rows and its depth from anywhere, so that a convolution reads the
/// image in place and skips the padding.
struct Tables {
  /// Which row of `a`, and which of `c` and the addend. No two have the same `c`.
  struct Row {
    int64_t a;
    int64_t c;
  };
  /// A range of the depth, and how many bytes into `a` and `b` it starts.
  struct Segment {
    int64_t a;
    int64_t b;
    int64_t depth;
  };

  std::span<const Row> rows;
  std::span<const Segment> segments;
};

// Note [Short sums]
// Rounding in a forward pass decides on which side of a ReLU a value near zero falls, and one such
// value moves the gradients of all earlier layers by far more than rounding does. The error of a
// running sum grows with the root of its length, so a forward convolution adds up short sums.
constexpr int64_t kShortSum = 32;
constexpr int64_t kWholeSum = int64_t{1} << 40;

struct PackArguments;
struct Packing;

class Tiles {
 public:
  /// Each use has kernels of its own, and can call only its own products.
  enum class Use : uint8_t { Matrices, Tables };

  static constexpr int kHeight = 6;
  /// For the rows that are left over.
  static constexpr int kShortHeight = 4;
  static constexpr int kMostVectors = 4;
  /// Of a full tile. Its sums, one row of `b` and a broadcast fill 15 of 16 registers, or 29 of 32.
  static int vectors_of(const jit::Target& target) { return target.vector_registers / 8; }

  /// Sums are in f64 if `source` is, and otherwise in f32.
  Tiles(ir::DType source, jit::KernelBatch& kernels, Use use = Use::Matrices);

  /// The bytes of a sum, of a term as the tiles read it, and of one in the source.
  int64_t element() const { return element_; }
  int64_t term() const { return element_ / depth_step_; }
  int64_t source_element() const { return source_element_; }
  /// The terms of a sum that one step takes. See Note [Pairs].
  int64_t depth_step() const { return depth_step_; }
  /// Whether the source is of half floats that the tiles cannot read.
  bool widens() const { return source_element_ != term(); }
  int64_t lanes() const { return lanes_; }
  /// The columns of a panel.
  int64_t width() const { return lanes_ * vectors_; }
  /// The steps in depth of all the full tiles of a product, as `Lookahead` counts them.
  int64_t steps(const Extent& extent) const {
    return extent.rows * (extent.columns / width()) * extent.depth / (kHeight * depth_step_);
  }
  bool fills_vectors(int64_t columns) const { return (columns & (lanes_ - 1)) == 0; }

  /// A matrix with contiguous rows, without packing it.
  Panels in_place(const Strided& matrix) const {
    return {matrix.data, matrix.row, width() * element_};
  }
  /// The packed layout at `data` for `rows` rows, one panel after another. An extra cache line
  /// keeps the panels out of each other's cache sets.
  Panels packed(std::byte* data, int64_t rows) const {
    return {data, width() * term(), (round_up(rows, depth_step_) * width() * term()) + 64};
  }
  int64_t packed_bytes(int64_t rows, int64_t columns) const {
    return packed(nullptr, rows).panel * divide_up(columns, width());
  }

  /// `c = a @ b + addend`. Rows of `c` and `addend` are contiguous; `addend` may be null or `c`.
  /// The registers are added to `c` after every `sum_length` terms.
  void multiply(const Strided& a, const Panels& b, const Strided& c, const Strided& addend,
                const Extent& extent, int64_t sum_length = kWholeSum,
                Lookahead::Cursor* ahead = nullptr) const;
  /// The same by dot products, which is quicker for very few columns. Rows of `a` and columns of
  /// `b` are contiguous; `c` and `addend` have any strides.
  void dot(const Strided& a, const Strided& b, const Strided& c, const Strided& addend,
           const Extent& extent) const;

  /// `multiply`, over the rows and the depth that `tables` list. `sum_length` counts segments.
  void multiply(const Strided& a, const Panels& b, const Strided& c, const Strided& addend,
                const Tables& tables, int64_t columns, int64_t sum_length = kWholeSum) const;
  /// `c[i, j] = addend[i, j] + a[i, j] * b[j]`, summed over segments whose depth is ignored. All
  /// rows are contiguous.
  void multiply_columnwise(const Strided& a, const std::byte* b, const Strided& c,
                           const Strided& addend, const Tables& tables, int64_t columns) const;

  // These three read any strides, and fill the last vector of each row with unspecified values.

  /// Makes a `b` from the source. With pairs it can round f32 instead, which `is_wide` says.
  void pack(const Strided& from, const Panels& to, int64_t depth, int64_t columns,
            bool is_wide = false) const;
  /// The same for an `a`, with contiguous rows. Each has a vector of room after it.
  void pack_left(const Strided& from, const Strided& to, int64_t rows, int64_t depth,
                 bool is_wide = false) const;
  /// Copies elements of the size of a sum, as they are.
  void pack_words(const Strided& from, const Panels& to, int64_t rows, int64_t columns) const;

 private:
  /// The kernels that copy one kind of element, by what is contiguous where it comes from.
  struct Packer {
    /// Of an element there.
    int64_t bytes = 0;
    jit::Kernel rows;
    jit::Kernel columns;
    jit::Kernel elements;
  };

  Packer add_packer(const Packing& packing, jit::KernelBatch& kernels) const;
  void run_packer(const Packer& packer, const PackArguments& arguments) const;
  void pack_pairs(const PackArguments& arguments, bool is_wide) const;
  void run_tiles(const Strided& a, const Panels& b, const Strided& c, const Strided& addend,
                 const Extent& extent, const Tables& tables, int64_t sum_length,
                 Lookahead::Cursor* ahead) const;

  int64_t source_element_;
  int64_t element_;
  int64_t depth_step_;
  int64_t lanes_;
  int64_t vectors_;
  /// By the count of vectors, less one.
  std::array<jit::Kernel, kMostVectors> tall_;
  std::array<jit::Kernel, kMostVectors> short_;
  jit::Kernel dot_;
  jit::Kernel columnwise_;
  Packer from_source_;
  Packer from_sums_;
  /// For pairs of f32, apart and side by side.
  Packer from_wide_;
  Packer from_wide_neighbours_;
};

}  // namespace stoker::cpu::products
