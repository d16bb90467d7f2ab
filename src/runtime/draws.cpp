#include "runtime/draws.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/library.h>

#include <mutex>
#include <span>

#include "ir/bits.h"
#include "runtime/aten_types.h"

namespace stoker::runtime {
namespace {

at::CPUGeneratorImpl& or_default(const std::optional<at::Generator>& generator) {
  return *at::get_generator_or_default<at::CPUGeneratorImpl>(generator,
                                                             at::detail::getDefaultCPUGenerator());
}

at::Tensor draw_words(int64_t count, const std::optional<at::Generator>& generator) {
  TORCH_CHECK(count >= 0, "the count is negative");
  at::Tensor words = allocate_tensor(ir::Type::contiguous(ir::DType::I32, {count}));
  at::CPUGeneratorImpl& source = or_default(generator);
  const std::scoped_lock lock(source.mutex_);
  for (int32_t& word : std::span(words.mutable_data_ptr<int32_t>(), count)) {
    word = static_cast<int32_t>(source.random());
  }
  return words;
}

at::Tensor draw_coins(int64_t count, double p, const std::optional<at::Generator>& generator) {
  TORCH_CHECK(count >= 0, "the count is negative");
  at::Tensor coins =
      allocate_tensor(ir::Type::contiguous(ir::DType::U8, {ir::packed_bytes(count)}));
  const std::span bytes(coins.mutable_data_ptr<uint8_t>(), coins.numel());
  std::ranges::fill(bytes, 0);
  at::CPUGeneratorImpl& source = or_default(generator);
  const std::scoped_lock lock(source.mutex_);
  for (int64_t i = 0; i < count; ++i) {
    const double fraction = static_cast<double>(source.random64() << 11 >> 11) * 0x1p-53;
    bytes[i / 8] |= int{fraction < p} << (i % 8);
  }
  return coins;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stoker, library) {
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  library.def("draw_words(int count, Generator? generator) -> Tensor");
  library.def("draw_coins(int count, float p, Generator? generator) -> Tensor");
  library.impl("draw_words", kAnyDevice, &draw_words);
  library.impl("draw_coins", kAnyDevice, &draw_coins);
}

}  // namespace stoker::runtime
