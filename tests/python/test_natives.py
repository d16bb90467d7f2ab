"""Native code of Python reads, writes and calls nothing unseen: it is guarded, or refused."""

import abc
import collections
import copy
import functools
import importlib
import inspect
import itertools
import operator
import sys
import types
import typing
import weakref

import numpy as np
import pytest
import torch
from replaying import compiled, ones, same, warmed
from scenarios import Box, assert_replay_sees, item_setter, of_tensor, refused, replays, setter
from torch import nn
from torch.utils._pytree import tree_map


@pytest.fixture(autouse=True)
def forget_the_settings_module():
    yield
    sys.modules.pop("stoker_settings", None)


# Values in tensors.

TENSOR_READS = {
    "tensor": lambda t: torch.tensor([t, t]),
    "nested": lambda t: torch.as_tensor([[1.0], (t,)]),
    "new_tensor": lambda t: t.new_tensor([t]),
    "legacy": lambda t: torch.FloatTensor([t]),
    "deque": lambda t: torch.tensor(collections.deque([t])),
    "index": lambda t: torch.arange(9.0)[[t.long(), t.long()], ...] + 0,
    "mapped": lambda t: list(map(torch.Tensor.tolist, [t])),
    "tree": lambda t: tree_map(torch.Tensor.tolist, [t]),
    "method_caller": lambda t: operator.methodcaller("tolist")(t),
    "key": lambda t: sorted([t * 0 + 2, t], key=torch.Tensor.tolist)[0] + 0,
    "partial": lambda t: functools.partial(torch.Tensor.tolist, t)(),
    "stored": lambda t: (operator.setitem(out := torch.zeros(1), 0, t.item()), out)[1],
    "in_an_array": lambda t: (operator.setitem(a := np.zeros(1), 0, t.item()), torch.tensor(a))[1],
}


@pytest.mark.parametrize("name", TENSOR_READS)
def test_a_value_that_native_code_reads_is_checked(name):
    assert_replay_sees(lambda: of_tensor(TENSOR_READS[name], 1.0, 3.0))


@replays
def test_a_number_stored_by_a_subscript():
    def f(t):
        out = torch.zeros(2)
        out[0] = t.item()
        return out

    return of_tensor(f, 1.0, 3.0)


@replays
def test_a_number_behind_an_iterator():
    def f(t):
        view = (table := {}).values()
        table["a"] = t.item()
        return ones() * sum(view)

    return of_tensor(f, 1.0, 3.0)


@replays
def test_a_number_stored_in_a_deque():
    recent = collections.deque([0.0])
    return *of_tensor(lambda t: operator.setitem(recent, 0, t.item()), 1.0, 3.0), lambda: recent[0]


@replays
def test_an_object_that_converts_itself():
    class Number:
        value = 1.0

        def __float__(self):
            return self.value

    number = Number()
    return lambda: torch.tensor([number], dtype=torch.float32), setter(number, "value", 3.0)


def offsets(function):
    base = torch.arange(20.0)
    box = Box(x=base[:8])
    return lambda: function(box.x), lambda: setattr(box.x, "data", base[4:12])


@replays
def test_the_offset_of_a_view():
    return offsets(lambda x: x + x[1:].storage_offset())


@replays
def test_the_offset_by_its_op():
    return offsets(lambda x: x + torch.ops.aten.sym_storage_offset.default(x))


@replays
def test_an_offset_from_the_start_of_a_storage():
    return offsets(lambda x: x.as_strided((2,), (1,), 4) + 0)


@replays
def test_whether_a_tensor_retains_its_gradient():
    hidden = torch.ones(3, requires_grad=True) * 2
    return lambda: ones() * hidden.retains_grad, hidden.retain_grad


@refused("NumPy array whose memory a tensor or another array may have changed")
def test_an_array_that_a_tensor_shares():
    def f(t):
        shared = torch.from_numpy(array := np.zeros(1))
        shared += t
        return float(array[0])

    return of_tensor(f, 1.0, 3.0)


# Special methods and descriptors that are native.


class Dotted(dict):
    __getattr__, __setattr__, __delattr__ = dict.get, dict.__setitem__, dict.__delitem__


@replays
def test_a_dict_read_by_attributes():
    settings = Dotted(scale=2)
    return lambda: ones() * settings.scale, item_setter(settings, "scale", 3)


@replays
def test_a_dict_written_by_attributes():
    log, x = Dotted(), ones()
    return lambda: setattr(log, "loss", x.sum()), lambda: x.add_(1), lambda: dict(log)


@replays
def test_attributes_read_by_subscripts():
    class Indexed(Box):
        __getitem__ = object.__getattribute__

    settings = Indexed(scale=2)
    return lambda: ones() * settings["scale"], setter(settings, "scale", 3)


@replays
def test_a_length_that_is_another_objects():
    rows = [1]

    class Sized:
        __len__ = rows.__len__

    sized = Sized()
    return lambda: ones() * len(sized), lambda: rows.append(1)


@replays
def test_a_length_that_a_property_hands_over():
    class Sized(Box):
        __len__ = property(lambda self: self.rows.__len__)

    sized = Sized(rows=[1])
    return lambda: ones() * len(sized), lambda: sized.rows.append(1)


@replays
def test_a_call_that_is_a_lookup():
    class Table(dict):
        __call__ = dict.get

    table = Table(scale=2)
    return lambda: ones() * table("scale"), item_setter(table, "scale", 3)


@replays
def test_a_property_that_is_a_lookup():
    class Table(dict):
        scale = property(operator.itemgetter("scale"))

    table = Table(scale=2)
    return lambda: ones() * table.scale, item_setter(table, "scale", 3)


@replays
def test_a_property_behind_a_cache():
    class Owner:
        settings = property(functools.cache(lambda self: Box(scale=2)))

    owner = Owner()
    return lambda: ones() * owner.settings.scale, lambda: setattr(owner.settings, "scale", 3)


@replays
def test_a_cache_behind_a_cache():
    values = [2]
    inner = functools.cache(lambda: values[0])
    outer = functools.lru_cache(0)(inner)
    return lambda: ones() * outer(), lambda: (values.insert(0, 3), inner.cache_clear())


@replays
def test_a_cache_that_is_filled_again():
    noise = functools.cache(lambda: torch.randn(3))
    return lambda: noise() + 1, noise.cache_clear


@replays
def test_a_cache_entry_that_is_evicted_and_made_again():
    noise = functools.lru_cache(1)(torch.randn)
    return lambda: noise(3) + 1, lambda: (noise(2), noise(3))


@replays
def test_the_contents_of_a_default_dict_that_the_call_makes():
    weights = {"a": 1.0}
    return lambda: ones() * collections.defaultdict(float, weights)["a"], item_setter(
        weights, "a", 3.0
    )


@replays
def test_the_factory_of_a_default_dict_that_is_copied():
    table = collections.defaultdict(lambda: 1)
    return lambda: ones() * table.copy()["a"], setter(table, "default_factory", lambda: 3)


@replays
def test_a_module_that_was_missing():
    def f():
        try:
            return ones() * importlib.import_module("stoker_settings").scale
        except ImportError:
            return ones()

    sys.modules.pop("stoker_settings", None)
    return f, item_setter(sys.modules, "stoker_settings", Box(scale=3, __spec__=None))


@replays
def test_a_custom_function_under_a_transform():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda x: x * 2)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: grad * 5)

    return of_tensor(torch.func.grad(Doubled.apply), 1.0, 3.0)


@replays
def test_a_cached_property_of_an_object_that_the_call_makes():
    class Doubled(Box):
        value = functools.cached_property(lambda self: self.x * 2)

    return of_tensor(lambda x: Doubled(x=x).value, 1.0, 3.0)


@replays
def test_the_fallback_of_a_module():
    module, values = types.ModuleType("lazy"), {"scale": 2}
    module.__getattr__ = values.get
    return lambda: ones() * module.scale, item_setter(values, "scale", 3)


@replays
def test_the_contents_of_a_cell():
    cell = types.CellType(2)
    return lambda: ones() * cell.cell_contents, setter(cell, "cell_contents", 3)


@replays
def test_the_name_of_a_class():
    kind = type("A", (), {})
    return lambda: ones() * len(kind.__name__), setter(kind, "__name__", "Longer")


@replays
def test_a_slot_that_is_copied():
    slotted = type("Slotted", (), {"__slots__": ("scale",)})()
    slotted.scale = 2
    return lambda: ones() * copy.copy(slotted).scale, setter(slotted, "scale", 3)


@replays
def test_a_method_that_one_tensor_hides():
    weight = ones()
    return lambda: weight.neg(), setter(weight, "neg", weight.sin)


@replays
def test_an_attribute_of_a_function_read_through_its_bound_method():
    holder = type("Holder", (), {"method": lambda self: None})()
    (function := type(holder).method).scale = 2
    return lambda: ones() * holder.method.scale, setter(function, "scale", 3)


@replays
def test_an_attribute_of_a_class_read_through_a_generic_alias():
    kind = type("Kind", (list,), {"scale": 2})
    return lambda: ones() * kind[int].scale, setter(kind, "scale", 3)


@replays
def test_a_descriptor_that_is_given_the_wrong_object():
    settings = types.SimpleNamespace(scale=2)
    return lambda: ones() * inspect.getattr_static(settings, "scale"), setter(settings, "scale", 3)


@replays
def test_a_class_attribute_that_comes_and_goes():
    base = type("Base", (), {"scale": 1})
    kind = type("Kind", (base,), {})

    def f():
        kind.scale = 2
        del kind.scale

    return f, setter(base, "scale", 3), lambda: kind.scale


@replays
def test_whether_a_weak_reference_is_alive():
    boxes = [Box()]
    reference = weakref.ref(boxes[0])
    return lambda: ones() * ("dead" in repr(reference)), boxes.clear


@refused("an iterator that outlives")
def test_a_default_that_counts():
    numbers = itertools.count()
    return lambda: ones() * collections.defaultdict(numbers.__next__)["a"], lambda: None


# Chains of attributes.


def chained(read):
    class Inner:
        name = "a"

    class Outer:
        inner = property(lambda self: shared)

    shared, outer = Inner(), Outer()
    return lambda: ones() * len(read(outer)), setter(Inner, "name", "abc")


@replays
def test_a_chain_read_by_attrgetter():
    return chained(operator.attrgetter("inner.name"))


@replays
def test_a_chain_read_by_format():
    return chained("{0.inner.name}".format)


@replays
def test_a_chain_read_from_a_mapping():
    return chained(lambda outer: "{o.inner.name}".format_map({"o": outer}))


@replays
def test_attributes_of_what_a_generator_yields():
    boxes = [Box(scale=1)]
    return (
        lambda: ones() * sum(map(operator.attrgetter("scale"), (box for box in boxes))),
        setter(boxes[0], "scale", 3),
    )


@replays
def test_a_class_attribute_in_a_pattern():
    class Point:
        __match_args__, x = ("x",), 1

    def f():
        match point:
            case Point(x):
                return ones() * x

    point = Point()
    return f, setter(Point, "x", 3)


# Classes.


@replays
def test_classes_in_a_setting():
    box, layer = Box(skipped=(nn.ReLU,)), nn.Tanh()
    return lambda: ones() * isinstance(layer, box.skipped), setter(box, "skipped", (nn.Tanh,))


@replays
def test_exceptions_in_a_setting():
    box = Box(errors=(KeyError,))

    def f():
        try:
            raise KeyError
        except box.errors:
            return ones()
        except KeyError:
            return ones() * 2

    return f, setter(box, "errors", (IndexError,))


@replays
def test_a_class_that_is_registered_later():
    abstract, box = abc.ABCMeta("Abstract", (), {}), Box()
    return lambda: ones() * isinstance(box, abstract), lambda: abstract.register(Box)


@replays
def test_an_object_that_comes_to_fit_a_protocol():
    @typing.runtime_checkable
    class Scaled(typing.Protocol):
        scale: int

    box = Box()
    return lambda: ones() * isinstance(box, Scaled), setter(box, "scale", 1)


@replays
def test_the_bases_of_a_class():
    first, second = type("First", (), {}), type("Second", (), {})
    kind = type("Kind", (first,), {})
    return lambda: ones() * issubclass(kind, second), setter(kind, "__bases__", (second,))


@replays
def test_a_class_that_the_call_makes():
    base, x, log = type("Base", (), {"scale": 2}), ones(), Box()

    def f():
        class Holder(base):
            value = x + 1

        log.value = Holder.value
        return Holder.value * Holder().scale

    return f, lambda: (x.add_(1), setattr(base, "scale", 3)), lambda: log.value


@replays
def test_an_identity_in_a_set():
    chosen = Box()
    box, ids = Box(current=Box(), chosen=chosen), {id(chosen)}
    return lambda: ones() * (id(box.current) in ids), setter(box, "current", chosen)


@replays
def test_a_module_that_is_replaced():
    def install(scale):
        sys.modules["stoker_settings"] = module = types.ModuleType("stoker_settings")
        module.scale = scale

    def f():
        import stoker_settings

        return ones() * stoker_settings.scale

    install(2)
    return f, lambda: install(3)


@replays
def test_a_key_that_moves_to_the_end():
    table = {"b": 1, "a": 2}

    def f():
        table["a"] = table.pop("a")

    return f, item_setter(table, "c", 3), lambda: list(table)


def test_a_call_that_a_property_supplies_is_looked_up_only_when_python_does():
    class Lazy:
        @property
        def __call__(self):
            return self.function

    scales, lazy = [2.0], Lazy()
    lazy.function = lambda index: scales[index]
    # A copy has no `function` until it is complete.
    f = compiled(lambda x: x * copy.copy(lazy)(0))
    same(warmed(f, ones()), ones() * 2)
    scales[0] = 3.0
    same(f(ones()), ones() * 3)
    lazy.function = lambda index: 4.0
    same(f(ones()), ones() * 4)
