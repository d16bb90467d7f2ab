"""The ways in which a script's step gets served, each with its eager twin.

Descent serves a call only if it has some ops in it, and once it has come often enough. So there the
step is padded with ops, and the script makes more calls. The twin does the same.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch

import stoker

Api = dict[str, Callable]

PADDING_OPS = 16
PADDING = torch.ones(2)


def padded(function: Callable) -> Callable:
    """The ops are in the frame that calls the step, so they are never replayed without it."""

    def step(*args: object) -> object:
        for _ in range(PADDING_OPS):
            PADDING.neg()
        return function(*args)

    return step


def refused(function: Callable) -> Callable:
    """A function that is always refused, since it takes a lock, around one that need not be."""
    lock = threading.Lock()

    def outer(*args: object) -> object:
        with lock:
            PADDING.neg()
        return function(*args)

    return outer


class Whole:
    """`stoker.compile` of the step."""

    first_extra_calls = later_extra_calls = 0

    def __init__(self) -> None:
        self.functions: list = []

    def wrap(self, function: Callable) -> Callable:
        return function

    def eager_api(self) -> Api:
        """What the eager twin has in place of stoker's functions."""
        deferred: dict[int, list[Callable]] = {}  # By thread.

        def call(function: Callable, *args: object) -> object:
            if (thread := threading.get_ident()) in deferred:
                return function(*args)
            deferred[thread] = []
            try:
                return function(*args)
            finally:
                for each in deferred.pop(thread):
                    each()

        def defer(function: Callable, *args: object) -> None:
            if (thread := threading.get_ident()) in deferred:
                deferred[thread].append(functools.partial(function, *args))
            else:
                function(*args)

        def compile_(function: Callable, **_: object) -> Callable:
            return functools.partial(call, self.wrap(function))

        return {"compile": compile_, "defer": defer}

    @contextlib.contextmanager
    def api(self) -> Iterator[Api]:
        def compile_(function: Callable, **options: object) -> Callable:
            self.functions.append(stoker.compile(self.wrap(function), **options))
            return self.functions[-1]

        yield {"compile": compile_}

    def has_replayed(self) -> bool:
        return any(function.stats().replays for function in self.functions)

    def whole_replays(self) -> int:
        """How many calls of the functions that the script compiled were replayed whole."""
        return sum(function.stats().replays for function in self.functions)


class Descent(Whole):
    """`stoker.compile` of a function that calls the step and cannot be served whole."""

    first_extra_calls, later_extra_calls = 8, 2

    def wrap(self, function: Callable) -> Callable:
        return refused(padded(function))

    def has_replayed(self) -> bool:
        return any(function.stats().inner_replays for function in self.functions)


class Enable(Whole):
    """`stoker.enable`, where the script would compile. `stoker.defer` then acts at once."""

    # The script's own functions around the step are tried first.
    first_extra_calls, later_extra_calls = 40, 2

    def eager_api(self) -> Api:
        return {
            "compile": lambda function, **_: padded(function),
            "defer": lambda function, *args: function(*args),
        }

    @contextlib.contextmanager
    def api(self) -> Iterator[Api]:
        def compile_(function: Callable, **options: object) -> Callable:
            stoker.enable(**options)
            return padded(function)

        before = stoker.stats().replays
        try:
            yield {"compile": compile_}
        finally:
            stoker.disable()
            self.replays = stoker.stats().replays - before

    def has_replayed(self) -> bool:
        return self.replays > 0


WAYS = {"compile": Whole, "descent": Descent, "enable": Enable}
