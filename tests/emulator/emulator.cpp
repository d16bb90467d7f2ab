#include "emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <csetjmp>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "cuda/backend.h"
#include "cuda/kernels/limits.h"
#include "support/check.h"
#include "support/environment.h"

namespace stoker::test {
namespace {

/// Each thread runs as far as it can before the next one starts, so a missing barrier shows.
class Block {
 public:
  void run(cuda::EmulatedKernel* kernel, const void* arguments, int32_t number, int threads) {
    kernel_ = kernel;
    arguments_ = arguments;
    number_ = number;
    std::ranges::fill(memory_, std::byte{0xff});
    for (int finished = 0; finished < threads;) {
      finished = 0;
      for (int turn = 0; turn < threads; ++turn) {
        thread_ = number % 2 == 0 ? turn : threads - 1 - turn;
        finished += resume() ? 1 : 0;
      }
      STOKER_ASSERT(finished == 0 || finished == threads, "some threads miss a barrier");
    }
  }

  static Block& own() {
    thread_local const auto block = std::make_unique<Block>();
    return *block;
  }

 private:
  static constexpr size_t kStackBytes = size_t{32} << 10;

  struct Coroutine {
    std::unique_ptr<std::byte[]> stack;
    std::jmp_buf place;
  };

  /// `swapcontext` makes a system call, so contexts serve only to start a coroutine.
  [[gnu::noinline]] static void yield() {
    if (_setjmp(own().threads_[own().thread_].place) == 0) {
      _longjmp(own().scheduler_, 1);
    }
  }

  static void thread_main() {
    for (Block& block = own();; yield()) {
      block.kernel_(block.arguments_, block.thread_, block.number_, block.memory_.data(), yield);
      block.has_finished_ = true;
    }
  }

  /// Runs the current thread to its next barrier, and returns whether it has finished instead.
  [[gnu::noinline]] bool resume() {
    has_finished_ = false;
    Coroutine& thread = threads_[thread_];
    if (_setjmp(scheduler_) != 0) {
      return own().has_finished_;
    }
    if (thread.stack) {
      _longjmp(thread.place, 1);
    }
    thread.stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
    ucontext_t start{};
    getcontext(&start);
    start.uc_stack = {.ss_sp = thread.stack.get(), .ss_size = kStackBytes};
    makecontext(&start, thread_main, 0);
    setcontext(&start);
    std::abort();
  }

  cuda::EmulatedKernel* kernel_ = nullptr;
  const void* arguments_ = nullptr;
  int32_t number_ = 0;
  int32_t thread_ = 0;
  bool has_finished_ = false;
  std::jmp_buf scheduler_;
  std::array<Coroutine, cuda::kMostThreads> threads_;
  alignas(8) std::array<std::byte, cuda::kEmulatedBlockBytes> memory_;
};

/// Does its work again on each launch, on the addresses that it was given then.
class EmulatedGraph final : public cuda::Graph {
 public:
  explicit EmulatedGraph(cuda::Gpu::Capture capture) : capture_(std::move(capture)) {}

  void launch() override {
    capture_.work([](int, c10::function_ref<void()>) -> cuda::GraphGenerator {
      throw std::logic_error("no graph holds a draw from the CPU's generator");
    });
  }

 private:
  cuda::Gpu::Capture capture_;
};

class PtxWriter final : public EmulatedGpu {
 public:
  std::vector<Kernel> load(std::span<const cuda::KernelSource> sources,
                           jit::KernelCounts& /*counts*/) override {
    const std::filesystem::path folder = env_text("STOKER_PTX_DIR");
    for (const cuda::KernelSource& source : sources) {
      const std::filesystem::path path =
          folder / concat(source.name, '-', source.key.text(), ".ptx");
      if (!exists(path)) {
        std::ofstream(path) << jit::assembly(jit::Target::of(jit::Isa::Ptx), source.emit,
                                             source.name);
      }
    }
    return std::vector<Kernel>(sources.size());
  }
};

class PtxBackend final : public Backend {
 public:
  std::unique_ptr<Executable> compile(std::shared_ptr<const ir::Graph> graph) override {
    std::ofstream(std::filesystem::path(env_text("STOKER_PTX_DIR")) / "plans.txt", std::ios::app)
        << writer_->compile(graph)->describe();
    return cpu_->compile(std::move(graph));
  }

 private:
  std::unique_ptr<Backend> writer_ = cuda::make_backend_on(std::make_unique<PtxWriter>());
  std::unique_ptr<Backend> cpu_ = make_backend("cpu");
};

[[maybe_unused]] const bool is_registered = [] {
  register_backend("cuda-emulator", [] { return make_emulator(); });
  register_backend("cuda-ptx", [] { return std::make_unique<PtxBackend>(); });
  return true;
}();

}  // namespace

std::vector<cuda::Gpu::Kernel> EmulatedGpu::load(std::span<const cuda::KernelSource> sources,
                                                 jit::KernelCounts& counts) {
  jit::KernelBatch batch;
  std::vector<jit::Kernel> handles;
  for (const cuda::KernelSource& source : sources) {
    handles.push_back(batch.add("emulated" + source.key.text(), source.name, source.emit));
  }
  counts = batch.compile();
  std::vector<Kernel> kernels;
  for (const jit::Kernel& handle : handles) {
    kernels.push_back(handle.as<void>());
  }
  return kernels;
}

std::unique_ptr<cuda::Graph> EmulatedGpu::capture(Capture capture) {
  return std::make_unique<EmulatedGraph>(std::move(capture));
}

/// Blocks may run in any order. This one is seldom the order of the tasks.
void run_grid(cuda::Gpu::Kernel kernel, int64_t blocks, int threads, const void* arguments) {
  static std::atomic<int64_t> launches = 0;
  auto* function = reinterpret_cast<cuda::EmulatedKernel*>(const_cast<void*>(kernel));
  const bool is_reversed = ++launches % 3 != 0;
  for (int64_t i = 0; i < blocks; ++i) {
    Block::own().run(function, arguments, static_cast<int32_t>(is_reversed ? blocks - 1 - i : i),
                     threads);
  }
}

std::unique_ptr<Backend> make_emulator(int multiprocessors) {
  return cuda::make_backend_on(std::make_unique<EmulatedGpu>(multiprocessors));
}

}  // namespace stoker::test
