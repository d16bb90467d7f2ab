#include "capture/symbols.h"

#include <algorithm>

#include "support/check.h"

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
  if (!varying) {
    return nullptr;
  }
  return
      [known = *varying](const SizeSite& site, int64_t /*value*/) { return known.contains(site); };
}

std::string to_text(const SizeSite& site) {
  const std::string of = site.part ? concat(" of part ", *site.part, " of") : " of";
  switch (site.kind) {
    case SizeSite::Kind::Size:
      return concat("size ", site.index, of, " tensor argument ", site.owner);
    case SizeSite::Kind::Stride:
      return concat("stride ", site.index, of, " tensor argument ", site.owner);
    case SizeSite::Kind::Number:
      return "an integer of the host's";
    case SizeSite::Kind::Count:
      break;
  }
  return "a size that depends on values";
}

Refusal as_refusal(const Symbols::Pin& pin, const Symbols& symbols) {
  const SizeSite& site = symbols.sites[ir::symbols_in(pin.size).front()];
  // The call that holds the op is not to blame: it can be served for each value.
  return {.where = {pin.where.file, pin.where.line},
          .cause = concat(pin.op.empty() ? "its code" : pin.op, " pins ", to_text(site)),
          .remedy = "Pad that size to fewer values."};
}

}  // namespace stoker::capture
