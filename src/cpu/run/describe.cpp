#include "cpu/run/describe.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <set>
#include <sstream>

#include "ir/traits.h"
#include "support/check.h"
#include "support/redact.h"

namespace stoker::cpu {
namespace {

std::string size_text(int64_t bytes) {
  const bool is_large = bytes >= int64_t{1} << 20;
  return concat(std::fixed, std::setprecision(1),
                static_cast<double>(bytes) / (is_large ? 1 << 20 : 1 << 10),
                is_large ? " MiB" : " KiB");
}

std::string counted(int64_t count, std::string_view noun) {
  return concat(count, ' ', noun, count == 1 ? "" : "s");
}

/// The first few of `items`, between `open` and `close`.
void list(std::ostream& out, const std::set<std::string>& items, std::string_view open) {
  constexpr size_t kMostItems = 8;
  size_t shown = 0;
  for (const std::string& item : items) {
    out << (shown == 0 ? open : ", ");
    if (++shown > kMostItems) {
      out << "...";
      return;
    }
    out << item;
  }
}

void describe_step(std::ostream& out, const loops::Step& step) {
  out << title_of(step);
  if (step.loop() != nullptr) {
    const auto writes = std::ranges::count_if(step.accesses, &loops::Access::writes);
    out << ' ' << std::ssize(step.accesses) - writes << " in, " << writes << " out";
  }
  std::set<std::string> ops;
  std::set<std::string> lines;
  for (const ir::Origin* origin : step.origins) {
    if (!origin->op.empty()) {
      ops.emplace(ir::short_name(origin->op));
    }
    if (!origin->file.empty()) {
      lines.insert(concat(file_name(origin->file), ':', origin->line));
    }
  }
  list(out, ops, " from ");
  list(out, lines, " at ");
}

void summarize(std::ostream& out, const Plan& plan) {
  int64_t loops = 0;
  int64_t products = 0;
  std::map<std::string, int64_t> calls;
  for (const Stage& stage : plan.stages) {
    for (const Command& command : stage.commands) {
      const loops::Routine* routine = command.step->routine();
      loops += command.step->loop() != nullptr ? 1 : 0;
      products += command.step->is_product() ? 1 : 0;
      if (routine != nullptr && routine->kind == loops::Routine::Kind::Call) {
        ++calls[routine->name];
      }
    }
  }
  out << counted(loops, "loop") << ", " << counted(products, "product") << " and "
      << counted(plan.aten_calls, "ATen call") << " in "
      << counted(std::ssize(plan.stages), "stage") << ", on " << counted(plan.threads, "thread")
      << '\n';
  for (const auto& [name, count] : calls) {
    out << "left to ATen: " << name << " x" << count << '\n';
  }
  out << "arena: " << size_text(plan.arena_bytes) << "; a further " << size_text(plan.private_bytes)
      << " exists only a tile at a time\n";
}

}  // namespace

std::string title_of(const loops::Step& step) {
  std::ostringstream out;
  if (const loops::Routine* routine = step.routine()) {
    out << (routine->kind == loops::Routine::Kind::Call ? "call " : "") << routine->name;
  } else {
    out << (step.is_product() ? "matmul" : "loop " + name_of_loop(step)) << " [";
    for (int axis = 0; axis < step.rank(); ++axis) {
      out << (axis == 0 ? "" : ",") << step.extents[axis];
    }
    out << ']';
  }
  return std::move(out).str();
}

std::string describe(const Plan& plan) {
  std::ostringstream out;
  summarize(out, plan);
  for (const Stage& stage : plan.stages) {
    out << "stage " << &stage - plan.stages.data() << ": ";
    if (stage.tiling.tiles() > 1) {
      out << counted(stage.tiling.tiles(), "tile") << " on "
          << counted(stage.tiling.threads(), "thread") << ", ";
    }
    out << size_text(stage.live_bytes) << " alive\n";
    for (const Command& command : stage.commands) {
      out << "  ";
      describe_step(out, *command.step);
      out << '\n';
    }
  }
  return std::move(out).str();
}

}  // namespace stoker::cpu
