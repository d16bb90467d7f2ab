#include "cuda/plan/tasks.h"

#include <algorithm>

#include "cuda/kernels/limits.h"
#include "cuda/plan/chains.h"
#include "loops/commit.h"
#include "loops/loop_nest.h"
#include "loops/lower.h"
#include "loops/merge.h"
#include "support/check.h"
#include "support/rounding.h"
#include "support/stack.h"

namespace stoker::cuda {
namespace {

using loops::Access;
using loops::BufferId;
using loops::Routine;
using loops::Step;
using Home = loops::Buffer::Home;
using Mode = Access::Mode;

/// Each 8 bytes take an entry of the copy kernel.
constexpr int64_t kMostFedBytes = 256;

/// What runs a routine is made later, from its node.
class RoutineNames final : public loops::RoutineFactory {
 public:
  Routine scan(const ir::Type&, const ir::Type&, const ir::Along&) override {
    return {Routine::Kind::Scan, "scan"};
  }
  Routine check(const ir::Node&) override { return {Routine::Kind::Check, "check"}; }
  Routine call(const ir::Node& call, const std::vector<ir::Type>&) override {
    return {Routine::Kind::Call, call.call().name};
  }
};

const Access* first_reduction(const Step& step) {
  const auto found = std::ranges::find(step.accesses, Mode::Reduce, &Access::mode);
  return found == step.accesses.end() ? nullptr : &*found;
}

/// A loop's threads are arranged for one set of reduced axes.
bool reduces_alike(const Step& step) {
  const auto is_zero = [](int64_t stride) { return stride == 0; };
  int count = 0;
  return std::ranges::all_of(step.accesses, [&](const Access& access) {
    return access.mode != Mode::Reduce ||
           (++count <= kMostReductions &&
            std::ranges::equal(access.map.strides, first_reduction(step)->map.strides, {}, is_zero,
                               is_zero));
  });
}

/// Puts the kept axes first, in the order of what the loop writes, so that a block's outputs are
/// whole rows of it. The others follow in the order of what it reads.
void order_axes(Step& step) {
  const Access* reduction = first_reduction(step);
  const Access& result =
      reduction != nullptr ? *reduction : *std::ranges::find_if(step.accesses, &Access::writes);
  constexpr int64_t kKept = int64_t{1} << 62;
  ir::Dims weights(step.extents.size(), 0);
  for (int axis = 0; axis < step.rank(); ++axis) {
    const ir::Size stride = result.map.strides[axis];
    if (stride != 0 || reduction == nullptr) {
      weights[axis] = kKept + (stride != 0 ? stride : result.map.index_stride);
      continue;
    }
    for (const Access& access : step.accesses) {
      weights[axis] += access.map.strides[axis];
    }
  }
  sort_axes(step, weights);
}

/// Roughly the lines of memory that a warp touches if its threads lie along `axis`.
int lines_along(const Step& step, int axis) {
  int lines = 0;
  for (const Access& access : step.accesses) {
    const int64_t stride = access.mode == Mode::Reduce ? ir::Size(0) : access.map.strides[axis];
    lines += static_cast<int>(std::min<int64_t>(stride, 8));
  }
  return lines;
}

Task loop_task(Step step) {
  order_axes(step);
  Task task{.kept_rank = step.rank()};
  if (const Access* reduction = first_reduction(step)) {
    task.kept_rank -= static_cast<int>(std::ranges::count(reduction->map.strides, ir::Size(0)));
    task.spreads_terms = task.kept_rank == 0 ||
                         lines_along(step, step.rank() - 1) < lines_along(step, task.kept_rank - 1);
  }
  task.step = std::move(step);
  return task;
}

/// A loop that stores what it loads, or reduces it.
Step moving_loop(ir::Sizes extents, const Access& from, std::initializer_list<Access> targets) {
  Step step{.extents = std::move(extents)};
  const loops::Register value =
      append(step, {.kind = loops::Instruction::Kind::Load, .dtype = from.dtype}, from);
  for (Access target : targets) {
    target.value = value;
    step.accesses.push_back(std::move(target));
  }
  return step;
}

class TaskMaker {
 public:
  TaskMaker(const ir::Graph& graph, ir::Device device, int multiprocessors)
      : graph_(graph), device_(device), multiprocessors_(multiprocessors) {}

  Tasks run(loops::LoweredGraph lowered) && {
    tasks_.buffers = std::move(lowered.buffers);
    tasks_.literals = std::move(lowered.literals);
    checks_ = std::ranges::count(graph_.nodes(), ir::Op::Check, &ir::Node::op);
    if (checks_ > 0) {
      tasks_.verdicts = add_buffer(checks_);
      device_verdicts_ = add_buffer(checks_);
    }
    for (Step& step : lowered.steps) {
      const Routine* routine = step.routine();
      if (step.loop() != nullptr) {
        add_loop(std::move(step));
      } else if (routine != nullptr && routine->kind == Routine::Kind::Check) {
        add_check(step);
      } else if (is_feed(step)) {
        const Access& from = step.accesses.front();
        const BufferId to = step.accesses.back().buffer;
        tasks_.feeds.push_back({to, from.buffer, from.map.offset * ir::byte_size(from.dtype),
                                tasks_.buffers[to].bytes});
      } else {
        tasks_.list.push_back({std::move(step)});
      }
    }
    return std::move(tasks_);
  }

 private:
  BufferId add_buffer(int64_t bytes) {
    tasks_.buffers.push_back({.bytes = bytes, .device = device_});
    return static_cast<BufferId>(tasks_.buffers.size() - 1);
  }

  bool is_feed(const Step& step) const {
    if (step.routine() == nullptr || step.routine()->kind != Routine::Kind::Transfer) {
      return false;
    }
    const loops::Buffer& from = tasks_.buffers[step.accesses.front().buffer];
    const loops::Buffer& to = tasks_.buffers[step.accesses.back().buffer];
    return from.device.is_cpu() && from.home == Home::Input && to.home == Home::Arena &&
           to.bytes <= kMostFedBytes;
  }

  void add_loop(Step step) {
    Task task = loop_task(std::move(step));
    for (const Access& access : task.step.accesses) {
      if (access.buffer == loops::kNoBuffer) {
        continue;
      }
      const loops::Buffer& buffer = tasks_.buffers[access.buffer];
      if (buffer.device != device_) {
        throw Unsupported("an op on the GPU writes to a tensor on another device");
      }
      task.condition = access.writes() && buffer.home == Home::Input ? passed_ : task.condition;
    }

    task.splits = choose_splits(task, multiprocessors_);
    std::vector<Step> finishes;
    for (Access& access : task.step.accesses) {
      if (task.splits > 1 && access.mode == Mode::Reduce) {
        const int64_t outputs = task.outputs();
        const BufferId partial = add_buffer(task.splits * outputs * ir::byte_size(access.dtype));
        finishes.push_back(finishing_loop(access, partial, task.splits, outputs));
        finishes.back().origins = task.step.origins;
        access.buffer = partial;
      }
    }
    tasks_.list.push_back(std::move(task));
    for (Step& finish : finishes) {
      add_loop(std::move(finish));
    }
  }

  static Step finishing_loop(Access result, BufferId partial, int64_t splits, int64_t outputs) {
    const size_t rank = outputs > 1 ? 2 : 1;
    const auto first = [&](ir::Dims dims) {
      dims.resize(rank);
      return dims;
    };
    result.map.strides = first({0, 1});
    return moving_loop(first({splits, outputs}),
                       {partial, result.dtype, {.strides = first({outputs, 1})}}, {result});
  }

  /// See Note [Checks on a GPU].
  void add_check(const Step& check) {
    constexpr auto kBool = ir::DType::Bool;
    const loops::IndexMap own{.offset = std::ssize(tasks_.checks)};
    tasks_.checks.push_back(
        {&graph_[check.routine()->value], static_cast<int>(tasks_.list.size())});
    Step store = moving_loop(
        {}, {check.accesses.front().buffer, kBool},
        {{tasks_.verdicts, kBool, own, Mode::Write}, {device_verdicts_, kBool, own, Mode::Write}});
    store.origins = check.origins;
    add_loop(std::move(store));

    if (std::ssize(tasks_.checks) < checks_) {
      return;
    }
    passed_ = checks_ == 1 ? device_verdicts_ : add_buffer(1);
    if (checks_ > 1) {
      add_loop(moving_loop({checks_}, {device_verdicts_, kBool, {.strides = {1}}},
                           {{passed_, kBool, {.strides = {0}}, Mode::Reduce, ir::Combine::Min}}));
    }
  }

  const ir::Graph& graph_;
  const ir::Device device_;
  const int multiprocessors_;
  Tasks tasks_;
  int64_t checks_ = 0;
  BufferId device_verdicts_ = loops::kNoBuffer;
  /// Whether all checks have passed. Set after the last, which every write to an input follows.
  BufferId passed_ = loops::kNoBuffer;
};

}  // namespace

Tasks make_tasks(const ir::Graph& graph, ir::Device device, int multiprocessors) {
  RoutineNames routines;
  loops::LoweredGraph lowered =
      with_sufficient_stack([&] { return loops::lower(graph, /*recomputes=*/false, routines); });
  postpone_new_contents(lowered);
  merge_loops(lowered, reduces_alike);
  commit_writes(lowered);
  return TaskMaker(graph, device, multiprocessors).run(std::move(lowered));
}

}  // namespace stoker::cuda
