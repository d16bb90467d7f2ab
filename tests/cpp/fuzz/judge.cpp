#include "judge.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <sstream>

#include "trainer.h"

namespace stoker::fuzz {
namespace {

/// Both relative and absolute.
constexpr double kTolerance = 1e-9;
/// Each is a few hundred times the rounding error of one op.
constexpr std::array kNudges = {1e-13, 2e-13, 3e-13};

bool is_close(double expected, double actual) {
  if (!std::isfinite(expected)) {
    return expected == actual || (std::isnan(expected) && std::isnan(actual));
  }
  return std::abs(actual - expected) <= kTolerance * (1 + std::abs(expected));
}

std::optional<Difference> first_difference(const Outcome& expected, const Outcome& actual) {
  const size_t shared = std::min(expected.seen.all().size(), actual.seen.all().size());
  for (size_t i = 0; i < shared; ++i) {
    const Observation& want = expected.seen.all()[i];
    const Observation& got = actual.seen.all()[i];
    const auto found = [&](const auto&... words) {
      std::ostringstream text;
      ((text << std::setprecision(15) << "call " << want.call << ": ") << ... << words);
      return Difference{i, text.str()};
    };
    if (got.call != want.call || got.what != want.what) {
      return found("expected ", want.what, "; got ", got.what);
    }
    if (got.values.size() != want.values.size()) {
      return found(want.what, ": expected ", want.values.size(), " values, got ",
                   got.values.size());
    }
    for (size_t k = 0; k < want.values.size(); ++k) {
      if (!is_close(want.values[k], got.values[k])) {
        return found(want.what, ", element ", k, ": expected ", want.values[k], ", got ",
                     got.values[k]);
      }
    }
  }
  if (expected.seen.all().size() != actual.seen.all().size()) {
    return Difference{shared, "the runs kept different numbers of tensors"};
  }
  return std::nullopt;
}

}  // namespace

Verdict judge(const Program& program) {
  const Outcome expected = Trainer(program).run_plain();
  const Outcome actual = Trainer(program).run_compiled();
  const std::optional<Difference> difference = first_difference(expected, actual);
  const auto explains = [&](double nudge) {
    const auto own = first_difference(expected, Trainer(program, nudge).run_plain());
    return own && own->position <= difference->position;
  };
  if (difference && std::ranges::any_of(kNudges, explains)) {
    return {.ill_conditioned = true, .stats = actual.stats};
  }
  return {.fault = difference, .stats = actual.stats};
}

std::pair<Program, Difference> shrink(Program program, Difference fault) {
  const auto attempt = [&](const auto& change) {
    Program smaller = program;
    change(smaller);
    const Verdict verdict = judge(smaller);
    if (verdict.fault) {
      program = std::move(smaller);
      fault = *verdict.fault;
    }
  };
  // A wrong state is then named on the call that made it.
  attempt([](Program& p) { p.watched = true; });
  for (size_t before = 0; before != program.statements.size();) {
    before = program.statements.size();
    for (size_t i = before; i-- > 0;) {
      attempt([i](Program& p) { p.statements.erase(p.statements.begin() + i); });
    }
  }
  for (bool Program::* const feature : {&Program::batch_norm, &Program::dropout,
                                        &Program::lists_modules, &Program::lists_optimizers}) {
    attempt([feature](Program& p) { p.*feature = false; });
  }
  attempt([](Program& p) { p.optimizers.resize(1); });
  attempt([](Program& p) { p.rows.assign(p.calls, p.rows.back()); });
  return {program, fault};
}

}  // namespace stoker::fuzz
