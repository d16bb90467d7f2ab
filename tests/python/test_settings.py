"""A replay sees changes to torch itself: its settings, its functions and its caches."""

import contextlib
import fnmatch
import functools
import inspect
import statistics
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from replaying import compiled, ones, replayed, same, warmed
from torch.autograd import Function, grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from twins import assert_same, leaf, snapshot, twins

import stoker


@contextlib.contextmanager
def switched(setter, on=True, off=False):
    setter(on)
    try:
        yield
    finally:
        setter(off)


@contextlib.contextmanager
def disabled_torch_function():
    with torch._C.DisableTorchFunctionSubclass():
        yield


@contextlib.contextmanager
def assigned(function, name, value):
    with switched(functools.partial(setattr, function, name), value, getattr(function, name)):
        yield


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            return result * 2 if function is torch.sin else result


def attention(x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x, x, x)


def optimizer_step():
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.0)

    def step():
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return weight.grad is None

    return step


HALVES = torch.linspace(-9, 9, 256).view(1, 2, 8, 16).bfloat16()
TINY = 1e-310

CHANGES = {
    "defaults": (
        lambda: F.leaky_relu(-ones()),
        assigned(F.leaky_relu, "__defaults__", (0.5, False)),
    ),
    "defaults of an optimizer": (
        optimizer_step(),
        assigned(inspect.unwrap(torch.optim.Optimizer.zero_grad), "__defaults__", (False,)),
    ),
    "keyword defaults": (
        lambda: ones() * statistics.quantiles([1.0, 2.0, 9.0])[0],
        mock.patch.dict(statistics.quantiles.__kwdefaults__, n=2),
    ),
    "code": (lambda: F.relu(-ones()), assigned(F.relu, "__code__", (lambda x, y: x * 3).__code__)),
    "denormals": (
        lambda: ones() * (TINY * 2 > 0),
        switched(torch.set_flush_denormal),
    ),
    "half precision in attention": (
        lambda: attention(HALVES).float(),
        switched(torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp),
    ),
    "default dtype": (
        lambda: torch.arange(3) / 3,
        switched(torch.set_default_dtype, torch.float64, torch.float32),
    ),
    "__torch_function__": (
        functools.partial(lambda x: torch.sin(x), ones().as_subclass(Doubling)),
        disabled_torch_function(),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_replay_sees(name):
    function, change = CHANGES[name]
    f = compiled(function)
    before = snapshot(warmed(f))
    with change:
        actual, expected = snapshot([f() for _ in range(5)]), snapshot(function())
        warmed(f)
    assert_same(actual, 5 * expected)
    with pytest.raises(AssertionError):
        assert_same(before, expected)


def test_a_precision_raised_inside_runs_eagerly():
    def exact(x):
        before = torch.get_float32_matmul_precision()
        with switched(torch.set_float32_matmul_precision, "highest", before):
            return x @ x

    f = compiled(exact)
    warmed(f, ones())
    with (
        switched(torch.set_float32_matmul_precision, "medium", "highest"),
        pytest.raises(stoker.Unsupported, match="raises the precision of float32 products"),
    ):
        warmed(f, ones())


def test_a_cache_of_the_standard_library():
    f = compiled(lambda x: x * fnmatch.fnmatchcase("weight", "w*"))
    same(warmed(f, ones()), ones())
    with replayed(f):
        fnmatch.fnmatchcase("bias", "b*")
        f(ones())
    with mock.patch.object(fnmatch, "translate", lambda pattern: "never"):
        fnmatch._compile_pattern.cache_clear()
        same(f(ones()), torch.zeros(3))
    fnmatch._compile_pattern.cache_clear()


@twins(backend="reference")
def test_a_rerun_has_the_settings_of_its_call(compile):
    """Flash attention has no second derivative."""
    f = compile(lambda x: F.scaled_dot_product_attention(x, x, x) * torch.ones(()))
    for i in range(8):
        x = leaf(1, 2, 4, 8)
        with sdpa_kernel(SDPBackend.MATH):
            y = f(x)
        (first,) = grad(y.sum(), x, create_graph=i > 5)
        yield grad(first.square().sum(), x) if i > 5 else first
        yield torch.backends.cuda.flash_sdp_enabled()


@twins(backend="reference")
def test_a_backward_pass_has_the_settings_of_its_own_time(compile):
    class Rounds(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (torch.ones(()) + 1e-10 > 1)

    f = compile(lambda x: Rounds.apply(x).sum())
    for i in range(12):
        y = f(x := leaf(3))
        with switched(torch.set_default_dtype, torch.double if i > 6 else torch.float, torch.float):
            yield grad(y, x)
