#include "capture/symbols.h"

#include <algorithm>

#include "support/check.h"
#include "support/redact.h"

namespace stoker::capture {

bool Symbols::is_known_early(ir::Size size) const {
  return std::ranges::all_of(ir::symbols_in(size), [&](size_t symbol) {
    return symbol < inherited || sites[symbol].kind != SizeSite::Kind::Count;
  });
}

void Symbols::complete(std::span<int64_t> values) const {
  for (size_t symbol = inherited; symbol < size(); ++symbol) {
    values[symbol] = replacements[symbol].at(values);
  }
}

bool Symbols::is_replacement(const ir::Guard& guard) const {
  return guard.kind == ir::Guard::Kind::Zero && ir::substitute(guard.size, replacements) == 0;
}

Varies Symbols::as_model() const {
  return [known = sites](const SizeSite& site, int64_t /*value*/) {
    return std::ranges::count(known, site) > 0;
  };
}

std::string to_text(const SizeSite& site) {
  switch (site.kind) {
    case SizeSite::Kind::Size:
      return concat("size ", site.index, " of tensor argument ", site.owner);
    case SizeSite::Kind::Stride:
      return concat("stride ", site.index, " of tensor argument ", site.owner);
    case SizeSite::Kind::Number:
      return "an integer of the host's";
    case SizeSite::Kind::Count:
      break;
  }
  return "a size that depends on values";
}

std::string to_text(const Symbols::Pin& pin, const Symbols& symbols) {
  const std::optional<int> symbol = ir::as_symbol(pin.size);
  return concat(pin.op.empty() ? "the code" : pin.op, cite_line(pin.where.file, pin.where.line),
                " pins ", pin.size,
                symbol ? concat(", ", to_text(symbols.sites[*symbol]), ",") : "", " to ",
                pin.value);
}

}  // namespace stoker::capture
