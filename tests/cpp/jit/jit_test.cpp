#include "jit/jit.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <stoker/errors.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <map>
#include <optional>
#include <thread>

#include "cache/disk_cache.h"
#include "child_process.h"
#include "cpu/products/tile_kernels.h"
#include "support/out_of_memory.h"
#include "temporary_folder.h"

namespace stoker::jit {
namespace {

using cpu::products::Tiles;
using testing::HasSubstr;

void emit_dots(VectorBuilder& b) { cpu::products::emit_dots(b, ir::DType::F32); }

/// Compiles and runs a kernel under `key`.
KernelCounts use(const std::string& key) {
  KernelBatch batch;
  const Kernel kernel = batch.add(key, "dots", emit_dots);
  const KernelCounts counts = batch.compile();
  std::array<float, 3> x{1, 2, 3};
  float sum = 10;
  const cpu::products::Strided vector{reinterpret_cast<std::byte*>(x.data())};
  const cpu::products::Strided total{reinterpret_cast<std::byte*>(&sum)};
  const cpu::products::ProductArguments arguments{vector, vector, total, total, 1, 0, 3};
  kernel.as<void(const cpu::products::ProductArguments*)>()(&arguments);
  EXPECT_EQ(sum, 24);
  return counts;
}

class JitTest : public testing::Test {
 protected:
  void SetUp() override { setenv("STOKER_CACHE_DIR", folder_.path().c_str(), 1); }
  void TearDown() override { setenv("STOKER_CACHE_DIR", previous_.c_str(), 1); }

  /// Whether another process finds that `key` takes these counts.
  static bool elsewhere(const std::string& key, int64_t built, int64_t loaded) {
    return test::ChildProcess([&] {
             const KernelCounts counts = use(key);
             return counts.built == built && counts.loaded == loaded && !HasFailure();
           })
        .succeeds();
  }

  test::TemporaryFolder folder_;
  std::string previous_ = cache::DiskCache::open().info().folder;
};

TEST_F(JitTest, EqualKeysAreBuiltOnceAmongThreads) {
  std::atomic<int64_t> built = 0;
  std::vector<std::jthread> threads;
  for (int i = 0; i < 6; ++i) {
    threads.emplace_back([&, i] { built += use("threads" + std::to_string(i % 2)).built; });
  }
  threads.clear();
  EXPECT_EQ(built, 2);
}

TEST_F(JitTest, ASecondProcessLoadsAndADamagedEntryIsRebuilt) {
  EXPECT_TRUE(elsewhere("shared", 1, 0));
  EXPECT_TRUE(elsewhere("shared", 0, 1));
  for (const auto& entry : std::filesystem::directory_iterator(folder_.path())) {
    std::fstream(entry.path()).seekp(200) << "damage";
  }
  EXPECT_TRUE(elsewhere("shared", 1, 0));
  EXPECT_TRUE(elsewhere("shared", 0, 1));
}

TEST_F(JitTest, AForkDuringAnotherThreadsBatchCanCompile) {
  std::atomic<bool> emitting = false;
  const std::jthread compiling([&] {
    KernelBatch batch;
    batch.add("before the fork", "dots", [&](VectorBuilder& b) {
      emitting = true;
      emitting.notify_one();
      emit_dots(b);
    });
    batch.compile();
  });
  emitting.wait(false);
  EXPECT_TRUE(elsewhere("after the fork", 1, 0));
}

TEST_F(JitTest, AFailureNamesItsKernelAndLeavesTheJitUsable) {
  KernelBatch batch;
  batch.add("retried", "hollow", [](VectorBuilder& /*b*/) {});
  EXPECT_THAT([&] { batch.compile(); }, testing::ThrowsMessage<InternalError>(HasSubstr("hollow")));
  EXPECT_EQ(use("retried").built, 1);
}

/// Takes all the memory that the process can get, but for `spare` bytes, for as long as it lives.
class Shortage {
 public:
  explicit Shortage(size_t spare) {
    void* kept = std::malloc(spare);
    getrlimit(RLIMIT_AS, &limit_);
    const rlimit none{0, limit_.rlim_max};
    setrlimit(RLIMIT_AS, &none);
    for (const size_t bytes : {size_t{1} << 16, size_t{1} << 10, sizeof(void*)}) {
      while (void* block = std::malloc(bytes)) {
        *static_cast<void**>(block) = std::exchange(last_, block);
      }
    }
    std::free(kept);
  }
  ~Shortage() {
    setrlimit(RLIMIT_AS, &limit_);
    while (last_ != nullptr) {
      std::free(std::exchange(last_, *static_cast<void**>(last_)));
    }
  }

  /// Leaves the process without memory if it is.
  static bool is_possible() {
    const rlimit none{};
    setrlimit(RLIMIT_AS, &none);
    return mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED;
  }

 private:
  rlimit limit_{};
  void* last_ = nullptr;
};

TEST_F(JitTest, RunningOutOfMemoryInsideLlvmLeavesTheJitUsable) {
  if (std::getenv("ASAN_OPTIONS") != nullptr) {
    GTEST_SKIP() << "ASan's allocator ends the process instead of failing";
  }
  if (!test::ChildProcess(Shortage::is_possible).succeeds()) {
    GTEST_SKIP() << "the limit on memory has no effect, as under qemu-user";
  }
  for (size_t spare = 1; spare < 120'000; spare += 7'000) {
    const auto survives = [&] {
      std::optional<Shortage> shortage;
      KernelBatch batch;
      batch.add("starved", "dots", [&](VectorBuilder& b) {
        shortage.emplace(spare);
        emit_dots(b);
      });
      try {
        batch.compile();
      } catch (const OutOfMemory&) {
        shortage.reset();
        return use(std::to_string(spare)).built == 1 && !HasFailure();
      }
      return false;
    };
    EXPECT_TRUE(test::ChildProcess(survives).succeeds()) << "with " << spare << " bytes";
  }
}

TEST(Targets, EachGetsItsOwnVectors) {
  for (const auto& [isa, pattern] : {std::pair(Isa::Sse4, "mulps.*xmm"),
                                     {Isa::Avx2, "vfmadd...ps.*ymm.*vmaskmovps"},
                                     {Isa::Avx512, "vfmadd...ps.*zmm"},
                                     {Isa::Neon, "fmla.*4s"}}) {
    const std::string text = assembly(Target::of(isa), [](VectorBuilder& b) {
      cpu::products::emit_tiles(b, {ir::DType::F32, Tiles::kHeight, 2, Tiles::Use::Tables});
    });
    EXPECT_THAT(text, testing::ContainsRegex(pattern));
  }
}

TEST(Targets, ReadTheCachesThatLinuxDescribes) {
  using Cache = std::map<std::string, std::string>;
  const auto kibibytes = [](const std::vector<Cache>& caches) {
    const test::TemporaryFolder folder;
    for (int index = 0; const Cache& cache : caches) {
      const std::filesystem::path place = folder.path() / ("index" + std::to_string(index++));
      std::filesystem::create_directory(place);
      for (const auto& [name, text] : cache) {
        std::ofstream(place / name) << text << '\n';
      }
    }
    Target target = Target::of(Isa::Neon);
    target.read_caches(folder.path());
    return std::pair(target.l1_bytes >> 10, target.l2_bytes >> 10);
  };
  const auto cache = [](const char* level, const char* type, const char* size, const char* users) {
    return Cache{{"level", level}, {"type", type}, {"size", size}, {"shared_cpu_map", users}};
  };
  EXPECT_THAT(kibibytes({cache("1", "Data", "128K", "01"), cache("1", "Instruction", "192K", "01"),
                         cache("2", "Unified", "12288K", "03,0000000c"),
                         cache("3", "Unified", "32768K", "ff,ffffffff")}),
              testing::Pair(128, 3072));
  EXPECT_THAT(kibibytes({{{"level", "1"}, {"type", "Data"}}}), testing::Pair(32, 512));
  EXPECT_THAT(kibibytes({}), testing::Pair(32, 512));
}

}  // namespace
}  // namespace stoker::jit
