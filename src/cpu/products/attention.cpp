// A task is one head. Each block of its queries is scored against all of its keys at once, or all
// up to the block's end if attention is causal, so a softmax is never resumed and rescaled.

#include "cpu/products/attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "cpu/products/blocking.h"
#include "cpu/products/scratch.h"
#include "cpu/products/softmax_kernels.h"
#include "support/check.h"

namespace stoker::cpu::products {
namespace {

/// A larger block wastes more work above a causal diagonal, and a smaller one makes the products
/// that sum over queries too shallow.
constexpr int64_t kLeastQueries = 32;

double scale_of(const ir::Argument& argument, int64_t features) {
  const auto* given = std::get_if<double>(&argument.value);
  return given != nullptr ? *given : 1 / std::sqrt(static_cast<double>(features));
}

/// A matrix in the panels that `Tiles` multiplies by.
class Packed {
 public:
  Packed(const Tiles& tiles, const Strided& from, int64_t rows, int64_t columns)
      : scratch_(tiles.packed_bytes(rows, columns)), panels_(tiles.packed(scratch_.data(), rows)) {
    tiles.pack(from, panels_, rows, columns);
  }

  const Panels& panels() const { return panels_; }

 private:
  Scratch scratch_;
  Panels panels_;
};

class Attend {
 public:
  Attend(const ir::CallSpec& spec, const std::vector<ir::Type>& operands, jit::KernelBatch& kernels)
      : tiles_(operands[0].dtype, kernels),
        types_(operands),
        back_(spec.name == kAttendBack),
        has_mask_(operands.size() == (back_ ? 6 : 4)),
        causal_(std::get<bool>(spec.arguments[1].value)),
        scale_(scale_of(spec.arguments[0], operands[0].sizes[3])),
        heads_(operands[0].sizes[1]),
        queries_(operands[0].sizes[2]),
        keys_(operands[1].sizes[2]),
        features_(operands[0].sizes[3]),
        value_features_(operands[2].sizes[3]),
        block_(std::max(kLeastQueries, tiles_.width())),
        line_(block_ * tiles_.element()) {
    types_.insert(types_.end(), spec.results.begin(), spec.results.end());
    const ir::DType dtype = operands[0].dtype;
    const std::string name = concat(back_ ? "softmax_backward_" : "softmax_", ir::name_of(dtype));
    softmax_ = kernels.add(name, name, [dtype, back = back_](jit::VectorBuilder& b) {
      back ? emit_softmax_backward(b, dtype) : emit_softmax(b, dtype);
    });
  }

  void operator()(std::span<void* const> pointers) const {
    const int64_t tasks = types_[0].sizes[0] * heads_;
    const double cycles = static_cast<double>(tasks * queries_) *
                          static_cast<double>(keys_ * (features_ + value_features_)) /
                          static_cast<double>(tiles_.lanes());
    run_tasks(tasks, useful_threads(cycles), [&](int64_t task) {
      Head head;
      for (size_t i = 0; i < types_.size(); ++i) {
        const auto& [dtype, sizes, strides, device] = types_[i];
        const int64_t size = tiles_.element();
        const int64_t own_head = task % heads_ / (heads_ / sizes[1]);
        const int64_t offset = (task / heads_ * strides[0]) + (own_head * strides[1]);
        head.push_back({static_cast<std::byte*>(pointers[i]) + (offset * size), strides[2] * size,
                        strides[3] * size});
      }
      back_ ? backward(head) : forward(head);
    });
  }

 private:
  /// The matrices of the operands and then of the results.
  using Head = c10::SmallVector<Strided, 9>;
  enum Operand : uint8_t { kQuery, kKey, kValue, kLogsumexp, kOutputGradient };

  struct Queries {
    int64_t first;
    int64_t count;
    /// The keys that they can see.
    int64_t keys;
  };

  /// Each matrix has a row for each key, and `logsumexp` is one more row.
  struct Buffers {
    Scratch scratch;
    Strided scores;
    Strided mask;
    Strided gradients;
    std::byte* logsumexp;

    explicit Buffers(const Attend& call) : scratch(((3 * call.keys_) + 1) * call.line_) {
      const Strided all{scratch.data(), call.line_, call.tiles_.element()};
      scores = all;
      gradients = all.at(call.keys_, 0);
      mask = all.at(2 * call.keys_, 0);
      logsumexp = all.at(3 * call.keys_, 0).data;
      if (!call.has_mask_) {
        std::memset(mask.data, 0, std::exchange(mask.row, 0));
      }
    }
  };

  void for_queries(c10::function_ref<void(const Queries&)> body) const {
    for (int64_t first = 0; first < queries_; first += block_) {
      const int64_t count = std::min(block_, queries_ - first);
      body({first, count, causal_ ? std::min(keys_, first + count) : keys_});
    }
  }

  int64_t padded(const Queries& q) const { return round_up(q.count, tiles_.lanes()); }

  /// `to[key, query] = of_keys[key] . of_queries[query]`.
  void dot_keys_with_queries(const Strided& of_keys, const Strided& of_queries, int64_t features,
                             const Queries& q, const Strided& to) const {
    const Packed packed(tiles_, of_queries.at(q.first, 0).transposed(), features, q.count);
    tiles_.multiply(of_keys, packed.panels(), to, {}, {q.keys, padded(q), features});
  }

  /// Sets the scores that causal attention hides.
  void fill_later_keys(const Queries& q, const Strided& scores, float value) const {
    for (int64_t key = q.first + 1; causal_ && key < q.keys; ++key) {
      std::byte* row = scores.at(key, 0).data;
      if (tiles_.element() == sizeof(float)) {
        std::fill_n(reinterpret_cast<float*>(row), key - q.first, value);
      } else {
        std::fill_n(reinterpret_cast<double*>(row), key - q.first, value);
      }
    }
  }

  /// Leaves the weights in `x.scores`.
  void compute_weights(const Head& head, const Queries& q, const Buffers& x) const {
    dot_keys_with_queries(head[kKey], head[kQuery], features_, q, x.scores);
    fill_later_keys(q, x.scores, -std::numeric_limits<float>::infinity());
    if (has_mask_) {
      const Strided& mask = head[back_ ? kOutputGradient + 1 : kValue + 1];
      tiles_.pack(mask.at(q.first, 0).transposed(), tiles_.in_place(x.mask), q.keys, q.count);
    }
    const SoftmaxArguments arguments{x.scores, x.mask,    x.gradients, x.logsumexp,
                                     q.keys,   padded(q), scale_};
    softmax_.as<void(const SoftmaxArguments*)>()(&arguments);
  }

  void forward(const Head& head) const {
    const Strided& output = head.end()[-2];
    const Strided& logsumexp = head.back();
    const Buffers x(*this);
    const Packed values(tiles_, head[kValue], keys_, value_features_);
    for_queries([&](const Queries& q) {
      compute_weights(head, q, x);
      tiles_.multiply(x.scores.transposed(), values.panels(), output.at(q.first, 0), {},
                      {q.count, value_features_, q.keys});
      std::memcpy(logsumexp.at(q.first, 0).data, x.logsumexp, q.count * tiles_.element());
    });
  }

  void backward(const Head& head) const {
    const Strided& query_gradient = head.end()[-3];
    const Strided& key_gradient = head.end()[-2];
    const Strided& value_gradient = head.back();
    std::memset(key_gradient.data, 0, keys_ * features_ * tiles_.element());
    std::memset(value_gradient.data, 0, keys_ * value_features_ * tiles_.element());
    const Buffers x(*this);
    const Packed keys(tiles_, head[kKey], keys_, features_);
    for_queries([&](const Queries& q) {
      tiles_.pack(head[kLogsumexp].at(q.first, 0).transposed(), tiles_.in_place({x.logsumexp}), 1,
                  q.count);
      dot_keys_with_queries(head[kValue], head[kOutputGradient], value_features_, q, x.gradients);
      compute_weights(head, q, x);
      // A query with a NaN has made its hidden weights NaN too.
      fill_later_keys(q, x.scores, 0);
      const auto add_to = [&](const Strided& sums, const Strided& factors,
                              const Strided& of_queries, int64_t features) {
        const Packed packed(tiles_, of_queries.at(q.first, 0), q.count, features);
        tiles_.multiply(factors, packed.panels(), sums, sums, {q.keys, features, q.count});
      };
      add_to(value_gradient, x.scores, head[kOutputGradient], value_features_);
      add_to(key_gradient, x.gradients, head[kQuery], features_);
      tiles_.multiply(x.gradients.transposed(), keys.panels(), query_gradient.at(q.first, 0), {},
                      {q.count, features_, q.keys});
    });
  }

  Tiles tiles_;
  jit::Kernel softmax_;
  std::vector<ir::Type> types_;
  bool back_;
  bool has_mask_;
  bool causal_;
  double scale_;
  int64_t heads_;
  int64_t queries_;
  int64_t keys_;
  int64_t features_;
  int64_t value_features_;
  int64_t block_;
  /// The bytes of a row of scores.
  int64_t line_;
};

}  // namespace

NativeRoutine make_attend(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                          jit::KernelBatch& kernels) {
  return Attend(spec, operands, kernels);
}

}  // namespace stoker::cpu::products
