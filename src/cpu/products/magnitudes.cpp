#include "cpu/products/magnitudes.h"

#include <limits>

#include "cpu/products/addressing.h"
#include "support/check.h"

namespace stoker::cpu::products {
namespace {

using ir::Combine;
using ir::DType;
using llvm::Value;
using Values = jit::VectorBuilder::Values;

struct Arguments {
  Strided matrix;
  int64_t rows;
  int64_t columns;
  Strided peaks;
  Magnitudes result;
};

/// As integers, the bits of absolute values are in the same order, with NaN above infinity.
void emit_magnitudes(jit::VectorBuilder& b, DType dtype, bool stores_peaks) {
  const DType bits = dtype == DType::F64 ? DType::I64 : DType::I32;
  const int lanes = b.target().lanes(dtype);
  const Pointer arguments = begin_with_struct(b);
  const MatrixArgument matrix{arguments + offsetof(Arguments, matrix)};
  const Index rows = (arguments + offsetof(Arguments, rows)).index();
  const Index columns = (arguments + offsetof(Arguments, columns)).index();
  const Index whole = columns / lanes * lanes;
  const MatrixArgument peaks{arguments + offsetof(Arguments, peaks)};

  Value* infinity = b.constant(dtype, {.real = std::numeric_limits<double>::infinity()});
  const auto store = [&](Value* extreme, const Pointer& place) {
    Value* number = b.combine(Combine::Min, bits, extreme, b.bitcast(infinity, bits));
    b.store(DType::F64, b.convert(b.bitcast(number, dtype), dtype, DType::F64), place);
  };
  const auto scan_row = [&](Value* i, llvm::ArrayRef<Value*> above) {
    const Pointer row = matrix.data() + (matrix.row() * i);
    const auto scan = [&](Value* j, llvm::ArrayRef<Value*> so_far, Value* mask) {
      Value* x = b.load(dtype, b.advance(dtype, row, j), lanes, mask);
      Value* size = b.bitcast(b.apply(ir::Op::Abs, dtype, {x}), bits);
      Value* least = b.combine(Combine::Min, bits, so_far[0], size);
      return Values{mask != nullptr ? b.CreateSelect(mask, least, so_far[0]) : least,
                    b.combine(Combine::Max, bits, so_far[1], size)};
    };
    Values within = b.loop(rows.with(0), whole, lanes, {above[0], b.constant(bits, {}, lanes)},
                           [&](Value* j, auto so_far) { return scan(j, so_far, nullptr); });
    within = b.branch(whole < columns, within,
                      [&] { return scan(whole, within, b.first_lanes(columns - whole, lanes)); });
    if (stores_peaks) {
      store(b.reduce(Combine::Max, bits, within[1]), peaks.data() + (peaks.row() * i));
    }
    return Values{within[0], b.combine(Combine::Max, bits, above[1], within[1])};
  };
  const Values extremes =
      b.loop(rows.with(0), rows, 1,
             {b.identity(Combine::Min, bits, lanes), b.constant(bits, {}, lanes)}, scan_row);

  const Pointer result = arguments + offsetof(Arguments, result);
  store(b.reduce(Combine::Min, bits, extremes[0]), result + offsetof(Magnitudes, least));
  store(b.reduce(Combine::Max, bits, extremes[1]), result + offsetof(Magnitudes, greatest));
  b.CreateRetVoid();
}

}  // namespace

MagnitudeKernel::MagnitudeKernel(DType dtype, jit::KernelBatch& kernels) {
  for (const bool stores_peaks : {false, true}) {
    const std::string name = concat(stores_peaks ? "peaks_" : "magnitudes_", ir::name_of(dtype));
    (stores_peaks ? with_peaks_ : kernel_) = kernels.add(
        name, name, [=](jit::VectorBuilder& b) { emit_magnitudes(b, dtype, stores_peaks); });
  }
}

Magnitudes MagnitudeKernel::operator()(const Strided& matrix, int64_t rows, int64_t columns,
                                       double* peaks) const {
  Arguments arguments{
      matrix, rows, columns, {reinterpret_cast<std::byte*>(peaks), sizeof(double), 0}, {}};
  (peaks != nullptr ? with_peaks_ : kernel_).as<void(Arguments*)>()(&arguments);
  return arguments.result;
}

}  // namespace stoker::cpu::products
