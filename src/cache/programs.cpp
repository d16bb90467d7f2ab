// An entry is a sequence of arrays, each behind its length: the guards as text, the numbers,
// and then for each graph its text and, node by node, the position of its origin.

#include "cache/programs.h"

#include <ATen/Version.h>
#include <stoker/ir/text.h>

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "ir/arguments.h"
#include "ir/hash.h"
#include "ir/parse.h"
#include "ir/scalars.h"
#include "ir/scanner.h"
#include "ir/symbols.h"
#include "support/check.h"

namespace stoker::cache {
namespace {

/// Passes ask few questions that sizes can answer either way, so a graph has few entries. Further
/// answers take turns in the last.
constexpr int kMostEntries = 4;

template <class Items>
std::string_view bytes_of(const Items& items) {
  return {reinterpret_cast<const char*>(std::data(items)), std::size(items) * sizeof(items[0])};
}

void put(std::string& entry, std::string_view bytes) {
  entry.append(bytes_of(std::array{bytes.size()})).append(bytes);
}

std::string_view take(std::string_view& entry) {
  size_t size = 0;
  STOKER_ASSERT(entry.size() >= sizeof size, "a cached program is cut short");
  std::memcpy(&size, entry.data(), sizeof size);
  const std::string_view bytes = entry.substr(sizeof size, size);
  entry.remove_prefix(sizeof size + bytes.size());
  return bytes;
}

template <class T>
std::vector<T> take_array(std::string_view& entry) {
  const std::string_view bytes = take(entry);
  std::vector<T> items(bytes.size() / sizeof(T));
  bytes.copy(reinterpret_cast<char*>(items.data()), items.size() * sizeof(T));
  return items;
}

/// The distinct origins of a graph, numbered in order. No origin is number 0.
class OriginTable {
 public:
  explicit OriginTable(const ir::Graph& graph) {
    for (const ir::Node& node : graph.nodes()) {
      if (positions_.try_emplace(node.origin.get(), origins_.size()).second) {
        origins_.push_back(node.origin);
      }
    }
  }

  std::vector<uint32_t> positions_in(const ir::Graph& graph) const {
    std::vector<uint32_t> positions;
    for (const ir::Node& node : graph.nodes()) {
      positions.push_back(positions_.at(node.origin.get()));
    }
    return positions;
  }

  std::vector<ir::OriginRef> at(std::span<const uint32_t> positions) const {
    std::vector<ir::OriginRef> origins;
    for (const uint32_t position : positions) {
      origins.push_back(origins_.at(position));
    }
    return origins;
  }

 private:
  std::vector<ir::OriginRef> origins_{nullptr};
  std::unordered_map<const ir::Origin*, uint32_t> positions_{{nullptr, 0}};
};

/// Zeros and truth values, as in a check on `if loss.isfinite()`, only say which branch was taken.
bool holds_tensor_values(const ir::Node& node) {
  switch (node.op) {
    case ir::Op::Constant:
      // Only a literal of zeros is recorded as one, but a spliced program has folded its others.
      return node.get<ir::Number>() != ir::Number{} &&
             (node.origin == nullptr || node.origin->op != ir::kHostArithmetic);
    case ir::Op::Data:
      return *node.get<ir::Bytes>().data != std::vector{std::byte{1}};
    case ir::Op::Call:
      return std::ranges::any_of(node.call().returns, [](const ir::Return& leaf) {
        return leaf.kind == ir::Return::Kind::Expected &&
               !std::holds_alternative<bool>(leaf.expected.value) &&
               !std::holds_alternative<ir::Size>(leaf.expected.value);
      });
    default:
      return false;
  }
}

/// An opaque argument has no text, and the origins inside a group have no position. Passes fold a
/// tensor's values into other constants, sizes and offsets, so they cannot be cut out afterwards.
bool can_be_stored(const ir::Node& node) {
  return node.op != ir::Op::Group && !holds_tensor_values(node) &&
         (node.op != ir::Op::Call || !ir::has_opaque(node.call().arguments));
}

/// A joint graph takes the gradient of a result whose size its forward part counts. Passes put
/// inputs first, and the parser rejects a symbol ahead of its definition.
bool defines_a_size_of_an_input(const ir::Graph& graph) {
  std::vector<int> given;
  for (const ir::Value input : graph.inputs()) {
    std::ranges::copy(ir::symbols_in(graph[input]), std::back_inserter(given));
  }
  return std::ranges::any_of(graph.nodes(), [&](const ir::Node& node) {
    return node.op == ir::Op::Call &&
           std::ranges::find_first_of(given, node.call().defines) != given.end();
  });
}

/// The passes start with no assumptions, so that the entry has all the guards that they rest on.
std::string make_entry(c10::function_ref<Prepared()> make, const OriginTable& origins) {
  ir::ShapeEnv env(ir::SizeScope::values());
  const ir::SizeScope scope(env);
  const Prepared prepared = make();
  std::string guards;
  for (const ir::Guard& guard : env.guards()) {
    guards += ir::to_text(guard) + '\n';
  }
  std::string entry;
  put(entry, guards);
  put(entry, bytes_of(prepared.numbers));
  for (const ir::Graph& graph : prepared.graphs) {
    put(entry, ir::to_text(graph, ir::Origins::Hide));
    put(entry, bytes_of(origins.positions_in(graph)));
  }
  return entry;
}

ir::Guards take_guards(std::string_view& entry) {
  ir::Guards guards;
  for (ir::Scanner in(take(entry)); !in.at_end(); in.expect("\n")) {
    guards.push_back(in.guard());
  }
  return guards;
}

bool serves_the_hints(std::string_view entry) {
  return ir::first_failing(take_guards(entry), ir::SizeScope::values()) == nullptr;
}

Prepared decode(std::string_view entry, const OriginTable& origins) {
  for (const ir::Guard& guard : take_guards(entry)) {
    ir::SizeScope::env()->assume(guard);
  }
  Prepared prepared{.numbers = take_array<int64_t>(entry)};
  while (!entry.empty()) {
    const std::string_view text = take(entry);
    prepared.graphs.push_back(ir::parse(text, origins.at(take_array<uint32_t>(entry))));
  }
  return prepared;
}

}  // namespace

Prepared prepare(const DiskCache& disk, const ir::Graph& source, std::span<const int64_t> settings,
                 c10::function_ref<Prepared()> make) {
  if (!std::ranges::all_of(source.nodes(), can_be_stored) || defines_a_size_of_an_input(source)) {
    return make();
  }
  const OriginTable origins(source);
  // The lowering of random ops depends on how torch was built, and on the kernels that it chose.
  static const std::string torch_build = at::show_config();
  const Digest key =
      digest_of("program", torch_build, ir::digest(source), origins.positions_in(source), settings);
  for (int place = 0;; ++place) {
    const Digest entry_key = digest_of(key, place);
    const std::optional<std::string> entry = disk.load(entry_key);
    if (entry && serves_the_hints(*entry)) {
      return decode(*entry, origins);
    }
    if (!entry || place + 1 == kMostEntries) {
      const std::string made = make_entry(make, origins);
      disk.save(entry_key, made);
      return decode(made, origins);
    }
  }
}

}  // namespace stoker::cache
