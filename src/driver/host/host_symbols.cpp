#include "driver/host/host_symbols.h"

#include "capture/host_work.h"
#include "capture/recorder.h"
#include "capture/sizes.h"
#include "ir/symbols.h"

namespace stoker::driver {

namespace {

using capture::SizeSite;

/// The host shows which sizes of its arguments vary.
bool is_left_to_the_recording(const SizeSite& site) {
  return site.kind == SizeSite::Kind::Number || site.kind == SizeSite::Kind::Count;
}

}  // namespace

HostSymbols::HostSymbols(std::span<const at::Tensor> numbers, const capture::Varies& varies)
    : tracker_(capture::Interception::recorder()->sizes()) {
  const auto varies_here = [varies](const SizeSite& site, int64_t value) {
    return is_left_to_the_recording(site) && varies(site, value);
  };
  tracker_.generalize(varies ? capture::Varies(varies_here) : nullptr);
  for (const at::Tensor& number : numbers) {
    capture::add_argument(number);
    symbols_.push_back(capture::symbol_for(number));
  }
}

HostSymbols::HostSymbols(ir::SymbolValues values)
    : tracker_(capture::Interception::recorder()->sizes()) {
  tracker_.generalize(
      [](const SizeSite& site, int64_t /*value*/) { return is_left_to_the_recording(site); });
  for (const int64_t value : values) {
    symbols_.push_back(tracker_.size_at({SizeSite::Kind::Number, symbols_.size()}, value));
  }
}

c10::SymInt HostSymbols::to_sym_int(ir::Size size) const {
  return tracker_.to_sym_int(ir::substitute(size, symbols_));
}

void HostSymbols::show(const at::Tensor& tensor, ir::Sizes sizes, ir::Sizes strides,
                       std::optional<ir::Size> offset) const {
  const capture::PlainSizes plain;
  capture::Layout layout{std::move(sizes), std::move(strides),
                         offset.value_or(tensor.storage_offset())};
  const auto map_layout = [&](ir::SizeMap map) {
    ir::map_sizes(layout.sizes, map);
    ir::map_sizes(layout.strides, map);
    layout.offset = map(layout.offset);
  };
  map_layout([&](ir::Size size) { return ir::substitute(size, symbols_); });
  if (!layout.is_constant() && tracker_.has_symbols() && !tracker_.set_layout(tensor, layout)) {
    map_layout([&](ir::Size size) { return tracker_.pin(size); });
  }
}

void HostSymbols::show_as(const at::Tensor& copy, const at::Tensor& shown) const {
  if (!copy.is_same(shown) && tracker_.is_symbolic(shown)) {
    tracker_.copy_layout(*shown.unsafeGetTensorImpl(), *copy.unsafeGetTensorImpl());
  }
}

void HostSymbols::pin(ir::Size size) const { tracker_.pin(ir::substitute(size, symbols_)); }

void HostSymbols::unify(ir::Size a, ir::Size b) const {
  a = ir::substitute(a, symbols_);
  b = ir::substitute(b, symbols_);
  tracker_.unify(a, b);
}

}  // namespace stoker::driver
