#pragma once

// All that differs between versions of LLVM. No other file tests LLVM's version.

#include <llvm/Config/llvm-config.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/IntrinsicsNVPTX.h>
#include <llvm/IR/Module.h>
#include <llvm/TargetParser/Triple.h>

#include <string>

// What these declare used to come with ObjectLinkingLayer.h.
#if LLVM_VERSION_MAJOR >= 20
#include <llvm/ExecutionEngine/Orc/AbsoluteSymbols.h>
#endif
#if LLVM_VERSION_MAJOR >= 21
#include <llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h>
#endif

namespace stoker::jit {

// `TargetTriple` is how modules and the registry of targets take a triple. `mark_as_gpu_kernel`
// makes a function an entry of PTX, for blocks of at most `threads`. `emit_block_barrier` waits for
// every thread of the block.

#if LLVM_VERSION_MAJOR >= 21

using TargetTriple = llvm::Triple;

inline void mark_as_gpu_kernel(llvm::Function& kernel, int threads) {
  kernel.setCallingConv(llvm::CallingConv::PTX_Kernel);
  kernel.addFnAttr("nvvm.maxntid", std::to_string(threads));
}

inline void emit_block_barrier(llvm::IRBuilder<>& b) {
  b.CreateIntrinsic(llvm::Intrinsic::nvvm_barrier_cta_sync_aligned_all, {}, {b.getInt32(0)});
}

#else

using TargetTriple = std::string;

inline void mark_as_gpu_kernel(llvm::Function& kernel, int threads) {
  kernel.setCallingConv(llvm::CallingConv::PTX_Kernel);
  llvm::LLVMContext& context = kernel.getContext();
  llvm::Constant* count = llvm::ConstantInt::get(llvm::Type::getInt32Ty(context), threads);
  kernel.getParent()
      ->getOrInsertNamedMetadata("nvvm.annotations")
      ->addOperand(llvm::MDNode::get(
          context, {llvm::ValueAsMetadata::get(&kernel), llvm::MDString::get(context, "maxntidx"),
                    llvm::ValueAsMetadata::get(count)}));
}

inline void emit_block_barrier(llvm::IRBuilder<>& b) {
  b.CreateIntrinsic(b.getVoidTy(), llvm::Intrinsic::nvvm_barrier0, {});
}

#endif

}  // namespace stoker::jit
