#include "cuda/plan/plan.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "cuda/kernels/copy_kernel.h"
#include "loops/allocation.h"
#include "loops/describe.h"
#include "support/check.h"
#include "support/rounding.h"

namespace stoker::cuda {
namespace {

using loops::BufferId;

/// Enough for any dtype, and for the widest loads of ATen's kernels.
constexpr int64_t kAlignment = 16;

struct Lifetime {
  int32_t first = -1;
  int32_t last = -1;
};

std::vector<Lifetime> find_lifetimes(const Plan& plan) {
  std::vector<Lifetime> lifetimes(plan.tasks.buffers.size());
  int32_t time = 0;
  const auto note = [&](BufferId buffer) {
    if (buffer != loops::kNoBuffer) {
      Lifetime& lifetime = lifetimes[buffer];
      lifetime = {lifetime.first < 0 ? time : lifetime.first, time};
    }
  };
  const auto note_task = [&](const Task* task) {
    note(task->condition);
    for (const loops::Access& access : task->step.accesses) {
      note(access.buffer);
    }
  };
  for (const Feed& feed : plan.tasks.feeds) {
    note(feed.to);
  }
  for (const Stage& stage : plan.stages) {
    if (stage.library) {
      note_task(stage.slot.library);
    }
    for (const Chain& chain : stage.slot.chains) {
      std::ranges::for_each(chain.tasks, note_task);
    }
    ++time;
  }
  return lifetimes;
}

/// A graph knows where a call that it holds puts its results. Any other call's are copied.
std::vector<bool> find_adopted(const Plan& plan) {
  std::vector<bool> is_adopted(plan.tasks.buffers.size());
  for (const Stage& stage : plan.stages) {
    if (!stage.library || !stage.fits_graph()) {
      continue;
    }
    for (const int position : stage.library->fresh) {
      if (const BufferId buffer = stage.slot.library->step.accesses[position].buffer;
          buffer != loops::kNoBuffer) {
        is_adopted[buffer] = true;
      }
    }
  }
  return is_adopted;
}

void place_buffers(Plan& plan, ir::Device device) {
  using Home = Placement::Home;
  using Source = loops::Buffer::Home;
  const std::vector<Lifetime> lifetimes = find_lifetimes(plan);
  const std::vector<bool> is_adopted = find_adopted(plan);
  std::vector<loops::Allocation> allocations;
  for (BufferId id = 0; id < std::ssize(plan.tasks.buffers); ++id) {
    const loops::Buffer& buffer = plan.tasks.buffers[id];
    const auto [first, last] = lifetimes[id];
    Placement& place = plan.placements.emplace_back();
    if (id == plan.tasks.verdicts) {
      place = {Home::Verdicts};
    } else if (buffer.home == Source::Input || buffer.home == Source::Output) {
      const int64_t before = buffer.home == Source::Output ? std::ssize(plan.graph.inputs()) : 0;
      place = {Home::Caller, before + buffer.index};
    } else if (buffer.device != device) {
      if (!buffer.device.is_cpu()) {
        throw Unsupported("an op on one GPU gives a result on another");
      }
      place = {Home::HostArena, plan.host_arena_bytes};
      plan.host_arena_bytes += round_up(buffer.bytes, kAlignment);
    } else if (buffer.home == Source::Literal) {
      place = {Home::Literals, std::ssize(plan.literals)};
      plan.literals.resize(place.position + round_up(buffer.bytes, kAlignment));
      std::copy_n(plan.tasks.literals[buffer.index], buffer.bytes,
                  plan.literals.begin() + place.position);
    } else if (is_adopted[id]) {
      place = {Home::Adopted, plan.adopted++};
      plan.stages[last].released.push_back(place.position);
    } else if (first >= 0) {
      allocations.push_back({std::max<int64_t>(buffer.bytes, 1), first, last});
    }
  }
  plan.arena_bytes = loops::pack_allocations(allocations);
  for (size_t id = 0, next = 0; id < lifetimes.size(); ++id) {
    if (plan.placements[id].home == Home::Arena && lifetimes[id].first >= 0) {
      plan.placements[id].position = allocations[next++].offset;
    }
  }
}

std::vector<Port> ports_of(const ir::Graph& graph, ir::Device device) {
  std::vector<Port> ports;
  for (const std::span<const ir::Value> values : {graph.inputs(), graph.outputs()}) {
    for (const ir::Value value : values) {
      const bool is_input = ports.size() < graph.inputs().size();
      const ir::Type& type = graph.type(value);
      ports.push_back({type.bytes(), type.device == device, is_input, !is_input});
    }
  }
  for (const ir::Write& write : graph.writes()) {
    ports[write.input].is_written = true;
  }
  return ports;
}

void load_kernels(Plan& plan, Gpu& gpu) {
  std::vector<KernelSource> sources{copy_kernel()};
  std::map<Digest, size_t> positions;
  for (Stage& stage : plan.stages) {
    if (stage.launch && positions.emplace(stage.launch->source.key, sources.size()).second) {
      sources.push_back(stage.launch->source);
    }
  }
  const std::vector<Gpu::Kernel> kernels = gpu.load(sources, plan.kernel_counts);
  plan.copy_kernel = kernels.front();
  for (Stage& stage : plan.stages) {
    if (stage.launch) {
      stage.kernel = kernels[positions.at(stage.launch->source.key)];
      stage.launch->source.emit = nullptr;
    }
  }
}

}  // namespace

Plan::Plan(ir::Graph source, Gpu& gpu)
    : graph(std::move(source)),
      tasks(make_tasks(graph, gpu.device(), gpu.multiprocessors())),
      ports(ports_of(graph, gpu.device())) {
  for (Slot& slot : schedule(graph, tasks, gpu.multiprocessors())) {
    Stage& stage = stages.emplace_back(Stage{std::move(slot)});
    if (const Task* task = stage.slot.library) {
      stage.library = make_library_step(graph, task->step, gpu.device());
      aten_calls += task->step.can_fail() ? 1 : 0;
    } else {
      stage.launch = make_launch(stage.slot.chains, gpu.multiprocessors());
    }
  }
  place_buffers(*this, gpu.device());
  load_kernels(*this, gpu);
}

std::string describe(const Plan& plan) {
  using loops::counted;
  std::ostringstream details;
  int64_t loop_count = 0;
  int64_t kernels = 0;
  std::map<std::string, int64_t> library;
  for (const Stage& stage : plan.stages) {
    details << "stage " << &stage - plan.stages.data() << ": ";
    if (const Task* task = stage.slot.library) {
      ++library[(task->step.is_product() ? "matmul" : task->step.routine()->name) +
                (stage.fits_graph() ? "" : ", outside CUDA graphs,")];
      describe_step(details, task->step);
      details << '\n';
      continue;
    }
    ++kernels;
    details << counted(stage.launch->blocks, "block") << " of " << stage.launch->threads << '\n';
    for (const Chain& chain : stage.slot.chains) {
      for (const char* lead = "  "; const Task* task : chain.tasks) {
        ++loop_count;
        describe_step(details << std::exchange(lead, "    then "), task->step);
        details << '\n';
      }
    }
  }
  std::ostringstream out;
  out << counted(loop_count, "loop") << " in " << counted(kernels, "kernel") << ", and "
      << counted(std::ssize(plan.stages) - kernels, "step") << " of ATen\n";
  for (const auto& [name, count] : library) {
    out << "left to ATen: " << name << " x" << count << '\n';
  }
  out << "arena: " << loops::size_text(plan.arena_bytes) << '\n' << details.view();
  return std::move(out).str();
}

}  // namespace stoker::cuda
