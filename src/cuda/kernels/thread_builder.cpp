#include "cuda/kernels/thread_builder.h"

#include <llvm/IR/IntrinsicsNVPTX.h>

#include "cuda/kernels/limits.h"
#include "jit/llvm_version.h"

namespace stoker::cuda {
namespace {

// NVPTX's address spaces.
constexpr unsigned kGlobalSpace = 1;
constexpr unsigned kSharedSpace = 3;

}  // namespace

ThreadBuilder::ThreadBuilder(jit::VectorBuilder& builder, int words, int threads)
    : b_(builder),
      is_emulated_(builder.target().isa != jit::Isa::Ptx),
      threads_(threads),
      shared_(kMostReductions + 1) {
  llvm::Type* pointer = b_.getPtrTy();
  llvm::Type* word = b_.getInt32Ty();
  if (is_emulated_) {
    const auto given = b_.begin_kernel({pointer, word, word, pointer, pointer});
    std::tie(arguments_, thread_, block_, block_memory_, yield_) =
        std::tie(given[0], given[1], given[2], given[3], given[4]);
    return;
  }
  arguments_ = b_.begin_kernel({pointer})[0];
  llvm::Function& kernel = *b_.GetInsertBlock()->getParent();
  kernel.addParamAttr(
      0, llvm::Attribute::getWithByValType(b_.getContext(), llvm::ArrayType::get(word, words)));
  kernel.addParamAttr(0, llvm::Attribute::getWithAlignment(b_.getContext(), llvm::Align(8)));
  jit::mark_as_gpu_kernel(kernel, threads);
  thread_ = b_.CreateIntrinsic(word, llvm::Intrinsic::nvvm_read_ptx_sreg_tid_x, {});
  block_ = b_.CreateIntrinsic(word, llvm::Intrinsic::nvvm_read_ptx_sreg_ctaid_x, {});
}

llvm::Value* ThreadBuilder::argument(ir::DType dtype, Value* base, int word) {
  Value* first = b_.advance(ir::DType::I32, arguments_, base);
  return b_.load(dtype, b_.advance(ir::DType::I32, first, b_.getInt32(word)));
}

llvm::Value* ThreadBuilder::pointer(Value* address) {
  return b_.CreateIntToPtr(address, b_.getPtrTy(is_emulated_ ? 0 : kGlobalSpace));
}

llvm::Value* ThreadBuilder::shared_memory(int part) {
  if (is_emulated_) {
    return b_.advance(ir::DType::I64, block_memory_, b_.getInt32(part * threads_));
  }
  if (shared_[part] == nullptr) {
    auto* type = llvm::ArrayType::get(b_.getInt64Ty(), threads_);
    // NOLINTNEXTLINE(cppcoreguidelines-owning-memory): the module owns it.
    shared_[part] =
        new llvm::GlobalVariable(*b_.GetInsertBlock()->getModule(), type, /*isConstant=*/false,
                                 llvm::GlobalValue::InternalLinkage, llvm::UndefValue::get(type),
                                 "partial_results_" + llvm::Twine(part), nullptr,
                                 llvm::GlobalValue::NotThreadLocal, kSharedSpace);
  }
  return shared_[part];
}

void ThreadBuilder::barrier() {
  if (is_emulated_) {
    b_.CreateCall(llvm::FunctionType::get(b_.getVoidTy(), false), yield_);
  } else {
    jit::emit_block_barrier(b_);
  }
}

llvm::Value* ThreadBuilder::exchange_word(Value* word, Value* bits) {
  if (!is_emulated_) {
    return b_.CreateIntrinsic(llvm::Intrinsic::nvvm_shfl_sync_bfly_i32, {},
                              {b_.getInt32(~0U), word, bits, b_.getInt32(kWarp - 1)});
  }
  const auto slot = [&](Value* thread) {
    return b_.advance(ir::DType::I32, shared_memory(kMostReductions), thread);
  };
  b_.store(ir::DType::I32, word, slot(thread_));
  barrier();
  Value* other =
      b_.load(ir::DType::I32, slot(b_.CreateXor(thread_, b_.CreateAnd(bits, kWarp - 1))));
  barrier();
  return other;
}

llvm::Value* ThreadBuilder::exchange(Value* x, Value* bits) {
  const unsigned width = x->getType()->getPrimitiveSizeInBits();
  Value* whole = b_.CreateBitCast(x, b_.getIntNTy(width));
  const auto word_at = [&](int shift) {
    Value* word = b_.CreateZExtOrTrunc(b_.CreateLShr(whole, shift), b_.getInt32Ty());
    return b_.CreateShl(b_.CreateZExtOrTrunc(exchange_word(word, bits), whole->getType()), shift);
  };
  Value* low = word_at(0);
  return b_.CreateBitCast(width > 32 ? b_.CreateOr(low, word_at(32)) : low, x->getType());
}

}  // namespace stoker::cuda
