// A kernel is a nest of loops whose last one runs on whole vectors, and then on masked ones. Each
// instruction is hoisted as far as it can be: once for the call, once for a row, or once for a
// vector.

#include "cpu/kernels/loop_kernel.h"

#include <llvm/Analysis/VectorUtils.h>

#include <algorithm>
#include <functional>
#include <ranges>

#include "cpu/kernels/transpose_kernel.h"
#include "ir/number.h"
#include "jit/vector_builder.h"
#include "loops/describe.h"
#include "loops/transpose.h"
#include "runtime/combine.h"

namespace stoker::cpu {
namespace {

using ir::Combine;
using ir::DType;
using llvm::Value;
using Kind = loops::Instruction::Kind;
using Mode = loops::Access::Mode;
using Values = jit::VectorBuilder::Values;

constexpr int64_t kRowsAhead = 8;
constexpr int64_t kBytesAhead = 3072;
constexpr int64_t kLineBytes = 64;

/// Any other stride is an argument.
bool is_built_in(ir::Size stride) { return stride == 0 || stride == 1; }

/// Whether the loop goes once over memory that is seldom in the cache, as an optimizer's update in
/// place does, or the clearing of a gradient. Hardware prefetchers start afresh at every page, so
/// its kernel prefetches too. That would slow the loops whose operands are in the cache.
bool sweeps_memory(const loops::Step& step) {
  const auto is_updated = [&](const loops::Access& read) {
    return std::ranges::any_of(step.accesses, [&](const loops::Access& access) {
      return access.writes() && access.buffer == read.buffer;
    });
  };
  auto reads = step.accesses | std::views::filter(std::not_fn(&loops::Access::writes));
  return step.rank() == 1 && (reads.empty() || std::ranges::any_of(reads, is_updated));
}

/// Says where a kernel finds the numbers that are not part of it. The key, the arguments and the
/// code are all derived from this.
struct Signature {
  /// For each access: the first one with the same strides, and where its own arguments start.
  struct Entry {
    int32_t leader;
    int32_t strides;
    int32_t index;
  };
  c10::SmallVector<Entry, 8> entries;
  /// The constants come last, in order.
  int32_t constants = 0;
  /// Its arguments, without the code.
  LoopKernel loop;

  explicit Signature(const loops::Step& step) {
    const auto next = [&] { return static_cast<int32_t>(loop.arguments.size()); };
    for (const loops::Access& access : step.accesses) {
      const loops::IndexMap& map = access.map;
      const auto leader =
          std::ranges::find(step.accesses, map.strides,
                            [](const loops::Access& a) -> auto& { return a.map.strides; });
      Entry entry{static_cast<int32_t>(leader - step.accesses.begin()), next(), 0};
      if (&*leader == &access) {
        for (const ir::Size stride : map.strides) {
          loop.add_argument(stride);
        }
      }
      entry.index = next();
      if (map.is_indirect()) {
        loop.add_argument(map.index_stride);
        loop.add_argument(map.index_count - 1);
      }
      entries.push_back(entry);
    }
    constants = next();
    for (const loops::Instruction& instruction : step.loop()->body) {
      if (instruction.kind == Kind::Constant) {
        loop.arguments.push_back(
            static_cast<int64_t>(ir::to_bits(instruction.dtype, instruction.number)));
      }
    }
  }
};

std::string key_of(const loops::Step& step, const Signature& signature) {
  std::string key = "loop";
  const auto put = [&](auto... fields) {
    for (const auto field : {static_cast<int16_t>(fields)...}) {
      key.append(reinterpret_cast<const char*>(&field), sizeof field);
    }
  };
  put(step.rank(), step.accesses.size(), step.has_window(), sweeps_memory(step));
  for (size_t i = 0; i < step.accesses.size(); ++i) {
    const loops::Access& a = step.accesses[i];
    put(a.dtype, a.mode, a.combine, a.value, a.map.index, signature.entries[i].leader);
    for (const ir::Size stride : a.map.strides) {
      put(is_built_in(stride) ? stride.at({}) : 2);
    }
  }
  for (const loops::Instruction& i : step.loop()->body) {
    put(i.kind, i.dtype, i.op, i.operands[0], i.operands[1], i.operands[2], i.access);
  }
  return key;
}

class LoopEmitter {
 public:
  LoopEmitter(const loops::Step& step, jit::VectorBuilder& builder)
      : b_(builder),
        step_(step),
        body_(step.loop()->body),
        signature_(step),
        scalars_(body_.size()),
        vectors_(body_.size()) {}

  void emit() {
    const Values parameters = b_.begin_kernel({b_.getPtrTy(), b_.getPtrTy(), b_.getPtrTy()});
    arguments_ = parameters[2];
    find_levels();
    for (int axis = 0; axis < step_.rank(); ++axis) {
      extents_.push_back(load_word(parameters[1], axis));
    }
    for (size_t i = 0; i < step_.accesses.size(); ++i) {
      prepare_access(i, parameters[0]);
    }
    emit_scalars(Level::Call);
    if (step_.rank() == 0) {
      emit_scalar_writes();
    } else {
      emit_axis(step_.has_window() ? 1 : 0, Values(step_.accesses.size(), b_.getInt64(0)));
    }
    b_.CreateRetVoid();
  }

 private:
  /// How often a value changes.
  enum class Level : uint8_t { Call, Row, Lane };

  struct Stream {
    Value* base = nullptr;
    Values strides;
    Value* index_stride = nullptr;
    Value* last_index = nullptr;
    /// The start of the current row, moved by the index unless that changes along the row.
    Value* row = nullptr;
    Value* later_row = nullptr;
  };

  /// The points of the last axis that one vector covers. A partial one has a count and a mask.
  struct Span {
    Value* first;
    Value* count = nullptr;
    Value* mask = nullptr;
  };

  Level level_of(loops::Register r) const {
    return r == loops::kNoRegister ? Level::Call : levels_[r];
  }
  bool has_lane_index(const loops::Access& a) const { return level_of(a.map.index) == Level::Lane; }

  Level level_of(const loops::IndexMap& map) const {
    if (!map.strides.empty() && map.strides.back() != 0) {
      return Level::Lane;
    }
    const bool moves = std::ranges::any_of(map.strides, [](ir::Size s) { return s != 0; });
    return std::max(moves ? Level::Row : Level::Call, level_of(map.index));
  }

  void find_levels() {
    bool has_f64 = false;
    bool has_f32 = false;
    for (const loops::Instruction& instruction : body_) {
      Level level =
          instruction.access < 0 ? Level::Call : level_of(step_.accesses[instruction.access].map);
      for (const loops::Register operand : instruction.operands) {
        level = std::max(level, level_of(operand));
      }
      levels_.push_back(level);
      has_f64 |= level == Level::Lane && instruction.dtype == DType::F64;
      has_f32 |= level == Level::Lane && instruction.dtype == DType::F32;
    }
    width_ = b_.target().lanes(has_f64 && !has_f32 ? DType::F64 : DType::F32);
  }

  Value* load_word(Value* array, int position) {
    return b_.load(DType::I64, b_.advance(DType::I64, array, b_.getInt64(position)));
  }

  void prepare_access(size_t i, Value* pointers) {
    const loops::IndexMap& map = step_.accesses[i].map;
    const Signature::Entry& entry = signature_.entries[i];
    Stream stream;
    stream.base = b_.CreateLoad(b_.getPtrTy(), b_.CreateConstGEP1_64(b_.getPtrTy(), pointers, i));
    stream.row = stream.base;
    for (int axis = 0; axis < step_.rank(); ++axis) {
      const ir::Size stride = map.strides[axis];
      stream.strides.push_back(
          is_built_in(stride)
              ? b_.getInt64(stride.at({}))
              : load_word(arguments_, signature_.entries[entry.leader].strides + axis));
    }
    if (map.is_indirect()) {
      stream.index_stride = load_word(arguments_, entry.index);
      stream.last_index = step_.has_window() && step_.accesses[i].writes()
                              ? b_.CreateSub(extents_[0], b_.getInt64(1))
                              : load_word(arguments_, entry.index + 1);
    }
    streams_.push_back(std::move(stream));
  }

  /// The elements by which `index` moves access `i`.
  Value* indexed(size_t i, Value* index) {
    const Stream& stream = streams_[i];
    const auto wide = [&](Value* x) {
      return b_.broadcast(x, jit::VectorBuilder::lanes_of(index));
    };
    index = b_.apply(ir::Op::Min, DType::I64, {index, wide(stream.last_index)});
    index = b_.apply(ir::Op::Max, DType::I64, {index, wide(b_.getInt64(0))});
    return b_.CreateMul(index, wide(stream.index_stride));
  }

  Value* row_of(size_t i) {
    const loops::Access& access = step_.accesses[i];
    return access.map.is_indirect() && !has_lane_index(access)
               ? b_.advance(access.dtype, streams_[i].row, indexed(i, scalars_[access.map.index]))
               : streams_[i].row;
  }

  Value* compute(const loops::Instruction& instruction,
                 llvm::function_ref<Value*(loops::Register)> value_of) {
    Values operands;
    DType dtype = instruction.dtype;
    for (const loops::Register operand : instruction.operands) {
      if (operand != loops::kNoRegister) {
        operands.push_back(value_of(operand));
        dtype = body_[operand].dtype;
      }
    }
    if (instruction.op == ir::Op::Convert) {
      return b_.convert(operands[0], dtype, instruction.dtype);
    }
    return instruction.op == ir::Op::Bitcast ? b_.bitcast(operands[0], instruction.dtype)
                                             : b_.apply(instruction.op, dtype, operands);
  }

  Value* as_position(Value* pointer) { return b_.CreatePtrToInt(pointer, b_.getInt64Ty()); }

  Value* bits_at(const loops::Instruction& instruction, Value* first, int lanes) {
    return b_.load_bits(b_.CreateIntToPtr(scalars_[instruction.operands[0]], b_.getPtrTy()),
                        as_position(first), lanes);
  }

  Value* emit_scalar(const loops::Instruction& instruction) {
    switch (instruction.kind) {
      case Kind::Constant:
        return b_.load(instruction.dtype,
                       b_.advance(DType::I64, arguments_, b_.getInt64(signature_.constants++)));
      case Kind::Load:
        return b_.load(instruction.dtype, row_of(instruction.access));
      case Kind::Position:
      case Kind::Address:
        return as_position(row_of(instruction.access));
      case Kind::Bit:
        return bits_at(instruction, row_of(instruction.access), 1);
      case Kind::Compute:
        break;
    }
    return compute(instruction, [&](loops::Register r) { return scalars_[r]; });
  }

  void emit_scalars(Level level) {
    for (size_t r = 0; r < body_.size(); ++r) {
      if (levels_[r] == level) {
        scalars_[r] = emit_scalar(body_[r]);
      }
    }
  }

  void write_scalar(const loops::Access& access, Value* pointer, Value* value, bool combines) {
    if (combines) {
      value = b_.combine(access.combine, access.dtype, b_.load(access.dtype, pointer), value);
    }
    b_.store(access.dtype, value, pointer);
  }

  void emit_scalar_writes() {
    for (size_t i = 0; i < step_.accesses.size(); ++i) {
      if (const loops::Access& access = step_.accesses[i]; access.writes()) {
        write_scalar(access, row_of(i), scalars_[access.value], access.mode == Mode::Scatter);
      }
    }
  }

  Values moved(const Values& offsets, int axis, Value* coordinate) {
    Values result = offsets;
    for (size_t i = 0; i < streams_.size(); ++i) {
      if (step_.accesses[i].map.strides[axis] != 0) {
        result[i] = b_.CreateAdd(offsets[i], b_.CreateMul(coordinate, streams_[i].strides[axis]));
      }
    }
    return result;
  }

  void emit_axis(int axis, const Values& offsets) {
    if (axis == step_.rank() - 1) {
      enter_row(offsets);
      if (!step_.has_window()) {
        return emit_row();
      }
      Value* index = scalars_[step_.accesses.back().map.index];
      return b_.branch(b_.CreateICmpULT(index, extents_[0]), [&] { emit_row(); });
    }
    b_.loop(b_.getInt64(0), extents_[axis], 1, [&](Value* coordinate) {
      if (axis == step_.rank() - 2 && !step_.has_window()) {
        prefetch_later_row(offsets, coordinate);
      }
      emit_axis(axis + 1, moved(offsets, axis, coordinate));
    });
  }

  void enter_row(const Values& offsets) {
    for (size_t i = 0; i < streams_.size(); ++i) {
      streams_[i].row = b_.advance(step_.accesses[i].dtype, streams_[i].base, offsets[i]);
    }
    emit_scalars(Level::Row);
    for (size_t i = 0; i < streams_.size(); ++i) {
      streams_[i].row = row_of(i);
    }
  }

  /// No hardware prefetcher can predict which row an index picks, so the kernel prefetches a later
  /// one itself.
  void prefetch_later_row(const Values& offsets, Value* coordinate) {
    const auto picks_rows = [&](const loops::Access& access) {
      return level_of(access.map.index) == Level::Row && access.map.strides.back() == 1;
    };
    if (std::ranges::none_of(step_.accesses, picks_rows)) {
      return;
    }
    const int axis = step_.rank() - 2;
    Value* later = b_.CreateAdd(coordinate, b_.getInt64(kRowsAhead));
    later = b_.CreateSelect(b_.CreateICmpSLT(later, extents_[axis]), later, coordinate);
    enter_row(moved(offsets, axis, later));
    for (size_t i = 0; i < streams_.size(); ++i) {
      streams_[i].later_row = picks_rows(step_.accesses[i]) ? streams_[i].row : nullptr;
    }
  }

  void prefetch(const Span& span) {
    const bool sweeps = span.mask == nullptr && sweeps_memory(step_);
    // A sweep that reads writes where it has just read.
    const bool only_writes = std::ranges::all_of(step_.accesses, &loops::Access::writes);
    for (size_t i = 0; i < streams_.size(); ++i) {
      const loops::Access& access = step_.accesses[i];
      if (Value* row = streams_[i].later_row) {
        b_.prefetch(b_.advance(access.dtype, row, span.first));
      } else if (sweeps && access.writes() == only_writes && is_contiguous(access)) {
        Value* here = b_.advance(access.dtype, streams_[i].row, span.first);
        for (int64_t at = 0; at < lanes_ * ir::byte_size(access.dtype); at += kLineBytes) {
          b_.prefetch(b_.CreatePtrAdd(here, b_.getInt64(kBytesAhead + at)));
        }
      }
    }
  }

  static bool is_contiguous(const loops::Access& access) {
    return access.buffer != loops::kNoBuffer && !access.map.is_indirect() &&
           access.map.strides.back() == 1;
  }

  static bool reduces_row(const loops::Access& access) {
    return access.mode == Mode::Reduce && access.map.strides.back() == 0;
  }

  /// Two vectors at a time hide each other's latency: on a Zen core, a quarter of the time of a
  /// sigmoid. A large body has enough independent work, and lanes moved one by one gain nothing.
  bool runs_in_pairs() const {
    constexpr int kLargeBody = 80;
    return loops::cost_of(*step_.loop()) < kLargeBody && scattered_accesses() == 0;
  }

  int64_t scattered_accesses() const {
    return std::ranges::count_if(step_.accesses, [&](const loops::Access& a) {
      return !is_built_in(a.map.strides.back()) || has_lane_index(a);
    });
  }

  void emit_row() {
    Values totals;
    for (const loops::Access& access : step_.accesses) {
      if (reduces_row(access)) {
        totals.push_back(b_.identity(
            access.combine, runtime::accumulator_of(access.combine, access.dtype), width_));
      }
    }

    lanes_ = runs_in_pairs() ? 2 * width_ : width_;
    Value* whole = b_.CreateAnd(extents_.back(), b_.getInt64(-lanes_));
    totals = b_.loop(b_.getInt64(0), whole, lanes_, totals,
                     [&](Value* first, llvm::ArrayRef<Value*> carried) {
                       return emit_vector({first}, carried);
                     });
    lanes_ = width_;
    totals = b_.loop(
        whole, extents_.back(), lanes_, totals, [&](Value* first, llvm::ArrayRef<Value*> carried) {
          Value* left = b_.CreateSub(extents_.back(), first);
          Value* count = b_.apply(ir::Op::Min, DType::I64, {left, b_.getInt64(lanes_)});
          return emit_vector({first, count, b_.first_lanes(count, lanes_)}, carried);
        });

    const auto* total = totals.begin();
    for (size_t i = 0; i < streams_.size(); ++i) {
      if (const loops::Access& access = step_.accesses[i]; reduces_row(access)) {
        const DType wide = runtime::accumulator_of(access.combine, access.dtype);
        Value* result = b_.convert(b_.reduce(access.combine, wide, *total++), wide, access.dtype);
        write_scalar(access, streams_[i].row, result, accumulates(access));
      }
    }
  }

  /// Returns the accumulators of the row.
  Values emit_vector(const Span& span, llvm::ArrayRef<Value*> carried) {
    prefetch(span);
    for (size_t r = 0; r < body_.size(); ++r) {
      if (levels_[r] == Level::Lane) {
        vectors_[r] = emit_lanes(body_[r], span);
      }
    }
    Values totals;
    for (size_t i = 0; i < streams_.size(); ++i) {
      const loops::Access& access = step_.accesses[i];
      if (reduces_row(access)) {
        totals.push_back(add_to_total(access, carried[totals.size()], span));
      } else if (access.writes()) {
        write_vector(i, span);
      }
    }
    return totals;
  }

  Value* vector_of(loops::Register r) {
    return levels_[r] == Level::Lane ? vectors_[r] : b_.broadcast(scalars_[r], lanes_);
  }

  Value* emit_lanes(const loops::Instruction& instruction, const Span& span) {
    if (instruction.kind == Kind::Compute) {
      return compute(instruction, [&](loops::Register r) { return vector_of(r); });
    }
    const size_t i = instruction.access;
    if (instruction.kind == Kind::Load) {
      return load_vector(i, span);
    }
    if (instruction.kind == Kind::Bit) {
      return is_contiguous(i) ? bits_at(instruction, pointer_at(i, span.first), lanes_)
                              : by_lane(DType::Bool, [&](int lane) {
                                  return bits_at(instruction, lane_pointer(i, span, lane), 1);
                                });
    }
    if (has_lane_index(step_.accesses[i])) {
      return by_lane(DType::I64,
                     [&](int lane) { return as_position(lane_pointer(i, span, lane)); });
    }
    return b_.CreateAdd(b_.broadcast(as_position(pointer_at(i, span.first)), lanes_),
                        b_.CreateMul(b_.iota(DType::I64, lanes_),
                                     b_.broadcast(streams_[i].strides.back(), lanes_)));
  }

  bool is_contiguous(size_t i) const {
    return step_.accesses[i].map.strides.back() == 1 && !has_lane_index(step_.accesses[i]);
  }

  /// Where the target has no mask for the dtype, LLVM would branch on every lane.
  bool moves_whole_vector(size_t i, const Span& span) const {
    const jit::Isa isa = b_.target().isa;
    const bool has_mask = isa == jit::Isa::Avx512 ||
                          (isa == jit::Isa::Avx2 && ir::byte_size(step_.accesses[i].dtype) >= 4);
    return is_contiguous(i) && (span.mask == nullptr || has_mask);
  }

  Value* pointer_at(size_t i, Value* coordinate) {
    return b_.advance(step_.accesses[i].dtype, streams_[i].row,
                      b_.CreateMul(coordinate, streams_[i].strides.back()));
  }

  Value* lane_pointer(size_t i, const Span& span, Value* lane) {
    const loops::Access& access = step_.accesses[i];
    Value* pointer = b_.advance(access.dtype, pointer_at(i, span.first),
                                b_.CreateMul(lane, streams_[i].strides.back()));
    if (!has_lane_index(access)) {
      return pointer;
    }
    Value* index = b_.CreateExtractElement(vectors_[access.map.index], lane);
    return b_.advance(access.dtype, pointer, indexed(i, index));
  }

  /// A lane beyond a partial vector uses the address of the first, so that it needs no branch.
  Value* lane_pointer(size_t i, const Span& span, int lane) {
    Value* position = b_.getInt64(lane);
    if (span.count != nullptr && lane > 0) {
      position = b_.CreateSelect(b_.CreateICmpSLT(position, span.count), position, b_.getInt64(0));
    }
    return lane_pointer(i, span, position);
  }

  Value* by_lane(DType dtype, llvm::function_ref<Value*(int)> element) {
    Value* vector = llvm::PoisonValue::get(b_.type(dtype, lanes_));
    for (int lane = 0; lane < lanes_; ++lane) {
      vector = b_.CreateInsertElement(vector, element(lane), lane);
    }
    return vector;
  }

  static DType in_memory(DType dtype) { return dtype == DType::Bool ? DType::U8 : dtype; }

  /// Separate loads are faster than a gather instruction on AMD's cores, but LLVM takes far longer
  /// to compile them, most of all in a partial vector and where they are many.
  bool gathers(DType dtype, const Span& span) const {
    constexpr int64_t kMany = 12;
    const jit::Isa isa = b_.target().isa;
    const bool is_many = scattered_accesses() > kMany;
    return ir::byte_size(dtype) >= 4 &&
           ((isa == jit::Isa::Avx512 && (is_many || span.mask != nullptr)) ||
            (isa == jit::Isa::Avx2 && is_many));
  }

  Value* gather_vector(size_t i, const Span& span) {
    const loops::Access& access = step_.accesses[i];
    Value* offsets =
        b_.CreateMul(b_.iota(DType::I64, lanes_), b_.broadcast(streams_[i].strides.back(), lanes_));
    if (has_lane_index(access)) {
      offsets = b_.CreateAdd(offsets, indexed(i, vectors_[access.map.index]));
    }
    return b_.gather(access.dtype, pointer_at(i, span.first), offsets, span.mask);
  }

  Value* load_vector(size_t i, const Span& span) {
    const DType dtype = step_.accesses[i].dtype;
    if (moves_whole_vector(i, span)) {
      return b_.load(dtype, pointer_at(i, span.first), lanes_, span.mask);
    }
    if (gathers(dtype, span)) {
      return gather_vector(i, span);
    }
    const DType plain = in_memory(dtype);
    return b_.convert(
        by_lane(plain, [&](int lane) { return b_.load(plain, lane_pointer(i, span, lane)); }),
        plain, dtype);
  }

  Value* add_to_total(const loops::Access& access, Value* total, const Span& span) {
    Value* value = vector_of(access.value);
    if (span.mask != nullptr) {
      value = b_.CreateSelect(span.mask, value, b_.identity(access.combine, access.dtype, lanes_));
    }
    if (lanes_ > width_) {
      const auto half = [&](int first) {
        return b_.CreateShuffleVector(value, llvm::createSequentialMask(first, width_, 0));
      };
      value = b_.combine(access.combine, access.dtype, half(0), half(width_));
    }
    const DType wide = runtime::accumulator_of(access.combine, access.dtype);
    return b_.combine(access.combine, wide, total, b_.convert(value, access.dtype, wide));
  }

  void store_vector(DType dtype, Value* value, Value* pointer, const Span& span) {
    if (span.mask == nullptr || b_.target().has_cheap_masks) {
      return b_.store(dtype, value, pointer, span.mask);
    }
    Value* is_whole = b_.CreateICmpEQ(span.count, b_.getInt64(lanes_));
    b_.branch(is_whole, [&] { b_.store(dtype, value, pointer); });
    b_.branch(b_.CreateNot(is_whole), [&] { b_.store(dtype, value, pointer, span.mask); });
  }

  void write_vector(size_t i, const Span& span) {
    const loops::Access& access = step_.accesses[i];
    const bool combines = access.mode != Mode::Write && access.combine != Combine::Assign;
    Value* value = vector_of(access.value);
    if (access.mode == Mode::Scatter &&
        (has_lane_index(access) || access.map.strides.back() == 0)) {
      // Lanes may have the same address, so they are stored one at a time.
      b_.loop(b_.getInt64(0), span.count != nullptr ? span.count : b_.getInt64(lanes_), 1,
              [&](Value* lane) {
                write_scalar(access, lane_pointer(i, span, lane),
                             b_.CreateExtractElement(value, lane), combines);
              });
      return;
    }
    if (combines) {
      value = b_.combine(access.combine, access.dtype, load_vector(i, span), value);
    }
    if (moves_whole_vector(i, span)) {
      return store_vector(access.dtype, value, pointer_at(i, span.first), span);
    }
    // The first lane goes last, over whatever the lanes beyond a partial vector left there.
    const DType plain = in_memory(access.dtype);
    value = b_.convert(value, access.dtype, plain);
    for (int lane = lanes_ - 1; lane >= 0; --lane) {
      b_.store(plain, b_.CreateExtractElement(value, lane), lane_pointer(i, span, lane));
    }
  }

  jit::VectorBuilder& b_;
  const loops::Step& step_;
  const std::vector<loops::Instruction>& body_;
  Signature signature_;
  Value* arguments_ = nullptr;
  /// Of one register, and of the code being emitted.
  int width_ = 1;
  int lanes_ = 1;
  Values extents_;
  std::vector<Stream> streams_;
  std::vector<Level> levels_;
  std::vector<Value*> scalars_;
  std::vector<Value*> vectors_;
};

}  // namespace

bool accumulates(const loops::Access& access) {
  const ir::Sizes& strides = access.map.strides;
  return access.mode == Mode::Reduce && std::count(strides.begin(), strides.end() - 1, 0) > 0;
}

LoopKernel add_loop_kernel(const loops::Step& step, jit::KernelBatch& kernels) {
  if (const std::optional<int> axis = transposed_axis(step)) {
    return add_transpose_kernel(step, *axis, kernels);
  }
  Signature signature(step);
  signature.loop.kernel =
      kernels.add(key_of(step, signature), name_of_loop(step),
                  [&step](jit::VectorBuilder& b) { LoopEmitter(step, b).emit(); });
  return std::move(signature.loop);
}

}  // namespace stoker::cpu
