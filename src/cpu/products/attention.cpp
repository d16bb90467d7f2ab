// A block of queries is scored against all the keys that it can see at once, so a softmax is never
// resumed and rescaled, and the backward pass needs nothing from the forward one. A task has one
// head of keys and values, and some or all of the blocks that attend to it.

#include "cpu/products/attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/products/blocking.h"
#include "cpu/products/magnitudes.h"
#include "cpu/products/merge.h"
#include "cpu/products/scratch.h"
#include "runtime/parallel.h"

namespace stoker::cpu::products {
namespace {

/// A larger block wastes more work above a causal diagonal, and a smaller one makes the products
/// that sum over queries too shallow.
constexpr int64_t kBlockQueries = 8 * Tiles::kHeight;
/// The rows that stay in L1 through the three passes of a softmax.
constexpr int64_t kSoftmaxRows = 8;

/// Half the usual, where each thread would get only a few blocks.
int64_t block_queries(const ir::Sizes& query) {
  const int64_t queries = query[0] * query[1] * query[2];
  const bool are_few = queries < 8 * kBlockQueries * runtime::thread_count();
  return even_part(query[2], are_few ? kBlockQueries / 2 : kBlockQueries, Tiles::kHeight);
}

/// A matrix in the panels that `Tiles` multiplies by.
class Packed {
 public:
  Packed(const Tiles& tiles, const Strided& from, int64_t rows, int64_t columns)
      : scratch_(tiles.packed_bytes(rows, columns)), panels_(tiles.packed(scratch_.data(), rows)) {
    tiles.pack(from, panels_, rows, columns);
  }

  const Panels* operator->() const { return &panels_; }

 private:
  Scratch scratch_;
  Panels panels_;
};

class Attend {
 public:
  Attend(const ir::CallSpec& spec, const std::vector<ir::Type>& operands, jit::KernelBatch& kernels)
      : options_(AttentionOptions::of(spec)),
        back_(spec.name == kAttendBack),
        tiles_(operands[kQuery].dtype, kernels),
        softmax_(add_softmax_kernel(
            {operands[kQuery].dtype, back_, options_.masking, options_.kept_scale.has_value()},
            kernels)),
        types_(operands),
        first_result_(std::ssize(operands)),
        mask_(back_ ? kOutputGradient + 1 : kValue + 1),
        key_heads_(operands[kKey].sizes[1]),
        group_(int64_t{operands[kQuery].sizes[1]} / key_heads_),
        queries_(operands[kQuery].sizes[2]),
        keys_(operands[kKey].sizes[2]),
        features_(operands[kQuery].sizes[3]),
        value_features_(operands[kValue].sizes[3]),
        scale_(options_.scale.value_or(1 / std::sqrt(static_cast<double>(features_)))),
        block_(block_queries(operands[kQuery].sizes)),
        blocks_(group_ * divide_up(queries_, block_)),
        line_(spread(keys_ * tiles_.element())) {
    types_.insert(types_.end(), spec.results.begin(), spec.results.end());
    if (options_.masking != Masking::None) {
      magnitudes_.emplace(operands[kQuery].dtype, kernels);
    }
  }

  void operator()(std::span<void* const> pointers) const {
    const int64_t heads = types_[kKey].sizes[0] * key_heads_;
    const int workers = useful_threads(static_cast<double>(heads * group_ * queries_) *
                                       static_cast<double>(keys_ * (features_ + value_features_)) /
                                       static_cast<double>(tiles_.lanes()));
    const int64_t parts = parts_of_head(heads, workers);
    // The gradients of a head's keys and then of its values, with a row for each feature.
    const int64_t sums_bytes = back_ ? (features_ + value_features_) * line_ : 0;
    const auto sums_at = [&](std::byte* data, int64_t count) {
      return Partials{{data, line_, tiles_.element()}, count, sums_bytes};
    };
    const Scratch shared(parts > 1 ? heads * parts * sums_bytes : 0);
    run_tasks(heads * parts, workers, [&](int64_t task) {
      const Head head{*this, pointers, task / parts};
      const Share share{task % parts, parts};
      if (!back_) {
        return forward(head, share);
      }
      const Scratch own(parts > 1 ? 0 : sums_bytes);
      const Partials sums =
          sums_at(parts > 1 ? shared.data() + (task * sums_bytes) : own.data(), 1);
      backward(head, share, sums.first);
      if (parts == 1) {
        store_sums(head, sums, {0, 1});
      }
    });
    run_tasks(back_ && parts > 1 ? heads * parts : 0, workers, [&](int64_t task) {
      const int64_t head = task / parts;
      store_sums({*this, pointers, head},
                 sums_at(shared.data() + (head * parts * sums_bytes), parts),
                 {task % parts, parts});
    });
  }

 private:
  enum Operand : uint8_t { kQuery, kKey, kValue, kOutputGradient };

  /// Of keys and values, counted across the batch.
  struct Head {
    const Attend& call;
    std::span<void* const> pointers;
    int64_t index;

    /// Of an operand or a result, for one query head of the group.
    Strided matrix(int64_t position, int64_t member = 0) const {
      const auto& [dtype, sizes, strides, device] = call.types_[position];
      const int64_t size = ir::byte_size(dtype);
      const int64_t key_head = index % call.key_heads_;
      const int64_t own =
          sizes[1] == call.key_heads_ ? key_head : (key_head * call.group_) + member;
      const int64_t offset = (index / call.key_heads_ * strides[0]) + (own * strides[1]);
      return {static_cast<std::byte*>(pointers[position]) + (offset * size), strides[2] * size,
              strides[3] * size};
    }
  };

  /// Queries of one head, and the keys that they can see.
  struct Block {
    const Head& head;
    int64_t member;
    int64_t first;
    int64_t count;
    /// The first is that of a panel.
    int64_t first_key;
    int64_t keys;

    Strided rows(int64_t position) const { return head.matrix(position, member).at(first, 0); }
  };

  /// Several if the heads alone would leave threads idle.
  int64_t parts_of_head(int64_t heads, int workers) const {
    // In halves of a block, one of which is for packing the head.
    const auto time = [&](int64_t parts) {
      return divide_up(heads * parts, workers) * ((2 * divide_up(blocks_, parts)) + 1);
    };
    int64_t best = 1;
    for (int64_t parts = 2; parts <= std::min<int64_t>(blocks_, workers); ++parts) {
      best = time(parts) < time(best) ? parts : best;
    }
    return best;
  }

  double peak(const Strided& matrix, int64_t rows, int64_t columns) const {
    return matrix.column == tiles_.element() ? (*magnitudes_)(matrix, rows, columns).greatest
                                             : std::numeric_limits<double>::infinity();
  }

  struct Peaks {
    double key;
    double value;
  };

  /// See Note [Hidden keys]. `peaks` are found when they are first needed.
  void skip_hidden_keys(Block& block, std::optional<Peaks>& peaks) const {
    const Strided firsts = block.rows(mask_ + 1);
    const Strided ends = block.rows(mask_ + 2);
    int64_t first = keys_;
    int64_t end = 0;
    for (int64_t i = 0; i < block.count; ++i) {
      first = std::min<int64_t>(first, *reinterpret_cast<const int32_t*>(firsts.at(i, 0).data));
      end = std::max<int64_t>(end, *reinterpret_cast<const int32_t*>(ends.at(i, 0).data));
    }
    first -= first % tiles_.width();
    if (end - first > keys_ - tiles_.lanes()) {
      return;
    }
    if (!peaks) {
      peaks = {peak(block.head.matrix(kKey), keys_, features_),
               peak(block.head.matrix(kValue), keys_, value_features_)};
    }
    const double score = peak(block.rows(kQuery), block.count, features_) * peaks->key *
                         std::abs(scale_) * static_cast<double>(features_);
    const double weighed =
        (back_ ? peak(block.rows(kOutputGradient), block.count, value_features_) : 1) *
        peaks->value * static_cast<double>(value_features_);
    if (4 * score < kHidingGap && weighed < 0x1p100) {
      block.first_key = first;
      block.keys = end - first;
    }
  }

  /// The parts of a head take its blocks back and forth, last first, since later queries often see
  /// more keys.
  void for_blocks(const Head& head, Share share, c10::function_ref<void(const Block&)> body) const {
    std::optional<Peaks> peaks;
    for (int64_t round = 0; round * share.count < blocks_; ++round) {
      const int64_t turn = round % 2 == 0 ? share.index : share.count - 1 - share.index;
      const int64_t index = blocks_ - 1 - (round * share.count) - turn;
      if (index < 0) {
        return;
      }
      const int64_t first = index / group_ * block_;
      Block block{head, index % group_, first, std::min(block_, queries_ - first), 0, keys_};
      if (options_.is_causal) {
        block.keys = std::min(keys_, first + block.count);
      } else if (options_.masking != Masking::None) {
        skip_hidden_keys(block, peaks);
      }
      body(block);
    }
  }

  /// `to[query, key] = of_queries[query] . of_keys[key]`.
  void dot_with_keys(const Block& block, const Strided& of_queries, const Packed& of_keys,
                     int64_t features, const Strided& to) const {
    tiles_.multiply(of_queries, of_keys->at(0, block.first_key / tiles_.width()), to, {},
                    {block.count, block.keys, features});
  }

  /// `to[query] = sum of factors[query, key] * of_keys[key]`.
  void sum_over_keys(const Block& block, const Strided& factors, const Packed& of_keys,
                     int64_t features, const Strided& to) const {
    tiles_.multiply(factors, of_keys->at(block.first_key, 0), to, {},
                    {block.count, features, block.keys});
  }

  void run_softmax(const Block& block, const Strided& scores, const Strided& gradients) const {
    std::array<double, kSoftmaxRows * kRowStatistics> memory{};
    const Strided statistics{reinterpret_cast<std::byte*>(memory.data()),
                             kRowStatistics * tiles_.element(), tiles_.element()};
    const Strided mask =
        options_.masking != Masking::None ? block.rows(mask_).at(0, block.first_key) : Strided();
    const int64_t first_row =
        (((block.head.index * group_) + block.member) * queries_) + block.first;
    for (int64_t i = 0; i < block.count; i += kSoftmaxRows) {
      const SoftmaxArguments arguments{
          .scores = scores.at(i, 0),
          .gradients = gradients.at(i, 0),
          .mask = mask.at(i, 0),
          .statistics = statistics,
          .coins = static_cast<const std::byte*>(block.head.pointers[first_result_ - 1]),
          .first_coin = ((first_row + i) * keys_) + block.first_key,
          .coin_row = keys_,
          .rows = std::min(kSoftmaxRows, block.count - i),
          .columns = block.keys,
          .first_visible = options_.is_causal ? block.first + i + 1 : block.keys,
          .scale = scale_,
          .kept_scale = options_.kept_scale.value_or(1),
          .empty_weight = options_.is_safe ? 0 : std::numeric_limits<double>::quiet_NaN()};
      softmax_.as<void(const SoftmaxArguments*)>()(&arguments);
      if (!back_ && std::ssize(types_) > first_result_ + 1) {
        store_logsumexp(statistics, block.rows(first_result_ + 1).at(i, 0), arguments.rows);
      }
    }
  }

  void store_logsumexp(const Strided& statistics, const Strided& to, int64_t rows) const {
    with_real(tiles_.element(), [&]<class T>(T) {
      for (int64_t i = 0; i < rows; ++i) {
        const T total = statistics.get<T>(i, kTotal);
        to.get<T>(i, 0) = statistics.get<T>(i, kLargest) + (total == 0 ? 0 : std::log(total));
      }
    });
  }

  void forward(const Head& head, Share share) const {
    const Packed keys(tiles_, head.matrix(kKey).transposed(), features_, keys_);
    const Packed values(tiles_, head.matrix(kValue), keys_, value_features_);
    const Scratch scratch(block_ * line_);
    const Strided scores{scratch.data(), line_, tiles_.element()};
    for_blocks(head, share, [&](const Block& block) {
      dot_with_keys(block, block.rows(kQuery), keys, features_, scores);
      run_softmax(block, scores, {});
      sum_over_keys(block, scores, values, value_features_, block.rows(first_result_));
    });
  }

  void backward(const Head& head, Share share, const Strided& sums) const {
    std::memset(sums.data, 0, (features_ + value_features_) * line_);
    const Packed key_columns(tiles_, head.matrix(kKey).transposed(), features_, keys_);
    const Packed value_columns(tiles_, head.matrix(kValue).transposed(), value_features_, keys_);
    const Packed key_rows(tiles_, head.matrix(kKey), keys_, features_);
    const Scratch scratch(2 * block_ * line_);
    const Strided scores{scratch.data(), line_, tiles_.element()};
    const Strided gradients = scores.at(block_, 0);
    for_blocks(head, share, [&](const Block& block) {
      const Strided queries = block.rows(kQuery);
      const Strided output_gradient = block.rows(kOutputGradient);
      dot_with_keys(block, queries, key_columns, features_, scores);
      dot_with_keys(block, output_gradient, value_columns, value_features_, gradients);
      run_softmax(block, scores, gradients);
      const auto add_to = [&](int64_t row, const Strided& of_queries, int64_t features,
                              const Strided& factors) {
        const Strided to = sums.at(row, block.first_key);
        tiles_.multiply(of_queries.transposed(), tiles_.in_place(factors), to, to,
                        {features, block.keys, block.count});
      };
      add_to(features_, output_gradient, value_features_, scores);
      add_to(0, queries, features_, gradients);
      sum_over_keys(block, gradients, key_rows, features_, block.rows(first_result_));
    });
  }

  /// Of a share of the keys.
  void store_sums(const Head& head, const Partials& sums, Share share) const {
    const int64_t vectors = divide_up(keys_, tiles_.lanes());
    const int64_t first = share.begin(vectors) * tiles_.lanes();
    const int64_t count = std::min(keys_, share.end(vectors) * tiles_.lanes()) - first;
    const auto store = [&](int64_t row, int64_t features, int64_t result) {
      merge(tiles_, {sums.first.at(row, first), sums.count, sums.stride}, {},
            head.matrix(first_result_ + result).at(first, 0).transposed(), {features, count});
    };
    store(0, features_, kKey);
    store(features_, value_features_, kValue);
  }

  AttentionOptions options_;
  bool back_;
  Tiles tiles_;
  jit::Kernel softmax_;
  std::optional<MagnitudeKernel> magnitudes_;
  /// Of the operands and then of the results, and two positions among them.
  std::vector<ir::Type> types_;
  int64_t first_result_;
  int64_t mask_;
  int64_t key_heads_;
  /// The query heads that share one of those.
  int64_t group_;
  int64_t queries_;
  int64_t keys_;
  int64_t features_;
  int64_t value_features_;
  double scale_;
  /// The queries of a block, and the blocks of a group.
  int64_t block_;
  int64_t blocks_;
  /// The bytes of a row of scores.
  int64_t line_;
};

}  // namespace

AttentionOptions AttentionOptions::of(const ir::CallSpec& spec) {
  const auto real = [&](size_t i) {
    const auto* given = std::get_if<double>(&spec.arguments[i].value);
    return given != nullptr ? std::optional(*given) : std::nullopt;
  };
  return {real(0), std::get<bool>(spec.arguments[1].value),
          static_cast<Masking>(std::get<int64_t>(spec.arguments[2].value)), real(3),
          std::get<bool>(spec.arguments[4].value)};
}

std::vector<ir::Argument> AttentionOptions::arguments() const {
  const auto real = [](std::optional<double> x) { return x ? ir::Argument{*x} : ir::Argument(); };
  return {real(scale), {is_causal}, {static_cast<int64_t>(masking)}, real(kept_scale), {is_safe}};
}

NativeRoutine make_attend(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                          jit::KernelBatch& kernels) {
  return Attend(spec, operands, kernels);
}

}  // namespace stoker::cpu::products
