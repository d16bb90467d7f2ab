#include "capture/stretches.h"

#include <algorithm>
#include <unordered_map>

namespace stoker::capture {
namespace {

struct Group {
  int64_t begin = 0;
  ir::Size end = 0;
  std::vector<int> roots;
  bool pinned = false;
  bool used = false;

  bool contains(const Region& region) const { return region.lies_within(begin, end); }
};

using Groups = std::vector<Group>;

Groups group_overlapping(std::span<const Root> roots, std::vector<int> members) {
  std::ranges::stable_sort(members, {}, [&](int i) { return roots[i].region.begin().hint(); });
  Groups groups;
  for (const int member : members) {
    const Region& region = roots[member].region;
    if (groups.empty() || region.begin().hint() >= groups.back().end.hint()) {
      groups.push_back({.begin = region.begin(), .end = region.end()});
    }
    groups.back().end = std::ranges::max(groups.back().end, region.end(), {}, &ir::Size::hint);
    groups.back().roots.push_back(member);
  }
  return groups;
}

/// Makes one pinned group of them all, wide enough for `access`.
void pin(Groups& groups, const Region& access) {
  Group all{.end = std::ranges::max(groups.back().end, access.end(), {}, &ir::Size::hint),
            .pinned = true};
  for (const Group& group : groups) {
    all.roots.insert(all.roots.end(), group.roots.begin(), group.roots.end());
  }
  groups = {std::move(all)};
}

/// The type of a dense root that fills the group, or else a flat run of the narrowest elements.
ir::Type type_of(std::span<const Root> roots, const Group& group) {
  const ir::Type& first = roots[group.roots[0]].region.type;
  ir::DType narrowest = first.dtype;
  for (const int member : group.roots) {
    const Region& region = roots[member].region;
    if (region.begin() == group.begin && region.end() == group.end && region.type.is_dense()) {
      return region.type;
    }
    if (ir::byte_size(region.type.dtype) < ir::byte_size(narrowest)) {
      narrowest = region.type.dtype;
    }
  }
  return ir::Type::contiguous(narrowest, {(group.end - group.begin) / ir::byte_size(narrowest)},
                              first.device);
}

}  // namespace

std::vector<Stretch> find_stretches(std::span<const Root> roots, std::span<const Region> accesses) {
  std::unordered_map<int, std::vector<int>> members;
  for (int i = 0; i < std::ssize(roots); ++i) {
    if (roots[i].guarded && !roots[i].same_as && !roots[i].region.empty()) {
      members[roots[i].region.buffer].push_back(i);
    }
  }
  std::unordered_map<int, Groups> by_buffer;
  for (auto& [buffer, indices] : members) {
    by_buffer[buffer] = group_overlapping(roots, std::move(indices));
  }
  const auto group_of = [&](const Region& access) {
    return std::ranges::find_if(by_buffer[access.buffer],
                                [&](const Group& group) { return group.contains(access); });
  };

  for (const Region& access : accesses) {
    Groups& groups = by_buffer[access.buffer];
    if (groups.empty()) {
      throw Inexpressible{{.cause = "it uses memory that no lasting tensor owns, such as a tensor "
                                    "made from an array or replaced during the call",
                           .remedy = "Make that tensor outside and pass it as an argument."}};
    }
    if (group_of(access) == groups.end()) {
      pin(groups, access);
    }
  }

  std::vector<Stretch> stretches;
  for (const Region& access : accesses) {
    Group& group = *group_of(access);
    if (std::exchange(group.used, true)) {
      continue;
    }
    Stretch& stretch = stretches.emplace_back(
        Stretch{.buffer = access.buffer, .begin = group.begin, .type = type_of(roots, group)});
    stretch.memory.bytes = stretch.type.bytes();
    stretch.memory.device = stretch.type.device;
    stretch.memory.pinned = group.pinned;
    for (const int member : group.roots) {
      stretch.memory.roots.emplace_back(member, roots[member].region.begin() - group.begin);
    }
  }
  return stretches;
}

}  // namespace stoker::capture
