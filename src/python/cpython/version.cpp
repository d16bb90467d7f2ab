#include "python/cpython/version.h"

#include <c10/util/flat_hash_map.h>

namespace stoker::python {

#if PY_VERSION_HEX >= 0x030D0000

namespace {

/// Gives a dictionary a tag when it is asked for one, and has the interpreter report the next
/// change to it, or its end. The GIL guards it, and it is never destroyed.
class DictTags {
 public:
  static DictTags& instance() {
    static DictTags& tags = *new DictTags();
    return tags;
  }

  uint64_t tag_of(PyObject* dictionary) {
    if (watcher_ < 0) {
      return 0;
    }
    uint64_t& tag = tags_[dictionary];
    if (tag == 0) {
      check(PyDict_Watch(watcher_, dictionary));
      tag = ++last_tag_;
    }
    return tag;
  }

 private:
  /// Python 3.13.0 does not report a change to an object's attributes.
  static constexpr unsigned long kFirstToReportAll = 0x030D0100;

  /// An interpreter has few watchers to give out.
  DictTags() : watcher_(Py_Version < kFirstToReportAll ? -1 : PyDict_AddWatcher(forget)) {
    clear_error_of(PyExc_RuntimeError);
  }

  static int forget(PyDict_WatchEvent /*event*/, PyObject* dictionary, PyObject* /*key*/,
                    PyObject* /*value*/) {
    instance().tags_.erase(dictionary);
    return PyDict_Unwatch(instance().watcher_, dictionary);
  }

  int watcher_;
  uint64_t last_tag_ = 0;
  ska::flat_hash_map<PyObject*, uint64_t> tags_;
};

}  // namespace

uint64_t dict_version(PyObject* dictionary) { return DictTags::instance().tag_of(dictionary); }

#endif

}  // namespace stoker::python
