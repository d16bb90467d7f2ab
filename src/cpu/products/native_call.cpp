#include "cpu/products/native_call.h"

#include <algorithm>
#include <array>

#include "cpu/products/attention.h"
#include "cpu/products/convolution.h"
#include "cpu/products/cross_entropy.h"
#include "ir/symbols.h"

namespace stoker::cpu::products {
namespace {

struct Entry {
  std::string_view name;
  NativeRoutine (*make)(const ir::CallSpec&, const std::vector<ir::Type>&, jit::KernelBatch&);
};

constexpr std::array kEntries{
    Entry{kConvolve, make_convolve},
    Entry{kConvolveBack, make_convolve},
    Entry{kWeightGradient, make_weight_gradient},
    Entry{kAttend, make_attend},
    Entry{kAttendBack, make_attend},
    Entry{kCrossEntropy, make_cross_entropy},
};

}  // namespace

bool is_native(const ir::CallSpec& spec) {
  return std::ranges::count(kEntries, spec.name, &Entry::name) > 0;
}

NativeRoutine native_call(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                          jit::KernelBatch& kernels) {
  return std::ranges::find(kEntries, spec.name, &Entry::name)->make(spec, operands, kernels);
}

std::vector<ir::Value> add_native_call(ir::Builder& builder, std::string_view name,
                                       std::span<const ir::Value> operands,
                                       std::vector<ir::Argument> arguments,
                                       std::vector<ir::Type> results) {
  auto spec = std::make_shared<ir::CallSpec>();
  spec->name = name;
  spec->arguments = std::move(arguments);
  spec->returns.resize(results.size());
  spec->results = std::move(results);
  spec->effect = ir::Effect::None;
  return builder.call(std::move(spec), operands);
}

ir::Dims integers_of(const ir::Argument& argument) {
  ir::Dims integers;
  for (const ir::Argument& item : std::get<ir::Argument::List>(argument.value)) {
    const bool* flag = std::get_if<bool>(&item.value);
    integers.push_back(flag != nullptr ? int64_t{*flag} : std::get<int64_t>(item.value));
  }
  return integers;
}

ir::Argument list_of(const ir::Sizes& sizes) {
  ir::Argument::List list;
  for (const ir::Size size : sizes) {
    list.push_back(ir::argument_of(size));
  }
  return {std::move(list)};
}

}  // namespace stoker::cpu::products
