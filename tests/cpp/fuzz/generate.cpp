// Draws a program from a seed.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <random>
#include <span>
#include <vector>

#include "program.h"
#include "statements.h"

namespace stoker::fuzz {
namespace {

constexpr int kBatch = 6;
constexpr int kMostRows = 16;

struct Family {
  enum class Use {
    /// Common in ordinary steps, and no obstacle to compiling them.
    Plain,
    Unusual,
    /// Ends the call, so it runs on few.
    Throwing,
  };

  Kinds kinds;
  Use use;
};

std::span<const Family> families() {
  using enum Family::Use;
  // Each row is drawn equally often, so the large families have two.
  static const Family kFamilies[] = {
      {number_statements(), Plain},     {number_statements(), Plain},
      {capture_statements(), Plain},    {mode_and_draw_statements(), Plain},
      {update_statements(), Plain},     {batch_statements(), Unusual},
      {alias_statements(), Unusual},    {read_statements(), Unusual},
      {read_statements(), Unusual},     {raw_memory_statements(), Unusual},
      {autograd_statements(), Unusual}, {throw_statements(), Throwing},
  };
  return kFamilies;
}

class ProgramGenerator {
 public:
  explicit ProgramGenerator(uint64_t seed) : seed_(seed), random_(seed) {}

  Program generate() {
    Program program{.seed = seed_,
                    .calls = calls_,
                    // LLVM takes longer than all else together.
                    .backend = seed_ % 8 == 0 ? "auto" : "reference",
                    .forward_only = one_in(6),
                    .lists_modules = one_in(5),
                    .lists_optimizers = one_in(4),
                    .watched = one_in(2),
                    .batch_norm = one_in(5),
                    .dropout = one_in(5),
                    .zeroes = among(std::array{kBeforeForward, kBackward, kAfterUpdate}),
                    .sets_to_none = !one_in(4)};
    for (int left = one_in(5) ? 2 : 1; left > 0; --left) {
      program.optimizers.push_back({.algorithm = Algorithm{below(kAlgorithmNames.size())},
                                    .extras = below(3),
                                    .called_virtually = one_in(2)});
    }
    program.statements = statements();
    std::ranges::stable_sort(program.statements, {}, &Statement::point);
    program.rows = rows();
    return program;
  }

 private:
  enum class Schedule { Always, Periodic, Random, FromSomeCall, UntilSomeCall, OnceLate };

  std::vector<Statement> statements() {
    std::vector<Statement> all;
    for (int left = below(4); left > 0; --left) {
      all.push_back(statement(plain_family(), Schedule::Always));
    }
    switch (below(4)) {
      case 0:
        break;
      case 1:  // A surprise for a step that has reached its fastest path.
        all.push_back(
            statement(among(families()), one_in(2) ? Schedule::OnceLate : Schedule::FromSomeCall));
        break;
      default:
        for (int left = 1 + below(one_in(2) ? 3 : 8); left > 0; --left) {
          const Schedule schedule = one_in(2) ? Schedule::Always : Schedule{below(6)};
          all.push_back(statement(among(families()), schedule));
        }
    }
    return all;
  }

  /// Half of all programs keep one size.
  std::vector<int64_t> rows() {
    const int series = below(8);
    const int turn = turning_call();
    const auto rows_on = [&](int call) {
      switch (series) {
        case 0:  // With 1, and the sizes of the network.
          return 1 + below(kMostRows);
        case 1:
          return kMostRows - below(kMostRows / 2);
        case 2:  // A few that recur, at which a backward pass may be skipped.
          return 7 + call % 3;
        case 3:
          return call < turn ? 7 + call / 2 : 2 + below(8);
        default:
          return kBatch;
      }
    };
    std::vector<int64_t> rows;
    for (int call = 0; call < calls_; ++call) {
      rows.push_back(rows_on(call));
    }
    return rows;
  }

  const Family& plain_family() {
    for (;;) {
      if (const Family& family = among(families()); family.use == Family::Use::Plain) {
        return family;
      }
    }
  }

  Statement statement(const Family& family, Schedule schedule) {
    if (family.use == Family::Use::Throwing) {
      schedule = one_in(2) ? Schedule::OnceLate : Schedule::Periodic;
    }
    const StatementKind& kind = among(family.kinds);
    const Point point = point_among(kind.points);
    return {.kind = &kind,
            .point = point,
            .later = point_among(kAnywhere >> point << point),
            .subject = Subject{below(kSubjectNames.size())},
            .runs = runs(schedule),
            .numbers = numbers()};
  }

  Point point_among(Points points) {
    for (;;) {
      if (const auto point = static_cast<Point>(below(kPointNames.size())); points & only(point)) {
        return point;
      }
    }
  }

  std::vector<bool> runs(Schedule schedule) {
    const int period = 2 + below(4);
    const int phase = below(period);
    const int turn = turning_call();
    const int late = calls_ - 2 - below(5);
    const auto runs_on = [&](int call) {
      switch (schedule) {
        case Schedule::Periodic:
          return call % period == phase;
        case Schedule::Random:
          return one_in(period);
        case Schedule::FromSomeCall:
          return call >= turn;
        case Schedule::UntilSomeCall:
          return call < turn;
        case Schedule::OnceLate:
          return call == late;
        default:
          return true;
      }
    };
    std::vector<bool> runs;
    for (int call = 0; call < calls_; ++call) {
      runs.push_back(runs_on(call));
    }
    return runs;
  }

  std::vector<double> numbers() {
    const int series = below(6);
    const int turn = turning_call();
    const double first = number();
    const double second = number();
    const auto number_on = [&](int call) {
      switch (series) {
        case 0:
          return first;
        case 1:
        case 2:
          return call < turn ? first : second;
        case 3:  // Down to 0 and up again.
          return std::abs(call - turn) / 8.0;
        case 4:  // Up through 1.
          return 1 + (call - turn) / 16.0;
        default:
          return number();
      }
    };
    std::vector<double> numbers;
    for (int call = 0; call < calls_; ++call) {
      numbers.push_back(number_on(call));
    }
    return numbers;
  }

  /// Often one that ATen or a simplifier treats specially.
  double number() {
    return one_in(2) ? among(std::array{0.0, 0.5, 1.0, 1.0, 2.0}) : below(2000) / 1000.0;
  }

  /// Mostly after the first recordings, and sometimes among them.
  int turning_call() { return one_in(4) ? 1 + below(4) : 5 + below(calls_ - 7); }

  // The standard's distributions differ between libraries, and a seed must name one program.
  int below(size_t limit) { return static_cast<int>(random_() % limit); }
  bool one_in(int count) { return below(count) == 0; }
  template <class Items>
  const typename Items::value_type& among(const Items& items) {
    return items[below(items.size())];
  }

  uint64_t seed_;
  std::mt19937_64 random_;
  int calls_ = 12 + below(5);
};

}  // namespace

Program generate_program(uint64_t seed) { return ProgramGenerator(seed).generate(); }

}  // namespace stoker::fuzz
