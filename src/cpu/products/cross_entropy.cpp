// Threads share the classes of a chunk in blocks. First each block is projected, and exponentiated
// against its own largest logits. Once those have given each row's total, the block is rescaled
// into the gradient of its logits, and multiplied both ways while it is in the cache.

#include "cpu/products/cross_entropy.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/products/blocking.h"
#include "cpu/products/logit_kernels.h"
#include "cpu/products/matmul.h"
#include "cpu/products/merge.h"
#include "cpu/products/scratch.h"
#include "ir/number.h"

namespace stoker::cpu::products {
namespace {

/// It is the depth of the product that gives the input's gradient.
constexpr int64_t kBlockClasses = 40 * Tiles::kHeight;

ir::Type matrix_type(ir::DType dtype, int64_t rows, int64_t columns, int64_t row_stride,
                     int64_t column_stride = 1) {
  return {dtype, {rows, columns}, {row_stride, column_stride}};
}

/// The `b` of all the blocks of a chunk.
class SharedOperand {
 public:
  SharedOperand(const MatMul& product, const void* b) : scratch_(product.packed_bytes()), b_(b) {
    if (scratch_.data() != nullptr) {
      product.pack(b, scratch_.data());
    }
  }

  MatMulOperands with(const void* a, void* c, const void* addend = nullptr) const {
    return {a, b_, c, addend, scratch_.data()};
  }

 private:
  Scratch scratch_;
  const void* b_;
};

class CrossEntropy {
 public:
  CrossEntropy(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
               jit::KernelBatch& kernels)
      : options_(CrossEntropyOptions::of(spec)),
        input_(operands[0]),
        weight_(operands[1]),
        results_(spec.results),
        term_(input_.dtype),
        sum_(spec.results[0].dtype),
        logit_(options_.rounds_logits ? term_ : sum_),
        size_(ir::byte_size(sum_)),
        rows_(input_.sizes[0]),
        classes_(weight_.sizes[0]),
        features_(input_.sizes[1]),
        tiles_(term_, kernels),
        product_({input_, transposed(input_), ir::Type::contiguous(sum_, {rows_, rows_})}, kernels),
        exponentiate_(add_exponentiate_kernel(sum_, logit_, kernels)),
        rescale_(add_rescale_kernel(sum_, term_, kernels)) {}

  void operator()(std::span<void* const> pointers) const {
    const Operands x = operands_of(pointers);
    const int64_t step =
        even_part(rows_, options_.chunk_rows > 0 ? options_.chunk_rows : round_up(rows_, 64), 64);
    for (int64_t first = 0; first < rows_; first += step) {
      const int64_t rows = std::min(step, rows_ - first);
      const int64_t vectors = (features_ / tiles_.lanes()) + 1;
      const int workers = useful_threads(static_cast<double>(rows * classes_ * vectors));
      const int64_t block =
          round_up(divide_up(classes_, round_up(divide_up(classes_, kBlockClasses), workers)),
                   Tiles::kHeight);
      const int64_t blocks = divide_up(classes_, block);
      const int64_t line = spread(rows * size_);
      const Scratch statistics(2 * blocks * line);
      const Chunk chunk{x, first, rows, workers, block, blocks, {statistics.data(), line, size_}};
      project(chunk);
      with_real(size_, [&]<class T>(T) { normalize<T>(chunk); });
      if (options_.has_slopes()) {
        differentiate(chunk);
      }
    }
  }

 private:
  /// Vectors are columns.
  struct Operands {
    Strided input;
    Strided weight;
    const int64_t* targets;
    Strided bias;
    Strided slopes;
    /// A row for each class. See logit_kernels.h.
    Strided logits;
    Strided log_probabilities;
    Strided input_gradient;
    Strided weight_gradient;
    Strided bias_gradient;
  };

  struct Chunk {
    const Operands& x;
    int64_t first;
    int64_t rows;
    int workers;
    /// The classes of a block, and how many blocks there are.
    int64_t block;
    int64_t blocks;
    /// Two rows for each block: the `per_column` of its kernels.
    Strided statistics;
  };

  static ir::Type transposed(const ir::Type& matrix) {
    return {
        matrix.dtype, {matrix.sizes[1], matrix.sizes[0]}, {matrix.strides[1], matrix.strides[0]}};
  }

  Operands operands_of(std::span<void* const> pointers) const {
    alignas(double) static constexpr std::array<std::byte, sizeof(double)> kNoBias{};
    const auto* next = pointers.data();
    const auto take = [&](const ir::Type& type, bool is_present = true) {
      const int64_t size = ir::byte_size(type.dtype);
      return is_present ? Strided{static_cast<std::byte*>(*next++), type.strides[0] * size,
                                  type.strides.back() * size}
                        : Strided();
    };
    const auto* result = results_.data();
    const auto take_result = [&](bool is_present = true) {
      return is_present ? take(*result++) : Strided();
    };
    const ir::Type vector = ir::Type::contiguous(sum_, {1});
    Operands x{
        .input = take(input_),
        .weight = take(weight_),
        .targets = static_cast<const int64_t*>(*next++),
        .bias = options_.has_bias ? take(vector) : Strided{const_cast<std::byte*>(kNoBias.data())},
        .slopes = take(vector, options_.has_slopes()),
        .logits = take_result(),
        .log_probabilities = take_result(),
        .input_gradient = take_result(options_.wants_input_gradient),
        .weight_gradient = take_result(options_.wants_weight_gradient),
        .bias_gradient = take_result(options_.wants_bias_gradient)};
    if (options_.chunk_rows == 0) {
      x.logits = x.weight_gradient;
    }
    return x;
  }

  /// Of the weight, for a block of the classes, and of the input, for the rows of a chunk.
  ir::Type weight_part(int64_t classes) const {
    return matrix_type(weight_.dtype, classes, features_, weight_.strides[0], weight_.strides[1]);
  }
  ir::Type input_part(int64_t rows) const {
    return matrix_type(term_, rows, features_, input_.strides[0], input_.strides[1]);
  }

  void run_kernel(const jit::Kernel& kernel, const Chunk& chunk, int64_t block, const Strided& from,
                  const Strided& to) const {
    const int64_t first = block * chunk.block;
    const LogitArguments arguments{from,
                                   to,
                                   chunk.x.bias.at(first, 0),
                                   chunk.statistics.at(2 * block, 0),
                                   std::min(chunk.block, classes_ - first),
                                   chunk.rows};
    kernel.as<LogitKernel>()(&arguments);
  }

  /// Leaves the logit of each target in place of its log-probability.
  void project(const Chunk& chunk) const {
    const Operands& x = chunk.x;
    const int64_t line = chunk.statistics.row;
    const MatMul product =
        product_.with_types({weight_part(chunk.block), transposed(input_part(chunk.rows)),
                             matrix_type(sum_, chunk.block, chunk.rows, line / size_)});
    const SharedOperand input(product, x.input.at(chunk.first, 0).data);
    run_tasks(chunk.blocks, chunk.workers, [&](int64_t block) {
      const int64_t first = block * chunk.block;
      const int64_t count = std::min(chunk.block, classes_ - first);
      const Scratch scratch(count * line);
      const Strided logits{scratch.data(), line, size_};
      product.run_part(input.with(x.weight.at(first, 0).data, logits.data), count, features_);
      with_real(size_, [&]<class T>(T) {
        for (int64_t i = 0; i < chunk.rows; ++i) {
          const int64_t target = std::clamp<int64_t>(x.targets[chunk.first + i], 0, classes_ - 1);
          if (target >= first && target < first + count) {
            const T logit = logits.get<T>(target - first, i) + x.bias.get<T>(target, 0);
            x.log_probabilities.get<T>(chunk.first + i, 0) =
                static_cast<T>(ir::normalized(logit_, {.real = logit}).real);
          }
        }
      });
      run_kernel(exponentiate_, chunk, block, logits,
                 options_.has_slopes() ? x.logits.at(first, 0) : logits);
    });
  }

  /// Finishes the log-probabilities, and turns the statistics into what `rescale_` takes.
  template <class T>
  void normalize(const Chunk& chunk) const {
    constexpr int64_t kRows = 16;
    const Strided& statistics = chunk.statistics;
    const double least = least_logit_weight(sum_);
    run_tasks(divide_up(chunk.rows, kRows), chunk.workers, [&](int64_t task) {
      for (int64_t i = task * kRows; i < std::min(chunk.rows, (task + 1) * kRows); ++i) {
        T largest = std::numeric_limits<T>::lowest();
        for (int64_t block = 0; block < chunk.blocks; ++block) {
          largest = std::max(largest, statistics.get<T>(2 * block, i));
        }
        double total = 0;
        for (int64_t block = 0; block < chunk.blocks; ++block) {
          T& share = statistics.get<T>(2 * block, i);
          share = share - largest < std::log(least) ? 0 : std::exp(share - largest);
          total += double{share} * statistics.get<T>((2 * block) + 1, i);
        }
        // With every class ruled out, a softmax is NaN.
        total = total == 0 ? std::numeric_limits<double>::quiet_NaN() : total;
        T& picked = chunk.x.log_probabilities.get<T>(chunk.first + i, 0);
        picked = static_cast<T>((picked - largest) - std::log(total));
        for (int64_t block = 0; block < chunk.blocks && options_.has_slopes(); ++block) {
          T& share = statistics.get<T>(2 * block, i);
          const double factor = -chunk.x.slopes.get<T>(chunk.first + i, 0) * (share / total);
          const bool vanishes = std::abs(factor) < least;
          share = static_cast<T>(vanishes || std::abs(factor) > 1 ? 0 : least / std::abs(factor));
          statistics.get<T>((2 * block) + 1, i) = static_cast<T>(vanishes ? 0 : factor);
        }
      }
    });
  }

  /// The gradient of a block's logits, in the dtype of the terms.
  void find_gradient(const Chunk& chunk, int64_t block, const Strided& gradient) const {
    const Operands& x = chunk.x;
    const int64_t first = block * chunk.block;
    run_kernel(rescale_, chunk, block, x.logits.at(first, 0), gradient);
    with_real(size_, [&]<class T>(T) {
      for (int64_t i = 0; i < chunk.rows; ++i) {
        const int64_t row = chunk.first + i;
        const int64_t target = x.targets[row];
        if (target >= first && target < std::min(first + chunk.block, classes_)) {
          const double slope =
              -x.slopes.get<T>(row, 0) * std::expm1(x.log_probabilities.get<T>(row, 0));
          const uint64_t bits = ir::to_bits(term_, ir::normalized(term_, {.real = slope}));
          std::memcpy(gradient.at(target - first, i).data, &bits, gradient.column);
        }
      }
    });
  }

  /// Each thread has a range of the blocks, and its own sums for the input's gradient.
  void differentiate(const Chunk& chunk) const {
    const Operands& x = chunk.x;
    const int64_t term_size = ir::byte_size(term_);
    const int64_t line = spread(round_up(chunk.rows, tiles_.lanes()) * term_size);
    const ir::Type gradient_type = matrix_type(term_, chunk.block, chunk.rows, line / term_size);
    const auto summing = [&](const ir::Type& a, const ir::Type& b, const Strided& c) {
      const ir::Type sums =
          matrix_type(sum_, a.sizes[0], b.sizes[1], c.row / size_, c.column / size_);
      return product_.with_types({a, b, sums, sums});
    };

    const int64_t parts = std::min<int64_t>(chunk.workers, chunk.blocks);
    Partials partials{{nullptr, spread(features_ * size_), size_}, parts};
    partials.stride = options_.wants_input_gradient ? chunk.rows * partials.first.row : 0;
    const Scratch partial_memory(parts * partials.stride);
    partials.first.data = partial_memory.data();
    const MatMul to_input =
        summing(transposed(gradient_type), weight_part(chunk.block), partials.first);
    const MatMul to_weight = summing(gradient_type, input_part(chunk.rows), x.weight_gradient);
    const MatMul to_bias =
        summing(gradient_type, matrix_type(term_, chunk.rows, 1, 0, 0), {nullptr, size_, size_});
    std::optional<SharedOperand> input;
    if (options_.wants_weight_gradient) {
      input.emplace(to_weight, x.input.at(chunk.first, 0).data);
    }
    const uint64_t one = ir::to_bits(term_, {.real = 1});

    run_tasks(parts, chunk.workers, [&](int64_t part) {
      const Scratch scratch(chunk.block * line);
      const Strided gradient{scratch.data(), line, term_size};
      const Share share{part, parts};
      for (int64_t block = share.begin(chunk.blocks); block < share.end(chunk.blocks); ++block) {
        const int64_t first = block * chunk.block;
        const int64_t count = std::min(chunk.block, classes_ - first);
        find_gradient(chunk, block, gradient);
        if (options_.wants_input_gradient) {
          std::byte* sums = partials.first.data + (part * partials.stride);
          to_input.run_part({gradient.data, x.weight.at(first, 0).data, sums,
                             block > share.begin(chunk.blocks) ? sums : nullptr},
                            chunk.rows, count);
        }
        if (input) {
          std::byte* sums = x.weight_gradient.at(first, 0).data;
          to_weight.run_part(input->with(gradient.data, sums, chunk.first > 0 ? sums : nullptr),
                             count, chunk.rows);
        }
        if (options_.wants_bias_gradient) {
          std::byte* sums = x.bias_gradient.at(first, 0).data;
          to_bias.run_part({gradient.data, &one, sums, chunk.first > 0 ? sums : nullptr}, count,
                           chunk.rows);
        }
      }
    });
    if (options_.wants_input_gradient) {
      merge_in_parallel(tiles_, partials, {}, x.input_gradient.at(chunk.first, 0),
                        {chunk.rows, features_});
    }
  }

  CrossEntropyOptions options_;
  ir::Type input_;
  ir::Type weight_;
  std::vector<ir::Type> results_;
  ir::DType term_;
  ir::DType sum_;
  ir::DType logit_;
  /// Of a sum.
  int64_t size_;
  int64_t rows_;
  int64_t classes_;
  int64_t features_;
  Tiles tiles_;
  /// Any, for its kernels.
  MatMul product_;
  jit::Kernel exponentiate_;
  jit::Kernel rescale_;
};

}  // namespace

CrossEntropyOptions CrossEntropyOptions::of(const ir::CallSpec& spec) {
  const ir::Dims numbers = integers_of(spec.arguments[0]);
  return {numbers[0],      numbers[1] != 0, numbers[2] != 0,
          numbers[3] != 0, numbers[4] != 0, numbers[5] != 0};
}

std::vector<ir::Argument> CrossEntropyOptions::arguments() const {
  return {{ir::Argument::List{{chunk_rows},
                              {has_bias},
                              {rounds_logits},
                              {wants_input_gradient},
                              {wants_weight_gradient},
                              {wants_bias_gradient}}}};
}

NativeRoutine make_cross_entropy(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                                 jit::KernelBatch& kernels) {
  return CrossEntropy(spec, operands, kernels);
}

}  // namespace stoker::cpu::products
