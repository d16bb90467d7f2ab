"""`stoker.compile` of a `DistributedDataParallel` module."""

from __future__ import annotations

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from stoker import _C


class DataParallelCall:
    """Runs the wrapper as it is, around a compiled call of the module inside it.

    The wrapper's own code prepares the reducer on every call, which no replay could do. Otherwise
    this acts as the compiled function.
    """

    def __init__(self, wrapper: DistributedDataParallel, inner: _C.Function[..., Any]) -> None:
        self._callable = wrapper
        self._inner = inner
        # A second object with the wrapper's `__dict__`, so that the wrapper itself stays eager.
        members = {"_run_ddp_forward": staticmethod(inner)}
        self._twin: Any = object.__new__(type(type(wrapper).__name__, (type(wrapper),), members))
        object.__setattr__(self._twin, "__dict__", vars(wrapper))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._twin(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __reduce__(self) -> Any:
        restore, (_, options) = self._inner.__reduce__()  # type: ignore[str-unpack]
        return restore, (self._callable, options)
