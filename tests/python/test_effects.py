"""What a function does to Python state is either replayed or refused."""

import array
import collections
import functools
import inspect
import site
import sys
import sysconfig
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from descending import LOCK
from replaying import WARM, compiled, ones, replayed, same, warmed
from torch import nn

import stoker

LATEST = None


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def refusals():
    seen, stream = collections.Counter(), (n for n in range(99))
    native, lasting = array.array("d", [1]), ones().requires_grad_()
    now = functools.partial(time.time)

    return {
        r"`seen\['a'\]` changed": lambda x: seen.update("a"),
        r"`time.time`, which uses the clock": lambda x: now(),
        r"`stream`, an iterator": lambda x: [n for n, _ in zip(stream, "a", strict=False)],
        r"`native`, a native object": lambda x: x * native[0],
        r"data_ptr`, which reaches a tensor's memory": lambda x: x.data_ptr(),
        r"dlpack.*, which reaches a tensor's memory": lambda x: np.from_dlpack(x),
        r"seed": lambda x: torch.manual_seed(0),
        r"`_version` of a tensor": lambda x: x._version,
        r"hook": lambda x: lasting.register_hook(torch.neg) and None,
        r"it starts another thread": lambda x: threading.Thread(target=int).start(),
        r"it returns a generator": lambda x: (row for row in x),
    }


@pytest.mark.parametrize("cause", refusals())
def test_fullgraph_names_the_cause(cause):
    action = refusals()[cause]
    f = compiled(action if "returns" in cause else lambda x: (action(x), x + 1)[1])
    with pytest.raises(stoker.Unsupported, match=cause):
        for _ in range(WARM):
            f(ones())


def test_a_refused_function_warns_once_at_the_line_and_runs_each_time():
    log = []

    def f(x):
        with LOCK:
            log.append(inspect.currentframe().f_lineno - 1)
        return x * len(log)

    g = compiled(f, fullgraph=False)
    with pytest.warns(stoker.EagerWarning, match="`LOCK`.*Take the lock") as caught:
        results = [g(ones()) for _ in range(8)]
    same(results, [ones() * n for n in range(1, 9)])
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, log[0])]


PACKAGES = sysconfig.get_path("purelib")
BASE_PACKAGES = site.getsitepackages([sys.base_prefix])[0]


@pytest.mark.parametrize(
    ("outer", "inner", "blamed"),
    [
        ("/home/me", PACKAGES, "outer.py"),
        ("/home/me", "/home/me/my-packages", "inner.py"),
        (PACKAGES, BASE_PACKAGES, "inner.py"),
        (PACKAGES, sysconfig.get_path("stdlib"), "outer.py"),
    ],
)
def test_a_warning_prefers_the_users_line_and_then_a_packages(outer, inner, blamed):
    names = {}
    exec(compile("def g(x): y = x * 2; y.data_ptr(); return y", f"{inner}/inner.py", "exec"), names)
    exec(compile("def f(x): return g(x)", f"{outer}/outer.py", "exec"), names)
    f = compiled(names["f"], fullgraph=False)
    with pytest.warns(stoker.EagerWarning, match=blamed):
        for _ in range(8):
            f(ones())


def test_what_only_a_first_call_does_is_forgiven():
    box = Box(table=None)

    def f(x):
        import colorsys  # noqa: F401

        warnings.warn("only once", stacklevel=1)
        if box.table is None:
            print(end="")
            box.table = torch.arange(3.0)
        return x + box.table

    with pytest.warns(UserWarning, match="only once"):
        same(warmed(compiled(f), ones()), torch.tensor([1.0, 2, 3]))


def test_a_cache_may_grow_with_each_new_shape():
    masks = {}

    def f(x):
        if len(x) not in masks:
            masks[len(x)] = torch.arange(len(x))
        return x * masks[len(x)]

    f = compiled(f)
    for size in range(1, 7):
        f(torch.ones(size))
    same(warmed(f, torch.ones(2)), torch.tensor([0.0, 1]))


def test_a_change_that_is_undone_is_no_effect():
    stack, model = [], nn.Dropout()

    def f(x):
        stack.append(1)
        model.eval()
        y = model(x) * len(stack)
        model.train()
        stack.pop()
        return y

    same(warmed(compiled(f), ones()), ones())
    assert model.training and not stack


def test_stores_are_replayed():
    box, table, row, cell = Box(), {"old": 1}, [None], None

    def f(x):
        global LATEST
        nonlocal cell
        box.outputs, box.mode = {"sum": x.sum()}, "seen"
        table["double"] = row[0] = LATEST = cell = x * 2
        Box.shared = x + 1

    f = compiled(f)
    warmed(f, ones())
    box.mode = "reset"
    with replayed(f):
        f(ones() * 2)
    same(box.outputs, {"sum": torch.tensor(6.0)})
    same(Box.shared, ones() * 3)
    same(cell, ones() * 4)
    assert box.mode == "seen"
    assert table["double"] is row[0] is LATEST is cell


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.hidden = None

    def forward(self, x):
        first, second = self.hidden or (x, -x)
        self.hidden = (first.tanh() + second, x - first)
        self.mean = 0.5 * self.mean + x
        return self.mean + self.hidden[0]


def test_state_that_the_function_rebinds_is_carried_from_call_to_call():
    eager, f = Recurrent(), compiled(Recurrent())
    for step in range(12):
        if step == 9:
            eager.hidden = f.hidden = None
        x = torch.randn(3)
        same(f(x), eager(x))
    same(f.state_dict(), eager.state_dict())
    assert f.stats().replays >= 6, f.explain()


def test_a_tensor_that_is_rebound_between_calls_becomes_an_argument():
    box = Box()
    f = compiled(lambda: box.batch["x"] * 2)
    for step in range(8):
        box.batch = {"x": ones() * step}
        same(f(), ones() * step * 2)
    assert f.stats().recordings <= 3 and f.stats().replays >= 5, f.explain()


def test_changes_to_an_argument_are_replayed():
    def f(batch):
        labels = batch.pop("labels")
        batch["x"] = batch["x"] + 1
        return sum(batch.values()) * labels

    f = compiled(f)
    for step in range(WARM):
        batch = {"x": ones() * step, "labels": ones() * 2}
        same(f(batch), ones() * (step + 1) * 2)
        same(batch, {"x": ones() * (step + 1)})
    assert f.stats().replays >= 3, f.explain()


def test_a_hook_on_an_intermediate_is_part_of_the_step():
    def f(x):
        x = x.detach().requires_grad_()
        hidden = x * 2
        hidden.register_hook(lambda grad: grad * 5)
        return torch.autograd.grad(hidden.sum(), x)[0]

    same(warmed(compiled(f), ones()), ones() * 10)


def test_the_kernel_of_a_custom_op_may_do_anything():
    calls = []

    @torch.library.custom_op("stoker_effects::through_numpy", mutates_args=())
    def through_numpy(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return torch.from_numpy(np.cumsum(x.numpy()))

    same(warmed(compiled(lambda x: through_numpy(x) * 2), ones()), torch.tensor([2.0, 4, 6]))
    assert len(calls) == WARM


def test_tolist_becomes_a_check():
    f = compiled(lambda x, sizes: x.split(sizes.tolist())[0].clone())
    same(warmed(f, ones(), torch.tensor([1, 2])), torch.ones(1))
    same(f(ones(), torch.tensor([2, 1])), torch.ones(2))


def test_deferred_work_runs_after_each_call_on_its_values():
    log = []

    def f(x):
        total = x.sum()
        stoker.defer(log.append, total.item())
        stoker.defer(lambda scale: log.append(total.item() * scale), scale=10)
        return x + 1

    f = compiled(f)
    for step in range(6):
        f(ones() * step)
    assert log == [value for step in range(6) for value in (3.0 * step, 30.0 * step)]
    assert f.stats().replays == 4


def test_deferred_work_runs_after_an_eager_call_and_after_an_error():
    log = []

    def f(x):
        stoker.defer(log.append, "deferred")
        with LOCK:
            log.append("body")
        return x[len(log) // 6]

    f = compiled(f, fullgraph=False)
    with (
        pytest.warns(stoker.EagerWarning, match="`LOCK`"),
        pytest.raises(IndexError, match="index 3 is out of bounds"),
    ):
        for _ in range(20):
            f(ones())
    assert log == ["body", "deferred"] * 10


def test_defer_outside_a_compiled_function_calls_at_once():
    log = []
    stoker.defer(log.append, 1)
    assert log == [1]
    with pytest.raises(TypeError, match="not 3"):
        stoker.defer(3)


def scheduled(wrap, make_scheduler, read_rate=False):
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = make_scheduler(optimizer)

    def step(x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
        scheduler.step()
        return scheduler.get_last_lr() if read_rate else None

    step = wrap(step)
    results = [step(torch.randn(3)) for _ in range(10)]
    return step, (results, model.state_dict(), scheduler.get_last_lr(), scheduler.last_epoch)


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20),
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + n)),
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4),
    ],
)
def test_a_scheduler_may_be_stepped_inside_the_step(make_scheduler):
    step, actual = scheduled(compiled, make_scheduler)
    same(actual, scheduled(lambda f: f, make_scheduler)[1])
    assert step.stats().replays >= 7, step.explain()


def test_a_step_that_reads_its_scheduler_stays_right():
    make = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=6)
    step, actual = scheduled(compiled, make, read_rate=True)
    same(actual, scheduled(lambda f: f, make, read_rate=True)[1])
    assert step.stats().replays > 0, step.explain()


def test_the_cells_of_a_comprehension_end_with_the_call():
    def f(x):
        # A replay could not make an iterator, were it taken to be left in a lasting cell.
        readers = [lambda: next(rows) for rows in (iter([x]), iter([x * 2]))]
        return readers[0]()

    same(warmed(compiled(f), ones()), ones() * 2)
