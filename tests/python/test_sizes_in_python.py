"""Sizes that vary are plain ints to Python code, and one program serves them all."""

import copy
import functools
import itertools
import math
import operator
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from replaying import compiled
from taping import assert_equal, each, frozen
from torch.utils.checkpoint import checkpoint

import stoker

# Python shares the ints up to 256.
RECORDED = (8, 14, 260, 20, 26, 32)
UNSEEN = (38, 302, 44)


def rows(count):
    return (torch.randn(count, 4),)


def assert_serves(make, arguments=rows, recorded=RECORDED, unseen=UNSEEN, run=None):
    """`make` gives a function. With `unseen` sizes, it has to be replayed."""
    ours, eager = compiled(make(), fullgraph=bool(unseen)), make()
    run = run or (lambda function, *args: function(*args))
    for count in (*recorded, *unseen):
        before, args = ours.stats(), arguments(count)
        actual, expected = run(ours, *copy.deepcopy(args)), run(eager, *args)
        assert_equal(frozen(actual), frozen(expected), f"{count} rows\n{ours.explain()}")
        if count in unseen:
            after = ours.stats()
            assert after.recordings == before.recordings, ours.explain()
            assert after.replays > before.replays, ours.explain()
    return ours


def unpacked(x):
    count, width = x.shape
    *leading, last = x[None].shape
    first, *middle, _ = x[None].shape
    return x.view(width, count), leading, last, first, middle


def edited(x):
    shape = list(x.shape)
    shape[1] = 2
    shape.insert(0, shape.pop())
    shape += [1]
    shape.extend((2,))
    shape.reverse()
    return x.reshape(shape), shape.copy()


def assigned(x):
    y = x.new_zeros(len(x) + 3, 4)
    y[: len(x)] = x
    y[len(x) :, 1] = 2
    y[len(x) - 1] = 3
    return y


def halves(x):
    first, second = x.split([len(x) // 2, len(x) - len(x) // 2])
    return first.sum(0), second


def multiples(number, *, times):
    for factor in times:
        yield number * factor


def compared(x):
    y = x * 2
    assert x.shape == y.shape and x.size() != (4,) and list(x.shape) != [len(y), 5]
    assert 0 not in x.shape and len(x) not in (0, 1) and x.numel() and x.shape[0] > 0
    return F.mse_loss(x, y)


FOLLOWED = {
    "read": lambda x: (len(x), x.shape, x.size(), x.size(-2), x.numel(), torch.numel(x)),
    "strides": lambda x: (x.T.contiguous().stride(), x.T.contiguous().stride(0)),
    "unused": lambda x: x * x.shape[1] * x.dim() * hasattr(x, "shape"),
    "classes": lambda x: (type(len(x)) is int, isinstance(x.shape, torch.Size)),
    "arithmetic": lambda x: (len(x) * 3 - 1, -len(x) // 4, len(x) % 5, len(x) ** 2, 999 // len(x)),
    "functions": lambda x: (divmod(len(x), 3), max(len(x), 2), abs(-len(x)), math.floor(len(x))),
    "floats": lambda x: (x * len(x) ** -0.5, len(x) / 3, math.log(len(x))),
    "text": lambda x: (f"{len(x)} rows of {x.shape}", str(x.shape[:1])),
    "scalars": lambda x: (x / len(x), len(x) - x, x.long() % len(x), x.clamp(max=len(x))),
    "view": lambda x: (x.view(len(x) * 2, 2), x.reshape((2, x.shape[0], 2)), x.view(-1, len(x))),
    "factories": lambda x: (torch.zeros(x.shape), x.new_ones(len(x), 2), torch.eye(len(x))),
    "keywords": lambda x: (
        torch.full(size=(len(x),), fill_value=len(x)),
        x.narrow(0, 1, length=len(x) - 2),
    ),
    "arange": lambda x: (torch.arange(len(x)), torch.arange(1, len(x) + 1, dtype=x.dtype)),
    "mask": lambda x: (x @ x.T).masked_fill(torch.ones(len(x), len(x)).triu(1).bool(), 0),
    "subscripts": lambda x: (
        x[: len(x) // 2],
        x[1 : len(x) - 1, :2],
        x[len(x) - 1],
        x[len(x) // 2, 1],
    ),
    "padding": lambda x: F.pad(x, (0, 0, 0, len(x))),
    "concatenated": lambda x: (x.view(x.shape[:-1] + (2, 2)), x.view((1,) + x.shape)),
    "starred": lambda x: (x.view(*x.shape[:-1], 2, 2), x.expand((3, *x.shape))),
    "repeated": lambda x: x.new_zeros(x.shape[:1] * 2),
    "products": lambda x: (x.view(x.shape.numel()), x.view(math.prod(x.shape)), sum(x.shape)),
    "iterated": lambda x: x.new_ones(
        [a + b for a, b in zip(x.shape, reversed(x.shape), strict=True)][:1]
    ),
    "generated": lambda x: x.new_ones(torch.Size(n + i for i, n in enumerate(x.shape))),
    "operator": lambda x: operator.getitem(x, slice(operator.floordiv(len(x), 2))),
    "rounded": lambda x: (x[: int(len(x) * 0.75)], x[: math.ceil(len(x) / 3)]),
    "NumPy": lambda x: x * torch.as_tensor(np.arange(len(x)) * 2)[:, None],
    "tensor": lambda x: torch.tensor(x.shape),
    "mapped": lambda x: x.view(functools.reduce(operator.mul, map(operator.index, x.shape))),
    "weighted": lambda x: F.binary_cross_entropy(x.sigmoid(), x.sigmoid(), x[:, :1].abs()),
    "extended": lambda x: x.view(operator.iadd(x.shape[:1], (2, 2))),
    "distribution": lambda x: torch.distributions.MultivariateNormal(x, torch.eye(4)).log_prob(x),
    "generator": lambda x: x.new_ones(tuple(multiples(len(x), times=(1, 2)))),
    "dictionary": lambda x: x.new_ones(tuple(dict({"rows": len(x)}.copy()).values())),
    "unpacked": unpacked,
    "edited": edited,
    "assigned": assigned,
    "halves": halves,
    "compared": compared,
}


@each(FOLLOWED)
def test_one_program_serves_all_sizes(case):
    assert_serves(lambda: case)


PINNED = {
    "range": lambda x: sum(x[i] * i for i in range(len(x) % 7 + 1)),
    "rows": lambda x: len([*x]),
    "hash": lambda x: {x.shape: 1}.get((14, 4)),
    "sorted": lambda x: sorted(x.shape),
    "bytes": lambda x: x.nbytes,
    "getter": operator.attrgetter("shape", "dtype"),
    "op": lambda x: torch.ops.aten.sym_size(x, 0),
    "axis": lambda x: x.sum(len(x) // 2 % 2),
    "array": lambda x: x * x.numpy().shape[0],
    "partial": lambda x: functools.partial(torch.ones, len(x))(),
}


@each(PINNED)
def test_what_is_not_followed_is_never_stale(case):
    assert_serves(lambda: lambda x: case(x), recorded=(8, 14, 20, 26, 26, 26, 32, 14), unseen=())


def test_a_cache_that_is_keyed_by_a_size_is_replayed_once_sizes_recur():
    ramp = functools.cache(torch.arange)
    step = compiled(lambda x: x * ramp(len(x))[:, None], fullgraph=False)
    for count in (*RECORDED, *[8] * 80):
        torch.testing.assert_close(step(x := torch.randn(count, 4)), x * ramp(count)[:, None])
    assert step.stats().replays > 0, step.explain()


def test_powers_of_a_size_do_not_wrap():
    ours = assert_serves(lambda: lambda x: (x * 2, len(x) ** 4), unseen=(38, 302))
    assert ours(*rows(60000))[1] == 60000**4


@pytest.mark.parametrize("scale", [lambda n: n * 10**7 + 1, lambda n: n**4 * n**2])
def test_spot_checks_pass_when_an_int_grows_large(monkeypatch, scale):
    monkeypatch.setenv("STOKER_CHECK", "1")
    step = compiled(lambda x: x * scale(len(x)))
    for count in (8, 14, 20, 26, 32, 38, 200, 302):
        assert step(torch.ones(count)).equal(torch.ones(count) * scale(count))
    assert step.stats().replays > 0


def test_spot_checks_pass_when_a_step_towards_a_size_is_below_two(monkeypatch):
    monkeypatch.setenv("STOKER_CHECK", "1")
    step = compiled(lambda n: torch.ones(n // 10 + 3))
    for n in (21, 33, 47, 59, 65, 72, 12, 5):
        assert step(n).shape == (n // 10 + 3,)
    assert step.stats().replays > 0


def test_a_size_is_not_taken_for_a_constant_that_equals_it():
    def step(x):
        return x.shape[1], x.shape[0], 4, x.new_ones(4, x.shape[0])

    assert_serves(lambda: step, recorded=(8, 14, 4, 4, 20, 26, 32))


def test_a_branch_on_a_size_has_a_program_for_each_side():
    step = assert_serves(
        lambda: lambda x: x * 2 if len(x) > 100 else x[: min(len(x), 500) - 1],
        recorded=(*RECORDED, 200, 210, 220),
    )
    assert step.stats().eager_calls == 0


def test_sizes_are_stored_and_appended():
    def make():
        state, seen = types.SimpleNamespace(total=0, shape=None), []

        def step(x):
            state.total += len(x)
            state.shape = x.shape
            seen.append(len(x))
            return x * 2, state.total, len(seen)

        step.look = lambda: (vars(state), seen)
        return step

    def run(step, x):
        return step(x), getattr(step, "__wrapped__", step).look()

    assert_serves(make, run=run)


def routed(x, count):
    experts = (torch.arange(len(x)) * 2 % 5).clamp(max=2)
    parts = x.repeat(3, 1).split(torch.bincount(experts.repeat(3), minlength=3).tolist())
    return [part.mean(0) for part in parts]


FROM_VALUES = {
    "split": routed,
    "mask": lambda x, n: (len(kept := x[x[:, 0] > -9]), kept.shape, kept.sum() / len(kept) ** 0.5),
    "maximum": lambda x, n: x.new_ones(int(torch.arange(len(x)).max()) + 1),
    "argument": lambda x, n: (torch.arange(n), x.new_ones(2, n), torch.arange(999)[n : n + 3]),
    "shared": lambda x, n: x.view(n, 2, 2),
}


@each(FROM_VALUES)
def test_other_ints_become_sizes(case):
    assert_serves(lambda: case, lambda count: (*rows(count), count))


CARRIERS = {
    "dictionary": (lambda x: {"x": x}, lambda batch: batch["x"]),
    "attribute": (lambda x: types.SimpleNamespace(x=x), lambda batch: batch.x),
    "array": (lambda x: x.numpy(), torch.from_numpy),
}


@each(CARRIERS)
def test_tensors_that_are_no_arguments_vary_too(case):
    wrap, unwrap = case

    def step(batch):
        x = unwrap(batch)
        return x.view(len(x), 2, 2).sum(0) / len(x)

    assert_serves(lambda: step, lambda count: (wrap(*rows(count)),))


def test_the_result_of_a_host_call_varies_too():
    def make():
        batches = (torch.ones(count, 4) for count in itertools.count(5))
        return lambda: (x := next(batches)).view(2 * len(x), 2)

    assert_serves(make, lambda count: ())


class Flatten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.shape, ctx.count = x.shape, count
        return x.reshape(-1) / count

    @staticmethod
    def backward(ctx, gradient):
        assert type(ctx.count) is int and type(gradient.shape[0]) is int
        return gradient.view(ctx.shape) * ctx.count**-0.5 / len(gradient), None


def leaf(count):
    return (torch.randn(count, 4, requires_grad=True),)


def hooked(x):
    count, y = len(x), x * 2
    y.register_hook(lambda gradient: gradient / count)
    return y


def differentiate(function, x):
    y = function(x)
    return y, torch.autograd.grad(y.square().sum(), x)


BACKWARDS = {"function": lambda x: Flatten.apply(x * 2, len(x)), "hook": hooked}


@each(BACKWARDS)
def test_a_backward_pass_in_the_step_has_its_sizes(case):
    assert_serves(lambda: lambda x: differentiate(case, x)[1], leaf)


@each(BACKWARDS)
def test_the_backward_pass_of_a_compiled_forward_inherits_its_sizes(case):
    assert_serves(lambda: case, leaf, run=differentiate)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_given_gradients_pin_nothing(reentrant):
    if not reentrant and hasattr(torch.utils.checkpoint, "_NoopSaveInputs"):
        pytest.skip("this torch hands a checkpoint's arguments to native code")

    def step(x):
        y = checkpoint(lambda x, n: x.sin().view(n, 2, 2), x, len(x), use_reentrant=reentrant)
        y.backward(y.detach())
        return x.grad

    assert_serves(lambda: step, leaf)


def test_an_int_that_has_become_a_size_is_inherited_too():
    def forward(x):
        count = int(torch.arange(len(x)).max()) + 1
        return Flatten.apply(x.reshape([count, 4]) * 2, count)

    assert_serves(lambda: forward, leaf, run=differentiate)


def test_a_rerun_makes_its_own_arrays_of_sizes():
    def forward(x):
        weights = torch.as_tensor(np.arange(len(x)) * 2.0).float()
        return (x * weights[:, None] * np.random.rand() * len(x) ** -0.5).sin()

    def run(function, x):
        np.random.seed(len(x))
        y = function(x)
        (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=len(x) == 50)
        return y, gradient

    assert_serves(lambda: forward, leaf, recorded=(*RECORDED, 38, 50), unseen=(44,), run=run)


def test_modes_and_subclasses_are_given_plain_ints():
    kinds = set()

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.view:
                kinds.add(type(args[1]))
            return function(*args, **(kwargs or {}))

    def step(x):
        count = len(x)
        with Spy():
            return x.view(count, 2, 2), x.shape

    assert_serves(lambda: step, unseen=())
    assert kinds == {int}


def test_a_default_device_pins_nothing():
    def step(x):
        with torch.device("cpu"):
            return torch.arange(x.shape[0])[:, None] * x.view(len(x), 4)[: x.size(0) - 1].sum()

    assert_serves(lambda: step)


def test_enable_serves_a_step_whose_sizes_never_recur():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(8)))

    def step(x):
        model.zero_grad()
        (model(x).view(2 * len(x), 2).sum() / len(x)).backward()

    stoker.enable(backend="reference")
    before = stoker.stats()
    for count in range(10, 40):
        step(*rows(count))
    after = stoker.stats()
    assert after.replays - before.replays >= 22 and after.recordings - before.recordings <= 4


def dynamos(x, count):
    y = x.view(x.shape[0] * 2, 2)[: len(x)] / len(x) ** 0.5
    return F.mse_loss(y, x[:, :2]) + torch.arange(count).sum(), y.shape[0] + 1


@pytest.mark.parametrize("way", ["dynamic", "marked", "automatic"])
def test_a_symbolic_graph_from_dynamo_is_recorded_once(way):
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": "reference"}
    ours = torch.compile(
        dynamos, backend="stoker", dynamic=way == "dynamic" or None, options=options
    )
    for call, count in enumerate((8, 14, 20, 260, 33)):
        before, (x,) = stoker.stats(), leaf(count)
        if way == "marked":
            torch._dynamo.mark_dynamic(x, 0)
        number = 5 if way == "marked" else count + 3
        actual, expected = ours(x, number), dynamos(x, number)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, x) for y, _ in (actual, expected)))
        if call > (way == "automatic"):
            assert stoker.stats().recordings == before.recordings
            assert stoker.stats().replays > before.replays
