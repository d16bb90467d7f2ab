#include "driver/explain.h"

#include <stoker/ir/text.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <stdexcept>

#include "report/page.h"
#include "support/check.h"

namespace stoker::driver {
namespace {

/// Dynamo passes every parameter as an argument.
constexpr int kMostArgumentsShown = 8;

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

report::Timeline timeline_of(const Program& program, const Settings& settings) {
  const auto* timed = dynamic_cast<const report::Timed*>(program.compiled().executable.get());
  if (timed == nullptr) {
    throw std::invalid_argument(
        concat("report: the backend \"", settings.backend, "\" keeps no timings"));
  }
  return timed->timeline();
}

}  // namespace

std::string explain(ProgramCache& programs) {
  std::ostringstream out;
  const Stats stats = programs.counters().read();
  out << programs.settings().name << ": " << stats.replays << " replays, " << stats.recordings
      << " recordings, " << stats.eager_calls << " eager calls\n";
  if (const auto refusal = programs.refusal()) {
    out << "Calls that no program covers run eagerly, because " << to_text(*refusal) << '\n';
  }
  const auto variants = programs.variants();
  for (const VariantRef& variant : *variants) {
    out << '\n' << (variant->boundary ? "Forward" : "Program") << " for ";
    print_arguments(out, variant->program.signature());
    out << ", replayed " << variant->replays << " times:\n";
    print_indented(out, variant->program.compiled().executable->describe());
    for (const Backward& backward : variant->backwards) {
      print_backward(out, *variant, backward);
    }
  }
  if (const std::vector<std::string> history = programs.history(); !history.empty()) {
    out << "\nHistory:\n";
    for (const std::string& event : history) {
      print_indented(out, event);
    }
  }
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
  report::Report report{.function = settings.name, .explanation = explain(programs)};
  std::erase(report.function, '`');
  report.parts.push_back(
      {variant.boundary ? "Forward" : "Program", timeline_of(variant.program, settings)});
  if (!variant.backwards.empty()) {
    report.parts.push_back({"Backward", timeline_of(variant.backwards[0].program, settings)});
  }
  report::write(report, path);
}

}  // namespace stoker::driver
