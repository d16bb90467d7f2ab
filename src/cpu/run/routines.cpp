#include "cpu/run/routines.h"

#include <memory>

#include "cpu/products/native_call.h"
#include "cpu/random/draw.h"
#include "runtime/aten_call.h"
#include "runtime/combine.h"
#include "runtime/failure.h"

namespace stoker::cpu {

loops::Routine Routines::scan(const ir::Type& from, const ir::Type& to, const ir::Along& along) {
  return {loops::Routine::Kind::Scan, "scan", [=](std::span<void* const> pointers) {
            runtime::scan(along, from, pointers[0], to, pointers[1]);
            return loops::Failure();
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
  if (auto native = products::native_call(call.call(), operand_types, kernels_)) {
    return {loops::Routine::Kind::Native, call.call().name,
            [run = std::move(native)](std::span<void* const> pointers) {
              run(pointers);
              return loops::Failure();
            }};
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

}  // namespace stoker::cpu
