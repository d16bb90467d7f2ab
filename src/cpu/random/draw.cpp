// Depends on the layout of the bytes that torch's CPU generator gives as its state. Checkpoints
// hold those, so it does not change.

#include "cpu/random/draw.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/random/jump.h"
#include "ir/bits.h"
#include "runtime/draws.h"

namespace stoker::cpu::random {
namespace {

constexpr int64_t kStateBytes = 5056;

/// The start of a state. The rest is for normal numbers that are drawn singly.
struct Engine {
  uint64_t seed;
  /// One more than the words that are left in the block.
  int32_t left;
  int32_t is_seeded;
  uint64_t next;
  std::array<uint64_t, kBlock> words;
};

template <class T>
std::optional<T> argument(const ir::CallSpec& spec, size_t position) {
  const T* value =
      position < spec.arguments.size() ? std::get_if<T>(&spec.arguments[position].value) : nullptr;
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

}  // namespace

std::optional<Draw> Draw::of(const ir::CallSpec& spec, std::span<const ir::Type> operands,
                             jit::KernelBatch& kernels) {
  if (spec.randomness != ir::Randomness::State) {
    return std::nullopt;
  }
  const ir::Size count =
      argument<ir::Size>(spec, 0).value_or(argument<int64_t>(spec, 0).value_or(0));
  const std::optional<double> p = argument<double>(spec, 1);
  const bool has_p = p ? operands.size() == 1
                       : argument<ir::Argument::Operand>(spec, 1) ==
                                 ir::Argument::Operand{.index = 0, .is_number = true} &&
                             operands.size() == 2 && operands[0].dtype == ir::DType::F64;
  const auto gives = [&](ir::DType dtype, ir::Size size) {
    return count > 0 &&
           spec.results == std::vector{ir::Type::contiguous(dtype, {size}),
                                       ir::Type::contiguous(ir::DType::U8, {kStateBytes})};
  };
  if (spec.name == runtime::kDrawWords && operands.size() == 1 && gives(ir::DType::I32, count)) {
    return Draw{count, false, p, Kernels(false, kernels)};
  }
  if (spec.name == runtime::kDrawCoins && has_p && gives(ir::DType::U8, ir::packed_bytes(count))) {
    return Draw{count, true, p, Kernels(true, kernels)};
  }
  return std::nullopt;
}

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): the kernels fill the rest of the words.
Drawing::Drawing(const Draw& draw, std::span<void* const> pointers, ir::SymbolValues values,
                 const void* state)
    : draw_(draw),
      count_(draw.count.at(values)),
      state_(state),
      result_(static_cast<std::byte*>(pointers.last<3>()[1])),
      next_state_(pointers.back()) {
  if (draw.flips) {
    // A draw may run ahead of the check on its probability.
    const double p = draw.p ? *draw.p : *static_cast<const double*>(pointers[0]);
    bound_ = p > 0 ? static_cast<uint64_t>(std::ceil(std::min(p, 1.0) * 0x1p53)) : 0;
  }
  Engine engine;
  std::memcpy(&engine, state_, sizeof engine);
  used_ = kBlock + 1 - std::clamp<int64_t>(engine.left, 1, kBlock);
  std::ranges::copy(engine.words, words_.begin());
}

Drawing::Drawing(const Draw& draw, std::span<void* const> pointers, ir::SymbolValues values)
    : Drawing(draw, pointers, values, pointers.last<3>()[0]) {}

Drawing::Drawing(const Draw& draw, std::span<void* const> pointers, ir::SymbolValues values,
                 const Drawing& earlier, int64_t begin, int64_t end)
    : Drawing(draw, pointers, values, earlier.state_) {
  used_ = earlier.used_;
  std::copy_n(earlier.words_.begin(), kBlock, words_.begin());
  done_ = begin;
  end_ = end;
}

void Drawing::skip(int64_t blocks, int64_t words) {
  jump(draw_.kernels, words_.data(), blocks);
  for (used_ += words; used_ > kBlock; used_ -= kBlock) {
    draw_.kernels.twist.as<Twist>()(words_.data(), kBlock);
    std::copy_n(&words_[kBlock], kBlock, words_.begin());
  }
}

bool Drawing::advance() {
  static_assert(kSliceWords % (2 * kCoinGroup) == 0);
  const int64_t words_each = draw_.words_each();
  const int64_t count = std::min(end_ - done_, kSliceWords / words_each);
  const int64_t end = used_ + (count * words_each);
  const int64_t last_block = (end - 1) / kBlock * kBlock;
  draw_.kernels.twist.as<Twist>()(words_.data(), last_block);
  if (draw_.flips) {
    draw_.kernels.store.as<Flip>()(&words_[used_], count, result_ + (done_ / 8), bound_);
  } else {
    draw_.kernels.store.as<Temper>()(&words_[used_], count, result_ + (done_ * sizeof(uint32_t)));
  }
  std::memmove(words_.data(), &words_[last_block], kBlock * sizeof(uint32_t));
  used_ = end - last_block;
  done_ += count;
  if (done_ == count_) {
    finish();
  }
  return done_ == end_;
}

void Drawing::finish() const {
  if (draw_.flips) {
    // The last group had more coin flips than were asked for.
    std::byte* const last = result_ + (done_ / 8);
    *last &= static_cast<std::byte>((1 << (done_ % 8)) - 1);
    std::fill(last + 1, result_ + ir::packed_bytes(done_), std::byte{0});
  }
  Engine engine;
  std::memcpy(&engine, state_, offsetof(Engine, words));
  engine.left = static_cast<int32_t>(kBlock + 1 - used_);
  engine.next = used_;
  std::copy_n(words_.begin(), kBlock, engine.words.begin());
  std::memcpy(next_state_, state_, kStateBytes);
  std::memcpy(next_state_, &engine, sizeof engine);
}

}  // namespace stoker::cpu::random
