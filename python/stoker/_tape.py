"""The Python code that the tape needs. See Note [The tape]."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from types import FrameType, FunctionType
from typing import Any, ParamSpec

from stoker import _C

_P = ParamSpec("_P")


def defer(function: Callable[_P, object], /, *args: _P.args, **kwargs: _P.kwargs) -> None:
    """Calls the function once the compiled call that is under way has ended, on every call.

    Outside one, calls it now.
    """
    _C.defer(function, args, kwargs)


# It must stay on one line, which becomes the user's.
_CALL = (lambda function, /, *args, **kwargs: function(*args, **kwargs)).__code__


def caller_at(frame: FrameType) -> Callable[..., Any]:
    """A function that calls its first argument, as if from the line that the frame is at."""
    source = frame.f_code
    code = _CALL.replace(
        co_filename=source.co_filename, co_name=source.co_name, co_firstlineno=frame.f_lineno
    )
    return FunctionType(code, frame.f_globals)


def restorer(generator: Any) -> Callable[[], object]:
    """What puts a generator of Python's or of NumPy's back as it is now."""
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    if hasattr(generator, "get_state"):
        return partial(generator.set_state, generator.get_state(legacy=False))
    return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)


def grown(length: int, growth: int, limit: int | None) -> int:
    return length + growth if limit is None else min(length + growth, limit)


def check_index(items: Any, index: Any, growth: int) -> None:
    """Raises an error if there is no such item, once a sequence has grown by that much."""
    (items if hasattr(items, "shape") else range(len(items) + growth))[index]


def _holds(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> bool:
    return bool(compare(left, right))


# From Python 3.13, one instruction compares and takes the truth of the result.
TESTS = {
    name: partial(_holds, getattr(operator, name)) for name in ("lt", "le", "eq", "ne", "gt", "ge")
}


def count_columns(rows: list[Any]) -> int:
    return min(map(len, rows), default=0)


def column(rows: list[Any], index: int) -> tuple[Any, ...]:
    return tuple([row[index] for row in rows])


def copy_of_array(array: Any) -> Any:
    return array.copy("K")


class Sliced:
    """Takes the place of a container, and gives it this slice, whichever it is asked for."""

    __slots__ = ("key", "whole")

    def __init__(self, whole: Any, key: slice) -> None:
        self.whole = whole
        self.key = key

    def __getitem__(self, _: slice) -> Any:
        return self.whole[self.key]

    def __setitem__(self, _: slice, value: Any) -> None:
        self.whole[self.key] = value


class Logged:
    """Takes the place of a callable or an operand, and gives what it gave in an earlier attempt."""

    __slots__ = ("_outcome",)

    def __init__(self, outcome: Callable[[], Any]) -> None:
        self._outcome = outcome

    def _give(self, *args: Any, **kwargs: Any) -> Any:
        return object.__getattribute__(self, "_outcome")()


_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHERS = "call getattribute getitem setitem lt le eq ne gt ge neg pos invert format str repr"
for _name in f"{_BINARY} {_OTHERS}".split() + [f"i{name}" for name in _BINARY.split()]:
    setattr(Logged, f"__{_name}__", Logged._give)
