"""What users see of the CPU backend. Its results are also tested in tests/cpp/cpu."""

import math

import pytest
import torch
import torch.nn.functional as F
from replaying import replay_of

import stoker


def test_stages_appear_in_the_profiler():
    step = stoker.compile(lambda x: x.exp().sum(1), fullgraph=True)
    x = torch.randn(8, 40)
    for _ in range(3):
        step(x)
    replays = step.stats().replays
    with torch.profiler.profile() as profile:
        result = step(x)
    assert step.stats().replays == replays + 1
    assert "stoker::exp_sum" in [event.name for event in profile.events()]
    torch.testing.assert_close(result, x.exp().sum(1))


def gradient(function):
    def of(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x)[0]

    return of


def soft_margin(x):
    return F.soft_margin_loss(x, torch.ones_like(x), reduction="none")


@pytest.mark.parametrize(
    ("function", "limit", "low", "high", "dtype"),
    [
        (torch.tanh, 1, 8, 9.01, torch.float32),
        (torch.tanh, -1, -19.06, -18, torch.float64),
        (gradient(torch.tanh), 0, 8, 9.01, torch.float32),
        (torch.erf, 1, 3.8, 3.927, torch.float32),
        (torch.special.ndtr, 0, -5.553, -5, torch.float32),
        (torch.sigmoid, 1, 16, 18, torch.float32),
        (torch.sigmoid, 0, -90, -87, torch.float32),
        (torch.sigmoid, 0, -90, -87, torch.bfloat16),
        (torch.sigmoid, 0, -711, -708, torch.float64),
        (F.silu, 0, -90, -87, torch.float32),
        (torch.cosh, 1, 3.5e-4, 5e-4, torch.float32),
        (gradient(F.softplus), 0, -103, -87, torch.float32),
        (gradient(F.logsigmoid), 0, 708, 744, torch.float64),
        (gradient(F.logsigmoid), 1, -17.3, -16, torch.float32),
        (gradient(soft_margin), 0, 87, 103, torch.float32),
    ],
)
def test_a_function_reaches_its_limit_no_sooner_than_eagers(function, limit, low, high, dtype):
    x = torch.linspace(low, high, 1024, dtype=dtype)
    actual, expected = replay_of(function, x), function(x)
    assert not x[(actual == limit) & (expected != limit)].tolist()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_sines_near_their_peaks_are_correctly_rounded(function):
    """One above 1 would make `acos` NaN."""
    x = torch.arange(-4, 5)[:, None] * (math.pi / 2) + torch.linspace(-1e-3, 1e-3, 200)
    actual, exact = replay_of(function, x), function(x.double()).float()
    assert actual.abs().max() == 1
    assert torch.equal(actual.abs() == 1, exact.abs() == 1)


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: x.mean(1), (2, 100_001, 4)),
        (lambda x: x.exp().sum((1, 3)), (2, 700, 2, 90, 5)),
        (lambda x: (x.sum(0), x.sum(1)), (600, 700, 4)),
        (lambda x: x * (x * torch.arange(len(x[0]))[:, None]).sum(1, True), (8, 9001, 5)),
    ],
)
def test_long_columns_are_summed_accurately(function, sizes):
    x = 0.1 + torch.rand(sizes) * 1e-4
    exact = function(x.double())
    torch.testing.assert_close(replay_of(function, x), exact, rtol=3e-6, atol=0, check_dtype=False)
