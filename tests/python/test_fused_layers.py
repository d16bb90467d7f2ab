"""Attention that is spelled out, and a projection with its cross-entropy, become one call each."""

import ctypes
import functools
import math
import platform
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import stoker
from stoker import _C


def with_gradients(function):
    """Floats are leaves. The result is weighted, so that every gradient differs."""

    def run(*arguments):
        arguments = [x.detach().requires_grad_(x.requires_grad) for x in arguments]
        result = function(*arguments)
        weights = torch.arange(result.numel()).reshape(result.shape).to(result.dtype).cos()
        leaves = [x for x in arguments if x.requires_grad]
        return result.detach(), *(torch.autograd.grad(result, leaves, weights) if leaves else ())

    return run


def check(function, *arguments, calls, **tolerance):
    """Compares a replay with eager. `calls` are the native calls that its plan must have."""
    step = with_gradients(function)
    compiled = stoker.compile(step, fullgraph=True)
    for _ in range(3):
        torch.manual_seed(1)
        actual = compiled(*arguments)
    assert compiled.stats().replays == 1
    plan = compiled.explain(kernels=True)
    names = ("attend", "attend_back", "linear_cross_entropy")
    assert [name for name in names if f"stoker::{name} " in plan] == calls
    torch.manual_seed(1)
    tolerance = tolerance or {"rtol": 1e-4, "atol": 2e-5}
    torch.testing.assert_close(actual, step(*arguments), equal_nan=True, **tolerance)
    return compiled


def leaf(*sizes, dtype=torch.float32):
    return torch.randn(sizes, dtype=dtype).requires_grad_()


def heads(queries=70, keys=150, features=20, dtype=torch.float32):
    def one(positions):
        return leaf(2, positions, 3, features, dtype=dtype).transpose(1, 2)

    return one(queries), one(keys), one(keys)


def padding(keys=150):
    """The first row is padded on the left, and the second on the right."""
    key = torch.arange(keys)
    return torch.stack([key >= 81, key < 37])[:, None, None]


ATTENTION = ["attend", "attend_back"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_attention_with_padding(dropout, dtype):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout)

    check(attend, *heads(dtype=dtype), padding(), calls=ATTENTION)


def test_causal_attention_with_dropout_and_grouped_queries():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, None, 0.1, True, enable_gqa=True)

    check(attend, leaf(1, 4, 101, 8), leaf(1, 2, 101, 8), leaf(1, 2, 101, 8), calls=ATTENTION)


@pytest.mark.parametrize("fill", [-math.inf, -1e9, -1e4, -2.0])
def test_attention_by_hand_with_a_row_that_is_all_masked(fill):
    def attend(q, k, v, mask):
        scores = (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).masked_fill(mask == 0, fill)
        return F.dropout(scores.softmax(-1), 0.2) @ v

    mask = padding().expand(2, 1, 70, 150).clone()
    mask[0, 0, 3] = False
    check(attend, *heads(), mask, calls=ATTENTION)


def test_multihead_attention_that_is_asked_for_unused_weights():
    layer = torch.nn.MultiheadAttention(24, 3, dropout=0.1)

    def attend(x, mask):
        return layer(x, x, x, key_padding_mask=mask)[0]

    check(attend, leaf(150, 2, 24), ~padding()[:, 0, 0], calls=ATTENTION)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(("operand", "value"), [(1, math.nan), (2, math.inf)])
def test_what_a_mask_hides_spreads_if_it_is_not_finite(operand, value, dropout):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout)

    operands = heads()
    operands[operand].detach()[1, 0, -1, 0] = value
    check(attend, *operands, padding(), calls=ATTENTION)


def test_a_score_that_outweighs_its_mask_is_not_skipped():
    def attend(q, k, v, mask):
        return (q @ k.mT + mask).softmax(-1) @ v

    q, k, v = (x.detach() for x in heads())
    k[1, 0, -1] = 1e11
    check(attend, q, k, v, torch.where(padding(), 0, -1e9), calls=["attend"])


def test_weights_that_are_needed_elsewhere_stay_in_memory():
    def with_bias(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    def with_penalty(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v + weights.square().mean()

    check(with_bias, *heads(), leaf(3, 70, 150), calls=[], rtol=1e-4, atol=1e-4)
    check(with_penalty, *heads(), calls=[], rtol=1e-4, atol=1e-4)


LOSS = ["linear_cross_entropy"]
CLASSES = 8209


def head(rows, features, dtype=torch.float32):
    targets = torch.randint(CLASSES, (rows,))
    targets[::7] = -100
    weight = (torch.randn(CLASSES, features, dtype=dtype) / features**0.5).requires_grad_()
    return leaf(rows, features, dtype=dtype), weight, leaf(CLASSES, dtype=dtype), targets


@pytest.fixture
def rows():
    """Enough for logits that outgrow any core's cache."""
    return 1031


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cross_entropy_in_chunks(reduction, dtype, rows):
    def loss(x, weight, bias, targets, class_weights):
        logits = F.linear(x, weight, bias)
        return F.cross_entropy(logits, targets, class_weights, reduction=reduction)

    step = check(loss, *head(rows, 19, dtype), torch.rand(CLASSES, dtype=dtype), calls=LOSS)
    arena = float(step.explain(kernels=True).split("arena: ")[1].split()[0]) * 2**20
    assert arena < rows * CLASSES * dtype.itemsize / 2


@pytest.mark.parametrize("frozen", [(0,), (1,), (1, 2), (0, 1, 2)])
def test_cross_entropy_with_some_operands_frozen(frozen, rows):
    def loss(x, weight, bias, targets):
        return F.cross_entropy(F.linear(x, weight, bias), targets, reduction="sum")

    operands = [x.detach() if i in frozen else x for i, x in enumerate(head(rows, 8))]
    check(loss, *operands, calls=LOSS)


def test_logits_wait_in_the_gradient_of_a_wide_weight():
    def loss(x, weight, targets):
        return F.cross_entropy(F.linear(x, weight), targets, reduction="sum")

    x, weight, _, targets = head(530, 544)
    check(loss, x, weight, targets, calls=LOSS)


def test_cross_entropy_with_classes_ruled_out_and_a_weight_by_features(rows):
    def loss(x, weight, bias, targets):
        return F.cross_entropy(30 * x @ weight + bias, targets, reduction="sum")

    x, weight, bias, targets = head(rows, 8)
    bias.detach()[:1000] = -math.inf
    targets[targets < 1000] = -100
    weight = weight.detach().T.contiguous().requires_grad_()
    check(loss, x, weight, bias, targets, calls=LOSS, rtol=1e-3, atol=2e-3)


def test_a_nan_in_an_ignored_row_reaches_the_gradients(rows):
    def loss(x, weight, bias, targets):
        return F.cross_entropy(F.linear(x, weight, bias), targets)

    x, weight, bias, targets = head(rows, 8)
    x.detach()[7, 0] = math.nan
    check(loss, x, weight, bias, targets, calls=LOSS)


def test_cross_entropy_under_autocast(rows):
    def loss(x, weight, bias, targets):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(F.linear(x, weight, bias), targets, reduction="sum")

    has_tiles = "amx_bf16" in Path("/proc/cpuinfo").read_text()
    check(loss, *head(rows, 19), calls=[] if has_tiles else LOSS, rtol=0.03, atol=0.03)


def test_logits_overflow_in_float16_as_eagers_do(rows):
    def loss(x, weight, bias, targets):
        with torch.autocast("cpu", torch.float16):
            return F.cross_entropy(F.linear(x, weight, bias), targets, reduction="none")

    x, weight, bias, targets = (each.detach() for each in head(rows, 8))
    x[1] = 6e4
    step = check(loss, x, weight, bias, targets, calls=LOSS, rtol=0.01, atol=0.01)
    assert step(x, weight, bias, targets)[0].isnan().nonzero().tolist() == [[1]]


def test_a_rounding_of_the_users_own_is_kept(rows):
    def loss(x, weight, bias, targets):
        return F.cross_entropy(F.linear(x, weight, bias).half().float(), targets)

    check(loss, *head(rows, 8), calls=[], rtol=1e-3, atol=1e-4)


def test_an_unlikely_class_keeps_its_tiny_gradient(rows):
    def loss(x, weight, bias, targets):
        return F.cross_entropy(F.linear(x, weight, bias), targets)

    x, weight, bias, targets = head(rows, 8)
    bias.detach()[5] = -55
    targets[targets == 5] = 6
    step = check(loss, x, weight, bias, targets, calls=LOSS)
    tiny = [f(x, weight, bias, targets)[-1][5] for f in (step, with_gradients(loss))]
    torch.testing.assert_close(*tiny, rtol=1e-3, atol=0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flag's number is x86's")
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_peaked_scores_and_masks_make_no_denormal(dropout):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout)

    def masked_softmax(q, k, v, mask):
        return (q @ k.mT).masked_fill(~mask, -math.inf).softmax(-1)

    underflow, libm = 0x10, ctypes.CDLL("libm.so.6")
    q, k, v = heads()
    peaked = (40 * q).detach().requires_grad_()
    for function, operands, calls in (
        (attend, (peaked, k, v, padding()), ATTENTION),
        (masked_softmax, (q, k, v.detach(), padding()), []),
    ):
        step = check(function, *operands, calls=calls, rtol=1e-3, atol=1e-2)
        libm.feclearexcept(underflow)
        _C.trace_tasks(functools.partial(step, *operands))  # It keeps all tasks on this thread.
        assert not libm.fetestexcept(underflow)
    assert torch.tensor(1e-40) * 2 > 0, "the mode is still the user's"


def test_a_target_that_is_no_class_raises_eagers_error(rows):
    def loss(x, weight, bias, targets):
        return F.cross_entropy(F.linear(x, weight, bias), targets)

    *operands, targets = head(rows, 8)
    step = check(loss, *operands, targets, calls=LOSS)
    targets[1] = CLASSES
    with pytest.raises(IndexError, match="out of bounds"):
        step(*operands, targets)


def test_logits_that_are_needed_elsewhere_stay_in_memory(rows):
    def squared(x, weight, bias, targets):
        return F.cross_entropy(F.linear(x, weight, bias), targets).square()

    def smoothed(x, weight, bias, targets):
        return F.cross_entropy(F.linear(x, weight, bias), targets, label_smoothing=0.1)

    for loss in (squared, smoothed):
        check(loss, *head(rows, 8), calls=[])


@pytest.mark.parametrize("budget", [0.7, 0.3, 0.0])
def test_both_are_still_fused_under_a_memory_budget(budget, rows):
    weights = [leaf(24, 72) for _ in range(3)] + [leaf(CLASSES, 24)]

    def step(x, targets):
        for weight in weights[:-1]:
            q, k, v = (x @ weight / 5).view(1, -1, 3, 3, 8).transpose(1, 3).unbind(2)
            x = x + F.scaled_dot_product_attention(q, k, v, None, 0.1).transpose(1, 2).reshape(
                -1, 24
            )
        return torch.autograd.grad(F.cross_entropy(F.linear(x, weights[-1]), targets), weights)

    compiled = stoker.compile(step, fullgraph=True, memory_budget=budget)
    batch, seen = (torch.randn(rows, 24), torch.randint(CLASSES, (rows,))), []
    for function in (compiled, compiled, compiled, step):
        torch.manual_seed(1)
        seen.append(function(*batch))
    assert compiled.stats().replays == 1
    torch.testing.assert_close(seen[2], seen[3], rtol=1e-4, atol=2e-5)
    plan = compiled.explain(kernels=True)
    assert plan.count("stoker::attend_back ") == 3
    assert "stoker::linear_cross_entropy " in plan


def test_both_take_lengths_that_vary():
    weight = leaf(CLASSES, 24)

    def loss(x, mask, targets):
        q = x.unflatten(2, (3, 8)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, q, q, mask[:, None, None], 0.1)
        return F.cross_entropy(F.linear(mixed.transpose(1, 2).reshape(-1, 24), weight), targets)

    def step(x, mask, targets):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(loss(x, mask, targets), (x, weight))

    compiled = stoker.compile(step, fullgraph=True)
    for length in (40, 50, 61, 70, 83, 5, 300):
        mask = torch.arange(length) < torch.tensor([[length // 3], [length]])
        batch = torch.randn(2, length, 24), mask, torch.randint(CLASSES, (2 * length,))
        before = compiled.stats().replays
        torch.manual_seed(length)
        actual = compiled(*batch)
        torch.manual_seed(length)
        torch.testing.assert_close(actual, step(*batch), rtol=1e-4, atol=2e-5)
    assert compiled.stats().replays == before + 1
    plan = compiled.explain(kernels=True)
    assert all(f"stoker::{name} " in plan for name in ATTENTION + LOSS)
