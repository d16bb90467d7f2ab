// Runs one stage of a plan, or one wave.

#include "cpu/products/blocking.h"
#include "cpu/run/long_columns.h"
#include "cpu/run/plan.h"
#include "runtime/combine.h"
#include "runtime/parallel.h"

namespace stoker::cpu {
namespace {

using Bases = std::span<std::byte* const>;
using Pointers = c10::SmallVector<void*, 32>;

/// The tasks into which a thread's work in a wave is cut, so that others can take some.
constexpr int64_t kWaveParts = 7;

/// A tile on a thread.
struct Place {
  Bases bases;
  ir::SymbolValues values;
  int64_t worker = 0;
  int64_t first_unit = 0;
  int64_t units = 1;
  /// Among the tiles of the thread's share.
  int64_t ordinal = 0;
  bool is_last = true;

  void* operator()(const Address& address) const {
    // Integers, since positions are offsets from null.
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<void*>(reinterpret_cast<intptr_t>(bases[address.base]) +
                                   address.offset + (first_unit * address.per_unit) +
                                   (worker * address.per_worker));
  }

  void resolve(const Command& command, Pointers& pointers) const {
    pointers.resize_for_overwrite(command.addresses.size());
    for (size_t i = 0; i < pointers.size(); ++i) {
      pointers[i] = (*this)(command.addresses[i]);
    }
  }
};

/// Runs the matrices of a batch one by one, from `axis` inwards.
void run_batch(const Command& command, const ir::Dims& extents, int axis, std::array<char*, 4> at,
               ir::SymbolValues values) {
  const loops::Step& step = *command.step;
  if (axis == step.rank() - 3) {
    return command.product->run_part({at[0], at[1], at[2], at[3]}, extents[axis], extents.back());
  }
  for (int64_t i = 0; i < extents[axis]; ++i) {
    run_batch(command, extents, axis + 1, at, values);
    for (size_t operand = 0; operand < step.accesses.size(); ++operand) {
      const loops::Access& access = step.accesses[operand];
      at.at(operand) += access.map.strides[axis].at(values) * ir::byte_size(access.dtype);
    }
  }
}

void run_product(const Command& command, const ir::Dims& extents, const Pointers& pointers,
                 const Place& place, products::Lookahead::Cursor* ahead) {
  MatMulOperands operands{
      pointers[loops::Product::A],
      pointers[loops::Product::B],
      pointers[loops::Product::C],
      pointers.size() > loops::Product::Addend ? pointers[loops::Product::Addend] : nullptr,
      place(command.packed),
      ahead};
  if (command.axis < 0) {
    operands.upcoming = {static_cast<const std::byte*>(place(command.next_weight)),
                         static_cast<size_t>(command.next_weight_bytes)};
    return command.product->run(operands);
  }
  if (extents.size() > 3) {
    std::array<char*, 4> first{};
    for (size_t i = 0; i < pointers.size(); ++i) {
      first.at(i) = static_cast<char*>(pointers[i]);
    }
    return run_batch(command, extents, 0, first, place.values);
  }
  if (!command.totals.empty() && place.ordinal % command.totals[0].tiles_per_flush != 0) {
    operands.addend = operands.c;
  }
  command.product->run_part(operands, extents[0], extents[2]);
}

void run_loop(const Command& command, const ir::Dims& extents, const Pointers& pointers,
              const Place& place) {
  c10::SmallVector<LongColumn, 4> columns;
  for (const Total& total : command.totals) {
    if (total.wide.base != kNullBase) {
      columns.push_back({&command.step->accesses[total.access], pointers[total.access],
                         place(total.wide), total.count_in(place.units, command.axis >= 0)});
    }
  }
  if (!columns.empty()) {
    return run_in_blocks(*command.step, command.loop, pointers, extents, columns, place.values);
  }
  command.loop.kernel.as<LoopFunction>()(pointers.data(), extents.data(),
                                         command.loop.arguments.data());
}

void clear(const Total& total, void* data, const Place& place, bool is_tiled) {
  if (total.adds_to_result && place.worker == 0) {
    return;
  }
  if (total.clears && (!total.is_partial || place.ordinal % total.tiles_per_flush == 0)) {
    runtime::fill_identity(total.combine, total.dtype, data, total.count_in(place.units, is_tiled));
  }
}

void flush(const Total& total, const void* data, const Place& place) {
  if (total.flushes() && (place.is_last || (place.ordinal + 1) % total.tiles_per_flush == 0)) {
    runtime::accumulate(place.ordinal < total.tiles_per_flush ? ir::Combine::Assign : total.combine,
                        runtime::accumulator_of(total.combine, total.dtype), place(total.running),
                        total.dtype, data, total.count);
  }
}

/// Folds one of `parts` slices of the threads' copies into the result.
void finish(const Stage& stage, const Command& command, const Total& total, Bases bases,
            int64_t part, int64_t parts) {
  const int64_t first = total.count * part / parts;
  const int64_t count = (total.count * (part + 1) / parts) - first;
  const auto slice = [&](const Address& location, ir::DType dtype, int64_t worker) {
    return static_cast<char*>(Place{.bases = bases, .worker = worker}(location)) +
           (first * ir::byte_size(dtype));
  };
  const ir::DType dtype =
      total.flushes() ? runtime::accumulator_of(total.combine, total.dtype) : total.dtype;
  const Address& copies = total.flushes() ? total.running : command.addresses[total.access];
  void* result = slice(total.result, total.dtype, 0);
  void* sum = total.flushes() ? slice(copies, dtype, 0) : result;
  for (int64_t worker = 1; worker < stage.tiling.threads(); ++worker) {
    runtime::accumulate(total.combine, dtype, sum, dtype, slice(copies, dtype, worker), count);
  }
  if (total.flushes()) {
    runtime::accumulate(ir::Combine::Assign, total.dtype, result, dtype, sum, count);
  }
}

void finish_partials(std::span<const Stage> stages, Bases bases) {
  // Enough elements to pay for waking the threads again.
  constexpr int64_t kManyElements = 65'536;
  int64_t elements = 0;
  int64_t threads = 1;
  for (const Stage& stage : stages) {
    elements += stage.partial_elements * (stage.tiling.threads() - 1);
    threads = std::max(threads, stage.tiling.threads());
  }
  const int64_t parts = elements > kManyElements ? threads : 1;
  runtime::parallel_tasks(parts, [&](int64_t part, int /*worker*/) {
    for (const Stage& stage : stages) {
      for (const Command& command : stage.commands) {
        for (const Total& total : command.totals) {
          if (total.is_partial) {
            finish(stage, command, total, bases, part, parts);
          }
        }
      }
    }
  });
}

products::Lookahead::Cursor* look_ahead(const Command& command, const Place& place,
                                        products::Lookahead& lookahead) {
  for (const auto& [address, is_of_next_tile] : command.streams) {
    const int64_t bytes = place.units * address.per_unit;
    // It may lie beyond the buffer, which does a prefetch no harm.
    Address first = address;
    first.offset += is_of_next_tile ? bytes : 0;
    lookahead.add(place(first), bytes);
  }
  return lookahead.start(place.units * command.steps_per_unit);
}

void run_packs(const Stage& stage, const Place& whole) {
  // Where each pack's parts end, among all.
  c10::SmallVector<int64_t, 16> ends{0};
  int64_t bytes = 0;
  for (const Pack& pack : stage.packs) {
    ends.push_back(ends.back() + pack.product.pack_parts());
    bytes += pack.product.packed_bytes();
  }
  // A vector of 64 bytes takes some eight cycles.
  const int workers = products::useful_threads(static_cast<double>(bytes) / 8);
  products::run_tasks(ends.back(), workers, [&](int64_t part) {
    const auto index = std::ranges::upper_bound(ends, part) - ends.begin() - 1;
    const Pack& pack = stage.packs[index];
    pack.product.pack_part(whole(pack.from), whole(pack.to), part - ends[index]);
  });
}

void run_tile(const Stage& stage, const Place& place) {
  Pointers pointers;
  ir::Dims tile_extents;
  std::optional<products::Lookahead> lookahead;
  products::Lookahead::Cursor* ahead = nullptr;
  for (const Command& command : stage.commands) {
    place.resolve(command, pointers);
    const ir::Dims* extents = &command.extents;
    if (command.axis >= 0) {
      tile_extents = command.extents_of(place.units);
      extents = &tile_extents;
    }
    for (const Total& total : command.totals) {
      if (total.is_partial && !total.flushes() && place.worker == 0) {
        pointers[total.access] = place(total.result);
      }
      clear(total, pointers[total.access], place, command.axis >= 0);
    }
    if (command.product) {
      if (!command.streams.empty()) {
        ahead = look_ahead(command, place, lookahead.emplace());
      }
      run_product(command, *extents, pointers, place, ahead);
    } else {
      run_loop(command, *extents, pointers, place);
    }
    for (const Total& total : command.totals) {
      flush(total, pointers[total.access], place);
    }
  }
}

Place place_of(const Tiling& tiling, const Place& whole, int64_t worker, int64_t tile) {
  return {whole.bases, whole.values, worker, tiling.bounds[tile],
          tiling.bounds[tile + 1] - tiling.bounds[tile]};
}

void run_share(const Stage& stage, const Place& whole, int64_t share) {
  const Tiling& tiling = stage.tiling;
  for (int64_t tile = tiling.shares[share]; tile < tiling.shares[share + 1]; ++tile) {
    Place place = place_of(tiling, whole, share, tile);
    place.ordinal = tile - tiling.shares[share];
    place.is_last = tile + 1 == tiling.shares[share + 1];
    run_tile(stage, place);
  }
}

}  // namespace

loops::Failure run_stage(const Stage& stage, Bases bases, ir::SymbolValues values) {
  const Place whole{bases, values};
  const Command& first = stage.commands.front();
  if (const loops::Routine* routine = first.step->routine()) {
    Pointers pointers;
    whole.resolve(first, pointers);
    return (routine->bind ? first.routine : routine->run)({pointers.data(), pointers.size()});
  }

  if (!stage.packs.empty()) {
    run_packs(stage, whole);
  }
  const Tiling& tiling = stage.tiling;
  if (tiling.threads() == 1) {
    run_share(stage, whole, 0);
  } else if (stage.partial_elements > 0 || tiling.threads() != runtime::thread_count()) {
    runtime::parallel_tasks(tiling.threads(),
                            [&](int64_t share, int) { run_share(stage, whole, share); });
  } else {
    // No result depends on which thread has a tile, so work stealing is allowed.
    runtime::parallel_tasks(tiling.tiles(), [&](int64_t tile, int worker) {
      run_tile(stage, place_of(tiling, whole, worker, tile));
    });
  }
  if (stage.partial_elements > 0) {
    finish_partials({&stage, 1}, bases);
  }
  return std::nullopt;
}

void run_wave(std::span<const Stage> stages, Bases bases, ir::SymbolValues values) {
  const Place whole{bases, values};
  // A thread takes the same share of each stage, but for those of fewer shares, which are dealt
  // out.
  const int64_t threads = runtime::thread_count();
  runtime::parallel_tasks(threads * kWaveParts, [&](int64_t task, int /*worker*/) {
    const int64_t thread = task / kWaveParts;
    int64_t dealt = 0;
    for (auto i = static_cast<size_t>(task % kWaveParts); i < stages.size(); i += kWaveParts) {
      const int64_t shares = stages[i].tiling.threads();
      const int64_t first = shares < threads ? std::exchange(dealt, (dealt + shares) % threads) : 0;
      for (int64_t share = (thread + threads - first) % threads; share < shares; share += threads) {
        run_share(stages[i], whole, share);
      }
    }
  });
  finish_partials(stages, bases);
}

}  // namespace stoker::cpu
