#include "export/package.h"

#include <stoker/ir/text.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <new>
#include <set>
#include <stdexcept>

#include "export/allowed_ops.h"
#include "export/size_range.h"
#include "ir/number.h"
#include "ir/parse.h"
#include "ir/rules.h"
#include "ir/scanner.h"
#include "ir/spelling.h"
#include "support/check.h"
#include "support/hash.h"
#include "support/save_file.h"

namespace stoker::exporting {
namespace {

namespace fs = std::filesystem;
using Bytes = std::span<const std::byte>;

static_assert(std::endian::native == std::endian::little, "The format is little-endian.");

constexpr std::array<char, 8> kMagic{'S', 'T', 'O', 'K', 'E', 'R', '\r', '\n'};
constexpr std::align_val_t kBlockAlignment{64};
/// Each call draws all of its seeds, so a file must not ask for an absurd number.
constexpr int64_t kMostSeeds = int64_t{1} << 24;
/// Each guard is compared with all the others.
constexpr size_t kMostGuards = 4096;
constexpr size_t kMostSymbols = 4096;

struct Section {
  uint64_t bytes = 0;
  uint64_t checksum = 0;
  bool operator==(const Section&) const = default;
};

struct Header {
  std::array<char, 8> magic{};
  uint64_t version = 0;
  Section manifest;
  Section graph;
  Section data;
};
static_assert(sizeof(Header) == 64);

Bytes bytes_of(const std::string& text) { return std::as_bytes(std::span(text)); }

Section section_of(const std::vector<Bytes>& parts) {
  Section section{.checksum = checksum_of(parts)};
  for (const Bytes part : parts) {
    section.bytes += part.size();
  }
  return section;
}

std::vector<Bytes> data_of(const Package& package) {
  std::vector<Bytes> parts;
  for (const Block& block : package.blocks) {
    parts.emplace_back(block.bytes);
  }
  for (const Stream& stream : package.streams) {
    parts.emplace_back(stream.state.bytes);
  }
  return parts;
}

std::string manifest_of(const Package& package) {
  std::string text;
  for (int symbol = 0; const int64_t hint : package.hints) {
    text += concat("symbol s", symbol++, " hint ", hint, "\n");
  }
  for (const ir::Guard& guard : package.guards) {
    text += concat("guard ", ir::to_text(guard), "\n");
  }
  text += concat("arguments ", package.arguments, "\nblocks ", package.blocks.size(), "\n");
  for (const Stream& stream : package.streams) {
    text +=
        concat("generator bytes ", stream.state.bytes.size(), " consumes ", stream.consumed, "\n");
  }
  for (const StateEntry& entry : package.entries) {
    text +=
        concat(entry.is_hyperparameter ? "hyperparameter " : "tensor ", ir::quote(entry.name), " ",
               ir::to_text(entry.type), " block ", entry.block, " offset ", entry.offset, "\n");
  }
  return text;
}

void require(bool condition, std::string_view fault) {
  if (!condition) {
    throw std::invalid_argument(std::string(fault));
  }
}

class Reader {
 public:
  explicit Reader(std::istream& file) : file_(file) {}

  Package read() && {
    const Header header = read_header();
    const std::string manifest =
        read_text(header.manifest, "its manifest is damaged: the checksum differs");
    const std::string graph = read_text(header.graph, "its graph is damaged: the checksum differs");
    ir::Scanner in(manifest);
    ir::ShapeEnv env;
    const ir::SizeScope scope(env);
    if (header.version >= 2) {
      in_part("manifest", [&] { read_symbols(in, env); });
    }
    in_part("graph", [&] { read_graph(graph); });
    in_part("manifest", [&] { read_inputs(in); });
    package_.guards = env.guards();
    in_part("graph", [&] { check_symbols(package_); });
    read_data(header.data);
    return std::move(package_);
  }

 private:
  static void in_part(std::string_view part, const auto& work) {
    try {
      work();
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument(concat("its ", part, " is not valid: ", error.what()));
    } catch (const InternalError& too_intricate) {
      throw std::invalid_argument(concat("its ", part, " is not valid: ", too_intricate.what()));
    }
  }

  void fill(void* memory, size_t bytes) {
    require(file_.read(static_cast<char*>(memory), static_cast<std::streamsize>(bytes)).good(),
            "it could not be read to its end");
  }

  Header read_header() {
    const auto length =
        static_cast<uint64_t>(std::max<std::streamoff>(file_.seekg(0, std::ios::end).tellg(), 0));
    file_.seekg(0);
    Header header;
    fill(&header, std::min<uint64_t>(length, sizeof header));
    require(header.magic == kMagic, "it is not a stoker export file");
    require(length >= sizeof header, "it is truncated");
    require(header.version >= 1, "its version number is damaged");
    require(header.version <= kFormatVersion,
            concat("it has format version ", header.version,
                   ", and this stoker reads up to version ", kFormatVersion, ": upgrade stoker"));
    uint64_t left = length - sizeof header;
    for (const Section& section : {header.manifest, header.graph, header.data}) {
      require(section.bytes <= left, "it is truncated");
      left -= section.bytes;
    }
    require(left == 0, "it is longer than its header says");
    return header;
  }

  std::string read_text(const Section& section, std::string_view if_damaged) {
    std::string text(section.bytes, '\0');
    fill(text.data(), text.size());
    require(section_of({bytes_of(text)}) == section, if_damaged);
    return text;
  }

  void read_symbols(ir::Scanner& in, ir::ShapeEnv& env) {
    while (in.accept("symbol")) {
      in.expect(concat('s', package_.hints.size()));
      const int64_t hint = package_.hints.emplace_back(in.labelled("hint"));
      in.expect("\n");
      require(hint >= 2 && ir::fault_in_offset(hint) == nullptr, "a hint is out of range");
      require(package_.hints.size() <= kMostSymbols, "it has too many symbols");
      env.add_symbol(hint);
    }
    for (size_t count = 1; in.accept("guard"); ++count) {
      const ir::Guard guard = in.guard();
      in.expect("\n");
      require(guard.holds(env.hints()), "the hints break the guard " + ir::to_text(guard));
      require(count <= kMostGuards, "it has too many guards");
      env.assume(guard);
    }
  }

  void read_graph(std::string_view text) {
    package_.graph = std::make_shared<const ir::Graph>(ir::parse(text, {}));
    const std::string obstacle = obstacle_to_export(*package_.graph);
    require(obstacle.empty(), obstacle);
  }

  void read_inputs(ir::Scanner& in) {
    const auto inputs = std::ssize(package_.graph->inputs());
    package_.arguments = in.labelled("arguments");
    in.expect("\n");
    const int64_t blocks = in.labelled("blocks");
    in.expect("\n");
    require(package_.arguments >= 0 && package_.arguments <= inputs && blocks >= 0 &&
                blocks <= inputs - package_.arguments,
            "it counts more inputs than the graph has");
    for (int64_t input = package_.arguments; input < inputs; ++input) {
      require(package_.input_type(input).is_static(), "only an argument may have symbolic sizes");
    }
    package_.blocks.resize(blocks);
    for (int64_t block = 0; block < blocks; ++block) {
      sizes_.push_back(package_.input_type(package_.arguments + block).bytes());
    }
    while (package_.arguments + std::ssize(sizes_) < inputs) {
      read_stream(in);
    }
    std::set<std::string> names;
    while (!in.at_end()) {
      read_entry(in);
      require(names.insert(package_.entries.back().name).second, "a name is given twice");
    }
  }

  void read_stream(ir::Scanner& in) {
    in.expect("generator");
    const int64_t bytes = in.labelled("bytes");
    const int64_t consumed = in.labelled("consumes");
    in.expect("\n");
    const ir::Type& type = package_.stream_type(package_.streams.size());
    const bool takes_seeds = type.dtype == ir::DType::I64 && type.numel() > 0 &&
                             type.numel() <= kMostSeeds && consumed >= 0 &&
                             consumed <= type.numel();
    const bool takes_state = type.dtype == ir::DType::U8 && type.numel() == bytes && consumed == 0;
    require(bytes > 0 && (takes_seeds || takes_state), "a generator does not fit its input");
    sizes_.push_back(bytes);
    package_.streams.push_back({.consumed = consumed});
  }

  void read_entry(ir::Scanner& in) {
    StateEntry& entry = package_.entries.emplace_back();
    entry.is_hyperparameter = in.accept("hyperparameter");
    if (!entry.is_hyperparameter) {
      in.expect("tensor");
    }
    entry.name = in.quoted();
    entry.type = in.type();
    entry.block = in.labelled("block");
    entry.offset = in.labelled("offset");
    in.expect("\n");
    require(
        entry.type.is_static() && ir::fault_in(entry.type) == nullptr &&
            ir::fault_in_offset(entry.offset) == nullptr && entry.offset >= 0 && entry.block >= 0 &&
            entry.block < std::ssize(package_.blocks) &&
            entry.offset * byte_size(entry.type.dtype) + entry.type.bytes() <= sizes_[entry.block],
        concat(ir::quote(entry.name), " does not lie within a block"));
    require(entry.type.device.is_cpu(), concat(ir::quote(entry.name), " is not on the CPU"));
    require(!entry.is_hyperparameter || (is_float(entry.type.dtype) && entry.type.numel() == 1),
            concat("the hyperparameter ", ir::quote(entry.name), " is not one float"));
  }

  Block read_block(size_t bytes) {
    auto* const memory = static_cast<std::byte*>(operator new(bytes, kBlockAlignment));
    Block block{{memory, [](void* start) { operator delete(start, kBlockAlignment); }},
                {memory, bytes}};
    fill(memory, bytes);
    return block;
  }

  void read_data(const Section& section) {
    uint64_t left = section.bytes;
    for (const int64_t size : sizes_) {
      require(static_cast<uint64_t>(size) <= left, "its state is larger than its data");
      left -= size;
    }
    require(left == 0, "it has more data than its state needs");
    auto size = sizes_.begin();
    for (Block& block : package_.blocks) {
      block = read_block(*size++);
    }
    for (Stream& stream : package_.streams) {
      stream.state = read_block(*size++);
    }
    require(section_of(data_of(package_)) == section, "its data is damaged: the checksum differs");
  }

  std::istream& file_;
  Package package_;
  /// Of each block, and then of each generator's state, in bytes.
  std::vector<int64_t> sizes_;
};

}  // namespace

double hyperparameter_value(const Package& package, const StateEntry& entry) {
  const int64_t width = byte_size(entry.type.dtype);
  uint64_t bits = 0;
  std::memcpy(&bits, &package.blocks[entry.block].bytes[entry.offset * width], width);
  return ir::from_bits(entry.type.dtype, bits).value_or(ir::Number{.real = NAN}).real;
}

void write_package(const Package& package, const fs::path& path) {
  const std::string manifest = manifest_of(package);
  const std::string graph = ir::to_text(*package.graph);
  std::vector<Bytes> parts = data_of(package);
  const Header header{kMagic, kFormatVersion, section_of({bytes_of(manifest)}),
                      section_of({bytes_of(graph)}), section_of(parts)};
  parts.insert(parts.begin(),
               {std::as_bytes(std::span(&header, 1)), bytes_of(manifest), bytes_of(graph)});
  save_file(path, parts);
}

Package read_package(std::istream& file) { return Reader(file).read(); }

Package read_package(const fs::path& path) {
  try {
    // Opening a pipe would wait for ever.
    require(!fs::exists(path) || fs::is_regular_file(path), "it is not a regular file");
    std::ifstream file(path, std::ios::binary);
    if (!file) {
      throw fs::filesystem_error("cannot read the export file", path,
                                 std::error_code(errno, std::generic_category()));
    }
    return read_package(file);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(concat("cannot load ", path, ": ", error.what()));
  }
}

}  // namespace stoker::exporting
