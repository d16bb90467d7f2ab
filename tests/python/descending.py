"""For tests that run one program in eager and again under descent, and compare what each saw."""

import contextlib
import dataclasses
import random
import threading
import traceback
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from twins import describe

import stoker

# Enough for descent to try a few levels in turn, and to replay the one that it settles on.
STEPS = 24
COUNTERS = ("recordings", "replays", "inner_replays")
# A function that runs ops and takes this lock cannot be replayed whole.
LOCK = threading.RLock()


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first, self.norm = nn.Linear(4, width), nn.LayerNorm(width)
        self.drop, self.last = nn.Dropout(0.25), nn.Linear(width, 2)

    def forward(self, x):
        return self.last(self.drop(self.norm(self.first(x)).tanh()))


def make(model=None):
    model = model or Net()
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def batch(rows=6):
    return torch.randn(rows, 4), torch.randn(rows, 2)


def train(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


def state(model):
    """It runs no ops, so its replays cannot be taken for those of the step."""
    return [(each, each.grad) for each in (*model.parameters(), *model.buffers())]


def failure(action, *args):
    """The exception and its whole traceback, but for stoker's own frames."""
    with pytest.raises(Exception) as caught:
        action(*args)
    frames = traceback.extract_tb(caught.tb)
    lines = [(frame.name, frame.lineno) for frame in frames if frame.filename != __file__]
    return caught.type.__name__, str(caught.value), lines


@contextlib.contextmanager
def counted():
    """What the block adds to the process's counters."""
    counts, before = Counts(), stoker.stats()
    yield counts
    for name in COUNTERS:
        setattr(counts, name, getattr(stoker.stats(), name) - getattr(before, name))


@dataclasses.dataclass
class Counts:
    recordings: int = 0
    replays: int = 0
    inner_replays: int = 0


@dataclasses.dataclass
class Run:
    counts: Counts
    seen: list
    warned: list
    eager_warnings: list
    explanation: str = ""


def observe(scenario, serve):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    # Kept out, or descent would find work in it.
    look = stoker.disable(lambda values: [describe(each) for each in tree_leaves(values)])
    with warnings.catch_warnings(record=True) as caught, counted() as counts:
        warnings.simplefilter("always")
        seen = [each for values in scenario(serve) for each in look(values)]
    seen += look((torch.get_rng_state(), np.random.rand(), random.random()))
    seen += look((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
    ours = [str(each.message) for each in caught if each.category is stoker.EagerWarning]
    others = [
        (each.category, str(each.message), each.filename, each.lineno)
        for each in caught
        if each.category not in (stoker.EagerWarning, ResourceWarning, DeprecationWarning)
    ]
    return Run(counts, seen, others, ours)


def obstruct():
    """Keeps its callers from being replayed whole. With no op it would become a host call."""
    with LOCK:
        torch.zeros(())


def refused(function):
    def locking(*args, **kwargs):
        with LOCK:
            pass
        return function(*args, **kwargs)

    return locking


def matches_eager(scenario, way, *, replays=True, backend="reference"):
    """Compares what the generator `scenario(serve)` yields. It passes its step through `serve`.

    The way is "compile", "refused" to compile a function that takes a lock first, or "enable".
    """
    functions = []

    def serve(function):
        if way == "enable":
            return function
        function = refused(function) if way == "refused" else function
        functions.append(stoker.compile(function, backend=backend))
        return functions[-1]

    expected = observe(scenario, lambda function: function)
    if way == "enable":
        stoker.enable(backend=backend)
    actual = observe(scenario, serve)
    stoker.disable()
    explained = [stoker] if way == "enable" else functions
    actual.explanation = "".join(each.explain() for each in explained)

    for (value, facts), (wanted, wanted_facts) in zip(actual.seen, expected.seen, strict=True):
        assert facts == wanted_facts
        if isinstance(wanted, torch.Tensor):
            torch.testing.assert_close(value, wanted)
        elif isinstance(wanted, float):
            torch.testing.assert_close(torch.tensor(value), torch.tensor(wanted))
        else:
            assert value == wanted
    assert actual.warned == expected.warned
    assert len(actual.eager_warnings) <= len(functions), actual.eager_warnings
    assert "fault in stoker" not in actual.explanation
    if replays is not None:
        assert (actual.counts.inner_replays > 0) == replays, actual.explanation
    return actual


def under(*ways, **options):
    """Makes a test of a scenario, for each of these ways."""

    def decorate(scenario):
        @pytest.mark.parametrize("way", ways)
        def test(way):
            matches_eager(scenario, way, **options)

        test.__name__ = scenario.__name__
        return test

    return decorate
