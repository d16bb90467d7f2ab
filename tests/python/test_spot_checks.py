"""Spot checks and STOKER_CHECK=1 catch what the guards miss, and nothing else."""

import copy
import inspect
import types
import warnings

import pytest
import torch
from replaying import compiled, ones, same, warmed
from torch import nn

import stoker

# No program's first spot check comes later than this.
LATEST = 10_010


def unguarded(value):
    """A setting with its guard switched off: the tracer does not follow `linecache`'s code."""
    names = {"__name__": "linecache", "value": value}
    return eval("lambda: value", names), lambda value: names.update(value=value)


def until_checked(f, call):
    """Returns the result of the next call that is a spot check."""
    before = f.stats().spot_checks
    for _ in range(4 * LATEST):
        result = call()
        if f.stats().spot_checks > before:
            return result
    pytest.fail(f.explain())


def test_a_guard_that_is_switched_off_is_caught_at_its_line():
    scale, change = unguarded(2)

    def f(x):
        y = x + 1
        return y * scale(), inspect.currentframe().f_lineno

    g = compiled(f, fullgraph=False)
    _, line = warmed(g, ones())
    change(3)
    same(g(ones())[0], ones() * 4)
    with pytest.warns(stoker.EagerWarning, match="spot check.*aten::mul other values") as caught:
        same(until_checked(g, lambda: g(ones()))[0], ones() * 6)
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]

    replays = g.stats().replays
    for value in [3] * 5 + [4]:
        change(value)
        same(g(ones())[0], ones() * 2 * value)
    assert g.stats().replays == replays


STATE = types.SimpleNamespace()
STALE = {
    "now runs aten::cos in place of aten::sin": lambda x, on: x.cos() if on else x.sin(),
    "now also runs aten::neg": lambda x, on: -(x + 1) if on else x + 1,
    "no longer runs aten::neg": lambda x, on: x + 1 if on else -(x + 1),
    "a tensor literal other values": lambda x, on: x * torch.tensor([float(on)]),
    "other tensors or slices": lambda x, on: x[int(on)] + 1,
    "returns other values": lambda x, on: (x + 1, on),
    "now writes to `STATE.mode`": lambda x, on: setattr(STATE, "mode", on),
    "no longer writes to `STATE.kept`": lambda x, on: None if on else setattr(STATE, "kept", 1),
    "now defers work": lambda x, on: stoker.defer(int, on),
    "now makes .*host call": lambda x, on: print(end="") if on else None,
}


@pytest.mark.parametrize("cause", STALE)
def test_stoker_check_runs_the_real_code(cause, monkeypatch):
    monkeypatch.setenv("STOKER_CHECK", "1")
    on, change = unguarded(False)
    f = compiled(lambda x: STALE[cause](x, on()))
    warmed(f, ones())
    change(True)
    with pytest.raises(RuntimeError, match=f"STOKER_CHECK: .*{cause}"):
        for _ in range(2):
            f(ones())


def scaled_backward(scale):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * scale()

    f = compiled(lambda x: Scaled.apply(x).sum(), fullgraph=False)
    x = ones().requires_grad_()
    return f, lambda: torch.autograd.grad(f(x), x)[0]


def test_the_backward_of_a_compiled_forward_is_checked_too():
    scale, change = unguarded(2)
    f, slope = scaled_backward(scale)
    same(until_checked(f, slope), ones() * 2)
    change(3)
    same(slope(), ones() * 2)
    same(until_checked(f, slope), ones() * 3)
    with pytest.warns(stoker.EagerWarning, match="in its backward pass it now gives aten::mul"):
        same(slope(), ones() * 3)


def test_stoker_check_raises_in_a_stale_backward_pass(monkeypatch):
    monkeypatch.setenv("STOKER_CHECK", "1")
    scale, change = unguarded(2)
    _, slope = scaled_backward(scale)
    for _ in range(6):
        same(slope(), ones() * 2)
    change(3)
    with pytest.raises(RuntimeError, match=r"STOKER_CHECK: .*in its backward pass"):
        slope()


def test_a_branch_that_turns_is_no_finding():
    def f(x):
        return x * 2 if x.sum() > 0 else x.exp()

    # The same calls meet their first spot check at the same place.
    def calls_before_the_check():
        g = compiled(f)
        until_checked(g, lambda: g(ones()))
        return g.stats().replays + g.stats().recordings

    g = compiled(f)
    for _ in range(calls_before_the_check()):
        g(ones())
    same(g(-ones()), (-ones()).exp())
    assert g.stats().spot_checks == 1
    before = g.stats().replays
    same(g(ones()), ones() * 2)
    assert g.stats().replays == before + 1


def test_checks_grow_rarer():
    f, x, checked_at = compiled(lambda x: x + 1), ones(), []
    for _ in range(3):
        until_checked(f, lambda: f(x))
        checked_at.append(f.stats().replays)
    assert 1000 <= checked_at[0] < 2500
    assert checked_at[1:] == [4 * checked_at[0], 16 * checked_at[0]]


def train(model, compile_):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    scheduler, log = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []

    @compile_
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        stoker.defer(log.append, loss.item())

    for _ in range(10):
        step(torch.randn(8, 4))
    return step, (log, model.state_dict(), scheduler.last_epoch, torch.rand(1))


def test_a_checked_step_does_everything_once(monkeypatch):
    monkeypatch.setenv("STOKER_CHECK", "1")
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    _, expected = train(copy.deepcopy(model), lambda f: f)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step, actual = train(model, lambda f: compiled(f, backend="cpu"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert step.stats().spot_checks >= 7, step.explain()


def test_a_hook_that_comes_and_goes_is_no_finding(monkeypatch):
    monkeypatch.setenv("STOKER_CHECK", "1")
    layer = nn.Tanh()

    def f(x):
        with layer.register_forward_hook(lambda module, inputs, output: output * 2):
            return layer(x)

    same(warmed(compiled(f), ones()), ones().tanh() * 2)
