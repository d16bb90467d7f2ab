// Uses private names of the module `warnings`.

#include "python/guards/warnings.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <frameobject.h>

#include <algorithm>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "python/cpython/frame.h"
#include "python/cpython/warning_state.h"
#include "python/snapshot/tensors.h"
#include "python/snapshot/values.h"
#include "support/check.h"
#include "support/hash.h"

namespace stoker::python {
namespace {

thread_local bool is_watch_paused = false;

thread_local WarningWatch* warning_watch = nullptr;

py::handle module() {
  static const py::handle warnings = py::module_::import("warnings").release();
  return warnings;
}

PyObject* registry_key() {
  static PyObject* const key = intern("__warningregistry__");
  return key;
}

/// What `catch_warnings(record=True)` and an assignment to `showwarning` replace.
py::tuple current_show_functions() {
  return py::make_tuple(module().attr("showwarning"), module().attr("_showwarnmsg_impl"),
                        warning_log_id());
}

/// The frames above the running one are alive, so this borrows.
PyFrameObject* caller_of(PyFrameObject* frame) {
  PyFrameObject* caller = PyFrame_GetBack(frame);
  Py_XDECREF(caller);
  return caller;
}

PyObject* globals_of(PyFrameObject* frame) { return Frame(frame).globals(); }

/// `None` stands for everything. The filters that Python starts with have plain strings.
bool matches(py::handle pattern, py::handle text) {
  return pattern.is_none() ||
         (PyUnicode_CheckExact(pattern.ptr()) ? pattern.equal(text)
                                              : !pattern.attr("match")(text).is_none());
}

/// Whether each replay can give this very object.
bool is_repeatable(py::handle warning) {
  const auto is_plain = [](py::handle value) {
    return is_constant(value.ptr()) || PyType_Check(value.ptr());
  };
  return std::ranges::all_of(py::list(warning.attr("args")), is_plain) &&
         std::ranges::all_of(py::list(warning.attr("__dict__").attr("values")()), is_plain);
}

}  // namespace

/// What all watches share. The GIL guards it, and it is never destroyed.
class WarningWatch::Hooks {
 public:
  static Hooks& instance() {
    static Hooks& hooks = *new Hooks();
    return hooks;
  }

  void retain() {
    if (watches_++ == 0) {
      real_show_ = exchange(kShow, show_);
      real_reset_ = exchange(kFiltersChanged, reset_);
    }
  }

  void release() {
    if (--watches_ > 0) {
      return;
    }
    exchange(kShow, real_show_);
    exchange(kFiltersChanged, real_reset_);
    for (const py::object& registry : std::exchange(registries_, {})) {
      replace_values(registry.ptr(), spy_.ptr(), Py_True);
    }
  }

  /// Lets watches see the warnings that the registry marks as already shown. `registry` may be
  /// anything.
  void cover(PyObject* registry) {
    if (registry != nullptr && PyDict_Check(registry) &&
        replace_values(registry, Py_True, spy_.ptr())) {
      registries_.push_back(borrow(registry));
    }
  }

  py::tuple make_filter() const {
    return py::make_tuple("always", py::none(), py::handle(PyExc_Warning), spy_, 0);
  }
  bool is_ours(py::handle filter) const { return spy_.is(filter[py::int_(3)]); }
  const py::object& show() const { return show_; }

 private:
  static constexpr const char* kShow = "_showwarnmsg";

  /// A pattern that matches, and a mark in a registry that is false, on watched threads alone.
  struct Spy {};

  static py::object make_spy() {
    py::class_<Spy>(py::module_::import("stoker._C"), "_WarningSpy")
        .def("__bool__", [](const Spy&) { return warning_watch == nullptr; })
        .def("match", [](const Spy&, const py::object& module) {
          if (warning_watch != nullptr) {
            warning_watch->module_ = module;
          }
          return warning_watch != nullptr;
        });
    return py::cast(Spy());
  }

  static py::object exchange(const char* name, const py::object& value) {
    py::object old = module().attr(name);
    module().attr(name) = value;
    return old;
  }

  static bool replace_values(PyObject* dictionary, PyObject* old, PyObject* value) {
    bool found = false;
    PyObject* key = nullptr;
    PyObject* held = nullptr;
    for (Py_ssize_t cursor = 0; PyDict_Next(dictionary, &cursor, &key, &held) != 0;) {
      if (held == old) {
        check(PyDict_SetItem(dictionary, key, value));
        found = true;
      }
    }
    return found;
  }

  py::object spy_ = make_spy();
  py::object show_ = py::cpp_function([this](py::handle message) {
    warning_watch == nullptr ? void(real_show_(message)) : warning_watch->show(message);
  });
  py::object reset_ = py::cpp_function([this] {
    for (WarningWatch* watch = warning_watch; watch != nullptr; watch = watch->outer_) {
      watch->note({.kind = WarningEvents::Event::Kind::kReset});
    }
    real_reset_();
  });
  py::object real_show_;
  py::object real_reset_;
  std::vector<py::object> registries_;
  int watches_ = 0;
};

WarningEvents::Place WarningEvents::locate(const Place& place) {
  if (!place.level) {
    return place;
  }
  PyFrameObject* frame = PyEval_GetFrame();
  for (int level = 0; level < *place.level && frame != nullptr; ++level) {
    frame = caller_of(frame);
  }
  static PyObject* const sys = intern("sys");
  static PyObject* const file = intern(kFileBeyondTheStack);
  static PyObject* const nameless = intern("<string>");
  if (frame == nullptr) {
    return {file, kLineBeyondTheStack, sys, PyModule_GetDict(py::module_::import("sys").ptr())};
  }
  PyObject* name = PyDict_GetItemString(globals_of(frame), "__name__");
  return {Frame(frame).code()->co_filename, PyFrame_GetLineNumber(frame),
          name != nullptr && PyUnicode_Check(name) ? name : nameless, globals_of(frame)};
}

py::object WarningEvents::action_for(const Event& event, const Place& place) {
  for (const py::handle item : py::list(warning_filters())) {
    const auto filter = py::cast<py::tuple>(item);
    const int line = filter[4].cast<int>();
    if (PyType_IsSubtype(as_type(event.category), as_type(filter[2].ptr())) != 0 &&
        (line == 0 || line == place.line) && !WarningWatch::is_its_filter(filter) &&
        matches(filter[1], event.text) && matches(filter[3], place.module)) {
      return filter[0];
    }
  }
  return module().attr("defaultaction");
}

void WarningEvents::give(const Event& event, const Place& place) {
  PyObject* registry = place.registry;
  if (place.globals != nullptr) {
    registry = PyDict_SetDefault(place.globals, registry_key(), py::dict().ptr());
    check(registry == nullptr ? -1 : 0);
  }
  const py::object held = borrow(registry);
  check(PyErr_WarnExplicitObject(event.category, event.object, place.file, place.line, place.module,
                                 registry));
}

bool WarningEvents::hold(std::string* reason) const {
  using enum Event::Kind;
  return std::ranges::all_of(events_, [&](const Event& event) {
    if (event.kind != kWarning && event.kind != kCaught) {
      return true;
    }
    const py::object action = action_for(event, locate(event.place));
    const bool holds = event.kind == kCaught ? action.equal(py::handle(event.action))
                                             : text_of(action.ptr()) != "error";
    if (!holds && reason != nullptr) {
      *reason = concat("the filter for its ", as_type(event.category)->tp_name, " changed to ",
                       repr_of(action.ptr()));
    }
    return holds;
  });
}

void WarningEvents::repeat() const {
  const DynamoPause pause;
  for (const Event& event : events_) {
    switch (event.kind) {
      case Event::Kind::kWarning:
        give(event, locate(event.place));
        break;
      case Event::Kind::kShown: {
        const Place place = locate(event.place);
        module().attr("_showwarnmsg")(
            module().attr("WarningMessage")(py::handle(event.object), py::handle(event.category),
                                            py::handle(place.file), place.line));
        break;
      }
      case Event::Kind::kReset:
        module().attr("_filters_mutated")();
        break;
      case Event::Kind::kFilter:
        module().attr("_add_filter")(*py::handle(event.object), py::arg("append") = false);
        break;
      case Event::Kind::kCaught:
        break;
    }
  }
}

WarningWatch::WarningWatch(KeepAlive& keep)
    : keep_(keep),
      outer_(warning_watch),
      filters_(warning_filters()),
      show_functions_(current_show_functions()),
      filter_(Hooks::instance().make_filter()) {
  check(PyList_Insert(filters_.ptr(), 0, filter_.ptr()));
  Hooks::instance().retain();
  warning_watch = this;
  PyObject* loaded = nullptr;
  for (Py_ssize_t cursor = 0;
       PyDict_Next(PyImport_GetModuleDict(), &cursor, nullptr, &loaded) != 0;) {
    if (PyModule_Check(loaded)) {
      cover_globals(PyModule_GetDict(loaded));
    }
  }
  for (PyFrameObject* frame = caller_; frame != nullptr; frame = caller_of(frame)) {
    cover_globals(globals_of(frame));
  }
}

WarningWatch::WarningWatch(KeepAlive& keep, const WarningEvents& given) : WarningWatch(keep) {
  given_ = &given;
}

WarningWatch::~WarningWatch() {
  warning_watch = outer_;
  const py::error_scope pending;
  // A `catch_warnings` that is still open has a copy of the list.
  const py::object current = warning_filters();
  for (PyObject* filters : {filters_.ptr(), current.ptr()}) {
    if (const std::optional<Py_ssize_t> position = position_in(filters)) {
      PyList_SetSlice(filters, *position, *position + 1, nullptr);
    }
  }
  Hooks::instance().release();
}

std::optional<Py_ssize_t> WarningWatch::position_in(PyObject* filters) const {
  const std::span items(PySequence_Fast_ITEMS(filters), PyList_GET_SIZE(filters));
  const auto found = std::ranges::find(items, filter_.ptr());
  return found == items.end() ? std::nullopt : std::optional(found - items.begin());
}

bool WarningWatch::is_its_filter(py::handle filter) { return Hooks::instance().is_ours(filter); }

void WarningWatch::cover_registry(PyObject* registry) {
  if (warning_watch != nullptr) {
    const py::error_scope pending;
    Hooks::instance().cover(registry);
  }
}

void WarningWatch::cover_globals(PyObject* globals) {
  if (PyObject* registry = PyDict_GetItem(globals, registry_key())) {
    cover_registry(registry);
  }
}

void WarningWatch::expect_explicit(PyObject* registry) {
  if (warning_watch != nullptr) {
    warning_watch->explicit_registry_ = borrow(registry);
    cover_registry(registry);
  }
}

void WarningWatch::note_cache_miss() {
  if (warning_watch != nullptr) {
    warning_watch->missed_cache_ = true;
  }
}

WarningWatch::Pause::Pause() : was_paused_(std::exchange(is_watch_paused, true)) {}
WarningWatch::Pause::~Pause() { is_watch_paused = was_paused_; }

/// A custom op's warnings are left out, since it gives them again in each replay.
void WarningWatch::note(WarningEvents::Event event) {
  using enum WarningEvents::Event::Kind;
  std::vector<WarningEvents::Event>& events = warnings_.events_;
  if (is_in_custom_op() || is_watch_paused ||
      (event.kind == kReset && !events.empty() && events.back().kind == kReset)) {
    return;
  }
  // One that was raised holds its frames.
  event.object = event.kind == kCaught ? nullptr : event.object;
  const WarningEvents::Place& place = event.place;
  for (PyObject* object : {event.object, event.category, event.text, event.action, place.file,
                           place.module, place.globals, place.registry}) {
    keep_(object);
  }
  events.push_back(event);
}

WarningEvents::Place WarningWatch::place_of(py::handle message, py::handle module) {
  WarningEvents::Place place{.file = py::object(message.attr("filename")).ptr(),
                             .line = message.attr("lineno").cast<int>(),
                             .module = module.ptr()};
  if (const std::optional<py::object> registry = std::exchange(explicit_registry_, std::nullopt)) {
    place.registry = registry->ptr();
    return place;
  }
  std::optional<int> level;
  for (PyFrameObject* frame = PyEval_GetFrame(); frame != nullptr; frame = caller_of(frame)) {
    level = frame == caller_ ? 0 : level ? std::optional(*level + 1) : std::nullopt;
    if (Frame(frame).code()->co_filename == place.file &&
        PyFrame_GetLineNumber(frame) == place.line) {
      place.globals = globals_of(frame);
      place.level = level;
      return place;
    }
  }
  // Its `stacklevel` led past the last frame.
  if (text_of(place.file) == kFileBeyondTheStack) {
    return WarningEvents::locate({.level = std::numeric_limits<int>::max()});
  }
  return place;
}

void WarningWatch::show(py::handle message) {
  using enum WarningEvents::Event::Kind;
  const py::object module = std::exchange(module_, {});
  const py::object warning = message.attr("message");
  const py::str text(warning);
  WarningEvents::Event event{.kind = module ? kWarning : kShown,
                             .object = warning.ptr(),
                             .category = as_object(Py_TYPE(warning.ptr())),
                             .text = text.ptr(),
                             .place = place_of(message, module)};
  const py::object action = module ? WarningEvents::action_for(event, event.place) : py::object();
  const bool is_listed = !current_show_functions().equal(show_functions_);
  const bool is_caught = is_listed || (action && text_of(action.ptr()) == "error");
  if (given_ != nullptr && !is_listed && !given_->catches(event)) {
    return;
  }
  if (module || !is_listed) {
    WarningEvents::Event noted = event;
    noted.kind = is_caught ? kCaught : event.kind;
    noted.action = action.ptr();
    note(noted);
  }
  const auto resume = c10::make_scope_exit([&] {
    warning_watch = this;
    event.place.globals != nullptr ? cover_globals(event.place.globals)
                                   : cover_registry(event.place.registry);
  });
  warning_watch = outer_;
  if (module) {
    WarningEvents::give(event, event.place);
  } else {
    Hooks::instance().show()(message);
  }
}

bool WarningEvents::catches(const Event& warning) const {
  return std::ranges::any_of(events_, [&](const Event& event) {
    return event.kind == Event::Kind::kCaught && same_value(event.text, warning.text);
  });
}

WarningEvents WarningWatch::finish() && {
  using enum WarningEvents::Event::Kind;
  std::vector<WarningEvents::Event>& events = warnings_.events_;
  const py::list filters = warning_filters();
  const std::optional<Py_ssize_t> position = position_in(filters.ptr());
  if (!position) {
    const std::string cause = "the warning filters are replaced while it runs";
    warnings_.refusal_ = {
        .reason = {{}, cause, "Use warnings.catch_warnings, or do that outside the function."},
        .subject = cause};
    return std::move(warnings_);
  }
  // Other threads may have added some too.
  if (std::ranges::count(events, kReset, &WarningEvents::Event::kind) > 0) {
    for (Py_ssize_t index = *position - 1; index >= 0; --index) {
      if (!is_its_filter(filters[index])) {
        note({.kind = kFilter, .object = filters[index].ptr()});
      }
    }
  }
  for (const WarningEvents::Event& event : events) {
    if (event.text != nullptr) {
      check_replayable(event);
    }
  }
  return std::move(warnings_);
}

void WarningWatch::check_replayable(const WarningEvents::Event& event) {
  static auto& seen = *new std::unordered_set<size_t>();
  const WarningEvents::Place& place = event.place;
  const capture::Location where{std::string(text_of(place.file)), place.line};
  const std::string text(text_of(event.text));
  // Under `set_warn_always`, those that come once come each time.
  const size_t key =
      hash_of(text, place.level ? 0 : place.line, c10::WarningUtils::get_warnAlways());
  if (event.object != nullptr && !is_repeatable(event.object)) {
    const std::string cause = "it gives a warning that holds more than numbers and strings";
    warnings_.refusal_ = {.reason = {where, cause, "Warn with a message alone."}, .subject = cause};
  } else if ((seen.insert(key).second || missed_cache_) && !warnings_.refusal_) {
    warnings_.refusal_ = {.reason = {where, "it gives another warning on each call",
                                     "Keep what varies out of the message."},
                          .subject = concat(key, missed_cache_ ? " from a cache" : ""),
                          .may_settle = true};
  }
}

}  // namespace stoker::python
