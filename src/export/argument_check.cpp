#include "export/argument_check.h"

#include <algorithm>
#include <stdexcept>

#include "ir/symbols.h"
#include "runtime/aten_types.h"
#include "support/check.h"

namespace stoker::exporting {
namespace {

bool is_plain(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.layout() == c10::kStrided &&
         !tensor.is_nested() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         tensor.has_storage();
}

}  // namespace

ArgumentCheck::ArgumentCheck(const Package& package, const ir::Guards& guards)
    : package_(package), sources_(size_sources(package)) {
  for (const SizeSource& source : sources_) {
    guards_.push_back({ir::Guard::Kind::NonNegative, ir::Size::symbol(source.symbol) - 2});
  }
  std::ranges::copy_if(guards, std::back_inserter(guards_), [&](const ir::Guard& guard) {
    return std::ranges::all_of(ir::symbols_in(guard.size), [&](int symbol) {
      return std::ranges::count(sources_, symbol, &SizeSource::symbol) > 0;
    });
  });
}

ir::Dims ArgumentCheck::bind(std::span<const at::Tensor> arguments) const {
  if (std::ssize(arguments) != package_.arguments) {
    throw std::invalid_argument(
        concat("the exported step takes ", package_.arguments, " tensors, not ", arguments.size()));
  }
  for (int64_t i = 0; i < package_.arguments; ++i) {
    const at::Tensor& given = arguments[i];
    const ir::Type& type = package_.input_type(i);
    if (!is_plain(given) || given.scalar_type() != runtime::to_aten(type.dtype) ||
        given.dim() != type.rank()) {
      reject(i, given, {});
    }
  }
  ir::Dims values(package_.hints.size());
  for (const auto& [symbol, argument, axis] : sources_) {
    values[symbol] = arguments[argument].size(axis);
  }
  if (const ir::Guard* broken = ir::first_failing(guards_, values)) {
    throw std::invalid_argument(concat("the exported step needs ", ir::to_text(*broken),
                                       explain(ir::symbols_in(broken->size), values)));
  }
  for (int64_t i = 0; i < package_.arguments; ++i) {
    if (arguments[i].sizes() != c10::IntArrayRef(package_.input_type(i).sizes.at(values))) {
      reject(i, arguments[i], values);
    }
  }
  return values;
}

void ArgumentCheck::reject(int64_t position, const at::Tensor& given,
                           const ir::Dims& values) const {
  const ir::Node& input = (*package_.graph)[package_.graph->inputs()[position]];
  throw std::invalid_argument(
      concat("the exported step takes a dense CPU tensor of ", runtime::to_aten(input.type.dtype),
             " [", c10::Join(", ", input.type.sizes), "] as argument ", position, ", not ",
             is_plain(given) ? concat(given.scalar_type(), " ", given.sizes()) : "something else",
             values.empty() ? "" : explain(ir::symbols_in(input), values)));
}

std::string ArgumentCheck::explain(const std::vector<int>& symbols, const ir::Dims& values) const {
  std::string text;
  for (const SizeSource& source : sources_) {
    if (std::ranges::count(symbols, source.symbol) > 0) {
      text += concat(text.empty() ? ", where s" : ", and s", source.symbol, " is ", to_text(source),
                     ", here ", values[source.symbol]);
    }
  }
  return text;
}

}  // namespace stoker::exporting
