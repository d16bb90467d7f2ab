// Prints a program for whoever must debug it.

#include <ostream>

#include "program.h"

namespace stoker::fuzz {
namespace {

void print(std::ostream& out, const Statement& statement) {
  out << "\n  " << kPointNames[statement.point] << ": " << statement.kind->name << " (subject "
      << kSubjectNames[static_cast<int>(statement.subject)] << ", later "
      << kPointNames[statement.later] << ")\n    number on each call, or - if it does not run:";
  for (size_t call = 0; call < statement.runs.size(); ++call) {
    if (statement.runs[call]) {
      out << ' ' << statement.numbers[call];
    } else {
      out << " -";
    }
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Program& program) {
  out << "seed " << program.seed << ": " << program.calls << " calls of a compiled "
      << (program.forward_only ? "forward" : "step") << ", backend " << program.backend
      << (program.lists_modules ? ", modules listed" : "")
      << (program.lists_optimizers ? ", optimizers listed" : "")
      << (program.batch_norm ? ", batch norm" : "") << (program.dropout ? ", dropout" : "")
      << "\n  zero_grad(" << (program.sets_to_none ? "true" : "false") << ") "
      << (program.zeroes == kBackward ? "before the backward" : kPointNames[program.zeroes]);
  out << "\n  rows on each call:";
  for (const int64_t rows : program.rows) {
    out << ' ' << rows;
  }
  for (const OptimizerChoice& optimizer : program.optimizers) {
    out << "\n  " << kAlgorithmNames[static_cast<int>(optimizer.algorithm)] << " with extras "
        << optimizer.extras << ", called "
        << (optimizer.called_virtually ? "virtually" : "directly");
  }
  for (const Statement& statement : program.statements) {
    print(out, statement);
  }
  return out << '\n';
}

}  // namespace stoker::fuzz
