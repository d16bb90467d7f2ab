"""Replays beside other threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from replaying import WARM, ones, replayed, same, warmed

import stoker

THREADS = 4
PATIENCE = 60
inside_op = [lambda: None]


@torch.library.custom_op("stoker_threads::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    """Lets a test act in the middle of a replay."""
    inside_op[0]()
    return x.clone()


@pytest.fixture(autouse=True)
def idle_op():
    inside_op[0] = lambda: time.sleep(0.001)


def side_by_side(*actions):
    with ThreadPoolExecutor(len(actions)) as pool:
        return [future.result(PATIENCE) for future in [pool.submit(a) for a in actions]]


@pytest.mark.parametrize("eager_threads", [0, 2])
def test_no_gradient_is_lost_whether_or_not_one_is_set(eager_threads):
    w = torch.zeros(1000, requires_grad=True)

    def step():
        (w * pause(torch.ones(1000))).sum().backward()

    f = stoker.compile(step, fullgraph=True)
    for _ in range(WARM):
        w.grad = None
        f()
        f()
    before = f.stats().replays
    for _ in range(10):
        w.grad = None
        steps = [step] * eager_threads + [f] * (THREADS - eager_threads)
        side_by_side(*[lambda s=s: (s(), s(), s()) for s in steps])
        same(w.grad, torch.full((1000,), 3.0 * THREADS))
    assert f.stats().replays > before + 30


def test_a_compiled_forward_loses_no_gradient():
    w = torch.zeros(1000, requires_grad=True)
    f = stoker.compile(lambda x: (w * x).sum(), fullgraph=True)
    for _ in range(2 * WARM):
        f(torch.ones(1000)).backward()
    w.grad.zero_()
    with replayed(f, 100):
        side_by_side(*[lambda: [f(torch.ones(1000)).backward() for _ in range(25)]] * THREADS)
    same(w.grad, torch.full((1000,), 25.0 * THREADS))


def test_threads_may_write_their_own_rows_of_one_tensor():
    table = torch.zeros(THREADS, 3)
    f = stoker.compile(lambda row: pause(table.index_add_(0, row, torch.ones(1, 3))).dim())
    warmed(f, torch.tensor([0]))
    table.zero_()
    with replayed(f, 10 * THREADS):
        side_by_side(
            *[lambda i=i: [f(torch.tensor([i])) for _ in range(10)] for i in range(THREADS)]
        )
    same(table, torch.full((THREADS, 3), 10.0))


def test_replays_that_write_nothing_in_common_overlap():
    def step(w):
        (w * pause(torch.rand(3))).sum().backward()

    f = stoker.compile(step, fullgraph=True)
    weights = [torch.zeros(3, requires_grad=True) for _ in range(2)]
    for w in weights:
        f(w)
        warmed(f, w)
    inside_op[0] = threading.Barrier(2, timeout=PATIENCE).wait
    with replayed(f, 2):
        side_by_side(*[lambda w=w: f(w) for w in weights])


@pytest.mark.parametrize("fails", [False, True])
def test_another_thread_never_draws_a_number_twice(fails):
    f = stoker.compile(lambda x: torch.rand(3) if pause(torch.rand(3)).sum() * x > 0 else x)
    warmed(f, torch.ones(()))
    drawn = []

    def draw():
        drawn.extend(torch.randint(2**62, (4,)).tolist())

    inside_op[0] = lambda: side_by_side(draw)
    f(torch.tensor(-1.0 if fails else 1.0))
    assert len(drawn) == 4
    for _ in range(10):
        draw()
    assert len(set(drawn)) == len(drawn)


def test_a_thread_that_draws_throughout_gets_other_numbers_than_the_replays():
    f = stoker.compile(lambda: torch.randint(2**62, (2000,)), fullgraph=True)
    warmed(f)
    seed, done = torch.initial_seed(), threading.Event()

    def replay():
        try:
            return [f() for _ in range(200)]
        finally:
            done.set()

    def draw():
        return [torch.randint(2**62, (5,)) for _ in iter(done.is_set, True)]

    numbers = torch.cat([part for parts in side_by_side(draw, replay) for part in parts])
    assert numbers.unique().numel() == numbers.numel()
    assert torch.initial_seed() == seed


def test_a_thread_that_an_op_starts_is_its_own_affair():
    def then_elsewhere():
        source = torch.futures.Future()
        result = source.then(lambda done: done.value() * 2)
        side_by_side(lambda: source.set_result(ones()))
        result.wait()

    inside_op[0] = then_elsewhere
    same(warmed(stoker.compile(lambda x: pause(x) + 1, fullgraph=True), ones()), ones() * 2)
