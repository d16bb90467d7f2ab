#include "support/redact.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <vector>

#include "support/check.h"

namespace stoker {
namespace {

// Shorter values are flags and counts, or parts of ordinary words.
constexpr size_t kShortestWholeValue = 4;
constexpr size_t kShortestEmbeddedValue = 8;

struct Variable {
  std::string_view name;
  std::string_view value;
};

/// The longest value comes first, since it may contain another.
std::vector<Variable> variables(size_t shortest) {
  std::vector<Variable> found;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t sign = text.find('=');
    if (sign != std::string_view::npos && text.size() - sign > shortest) {
      found.push_back({text.substr(0, sign), text.substr(sign + 1)});
    }
  }
  std::ranges::stable_sort(found, std::greater(), [](const Variable& v) { return v.value.size(); });
  return found;
}

/// The length of the absolute path that starts at `at`, or 0. A slash that divides, or that lies
/// within a URL or a relative path, starts none.
size_t path_length(std::string_view text, size_t at) {
  const char before = at == 0 ? ' ' : text[at - 1];
  const bool may_start =
      std::string_view(" \t\n\"'`([=:,").find(before) != std::string_view::npos ||
      text.substr(0, at).ends_with("://");
  const auto is_name = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '_' || c > 127;
  };
  if (text[at] != '/' || !may_start || at + 1 == text.size() || !is_name(text[at + 1])) {
    return 0;
  }
  // Between quotes it may have spaces.
  const size_t end = before == '"' || before == '\'' ? text.find(before, at)
                                                     : text.find_first_of(" \t\n\"'`)]>,", at);
  return std::min(end, text.size()) - at;
}

}  // namespace

std::string cite_line(std::string_view file, int line) {
  return file.empty() ? "" : concat(" (", file_name(file), ':', line, ')');
}

bool is_environment_value(std::string_view text) {
  return std::ranges::count(variables(kShortestWholeValue), text, &Variable::value) > 0;
}

std::string redacted(std::string_view text) {
  const std::vector<Variable> secrets = variables(kShortestEmbeddedValue);
  std::string shown;
  for (size_t at = 0; at < text.size();) {
    const auto secret = std::ranges::find_if(
        secrets, [&](const Variable& v) { return text.substr(at).starts_with(v.value); });
    const size_t value = secret == secrets.end() ? 0 : secret->value.size();
    const size_t path = path_length(text, at);
    if (path > 0 && path >= value) {
      shown += "<path>";
    } else if (value > 0) {
      shown.append("$").append(secret->name);
    } else {
      shown += text[at];
    }
    at += std::max({path, value, size_t{1}});
  }
  return shown;
}

}  // namespace stoker
