// Numbers that become sizes, and sizes that become numbers.

#include "capture/sizes.h"

#include <ATen/ops/scalar_tensor.h>

#include <array>

#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "capture/sym_nodes.h"
#include "ir/symbols.h"
#include "runtime/aten_types.h"
#include "support/check.h"

namespace stoker::capture {
namespace {

Recorder& current_recorder() {
  Recorder* const recorder = Interception::recorder();
  STOKER_ASSERT(recorder != nullptr, "a size is used outside its recording");
  return *recorder;
}

}  // namespace

at::Tensor Recorder::record_number(const c10::IValue& number) {
  ir::Builder builder;
  std::array plain{number};
  const SymbolicSizes symbolic;
  const ir::Value value =
      number.isInt() ? builder.extent(number.toInt()) : build_number(builder, number);
  take_hints(plain);
  at::Tensor tensor;
  {
    const Pause pause;
    tensor = at::scalar_tensor(plain[0].toScalar(), runtime::options_of(builder.type(value)));
  }
  last_read_.reset();
  trace_.events.push_back(
      {.what = Event::Splice{std::make_shared<const ir::Graph>(std::move(builder).finish({value}))},
       .fresh = {memory_.made_region_of(tensor)},
       .origin = origin("")});
  return tensor;
}

ir::Size Recorder::symbol_for(const at::Tensor& number) {
  const auto read = [&] {
    const Pause pause;
    return number.item<int64_t>();
  };
  const std::optional<int> root = roots_.find(number);
  if (root && trace_.roots[*root].source == Root::Source::Argument && number.is_cpu()) {
    const SizeSite site{SizeSite::Kind::Number, static_cast<uint64_t>(trace_.roots[*root].index)};
    if (const ir::Size size = sizes_.size_at(site, read()); !size.is_constant()) {
      return size;
    }
  }
  // The check on the number becomes the symbol's definition.
  const auto value = number.item<int64_t>();
  if (root || !last_read_ || trace_.refusal || !number.is_cpu()) {
    return value;
  }
  last_read_.reset();
  Event& event = trace_.events.back();
  ir::CallSpec& spec = std::get<Event::Dispatch>(event.what).spec;
  const ir::Size size = sizes_.count_at(*event.origin, value);
  spec.returns[0].expected = ir::argument_of(size);
  spec.defines = ir::symbols_in(size);
  return size;
}

ir::ShapeEnv* shape_env() {
  Recorder* const recorder = Interception::recorder();
  return recorder != nullptr && recorder->sizes().generalizes() ? &recorder->sizes().env()
                                                                : nullptr;
}

std::optional<ir::Size> size_of(c10::SymNodeImpl& node) {
  const SymbolicSizes symbolic;
  const SizeTracker* const tracker = SizeTracker::active();
  return tracker != nullptr ? size_in(node, tracker->id()) : std::nullopt;
}

c10::SymInt to_sym_int(ir::Size size) {
  return size.is_constant() ? c10::SymInt(size.at({}))
                            : current_recorder().sizes().to_sym_int(size);
}

at::Tensor tensor_of(ir::Size size) { return current_recorder().record_number(to_sym_int(size)); }

ir::Size symbol_for(const at::Tensor& number) { return current_recorder().symbol_for(number); }

bool is_known_early(ir::Size size) {
  return size.is_constant() || current_recorder().sizes().symbols().is_known_early(size);
}

}  // namespace stoker::capture
