// The native code of CPython and its standard library. See Note [Native code].

#include <algorithm>
#include <vector>

#include "python/guards/caches.h"
#include "python/guards/native_paths.h"
#include "python/guards/native_rule.h"
#include "python/guards/warnings.h"
#include "python/snapshot/tensors.h"

namespace stoker::python {
namespace {

template <bool directly>
Continuation gets_attribute(const NativeCall& call) {
  return PyUnicode_Check(call[1]) ? call.reader.get_attribute(call[0], call[1], directly) : kNative;
}

/// The result of the instruction is not the attribute.
Continuation tests_attribute(const NativeCall& call) {
  const Continuation continuation = gets_attribute<false>(call);
  if (continuation.kind == Continuation::Kind::kCached) {
    note_unseen_result(call.reader, continuation);
  }
  call.reader.tape().shadow().flight().offers.clear();
  call.reader.tape().shadow().flight().ints.clear();
  return continuation.kind == Continuation::Kind::kDirect ? kDirect : kNative;
}

template <bool directly>
Continuation sets_attribute(const NativeCall& call) {
  if (PyUnicode_Check(call[1])) {
    call.reader.set_attribute(call[0], call[1], call.size() > 2 ? call[2] : nullptr, directly);
  }
  return kDirect;
}

template <bool directly>
Continuation deletes_attribute(const NativeCall& call) {
  gets_attribute<true>(call);
  return sets_attribute<directly>(call);
}

Continuation gets_namespace(const NativeCall& call) {
  static PyObject* const name = intern("__dict__");
  return call.reader.get_attribute(call[0], name);
}

Continuation lists_attributes(const NativeCall& call) {
  call.reader.use_attributes(call[0]);
  return reads<Depth::kItems>(call);
}

/// `dir` also lists what the classes hold.
Continuation lists_names(const NativeCall& call) {
  static PyObject* const name = intern("__dict__");
  PyTypeObject* type = PyType_Check(call[0]) ? as_type(call[0]) : Py_TYPE(call[0]);
  for (const py::handle base : py::handle(type->tp_mro)) {
    call.reader.get_attribute(base.ptr(), name);
  }
  call.reader.use_attributes(call[0]);
  return kNative;
}

/// `descriptor.__get__(object)`, called by name.
Continuation gets_through_descriptor(const NativeCall& call) {
  call.reader.use(call[0], Depth::kItems);
  return call[1] == Py_None ? kDirect : call.reader.get_through(call[0], call[1]);
}

Continuation sets_through_descriptor(const NativeCall& call) {
  call.reader.use(call[0], Depth::kItems);
  call.reader.set_through(call[0], call[1], call.size() > 2 ? call[2] : nullptr);
  return kDirect;
}

template <bool directly>
Continuation gets_item(const NativeCall& call) {
  return call.reader.get_item(call[0], call[1], directly);
}

/// Unlike a subscript, this does not call `__missing__`.
Continuation looks_up(const NativeCall& call) {
  call.reader.look_up(call[0], call[1]);
  return kDirect;
}

template <bool directly>
Continuation sets_item(const NativeCall& call) {
  call.reader.set_item(call[0], call[1], call.size() > 2 ? call[2] : nullptr, directly);
  return kDirect;
}

Continuation removes_item(const NativeCall& call) {
  looks_up(call);
  call.reader.set_item(call[0], call[1], nullptr, /*directly=*/true);
  return kDirect;
}

Continuation sets_default(const NativeCall& call) {
  looks_up(call);
  const bool is_known = is_constant(call[1]) || is_tensor(call[1]);
  if (!is_known) {
    call.reader.use(call[0], Depth::kItems);
  }
  return is_known && PyDict_Contains(call[0], call[1]) == 1 ? kDirect : sets_item<true>(call);
}

Continuation tests_membership(const NativeCall& call) {
  call.reader.test_membership(call[0], call[1]);
  return kNative;
}

template <Depth depth>
Continuation grows(const NativeCall& call) {
  if (const EntryId id = call.reader.find(call[0]); id != kNoEntry) {
    call.reader.use(call[0], depth);
    call.reader.snapshot()[id].touched = call.reader.line;
  }
  // A list only keeps the item. A set also hashes it.
  for (PyObject* item : PyList_Check(call[0]) ? Operands() : call.operands.subspan(1)) {
    call.reader.use(item, Depth::kDeep);
  }
  return kNative;
}

Continuation advances(const NativeCall& call) { return note_iteration(call.reader, call[0]); }

Continuation collects(const NativeCall& call) {
  const bool is_plain =
      call.size() == 1 && !call.is_open &&
      (call.callable == as_object(&PyList_Type) || call.callable == as_object(&PyTuple_Type));
  return is_plain ? advances(call) : reads<Depth::kItems>(call);
}

/// With one operand, `iter` calls nothing.
Continuation iterates(const NativeCall& call) {
  return call.size() == 1 ? reads<Depth::kItems>(call) : calls_back(call);
}

/// The items go to the callback, whose instructions show what it does with them.
Continuation maps(const NativeCall& call) {
  PyObject* function = PyMethod_Check(call[0]) ? PyMethod_GET_FUNCTION(call[0]) : call[0];
  if (call.is_open || !PyFunction_Check(function)) {
    return calls_back(call);
  }
  note_callback(call.reader, call[0]);
  return reads<Depth::kItems>(call);
}

/// With one operand, `type` only tells a class.
Continuation makes_class(const NativeCall& call) {
  if (call.size() == 1) {
    return reads<Depth::kClass>(call);
  }
  reads<Depth::kItems>(call);
  return {.kind = Continuation::Kind::kNewDefinition};
}

/// From torch 2.16, each use of `no_grad` as a decorator gives its wrapper a code object of its
/// own.
Continuation makes_code(const NativeCall& call) {
  reads<Depth::kDeep>(call);
  return {.kind = Continuation::Kind::kNewDefinition};
}

Continuation imports(const NativeCall& call) {
  call.reader.get_module(call[0]);
  return reads<Depth::kItems>(call);
}

Continuation tests_class(const NativeCall& call) {
  call.reader.use(call[0], Depth::kClass);
  call.reader.use(call[1], Depth::kDeep);
  return kNative;
}

template <Accessor::Kind kind>
Continuation reads_through(const NativeCall& call) {
  if (const EntryId id = call.reader.find(call[0]); id != kNoEntry) {
    call.reader.snapshot().read(id, {.kind = kind});
    call.reader.snapshot()[id].touched = call.reader.line;
  }
  return kDirect;
}

Continuation makes_weak_reference(const NativeCall& call) {
  note_callback(call.reader, call.size() > 1 ? call[1] : nullptr);
  return reads<Depth::kClass>(call);
}

/// Stands in a `partial` for the next argument of its call. Null before Python 3.14.
PyObject* placeholder() {
  static PyObject* const object = imported_already("functools", "Placeholder");
  return object;
}

/// The function of a `partial`, and then its arguments.
std::vector<PyObject*> parts_of_partial(Reader& reader, PyObject* partial, Operands more) {
  PyObject* positional = reader.get_field(partial, "args");
  PyObject* keywords = reader.get_field(partial, "keywords");
  reader.use(positional, Depth::kItems);
  reader.use(keywords, Depth::kItems);
  std::vector<PyObject*> parts{reader.get_field(partial, "func")};
  for (PyObject* item : std::span(PySequence_Fast_ITEMS(positional), Py_SIZE(positional))) {
    const bool is_filled = item == placeholder() && !more.empty();
    parts.push_back(is_filled ? more.front() : item);
    more = more.subspan(is_filled ? 1 : 0);
  }
  parts.insert(parts.end(), more.begin(), more.end());
  for (const auto& [name, value] : py::reinterpret_borrow<py::dict>(keywords)) {
    parts.push_back(value.ptr());
  }
  return parts;
}

/// A partial of a partial takes over its parts.
Continuation makes_partial(const NativeCall& call) {
  if (PyObject_TypeCheck(call[0], known_types().partial) != 0) {
    parts_of_partial(call.reader, call[0], {});
  }
  return reads<Depth::kClass>(call);
}

Continuation calls_partial(const NativeCall& call) {
  const std::vector parts = parts_of_partial(call.reader, call[0], call.operands.subspan(1));
  // In an open call a placeholder may be left, and nothing is known from there on.
  const auto unknown = std::ranges::find(parts, placeholder());
  return note_call(call.reader, parts[0], Operands(parts.begin() + 1, unknown), call.is_open);
}

Continuation calls_first(const NativeCall& call) {
  return note_call(call.reader, call[0], call.operands.subspan(1), call.is_open);
}

Continuation calls_static_method(const NativeCall& call) {
  return note_method_call(call.reader, call[0], nullptr, call.operands.subspan(1), call.is_open);
}

/// `type.__call__(cls, ...)`, as a metaclass's own `__call__` ends.
Continuation constructs(const NativeCall& call) {
  const Native native = Native::of(call[0]);
  call.reader.use(call[0], Depth::kClass);
  return apply_rule(rule_for(native),
                    {call.reader, call[0], native.name, call.operands.subspan(1), call.is_open});
}

/// Where the call is handling none of its own, it sees its caller's.
Continuation reads_handled_exception(const NativeCall& call) {
  const py::object handled = handled_exception();
  if (handled.is_none()) {
    return reads_setting(call);
  }
  if (handled.is(call.reader.callers_exception)) {
    call.reader.refuse("it looks at the exception that its caller is handling",
                       "Pass what it needs to know as an argument.");
  }
  return kNative;
}

/// Memoisers make their keys so. Pickle notes which strings and containers are one object, which no
/// guard does, so only a dictionary of numbers is followed.
Continuation pickles(const NativeCall& call) {
  const auto is_scalar = [](PyObject* value) {
    return value == Py_None || PyBool_Check(value) || is_number(value);
  };
  bool is_flat = PyDict_CheckExact(call[0]) && call.size() == 1 && !call.is_open;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t cursor = 0; is_flat && PyDict_Next(call[0], &cursor, &key, &value) != 0;) {
    is_flat = PyUnicode_CheckExact(key) && is_scalar(value);
  }
  return is_flat ? reads<Depth::kDeep>(call) : refuses(call);
}

/// As in `list[int]()`.
Continuation calls_origin(const NativeCall& call) {
  call.reader.use(call[0], Depth::kClass);
  const py::object origin = py::handle(call[0]).attr("__origin__");
  const bool is_builtin = PyType_Check(origin.ptr()) && !has_namespace(as_type(origin.ptr()));
  return is_builtin ? note_call(call.reader, origin.ptr(), call.operands.subspan(1), call.is_open)
                    : refuses(call);
}

Continuation calls_compiled(const NativeCall& call) {
  return note_call(call.reader, call.reader.get_field(call[0], "_callable"),
                   call.operands.subspan(1), call.is_open);
}

Continuation calls_cached(const NativeCall& call) {
  Reader& reader = call.reader;
  const Operands arguments = call.operands.subspan(1);
  static PyObject* const wrapped = intern("__wrapped__");
  reader.get_attribute(call[0], wrapped);
  const py::object function = py::getattr(call[0], wrapped, py::none());
  note_unseen_result(reader, note_call(reader, function.ptr(), arguments, call.is_open));
  reads<Depth::kDeep>(call);
  if (reader.find(call[0]) == kNoEntry) {
    return kNative;
  }
  // Objects among the arguments are keys, and go by identity.
  for (PyObject* argument : arguments) {
    if (const EntryId id = reader.find(argument); id != kNoEntry) {
      reader.snapshot().pin(id);
    }
  }
  return {Continuation::Kind::kCached, reader.keep(describe_cached_call(call[0]))};
}

/// What an `attrgetter`, an `itemgetter` or a `methodcaller` was made with. It cannot change.
py::tuple arguments_of(Reader& reader, PyObject* getter) {
  py::tuple arguments = py::handle(getter).attr("__reduce__")()[py::int_(1)];
  for (const py::handle argument : reader.find(getter) == kNoEntry ? py::tuple() : arguments) {
    if (!is_constant(argument.ptr())) {
      reader.snapshot().adopt(argument.ptr(), nullptr);
    }
  }
  return arguments;
}

Continuation calls_attribute_getter(const NativeCall& call) {
  py::list paths;
  for (const py::handle name : arguments_of(call.reader, call[0])) {
    paths.append(dotted_path(name));
  }
  return follow_paths(call.reader, call[1], paths, Depth::kClass);
}

Continuation calls_item_getter(const NativeCall& call) {
  py::list paths;
  for (const py::handle key : arguments_of(call.reader, call[0])) {
    paths.append(py::list(py::make_tuple(py::make_tuple(false, key))));
  }
  return follow_paths(call.reader, call[1], paths, Depth::kClass);
}

Continuation calls_method_caller(const NativeCall& call) {
  Reader& reader = call.reader;
  // With keywords, it is made again by a partial that has those and the name.
  const py::object maker = py::handle(call[0]).attr("__reduce__")()[py::int_(0)];
  if (!PyType_Check(maker.ptr())) {
    return refuses(call);
  }
  const py::tuple arguments = arguments_of(reader, call[0]);
  const Operands all(PySequence_Fast_ITEMS(arguments.ptr()), arguments.size());
  if (reader.get_attribute(call[1], all[0]).kind != Continuation::Kind::kDirect) {
    return refuses(call);
  }
  // If Python code finds the method, it hands it back to native code.
  const py::object method = peek_attribute(call[1], all[0]);
  return method ? note_call(reader, method.ptr(), all.subspan(1)) : reads<Depth::kDeep>(call);
}

template <bool from_mapping>
Continuation formats(const NativeCall& call) {
  Continuation continuation = reads<Depth::kDeep>(call);
  if (PyUnicode_Check(call[0])) {
    const py::list paths = paths_of_fields(call[0], from_mapping);
    for (PyObject* operand : call.operands.subspan(1)) {
      continuation = follow_paths(call.reader, operand, paths, Depth::kDeep);
    }
  }
  return continuation;
}

/// The copy shows every context variable, so it counts as state, which no code may look into.
Continuation copies_context(const NativeCall& /*call*/) {
  return {.kind = Continuation::Kind::kLasting};
}

/// Its first dictionary is the registry, which a replay consults for itself.
Continuation warns_explicitly(const NativeCall& call) {
  const auto is_dictionary = [](PyObject* operand) { return PyDict_Check(operand) != 0; };
  const auto registry = std::ranges::find_if(call.operands, is_dictionary);
  WarningWatch::expect_explicit(registry == call.operands.end() ? nullptr : *registry);
  for (PyObject* operand : call.operands) {
    call.reader.use(operand, is_dictionary(operand) ? Depth::kClass : Depth::kDeep);
    if (const EntryId id = call.reader.find(operand); id != kNoEntry) {
      call.reader.snapshot().pin(id);
    }
  }
  return kNative;
}

Continuation sets_trace(const NativeCall& call) {
  refuses(call);
  return {.kind = Continuation::Kind::kDebugs};
}

constexpr Callback kKey{.keyword = "key"};
constexpr Callback kFirst{.positions = 0b1};

// clang-format off
constexpr Row kPythonFunctions[] = {
    // An operator does nothing by name that it would not do as an instruction.
    {kReadsAll, "",
     "__abs__ __add__ __and__ __bool__ __ceil__ __class_getitem__ __complex__ __delitem__ __divmod__ "
     "__enter__ __eq__ __exit__ __float__ __floor__ __floordiv__ __format__ __ge__ __getnewargs__ "
     "__gt__ __hash__ __iadd__ __iand__ __ifloordiv__ __ilshift__ __imod__ __imul__ __index__ "
     "__init_subclass__ __int__ __invert__ __ior__ __ipow__ __irshift__ __isub__ __iter__ "
     "__itruediv__ __ixor__ __le__ __len__ __lshift__ __lt__ __matmul__ __mod__ __mul__ __ne__ "
     "__neg__ __next__ __or__ __pos__ __pow__ __radd__ __rand__ __repr__ __reversed__ __rfloordiv__ "
     "__rmod__ __rmul__ __ror__ __round__ __rpow__ __rshift__ __rsub__ __rtruediv__ __rxor__ "
     "__set_name__ __str__ __sub__ __subclasshook__ __truediv__ __trunc__ __xor__"},
    {{gets_attribute<true>, 2}, "", "__getattribute__"},
    {{sets_attribute<true>, 2}, "", "__setattr__"},
    {{deletes_attribute<true>, 2}, "", "__delattr__"},
    {{gets_through_descriptor, 2}, "", "__get__"},
    {{sets_through_descriptor, 2}, "", "__set__ __delete__"},
    {{gets_item<true>, 2}, "", "__getitem__"},
    {{sets_item<true>, 2}, "", "__setitem__"},
    {{tests_membership, 2}, "", "__contains__"},
    {{tests_class, 2}, "builtins", "isinstance issubclass"},
    {kReadsClasses, "", "__instancecheck__ __subclasscheck__ mro"},
    {{lists_attributes, 1}, "", "__reduce__ __reduce_ex__ __getstate__"},
    {{lists_names, 1}, "", "__dir__"},

    {kReadsAll, "builtins",
     "abs all any ascii bin bytearray bytes chr compile complex dict divmod "
     "format frozenset globals hash hex locals mappingproxy oct ord pow range repr round set "
     "slice str sum"},
    {kReadsClasses, "builtins",
     "callable classmethod id method object property staticmethod super"},
    {{makes_class}, "builtins", "__build_class__ type type.__new__"},
    {{makes_code}, "builtins.code", "__replace__ replace"},
    {kReadsClasses, "builtins", "object.__new__ object.__init__ property.getter property.setter"},
    {kReadsItems, "builtins", "enumerate reversed tuple.__new__ zip"},
    {{collects}, "builtins", "list tuple"},
    {{reads<Depth::kLength>}, "builtins", "bool len"},
    {{gets_attribute<false>, 2}, "builtins", "getattr"},
    {{tests_attribute, 2}, "builtins", "hasattr"},
    {{sets_attribute<false>, 2}, "builtins", "setattr"},
    {{deletes_attribute<false>, 2}, "builtins", "delattr"},
    {{imports, 1}, "builtins", "__import__"},
    {{gets_namespace, 1}, "builtins", "vars"},
    {{lists_names, 1}, "builtins", "dir"},
    {{advances, 1}, "builtins", "next"},
    {{iterates, 0, {.positions = 0b1, .operands = 2}}, "builtins", "iter"},
    {{reads_number}, "builtins", "float int"},
    {{calls_back, 0, kKey}, "builtins", "max min sorted list.sort"},
    {{calls_back, 0, kFirst}, "builtins", "filter"},
    {{maps, 1, kFirst}, "builtins", "map"},
    {{constructs, 1}, "builtins", "type.__call__"},
    {{calls_first, 1}, "builtins", "function.__call__ method.__call__ method_descriptor.__call__ wrapper_descriptor.__call__ "
     "builtin_function_or_method.__call__ method-wrapper.__call__"},
    {{calls_static_method, 1}, "builtins", "staticmethod.__call__"},
    {{pickles, 1}, "_pickle", "dumps"},
    {{calls_origin, 1}, "types.GenericAlias", "__call__"},
    {{sets_trace}, "builtins", "breakpoint"},

    {kReadsAll, "builtins.int builtins.bool", "as_integer_ratio bit_count bit_length from_bytes is_integer to_bytes"},
    {kReadsAll, "builtins.float", "as_integer_ratio fromhex hex is_integer"},
    {kReadsAll, "builtins.int builtins.float builtins.complex", "conjugate"},
    {kReadsAll, "builtins.str builtins.bytes",
     "capitalize casefold center count decode encode endswith expandtabs find hex index isalnum "
     "isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle "
     "isupper join ljust lower lstrip maketrans partition removeprefix removesuffix replace rfind "
     "rindex rjust rpartition rsplit rstrip split splitlines startswith strip swapcase title "
     "translate upper zfill"},
    {{formats<false>, 1}, "builtins.str", "format"},
    {{formats<true>, 1}, "builtins.str", "format_map"},
    {kReadsAll, "builtins.tuple builtins.range", "count index"},
    {kReadsAll, "builtins.slice", "indices"},
    {kReadsAll, "builtins.list collections.deque", "clear copy count extend index insert pop remove reverse"},
    {{grows<Depth::kLength>, 1}, "builtins.list", "append"},
    {kReadsAll, "builtins.set builtins.frozenset",
     "clear copy difference difference_update discard intersection intersection_update isdisjoint "
     "issubset issuperset pop remove symmetric_difference symmetric_difference_update union update"},
    {{grows<Depth::kItems>, 1}, "builtins.set", "add"},
    {kReadsAll, "builtins.dict collections.OrderedDict collections.defaultdict",
     "clear fromkeys move_to_end popitem update"},
    {kReadsItems, "builtins.dict collections.OrderedDict collections.defaultdict",
     "__copy__ copy items keys values"},
    {{looks_up, 2}, "builtins.dict collections.OrderedDict collections.defaultdict", "get"},
    {{removes_item, 2}, "builtins.dict collections.OrderedDict collections.defaultdict",
     "__delitem__ pop"},
    {{sets_default, 2}, "builtins.dict collections.OrderedDict collections.defaultdict", "setdefault"},
    {kReadsAll, "builtins.mappingproxy", "copy get items keys values"},
    {kReadsAll, "builtins.dict_keys builtins.dict_items", "isdisjoint"},
    {kReadsAll, "builtins.generator builtins.coroutine", "close send throw"},
    {kReadsAll, "builtins.BaseException", "add_note with_traceback"},

    {kReadsAll, "collections", "OrderedDict defaultdict deque"},
    {kReadsAll, "collections.deque", "append appendleft extendleft popleft rotate"},
    {kReadsAll, "_collections", "_count_elements"},
    {kReadsAll, "itertools",
     "batched chain chain.from_iterable combinations combinations_with_replacement compress count "
     "cycle islice pairwise permutations product repeat tee zip_longest"},
    {{calls_back, 0, kFirst}, "itertools", "dropwhile filterfalse starmap takewhile"},
    {{calls_back, 0, {.positions = 0b10, .keyword = "func"}}, "itertools", "accumulate"},
    {{calls_back, 0, {.positions = 0b10, .keyword = "key"}}, "itertools", "groupby"},
    {{calls_back, 0, kKey}, "_bisect", "bisect_left bisect_right insort_left insort_right"},
    {kReadsAll, "_heapq",
     "_heapify_max _heappop_max _heapreplace_max heapify heapify_max heappop heappop_max heappush "
     "heappush_max heappushpop heappushpop_max heapreplace heapreplace_max"},
    {{calls_back, 0, kFirst}, "_functools", "cmp_to_key reduce"},
    {kReadsAll, "functools", "KeyWrapper.__call__ _lru_cache_wrapper"},
    {{makes_partial, 1}, "functools", "partial"},
    {{calls_partial, 1}, "functools", "partial.__call__"},
    {{calls_cached, 1}, "functools", "_lru_cache_wrapper.__call__"},

    {kReadsAll, "_operator",
     "abs add and_ concat countOf delitem eq floordiv ge gt iadd iand iconcat ifloordiv ilshift "
     "imatmul imod imul index indexOf inv invert ior ipow irshift is_ is_not isub itruediv ixor le "
     "length_hint lshift lt matmul mod mul ne neg not_ or_ pos pow rshift sub truediv truth xor"},
    {kReadsClasses, "_operator", "is_none is_not_none"},
    {{gets_item<false>, 2}, "_operator", "getitem"},
    {{sets_item<false>, 2}, "_operator", "setitem"},
    {{tests_membership, 2}, "_operator", "contains"},
    {{calls_first, 1}, "_operator", "call"},
    {kReadsClasses, "operator", "attrgetter itemgetter methodcaller"},
    {{calls_attribute_getter, 2}, "operator", "attrgetter.__call__"},
    {{calls_item_getter, 2}, "operator", "itemgetter.__call__"},
    {{calls_method_caller, 2}, "operator", "methodcaller.__call__"},

    {kReadsAll, "math",
     "acos acosh asin asinh atan atan2 atanh cbrt ceil comb copysign cos cosh degrees dist erf erfc "
     "exp2 expm1 fabs factorial floor fma fmod frexp fsum gamma gcd hypot isclose isqrt lcm ldexp "
     "lgamma log10 log1p log2 modf nextafter perm pow prod radians remainder sin sinh sumprod tan "
     "tanh trunc ulp exp log sqrt isfinite isinf isnan"},
    {kReadsAll, "cmath", "cos exp isclose isfinite isinf isnan log phase polar rect sin sqrt tan tanh"},

    {kReadsAll, "re.Pattern", "findall finditer fullmatch match search split"},
    {{calls_back, 0, {.positions = 0b10, .keyword = "repl"}}, "re.Pattern", "sub subn"},
    {kReadsAll, "re.Match", "end expand group groupdict groups span start"},
    {kReadsAll, "_string", "formatter_field_name_split formatter_parser"},
    {kReadsAll, "_struct _struct.Struct", "calcsize pack unpack"},
    {{calls_back}, "_json", "Encoder"},
    {kReadsAll, "_json", "Encoder.__call__ encode_basestring encode_basestring_ascii scanstring"},
    {kReadsAll, "unicodedata", "category normalize"},
    {kReadsAll, "_io", "StringIO StringIO.close StringIO.getvalue StringIO.write"},
    {kReadsAll, "posix", "_path_normpath _path_splitroot_ex fspath"},
    {kReadsAll, "types", "GenericAlias SimpleNamespace"},
    {kReadsAll, "types.SimpleNamespace", "__replace__"},
    {kReadsAll, "_warnings", "warn"},
    {{warns_explicitly, 4}, "_warnings", "warn_explicit"},
    {kReadsClasses, "_typing", "_idfunc"},
    {{makes_weak_reference, 0, {.positions = 0b10}}, "weakref builtins", "ReferenceType weakref"},
    {{reads_through<Accessor::Kind::kReferent>, 1}, "weakref.ReferenceType builtins.weakref", "__call__"},
    {{reads_through<Accessor::Kind::kContextValue>, 1}, "_contextvars.ContextVar", "get reset set"},
    {kReadsAll, "_contextvars", "ContextVar"},
    {{copies_context}, "_contextvars", "copy_context"},
    // These count only for a lock that the call made: a lasting one is refused as state.
    {kReadsAll, "_thread", "RLock RLock.acquire RLock.release allocate_lock lock lock.acquire lock.release"},
    {{reads_setting}, "_thread", "get_ident"},
    {{reads_setting}, "posix", "getpid"},
    {{reads_setting}, "sys", "getfilesystemencoding getrecursionlimit is_finalizing"},
    {kReadsAll, "sys", "_getframe _getframemodulename audit gettrace intern"},
    {{reads_handled_exception}, "sys", "exc_info exception"},
    {{sets_trace}, "sys", "settrace"},

    {{calls_compiled, 1}, "stoker._C", "Function.__call__"},
    {kReadsClasses, "stoker._C", "defer is_running_a_node"},
    {kReadsAll, "stoker._C", "compiled_autograd compiled_autograd.__enter__ compiled_autograd.__exit__"},
};
// clang-format on

constexpr const char* kStatelessPythonClasses =
    "builtins.builtin_function_or_method builtins.builtin_method builtins.method_descriptor "
    "builtins.classmethod_descriptor builtins.wrapper_descriptor builtins.method-wrapper "
    "builtins.getset_descriptor builtins.member_descriptor builtins.instancemethod "
    "builtins.property builtins.classmethod builtins.staticmethod builtins.code builtins.object "
    "builtins.int builtins.float builtins.str builtins.bytes builtins.slice builtins.PyCapsule "
    "types.GenericAlias types.UnionType typing.Union typing.TypeVar functools._PlaceholderType "
    "typing.ParamSpec typing.TypeVarTuple typing.TypeAliasType typing.Generic "
    "_collections._tuplegetter collections._tuplegetter operator.attrgetter operator.itemgetter "
    "operator.methodcaller functools._lru_cache_wrapper functools.KeyWrapper re.Pattern "
    "_struct.Struct _contextvars.ContextVar _abc._abc_data datetime.date datetime.datetime "
    "datetime.timedelta stoker._C.Function stoker._C.compiled_autograd";

}  // namespace

Library python_library() { return {kPythonFunctions, kStatelessPythonClasses}; }

}  // namespace stoker::python
