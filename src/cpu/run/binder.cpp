#include "cpu/run/binder.h"

#include <algorithm>
#include <numeric>

#include "cpu/run/long_columns.h"
#include "cpu/run/streams.h"
#include "loops/describe.h"
#include "runtime/combine.h"
#include "support/check.h"

namespace stoker::cpu {
namespace {

using Home = loops::Buffer::Home;

/// The matrices of a product's step. `first` is the first axis that they keep.
MatMulTypes types_of(const loops::Step& step, int first, ir::SymbolValues values) {
  const auto matrix = [&](loops::Product::Operand operand, int missing) {
    const loops::Access& access = step.accesses[operand];
    ir::Type type{access.dtype};
    const int m = step.rank() - 3;
    // B lies as k by n, the others as the axes do.
    for (int axis = first; axis < step.rank(); ++axis) {
      const int from = operand == loops::Product::B && axis > m ? (2 * m) + 3 - axis : axis;
      if (axis != m + missing) {
        type.sizes.push_back(step.extents[from].at(values));
        type.strides.push_back(access.map.strides[from].at(values));
      }
    }
    return type;
  };
  MatMulTypes types{matrix(loops::Product::A, 1), matrix(loops::Product::B, 0),
                    matrix(loops::Product::C, 2)};
  types.has_short_sums = std::get<loops::Product>(step.work).has_short_sums;
  if (step.accesses.size() > loops::Product::Addend) {
    types.addend = matrix(loops::Product::Addend, 2);
  }
  return types;
}

std::string name_of(const Command& command) {
  const loops::Step& step = *command.step;
  return step.loop() != nullptr ? name_of_loop(step)
         : step.is_product()    ? "matmul"
                                : step.routine()->name;
}

std::string name_of(const Stage& stage) {
  constexpr size_t kMostParts = 4;
  std::string name = "stoker::";
  for (size_t i = 0; i < std::min(stage.commands.size(), kMostParts); ++i) {
    name.append(i == 0 ? "" : "+").append(name_of(stage.commands[i]));
  }
  return stage.commands.size() > kMostParts
             ? concat(name, "+", stage.commands.size() - kMostParts, "_more")
             : name;
}

bool is_static(const loops::Step& step, const loops::LoweredGraph& lowered) {
  const auto is_fixed = [&](const loops::Access& access) {
    return access.map.is_static() && (access.buffer == loops::kNoBuffer ||
                                      lowered.buffers[access.buffer].bytes.is_constant());
  };
  return step.extents.is_constant() && std::ranges::all_of(step.accesses, is_fixed) &&
         (step.routine() == nullptr || !step.routine()->bind);
}

}  // namespace

Binder::Binder(const loops::LoweredGraph& lowered, std::shared_ptr<const Schedule> schedule,
               Interface interface, const Conditions& conditions, jit::KernelBatch& kernels)
    : lowered_(lowered),
      schedule_(std::move(schedule)),
      conditions_(conditions),
      outputs_(interface.outputs),
      packs_(lowered, *schedule_),
      plan_{.threads = conditions.threads, .interface = interface, .draws = schedule_->draws} {
  for (loops::BufferId buffer = 0; buffer < std::ssize(lowered.buffers); ++buffer) {
    homes_.push_back(home_of(buffer));
  }
  for (loops::BufferId buffer = 0; buffer < std::ssize(homes_); ++buffer) {
    if (const loops::BufferId in_place_result = schedule_->live_ranges[buffer].in_place_result;
        in_place_result != loops::kNoBuffer) {
      homes_[buffer] = homes_[in_place_result];
    }
  }
  for (const Chain& chain : schedule_->chains) {
    add_stage(chain, kernels);
  }
  std::vector<int32_t> all(plan_.stages.size());
  std::iota(all.begin(), all.end(), 0);
  bind_stages(all);
}

void Binder::bind(ir::SymbolValues values) {
  conditions_.values = values;
  bind_stages(symbolic_stages_);
}

Address Binder::home_of(loops::BufferId id) {
  const loops::Buffer& buffer = lowered_.buffers[id];
  const Schedule::LiveRange& range = schedule_->live_ranges[id];
  const auto index = static_cast<int32_t>(buffer.index);
  switch (buffer.home) {
    case Home::Input:
      return {.base = kFirstInputBase + index};
    case Home::Output:
      outputs_[index] = {buffer.bytes,
                         range.first < 0 ? range.first : schedule_->waves[range.first].first};
      return {.base = plan_.interface.first_output_base() + index};
    case Home::Literal:
      return {.base = plan_.interface.first_literal_base() + index};
    case Home::Arena:
      break;
  }
  if (range.first < 0 || range.is_private || range.in_place_result != loops::kNoBuffer) {
    return {};
  }
  // Even an empty buffer has an address of its own.
  buffer_bytes_.push_back(buffer.bytes == 0 ? ir::Size(1) : buffer.bytes);
  return allocate_for(range.first, range.last);
}

Address Binder::allocate_for(int32_t first, int32_t last) {
  return plan_.allocate(
      {.first = schedule_->waves[first].first, .last = schedule_->waves[last].last});
}

void Binder::add_stage(const Chain& chain, jit::KernelBatch& kernels) {
  const auto at = static_cast<int32_t>(plan_.stages.size());
  Stage stage{.wave_length = schedule_->waves[at].last - at + 1, .scratch = allocate_for(at, at)};
  bool is_symbolic = false;
  for (const Chain::Member& member : chain.members) {
    const loops::Step& step = lowered_.steps[member.step];
    Command command{.step = &step};
    if (step.loop() != nullptr) {
      command.loop = add_loop_kernel(step, kernels);
    } else if (step.is_product()) {
      command.product.emplace(types_of(step, 0, conditions_.values), kernels);
    } else if (step.routine()->kind == loops::Routine::Kind::Call) {
      ++plan_.aten_calls;
    }
    stage.commands.push_back(std::move(command));
    is_symbolic = is_symbolic || !is_static(step, lowered_);
  }
  stage.name = name_of(stage);
  plan_.stages.push_back(std::move(stage));
  if (is_symbolic) {
    symbolic_stages_.push_back(at);
  }
}

void Binder::bind_stages(std::span<const int32_t> stages) {
  plan_.values.clear();
  plan_.allocations.resize(buffer_bytes_.size() + plan_.stages.size());
  for (const int32_t at : stages) {
    bind_stage(at);
  }
  packs_.bind(plan_);
  assign_next_weights(plan_, lowered_, conditions_);
  place_allocations();
  plan_.values.assign(conditions_.values.begin(), conditions_.values.end());
}

void Binder::bind_stage(int32_t at) {
  const Chain& chain = schedule_->chains[at];
  const int64_t units = value_of(chain.units);
  Stage& stage = plan_.stages[at];
  stage.tiling = tiling_of(*schedule_, at, lowered_, conditions_);
  stage.partial_elements = 0;
  plan_.allocation_at(stage.scratch).bytes = 0;
  place_private_buffers(at, units);
  for (size_t i = 0; i < chain.members.size(); ++i) {
    bind_command(chain.members[i].cut, units, stage.commands[i], stage);
  }
  assign_streams(stage, chain, lowered_, conditions_);
}

Address Binder::allocate_per_worker(int64_t bytes, const Stage& stage) {
  int64_t& used = plan_.allocation_at(stage.scratch).bytes;
  const Address address{stage.scratch.base, used, 0, loops::padded(bytes)};
  used += address.per_worker * stage.tiling.threads();
  return address;
}

void Binder::place_private_buffers(int32_t at, int64_t units) {
  const std::vector<loops::BufferId>& buffers = schedule_->private_buffers[at];
  if (buffers.empty()) {
    return;
  }
  Stage& stage = plan_.stages[at];
  stage.private_bytes = 0;
  c10::SmallVector<loops::Allocation, 16> tiles;
  for (const loops::BufferId buffer : buffers) {
    const int64_t bytes = value_of(lowered_.buffers[buffer].bytes);
    const Schedule::LiveRange& range = schedule_->live_ranges[buffer];
    tiles.push_back({bytes / units * stage.tiling.largest, range.first_member, range.last_member});
    stage.private_bytes += bytes;
  }
  const Address memory = allocate_per_worker(loops::pack_allocations(tiles), stage);
  for (size_t i = 0; i < buffers.size(); ++i) {
    homes_[buffers[i]] = memory;
    homes_[buffers[i]].offset += tiles[i].offset;
  }
}

void Binder::bind_command(const Cut& cut, int64_t units, Command& command, Stage& stage) {
  const loops::Step& step = *command.step;
  const bool is_tiled = stage.tiling.tiles() > 1;
  command.extents = step.extents.at(conditions_.values);
  command.axis = is_tiled ? cut.axis : -1;
  command.per_unit = is_tiled ? command.extents[cut.axis] / units : 0;
  command.addresses.clear();
  command.totals.clear();
  for (const loops::Access& access : step.accesses) {
    const int64_t size = ir::byte_size(access.dtype);
    Address address = access.buffer == loops::kNoBuffer ? Address{} : homes_[access.buffer];
    address.offset += value_of(access.map.offset) * size;
    if (is_tiled && address.per_worker == 0) {
      address.per_unit = value_of(access.map.strides[cut.axis]) * command.per_unit * size;
    }
    command.addresses.push_back(address);
    if (access.mode >= loops::Access::Mode::Reduce) {
      bind_total(access, command, stage);
    }
  }

  if (step.loop() != nullptr) {
    command.loop.bind(conditions_.values);
  } else if (step.is_product()) {
    MatMulTypes types = types_of(step, is_tiled ? step.rank() - 3 : 0, conditions_.values);
    if (!command.totals.empty()) {
      // It sums a tile at a time, so what it spends on `c` counts for each.
      types.addend = types.c;
      types.a.sizes[1] = types.b.sizes[0] = stage.tiling.largest * command.per_unit;
    }
    command.product = command.product->with_types(std::move(types));
  } else if (step.routine()->bind) {
    command.routine = step.routine()->bind(conditions_.values);
  }
}

void Binder::bind_total(const loops::Access& access, Command& command, Stage& stage) {
  const bool is_product = command.step->is_product();
  const int64_t bytes = value_of(lowered_.buffers[access.buffer].bytes);
  Total total{.access = static_cast<int32_t>(command.addresses.size() - 1),
              .combine = access.combine,
              .dtype = access.dtype,
              .count = bytes / ir::byte_size(access.dtype),
              .clears = !is_product && accumulates(access),
              .is_partial = command.axis >= 0 && is_partial(access, command.axis)};
  if (total.is_partial) {
    const int64_t rows = stage.tiling.largest * command.per_unit;
    if (access.mode == loops::Access::Mode::Scatter) {
      total.clears = total.adds_to_result = true;
      total.tiles_per_flush = stage.tiling.longest_share;
    } else if (is_product || total.clears) {
      total.tiles_per_flush =
          std::max<int64_t>(kRowsBetweenFlushes * (is_product ? 32 : 1) / rows, 1);
    }
    total.result = std::exchange(command.addresses.back(), allocate_per_worker(bytes, stage));
    if (stage.tiling.longest_share > total.tiles_per_flush) {
      total.running = allocate_per_worker(
          total.count * ir::byte_size(runtime::accumulator_of(total.combine, total.dtype)), stage);
    }
    stage.partial_elements += total.count;
  } else if (command.axis >= 0) {
    total.count /= stage.tiling.bounds.back();
  }
  if (!is_product && is_long_column(access, command.extents_of(stage.tiling.largest))) {
    const int64_t count = total.count_in(stage.tiling.largest, command.axis >= 0);
    total.wide = allocate_per_worker(count * ir::byte_size(ir::DType::F64), stage);
  }
  if (total.is_partial || total.clears) {
    command.totals.push_back(total);
  }
}

void Binder::place_allocations() {
  std::vector<loops::Allocation>& allocations = plan_.allocations;
  for (size_t i = 0; i < buffer_bytes_.size(); ++i) {
    allocations[i].bytes = value_of(buffer_bytes_[i]);
  }
  for (loops::Allocation& allocation : allocations) {
    allocation = {allocation.bytes, allocation.first, allocation.last};
  }
  // An output is idle until its first write, so a gradient's buffer can be reused for activations.
  c10::SmallVector<loops::IdleBuffer, 64> idle_buffers;
  for (const auto& [bytes, until] : outputs_) {
    idle_buffers.push_back({value_of(bytes), until});
  }
  loops::reuse_idle_buffers(allocations, idle_buffers);
  plan_.arena_bytes = pack_allocations(allocations);
}

}  // namespace stoker::cpu
