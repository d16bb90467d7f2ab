#include "driver/variants/size_history.h"

#include <utility>

#include "support/check.h"

namespace stoker::driver {
namespace {

constexpr size_t kShapesBeforeSymbols = 3;
/// A size equals some constant by chance in about one recording of seven.
constexpr size_t kPinsByChance = 2;

}  // namespace

bool SizeHistory::keeps_pinning() const { return !constants_.empty() || pinned_.size() > kPinsByChance; }

bool SizeHistory::note_call(uint64_t shapes) {
  const std::scoped_lock lock(mutex_);
  if (!generalizes_) {
    shapes_.insert(shapes);
    generalizes_ = shapes_.size() >= kShapesBeforeSymbols;
  }
  return generalizes_ && !keeps_pinning();
}

bool SizeHistory::varies(const capture::SizeSite& site, int64_t value) {
  using enum capture::SizeSite::Kind;
  const std::scoped_lock lock(mutex_);
  Site& known = sites_[site];
  if (known.values.size() < kShapesBeforeSymbols) {
    known.values.insert(value);
  }
  const bool is_of_an_argument = site.kind == Size || site.kind == Stride;
  generalizes_ = generalizes_ || (is_of_an_argument && known.values.size() >= kShapesBeforeSymbols);
  const bool has_differed = known.values.size() > 1 && (generalizes_ || !is_of_an_argument);
  // The host passes a number as an argument only once it has seen it vary.
  return !known.is_constant && (has_differed || known.is_expected || site.kind == Number);
}

bool SizeHistory::note_recording(const capture::Symbols& symbols) {
  const std::scoped_lock lock(mutex_);
  bool has_new_symbol = false;
  for (const capture::SizeSite& site : symbols.sites) {
    has_new_symbol |= !std::exchange(sites_[site].has_been_a_symbol, true);
  }
  if (!symbols.pins.empty()) {
    Hasher values;
    pins_.clear();
    for (const capture::Symbols::Pin& pin : symbols.pins) {
      values.add(pin.value);
      pins_.push_back(to_text(pin, symbols));
    }
    if (pinned_.size() <= kPinsByChance) {
      pinned_.insert(values.finish().low);
    }
  } else if (!symbols.empty() && (symbols.inherited > 0 || !backward_pins_)) {
    pinned_.clear();
  }
  if (symbols.inherited > 0) {
    backward_pins_ = !symbols.pins.empty();
  }
  return has_new_symbol;
}

void SizeHistory::expect(const capture::SizeSite& site) {
  const std::scoped_lock lock(mutex_);
  sites_[site].is_expected = generalizes_ = true;
}

void SizeHistory::keep_constant(const capture::SizeSite& site, std::string_view cause) {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(sites_[site].is_constant, true)) {
    constants_.push_back(concat("the compiler pins ", to_text(site), ": ", cause));
  }
}

std::vector<std::string> SizeHistory::pins() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> all = constants_;
  if (!pinned_.empty()) {
    all.insert(all.end(), pins_.begin(), pins_.end());
  }
  return all;
}

}  // namespace stoker::driver
