#pragma once

// The warnings that reach Python during a call. See Note [Warnings].
//
// Python has no hook for a warning that is ignored or has been shown before, and native code warns
// by no call that a tracer sees. So while a watch lives, a filter in front of all others lets each
// of its thread's warnings through, whatever the registries say, to a stand-in for `_showwarnmsg`.
// That notes it, and gives it again in the ordinary way. Filters that the call itself adds come
// before ours, and apply as usual.

#include <optional>
#include <vector>

#include "python/cpython/objects.h"
#include "python/snapshot/refusal.h"

namespace stoker::python {

/// What one call did through Python's `warnings`, in order. Its objects belong to a `KeepAlive`.
class WarningEvents {
 public:
  bool empty() const { return events_.empty(); }
  /// Whether the filters of this moment would treat its warnings as they did when recorded. If not,
  /// says why in `reason`.
  bool hold(std::string* reason = nullptr) const;
  void repeat() const;
  /// Set unless an earlier recording gave each of them too, which shows that it comes every time.
  const std::optional<HostRefusal>& refusal() const { return refusal_; }

 private:
  friend class WarningWatch;

  /// The line that a warning is attributed to.
  struct Place {
    PyObject* file = nullptr;
    int line = 0;
    PyObject* module = nullptr;
    /// The globals that hold its registry, or else the registry itself, if there is one.
    PyObject* globals = nullptr;
    PyObject* registry = nullptr;
    /// If the line lies outside the call: how many frames from the caller's, which is 0.
    std::optional<int> level;
  };

  struct Event {
    enum class Kind : uint8_t {
      /// The caller's filters decide what becomes of it.
      kWarning,
      /// The same, but the call caught it, as an error or in a list. So they must decide alike.
      kCaught,
      /// A filter of the call's own had it shown.
      kShown,
      /// The filters were edited, so warnings that were shown once will be shown again.
      kReset,
      /// The filter in `object` was added for good.
      kFilter,
    };

    Kind kind = Kind::kReset;
    /// The `Warning`, unless it was caught.
    PyObject* object = nullptr;
    PyObject* category = nullptr;
    PyObject* text = nullptr;
    Place place;
    /// The filters' action for one that was caught.
    PyObject* action = nullptr;
  };

  static Place locate(const Place& place);
  static py::object action_for(const Event& event, const Place& place);
  static void give(const Event& event, const Place& place);
  bool catches(const Event& warning) const;

  std::vector<Event> events_;
  std::optional<HostRefusal> refusal_;
};

/// While one lives, it sees each warning of this thread.
class WarningWatch {
 public:
  /// While one lives, code runs that replays run too, so its warnings are left out.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    bool was_paused_;
  };

  /// Records the warnings, and passes them on.
  explicit WarningWatch(KeepAlive& keep);
  /// For a rerun: drops the warnings, unless the call is to catch them.
  WarningWatch(KeepAlive& keep, const WarningEvents& given);
  WarningWatch(const WarningWatch&) = delete;
  WarningWatch& operator=(const WarningWatch&) = delete;
  ~WarningWatch();

  WarningEvents finish() &&;

  // These do nothing where no watch lives.

  /// Code is about to run with these globals, which need not be a module's.
  static void cover_globals(PyObject* globals);
  /// `warn_explicit` is about to be called, with this registry or none.
  static void expect_explicit(PyObject* registry);
  /// The call has filled a cache, so its warnings may not come again.
  static void note_cache_miss();

 private:
  friend class WarningEvents;
  class Hooks;

  static bool is_its_filter(py::handle filter);
  static void cover_registry(PyObject* registry);
  std::optional<Py_ssize_t> position_in(PyObject* filters) const;
  void show(py::handle message);
  WarningEvents::Place place_of(py::handle message, py::handle module);
  void note(WarningEvents::Event event);
  void check_replayable(const WarningEvents::Event& event);

  KeepAlive& keep_;
  const WarningEvents* given_ = nullptr;
  WarningWatch* outer_;
  /// The caller's frame, its list of filters and its way to show a warning.
  PyFrameObject* caller_ = PyEval_GetFrame();
  py::object filters_;
  py::object show_functions_;
  py::object filter_;
  /// Of the warning that our filter has just let through.
  py::object module_;
  std::optional<py::object> explicit_registry_;
  bool missed_cache_ = false;
  WarningEvents warnings_;
};

}  // namespace stoker::python
