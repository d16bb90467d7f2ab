#include "cpu/random/kernels.h"

#include <llvm/Analysis/VectorUtils.h>

#include "jit/vector_builder.h"

namespace stoker::cpu::random {
namespace {

using llvm::Value;
using Values = jit::VectorBuilder::Values;

constexpr ir::DType kWord = ir::DType::I32;

Value* words_at(jit::VectorBuilder& b, Value* words, int64_t offset, int lanes) {
  return b.load(kWord, b.advance(kWord, words, b.getInt64(offset)), lanes);
}

Value* tempered(jit::VectorBuilder& b, Value* x) {
  x = b.CreateXor(x, b.CreateLShr(x, 11));
  x = b.CreateXor(x, b.CreateAnd(b.CreateShl(x, 7), 0x9d2c'5680));
  x = b.CreateXor(x, b.CreateAnd(b.CreateShl(x, 15), 0xefc6'0000));
  return b.CreateXor(x, b.CreateLShr(x, 18));
}

void emit_twist(jit::VectorBuilder& b) {
  constexpr int kLanes = 48;
  constexpr int64_t kMiddle = 397;
  static_assert(kBlock % kLanes == 0);
  const Values parameters = b.begin_kernel({b.getPtrTy(), b.getInt64Ty()});
  const int lanes = b.target().lanes(kWord);
  b.loop(b.getInt64(0), parameters[1], kLanes, [&](Value* first) {
    Value* words = b.advance(kWord, parameters[0], first);
    for (int at = 0; at < kLanes; at += lanes) {
      Value* second = words_at(b, words, at + 1, lanes);
      Value* joined = b.CreateOr(b.CreateAnd(words_at(b, words, at, lanes), 0x8000'0000),
                                 b.CreateAnd(second, 0x7fff'ffff));
      Value* if_odd = b.CreateAnd(b.CreateAShr(b.CreateShl(second, 31), 31), 0x9908'b0df);
      b.store(kWord,
              b.CreateXor(b.CreateXor(b.CreateLShr(joined, 1), if_odd),
                          words_at(b, words, at + kMiddle, lanes)),
              b.advance(kWord, words, b.getInt64(at + kBlock)));
    }
  });
  b.CreateRetVoid();
}

void emit_temper(jit::VectorBuilder& b) {
  const Values parameters = b.begin_kernel({b.getPtrTy(), b.getInt64Ty(), b.getPtrTy()});
  const auto run = [&](Value* begin, Value* end, int lanes) {
    b.loop(begin, end, lanes, [&](Value* first) {
      Value* words = b.load(kWord, b.advance(kWord, parameters[0], first), lanes);
      b.store(kWord, tempered(b, words), b.advance(kWord, parameters[2], first));
    });
  };
  const int lanes = 2 * b.target().lanes(kWord);
  Value* whole = b.CreateAnd(parameters[1], b.getInt64(-lanes));
  run(b.getInt64(0), whole, lanes);
  run(whole, parameters[1], 1);
  b.CreateRetVoid();
}

/// The 21 bits of the first word settle all but one flip in two million, so the second words are
/// tempered only for a group that holds a tie.
void emit_flip(jit::VectorBuilder& b) {
  const Values parameters =
      b.begin_kernel({b.getPtrTy(), b.getInt64Ty(), b.getPtrTy(), b.getInt64Ty()});
  const auto bound = [&](int shift) {
    return b.broadcast(b.CreateTrunc(b.CreateLShr(parameters[3], shift), b.getInt32Ty()),
                       kCoinGroup);
  };
  const auto as_bits = [&](Value* flags) { return b.CreateBitCast(flags, b.getInt32Ty()); };
  b.loop(b.getInt64(0), parameters[1], kCoinGroup, [&](Value* first) {
    const auto half = [&](int which) {
      Value* pairs =
          words_at(b, b.advance(kWord, parameters[0], b.CreateShl(first, 1)), 0, 2 * kCoinGroup);
      return tempered(b,
                      b.CreateShuffleVector(pairs, llvm::createStrideMask(which, 2, kCoinGroup)));
    };
    Value* high = b.CreateAnd(half(0), 0x1f'ffff);
    Value* below = as_bits(b.CreateICmpSLT(high, bound(32)));
    Value* ties = as_bits(b.CreateICmpEQ(high, bound(32)));
    const Values coins = b.branch(b.CreateIsNotNull(ties), {below}, [&] {
      Value* wins = as_bits(b.CreateICmpULT(half(1), bound(0)));
      return Values{b.CreateOr(below, b.CreateAnd(ties, wins))};
    });
    b.CreateAlignedStore(coins[0], b.advance(ir::DType::U8, parameters[2], b.CreateLShr(first, 3)),
                         llvm::Align(1));
  });
  b.CreateRetVoid();
}

void emit_add_up(jit::VectorBuilder& b) {
  // The sums stay in registers, and a block is a whole number of such strips on every target.
  constexpr int kVectors = 13;
  const Values parameters =
      b.begin_kernel({b.getPtrTy(), b.getPtrTy(), b.getInt64Ty(), b.getPtrTy()});
  const int lanes = b.target().lanes(kWord);
  b.loop(b.getInt64(0), b.getInt64(kBlock), int64_t{kVectors} * lanes, [&](Value* first) {
    Value* strip = b.advance(kWord, parameters[0], first);
    const Values sums = b.loop(
        b.getInt64(0), parameters[2], 1, Values(kVectors, b.constant(kWord, {}, lanes)),
        [&](Value* term, llvm::ArrayRef<Value*> so_far) {
          Value* offset = b.load(kWord, b.advance(kWord, parameters[1], term));
          Value* words = b.advance(kWord, strip, b.CreateZExt(offset, b.getInt64Ty()));
          Values next;
          for (Value* sum : so_far) {
            next.push_back(b.CreateXor(sum, words_at(b, words, std::ssize(next) * lanes, lanes)));
          }
          return next;
        });
    Value* out = b.advance(kWord, parameters[3], first);
    for (int64_t v = 0; v < kVectors; ++v) {
      b.store(kWord, sums[v], b.advance(kWord, out, b.getInt64(v * lanes)));
    }
  });
  b.CreateRetVoid();
}

}  // namespace

Kernels::Kernels(bool flips, jit::KernelBatch& kernels)
    : twist(kernels.add("twist", "twist", emit_twist)),
      store(flips ? kernels.add("flip", "flip", emit_flip)
                  : kernels.add("temper", "temper", emit_temper)),
      add_up(kernels.add("add_up_words", "add_up_words", emit_add_up)) {}

}  // namespace stoker::cpu::random
