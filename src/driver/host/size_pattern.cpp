#include "driver/host/size_pattern.h"

#include <algorithm>

namespace stoker::driver {
namespace {

using Column = SizeGuesser::Column;

/// As the elements of a batch of attention weights have.
constexpr int kMostFactors = 3;
/// Products are tried of no more than this many sizes, the latest.
constexpr size_t kMostCandidates = 24;
/// Larger integers stand for "no limit", and could overflow.
constexpr int64_t kLargestSize = int64_t{1} << 48;

bool is_steady(const Column& column) {
  return std::ranges::count(column, column[0]) == std::ssize(column);
}

std::optional<Column> divided(Column dividend, const Column& divisor) {
  for (size_t call = 0; call < dividend.size(); ++call) {
    if (divisor[call] < 2 || dividend[call] % divisor[call] != 0) {
      return std::nullopt;
    }
    dividend[call] /= divisor[call];
  }
  return dividend;
}

/// The slope of a line that passes through all the points. Two points prove none but 1.
std::optional<int64_t> slope_between(const Column& x, const Column& y) {
  const auto other =
      std::ranges::find_if(x, [&](int64_t value) { return value != x[0]; }) - x.begin();
  const int64_t slope = (y[other] - y[0]) / (x[other] - x[0]);
  bool is_proven = slope == 1;
  for (size_t call = 0; call < x.size(); ++call) {
    if (y[call] - y[0] != ir::Size(slope) * (x[call] - x[0])) {
      return std::nullopt;
    }
    is_proven = is_proven || (x[call] != x[0] && x[call] != x[other]);
  }
  // A shift is by a few rows, as of a sequence against itself, or by a padding.
  constexpr int64_t kLargestShift = 8;
  const bool is_near = std::abs(y[0] - (slope * x[0])) <= kLargestShift * slope;
  return is_proven && is_near ? std::optional(slope) : std::nullopt;
}

}  // namespace

bool SizePattern::binds(std::span<const int64_t> given, ir::Dims& values) const {
  if (given.size() != integers.size()) {
    return false;
  }
  for (const size_t source : sources) {
    if (given[source] < 2 || given[source] > kLargestSize) {
      return false;
    }
    values.push_back(given[source]);
  }
  auto formula = formulas.begin();
  for (size_t position = 0; position < given.size(); ++position) {
    const bool varies = formula != formulas.end() && formula->position == position;
    if (given[position] != (varies ? formula++->size.at(values) : integers[position])) {
      return false;
    }
  }
  return true;
}

const SizePattern::Formula* SizePattern::formula_at(size_t position) const {
  const auto found = std::ranges::lower_bound(formulas, position, {}, &Formula::position);
  return found != formulas.end() && found->position == position ? &*found : nullptr;
}

ir::Size SizePattern::operator[](size_t position) const {
  const Formula* formula = formula_at(position);
  return formula != nullptr ? formula->size : ir::Size(integers[position]);
}

ir::Sizes SizePattern::slice(size_t first, size_t count) const {
  ir::Sizes sizes;
  for (size_t position = first; position < first + count; ++position) {
    sizes.push_back((*this)[position]);
  }
  return sizes;
}

std::vector<int64_t> SizePattern::at(ir::SymbolValues values) const {
  std::vector<int64_t> all = integers;
  for (const auto& [position, size] : formulas) {
    all[position] = size.at(values);
  }
  return all;
}

void SizeGuesser::drop_call(size_t call) {
  values_.erase(values_.begin() + static_cast<ptrdiff_t>(call));
  for (Known& known : known_) {
    known.column.erase(known.column.begin() + call);
  }
  std::erase_if(known_, [](const Known& known) { return is_steady(known.column); });
}

void SizeGuesser::offer(ir::Size size) {
  if (size.is_constant()) {
    return;
  }
  if (const auto found = std::ranges::find(known_, size, &Known::size); found != known_.end()) {
    std::rotate(known_.begin(), found, found + 1);
    return;
  }
  Column column;
  for (const ir::Dims& values : values_) {
    column.push_back(size.at(values));
  }
  if (!is_steady(column)) {
    known_.insert(known_.begin(), {size, std::move(column)});
  }
}

SizeGuesser::Guess SizeGuesser::as_shifted(const Column& column) const {
  for (const auto& [size, values] : known_) {
    if (const std::optional<int64_t> slope = slope_between(values, column)) {
      return (*slope * (size - values[0])) + column[0];
    }
  }
  return std::nullopt;
}

/// So many known sizes, times a constant or a shifted one.
SizeGuesser::Guess SizeGuesser::as_product(const Column& column, int factors,
                                           bool may_shift) const {
  if (is_steady(column)) {
    return column[0];
  }
  if (factors == 0) {
    return may_shift ? as_shifted(column) : std::nullopt;
  }
  const size_t count = factors == 1 ? known_.size() : std::min(known_.size(), kMostCandidates);
  for (const auto& [size, values] : std::span(known_).first(count)) {
    const std::optional<Column> rest = divided(column, values);
    if (const Guess others = rest ? as_product(*rest, factors - 1, may_shift) : std::nullopt) {
      return size * *others;
    }
  }
  return std::nullopt;
}

void SizeGuesser::guess(SizePattern& pattern, size_t position, const Column& column) {
  if (is_steady(column) || std::ranges::max(column) > kLargestSize) {
    return;
  }
  const auto same = std::ranges::find(known_, column, &Known::column);
  Guess size = same != known_.end() ? Guess(same->size) : std::nullopt;
  for (const bool may_shift : {false, true}) {
    for (int factors = 0; !size && factors <= kMostFactors - (may_shift ? 1 : 0); ++factors) {
      size = as_product(column, factors, may_shift);
    }
  }
  if (!size) {
    size = ir::Size::symbol(static_cast<int>(values_[0].size()));
    for (size_t call = 0; call < column.size(); ++call) {
      values_[call].push_back(column[call]);
    }
    pattern.sources.push_back(position);
    offer(*size);
  }
  if (!size->is_constant()) {
    const auto next =
        std::ranges::upper_bound(pattern.formulas, position, {}, &SizePattern::Formula::position);
    pattern.formulas.insert(next, {position, *size});
  }
}

}  // namespace stoker::driver
