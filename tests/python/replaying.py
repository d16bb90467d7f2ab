"""Helpers for the tests of the Python front door."""

import contextlib

import torch

import stoker

# Enough for a first call that fills caches, two recordings that agree, and a replay.
WARM = 5


def compiled(target, **options):
    """These tests are about Python, so they leave the code generator out."""
    return stoker.compile(target, **{"fullgraph": True, "backend": "reference", **options})


@contextlib.contextmanager
def replayed(function, times=1):
    before = function.stats()
    yield
    after = function.stats()
    assert after.recordings == before.recordings, function.explain()
    assert after.replays >= before.replays + times, function.explain()


def warmed(function, *args, **kwargs):
    """Calls the function until it should replay, and returns the result of a replay."""
    for _ in range(WARM - 1):
        function(*args, **kwargs)
    with replayed(function):
        return function(*args, **kwargs)


def replay_of(function, *args):
    """The result of the CPU backend's program."""
    step = stoker.compile(function, fullgraph=True)
    for _ in range(3):
        result = step(*args)
    assert step.stats().replays == 1
    return result


def ones():
    return torch.ones(3)


def same(actual, expected):
    torch.testing.assert_close(actual, expected)
