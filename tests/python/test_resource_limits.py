"""Compiling with little memory or little stack. Each case has a process of its own, since a fault
here ends it."""

import concurrent.futures
import copy
import functools
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from limits import address_space
from torch import nn
from twins import assert_same, leaf

import stoker


def in_child(test):
    @functools.wraps(test)
    def run():
        source = f"import {__name__}; {__name__}.{test.__name__}.__wrapped__()"
        with tempfile.TemporaryDirectory() as cache:
            child = subprocess.run(
                [sys.executable, "-c", source],
                cwd=Path(__file__).parent,
                env=os.environ | {"STOKER_CACHE_DIR": cache},
                capture_output=True,
            )
        assert child.returncode == 0, child.stderr.decode()

    return run


def pointwise(x, depth):
    for _ in range(depth):
        x = x + 0.5
    return x


def views(x, depth):
    for _ in range(depth):
        x = x.view(2, -1).t().t().flatten()
    return x


def paddings(x, depth):
    """Each is an update that holds the last one, and the slice reads through them all."""
    for _ in range(depth):
        x = F.pad(x, (1, 0))
    return x[-3:]


def slices(x, depth):
    """The two gradients are such nests, and are added."""
    a = b = x.repeat(depth)
    for _ in range(depth):
        a, b = a[1:], b[:-1]
    return a + b


def replays_like_eager(chain, depth):
    def step(x):
        y = chain(x, depth)
        return y.detach(), torch.autograd.grad(y.square().sum(), x)

    compiled, x = stoker.compile(step, fullgraph=True), leaf(2)
    for _ in range(2):
        compiled(x)
    assert_same(compiled(x), step(x))
    assert compiled.stats().replays == 1


def on_a_small_stack(work, *arguments):
    assert_same(*torch.ones(2))  # The first comparison imports much, which takes stack.
    # Python 3.14 keeps the last 32 KiB of a stack for itself.
    threading.stack_size((64 + (32 if sys.version_info >= (3, 14) else 0)) << 10)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(work, *arguments).result()


@in_child
def test_deep_chains_replay_on_a_small_stack():
    for chain in (pointwise, views, paddings, slices):
        on_a_small_stack(replays_like_eager, chain, 2000)


@pytest.mark.slow
@in_child
def test_very_deep_chains_replay():
    for chain, depth in (
        (pointwise, 100_000),
        (views, 100_000),
        (paddings, 20_000),
        (slices, 20_000),
    ):
        on_a_small_stack(replays_like_eager, chain, depth)


def training_step(model):
    def step(x):
        gradients = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.detach().sub_(gradient, alpha=0.01)

    return step


@in_child
def test_a_step_runs_eagerly_until_there_is_memory_to_compile_it():
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16))
    twin, x = copy.deepcopy(model), torch.randn(5, 8)
    step, eager = stoker.compile(training_step(model)), training_step(twin)
    step(x)
    with pytest.warns(UserWarning, match="not enough memory to compile it"), address_space(2 << 20):
        for _ in range(4):
            step(x)

    calls = 5
    while not step.stats().replays and calls < 100:
        step(x)
        calls += 1
    assert step.stats().replays == 1
    for _ in range(calls):
        eager(x)
    assert_same(list(model.parameters()), list(twin.parameters()))


@in_child
def test_kernels_are_built_on_one_thread_if_no_others_can_start():
    torch.set_num_threads(256)
    step, x = stoker.compile(lambda x: (x - x.exp().sum()).sum(0), fullgraph=True), torch.ones(3, 5)
    expected = step(x)
    with address_space(200 << 20):
        step(x)
        assert_same(step(x), expected)
    assert step.stats().replays == 1 and step.stats().kernels_built > 1
