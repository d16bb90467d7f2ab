#include "report/page.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <iomanip>
#include <map>
#include <set>
#include <sstream>
#include <system_error>

#include "ir/traits.h"
#include "support/check.h"
#include "support/redact.h"
#include "support/save_file.h"

namespace stoker::report {
namespace {

constexpr int kContextLines = 2;
constexpr size_t kMostLinksOnALine = 6;

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; --forward: #3b7dd8; --backward: #e08a2e; --faint: #8883; }
body { font: 14px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; }
h1 { margin-bottom: 0; } h2 { margin: 1.6em 0 .3em; } h3 { margin: 1.2em 0 .3em; font-size: 1em; }
h1, h3, td { overflow-wrap: anywhere; }
p { margin: .3em 0; } .dim { opacity: .65; } a { color: var(--forward); text-decoration: none; }
table { border-collapse: collapse; width: 100%; } td, th { padding: 1px 8px; vertical-align: top; }
th { text-align: left; } .number { text-align: right; white-space: nowrap; width: 1%; }
.stages td { border-top: 1px solid var(--faint); } tr:target { background: #fd04; }
.code, pre { font: 12.5px/1.7 ui-monospace, monospace; white-space: pre-wrap; }
.links { width: 16%; } .bar { width: 120px; min-width: 120px; white-space: nowrap; }
.bar i, .key { display: inline-block; height: 10px; } .key { width: 10px; }
.forward { background: var(--forward); fill: var(--forward); }
.backward { background: var(--backward); fill: var(--backward); }
svg { width: 100%; height: 170px; background: var(--faint); } rect:hover { opacity: .6; }
)";

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char c : text) {
    const bool is_markup = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    safe += is_markup ? concat("&#", int{c}, ';') : std::string(1, c);
  }
  return safe;
}

std::string rounded(double value) { return concat(std::fixed, std::setprecision(1), value); }

std::string time_text(double seconds) {
  return seconds < 1e-3 ? rounded(seconds * 1e6) + " µs" : rounded(seconds * 1e3) + " ms";
}

std::string size_text(int64_t bytes) {
  const double kibibytes = static_cast<double>(bytes) / 1024;
  return kibibytes < 1024 ? rounded(kibibytes) + " KiB" : rounded(kibibytes / 1024) + " MiB";
}

/// Seconds, by the pass that they belong to.
struct Time {
  double forward = 0;
  double backward = 0;

  double total() const { return forward + backward; }
  void add(const ir::Origin& origin, double seconds) {
    (origin.autograd_node.empty() ? forward : backward) += seconds;
  }
};

struct Line {
  Time time;
  /// The seconds that it has in each stage.
  std::map<size_t, double> stages;
};

struct File {
  std::string path;
  std::map<int, Line> lines;
  double seconds = 0;
};

class Page {
 public:
  explicit Page(const Report& report) : report_(report) {
    std::map<std::string, File> files;
    for (const Section& part : report.parts) {
      for (const TimedStage& stage : part.timeline) {
        add(stage, files);
      }
    }
    for (auto& [path, file] : files) {
      files_.push_back(std::move(file));
    }
    std::ranges::sort(files_, std::greater(), &File::seconds);
  }

  std::string render() && {
    out_ << "<!doctype html>\n<html lang=en><meta charset=utf-8>"
         << "<meta name=viewport content='width=device-width'>"
         << "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src "
            "'unsafe-inline'\">"
         << "<title>" << escaped(report_.function) << "</title><style>" << kStyle << "</style>\n"
         << "<h1>" << escaped(report_.function) << "</h1><p>" << time_text(seconds_)
         << " a call, in " << stages_.size() << " stages. Intermediate values take at most "
         << size_text(peak_bytes_) << ".</p><p class=dim><i class='key forward'></i> forward and "
         << "update &nbsp; <i class='key backward'></i> backward</p>\n";
    print_memory();
    out_ << "<h2>Source</h2><p class=dim>A stage's time is the least seen in real replays. It is "
            "divided among the lines that were fused into it by an estimate of their work.</p>\n";
    for (const File& file : files_) {
      print_file(file);
    }
    print_stages();
    out_ << "<h2>Explanation</h2><details><summary>What was compiled, and why</summary><pre>"
         << escaped(report_.explanation) << "</pre></details></html>\n";
    return std::move(out_).str();
  }

 private:
  void add(const TimedStage& stage, std::map<std::string, File>& files) {
    const size_t index = stages_.size();
    Time& time = stages_.emplace_back(&stage, Time{}).second;
    for (const TimedKernel& kernel : stage.kernels) {
      const std::vector<ir::Origin> origins =
          kernel.origins.empty() ? std::vector<ir::Origin>(1) : kernel.origins;
      const double seconds = stage.seconds * kernel.share / static_cast<double>(origins.size());
      for (const ir::Origin& origin : origins) {
        File& file = files.try_emplace(origin.file, File{origin.file}).first->second;
        Line& line = file.lines[origin.line];
        time.add(origin, seconds);
        line.time.add(origin, seconds);
        line.stages[index] += seconds;
        file.seconds += seconds;
        longest_line_ = std::max(longest_line_, line.time.total());
      }
    }
    seconds_ += stage.seconds;
    longest_stage_ = std::max(longest_stage_, stage.seconds);
    peak_bytes_ = std::max(peak_bytes_, stage.live_bytes);
  }

  static double percent(double part, double whole) { return whole > 0 ? 100 * part / whole : 0; }

  void print_time(const Time& time, double longest) {
    out_ << "<td class=number>" << time_text(time.total()) << "<td class='number dim'>"
         << rounded(percent(time.total(), seconds_)) << "%<td class=bar>"
         << "<i class=forward style='width:" << rounded(percent(time.forward, longest) * 0.99)
         << "%'></i><i class=backward style='width:"
         << rounded(percent(time.backward, longest) * 0.99) << "%'></i>";
  }

  void print_memory() {
    out_ << "<h2>Memory over the call</h2><p class=dim>Each bar is a stage: its width is its time, "
            "and its height the intermediate values that are alive. The top is "
         << size_text(peak_bytes_) << ".</p><svg viewBox='0 0 100 100' preserveAspectRatio=none>";
    double left = 0;
    for (size_t index = 0; index < stages_.size(); ++index) {
      const auto& [stage, time] = stages_[index];
      const double width = percent(stage->seconds, seconds_);
      const double height = std::max(1.0, percent(stage->live_bytes, peak_bytes_));
      out_ << "<a href='#stage" << index << "'><rect class='"
           << (time.backward > time.forward ? "backward" : "forward") << "' x='" << left << "' y='"
           << 100 - height << "' width='" << width << "' height='" << height << "'><title>Stage "
           << index << ": " << time_text(stage->seconds) << ", " << size_text(stage->live_bytes)
           << "</title></rect></a>";
      left += width;
    }
    out_ << "</svg>\n";
  }

  void print_links(const Line& line) {
    std::vector<std::pair<size_t, double>> stages(line.stages.begin(), line.stages.end());
    std::ranges::sort(stages, std::greater(), &std::pair<size_t, double>::second);
    for (size_t i = 0; i < std::min(stages.size(), kMostLinksOnALine); ++i) {
      out_ << "<a href='#stage" << stages[i].first << "'>" << stages[i].first << "</a> ";
    }
    if (stages.size() > kMostLinksOnALine) {
      out_ << "<span class=dim>+" << stages.size() - kMostLinksOnALine << "</span>";
    }
  }

  static std::vector<std::string> read_lines(const std::string& path) {
    std::vector<std::string> lines;
    std::error_code ignored;
    if (std::filesystem::is_regular_file(path, ignored)) {
      std::ifstream in(path);
      for (std::string line; std::getline(in, line);) {
        lines.push_back(line);
      }
    }
    return lines;
  }

  std::string anchor(const std::string& path, int line) const {
    return concat("line", std::ranges::find(files_, path, &File::path) - files_.begin(), '-', line);
  }

  void print_file(const File& file) {
    const std::vector<std::string> text = read_lines(file.path);
    const auto exists = [&](int number) { return number >= 1 && number <= std::ssize(text); };
    std::set<int> shown;
    for (const auto& [number, line] : file.lines) {
      for (int near = number - kContextLines; near <= number + kContextLines; ++near) {
        if (near == number || exists(near)) {
          shown.insert(near);
        }
      }
    }
    out_ << "<h3>" << (file.path.empty() ? "No source line" : escaped(file_name(file.path)))
         << "</h3><table><tr class=dim><th colspan=3>Time<th><th><th>Stages\n";
    for (const int number : shown) {
      if (number != *shown.begin() && !shown.contains(number - 1)) {
        out_ << "<tr class=dim><td colspan=3><td class=number>⋮<td><td>";
      }
      const auto line = file.lines.find(number);
      out_ << "<tr id='" << anchor(file.path, number) << "'>";
      if (line != file.lines.end()) {
        print_time(line->second.time, longest_line_);
      } else {
        out_ << "<td colspan=3>";
      }
      out_ << "<td class='number dim'>" << (number > 0 ? concat(number) : "") << "<td class='code"
           << (line == file.lines.end() ? " dim'>" : "'>")
           << (exists(number) ? escaped(redacted(text[number - 1])) : "") << "<td class=links>";
      if (line != file.lines.end()) {
        print_links(line->second);
      }
      out_ << '\n';
    }
    out_ << "</table>\n";
  }

  void print_kernel(const TimedKernel& kernel) {
    std::set<std::string> ops;
    std::set<std::pair<std::string, int>> lines;
    for (const ir::Origin& origin : kernel.origins) {
      ops.emplace(ir::short_name(origin.op));
      if (!origin.file.empty()) {
        lines.emplace(origin.file, origin.line);
      }
    }
    out_ << "<div><span class=code>" << escaped(kernel.name) << "</span> <span class=dim>";
    for (const std::string& op : ops) {
      out_ << escaped(op) << ' ';
    }
    out_ << "</span>";
    for (const auto& [path, line] : lines) {
      out_ << "<a href='#" << anchor(path, line) << "'>" << escaped(file_name(path)) << ':' << line
           << "</a> ";
    }
    out_ << "</div>";
  }

  void print_stages() {
    out_ << "<h2>Kernels</h2>";
    size_t index = 0;
    for (const Section& part : report_.parts) {
      out_
          << "<h3>" << escaped(part.title) << "</h3><table class=stages><tr class=dim><th>Stage"
          << "<th colspan=3>Time<th>Alive<th>Kernels, with the ops and lines that they came from\n";
      for (const TimedStage& stage : part.timeline) {
        out_ << "<tr id='stage" << index << "'><td class=number>" << index;
        print_time(stages_[index++].second, longest_stage_);
        out_ << "<td class=number>" << size_text(stage.live_bytes) << "<td>";
        for (const TimedKernel& kernel : stage.kernels) {
          print_kernel(kernel);
        }
        out_ << '\n';
      }
      out_ << "</table>\n";
    }
  }

  const Report& report_;
  std::vector<std::pair<const TimedStage*, Time>> stages_;
  /// The costliest first.
  std::vector<File> files_;
  double seconds_ = 0;
  double longest_line_ = 0;
  double longest_stage_ = 0;
  int64_t peak_bytes_ = 0;
  std::ostringstream out_;
};

}  // namespace

std::string render(const Report& report) { return Page(report).render(); }

void write(const Report& report, const std::filesystem::path& path) {
  const std::string page = render(report);
  save_file(path, std::array{std::as_bytes(std::span(page))});
}

}  // namespace stoker::report
