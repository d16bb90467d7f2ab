"""Native functions, written in instructions that the tracer can follow. See guards/exposure.h."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

# For the rare cases, errors among them. Nothing is put in the place of a partial.
_native_index = functools.partial(operator.index)
_native_reduce = functools.partial(functools.reduce)
_native_infer_size = functools.partial(torch._C._infer_size)
_native_sparse = functools.partial(torch.sparse_coo_tensor)


def _sparse_coo_tensor(indices: Any, values: Any, size: Any = None) -> torch.Tensor:
    """torch's own takes plain ints for the sizes."""
    if (
        size is None
        or type(indices) is not torch.Tensor
        or not isinstance(values, torch.Tensor)
        or indices.dtype != torch.int64
        or not (indices.is_cpu and values.is_cpu)
        or torch.sparse.check_sparse_tensor_invariants.is_enabled()
    ):
        return _native_sparse(indices, values, *(() if size is None else (size,)))
    model = indices.new_zeros(()).expand(size)
    sparse: torch.Tensor = torch.ops.stoker.sparse_coo_like(indices, values, model)
    return sparse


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


def _map(function: Callable[..., Any], /, *iterables: Iterable[Any]) -> Iterator[Any]:
    return (function(*row) for row in _zip(*iterables))


def _reduce(function: Callable[[Any, Any], Any], items: Iterable[Any], /, *first: Any) -> Any:
    found = list(first)
    for item in items:
        found = [function(found[0], item) if found else item]
    return found[0] if found else _native_reduce(function, ())


def _infer_size(first: Any, second: Any, /) -> Any:
    if type(first) is not torch.Size or type(second) is not torch.Size:
        return _native_infer_size(first, second)
    sizes: list[int] = []
    for axis in range(-max(len(first), len(second)), 0):
        a = first[axis] if axis >= -len(first) else 1
        b = second[axis] if axis >= -len(second) else 1
        if a != 1 and b != 1 and a != b:
            return _native_infer_size(first, second)
        sizes.append(b if a == 1 else a)
    return torch.Size(sizes)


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

IN_PYTHON: dict[str, Callable[..., Any]] = {
    name: _operator(symbol) for name, symbol in _SYMBOLS.items()
}
IN_PYTHON |= {
    "neg": lambda a: -a,
    "divmod": lambda a, b: (a // b, a % b),
    "enumerate": _enumerate,
    "getitem": lambda container, key: container[key],
    "_infer_size": _infer_size,
    "index": lambda a: int(a) if type(a) is int else _native_index(a),
    "filter": lambda keep, items: (
        item for item in items if (item if keep is None else keep(item))
    ),
    "map": _map,
    "reduce": _reduce,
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
    "sparse_coo_tensor": _sparse_coo_tensor,
    "sum": _sum,
    "tolist": _tolist,
    "tuple": lambda items: tuple(_list(items)),
    "update": _update,
    "zip": _zip,
}
