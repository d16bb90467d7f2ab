#include "driver/explain.h"

#include <stoker/ir/text.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <ranges>
#include <set>
#include <sstream>
#include <stdexcept>

#include "report/page.h"
#include "support/check.h"
#include "support/redact.h"

namespace stoker::driver {
namespace {

/// Dynamo passes every parameter as an argument.
constexpr int kMostArgumentsShown = 8;

/// How many lines each list may take.
struct Room {
  size_t obstacles;
  size_t parts;
  size_t programs;
  size_t history;
};
constexpr Room kScreen{.obstacles = 4, .parts = 5, .programs = 3, .history = 6};
constexpr Room kBrief{.obstacles = 1, .parts = 0, .programs = 1, .history = 2};
constexpr Room kSummary{.obstacles = 2, .parts = 3};
constexpr Room kAllRoom{SIZE_MAX, SIZE_MAX, SIZE_MAX, SIZE_MAX};

struct Stage {
  std::string_view name;
  const ir::Graph* (*of)(const Variant&);
};

constexpr std::array kStages{
    Stage{"captured", [](const Variant& v) { return v.captured.get(); }},
    Stage{"joint", [](const Variant& v) { return v.joint.get(); }},
    Stage{"forward",
          [](const Variant& v) { return v.boundary ? v.program.compiled().graph.get() : nullptr; }},
    Stage{"backward",
          [](const Variant& v) {
            return v.backwards.empty() ? nullptr : v.backwards[0].program.compiled().graph.get();
          }},
    Stage{"optimized", [](const Variant& v) { return v.program.compiled().graph.get(); }},
};

void print_indented(std::ostream& out, const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    out << "  " << line << '\n';
  }
}

void print_arguments(std::ostream& out, const Signature& signature) {
  out << '(';
  for (int i = 0; i < std::min(signature.arguments(), kMostArgumentsShown); ++i) {
    const std::optional<int> root = signature.root_of_argument(i);
    out << (i > 0 ? ", " : "")
        << (root ? ir::to_text(signature.roots()[*root].region.type) : "undefined");
  }
  out << (signature.arguments() > kMostArgumentsShown ? ", ...)" : ")");
}

void print_backward(std::ostream& out, const Variant& variant, const Backward& backward) {
  const ir::SizeScope sizes(backward.program.signature().symbols().env.hints());
  const ir::Graph& graph = *backward.program.compiled().graph;
  int64_t bytes = 0;
  for (size_t i = 0; i < backward.saved.size(); ++i) {
    if (variant.saved[backward.saved[i]].from == passes::Partition::Saved::From::Output) {
      bytes += graph.type(graph.inputs()[i]).bytes();
    }
  }
  out << "Its backward, from " << backward.saved.size() << " saved tensors (" << bytes
      << " bytes, inputs aside):\n";
  print_indented(out, backward.program.compiled().executable->describe());
}

void print_program(std::ostream& out, const Variant& variant) {
  out << (variant.boundary ? "Forward" : "Program") << " for ";
  print_arguments(out, variant.program.signature());
  const Signature& signature = variant.program.signature();
  for (const char* lead = " with "; const ir::Guard& guard : signature.guards()) {
    // The arguments' types show which of their sizes are equal.
    if (!signature.symbols().is_replacement(guard)) {
      out << std::exchange(lead, " and ") << ir::to_text(guard);
    }
  }
  out << ", replayed " << variant.replays << " times";
}

/// Such as "87%", of all the work that the budget has seen.
std::string share_of(Cost cost, const Budget& budget) {
  const Cost all = std::max<Cost>(1, budget.replayed() + budget.eager());
  const int64_t percent = std::lround(100 * static_cast<double>(cost) / static_cast<double>(all));
  return percent == 0 && cost > 0 ? "<1%" : concat(percent, '%');
}

/// Prints the first `room` items under a title, and how many more there are.
template <class Items, class Print>
void print_list(std::ostream& out, std::string_view title, const Items& items, size_t room,
                const Print& print) {
  if (items.empty() || room == 0) {
    return;
  }
  out << title << ":\n";
  for (const auto& item : items | std::views::take(std::min(room, items.size()))) {
    out << "  ";
    print(item);
    out << '\n';
  }
  if (items.size() > room) {
    out << "  and " << items.size() - room << " more\n";
  }
}

/// One cause at several lines takes one place, with the costliest line. The order is kept.
void merge_alike(std::vector<Findings::Obstacle>& sorted) {
  std::vector<Findings::Obstacle> merged;
  for (Findings::Obstacle& obstacle : sorted) {
    const auto alike = std::ranges::find(merged, obstacle.refusal.cause,
                                         [](const auto& other) { return other.refusal.cause; });
    if (alike == merged.end()) {
      merged.push_back(std::move(obstacle));
    } else {
      alike->cost += obstacle.cost;
    }
  }
  std::ranges::stable_sort(merged, std::greater(), &Findings::Obstacle::cost);
  sorted = std::move(merged);
}

void print_findings(std::ostream& out, const Budget& budget, Findings findings, const Room& room) {
  std::ranges::stable_sort(findings.obstacles, std::greater(), &Findings::Obstacle::cost);
  merge_alike(findings.obstacles);
  std::ranges::stable_sort(findings.parts, std::greater(), &Findings::Part::cost);
  print_list(out, "Runs eagerly", findings.obstacles, room.obstacles, [&](const auto& obstacle) {
    out << std::setw(4) << share_of(obstacle.cost, budget) << " because "
        << to_text(obstacle.refusal);
  });
  print_list(out, "Replayed", findings.parts, room.parts, [&](const Findings::Part& part) {
    out << std::setw(4) << share_of(part.cost, budget) << ' ' << part.name
        << cite_line(part.where.file, part.where.line) << ", " << part.replays << " times";
  });
  for (const Findings::Part& part : findings.parts) {
    if (!part.kernels.empty()) {
      out << '\n' << part.name << cite_line(part.where.file, part.where.line) << part.kernels;
    }
  }
}

void print_history(std::ostream& out, const std::vector<std::string>& history, size_t room) {
  if (!history.empty()) {
    out << (history.size() > room ? "Latest history:\n" : "History:\n");
  }
  std::set<std::string_view> printed;
  for (const std::string& event : std::span(history).last(std::min(room, history.size()))) {
    print_indented(out, printed.insert(event).second ? event : "  the same again");
  }
}

report::Timeline timeline_of(const Program& program, const Settings& settings) {
  const auto* timed = dynamic_cast<const report::Timed*>(program.compiled().executable.get());
  if (timed == nullptr) {
    throw std::invalid_argument(
        concat("report: the backend \"", settings.backend, "\" keeps no timings"));
  }
  const ir::SizeScope sizes(program.signature().symbols().env.hints());
  return timed->timeline();
}

}  // namespace

std::string list_kernels(const ProgramCache& programs) {
  std::ostringstream out;
  const auto variants = programs.variants();
  for (const VariantRef& variant : *variants) {
    const ir::SizeScope sizes(variant->program.signature().symbols().env.hints());
    out << '\n';
    print_program(out, *variant);
    out << ":\n";
    print_indented(out, variant->program.compiled().executable->describe());
    for (const Backward& backward : variant->backwards) {
      print_backward(out, *variant, backward);
    }
  }
  return std::move(out).str();
}

std::string explain(ProgramCache& programs, const ExplainOptions& options) {
  const Room& room = options.kernels ? kAllRoom : options.is_brief ? kBrief : kScreen;
  const Budget& budget = *programs.budget();
  const Stats stats = programs.counters().read();
  std::ostringstream out;
  out << programs.settings().name << ": " << share_of(budget.replayed(), budget)
      << " of its work is replayed. " << stats.replays << " replays, " << stats.recordings
      << " recordings, " << stats.eager_calls << " eager calls";
  if (stats.inner_replays > 0) {
    out << ", " << stats.inner_replays << " replays of calls inside it";
  }
  out << '\n';

  Findings findings = options.inside;
  if (const auto refusal = programs.refusal()) {
    Cost unexplained = budget.eager();
    for (const Findings::Obstacle& obstacle : findings.obstacles) {
      unexplained -= obstacle.cost;
    }
    const auto own = std::ranges::find(findings.obstacles, to_text(*refusal),
                                       [](const auto& other) { return to_text(other.refusal); });
    (own != findings.obstacles.end()
         ? *own
         : findings.obstacles.emplace_back(Findings::Obstacle{*refusal}))
        .cost += unexplained;
  }
  print_findings(out, budget, std::move(findings), room);

  if (options.kernels) {
    out << list_kernels(programs);
  } else {
    ProgramCache::Variants variants = *programs.variants();
    std::ranges::stable_sort(variants, std::greater(),
                             [](const VariantRef& variant) { return variant->replays.load(); });
    print_list(out, "Programs", variants, room.programs,
               [&](const VariantRef& variant) { print_program(out, *variant); });
  }
  print_list(out, "Sizes that cannot vary", programs.sizes().pins(), room.obstacles,
             [&](const capture::Refusal& pin) { out << to_text(pin); });
  print_history(out, programs.history(), room.history);
  return std::move(out).str();
}

std::string explain(const Budget& budget, const ExplainOptions& options) {
  std::ostringstream out;
  out << share_of(budget.replayed(), budget) << " of the work is replayed, in "
      << budget.inner_replays << " replays\n";
  print_findings(out, budget, options.inside, options.kernels ? kAllRoom : kScreen);
  return std::move(out).str();
}

std::string summarize(const Budget& budget, Findings findings) {
  const double won = findings.seconds_won - budget.seconds_compiling;
  std::ostringstream out;
  out << "stoker: " << share_of(budget.replayed(), budget) << " of the work was replayed";
  if (budget.seconds_compiling > 0 || won != 0) {
    out << std::fixed << std::setprecision(1) << ", which " << (won < 0 ? "lost" : "won")
        << " about " << std::abs(won) << " s, counting " << budget.seconds_compiling
        << " s of compiling";
  }
  out << ".\n";
  print_findings(out, budget, std::move(findings), kSummary);
  return std::move(out).str();
}

std::string graph_text(const ProgramCache& programs, std::string_view stage) {
  const auto* known = std::ranges::find(kStages, stage, &Stage::name);
  if (known == kStages.end()) {
    throw std::invalid_argument(
        concat("graph: there is no stage \"", stage,
               "\"; choose captured, joint, forward, backward or optimized"));
  }
  const auto variants = programs.variants();
  for (const VariantRef& variant : *variants) {
    if (const ir::Graph* graph = known->of(*variant)) {
      return ir::to_text(*graph);
    }
  }
  throw std::invalid_argument(concat("graph: ", programs.settings().name, " has no \"", stage,
                                     "\" graph yet; explain() says what has been compiled"));
}

void write_report(ProgramCache& programs, const std::string& path) {
  const Settings& settings = programs.settings();
  const auto variants = programs.variants();
  const auto busiest = std::ranges::max_element(
      *variants, {}, [](const VariantRef& variant) { return variant->replays.load(); });
  if (busiest == variants->end() || (*busiest)->replays == 0) {
    throw std::invalid_argument(
        concat("report: ", settings.name,
               " has not been replayed yet; call it a few more times, or see explain()"));
  }
  const Variant& variant = **busiest;
  report::Report report{.function = settings.name,
                        .explanation = explain(programs, {.kernels = true})};
  std::erase(report.function, '`');
  report.parts.push_back(
      {variant.boundary ? "Forward" : "Program", timeline_of(variant.program, settings)});
  if (!variant.backwards.empty()) {
    report.parts.push_back({"Backward", timeline_of(variant.backwards[0].program, settings)});
  }
  report::write(report, path);
}

}  // namespace stoker::driver
