// Trains on with the step that export_gpt2.py wrote. It links no Python.
//
//   train gpt2.stoker trained.stoker

#include <ATen/ops/arange.h>
#include <stoker/export.h>

#include <cstdio>
#include <exception>

namespace {

constexpr int64_t kVocabulary = 8192;
constexpr int64_t kBatch = 8;
constexpr int64_t kLength = 128;

at::Tensor batch(int number) {
  return at::arange(kBatch * kLength)
      .view({kBatch, kLength})
      .mul(7)
      .add(number * 14)
      .remainder(kVocabulary);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fprintf(stderr, "usage: %s FILE_TO_LOAD FILE_TO_SAVE\n", argv[0]);
    return 2;
  }
  try {
    stoker::LoadedStep step = stoker::load(argv[1]);
    for (int number = 1; number <= 6; ++number) {
      std::printf("step %d: loss %.6f\n", number, step({batch(number)})[0].item<double>());
    }
    step.save(argv[2]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
