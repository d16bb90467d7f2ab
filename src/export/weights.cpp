#include "export/weights.h"

#include <algorithm>
#include <regex>
#include <set>
#include <stdexcept>

#include "ir/layout.h"
#include "support/check.h"

namespace stoker::exporting {
namespace {

[[noreturn]] void reject(const auto&... why) {
  throw std::invalid_argument(concat("copy_to: ", why...));
}

/// A tensor of the state, or a slice of one. See `trim`.
struct Source {
  struct Slice {
    int64_t start, stop, step;
  };
  std::string name;
  std::vector<Slice> slices;
  at::Tensor tensor;

  /// Where it goes in `target`. Undefined if the sizes do not fit.
  at::Tensor place_in(at::Tensor target) const {
    for (int64_t axis = 0; axis < std::min(std::ssize(slices), target.dim()); ++axis) {
      target = target.slice(axis, slices[axis].start, slices[axis].stop, slices[axis].step);
    }
    return target.sizes() == tensor.sizes() ? target : at::Tensor();
  }
};

std::vector<Source> sources_in(const NamedTensors& state) {
  static const std::regex last_slice(R"([\[,](\d{1,18}):(\d{1,18}):([1-9]\d{0,17})\]?$)");
  std::vector<Source> sources;
  for (const auto& [name, tensor] : state) {
    Source& source = sources.emplace_back(Source{.name = name, .tensor = tensor});
    for (std::smatch found; std::regex_search(source.name, found, last_slice);) {
      source.slices.insert(source.slices.begin(),
                           {std::stoll(found[1]), std::stoll(found[2]), std::stoll(found[3])});
      source.name.resize(found.position());
    }
  }
  return sources;
}

/// How the state under one prefix lines up with the targets.
struct Match {
  std::string prefix;
  /// With the name of each one's target.
  std::map<const Source*, std::string> sources;
  /// Why this cannot be the targets' module.
  std::string fault;
};

Match match_under(const std::string& prefix, std::span<const Source> sources,
                  const NamedTensors& targets, bool is_guess) {
  const std::string stem = prefix.empty() ? "" : prefix + ".";
  Match match{prefix};
  for (const Source& source : sources) {
    if (!source.name.starts_with(stem)) {
      continue;
    }
    const auto target = targets.find(source.name.substr(stem.size()));
    std::string fault;
    if (target != targets.end() && target->second.defined()) {
      match.sources.emplace(&source, target->first);
      if (!source.place_in(target->second).defined()) {
        fault = concat("'", source.name, "' has sizes ", source.tensor.sizes(), ", but '",
                       target->first, "' has ", target->second.sizes());
      }
    } else if (is_guess && !prefix.empty() && source.name.ends_with(".weight")) {
      fault = concat("the module has no place for '", source.name, "'. If it is meant to take the ",
                     "rest of the state under '", prefix, "', give the prefix");
    }
    match.fault = match.fault.empty() ? fault : match.fault;
  }
  return match;
}

/// Whether the weights of the best match, which comes first, could all be replaced by tensors that
/// the step reached through a list or through single layers, and not by their names in a module.
bool has_unnamed_match(std::span<const Match> matches, std::span<const Source> sources) {
  const Match& match = matches.front();
  // The modules whose layers are their own: the one around the match, and those that do not fit.
  std::vector<std::string> stems;
  if (const size_t dot = match.prefix.rfind('.'); dot != std::string::npos) {
    stems.push_back(match.prefix.substr(0, dot + 1));
  }
  for (const Match& other : matches) {
    if (!other.fault.empty()) {
      stems.push_back(other.prefix + ".");
    }
  }
  const auto is_loose_layer = [&](const Source& source) {
    return source.name.ends_with("weight") && !match.sources.contains(&source) &&
           std::ranges::none_of(stems, [&](const auto& s) { return source.name.starts_with(s); });
  };
  std::multiset<std::vector<int64_t>> unnamed;
  for (const Source& source : sources) {
    if (source.name.ends_with(']') || source.name.starts_with("captured.") ||
        is_loose_layer(source)) {
      unnamed.insert(source.tensor.sizes().vec());
    }
  }
  bool has_weights = false;
  for (const auto& [source, name] : match.sources) {
    if (name.ends_with("weight")) {
      has_weights = true;
      if (unnamed.extract(source->tensor.sizes().vec()).empty()) {
        return false;
      }
    }
  }
  return has_weights;
}

/// State is named by the path on which the function reached it, so a module's own names are the
/// ends of those. Two modules of one architecture, such as a teacher and its student, cannot be
/// told apart, so only one may match.
Match only_match(std::span<const Source> sources, const NamedTensors& targets) {
  std::set<std::string> prefixes;
  for (const Source& source : sources) {
    for (size_t dot = 0; dot != std::string::npos; dot = source.name.find('.', dot + 1)) {
      if (targets.contains(source.name.substr(dot == 0 ? 0 : dot + 1))) {
        prefixes.insert(source.name.substr(0, dot));
      }
    }
  }
  std::vector<Match> matches;
  for (const std::string& prefix : prefixes) {
    matches.push_back(match_under(prefix, sources, targets, /*is_guess=*/true));
  }
  if (matches.empty()) {
    return {};
  }
  // A larger match with a fault wins too: its module may have been edited since.
  std::ranges::stable_sort(matches, std::greater(), [](const Match& match) {
    return std::pair(match.sources.size(), match.fault.empty());
  });
  const Match& best = matches.front();
  for (const Match& other : matches) {
    // A submodule may have names in common with the module around it.
    const bool is_part = std::ranges::all_of(
        other.sources, [&](const auto& matched) { return best.sources.contains(matched.first); });
    if (other.fault.empty() && !is_part) {
      reject("the state under '", best.prefix, "' and under '", other.prefix,
             "' could both be this module's: give the prefix");
    }
  }
  if (has_unnamed_match(matches, sources)) {
    reject("the state under '", best.prefix, "' fits, but so do tensors that the step reached ",
           "by other names: give the prefix");
  }
  return best;
}

/// Whatever would make a copy fail, or lose the values.
void check_target(const std::string& name, const at::Tensor& target, const at::Tensor& source) {
  if (target.is_meta() || target.layout() != c10::kStrided || target.is_quantized() ||
      target.key_set().has(c10::DispatchKey::Python) ||
      ir::may_overlap(ir::Dims(target.sizes()), ir::Dims(target.strides()))) {
    reject("'", name, "' is not a plain tensor with memory for each element");
  }
  if (!c10::canCast(source.scalar_type(), target.scalar_type())) {
    reject("'", name, "' is ", target.scalar_type(), ", and cannot take the step's ",
           source.scalar_type());
  }
}

}  // namespace

void note_change(const at::Tensor& tensor) {
  if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

std::vector<std::string> copy_weights(const NamedTensors& state, const NamedTensors& targets,
                                      const std::optional<std::string>& prefix) {
  const std::vector<Source> sources = sources_in(state);
  const Match match = prefix ? match_under(*prefix, sources, targets, /*is_guess=*/false)
                             : only_match(sources, targets);
  if (match.sources.empty()) {
    reject("no name fits the step's state",
           state.empty() ? "" : concat(", which has names such as '", state.begin()->first, "'"));
  }
  if (!match.fault.empty()) {
    reject(match.fault);
  }
  std::map<const c10::TensorImpl*, const Source*> covered;
  for (const auto& [source, name] : match.sources) {
    const at::Tensor& target = targets.at(name);
    check_target(name, target, source->tensor);
    const Source* first = covered.try_emplace(target.unsafeGetTensorImpl(), source).first->second;
    if (first->name != source->name &&
        first->tensor.const_data_ptr() != source->tensor.const_data_ptr()) {
      reject("'", first->name, "' and '", source->name,
             "' are tied in the module, but not in the step");
    }
  }
  for (const auto& [source, name] : match.sources) {
    const at::Tensor& target = targets.at(name);
    source->place_in(target).copy_(source->tensor);
    note_change(target);
  }
  // A tied weight may be in the state under just one of its names.
  std::vector<std::string> unused;
  for (const auto& [name, target] : targets) {
    if (!covered.contains(target.unsafeGetTensorImpl())) {
      unused.push_back(name);
    }
  }
  return unused;
}

}  // namespace stoker::exporting
