"""The ops that send tokens to experts and messages to nodes choose exactly what eager's do."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from replaying import compiled, replayed, warmed

import stoker

SPECIAL = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 2.0])


def calls_in(function):
    return set(re.findall(r"call [^\n@]*?aten::(\w+)", str(function.graph())))


def with_ties(*shape, dtype=torch.float32):
    if dtype.is_floating_point:
        return SPECIAL.to(dtype)[torch.randint(len(SPECIAL), shape)]
    return torch.randint(-1, 3, shape).to(dtype)


def assert_identical(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        assert (found.dtype, found.stride()) == (wanted.dtype, wanted.stride())
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(found.signbit(), wanted.signbit())


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
)
def test_short_sorts_are_generated_and_keep_ties_in_order(dtype):
    def f(x):
        return (
            *x.sort(stable=True),
            *x.sort(dim=1, descending=True, stable=True),
            x.transpose(0, 2).argsort(dim=2, stable=True),
        )

    step = stoker.compile(f, fullgraph=True)
    warmed(step, with_ties(3, 7, 64, dtype=dtype))
    x = with_ties(3, 7, 64, dtype=dtype)
    with replayed(step):
        assert_identical(step(x), f(x))
    assert not calls_in(step)


@pytest.mark.parametrize("length", [1, 2, 3, 8, 16, 17, 64, 65])
def test_ties_fall_as_in_eager_where_no_order_is_promised(length):
    def f(x):
        k = min(2, length)
        return *x.sort(), *x.sort(descending=True), *x.topk(k), *x.kthvalue(k)

    step = compiled(f)
    warmed(step, torch.randn(200, length))
    x = with_ties(200, length)
    with replayed(step):
        assert_identical(step(x), f(x))


def test_a_long_sort_is_left_to_aten():
    step = compiled(lambda x: x.sort(stable=True))
    warmed(step, torch.randn(2, 65))
    assert calls_in(step) == {"sort"}


def test_a_sort_takes_any_number_of_rows():
    def f(x):
        return x.sort(stable=True, descending=True)

    step = stoker.compile(f, fullgraph=True)
    for rows in range(20, 30):
        step(with_ties(rows, 8))
    x = with_ties(77, 8)
    with replayed(step):
        assert_identical(step(x), f(x))
    assert not calls_in(step)


@pytest.mark.parametrize("include_self", [True, False])
def test_a_scattered_mean_of_integers_rounds_down(include_self):
    def f(base, index, x):
        return base.scatter_reduce(0, index, x, "mean", include_self=include_self)

    arguments = torch.randint(-9, 9, (30,)), torch.randint(25, (60,)), torch.randint(-9, 9, (60,))
    step = stoker.compile(f, fullgraph=True)
    assert torch.equal(warmed(step, *arguments), f(*arguments))
    assert not calls_in(step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
def test_scattered_extremes_keep_the_first_of_equal_values(dtype):
    def f(base, index, x):
        return [
            base.scatter_reduce(0, index, x, reduction, include_self=include_self)
            for reduction in ("amax", "amin")
            for include_self in (True, False)
        ]

    torch.manual_seed(0)
    base, x = with_ties(400, dtype=dtype), with_ties(600, dtype=dtype)
    arguments = base, torch.randint(400, (600,)), x
    step = stoker.compile(f, fullgraph=True)
    for found, wanted in zip(warmed(step, *arguments), f(*arguments), strict=True):
        # Which NaN comes out is not promised.
        assert torch.equal(found.isnan(), wanted.isnan())
        assert_identical([found.nan_to_num()], [wanted.nan_to_num()])


def with_capacity(x):
    weight, choice = x.softmax(1).sort(dim=1, descending=True, stable=True)
    chosen = F.one_hot(choice[:, :2], 8).flatten(0, 1)
    fits = (chosen.cumsum(0) * chosen).sum(1) <= 6
    sent = (weight[:, :2].flatten() * fits)[:, None] * x.repeat_interleave(2, 0)
    return x.new_zeros(8, 8).index_add(0, choice[:, :2].flatten(), sent, alpha=0.5)


def over_neighbours(x):
    index = x.argmax(1, keepdim=True).expand_as(x)

    def pooled(values, reduction):
        return x.new_zeros(8, 8).scatter_reduce(0, index, values, reduction, include_self=False)

    score = (x - pooled(x.detach(), "amax").gather(0, index)).exp()
    attention = score / pooled(score, "sum").gather(0, index)
    return pooled(attention * x, "mean") + pooled(x, "amax") * pooled(x, "amin")


@pytest.mark.parametrize("route", [with_capacity, over_neighbours])
def test_routing_and_its_gradient_need_no_call(route):
    def f(x):
        y = route(x)
        return y.detach(), *torch.autograd.grad(y.square().sum(), x)

    torch.manual_seed(0)
    x = torch.randn(32, 8, requires_grad=True)
    step = compiled(f)
    torch.testing.assert_close(warmed(step, x), f(x))
    assert not calls_in(step)
