"""Tests of steps whose host work varies, each held to an eager twin call by call.

A scenario gives a step and perhaps some looks at its effects. The step takes a tensor, and the
call's number if it has a second parameter. Each look runs after each call.
"""

import collections
import contextlib
import functools
import io
import random
import warnings

import numpy as np
import pytest
import torch
from replaying import compiled

import stoker

CALLS = 24
# So many calls at the end have to be replays.
STEADY = 8


def frozen(value):
    """A copy that later calls cannot change, with the types that `==` would overlook."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone(), value.stride(), value.requires_grad
    if isinstance(value, np.ndarray):
        return frozen(value.tolist()), value.dtype, value.strides, value.flags.writeable
    if isinstance(value, dict):
        return type(value).__name__, [(frozen(key), frozen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value).__name__, [frozen(item) for item in value]
    if isinstance(value, set):
        return "set", sorted(value)
    return type(value).__name__, value


def assert_equal(actual, expected, where):
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for found, wanted in zip(actual, expected, strict=True):
            assert_equal(found, wanted, where)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda m: f"{m}\n{where}")
    elif isinstance(expected, float | np.floating):
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-6, nan_ok=True), where
    else:
        assert actual == expected, where


def outcome(step, arguments, printed):
    """The result or the error, and all that has been printed."""
    with contextlib.redirect_stdout(printed):
        try:
            return step(*arguments), None, printed.getvalue()
        except Exception as error:
            return None, f"{type(error).__name__}: {error}", printed.getvalue()


def next_draws():
    return hash(random.getstate()), np.random.get_state()[2], torch.rand(()).item()


def observe(scenario, compile_, calls):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    made = scenario()
    step, *looks = made if isinstance(made, tuple) else (made,)
    count, output = step.__code__.co_argcount, io.StringIO()
    step, seen, errors, counts = compile_(step), [], set(), []
    for number in range(calls):
        counts.append(getattr(step, "stats", lambda: None)())
        result, error, printed = outcome(step, (torch.randn(4, 3), number)[:count], output)
        seen.append(frozen([error, result, printed, [look() for look in looks], next_draws()]))
        errors |= {error.partition(":")[0]} if error else set()
    return step, seen, errors, counts


def assert_matches(scenario, *, calls=CALLS, steady=STEADY, raises=(), **options):
    """Returns the compiled step. In eager the step has to raise just the errors that are named."""
    _, expected, errors, _ = observe(scenario, lambda step: step, calls)
    assert errors == {error.__name__ for error in raises}, expected
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stoker.EagerWarning)
        compile_ = functools.partial(compiled, **{"fullgraph": False} | options)
        step, actual, _, counts = observe(scenario, compile_, calls)
    explanation = step.explain()
    for number in range(calls):
        assert_equal(actual[number], expected[number], f"call {number}\n{explanation}")
    assert "fault in stoker" not in explanation
    if steady:
        before, after = counts[-steady], step.stats()
        served = after.replays - before.replays + after.spot_checks - before.spot_checks
        assert served >= steady and after.eager_calls == before.eager_calls, explanation
    return step


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))


def taped(scenario=None, **options):
    """Makes a test that the step matches eager, and ends up being replayed whole."""
    if scenario is None:
        return functools.partial(taped, **options)

    def test():
        step = assert_matches(scenario, **options)
        assert step.stats().replays > 0, step.explain()

    return functools.wraps(scenario)(test)


def descends(cause, **options):
    """Makes a test that the step matches eager, and is not replayed whole for this cause."""

    def decorate(scenario):
        def test():
            step = assert_matches(scenario, steady=0, **options)
            assert step.stats().replays == 0 and cause in step.explain(), step.explain()

        return functools.wraps(scenario)(test)

    return decorate


def learner(make_optimizer=None):
    """A model, its optimizer, and a function that leaves a batch's gradients and gives its loss."""
    model = torch.nn.Linear(3, 2)
    make_optimizer = make_optimizer or functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)
    optimizer = make_optimizer(model.parameters())

    def backward(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss.detach()

    return model, optimizer, backward
