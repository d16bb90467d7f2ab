#pragma once

// Looks at what the CPU backend makes of a graph.

#include <gmock/gmock.h>

#include <regex>

#include "cpu/backend.h"
#include "cpu/run/binder.h"
#include "differential.h"
#include "ir/shape_env.h"

// Declared here because ATen/Parallel.h takes long to compile.
namespace at {
int get_num_threads();
void set_num_threads(int);
}  // namespace at

namespace stoker::test {

/// A plan for two threads and typical caches, whatever this machine is. It is not run.
class Planned {
 public:
  explicit Planned(std::string_view text, jit::Isa isa = jit::Isa::Avx2)
      : graph_(ir::parse(text)),
        kernels_(jit::Target::of(isa)),
        lowered_(cpu::lower_and_fuse(graph_, true, kernels_)),
        conditions_{kernels_.target(), 2, ir::SizeScope::values()},
        binder_(lowered_,
                std::make_shared<const cpu::Schedule>(cpu::make_schedule(lowered_, conditions_)),
                cpu::Interface::of(graph_, lowered_), conditions_, kernels_) {}

  int64_t steps() const { return std::ssize(lowered_.steps); }
  int64_t stages() const { return std::ssize(plan().stages); }
  int64_t arena_bytes() const { return plan().arena_bytes; }
  const cpu::Plan& plan() const { return binder_.plan(); }
  void build_kernels() { kernels_.compile(); }

 private:
  ir::Graph graph_;
  jit::KernelBatch kernels_;
  loops::LoweredGraph lowered_;
  cpu::Conditions conditions_;
  cpu::Binder binder_;
};

/// The plan of a graph that has been seen to give the reference's results.
inline Planned checked(std::string_view text, const Trial& trial = {}) {
  EXPECT_TRUE(matches_reference(text, "cpu", trial));
  return Planned(text);
}

/// `text` with each `name`, as a whole word, replaced.
inline std::string with(const std::string& text, const std::string& name,
                        const std::string& value) {
  return std::regex_replace(text, std::regex("\\b" + name + "\\b"), value);
}

class ThreadCount {
 public:
  explicit ThreadCount(int count) : old_(at::get_num_threads()) { at::set_num_threads(count); }
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
  ~ThreadCount() { at::set_num_threads(old_); }

 private:
  int old_;
};

}  // namespace stoker::test
