#pragma once

// Runs graphs on random inputs and compares what they give. Needs no torch header.
//
//   EXPECT_TRUE(test::matches_reference("%x: f32[5] = input \n %y = exp %x \n return %y", "cpu"));

#include <gtest/gtest.h>
#include <stoker/backend.h>
#include <stoker/ir/text.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "ir/number.h"

namespace stoker::test {

/// The memory of a dense value. Elements are addressed in memory order.
struct Buffer {
  /// Filled with a pattern, so that elements that a backend fails to write stand out.
  explicit Buffer(ir::Type layout)
      : type(std::move(layout)), bytes(type.bytes(), std::byte{0x5a}) {}
  Buffer(ir::Type layout, const std::vector<double>& values) : Buffer(std::move(layout)) {
    for (size_t i = 0; i < values.size(); ++i) {
      set(i, {.real = values[i],
              .integer = is_float(type.dtype) ? 0 : static_cast<int64_t>(values[i])});
    }
  }

  void set(int64_t i, ir::Number number) {
    const uint64_t word = ir::to_bits(type.dtype, ir::normalized(type.dtype, number));
    std::memcpy(&bytes.at(i * width()), &word, width());
  }
  uint64_t bits(int64_t i) const {
    uint64_t word = 0;
    std::memcpy(&word, &bytes.at(i * width()), std::min<int64_t>(width(), sizeof word));
    return word;
  }
  double operator[](int64_t i) const {
    const ir::Number number = ir::from_bits(type.dtype, bits(i)).value_or(ir::Number{NAN, -1});
    return is_float(type.dtype) ? number.real : static_cast<double>(number.integer);
  }
  std::vector<double> values() const {
    std::vector<double> all;
    for (int64_t i = 0; i < type.numel(); ++i) {
      all.push_back((*this)[i]);
    }
    return all;
  }
  int64_t width() const { return ir::byte_size(type.dtype); }

  ir::Type type;
  std::vector<std::byte> bytes;
};
using Buffers = std::vector<Buffer>;

struct Trial {
  uint64_t seed = 1;
  /// Integer inputs lie in this range, both ends included. Floats are standard normal.
  int64_t low = 0;
  int64_t high = 3;
  /// Makes a third of the floats NaN, an infinity or a signed zero.
  bool special_values = false;
  /// Scales the tolerance, which is a few roundings of the dtype. At 0, bits must agree, NaN aside.
  double tolerance = 1;
};

inline Buffers random_inputs(const ir::Graph& graph, const Trial& trial = {}) {
  constexpr std::array<double, 5> kSpecial{NAN, INFINITY, -INFINITY, 0.0, -0.0};
  std::mt19937_64 random(trial.seed);
  Buffers inputs;
  for (const ir::Value input : graph.inputs()) {
    Buffer& buffer = inputs.emplace_back(graph.type(input));
    const bool flags = buffer.type.dtype == ir::DType::Bool;
    std::uniform_int_distribution<int64_t> integer(flags ? 0 : trial.low, flags ? 1 : trial.high);
    std::normal_distribution<double> real;
    for (int64_t i = 0; i < buffer.type.numel() && !is_opaque(buffer.type.dtype); ++i) {
      const bool special = trial.special_values && random() % 3 == 0;
      buffer.set(
          i, {special ? kSpecial.at(random() % kSpecial.size()) : real(random), integer(random)});
    }
  }
  return inputs;
}

struct Results {
  Outcome outcome;
  /// After the writes.
  Buffers inputs;
  Buffers outputs;
};

inline Results run(Executable& executable, Buffers inputs, Buffers outputs) {
  const auto addresses = [](Buffers& buffers) {
    std::vector<void*> pointers;
    for (Buffer& buffer : buffers) {
      pointers.push_back(buffer.bytes.data());
    }
    return pointers;
  };
  Outcome outcome = executable.run(addresses(inputs), addresses(outputs));
  return {std::move(outcome), std::move(inputs), std::move(outputs)};
}

inline Results run(Backend& backend, const ir::Graph& graph, Buffers inputs) {
  Buffers outputs;
  for (const ir::Value output : graph.outputs()) {
    outputs.emplace_back(graph.type(output));
  }
  return run(*backend.compile(std::make_shared<const ir::Graph>(graph)), std::move(inputs),
             std::move(outputs));
}

inline Results run(const std::string& backend, const ir::Graph& graph, Buffers inputs) {
  return run(*make_backend(backend), graph, std::move(inputs));
}

inline bool is_close(const Buffer& actual, const Buffer& expected, int64_t i, double tolerance) {
  const ir::DType dtype = expected.type.dtype;
  if (actual.bits(i) == expected.bits(i) || !is_float(dtype)) {
    return actual.bits(i) == expected.bits(i);
  }
  if (tolerance == 0 || !std::isfinite(expected[i])) {
    return std::isnan(actual[i]) && std::isnan(expected[i]);
  }
  const double unit = dtype == ir::DType::F64   ? 1e-13
                      : dtype == ir::DType::F32 ? 1e-5
                      : dtype == ir::DType::F16 ? 1e-3
                                                : 8e-3;
  return std::abs(actual[i] - expected[i]) <= tolerance * unit * (1 + std::abs(expected[i]));
}

inline testing::AssertionResult agree(const Buffers& actual, const Buffers& expected,
                                      double tolerance) {
  if (!std::ranges::equal(actual, expected, {}, &Buffer::type, &Buffer::type)) {
    return testing::AssertionFailure() << "the types differ";
  }
  for (size_t which = 0; which < actual.size(); ++which) {
    const int64_t count = actual[which].type.numel();
    for (int64_t i = 0; i < count; ++i) {
      if (!is_close(actual[which], expected[which], i, tolerance)) {
        return testing::AssertionFailure() << "value " << which << " has " << actual[which][i]
                                           << " at " << i << ", not " << expected[which][i];
      }
    }
  }
  return testing::AssertionSuccess();
}

/// Both runs fail or neither does, and they leave the same inputs and outputs.
inline testing::AssertionResult agree(const Results& actual, const Results& expected,
                                      double tolerance = 1) {
  if (actual.outcome.failure.has_value() != expected.outcome.failure.has_value()) {
    return testing::AssertionFailure()
           << "the run gave: " << actual.outcome.failure.value_or("success")
           << ", not: " << expected.outcome.failure.value_or("success");
  }
  if (auto same = agree(actual.inputs, expected.inputs, tolerance); !same) {
    return same << " (among the inputs)";
  }
  return actual.outcome.failure ? testing::AssertionSuccess()
                                : agree(actual.outputs, expected.outputs, tolerance);
}

inline testing::AssertionResult matches_reference(const ir::Graph& graph,
                                                  const std::string& backend = "cpu",
                                                  const Trial& trial = {}) {
  const Buffers inputs = random_inputs(graph, trial);
  auto same = agree(run(backend, graph, inputs), run("reference", graph, inputs), trial.tolerance);
  return same ? same : same << "\n" << ir::to_text(graph);
}

inline testing::AssertionResult matches_reference(std::string_view text,
                                                  const std::string& backend = "cpu",
                                                  const Trial& trial = {}) {
  return matches_reference(ir::parse(text), backend, trial);
}

/// Whether a pass kept the meaning of a graph, by the reference backend.
inline testing::AssertionResult means_the_same(const ir::Graph& before, const ir::Graph& after,
                                               const Trial& trial = {}) {
  const Buffers inputs = random_inputs(before, trial);
  auto same =
      agree(run("reference", after, inputs), run("reference", before, inputs), trial.tolerance);
  return same ? same : same << "\n" << ir::to_text(before) << "became\n" << ir::to_text(after);
}

}  // namespace stoker::test
