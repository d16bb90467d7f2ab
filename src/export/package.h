#pragma once

// A training step with its state, as an export file holds it. docs/export.md describes the format.
// Free of torch, so that the reader can be fuzzed on its own.

#include <stoker/ir/graph.h>

#include <filesystem>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/shape_env.h"

namespace stoker::exporting {

constexpr uint64_t kFormatVersion = 2;

struct Block {
  std::shared_ptr<void> owner;
  std::span<std::byte> bytes;
};

/// A name for some of the state. Tensors that overlap lie in one block.
struct StateEntry {
  std::string name;
  bool is_hyperparameter = false;
  int64_t block = 0;
  ir::Type type;
  /// In elements.
  int64_t offset = 0;
};

/// A random generator. Its input is i64[n], for n seeds of which a call uses up `consumed`, or else
/// the generator's state itself.
struct Stream {
  int64_t consumed = 0;
  Block state;
};

/// The graph's inputs are the arguments, then the blocks, then the streams.
struct Package {
  ir::Subgraph graph;
  int64_t arguments = 0;
  std::vector<Block> blocks;
  std::vector<Stream> streams;
  std::vector<StateEntry> entries;
  /// By symbol: values for which the graph is verified and compiled.
  std::vector<int64_t> hints;
  /// The graph holds wherever these do.
  ir::Guards guards;

  const ir::Type& input_type(int64_t input) const { return graph->type(graph->inputs()[input]); }
  const ir::Type& stream_type(size_t stream) const {
    return input_type(arguments + std::ssize(blocks) + static_cast<int64_t>(stream));
  }
};

double hyperparameter_value(const Package& package, const StateEntry& entry);

/// As `save_file`.
void write_package(const Package& package, const std::filesystem::path& path);

/// Throws `std::invalid_argument`, naming the cause, unless the file is valid throughout. It never
/// allocates by a size that it has not compared with the file's own. The guards that it gives are
/// the file's, and any others that the IR's rules need.
Package read_package(std::istream& file);
/// Also throws `std::filesystem::filesystem_error`.
Package read_package(const std::filesystem::path& path);

/// For people: the arguments, the results, the state and the ops.
std::string describe(const Package& package);

}  // namespace stoker::exporting
