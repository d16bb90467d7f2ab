"""For tests that run one program in eager and again compiled, and compare what each saw."""

import functools
import re
import warnings

import torch
from torch.utils._pytree import tree_leaves

import stoker

CALLS = range(6)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def snapshot(value):
    """The leaves of a nested value, as they are now."""
    return [x.detach().clone() if torch.is_tensor(x) else x for x in tree_leaves(value)]


def assert_same(actual, expected):
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if torch.is_tensor(wanted):
            torch.testing.assert_close(found, wanted, check_stride=True, rtol=1e-4, atol=1e-5)
        else:
            assert found == wanted


def describe(value):
    """All that a caller can see of a value at this moment."""
    if not isinstance(value, torch.Tensor):
        return value, None
    facts = (value.shape, value.stride(), value.dtype, value.requires_grad, value.is_leaf)
    return value.detach().clone(), facts


def observe(scenario, compile_):
    torch.manual_seed(0)
    return [describe(value) for seen in scenario(compile_) for value in tree_leaves(seen)]


def twins(scenario=None, *, replays=True, **options):
    """Makes a test of a generator that takes a `compile` function and yields observations."""
    if scenario is None:
        return functools.partial(twins, replays=replays, **options)

    def test():
        compiled = []

        def compile_(function):
            settings = {"fullgraph": replays} | options
            compiled.append(stoker.compile(function, **settings))
            return compiled[-1]

        expected = observe(scenario, lambda function: function)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            actual = observe(scenario, compile_)
        for (value, facts), (wanted, wanted_facts) in zip(actual, expected, strict=True):
            assert facts == wanted_facts
            if isinstance(wanted, torch.Tensor | float):
                torch.testing.assert_close(value, wanted, equal_nan=True)
            else:
                assert value == wanted
        assert compiled and expected, "the scenario compiled or yielded nothing"
        for function in compiled:
            assert (function.stats().replays > 0) == replays, function.explain()
        told = [warning for warning in caught if "stoker" in str(warning.message)]
        assert len(told) == (0 if replays else 1)
        assert not any("fault in stoker" in str(warning.message) for warning in told)

    test.__name__ = scenario.__name__
    return test


def error_of(action):
    """Its type and first sentence. The rest may name a node or a version, which are our own."""
    try:
        action()
    except (RuntimeError, IndexError, ValueError) as error:
        return type(error).__name__, re.split(r"[.:\n]", str(error))[0]
    return None
