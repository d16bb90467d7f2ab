#include "cpu/run/routines.h"

#include <algorithm>
#include <memory>

#include "cpu/products/native_call.h"
#include "cpu/random/draw.h"
#include "ir/symbols.h"
#include "runtime/aten_call.h"
#include "runtime/combine.h"
#include "runtime/failure.h"

namespace stoker::cpu {

namespace {

using Function = loops::Routine::Function;

Function scan_of(const ir::Type& from, const ir::Type& to, const ir::Along& along) {
  return [=](std::span<void* const> pointers) {
    runtime::scan(along, from, pointers[0], to, pointers[1]);
    return loops::Failure();
  };
}

/// The native routine for some values of the symbols.
Function native_at(ir::CallSpec spec, std::vector<ir::Type> operands, ir::SymbolValues values,
                   jit::KernelBatch& kernels) {
  const auto evaluate = [&](ir::Size size) { return ir::Size(size.at(values)); };
  ir::map_sizes(spec, evaluate);
  for (ir::Type& type : operands) {
    ir::map_sizes(type, evaluate);
  }
  return [run = products::native_call(spec, operands, kernels)](std::span<void* const> pointers) {
    run(pointers);
    return loops::Failure();
  };
}

}  // namespace

loops::Routine Routines::scan(const ir::Type& from, const ir::Type& to, const ir::Along& along) {
  return {.kind = loops::Routine::Kind::Scan, .name = "scan", .bind = [=](ir::SymbolValues values) {
            return scan_of(ir::specialized(from, values), ir::specialized(to, values), along);
          }};
}

loops::Routine Routines::check(const ir::Node& check) {
  return {loops::Routine::Kind::Check, "check", [&check](std::span<void* const> pointers) {
            return *static_cast<const bool*>(pointers[0])
                       ? loops::Failure()
                       : runtime::failure_at(check, check.get<ir::Message>().text);
          }};
}

loops::Routine Routines::call(const ir::Node& call, const std::vector<ir::Type>& operand_types) {
  if (const auto draw = random::Draw::of(call.call(), operand_types, kernels_)) {
    return {.kind = loops::Routine::Kind::Native, .name = call.call().name, .draw = *draw};
  }
  if (products::is_native(call.call())) {
    return native(call, operand_types);
  }
  const auto aten =
      std::make_shared<const runtime::AtenCall>(call.get<ir::CallRef>(), operand_types);
  return {
      loops::Routine::Kind::Call, call.call().name, [&call, aten](std::span<void* const> pointers) {
        const size_t count = call.operands.size();
        const loops::Failure failure = aten->run(pointers.first(count), pointers.subspan(count));
        return failure ? runtime::failure_at(call, *failure) : failure;
      }};
}

loops::Routine Routines::native(const ir::Node& call, const std::vector<ir::Type>& operand_types) {
  // It asks for the same kernels at all sizes, so this adds those that any later binding needs.
  loops::Routine routine{loops::Routine::Kind::Native, call.call().name,
                         native_at(call.call(), operand_types, ir::SizeScope::values(), kernels_)};
  if (!ir::symbols_in(call).empty() || !std::ranges::all_of(operand_types, &ir::Type::is_static)) {
    routine.run = nullptr;
    routine.bind = [&call, operand_types, target = kernels_.target()](ir::SymbolValues values) {
      jit::KernelBatch known(target);
      return native_at(call.call(), operand_types, values, known);
    };
  }
  return routine;
}

}  // namespace stoker::cpu
