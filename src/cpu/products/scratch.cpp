#include "cpu/products/scratch.h"

#include <sys/mman.h>

#include <atomic>
#include <memory>
#include <new>
#include <vector>

#include "support/out_of_memory.h"

namespace stoker::cpu::products {
namespace {

constexpr std::align_val_t kAlignment{64};

struct Buffer {
  struct Free {
    void operator()(std::byte* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<std::byte, Free> data;
  int64_t bytes = 0;
};

struct Stack {
  std::vector<Buffer> buffers;
  size_t depth = 0;
};

thread_local Stack stack;

/// Never touched, so it costs no memory. A safety margin, not an upper bound: some scratch grows
/// with a layer.
constexpr size_t kReserveBytes = size_t{128} << 20;
std::atomic<void*> reserve = nullptr;

std::byte* allocate(int64_t bytes) {
  void* data = ::operator new(bytes, kAlignment, std::nothrow);
  if (data == nullptr) {
    if (void* held = reserve.exchange(nullptr)) {
      munmap(held, kReserveBytes);
    }
    data = ::operator new(bytes, kAlignment);
  }
  return static_cast<std::byte*>(data);
}

}  // namespace

void Scratch::hold_reserve() {
  if (reserve.load(std::memory_order_relaxed) != nullptr) {
    return;
  }
  void* data =
      mmap(nullptr, kReserveBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    throw OutOfMemory();
  }
  if (void* other = reserve.exchange(data)) {
    munmap(other, kReserveBytes);
  }
}

Scratch::Scratch(int64_t bytes) {
  if (bytes == 0) {
    return;
  }
  Stack& mine = stack;
  if (mine.depth == mine.buffers.size()) {
    mine.buffers.emplace_back();
  }
  Buffer& buffer = mine.buffers[mine.depth];
  if (buffer.bytes < bytes) {
    buffer = {};
    buffer.data.reset(allocate(bytes));
    buffer.bytes = bytes;
  }
  data_ = buffer.data.get();
  ++mine.depth;
}

Scratch::~Scratch() {
  if (data_ != nullptr) {
    --stack.depth;
  }
}

}  // namespace stoker::cpu::products
