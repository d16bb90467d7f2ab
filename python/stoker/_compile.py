"""`stoker.compile` and its options."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar, overload

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.serialization import add_safe_globals
from typing_extensions import Unpack

from stoker import _C, _process_groups
from stoker._distributed import DataParallelCall
from stoker._module import compiled_module, original_module

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=nn.Module)


class Options(TypedDict, total=False):
    fullgraph: bool
    rng: str
    memory_budget: float
    backend: str


class Decorator(Protocol):
    def __call__(self, target: Callable[P, R], /) -> _C.Function[P, R]: ...


_DEFAULTS: Options = {"fullgraph": False, "rng": "eager", "memory_budget": 1.0, "backend": "auto"}
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "fullgraph": ((bool,), "True or False"),
    "rng": ((str,), '"eager" or "fast"'),
    "memory_budget": ((int, float), "a number from 0 to 1"),
    "backend": ((str,), "the name of a backend"),
}
_NOTHING: Any = object()


def complete_options(options: Options, caller: str = "stoker.compile") -> Options:
    """Fills in the defaults and checks names and types. The driver checks the values."""
    for name, value in options.items():
        if name not in _TYPES:
            raise TypeError(
                f"{caller}: unknown option {name!r}; the options are {', '.join(_TYPES)}"
            )
        types, expected = _TYPES[name]
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            raise TypeError(f"{caller}: {name} must be {expected}, not {value!r}")
    return _DEFAULTS | options


def compile_graph(
    code: Callable[P, R],
    name: str,
    pure: bool,
    varying_sizes: list[tuple[int, int | None]] | None = None,
    **options: Unpack[Options],
) -> _C.Function[P, R]:
    """Compiles `code` under the given name.

    If it is `pure`, it depends on nothing but its arguments: it is not watched, and one recording
    is enough. `varying_sizes` is for code with sizes that are known to vary, and lists those among
    its arguments: the position of each, with an axis if that is a tensor.
    """
    function = _C.make_function(code, name, pure, varying_sizes, complete_options(options))
    _process_groups.holders.add(function)
    return function


@overload
def compile(target: M, /, **options: Unpack[Options]) -> M: ...  # type: ignore[overload-overlap]
@overload
def compile(target: Callable[P, R], /, **options: Unpack[Options]) -> _C.Function[P, R]: ...
@overload
def compile(**options: Unpack[Options]) -> Decorator: ...
def compile(target: Any = _NOTHING, /, **options: Unpack[Options]) -> Any:
    """Compiles a training step, any other function, or a module. It is also a decorator.

    The first calls run eagerly and are recorded. Later ones replay a compiled program, for as long
    as the code would have done the same. Where that cannot be had, the code runs, and the largest
    calls inside it are compiled instead.

    Args:
        target: What to compile. A compiled module shares all its state with the original.
        fullgraph: Raise `stoker.Unsupported` where the default is to warn and descend.
        rng: "eager" or "fast". Both draw eager's exact random numbers.
        memory_budget: From 1 down to 0, how much a step or a forward saves rather than recomputes.
        backend: "auto" for each device's default, or "cpu", "cuda", "reference", or a name that
            C++ code has registered.
    """
    if target is _NOTHING:
        compile_graph(print, "", False, **options)  # A wrong option raises where it was written.
        return functools.partial(compile, **options)
    if not callable(target):
        raise TypeError(f"stoker.compile: expected a function or a module, not {target!r}")
    if isinstance(target, _C.Function):
        target = target._callable
    if isinstance(target, nn.Module):
        module = original_module(target)
        if isinstance(module, DistributedDataParallel):
            inner = _compile_callable(original_module(module.module), options)
            return compiled_module(module, DataParallelCall(module, inner))
        return compiled_module(module, _compile_callable(module, options))
    return functools.update_wrapper(_compile_callable(target, options), target, updated=())


def _compile_callable(target: Callable[P, R], options: Options) -> _C.Function[P, R]:
    name = getattr(target, "__qualname__", type(target).__qualname__)
    function = compile_graph(target, f"`{name.rpartition('<locals>.')[2]}`", False, **options)
    vars(function)["_options"] = options
    return function


def reduce_function(function: _C.Function[..., Any]) -> str | tuple[Any, ...]:
    """How `pickle` and `copy` treat a compiled function. A copy has compiled nothing yet."""
    name = getattr(function, "__qualname__", "")
    found: Any = sys.modules.get(function.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    # Behind a decorator, the name leads to the compiled function and no longer to the original.
    if found is function:
        return name
    return _restore, (function._callable, vars(function).get("_options", {}))


def _restore(target: Any, options: Options) -> Any:
    return compile(target, **options)


# For `torch.load(weights_only=True)`. Neither calls what it is given, and the file cannot call what
# they return, so a compiled module is as safe to load as its original.
add_safe_globals([_restore, original_module])
