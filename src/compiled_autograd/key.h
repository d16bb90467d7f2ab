#pragma once

// What identifies a run of autograd nodes, in two levels. Runs of one `Structure` are calls of one
// compiled function, and `Details` choose among that function's recordings. Both can say how they
// differ from another.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <typeinfo>
#include <vector>

#include "driver/host/size_pattern.h"

namespace stoker::compiled_autograd {

/// The kinds of a run's nodes, and which sends its gradients to which.
class Structure {
 public:
  struct Difference {
    /// The first node that differs, which one of the two may lack.
    size_t node;
    bool same_kind;
  };

  void reserve(size_t nodes);
  void add_node(const std::type_info& kind);
  /// Adds a number that describes the latest node's connections.
  void add_wire(int64_t wire) { words_.push_back(wire); }

  size_t size() const { return starts_.size(); }
  uint64_t hash() const;
  Difference difference_from(const Structure& other) const;
  bool operator==(const Structure&) const = default;

 private:
  std::span<const int64_t> words_of(size_t node) const;

  std::vector<int64_t> words_;
  std::vector<uint32_t> starts_;
};

/// Everything else that a recording of the run depends on, as a list of fields for each node.
class Details {
 public:
  enum class Field : uint8_t {
    Node,        ///< The fields that follow are this node's.
    NanChecks,   ///< Whether anomaly mode looks for NaN.
    Line,        ///< A hash of the forward's source line.
    Program,     ///< Which program of a compiled forward is inlined.
    Incoming,    ///< A gradient that was waiting when the run began.
    Outgoing,    ///< The dtype and sizes that a gradient is brought to.
    Device,      ///< And its device, if that is not the CPU.
    Saved,       ///< A saved tensor.
    Leaf,        ///< The tensor whose `.grad` is accumulated.
    Grad,        ///< Its `.grad` beforehand.
    Scalar,      ///< The dtype of a number that the forward op was given, and that is an argument.
    Number,      ///< Such a number that is a constant.
    Integers,    ///< Sizes, strides and indices that the node keeps.
    Attributes,  ///< The rest of what it keeps, as bytes.
  };

  struct Difference {
    size_t node;
    /// Completes a sentence that begins with the node's name.
    std::string text;
  };

  /// Where one field's values are among the words.
  struct Entry {
    Field field;
    size_t node;
    size_t first;
    size_t count;

    /// Whether it stands for the run's next argument.
    bool is_argument() const;
  };

  Details() = default;
  explicit Details(std::vector<int64_t> words) : words_(std::move(words)) {}

  void reserve(size_t nodes);
  void add(Field field, std::span<const int64_t> values);
  void add(Field field, int64_t value) { add(field, std::span(&value, 1)); }
  void add_bytes(Field field, std::span<const uint8_t> bytes);
  /// Adds the tensor's metadata, or that it is undefined.
  void add_tensor(Field field, const at::Tensor& tensor);

  /// Empty if the two are equal.
  std::optional<Difference> difference_from(const Details& earlier) const;
  /// The nodes whose numbers differ, provided that every tensor is as it was, or has formulas in
  /// `pattern` for what is not.
  std::vector<size_t> nodes_with_other_numbers(const Details& earlier,
                                               const driver::SizePattern& pattern) const;
  /// For these words, with a formula for each size that differs in the runs `earlier`. It has none
  /// until two of those that are like this run have had other sizes.
  driver::SizePattern generalize(std::span<const Details> earlier) const;

  std::span<const int64_t> words() const { return words_; }
  std::vector<Entry> entries() const;
  bool operator==(const Details&) const = default;

 private:
  void begin(Field field, size_t count);
  /// Of the words that are sizes, strides or indices.
  std::vector<size_t> size_positions() const;
  /// Whether it has the same fields, and the same sizes below 2.
  bool is_like(const Details& other, std::span<const size_t> sizes) const;

  /// Each field is a word that holds its kind and its length, and then its values.
  std::vector<int64_t> words_;
};

}  // namespace stoker::compiled_autograd
