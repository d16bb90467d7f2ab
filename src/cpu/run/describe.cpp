#include "cpu/run/describe.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "loops/describe.h"
#include "support/check.h"

namespace stoker::cpu {
namespace {

using loops::counted;
using loops::size_text;

void summarize(std::ostream& out, const Plan& plan) {
  int64_t loops = 0;
  int64_t products = 0;
  int64_t private_bytes = 0;
  std::map<std::string, int64_t> calls;
  for (const Stage& stage : plan.stages) {
    private_bytes += stage.private_bytes;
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
  for (size_t symbol = 0, shown = 0; symbol < plan.values.size(); ++symbol) {
    if (plan.values[symbol] != 0) {
      out << (shown++ == 0 ? "last bound to s" : ", s") << symbol << " = " << plan.values[symbol]
          << (symbol + 1 == plan.values.size() ? "\n" : "");
    }
  }
  for (const auto& [name, count] : calls) {
    out << "left to ATen: " << name << " x" << count << '\n';
  }
  out << "arena: " << size_text(plan.arena_bytes) << "; a further " << size_text(private_bytes)
      << " exists only a tile at a time\n";
}

}  // namespace

std::string describe(const Plan& plan) {
  std::ostringstream out;
  summarize(out, plan);
  const std::vector<int64_t> live_bytes = plan.live_bytes();
  for (const Stage& stage : plan.stages) {
    out << "stage " << &stage - plan.stages.data() << ": ";
    if (stage.tiling.tiles() > 1) {
      out << counted(stage.tiling.tiles(), "tile") << " on "
          << counted(stage.tiling.threads(), "thread") << ", ";
    }
    out << size_text(live_bytes[&stage - plan.stages.data()]) << " alive\n";
    for (const Command& command : stage.commands) {
      out << "  ";
      describe_step(out, *command.step);
      out << '\n';
    }
  }
  return std::move(out).str();
}

}  // namespace stoker::cpu
