#include "driver/variants/size_history.h"

#include <algorithm>
#include <utility>

#include "support/check.h"

namespace stoker::driver {
namespace {

constexpr size_t kShapesBeforeSymbols = 3;
/// An op pins a size that equals one of its constants by chance, and few ops have more than two.
constexpr size_t kPinsByChance = 2;

}  // namespace

bool SizeHistory::keeps_pinning() const {
  return !constants_.empty() || std::ranges::any_of(pinners_, [](const auto& entry) {
    return entry.second.values.size() > kPinsByChance;
  });
}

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
  std::set<std::string> seen;
  for (const capture::Symbols::Pin& pin : symbols.pins) {
    if (const auto [name, is_new] = seen.insert(concat(pin.op, pin.where.file, pin.where.line));
        is_new) {
      Pinner& pinner = pinners_[*name];
      pinner.latest = as_refusal(pin, symbols);
      if (pinner.values.size() <= kPinsByChance) {
        pinner.values.insert(pin.value);
      }
    }
  }
  if (symbols.pins.empty() && !symbols.empty() && (symbols.inherited > 0 || !backward_pins_)) {
    pinners_.clear();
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
    constants_.push_back({.cause = concat("the compiler pins ", to_text(site), ": ", cause),
                          .remedy = "Pad to fewer shapes, and please report this."});
  }
}

std::vector<capture::Refusal> SizeHistory::pins() const {
  const std::scoped_lock lock(mutex_);
  std::vector<capture::Refusal> all = constants_;
  for (size_t values = kPinsByChance + 1; values > 1; --values) {
    for (const auto& [name, pinner] : pinners_) {
      if (pinner.values.size() == values) {
        all.push_back(pinner.latest);
      }
    }
  }
  return all;
}

}  // namespace stoker::driver
