#pragma once

// Note [Warnings]
// A replay gives the warnings that its recording gave, after its program has run. The host guard
// repeats those that reach Python (python/guards/warnings.h). The rest, of a C++ function or of
// autograd's own nodes, are in the trace, and the program repeats them. So ATen's ops are silent in
// a replay. A custom op may warn on any call: if it does otherwise than when it was recorded, the
// replay fails. Some warnings come once in a process, so a recording that has any needs a second.

#include <c10/util/Exception.h>

#include <algorithm>
#include <vector>

namespace stoker::runtime {

using Warnings = std::vector<c10::Warning>;

inline void emit(const Warnings& warnings) { std::ranges::for_each(warnings, c10::warn); }

/// In its scope, it collects what `TORCH_WARN` gives on this thread.
class WarningLog final : private c10::WarningHandler {
 public:
  enum Mode : bool { kMute, kPassOn };

  explicit WarningLog(Mode mode) : mode_(mode) { c10::WarningUtils::set_warning_handler(this); }
  WarningLog(const WarningLog&) = delete;
  WarningLog& operator=(const WarningLog&) = delete;
  ~WarningLog() override { c10::WarningUtils::set_warning_handler(outer_); }

  const Warnings& warnings() const { return warnings_; }

 private:
  void process(const c10::Warning& warning) override {
    warnings_.push_back(warning);
    if (mode_ == kPassOn) {
      outer_->process(warning);
    }
  }

  Mode mode_;
  c10::WarningHandler* outer_ = c10::WarningUtils::get_warning_handler();
  Warnings warnings_;
};

}  // namespace stoker::runtime
