#pragma once

#include <c10/util/StringUtil.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <string>
#include <tuple>

#include "program.h"

namespace stoker::fuzz {

/// While it lives, a crash prints the program that is running and then takes its usual course. A
/// program that hangs is made to crash.
class CrashReport {
 public:
  CrashReport() {
    struct sigaction action = {};
    action.sa_handler = report;
    for (size_t i = 0; i < kSignals.size(); ++i) {
      sigaction(kSignals[i], &action, &previous_[i]);
    }
  }
  CrashReport(const CrashReport&) = delete;
  CrashReport& operator=(const CrashReport&) = delete;
  ~CrashReport() {
    alarm(0);
    restore();
  }

  void running(const Program& program) const {
    text_ = c10::str("Crashed or hung in ", program);
    alarm(kSecondsUntilHung);
  }

 private:
  /// On return, the faulting instruction or `abort` raises the signal again.
  static void report(int signal) {
    std::ignore = write(STDERR_FILENO, text_.data(), text_.size());
    restore();
    if (signal == SIGALRM) {
      std::abort();
    }
  }

  static void restore() {
    for (size_t i = 0; i < kSignals.size(); ++i) {
      sigaction(kSignals[i], &previous_[i], nullptr);
    }
  }

  /// Leaves time to shrink a program, and is less than the limit in ctest.
  static constexpr unsigned kSecondsUntilHung = 300;
  static constexpr std::array kSignals = {SIGSEGV, SIGABRT, SIGALRM};
  static inline std::array<struct sigaction, kSignals.size()> previous_;
  static inline std::string text_;
};

}  // namespace stoker::fuzz
