#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "capture/symbols.h"

namespace stoker::driver {

/// Which sizes of one function have varied, and so are symbols in its next recording.
///
/// A function with two shapes, as where the last batch is short, gets a program for each. At the
/// third, every size that has differed becomes a symbol. A count, or an integer of the host's, does
/// so as soon as it differs, since it seldom has only two values.
class SizeHistory {
 public:
  /// For a call that no program covers, with a hash of its sizes. Returns whether a recording of it
  /// is likely to serve other sizes too.
  bool note_call(uint64_t shapes);
  /// See `capture::Varies`.
  bool varies(const capture::SizeSite& site, int64_t value);
  /// Returns whether the recording has a symbol where none before it had.
  bool note_recording(const capture::Symbols& symbols);

  void expect(const capture::SizeSite& site);
  void keep_constant(const capture::SizeSite& site, std::string_view cause);

  /// What keeps pinning the sizes that vary, the worst first.
  std::vector<capture::Refusal> pins() const;

 private:
  struct Site {
    /// The first few.
    std::set<int64_t> values;
    bool is_expected = false;
    bool is_constant = false;
    bool has_been_a_symbol = false;
  };

  struct Pinner {
    capture::Refusal latest;
    /// The first few.
    std::set<int64_t> values;
  };

  bool keeps_pinning() const;

  mutable std::mutex mutex_;
  std::map<capture::SizeSite, Site> sites_;
  /// The first few.
  std::set<uint64_t> shapes_;
  bool generalizes_ = false;
  /// For the sites that the compiler could not take as symbols.
  std::vector<capture::Refusal> constants_;
  /// By op and line, since the last recording that pinned nothing.
  std::map<std::string, Pinner> pinners_;
  /// Whether the last backward pass pinned anything. Its forward then says nothing by pinning none.
  bool backward_pins_ = false;
};

}  // namespace stoker::driver
