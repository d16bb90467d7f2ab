"""Compiled modules.

A compiled module is an instance of a subclass of the module's class that shares the module's
`__dict__`. So the two share parameters, children, hooks and the training flag, and differ only in
what calling them does.

Parametrizations and lazy modules work by replacing a module's class. The original's class is the
one that counts: a compiled module gives it as its `__class__`, and follows when it changes.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from stoker import _C

M = TypeVar("M", bound=nn.Module)

_CLASSES: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class _Compiled:
    """Comes first among the bases. It holds no state, so that any module's class can follow."""

    __slots__ = ()
    _stoker_function: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # For code that makes another of its kind from `type(module)`, which is not compiled.
        base: Any = cls.__bases__[1]
        if args or kwargs:
            return base(*args, **kwargs)
        # An unpickler that was told to allow `cls` wants one of that very class, to fill in.
        module = base.__new__(base)
        return compiled_module(module, _EagerCall(module))

    @property
    def __class__(self) -> type:
        return type(original_module(self))

    @__class__.setter
    def __class__(self, new: type) -> None:
        original_module(self).__class__ = new
        _follow_class(self)

    def __getattr__(self, name: str) -> Any:
        if _follow_class(self):
            return getattr(self, name)
        # The module's own attributes win: many have a `graph` or `stats`.
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name.startswith("_") or not hasattr(_C.Function, name):
                raise
        return getattr(function_of(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        _follow_class(self)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return function_of(self).__reduce__()

    def __copy__(self) -> Any:
        restore, (module, *options) = self.__reduce_ex__(None)
        return restore(copy.copy(module), *options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        restore, arguments = self.__reduce_ex__(None)
        return restore(*copy.deepcopy(arguments, memo))


class _EagerCall:
    """Takes the place of the compiled function, in a module that is not compiled."""

    def __init__(self, module: nn.Module) -> None:
        self._callable = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._callable(*args, **kwargs)

    def __reduce__(self) -> Any:
        return original_module, (self._callable,)


class _Call(property):
    """A `__call__` that leads to the compiled function with no Python frame of ours between."""

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Dynamo takes a class's `__call__` for a function, and calls it without binding it.
        return module._stoker_function(*args, **kwargs)


@functools.cache
def _metaclass(base: type) -> type:
    """It leaves our properties out of `dir`, or `torch.jit.script` would try to compile them."""

    def members(cls: type) -> set[str]:
        return set(dir(cls.__bases__[1])) - {"__call__", "__class__"}

    return type(base.__name__, (base,), {"__dir__": members})


@functools.cache
def _with_slot(base: type) -> type:
    """An object can change its class only to one that inherits its slots from the same class."""
    return type(base)(base.__name__, (_Compiled, base), {"__slots__": ("_stoker_function",)})


def _own_annotations(cls: type) -> dict[str, Any]:
    # From Python 3.14 they are evaluated now, and may name what only a type checker imports.
    with contextlib.suppress(NameError):
        return inspect.get_annotations(cls)
    return {}


def _compiled_class(base: type) -> type:
    def fill(namespace: dict[str, Any]) -> None:
        namespace["__slots__"] = ()
        namespace["__call__"] = _Call(operator.attrgetter("_stoker_function"))
        # `torch.jit.script` takes the first annotations that it finds, which would be nn.Module's.
        annotations = map(_own_annotations, base.__mro__)
        namespace["__annotations__"] = dict(next(filter(None, annotations), {}))
        namespace.update(__module__=base.__module__, __qualname__=base.__qualname__)

    found = _CLASSES.get(id(base))
    if found is None:
        # It is `nn.Module`, unless the module has slots of its own.
        layout: type = next(
            each
            for each in reversed(base.__mro__)
            if issubclass(each, nn.Module) and each.__basicsize__ == base.__basicsize__
        )
        bases, keywords = (_with_slot(layout), base), {"metaclass": _metaclass(type(base))}
        found = _CLASSES[id(base)] = types.new_class(base.__name__, bases, keywords, fill)
    return found


def _follow_class(compiled: _Compiled) -> bool:
    """Derives its class anew if the original's has changed, and says whether it had."""
    base = type(original_module(compiled))
    if base is type(compiled).__bases__[1]:
        return False
    vars(object)["__class__"].__set__(compiled, _compiled_class(base))
    return True


def compiled_module(module: M, function: Callable[..., Any]) -> M:
    compiled: M = object.__new__(_compiled_class(type(module)))
    object.__setattr__(compiled, "__dict__", vars(module))
    object.__setattr__(compiled, "_stoker_function", function)
    return compiled


def function_of(compiled: Any) -> Any:
    """The `_C.Function` behind a compiled module. Anything else is returned as it is."""
    return compiled._stoker_function if isinstance(compiled, _Compiled) else compiled


def original_module(module: Any) -> Any:
    return function_of(module)._callable if isinstance(module, _Compiled) else module
