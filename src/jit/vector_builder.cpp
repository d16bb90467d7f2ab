// Control flow, memory and operations across lanes. The pointwise ops are in arithmetic.cpp.

#include "jit/vector_builder.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <llvm/IR/Module.h>

#include <bit>
#include <limits>

#include "support/check.h"

namespace stoker::jit {
namespace {

using ir::Combine;
using ir::DType;
using llvm::Value;

DType stored(DType dtype) { return dtype == DType::Bool ? DType::U8 : dtype; }

llvm::Align alignment(DType dtype) { return llvm::Align(ir::byte_size(dtype)); }

Value* to_memory(VectorBuilder& b, DType dtype, Value* x) {
  return b.convert(x, dtype, stored(dtype));
}

Value* from_memory(VectorBuilder& b, DType dtype, Value* x) {
  return b.convert(x, stored(dtype), dtype);
}

/// The shuffle of `x` followed by `y` whose lane `i` comes from `source(i)`.
Value* shuffle(VectorBuilder& b, Value* x, Value* y, int lanes,
               llvm::function_ref<int(int)> source) {
  if (lanes == 1) {
    return b.CreateExtractElement(x, source(0));
  }
  llvm::SmallVector<int, 16> mask;
  for (int i = 0; i < lanes; ++i) {
    mask.push_back(source(i));
  }
  return b.CreateShuffleVector(x, y, mask);
}

}  // namespace

VectorBuilder::VectorBuilder(llvm::Module& module, const Target& target)
    : IRBuilder(module.getContext()), module_(module), target_(target) {}

VectorBuilder::Values VectorBuilder::begin_kernel(llvm::ArrayRef<llvm::Type*> parameters,
                                                  llvm::Type* result) {
  auto* signature =
      llvm::FunctionType::get(result != nullptr ? result : getVoidTy(), parameters, false);
  auto* kernel = llvm::Function::Create(signature, llvm::Function::ExternalLinkage,
                                        module_.getName(), module_);
  kernel->setDoesNotThrow();
  SetInsertPoint(llvm::BasicBlock::Create(Context, "", kernel));
  return Values(llvm::make_pointer_range(kernel->args()));
}

VectorBuilder::Values VectorBuilder::loop(
    Value* begin, Value* end, Value* step, llvm::ArrayRef<Value*> carried,
    llvm::function_ref<Values(Value*, llvm::ArrayRef<Value*>)> body) {
  // Emitted with its test at the bottom, since no pass will rotate it.
  return branch(CreateICmpSLT(begin, end), carried, [&] {
    llvm::BasicBlock* before = BB;
    auto* head = llvm::BasicBlock::Create(Context, "", BB->getParent());
    CreateBr(head);
    SetInsertPoint(head);
    const auto phi = [&](Value* first) {
      llvm::PHINode* node = CreatePHI(first->getType(), 2);
      node->addIncoming(first, before);
      return node;
    };
    llvm::PHINode* index = phi(begin);
    Values current;
    for (Value* first : carried) {
      current.push_back(phi(first));
    }
    Values next = body(index, current);
    STOKER_ASSERT(next.size() == carried.size());
    Value* next_index = CreateNSWAdd(index, step);
    index->addIncoming(next_index, BB);
    for (size_t i = 0; i < next.size(); ++i) {
      llvm::cast<llvm::PHINode>(current[i])->addIncoming(next[i], BB);
    }
    auto* after = llvm::BasicBlock::Create(Context, "", BB->getParent());
    CreateCondBr(CreateICmpSLT(next_index, end), head, after);
    SetInsertPoint(after);
    return next;
  });
}

VectorBuilder::Values VectorBuilder::loop(
    Value* begin, Value* end, int64_t step, llvm::ArrayRef<Value*> carried,
    llvm::function_ref<Values(Value*, llvm::ArrayRef<Value*>)> body) {
  return loop(begin, end, llvm::ConstantInt::get(begin->getType(), step), carried, body);
}

void VectorBuilder::loop(Value* begin, Value* end, int64_t step,
                         llvm::function_ref<void(Value*)> body) {
  loop(begin, end, step, {}, [&](Value* index, llvm::ArrayRef<Value*> /*carried*/) {
    body(index);
    return Values();
  });
}

VectorBuilder::Values VectorBuilder::branch(Value* condition, llvm::ArrayRef<Value*> otherwise,
                                            llvm::function_ref<Values()> body) {
  if (const auto* known = llvm::dyn_cast<llvm::ConstantInt>(condition)) {
    return known->isOne() ? body() : Values(otherwise);
  }
  llvm::BasicBlock* before = BB;
  auto* taken = llvm::BasicBlock::Create(Context, "", BB->getParent());
  auto* after = llvm::BasicBlock::Create(Context, "", BB->getParent());
  CreateCondBr(condition, taken, after);
  SetInsertPoint(taken);
  Values results = body();
  STOKER_ASSERT(results.size() == otherwise.size());
  llvm::BasicBlock* last = BB;
  CreateBr(after);
  after->moveAfter(last);
  SetInsertPoint(after);
  for (size_t i = 0; i < results.size(); ++i) {
    llvm::PHINode* phi = CreatePHI(results[i]->getType(), 2);
    phi->addIncoming(otherwise[i], before);
    phi->addIncoming(results[i], last);
    results[i] = phi;
  }
  return results;
}

void VectorBuilder::branch(Value* condition, llvm::function_ref<void()> body) {
  branch(condition, {}, [&] {
    body();
    return Values();
  });
}

llvm::Type* VectorBuilder::type(DType dtype, int lanes) {
  STOKER_ASSERT(!ir::is_opaque(dtype), ir::name_of(dtype));
  llvm::Type* element = getIntNTy(dtype == DType::Bool ? 1 : 8 * ir::byte_size(dtype));
  if (dtype == DType::F32 || dtype == DType::F64) {
    element = dtype == DType::F32 ? getFloatTy() : getDoubleTy();
  }
  return lanes == 1 ? element : llvm::FixedVectorType::get(element, lanes);
}

int VectorBuilder::lanes_of(const Value* value) {
  const auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(value->getType());
  return vector != nullptr ? static_cast<int>(vector->getNumElements()) : 1;
}

Value* VectorBuilder::constant(DType dtype, ir::Number number, int lanes) {
  llvm::Type* result = type(dtype, lanes);
  if (ir::is_half(dtype)) {
    const auto real = static_cast<float>(number.real);
    return llvm::ConstantInt::get(result,
                                  dtype == DType::F16 ? c10::Half(real).x : c10::BFloat16(real).x);
  }
  if (ir::is_float(dtype)) {
    return llvm::ConstantFP::get(result, number.real);
  }
  return llvm::ConstantInt::getSigned(result, number.integer);
}

Value* VectorBuilder::broadcast(Value* x, int lanes) {
  return lanes_of(x) == lanes ? x : CreateVectorSplat(lanes, x);
}

Value* VectorBuilder::iota(DType dtype, int lanes) {
  llvm::SmallVector<llvm::Constant*, 16> steps;
  for (int i = 0; i < lanes; ++i) {
    steps.push_back(llvm::ConstantInt::get(type(dtype), i));
  }
  return lanes == 1 ? steps[0] : llvm::ConstantVector::get(steps);
}

Value* VectorBuilder::first_lanes(Value* count, int lanes) {
  count = apply(ir::Op::Min, DType::I64, {count, getInt64(lanes)});
  count = apply(ir::Op::Max, DType::I64, {count, getInt64(0)});
  return CreateICmpSLT(iota(DType::I32, lanes), broadcast(CreateTrunc(count, getInt32Ty()), lanes));
}

Value* VectorBuilder::advance(DType dtype, Value* pointer, Value* offset) {
  return CreateGEP(type(stored(dtype)), pointer, offset);
}

Value* VectorBuilder::load(DType dtype, Value* pointer, int lanes, Value* mask) {
  llvm::Type* loaded = type(stored(dtype), lanes);
  llvm::Constant* zero = llvm::Constant::getNullValue(loaded);
  const auto plain = [&] { return Values{CreateAlignedLoad(loaded, pointer, alignment(dtype))}; };
  if (mask == nullptr || lanes == 1) {
    return from_memory(*this, dtype, branch(mask != nullptr ? mask : getTrue(), {zero}, plain)[0]);
  }
  return from_memory(*this, dtype, CreateMaskedLoad(loaded, pointer, alignment(dtype), mask, zero));
}

void VectorBuilder::store(DType dtype, Value* value, Value* pointer, Value* mask) {
  value = to_memory(*this, dtype, value);
  if (mask == nullptr || lanes_of(value) == 1) {
    branch(mask != nullptr ? mask : getTrue(),
           [&] { CreateAlignedStore(value, pointer, alignment(dtype)); });
  } else {
    CreateMaskedStore(value, pointer, alignment(dtype), mask);
  }
}

void VectorBuilder::prefetch(Value* pointer, bool is_needed_soon) {
  CreateIntrinsic(llvm::Intrinsic::prefetch, {getPtrTy()},
                  {pointer, getInt32(0), getInt32(is_needed_soon ? 3 : 2), getInt32(1)});
}

Value* VectorBuilder::load_bits(Value* bits, Value* first, int lanes) {
  Value* word =
      CreateAlignedLoad(getInt64Ty(), CreatePtrAdd(bits, CreateLShr(first, 3)), llvm::Align(1));
  word = CreateLShr(word, CreateAnd(first, 7));
  if (target_.isa == Isa::Avx512 && lanes > 1) {
    return CreateBitCast(CreateTrunc(word, getIntNTy(lanes)), type(DType::Bool, lanes));
  }
  Value* own_bits = CreateShl(constant(DType::I32, {.integer = 1}, lanes), iota(DType::I32, lanes));
  return CreateICmpEQ(CreateAnd(broadcast(CreateTrunc(word, getInt32Ty()), lanes), own_bits),
                      own_bits);
}

Value* VectorBuilder::gather(DType dtype, Value* base, Value* offsets, Value* mask) {
  const int lanes = lanes_of(offsets);
  Value* pointers = advance(dtype, base, offsets);
  if (lanes == 1) {
    return load(dtype, pointers, 1, mask);
  }
  llvm::Type* loaded = type(stored(dtype), lanes);
  return from_memory(*this, dtype,
                     CreateMaskedGather(loaded, pointers, alignment(dtype), mask,
                                        llvm::Constant::getNullValue(loaded)));
}

void VectorBuilder::scatter(DType dtype, Value* value, Value* base, Value* offsets, Value* mask) {
  Value* pointers = advance(dtype, base, offsets);
  if (lanes_of(offsets) == 1) {
    store(dtype, value, pointers, mask);
  } else {
    CreateMaskedScatter(to_memory(*this, dtype, value), pointers, alignment(dtype), mask);
  }
}

Value* VectorBuilder::identity(Combine combine, DType dtype, int lanes) {
  if (combine == Combine::Mul) {
    return constant(dtype, {.real = 1, .integer = 1}, lanes);
  }
  if (combine != Combine::Min && combine != Combine::Max) {
    return constant(dtype, {}, lanes);
  }
  const bool is_unsigned = dtype == DType::Bool || dtype == DType::U8;
  const int64_t largest =
      is_unsigned ? -1 : std::numeric_limits<int64_t>::max() >> (64 - 8 * ir::byte_size(dtype));
  const double infinity = std::numeric_limits<double>::infinity();
  return combine == Combine::Min ? constant(dtype, {infinity, largest}, lanes)
                                 : constant(dtype, {-infinity, ~largest}, lanes);
}

Value* VectorBuilder::combine(Combine combine, DType dtype, Value* a, Value* b) {
  switch (combine) {
    case Combine::Add:
      return apply(ir::Op::Add, dtype, {a, b});
    case Combine::Mul:
      return apply(ir::Op::Mul, dtype, {a, b});
    case Combine::Min:
      return apply(ir::Op::Min, dtype, {a, b});
    case Combine::Max:
      return apply(ir::Op::Max, dtype, {a, b});
    case Combine::Assign:
      break;
  }
  return b;
}

Value* VectorBuilder::reduce(Combine combine, DType dtype, Value* x) {
  for (int lanes = lanes_of(x); lanes > 1; lanes = lanes_of(x)) {
    // An odd count borrows one lane from the identity.
    const int half = (lanes + 1) / 2;
    Value* padding = identity(combine, dtype, lanes);
    x = this->combine(combine, dtype, shuffle(*this, x, padding, half, [](int i) { return i; }),
                      shuffle(*this, x, padding, half, [&](int i) { return half + i; }));
  }
  return x;
}

VectorBuilder::Values VectorBuilder::transpose(llvm::ArrayRef<Value*> rows) {
  const int n = static_cast<int>(rows.size());
  STOKER_ASSERT(std::has_single_bit(rows.size()) && lanes_of(rows[0]) == n);
  // Interleaving is one instruction only within 128 bits, so squares of that width are transposed
  // first, and then change places.
  const int side = std::min(n, static_cast<int>(128 / rows[0]->getType()->getScalarSizeInBits()));
  Values x(rows);
  for (int round = 1; round < side; round *= 2) {
    const Values old = x;
    for (int row = 0; row < n; ++row) {
      const int first = (row / side * side) + (row % side / 2);
      x[row] = shuffle(*this, old[first], old[first + (side / 2)], n, [&](int i) {
        return (i % 2 * n) + (i / side * side) + (row % 2 * side / 2) + (i % side / 2);
      });
    }
  }
  for (int bit = side; bit < n; bit *= 2) {
    const Values old = x;
    for (int row = 0; row < n; ++row) {
      x[row] = shuffle(*this, old[row & ~bit], old[row | bit], n,
                       [&](int i) { return ((i & bit) != 0 ? n : 0) + (i & ~bit) + (row & bit); });
    }
  }
  return x;
}

}  // namespace stoker::jit
