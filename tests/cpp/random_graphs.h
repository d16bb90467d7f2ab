#pragma once

// Random graphs of every primitive, through every kind of view.

#include <stoker/ir/builder.h>

#include <cstdlib>
#include <numeric>
#include <ranges>

#include "differential.h"
#include "ir/bits.h"
#include "ir/polynomial.h"

namespace stoker::test {

/// Floats hold small whole numbers, so that no order of summation changes a bit of any result.
class GraphMaker {
  using Combine = ir::Combine;
  using Dims = ir::Dims;
  using DType = ir::DType;
  using Op = ir::Op;
  using Size = ir::Size;
  using Sizes = ir::Sizes;
  using Type = ir::Type;
  using Value = ir::Value;

 public:
  /// `rows` is the first size of most values. When it is large, steps run in tiles and on threads.
  /// If it is symbolic, so are some other sizes, in s1 and s2.
  /// Without `assigns`, no result depends on the order in which a scatter takes its elements.
  GraphMaker(uint64_t seed, Size rows, bool assigns = true)
      : random_(seed), rows_(rows), assigns_(assigns) {}

  ir::Graph make() && {
    values_.push_back(fresh({rows_, size(), size()}));
    for (int64_t count = 4 + below(14); count > 0; --count) {
      const Value value = grow(recent());
      if (b_.type(value).numel().hint() <= rows_.hint() * 600) {
        values_.push_back(value);
      }
    }
    std::vector<Value> outputs{dense(values_.back())};
    for (int64_t count = below(3); count > 0; --count) {
      outputs.push_back(dense(any()));
    }
    std::vector<ir::Write> writes;
    for (const Value input : inputs_) {
      if (below(3) == 0) {
        const Type type = b_.type(input);
        const int64_t position = b_[input].get<ir::Position>().index;
        writes.push_back({position, b_.convert(partner(type.sizes, false), type.dtype)});
      }
    }
    return std::move(b_).finish(outputs, writes);
  }

 private:
  int64_t below(int64_t n) { return static_cast<int64_t>(random_() % n); }
  template <class T>
  T one_of(std::initializer_list<T> options) {
    return options.begin()[below(std::ssize(options))];
  }
  Size size() {
    if (!rows_.is_constant() && below(2) == 0) {
      const Size s = Size::symbol(1 + static_cast<int>(below(2)));
      return one_of({s, s, 2 * s, (s / 2) + 1});
    }
    return one_of({1, 2, 3, 4, 6, 8, 9, 16, 21});
  }
  /// The start and the count of a window in a symbolic axis.
  std::pair<Size, Size> part_of(Size size) {
    using Part = std::pair<Size, Size>;
    return size.hint() < 4 || size < 3
               ? Part{0, size}
               : one_of<Part>({{1, size - 1}, {0, size - 1}, {size - 1, 1}, {0, 2}, {0, size / 2}});
  }
  Value any() { return values_[below(std::ssize(values_))]; }
  Value recent() { return below(3) == 0 ? any() : values_.back(); }
  Sizes sizes(Value x) const { return b_.type(x).sizes; }
  int64_t axis_of(Value x) {
    return below(2) == 0 ? b_.type(x).rank() - 1 : below(b_.type(x).rank());
  }

  Dims shuffled_axes(size_t rank) {
    Dims order(rank);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    return order;
  }

  Value dense(Value x) { return b_.with_type(x, Type::dense_like(b_.type(x).dtype, b_.type(x))); }

  Value input(DType dtype, const Sizes& sizes) {
    Type type = Type::contiguous(dtype, sizes);
    if (below(5) == 0) {
      Size stride = 1;
      for (const int64_t axis : shuffled_axes(sizes.size())) {
        type.strides[axis] = std::exchange(stride, stride * sizes[axis]);
      }
    }
    return b_.input(type);
  }

  Value fresh(const Sizes& sizes) {
    inputs_.push_back(
        input(one_of({DType::I32, DType::I32, DType::I64, DType::I8, DType::I16}), sizes));
    return b_.convert(inputs_.back(), DType::F32);
  }

  Value tamed(Value x) {
    const Value capped = b_.pointwise(Op::Min, {x, b_.real(DType::F32, sizes(x), 7)});
    return b_.pointwise(Op::Max, {capped, b_.real(DType::F32, sizes(x), -7)});
  }

  /// Some value of these sizes: an old one if there is one, or else a broadcast.
  Value partner(const Sizes& wanted, bool may_be_new = true) {
    for (int attempt = 0; attempt < 8; ++attempt) {
      if (const Value x = any(); sizes(x) == wanted) {
        return x;
      }
    }
    Sizes smaller = wanted;
    for (Size& size : smaller) {
      size = below(3) == 0 ? Size(1) : size;
    }
    return may_be_new && below(5) != 0 ? b_.expand(fresh(smaller), wanted)
                                       : b_.real(DType::F32, wanted, static_cast<double>(below(3)));
  }

  /// Some indices lie outside the axis, and are clamped.
  Value index(const Sizes& wanted, int64_t axis) {
    Sizes own = wanted;
    const bool selects_rows = below(2) == 0;
    for (int64_t other = 0; other < std::ssize(own); ++other) {
      own[other] = selects_rows && other != axis ? Size(1) : own[other];
    }
    return b_.expand(input(DType::I64, own), wanted);
  }

  Value reshape(Value x) {
    Sizes to = sizes(x);
    const int64_t axis = axis_of(x);
    if (axis > 0 && below(2) == 0) {
      to[axis - 1] *= to[axis];
      to.erase(to.begin() + axis);
    } else if (const int64_t factor = one_of({2, 3});
               ir::divides(factor, to[axis]) && to.size() < 5) {
      to[axis] /= factor;
      to.insert(to.begin() + axis + below(2), factor);
    }
    return b_.reshape(x, to);
  }

  Value slice(Value x) {
    const int64_t axis = axis_of(x);
    if (!sizes(x)[axis].is_constant()) {
      const auto [start, count] = part_of(sizes(x)[axis]);
      return b_.slice(x, axis, start, count, count == sizes(x)[axis] / 2 ? one_of({1, 2}) : 1);
    }
    const int64_t start = below(sizes(x)[axis]);
    const int64_t step = one_of({1, 1, 2});
    return b_.slice(x, axis, start, 1 + below(((sizes(x)[axis] - start - 1) / step) + 1), step);
  }

  Value reduce(Value x) {
    Dims axes = below(2) == 0 ? Dims{axis_of(x)} : shuffled_axes(sizes(x).size());
    axes.resize(1 + below(std::ssize(axes)));
    std::ranges::sort(axes);
    const Value total =
        tamed(b_.reduce(x, one_of({Combine::Add, Combine::Add, Combine::Max}), axes));
    return below(2) == 0 ? total : b_.pointwise(Op::Sub, {x, total});
  }

  Value update(Value x) {
    const Value base = dense(below(4) == 0 ? b_.real(DType::F32, sizes(x), 0) : x);
    const int64_t axis = axis_of(x);
    const Size size = sizes(x)[axis];
    const Size count = size.is_constant() ? Size(1 + below(size)) : part_of(size).second;
    const auto start = [&] {
      return size.is_constant() ? Size(below(size - count + 1)) : below(2) * (size - count);
    };
    const Value old = b_.slice(base, axis, start(), count);
    const Value value = below(2) == 0 ? partner(sizes(old)) : b_.pointwise(Op::Neg, {old});
    const Sizes strides = b_.type(base).strides;
    return b_.update(base, value, {start() * strides[axis], strides});
  }

  Value indexed(Value x) {
    const int64_t axis = below(3) == 0 ? 0 : axis_of(x);
    Sizes other = sizes(x);
    other[axis] = size();
    if (below(2) == 0) {
      return b_.gather(x, index(other, axis), axis);
    }
    const Value base = dense(partner(other));
    return tamed(b_.scatter(base, index(sizes(x), axis), x, axis,
                            one_of({Combine::Add, Combine::Add, Combine::Max,
                                    assigns_ ? Combine::Assign : Combine::Min})));
  }

  Value product(Value x) {
    if (sizes(x).size() < 2) {
      return x;
    }
    Sizes other = sizes(x);
    if (other.size() == 2 && below(3) == 0) {
      return tamed(b_.matmul(b_.permute(x, {1, 0}), partner(other)));
    }
    other.end()[-2] = std::exchange(other.back(), size());
    const Value result = b_.matmul(x, partner(other));
    return tamed(below(2) == 0 ? result : b_.pointwise(Op::Add, {result, partner(sizes(result))}));
  }

  Value generated(Value x) {
    const Size count = b_.type(x).numel();
    if (below(2) == 0) {
      return tamed(b_.convert(b_.reshape(b_.iota(count), sizes(x)), DType::F32));
    }
    const auto packed = ir::Type::contiguous(DType::U8, {ir::packed_bytes(count)});
    const Value bits = b_.with_type(input(DType::U8, packed.sizes), packed);
    const Value keep = b_.reshape(b_.unpack(bits, count), sizes(x));
    return b_.pointwise(Op::Select, {keep, x, partner(sizes(x))});
  }

  Value checked(Value x) {
    const double limit = below(4) == 0 ? 5 : 1e9;
    b_.check(b_.pointwise(Op::Lt, {x, b_.real(DType::F32, sizes(x), limit)}), "too large");
    return x;
  }

  Value grow(Value x) {
    // clang-format off
    switch (below(16)) {
      case 0: return b_.permute(x, shuffled_axes(sizes(x).size()));
      case 1: case 2: return reshape(x);
      case 3: return slice(x);
      case 4: case 5: return reduce(x);
      case 6: return update(x);
      case 7: return indexed(x);
      case 8: case 9: return b_.type(x).sizes.back().hint() > 600 ? x : product(x);
      case 10: return generated(x);
      case 11: return below(2) == 0 ? checked(x) : tamed(b_.scan(x, Combine::Add, axis_of(x)));
      case 12: return b_.convert(b_.convert(x, one_of({DType::F64, DType::BF16, DType::F16, DType::Bool})), DType::F32);
      // Too expensive to be computed twice.
      case 13: return b_.pointwise(Op::Rem, {x, b_.real(DType::F32, sizes(x), 3)});
      default: return tamed(b_.pointwise(one_of({Op::Add, Op::Sub, Op::Mul}), {x, partner(sizes(x))}));
    }
    // clang-format on
  }

  std::mt19937_64 random_;
  Size rows_;
  bool assigns_;
  ir::Builder b_;
  std::vector<Value> inputs_;
  std::vector<Value> values_;
};

/// STOKER_TEST_GRAPHS=FIRST,COUNT gives other seeds.
inline auto graph_seeds(uint64_t first, uint64_t count) {
  if (const char* chosen = std::getenv("STOKER_TEST_GRAPHS")) {
    first = std::stoull(chosen);
    count = std::stoull(std::strchr(chosen, ',') + 1);
  }
  return std::views::iota(first, first + count);
}

/// The inputs that such a graph takes.
inline Trial graph_trial(uint64_t seed) {
  return {.seed = seed, .low = -1, .high = 5, .tolerance = 0.01};
}

}  // namespace stoker::test
