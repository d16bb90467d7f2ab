#include "cpu/run/routines.h"

#include <memory>

#include "cpu/products/native_call.h"
#include "cpu/random/draw.h"
#include "cpu/run/combine.h"
#include "runtime/aten_call.h"
#include "runtime/failure.h"

namespace stoker::cpu {

using Pointers = std::span<void* const>;

Routine scan_routine(const ir::Type& from, const ir::Type& to, const ir::Along& along) {
  return {Routine::Kind::Scan, "scan", [=](Pointers pointers) {
            scan(along, from, pointers[0], to, pointers[1]);
            return Failure();
          }};
}

Routine check_routine(const ir::Node& check) {
  return {Routine::Kind::Check, "check", [&check](Pointers pointers) {
            return *static_cast<const bool*>(pointers[0])
                       ? Failure()
                       : runtime::failure_at(check, check.get<ir::Message>().text);
          }};
}

Routine call_routine(const ir::Node& call, const std::vector<ir::Type>& operand_types,
                     KernelBatch& kernels) {
  if (const auto draw = random::Draw::of(call.call(), kernels); draw && operand_types.size() == 1) {
    return {.kind = Routine::Kind::Native,
            .name = call.call().name,
            .draw = std::make_shared<const random::Draw>(*draw)};
  }
  if (auto native = products::native_call(call.call(), operand_types, kernels)) {
    return {Routine::Kind::Native, call.call().name, [run = std::move(native)](Pointers pointers) {
              run(pointers);
              return Failure();
            }};
  }
  const auto aten =
      std::make_shared<const runtime::AtenCall>(call.get<ir::CallRef>(), operand_types);
  return {Routine::Kind::Call, call.call().name, [&call, aten](Pointers pointers) {
            const size_t count = call.operands.size();
            const Failure failure = aten->run(pointers.first(count), pointers.subspan(count));
            return failure ? runtime::failure_at(call, *failure) : failure;
          }};
}

}  // namespace stoker::cpu
