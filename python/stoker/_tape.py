"""The Python code that the tape needs. See Note [The tape]."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import FrameType, FunctionType
from typing import Any, ParamSpec

import torch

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


def count_columns(rows: list[Any]) -> int:
    return min(map(len, rows), default=0)


def column(rows: list[Any], index: int) -> tuple[Any, ...]:
    return tuple([row[index] for row in rows])


def copy_of_array(array: Any) -> Any:
    return array.copy("K")


def _sum(items: Iterable[Any], /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def _prod(items: Iterable[Any], /) -> Any:
    product = 1
    for item in items:
        product = product * item
    return product


def _list(items: Iterable[Any], /) -> list[Any]:
    return [item for item in items]  # noqa: C416 - `list` is what this stands for


def _extreme(choose: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        items = _list(operands[0] if len(operands) == 1 else operands)
        best = items[0] if items else choose(items)
        for item in items[1:]:
            best = choose(best, item)
        return best

    return apply


def _enumerate(items: Iterable[Any], /) -> Iterator[tuple[int, Any]]:
    index = 0
    for item in items:
        yield index, item
        index += 1  # noqa: SIM113 - likewise


def _reversed(items: Sequence[Any], /) -> Iterator[Any]:
    return (items[index] for index in range(len(items) - 1, -1, -1) if index < len(items))


def _zip(*iterables: Iterable[Any], strict: bool = False) -> Iterator[tuple[Any, ...]]:
    columns = [(item for item in iterable) for iterable in iterables]
    while True:
        row = []
        for column in columns:
            for item in column:
                row.append(item)
                break
            else:
                if strict:
                    _check_ends(len(row), columns)
                return
        yield tuple(row)


def _check_ends(first_ended: int, columns: list[Any]) -> None:
    """Raises the error of a strict `zip`, unless all the columns have ended."""
    later = [[] if next(column, ...) is ... else [None] for column in columns[first_ended + 1 :]]
    next(zip(*[[None]] * first_ended, [], *later, strict=True), None)


def _setitem(container: Any, key: Any, value: Any, /) -> None:
    container[key] = value


def _join(separator: str, parts: Iterable[str], /) -> str:
    return separator.join(list(parts))


def _update(target: dict[Any, Any], other: dict[Any, Any] | None = None, /, **more: Any) -> None:
    for source in (other or {}, more):
        for key, value in source.items():
            target[key] = value


def _len(sized: Any, /) -> int:
    length = type(sized).__len__(sized)
    if type(length) is not int:
        length = operator.index(length)
    if length < 0:
        raise ValueError("__len__() should return >= 0")
    return length


def _tolist(tensor: Any, /) -> Any:
    return (
        tensor.item() if tensor.dim() == 0 else [_tolist(row) for row in tensor.detach().unbind()]
    )


def _operator(symbol: str) -> Callable[[Any, Any], Any]:
    body = (
        f"a {symbol} b; return a"
        if symbol[-1] == "=" and symbol[0] in "+-*/"
        else f"return a {symbol} b"
    )
    names: dict[str, Any] = {"__name__": __name__}
    exec(compile(f"def apply(a, b, /): {body}", __file__, "exec"), names)
    function: Callable[[Any, Any], Any] = names["apply"]
    return function


_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**", "floordiv": "//"}
_SYMBOLS |= {f"i{name}": f"{symbol}=" for name, symbol in _SYMBOLS.items()}
_SYMBOLS |= {"mod": "%", "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "gt": ">", "ge": ">="}

# Native functions, written in instructions that can be followed.
IN_PYTHON: dict[str, Callable[..., Any]] = {
    name: _operator(symbol) for name, symbol in _SYMBOLS.items()
}
IN_PYTHON |= {
    "neg": lambda a: -a,
    "divmod": lambda a, b: (a // b, a % b),
    "enumerate": _enumerate,
    "getitem": lambda container, key: container[key],
    "join": _join,
    "len": _len,
    "list": _list,
    "max": _extreme(max),
    "min": _extreme(min),
    "numel": _prod,
    "prod": _prod,
    "reversed": _reversed,
    "setitem": _setitem,
    "Size": lambda items: torch.Size(_list(items)),
    "sum": _sum,
    "tolist": _tolist,
    "tuple": lambda items: tuple(_list(items)),
    "update": _update,
    "zip": _zip,
}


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
