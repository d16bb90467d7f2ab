#include "compiled_autograd/key.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <string_view>

#include "support/check.h"
#include "support/hash.h"

namespace stoker::compiled_autograd {
namespace {

using Field = Details::Field;
using Values = std::span<const int64_t>;

constexpr int kFieldBits = 8;
/// As for any function: two shapes get a program each, and the third makes symbols.
constexpr size_t kShapesBeforeSymbols = 2;

/// Steps through the fields of some details.
class Reader {
 public:
  explicit Reader(Values words) : rest_(words) {}

  bool done() const { return rest_.empty(); }
  Field field() const { return static_cast<Field>(rest_[0] & ((1 << kFieldBits) - 1)); }
  Values values() const { return rest_.subspan(1, rest_[0] >> kFieldBits); }
  /// The node that the latest field belongs to.
  size_t node() const { return node_; }

  bool agrees_with(const Reader& other) const {
    return field() == other.field() && std::ranges::equal(values(), other.values());
  }

  void next() {
    if (field() == Field::Node) {
      node_ = values()[0];
    }
    rest_ = rest_.subspan(1 + values().size());
  }

 private:
  Values rest_;
  size_t node_ = 0;
};

std::string list_text(Values values) {
  return concat(c10::IntArrayRef(values.data(), values.size()));
}

std::string shape_text(Values values) {
  return concat(static_cast<c10::ScalarType>(values[0]), list_text(values.subspan(1)));
}

std::string tensor_text(Values values) {
  if (values.empty()) {
    return "None";
  }
  const size_t rank = values.size() / 2;
  return concat(shape_text(values.first(1 + rank)), " with strides ", list_text(values.last(rank)));
}

std::string number_text(Values values) {
  const auto dtype = static_cast<c10::ScalarType>(values[0]);
  const bool is_integer = c10::isIntegralType(dtype, /*includeBool=*/true);
  return is_integer ? concat(values[1]) : concat(std::bit_cast<double>(values[1]));
}

struct Wording {
  std::string_view subject;
  /// Null if the values mean nothing to a reader.
  std::string (*show)(Values);
};

Wording wording_of(Field field) {
  switch (field) {
    case Field::NanChecks:
      return {"runs in another anomaly mode", nullptr};
    case Field::Line:
      return {"comes from another line", nullptr};
    case Field::Program:
      return {"belongs to another recording of a compiled forward", nullptr};
    case Field::Incoming:
      return {"has an incoming gradient of", tensor_text};
    case Field::Outgoing:
      return {"gives a gradient of", shape_text};
    case Field::Device:
      return {"gives a gradient on another device", nullptr};
    case Field::Saved:
      return {"saved a tensor of", tensor_text};
    case Field::Leaf:
      return {"accumulates for a tensor of", tensor_text};
    case Field::Grad:
      return {"finds a .grad of", tensor_text};
    case Field::Scalar:
      return {"saved another kind of number", nullptr};
    case Field::Number:
      return {"saved the number", number_text};
    case Field::Integers:
      return {"keeps the sizes or indices", list_text};
    case Field::Node:
    case Field::Attributes:
      break;
  }
  return {"has other attributes, such as an axis, a scalar or a dtype", nullptr};
}

}  // namespace

void Structure::reserve(size_t nodes) {
  starts_.reserve(nodes);
  words_.reserve(nodes * 6);
}

void Structure::add_node(const std::type_info& kind) {
  starts_.push_back(static_cast<uint32_t>(words_.size()));
  words_.push_back(reinterpret_cast<intptr_t>(&kind));
}

uint64_t Structure::hash() const {
  return hash_bytes(words_.data(), words_.size() * sizeof(int64_t));
}

Structure::Difference Structure::difference_from(const Structure& other) const {
  const size_t common = std::min(size(), other.size());
  // A node of another kind explains more than the changed wires that lead to it.
  for (size_t node = 0; node < common; ++node) {
    if (words_of(node)[0] != other.words_of(node)[0]) {
      return {node, false};
    }
  }
  if (size() == other.size()) {
    for (size_t node = 0; node < common; ++node) {
      if (!std::ranges::equal(words_of(node), other.words_of(node))) {
        return {node, true};
      }
    }
  }
  return {common, false};
}

std::span<const int64_t> Structure::words_of(size_t node) const {
  const size_t end = node + 1 < size() ? starts_[node + 1] : words_.size();
  return std::span(words_).subspan(starts_[node], end - starts_[node]);
}

void Details::reserve(size_t nodes) { words_.reserve(nodes * 32); }

void Details::begin(Field field, size_t count) {
  words_.push_back(static_cast<int64_t>(count << kFieldBits) | static_cast<int64_t>(field));
}

void Details::add(Field field, std::span<const int64_t> values) {
  begin(field, values.size());
  for (const int64_t value : values) {
    words_.push_back(value);
  }
}

void Details::add_bytes(Field field, std::span<const uint8_t> bytes) {
  const size_t count = (bytes.size() + sizeof(int64_t) - 1) / sizeof(int64_t);
  begin(field, 1 + count);
  words_.push_back(static_cast<int64_t>(bytes.size()));
  words_.resize(words_.size() + count);
  std::memcpy(words_.data() + words_.size() - count, bytes.data(), bytes.size());
}

void Details::add_tensor(Field field, const at::Tensor& tensor) {
  if (!tensor.defined()) {
    begin(field, 0);
    return;
  }
  // Tensors without strides are never replayed, so their dtype says enough.
  const bool is_strided = tensor.layout() == at::kStrided && !tensor.is_nested();
  const size_t rank = is_strided ? tensor.dim() : 0;
  begin(field, 1 + 2 * rank);
  words_.push_back(static_cast<int64_t>(tensor.scalar_type()));
  if (rank != 0) {
    std::ranges::copy(tensor.sizes(), std::back_inserter(words_));
    std::ranges::copy(tensor.strides(), std::back_inserter(words_));
  }
}

std::optional<Details::Difference> Details::difference_from(const Details& earlier) const {
  Reader now(words_);
  Reader then(earlier.words_);
  for (; !now.done() && !then.done() && now.agrees_with(then); now.next(), then.next()) {
  }
  if (now.done() && then.done()) {
    return std::nullopt;
  }
  if (!now.done() && !then.done() && now.field() == Field::Scalar &&
      then.field() == Field::Number) {
    return Difference{now.node(), "saved a number that changes, which was a constant"};
  }
  if (now.done() || then.done() || now.field() != then.field()) {
    return Difference{now.node(), "saved or received other values"};
  }
  const auto [subject, show] = wording_of(now.field());
  if (show == nullptr) {
    return Difference{now.node(), std::string(subject)};
  }
  return Difference{
      now.node(), concat(subject, " ", show(now.values()), ", where it was ", show(then.values()))};
}

bool Details::Entry::is_argument() const {
  return field == Field::Scalar ||
         (count > 0 && (field == Field::Incoming || field == Field::Saved || field == Field::Leaf));
}

std::vector<Details::Entry> Details::entries() const {
  std::vector<Entry> all;
  for (Reader reader(words_); !reader.done(); reader.next()) {
    const Values values = reader.values();
    all.push_back({reader.field(),
                   reader.field() == Field::Node ? static_cast<size_t>(values[0]) : reader.node(),
                   static_cast<size_t>(values.data() - words_.data()), values.size()});
  }
  return all;
}

std::vector<size_t> Details::size_positions() const {
  using enum Field;
  std::vector<size_t> positions;
  for (const auto& [field, node, first, count] : entries()) {
    const bool has_dtype =
        field == Incoming || field == Outgoing || field == Saved || field == Leaf || field == Grad;
    for (size_t i = has_dtype ? 1 : 0; (has_dtype || field == Integers) && i < count; ++i) {
      positions.push_back(first + i);
    }
  }
  return positions;
}

bool Details::is_like(const Details& other, std::span<const size_t> sizes) const {
  const auto has_same_field = [&](const Entry& entry) {
    return words_[entry.first - 1] == other.words_[entry.first - 1];
  };
  const auto is_as_small = [&](size_t position) {
    return std::min<int64_t>(words_[position], 2) == std::min<int64_t>(other.words_[position], 2);
  };
  return words_.size() == other.words_.size() && std::ranges::all_of(entries(), has_same_field) &&
         std::ranges::all_of(sizes, is_as_small);
}

driver::SizePattern Details::generalize(std::span<const Details> earlier) const {
  std::vector<size_t> positions = size_positions();
  std::vector<const Details*> runs{this};
  for (const Details& other : earlier) {
    const auto has_its_sizes = [&](const Details* run) {
      return std::ranges::all_of(positions,
                                 [&](size_t at) { return run->words_[at] == other.words_[at]; });
    };
    if (is_like(other, positions) && std::ranges::none_of(runs, has_its_sizes)) {
      runs.push_back(&other);
    }
  }
  driver::SizePattern pattern{.integers = words_};
  if (runs.size() <= kShapesBeforeSymbols) {
    return pattern;
  }
  // A product is larger than its factors, which so become the symbols.
  std::ranges::stable_sort(positions, {}, [&](size_t position) { return words_[position]; });
  driver::SizeGuesser guesser(runs.size());
  for (const size_t position : positions) {
    driver::SizeGuesser::Column column;
    for (const Details* run : runs) {
      column.push_back(run->words_[position]);
    }
    guesser.guess(pattern, position, column);
    guesser.offer(pattern[position]);
  }
  return pattern;
}

std::vector<size_t> Details::nodes_with_other_numbers(const Details& earlier,
                                                      const driver::SizePattern& pattern) const {
  std::vector<size_t> nodes;
  Reader then(earlier.words_);
  for (const auto& [field, node, first, count] : entries()) {
    if (then.done() || field != then.field()) {
      return {};
    }
    bool agrees = count == then.values().size();
    for (size_t i = 0; agrees && i < count; ++i) {
      agrees = words_[first + i] == then.values()[i] || pattern.formula_at(first + i) != nullptr;
    }
    if (!agrees && field < Field::Number) {
      return {};
    }
    if (!agrees && (nodes.empty() || nodes.back() != node)) {
      nodes.push_back(node);
    }
    then.next();
  }
  return nodes;
}

}  // namespace stoker::compiled_autograd
