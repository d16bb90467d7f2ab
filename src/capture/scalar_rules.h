#pragma once

// Which arguments of which ops may be run-time scalars, and what ATen does with each above the
// recorder. See Note [Run-time scalars].

#include <ATen/core/Tensor.h>

#include <string_view>
#include <vector>

namespace stoker::capture {

/// A function of one number, as ATen's code computes it and as a program does.
struct ScalarFunction {
  double (*on_host)(double) = nullptr;
  at::Tensor (*in_program)(const at::Tensor&) = nullptr;
  /// Whether the two give the same bits.
  bool is_exact = true;

  explicit operator bool() const { return on_host != nullptr; }
  /// For a predicate. One that is not given holds everywhere.
  bool holds_at(const c10::Scalar& x) const { return !*this || on_host(x.toDouble()) != 0; }
};

/// A call that ATen's code makes with the number.
struct ScalarUse {
  /// Lacks the "aten::", and stands for the in-place form too.
  std::string_view op;
  /// If empty, that of the same name.
  std::string_view argument;
  /// What it passes, if not the number itself.
  ScalarFunction function;
  /// The call is left out as needless if the number is 1.
  bool skips_one = false;
};

/// In place of a derivative's uses: the formula is not followed, so it needs the recorded value.
constexpr ScalarUse kAnyUse{.op = "*"};

struct ScalarRule {
  /// As `ScalarUse::op`.
  std::string_view op;
  /// If empty, each argument that takes a `Scalar` or a float, or a list of those.
  std::string_view argument;
  /// The calls of a composite. An op with none arrives at the recorder itself.
  std::vector<ScalarUse> parts;
  /// The calls of the op's autograd node.
  std::vector<ScalarUse> derivative;
  /// Predicates that hold where the op, and its derivative, do as the rule says. Elsewhere they
  /// branch to other code.
  ScalarFunction domain;
  ScalarFunction derivative_domain;
  /// A composite that makes none of its calls has then ignored the number.
  bool may_ignore = false;
};

/// The name that rules know an op by. Empty unless the op is ATen's.
std::string_view rule_name(std::string_view op);

bool has_scalar_rule(std::string_view name);
/// Null if there is none.
const ScalarRule* find_scalar_rule(std::string_view name, std::string_view argument);

}  // namespace stoker::capture
