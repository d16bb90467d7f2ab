#include "cpu/specialize/round_weights.h"

#include <vector>

namespace stoker::cpu {
namespace {

/// Whether all that the step does is to round an input of f32 into a buffer of the same layout.
bool rounds_input(const loops::Step& step, const loops::LoweredGraph& lowered) {
  const loops::Loop* loop = step.loop();
  if (loop == nullptr || loop->body.size() != 2 || loop->body[1].op != ir::Op::Convert ||
      step.accesses.size() != 2) {
    return false;
  }
  const loops::Access& from = step.accesses[0];
  const loops::Access& to = step.accesses[1];
  return from.dtype == ir::DType::F32 && from.buffer != loops::kNoBuffer &&
         lowered.buffers[from.buffer].home == loops::Buffer::Home::Input &&
         to.dtype == ir::DType::BF16 && to.mode == loops::Access::Mode::Write &&
         to.map.offset == 0 && from.map.strides == to.map.strides && !from.map.is_indirect() &&
         step.points() * ir::byte_size(to.dtype) == lowered.buffers[to.buffer].bytes;
}

}  // namespace

void round_weights_in_products(loops::LoweredGraph& lowered) {
  // By buffer: what it was rounded from, if nothing has written it since.
  std::vector<const loops::Access*> sources(lowered.buffers.size());
  for (loops::Step& step : lowered.steps) {
    if (step.is_product() && step.accesses[loops::Product::B].dtype == ir::DType::BF16) {
      loops::Access& b = step.accesses[loops::Product::B];
      if (const loops::Access* source = sources[b.buffer]) {
        b.buffer = source->buffer;
        b.dtype = source->dtype;
        b.map.offset += source->map.offset;
      }
    }
    for (const loops::Access& access : step.accesses) {
      if (access.writes() && access.buffer != loops::kNoBuffer) {
        sources[access.buffer] = rounds_input(step, lowered) ? step.accesses.data() : nullptr;
      }
    }
  }
}

}  // namespace stoker::cpu
