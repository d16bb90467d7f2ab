#include "python/guards/platform.h"

#include <array>
#include <string>
#include <string_view>

#include "python/guards/calls.h"
#include "python/guards/native_rule.h"
#include "support/check.h"

namespace stoker::python {

/// With no cause and no note, neither the code nor what it calls has a bearing on the result, or an
/// effect worth replaying.
struct PlatformRule {
  std::string_view module;
  /// Empty for every function of the module.
  std::string_view function;
  std::string_view cause;
  std::string_view remedy;
  /// Given the frame's variables, arguments first.
  void (*note)(Reader&, std::span<Slot>) = nullptr;
  bool is_followed = false;
};

namespace {

/// Guards the length of the hook table, so that a new hook is detected.
void measure_hook_table(Reader& reader, std::span<Slot> variables) {
  reader.use(variables[1], Depth::kLength);
}

void get_module(Reader& reader, std::span<Slot> variables) { reader.get_module(variables[0]); }

/// Before Python 3.12 a cached property has a lock, which guards only the filling of its cache.
void ignore_lock(Reader& reader, std::span<Slot> variables) {
  reader.ignore_state_of(py::getattr(variables[0], "lock", py::none()).ptr());
}

/// Once CUDA is initialised, this lock guards nothing.
void ignore_cuda_lock(Reader& reader, std::span<Slot> /*variables*/) {
  static PyObject* const lock = imported("torch.cuda", "_initialization_lock");
  reader.ignore_state_of(lock);
}

/// It guards nothing but the module's own tables.
void ignore_logging_lock(Reader& reader, std::span<Slot> /*variables*/) {
  reader.ignore_state_of(imported_already("logging", "_lock"));
}

/// The token changes when any class is registered with an abstract one.
void guard_abc_token(Reader& reader, std::span<Slot> /*variables*/) {
  static PyObject* const token = imported("abc", "get_cache_token");
  reader.guard_result(token, "abc.get_cache_token", {});
}

/// A hook that is added to a lasting tensor is refused, and is left as it was given.
void relay_hook(Reader& reader, std::span<Slot> variables) {
  if (reader.find(variables[0]) == kNoEntry) {
    relay(variables[1]);
  }
}

/// The native function behind an overload has no name.
void note_overload(Reader& reader, std::span<Slot> variables) {
  const auto name =
      py::handle(variables[0]).attr("_schema").attr("name").attr("replace")("::", ".");
  const std::string full = concat("torch._ops.", text_of(name.ptr()));
  PyObject* given = variables[1];
  const Operands arguments(PySequence_Fast_ITEMS(given), PyTuple_GET_SIZE(given));
  apply_rule(rule_for_op(full), {reader, variables[0], full, arguments});
}

constexpr std::string_view kPrintsTraceback = "it prints a traceback";

constexpr auto kRules = std::to_array<PlatformRule>({
    {.module = "importlib._bootstrap", .function = "_gcd_import", .note = get_module},
    {"importlib._bootstrap"},
    {"importlib._bootstrap_external"},
    {"_frozen_importlib"},
    {"warnings"},
    {"_py_warnings"},
    {"linecache"},
    {"traceback", "print_exc", kPrintsTraceback, kDefer},
    {"traceback", "print_exception", kPrintsTraceback, kDefer},
    {"traceback", "print_stack", kPrintsTraceback, kDefer},
    {"traceback", "print_tb", kPrintsTraceback, kDefer},
    {"traceback"},
    {.module = "abc", .note = guard_abc_token},
    {.module = "functools",
     .function = "cached_property.__get__",
     .note = ignore_lock,
     .is_followed = true},
    {"re", "_compile"},
    {"typing", "inner"},
    // These count hooks and classes, to give each a number.
    {.module = "torch.utils.hooks",
     .function = "RemovableHandle.__init__",
     .note = measure_hook_table},
    {"torch.autograd.function", "FunctionMeta.__init__"},
    {.module = "torch._tensor",
     .function = "register_hook",
     .note = relay_hook,
     .is_followed = true},
    {.module = "torch._tensor",
     .function = "register_post_accumulate_grad_hook",
     .note = relay_hook,
     .is_followed = true},
    {.module = "torch._ops",
     .function = "OpOverload.__call__",
     .note = note_overload,
     .is_followed = true},
    // Where torch needs a plain int, it asks the stand-in of a size for one, which pins it.
    {"torch", "__index__"},
    {"torch", "__int__"},
    // Dynamo stamps each new module with a count of its own calls, until the module dies.
    {"torch._dynamo.mutation_guard", "GenerationTracker.tag"},
    {"torch._dynamo.utils", "ExactWeakKeyDictionary.__setitem__.<locals>.<lambda>"},
    {"torch._dynamo.utils", "_remove_id"},
    // These query the CUDA driver, whose answer is the same all through a process.
    {"torch.cuda", "device_count"},
    {"torch.cuda", "is_available"},
    {"torch.cuda", "_lazy_init"},
    {"torch.backends.cudnn", "_init"},
    {.module = "torch.cuda",
     .function = "_lazy_call",
     .note = ignore_cuda_lock,
     .is_followed = true},
    {"stoker._descent", "eagerly", "it calls a function that stoker.disable keeps out",
     "Call that function outside."},
    {"torch.random", "manual_seed", "it seeds a generator", kOutside},
    {"logging", "_log", "it logs a message with its stack or its exception", kDefer},
    {.module = "logging", .note = ignore_logging_lock, .is_followed = true},
    {"threading", "Thread.__init__", "it starts another thread", kDefer},
    {"torch._dynamo.eval_frame", "compile_wrapper",
     "it calls something that torch.compile has compiled",
     "Call the original: stoker compiles it along with the rest."},
});

}  // namespace

const PlatformRule* platform_rule_for(const Frame& frame) {
  const std::string_view module = text_of(PyDict_GetItemString(frame.globals(), "__name__"));
  const std::string_view name = text_of(frame.code()->co_name);
  for (const PlatformRule& rule : kRules) {
    if (rule.module == module && (rule.function.empty() || rule.function == name ||
                                  rule.function == frame.qualified_name())) {
      return &rule;
    }
  }
  return nullptr;
}

bool apply_platform_rule(const PlatformRule& rule, Reader& reader, const Frame& frame) {
  if (!rule.cause.empty()) {
    reader.refuse(std::string(rule.cause), std::string(rule.remedy));
  } else if (rule.note != nullptr) {
    rule.note(reader, frame.variables());
  } else if (reader.tape().has_values()) {
    // Its result may still depend on its arguments.
    for (PyObject* variable : frame.variables()) {
      reader.tape().use(variable);
      reader.tape().shadow().release(variable);
    }
  }
  return rule.is_followed;
}

}  // namespace stoker::python
