// Ops that read or write at positions held in tensors.

#include <algorithm>

#include "passes/lowering/rule.h"
#include "runtime/combine.h"

namespace stoker::passes::lowering {
namespace {

constexpr const char* kOutOfBounds = "an index is out of bounds";

/// `index`, checked against an axis of `size` elements.
Expr bounded(Expr index, Size size) {
  index = index.to(DType::I64);
  check((index >= 0) & (index < size), kOutOfBounds);
  return index;
}

/// As `bounded`, for an index that may count from the end.
Expr wrapped(Expr index, Size size) {
  index = index.to(DType::I64);
  return bounded(where(index < 0, index + size, index), size);
}

Expr flat(Expr x) { return x.reshape({x.numel()}); }

Expr index_select(Expr x, int64_t dim, Expr index) {
  x = x.at_least_1d();
  return take(x, x.axis(dim), bounded(index, x.size(x.axis(dim))));
}

/// Combines slices of `value` into those slices of `base` that the vector `index` names.
Expr scatter_slices(Expr base, int64_t dim, Expr index, Expr value, Combine combine) {
  base = base.at_least_1d();
  const int64_t axis = base.axis(dim);
  return scatter(base, axis, bounded(index, base.size(axis)).along(axis, base.rank()), value,
                 combine);
}

Expr index_add(Expr base, int64_t dim, Expr index, Expr value, Scalar alpha) {
  return scatter_slices(base, dim, index, alpha.real() == 1 ? value : value * alpha, Combine::Add);
}

Expr index_copy(Expr base, int64_t dim, Expr index, Expr value) {
  return scatter_slices(base, dim, index, value, Combine::Assign);
}

Expr index_fill(Expr base, int64_t dim, Expr index, Expr value) {
  const Size size = base.at_least_1d().size(base.axis(dim));
  return index_copy(base, dim, wrapped(index, size), fill_value(value, base.dtype()));
}

Expr embedding_backward(const Call& call, Expr grad, Expr index, Size rows, int64_t padding,
                        bool scale_by_frequency) {
  index = index.to(DType::I64).reshape({index.numel(), 1});
  grad = grad.reshape({index.numel(), call.result().sizes[1]});
  if (scale_by_frequency) {
    const Expr one = grad.widened().scalar(1);
    grad = grad / gather(scatter(one.full({rows, 1}, 0), 0, index, one, Combine::Add), 0, index);
  }
  if (padding >= 0) {
    grad = where(eq(index, padding), 0, grad);
  }
  // ATen skips a row that is out of range here. The forward has rejected it in any real program.
  return scatter(call.full(0), 0, bounded(index, rows), grad, Combine::Add);
}

/// Which bag each entry of an `EmbeddingBag`'s input belongs to, and how much it counts there.
class Bags {
 public:
  Bags(Expr index, Expr offsets, Size count, int64_t mode, OptionalExpr weights, int64_t padding)
      : index_(index.to(DType::I64).along(0, 2)),
        count_(count),
        is_mean_(mode == kMean),
        padding_(padding),
        weights_(weights) {
    const Size entries = index.numel();
    decline_unless(mode <= kMean && entries != 0 && count != 0);
    offsets = offsets.to(DType::I64);
    const Expr starts = offsets.slice(0, 0, count);
    const Size given = offsets.numel();
    const Expr ends =
        pad(offsets.slice(0, 1, given - 1), {0}, {count + 1 - given}, index.number(entries));
    check(
        eq(starts.slice(0, 0, 1), 0) & eq(ends.slice(0, count - 1, 1), entries) & (starts <= ends),
        "the offsets of the bags do not divide their input");
    const Expr begun =
        scatter(starts.full({entries + 1}, 0), 0, starts, starts.scalar(1), Combine::Add);
    bag_ = (scan(begun.slice(0, 0, entries), Combine::Add, 0) - 1).along(0, 2);
  }

  /// From a row for each entry to a row for each bag.
  Expr pool(Expr rows) const { return averaged(total(weighted(rows))); }
  /// The transpose of that.
  Expr spread(Expr rows) const { return weighted(gather(averaged(rows), 0, bag_)); }

 private:
  static constexpr int64_t kMean = 1;

  Expr weighted(Expr rows) const {
    rows = weights_ ? rows * weights_->along(0, 2) : rows.widened();
    return padding_ >= 0 ? where(eq(index_, padding_), 0, rows) : rows;
  }
  Expr total(Expr rows) const {
    return scatter(rows.full({count_, rows.size(1)}, 0), 0, bag_, rows, Combine::Add);
  }
  Expr averaged(Expr rows) const {
    return is_mean_ ? rows / maximum(total(weighted(rows.full(index_.sizes(), 1))), 1) : rows;
  }

  Expr index_;
  Size count_;
  bool is_mean_;
  int64_t padding_;
  OptionalExpr weights_;
  Expr bag_;
};

/// The other results serve only ATen's own backward.
Results embedding_bag(const Call& call, Expr table, Expr index, Expr offsets,
                      Unused /*scale_by_frequency*/, int64_t mode, Unused /*sparse*/,
                      OptionalExpr weights, Unused /*include_last_offset*/, int64_t padding) {
  const Bags bags(index, offsets, call.result().sizes[0], mode, weights, padding);
  return {bags.pool(index_select(table, 0, index)), Expr(), Expr(), Expr()};
}

Expr embedding_bag_backward(const Call& call, Expr grad, Expr index, Expr offsets, Unused /*bags*/,
                            Unused /*sizes*/, Unused /*maxima*/, Size rows, bool scale_by_frequency,
                            int64_t mode, Unused /*sparse*/, OptionalExpr weights,
                            int64_t padding) {
  decline_unless(!scale_by_frequency);
  const Bags bags(index, offsets, grad.size(0), mode, weights, padding);
  return embedding_backward(call, bags.spread(grad).to(grad.dtype()), index, rows, -1, false);
}

/// The corner of `x` that `index` spans, on every axis but `spared`.
Expr corner(Expr x, Expr index, int64_t spared = -1) {
  for (const int64_t axis : x.axes()) {
    x = axis == spared ? x : x.slice(axis, 0, index.size(axis));
  }
  return x;
}

Expr gather_elements(Expr x, int64_t dim, Expr index, Unused /*sparse_grad*/) {
  x = x.at_least_1d();
  index = index.at_least_1d();
  const int64_t axis = x.axis(dim);
  decline_unless(index.numel() != 0);
  return gather(corner(x, index, axis), axis, bounded(index, x.size(axis)));
}

Expr scatter_elements(Expr base, int64_t dim, Expr index, Expr value, Combine combine) {
  if (index.numel() == 0) {
    return base;
  }
  base = base.at_least_1d();
  index = index.at_least_1d();
  const int64_t axis = base.axis(dim);
  const Expr target = corner(base, index, axis);
  const Expr scattered = scatter(target, axis, bounded(index, base.size(axis)),
                                 corner(value.to(base.dtype()), index), combine);
  if (target.sizes() == base.sizes()) {
    return scattered;
  }
  Part part(base);
  for (const int64_t each : base.axes()) {
    part.slice(each, 0, target.size(each));
  }
  return part.replaced_with(scattered);
}

template <Combine kCombine>
Expr scatter_with(Expr base, int64_t dim, Expr index, Expr value) {
  return scatter_elements(base, dim, index, value, kCombine);
}

Combine combine_named(std::string_view name) {
  if (name == "amax" || name == "max") {
    return Combine::Max;
  }
  if (name == "amin" || name == "min") {
    return Combine::Min;
  }
  return name == "prod" || name == "multiply" ? Combine::Mul : Combine::Add;
}

using Scatterer = Expr (*)(Expr base, int64_t dim, Expr index, Expr value, Combine combine);

template <Scatterer kScatter>
Expr scatter_reduce(Expr base, int64_t dim, Expr index, Expr value, std::string_view reduction,
                    bool include_self) {
  const Combine combine = combine_named(reduction);
  // ATen counts in the tensor's own dtype, where a narrow integer would wrap.
  decline_unless(reduction != "mean" || is_float(base.dtype()) || byte_size(base.dtype()) >= 4);
  if (!include_self) {
    const DType dtype = widen(base.dtype());
    const Expr identity = base.sibling(base.builder().constant(
        ir::Type::contiguous(dtype, {}), runtime::identity_of(combine, dtype)));
    base = kScatter(base, dim, index, identity, Combine::Assign);
  }
  const Expr combined = kScatter(base, dim, index, value, combine);
  if (reduction != "mean") {
    return combined;
  }
  const Expr counts = kScatter(combined.full(combined.sizes(), include_self ? 1 : 0), dim, index,
                               combined.scalar(1), Combine::Add);
  const Expr divisor = maximum(counts, 1);
  const Expr quotient = combined / divisor;
  return is_float(base.dtype()) ? quotient : where(combined % divisor < 0, quotient - 1, quotient);
}

bool is_mask(Expr index) { return index.dtype() == DType::Bool || index.dtype() == DType::U8; }

/// NumPy's advanced indexing, recast as one index into one axis.
class AdvancedIndex {
 public:
  AdvancedIndex(Expr x, const std::vector<OptionalExpr>& indices) {
    Dims indexed;
    Dims others;
    for (const int64_t axis : x.axes()) {
      const OptionalExpr index = axis < std::ssize(indices) ? indices[axis] : std::nullopt;
      (index ? indexed : others).push_back(axis);
      if (index) {
        // The size of a selection by mask depends on values.
        decline_unless(!is_mask(*index));
        const Expr position = wrapped(*index, x.size(axis));
        index_ = index_.defined() ? index_ * x.size(axis) + position : position;
      }
    }
    decline_unless(!indexed.empty() && index_.numel() != 0);
    // Indexed axes stay in place if they are neighbours, and otherwise come first.
    axis_ = indexed.back() - indexed.front() < std::ssize(indexed) ? indexed.front() : 0;
    order_ = others;
    order_.insert(order_.begin() + axis_, indexed.begin(), indexed.end());
    const Expr permuted = x.permute(order_);
    permuted_sizes_ = permuted.sizes();
    merged_ = permuted.regroup(axis_, axis_ + std::ssize(indexed), {x.count(indexed)});
  }

  Expr read() const { return take(merged_, axis_, index_); }

  Expr write(Expr value, Combine combine) const {
    Sizes sizes = merged_.sizes();
    const Sizes index_sizes = index_.sizes();
    sizes.insert(sizes.erase(sizes.begin() + axis_), index_sizes.begin(), index_sizes.end());
    value = value.regroup(0, std::max<int64_t>(value.rank() - std::ssize(sizes), 0), {});
    value = value.expand(sizes).regroup(axis_, axis_ + index_.rank(), {index_.numel()});
    const Expr written =
        scatter(merged_, axis_, index_.along(axis_, merged_.rank()), value, combine);
    Dims inverse(order_.size());
    for (size_t i = 0; i < order_.size(); ++i) {
      inverse[order_[i]] = static_cast<int64_t>(i);
    }
    return written.reshape(permuted_sizes_).permute(inverse);
  }

 private:
  Expr merged_;
  Expr index_;
  int64_t axis_ = 0;
  Dims order_;
  Sizes permuted_sizes_;
};

Expr index(Expr x, const std::vector<OptionalExpr>& indices) {
  return AdvancedIndex(x, indices).read();
}

Expr index_put(Expr x, const std::vector<OptionalExpr>& indices, Expr value, bool accumulate,
               Rest /*unsafe*/) {
  // `x[mask] = number` is a select.
  const OptionalExpr first = indices.size() == 1 ? indices.front() : std::nullopt;
  if (first && is_mask(*first) && value.numel() == 1) {
    const Expr number = value.reshape({}).to(x.dtype());
    const Expr mask = first->unsqueeze(first->rank(), x.rank() - first->rank());
    return where(mask, accumulate ? x + number : number, x);
  }
  return AdvancedIndex(x, indices).write(value, accumulate ? Combine::Add : Combine::Assign);
}

Expr put(Expr x, Expr index, Expr value, bool accumulate) {
  return index_put(flat(x), {flat(index)}, flat(value), accumulate, {});
}

/// The i-th true element of `mask` takes the i-th element of `source`.
Expr masked_scatter(Expr x, Expr mask, Expr source) {
  const Sizes sizes = broadcast_sizes(x.sizes(), mask.sizes());
  mask = flat(mask.expand(sizes));
  const Expr used = scan(mask.to(DType::I64), Combine::Add, 0);
  check(used <= source.numel(), "a mask selects more elements than its source has");
  return where(mask, gather(flat(source), 0, used - 1), flat(x.expand(sizes)));
}

}  // namespace

void add_indexing_rules(Rules& rules) {
  // clang-format off
  rules.add({
      {"index_select", index_select},
      {"index_add", index_add},
      {"index_copy", index_copy},
      {"index_fill", index_fill},
      {"index_reduce", scatter_reduce<scatter_slices>},
      {"embedding", [](Expr table, Expr index, Rest) { return index_select(table, 0, index); }},
      {"embedding_dense_backward", embedding_backward},
      {"_embedding_bag", embedding_bag},
      {"_embedding_bag_forward_only", embedding_bag},
      {"_embedding_bag_backward", embedding_bag_backward},

      {"gather", gather_elements},
      {"scatter", scatter_with<Combine::Assign>},
      {"scatter", [](Expr base, int64_t dim, Expr index, Expr value, std::string_view reduction) {
         return scatter_elements(base, dim, index, value, combine_named(reduction));
       }},
      {"scatter_add", scatter_with<Combine::Add>},
      {"scatter_reduce", scatter_reduce<scatter_elements>},

      {"index", index},
      {"_unsafe_index", index},
      {"index_put", index_put},
      {"_index_put_impl", index_put},
      {"_unsafe_index_put", index_put},
      {"take", [](Expr x, Expr index) { return take(flat(x), 0, wrapped(index, x.numel())); }},
      {"put", put},
      {"masked_scatter", masked_scatter},
  });
  // clang-format on
}

}  // namespace stoker::passes::lowering
