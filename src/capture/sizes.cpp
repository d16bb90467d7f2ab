#include "capture/sizes.h"

#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/sym_nodes.h"
#include "support/check.h"

namespace stoker::capture {
namespace {

Recorder& current_recorder() {
  Recorder* const recorder = Interception::recorder();
  STOKER_ASSERT(recorder != nullptr, "a size is used outside its recording");
  return *recorder;
}

}  // namespace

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
