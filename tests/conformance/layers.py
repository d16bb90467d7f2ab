"""Replays random layers, forward and backward, and compares them with float64.

A seed gives a layer, with sizes around the kernels' tiles, odd layouts and thread counts. It runs
on each instruction set that the machine has. Exits with 1 unless all replay and are right.
With --varying it is recorded at some sizes and replayed at others, unless it pins them.
"""

import argparse
import collections
import functools
import math
import os
import random
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import stoker

from .compare import describe
from .isolation import Crash, isolated

RECORDINGS = 2
REPLAYS = 3
# Of a layer whose sizes vary: the most calls before it replays, and the new sizes after that.
MOST_VARIATIONS = 8
NEW_VARIATIONS = 2
PINNED = "pinned"
THREAD_COUNTS = (1, 2, 3, 4, 7, 64)
# Vectors, register tiles, and blocks for the caches.
BLOCK_SIZES = (4, 6, 8, 16, 32, 48, 64, 128, 192, 256, 1056)
# Bounds on a layer, so that its float64 run takes a fraction of a second.
MOST_MULTIPLY_ADDS = 20_000_000
MOST_ELEMENTS = 300_000

# An element may be off by this many times eager's largest error, plus a share of the largest value,
# plus an amount for results that cancel to nothing.
EAGER_ERRORS = 4
SHARE_AND_AMOUNT = {
    torch.float64: (1e-13, 1e-13),
    torch.float32: (2e-6, 2e-6),
    torch.float16: (2**-10, 2e-6),
    torch.bfloat16: (2**-7, 2e-6),
}


@dataclass(frozen=True)
class Operand:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    values: str
    """An expression in `sizes`."""
    trained: bool

    def make(self, dtype: torch.dtype) -> torch.Tensor:
        """The gaps in a float tensor hold NaN, so that a read outside it shows."""
        values = eval(self.values, {"torch": torch, "sizes": self.sizes})
        span = 1 + sum((n - 1) * stride for n, stride in zip(self.sizes, self.strides, strict=True))
        if values.is_floating_point():
            memory = torch.full((self.offset + span + 64,), math.nan, dtype=dtype)
        else:
            memory = values.new_zeros(self.offset + span)
        tensor = memory.as_strided(self.sizes, self.strides, self.offset)
        return tensor.copy_(values).detach().requires_grad_(self.trained)


class Layer(random.Random):
    """An expression over named operands, and the random choices that make one."""

    def __init__(self, seed: int, variation: int = 0) -> None:
        """The variations of one seed differ only in the sizes that pass through `varying`."""
        super().__init__(seed)
        self.growth = random.Random(f"{seed} {variation}") if variation else None
        self.kind = KINDS[seed % len(KINDS)]
        self.dtype = self.choices(list(SHARE_AND_AMOUNT), weights=(2, 12, 1, 1))[0]
        self.thread_counts = self.choices(THREAD_COUNTS, k=REPLAYS)
        self.operands: dict[str, Operand] = {}
        self.expression = self.kind(self)

    def __str__(self) -> str:
        lines = [f"{self.expression} in {self.dtype}, on {self.thread_counts} threads"]
        return "\n".join(lines + [f"  {name}: {each}" for name, each in self.operands.items()])

    def chance(self, probability: float = 0.5) -> bool:
        return self.random() < probability

    def size(self, most: int) -> int:
        if self.chance(0.4) and (blocks := [n for n in BLOCK_SIZES if n < most]):
            block = self.choice(blocks)
            return block * self.randint(1, min(3, (most - 1) // block)) + self.randint(-1, 1)
        return round(most ** self.random())

    def sizes(self, *most: int, product: int = MOST_ELEMENTS) -> list[int]:
        while math.prod(sizes := [self.size(each) for each in most]) > product:
            pass
        return sizes

    def varying(self, *sizes: int) -> list[int]:
        if self.growth is None:
            return list(sizes)
        return [max(n + self.growth.randint(-n // 2, min(n // 2, 40) + 6), 2) for n in sizes]

    def layout(self, sizes: Sequence[int]) -> tuple[tuple[int, ...], int]:
        """Strides and an offset: contiguous, channels-last or permuted, and perhaps with gaps."""
        axes = list(range(len(sizes)))
        order = self.choice([axes, axes, [*axes[:1], *axes[2:], *axes[1:2]], self.shuffled(axes)])
        has_gaps = self.chance(0.25)
        strides = [0] * len(sizes)
        stride = self.choice([1, 1, 2]) if has_gaps else 1
        for axis in reversed(order):
            strides[axis] = stride
            stride *= sizes[axis] + (self.choice([0, 1, 3]) if has_gaps else 0)
        return tuple(strides), self.randint(0, 5) if has_gaps else 0

    def shuffled(self, items: Sequence) -> list:
        return self.sample(items, len(items))

    def operand(self, sizes: Sequence[int], values: str, trained: bool = False) -> Operand:
        return Operand(tuple(sizes), *self.layout(sizes), values, trained)

    def given(self, sizes: Sequence[int], values: str, trained: bool = False) -> str:
        """Adds an operand, and returns its name."""
        name = f"x{len(self.operands)}"
        self.operands[name] = self.operand(sizes, values, trained)
        return name

    def tensor(self, *sizes: int, fan_in: int = 1) -> str:
        """The first one always has a gradient."""
        trained = not any(each.trained for each in self.operands.values()) or self.chance(0.85)
        return self.given(sizes, f"torch.randn(sizes) * {fan_in**-0.5:.3g}", trained)

    def optional(self, *sizes: int) -> str:
        return self.tensor(*sizes) if self.chance(0.7) else "None"

    def indices(self, end: int, *sizes: int) -> str:
        return self.given(sizes, f"torch.randint({end}, sizes)")

    def positive(self, *sizes: int) -> str:
        return self.given(sizes, "torch.rand(sizes) + 0.5")

    def activated(self, x: str) -> str:
        """For loops to fuse with. All are smooth, since rounding may cross a kink."""
        return self.choice(["{}"] * 4 + ["F.gelu({})", "F.silu({})", "{}.tanh()"]).format(x)


def linear(g: Layer) -> str:
    rows, features, width = g.sizes(3000, 1500, 1500, product=MOST_MULTIPLY_ADDS)
    [rows] = g.varying(rows)
    batch = [rows] if g.chance() else [3, -(-rows // 3)]
    x, weight = g.tensor(*batch, features), g.tensor(width, features, fan_in=features)
    y = f"F.linear({g.activated(x)}, {weight}, {g.optional(width)})"
    return g.activated(f"({y} + {g.tensor(*batch, width)})" if g.chance(0.3) else y)


def perceptron(g: Layer) -> str:
    """Several products, which the threads take through in tiles of rows."""
    rows, features = g.sizes(3000, 200, product=MOST_ELEMENTS // 3)
    y = g.tensor(*g.varying(rows), features)
    for _ in range(g.randint(2, 4)):
        width = g.size(200)
        weight = g.tensor(width, features, fan_in=features)
        y, features = g.activated(f"F.linear({y}, {weight}, {g.optional(width)})"), width
    return y


def matmul(g: Layer) -> str:
    outer, inner, m, n, k = g.sizes(3, 9, 500, 500, 5000, product=MOST_MULTIPLY_ADDS)
    inner, m, k = g.varying(inner, m, k)
    batches = [[], [inner], [outer, inner], [outer, 1]]
    if g.chance(0.25):
        addend = g.tensor(*g.choice([[inner, m, n], [n], [m, 1]]))
        a, b = g.tensor(inner, m, k), g.tensor(inner, k, n, fan_in=k)
        return f"torch.baddbmm({addend}, {a}, {b}, beta={g.choice([1, 0.5])}, alpha=-2)"
    a = g.tensor(*g.choice([[k]] + [[*batch, m, k] for batch in batches]))
    b = g.tensor(*g.choice([[k]] + [[*batch, k, n] for batch in batches]), fan_in=k)
    return g.activated(f"({a} @ {b})")


def convolve(
    g: Layer, groups: int, inputs: int, outputs: int, kernel: list[int], transposed: bool = False
) -> str:
    """With any stride, padding and dilation. The channels are those of one group."""
    rank = len(kernel)
    stride = [g.choice([1, 1, 2, 3]) for _ in kernel]
    dilation = [g.choice([1, 1, 1, 2, 3]) for _ in kernel]
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = [g.randint(0, (r - 1) // 2 if transposed else r // 2 + g.chance(0.1)) for r in reach]
    each = groups * max(inputs * outputs * math.prod(kernel), 50 * max(inputs, outputs))
    batch, *more = g.sizes(5, *[40] * rank, product=max(MOST_MULTIPLY_ADDS // each, 8))
    batch, *more = g.varying(batch, *more)
    image = [max(r - 2 * p, 1) + m - 1 for r, p, m in zip(reach, padding, more, strict=True)]
    x = g.tensor(batch, groups * inputs, *image)
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    weight = g.tensor(*channels, *kernel, fan_in=inputs * math.prod(kernel))
    options = f"{stride=}, {padding=}, {dilation=}, {groups=}"
    if transposed:
        options += f", output_padding={[g.randrange(s) for s in stride]}"
    name = f"conv{'_transpose' * transposed}{rank}d"
    return g.activated(f"F.{name}({x}, {weight}, {g.optional(groups * outputs)}, {options})")


def any_kernel(g: Layer) -> list[int]:
    rank = g.choice([1, 2, 2, 2, 3])
    return [g.randint(1, 3 if rank == 3 else g.choice([3, 7])) for _ in range(rank)]


def convolution(g: Layer) -> str:
    return convolve(g, 1, *g.sizes(140, 140, product=8000), any_kernel(g))


def grouped_convolution(g: Layer) -> str:
    return convolve(g, g.randint(2, 5), *g.sizes(40, 40), any_kernel(g))


def depthwise_convolution(g: Layer) -> str:
    return convolve(g, g.size(150), 1, g.choice([1, 1, 1, 2]), any_kernel(g), g.chance(0.2))


def pointwise_convolution(g: Layer) -> str:
    return convolve(g, 1, *g.sizes(300, 300), [1] * g.randint(1, 2))


def transposed_convolution(g: Layer) -> str:
    return convolve(g, g.choice([1, 1, 2, 3]), *g.sizes(50, 50), any_kernel(g), transposed=True)


def winograd_convolution(g: Layer) -> str:
    """3 x 3 with stride 1, whole vectors of channels, and enough pixels for the method to pay."""
    inputs, outputs = 16 * g.randint(2, 6), 16 * g.randint(2, 6)
    batch, *image = g.varying(g.randint(1, 3), g.randint(8, 21), g.randint(8, 21))
    x = g.tensor(batch, inputs, *image)
    transposed = g.chance(0.25)
    channels = (inputs, outputs) if transposed else (outputs, inputs)
    weight, bias = g.tensor(*channels, 3, 3, fan_in=9 * inputs), g.optional(outputs)
    padding = [g.choice([0, 1, 1, 2]) for _ in range(2)]
    return g.activated(f"F.conv{'_transpose' * transposed}2d({x}, {weight}, {bias}, {padding=})")


def attention(g: Layer) -> str:
    batch, heads, group, queries, keys, width = g.sizes(
        3, 4, 3, 300, 600, 130, product=MOST_MULTIPLY_ADDS // 2
    )
    batch, queries, keys = g.varying(batch, queries, keys)
    operands = [g.tensor(batch, heads * group, queries, width)]
    operands += [g.tensor(batch, heads, keys, width) for _ in range(2)]
    mask_sizes = g.choice(
        [[queries, keys], [batch, 1, 1, keys], [batch, heads * group, queries, keys]]
    )
    masking = g.choice(["none", "causal", "boolean", "additive"])
    if masking == "causal":
        operands.append("is_causal=True")
    elif masking != "none":
        values = "torch.rand(sizes) < 0.7" if masking == "boolean" else "torch.randn(sizes)"
        operands.append(g.given(mask_sizes, values))
    options = f"scale={g.choice([None, 0.1])}, enable_gqa={group > 1}"
    return f"F.scaled_dot_product_attention({', '.join(operands)}, {options})"


def masked_attention(g: Layer) -> str:
    """With dropout or by hand, so that it reaches stoker as products and a softmax."""
    batch, heads, queries, keys, width = g.sizes(3, 4, 200, 400, 100, product=MOST_ELEMENTS * 10)
    batch, queries, keys = g.varying(batch, queries + 15, keys + 31)
    # Peaked, as a trained model's scores are.
    query = f"{g.tensor(batch, heads, queries, width)} * {g.choice([1, 1, 20])}"
    key, value = g.tensor(batch, heads, keys, width), g.tensor(batch, heads, keys, g.size(100))
    lengths = "torch.randint(sizes[3], (sizes[0], 1, 1, 1))"
    shown = g.given(
        [batch, 1, g.choice([1, queries]), keys],
        f"(torch.arange(sizes[3]) {g.choice(['<=', '>='])} {lengths}).expand(sizes)",
    )
    dropout = g.choice([0.1, 0.5])
    if g.chance():
        masking = g.choice(["None", shown, "is_causal=True"])
        operands = f"{query}, {key}, {value}, {masking}"
        return f"F.scaled_dot_product_attention({operands}, dropout_p={dropout})"
    scores = f"({query} @ {key}.mT / {width**0.5:.3g})"
    scores = g.choice(
        [
            scores,
            f"{scores}.masked_fill(~{shown}, -torch.inf)",
            f"({scores} + {shown}.to({key}).log())",
        ]
    )
    return f"F.dropout({scores}.softmax(-1), {g.choice([0.0, dropout])}) @ {value}"


def row_norm(g: Layer) -> str:
    sizes = g.sizes(9, 300, 3000)
    sizes[-1] += 2  # A shorter row's gradient is all cancellation.
    row = sizes[-g.randint(1, 2) :]
    x = g.tensor(*g.varying(sizes[0]), *sizes[1:])
    name = g.choice(["layer_norm", "layer_norm", "rms_norm", "softmax", "log_softmax"])
    if "softmax" in name:
        return f"F.{name}({x} * 3, {g.randrange(3)})"
    affine = [g.optional(*row) for _ in range(2 if name == "layer_norm" else 1)]
    return g.activated(f"F.{name}({x}, {row}, {', '.join(affine)}, eps=1e-5)")


def channel_norm(g: Layer) -> str:
    batch, groups, members, *image = g.sizes(20, 8, 20, *[40] * g.randint(1, 3))
    batch, *image = g.varying(batch, *image)
    image[0] += 3
    channels = groups * members
    x = g.tensor(batch, channels, *image)
    affine = f"{g.tensor(channels)}, {g.optional(channels)}"
    name = g.choice(["batch_norm", "batch_norm", "instance_norm", "group_norm"])
    if name == "group_norm":
        return g.activated(f"F.group_norm({x}, {groups}, {affine})")
    running = f"{g.positive(channels)}, {g.positive(channels)}"
    return g.activated(f"F.{name}({x}, {running}, {affine}, {g.chance(0.75)})")


def pooling(g: Layer) -> str:
    kernel = any_kernel(g)
    batch, channels, *more = g.sizes(4, 70, *[30] * len(kernel), product=MOST_ELEMENTS // 8)
    dilation = [g.choice([1, 1, 2]) for _ in kernel]
    image = [(k - 1) * d + m for k, d, m in zip(kernel, dilation, more, strict=True)]
    grown = [n + max(new - m, 0) for n, m, new in zip(image, more, g.varying(*more), strict=True)]
    x, suffix = g.tensor(*g.varying(batch), channels, *grown), f"pool{len(kernel)}d"
    stride = [g.choice([1, 2, 3, k]) for k in kernel]
    window = f"{kernel}, {stride}, {[g.randint(0, k // 2) for k in kernel]}"
    if g.chance(0.2):
        parts = [g.choice([d for d in range(1, n + 1) if n % d == 0 or d == 3]) for n in image]
        return f"F.adaptive_{g.choice(['avg', 'max'])}_{suffix}({x}, {parts})"
    if g.chance():
        return f"F.max_{suffix}({x}, {window}, {dilation}, ceil_mode={g.chance()})"
    if len(kernel) == 3 and g.dtype.itemsize == 2:
        g.dtype = torch.float32  # ATen has no such kernel for half floats.
    return f"F.avg_{suffix}({x}, {window}, ceil_mode={g.chance()}, count_include_pad={g.chance()})"


def embedding(g: Layer) -> str:
    rows, width, batch, length = g.size(2000), *g.sizes(300, 200, 40)
    batch, length = g.varying(batch, length)
    table, index = g.tensor(rows, width), g.indices(rows, batch, length)
    padding = f"padding_idx={g.choice([None, g.randrange(rows)])}"
    if g.chance():
        return g.activated(f"F.embedding({index}, {table}, {padding})")
    if g.chance():
        return f"F.embedding_bag({index}, {table}, mode={g.choice(['sum', 'mean'])!r}, {padding})"
    # A round of message passing.
    messages = g.activated(f"{table}[{index}.flatten()]")
    return f"{table}.index_add(0, {g.indices(rows, batch * length)}, {messages})"


def vocabulary(g: Layer) -> str:
    """A table that is large beside the rows that are read, and perhaps a projection onto it."""
    words, width = g.randint(2048, 5000), g.randint(14, 40)
    [rows] = g.varying(g.randint(700, 1100))
    table = g.tensor(words, width, fan_in=g.choice([width, 1]))
    x = g.activated(f"F.embedding({g.indices(words, rows)}, {table})")
    if g.chance(0.3):
        return x
    weight = table if g.chance() else g.tensor(words, width, fan_in=width)
    targets = g.indices(words + 100, rows)
    options = f"ignore_index={words}, reduction={g.choice(['mean', 'sum', 'none'])!r}"
    logits = f"F.linear({x}, {weight}, {g.optional(words)})"
    return f"F.cross_entropy({logits}, {targets}.clamp(max={words}), {options})"


def recurrent(g: Layer) -> str:
    name, gates = g.choice([("lstm", 4), ("lstm", 4), ("gru", 3), ("rnn_tanh", 1)])
    steps, batch, features, width = g.sizes(9, 70, 70, 100)
    [batch] = g.varying(batch)
    depth, directions, has_bias, batch_first = g.size(2), g.size(2), g.chance(0.8), g.chance()
    x = g.tensor(*([batch, steps] if batch_first else [steps, batch]), features)
    state = [g.tensor(depth * directions, batch, width) for _ in range(2 if name == "lstm" else 1)]
    weights = []
    for inputs in [features] * directions + [width * directions] * directions * (depth - 1):
        weights += [g.tensor(gates * width, n, fan_in=n) for n in (inputs, width)]
        weights += [g.tensor(gates * width) for _ in range(2 * has_bias)]
    options = f"{has_bias}, {depth}, 0.0, True, {directions == 2}, {batch_first}"
    return f"torch.{name}({x}, ({', '.join(state)}), [{', '.join(weights)}], {options})"


def loss(g: Layer) -> str:
    batch, classes, *more = g.sizes(1000, 3000, *[20] * g.choice([0, 0, 1, 2]))
    places = g.varying(batch, *more)
    sizes = [places[0], classes, *places[1:]]
    x, reduction = g.tensor(*sizes), f"reduction={g.choice(['mean', 'sum', 'none'])!r}"
    if g.chance():
        weight = g.positive(classes) if g.chance() else None
        # Weights, smoothing and ignored targets together make a size depend on the targets.
        smoothing = 0.0 if weight and batch > 20 else g.choice([0.0, 0.1])
        options = f"ignore_index={classes}, label_smoothing={smoothing}, {reduction}"
        target = g.indices(classes + (batch > 20), *places)
        return f"F.cross_entropy({x}, {target}, {weight}, {options})"
    call = g.choice(
        [
            "mse_loss({}",
            "smooth_l1_loss({}",
            "huber_loss({}",
            "soft_margin_loss({}",
            "binary_cross_entropy_with_logits({}",
            "binary_cross_entropy({}.sigmoid()",
        ]
    )
    return f"F.{call.format(x)}, {g.given(sizes, 'torch.rand(sizes)')}, {reduction})"


def reduction(g: Layer) -> str:
    rank = g.randint(1, 4)
    x = g.tensor(*[n + 1 for n in g.varying(*g.sizes(*g.shuffled([100_000, 300, 30, 5][:rank])))])
    if g.chance():
        x = f"({x} + 1)"  # Terms of one sign, whose rounding errors add up.
    axes = g.sample(range(rank), g.randint(1, rank))
    name = g.choice(["sum", "sum", "mean", "var", "logsumexp", "norm", "amax", "max", "cumsum"])
    dim = axes[0] if name in ("max", "cumsum") else axes
    order = "p=2, " if name == "norm" else ""
    return f"{x if 'max' in name else g.activated(x)}.{name}({order}{dim=})"


KINDS: list[Callable[[Layer], str]] = [
    linear,
    perceptron,
    matmul,
    convolution,
    grouped_convolution,
    depthwise_convolution,
    pointwise_convolution,
    transposed_convolution,
    winograd_convolution,
    attention,
    masked_attention,
    row_norm,
    channel_norm,
    pooling,
    embedding,
    vocabulary,
    recurrent,
    loss,
    reduction,
]

Tensors = dict[str, torch.Tensor]


def with_backward(forward: Callable) -> Callable[[Tensors, list[torch.Tensor]], Tensors]:
    def step(operands: Tensors, upstream: list[torch.Tensor]) -> Tensors:
        results = tree_leaves(forward(**operands))
        trained = {name: x for name, x in operands.items() if x.requires_grad}
        roots = [y for y in results if y.requires_grad]
        gradients = torch.autograd.grad(roots, list(trained.values()), upstream)
        seen = {f"result {i}": y.detach() for i, y in enumerate(results)}
        return seen | {f"gradient of {name}": x for name, x in zip(trained, gradients, strict=True)}

    return step


class Trial:
    """Calls one layer in eager, compiled and in float64, on the same values."""

    def __init__(self, layer: Layer) -> None:
        source = f"lambda {', '.join(layer.operands)}: {layer.expression}"
        self.forward = eval(source, {"torch": torch, "F": F})
        self.eager = with_backward(self.forward)
        self.compiled = stoker.compile(self.eager, fullgraph=layer.growth is None)
        self.take_sizes_of(layer)

    def take_sizes_of(self, layer: Layer) -> None:
        self.layer = layer
        results = tree_leaves(self.forward(**self.operands()))
        self.upstream = [
            layer.operand(y.shape, "torch.randn(sizes)") for y in results if y.requires_grad
        ]

    def operands(self) -> Tensors:
        return {name: each.make(self.layer.dtype) for name, each in self.layer.operands.items()}

    def observe(self, step: Callable, call: int, in_float64: bool = False) -> Tensors:
        """The results, the gradients, and the operands that the call may have updated."""
        torch.manual_seed(call)
        operands = self.operands()
        upstream = [each.make(self.layer.dtype) for each in self.upstream]
        if in_float64:
            operands = {name: widened(x) for name, x in operands.items()}
            upstream = [widened(x) for x in upstream]
        return step(operands, upstream) | {name: x.detach() for name, x in operands.items()}

    def fault(self) -> str | None:
        for call in range(RECORDINGS):
            self.observe(self.compiled, call)
        if fault := self.fault_of_calls():
            return fault
        if (replays := self.compiled.stats().replays) != REPLAYS:
            return f"{replays} replays, not {REPLAYS}\n{self.compiled.explain()}"
        return None

    def varying_fault(self, seed: int) -> str | None:
        """PINNED if it is right, but no new size replays."""
        for variation in range(1, MOST_VARIATIONS + 1):
            self.take_sizes_of(Layer(seed, variation))
            self.observe(self.compiled, 0)
            if self.compiled.stats().replays > 0:
                break
        verdict = PINNED
        for variation in range(MOST_VARIATIONS + 1, MOST_VARIATIONS + 1 + NEW_VARIATIONS):
            self.take_sizes_of(Layer(seed, variation))
            replays = self.compiled.stats().replays
            if fault := self.fault_of_calls():
                return f"{fault}, as\n{self.layer}\nfrom"
            verdict = None if self.compiled.stats().replays == replays + REPLAYS else verdict
        return verdict

    def fault_of_calls(self) -> str | None:
        calls = range(RECORDINGS, RECORDINGS + REPLAYS)
        torch.set_num_threads(1)
        expected = [self.observe(self.eager, call) for call in calls]
        truth = [self.observe(self.eager, call, in_float64=True) for call in calls]
        actual = []
        for call, threads in zip(calls, self.layer.thread_counts, strict=True):
            torch.set_num_threads(threads)
            actual.append(self.observe(self.compiled, call))
        for name in expected[0]:
            runs = ([seen[name] for seen in run] for run in (actual, expected, truth))
            if fault := tensor_fault(*runs):
                return f"{name} {fault}"
        return None


def widened(x: torch.Tensor) -> torch.Tensor:
    wide = x.detach().double() if x.is_floating_point() else x
    return wide.contiguous().requires_grad_(x.requires_grad)


def tensor_fault(actual: list, expected: list, truth: list) -> str | None:
    """Judges one tensor over all replays, since a lone error of eager's may be small by chance."""
    if describe(actual[0]) != describe(expected[0]):
        return f"is {describe(actual[0])}, not {describe(expected[0])}"
    share, amount = SHARE_AND_AMOUNT.get(actual[0].dtype, (0, 0))
    ours, eagers, exact = (torch.stack(run).double() for run in (actual, expected, truth))
    eager_error = distance(eagers, exact).nan_to_num(posinf=0).max()
    bound = EAGER_ERRORS * eager_error + share * exact.nan_to_num(0, 0, 0).abs().max() + amount
    # A half float may overflow where float64 does not.
    error = distance(ours, exact).where(distance(ours, eagers) > 0, 0)
    if error.max() <= bound:
        return None
    worst = tuple(int(i) for i in torch.unravel_index(error.argmax(), error.shape))
    return (
        f"is {ours[worst]:.9g} at {list(worst[1:])} in replay {worst[0]}, not {exact[worst]:.9g}; "
        f"{(error > bound).sum()} of {error.numel()} elements are off by more than {bound:.2g}"
    )


def distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).where(~same, 0)


def fault_of(seed: int, varying: bool = False) -> str | None:
    torch.set_num_threads(1)
    try:
        return Trial(Layer(seed, 1)).varying_fault(seed) if varying else Trial(Layer(seed)).fault()
    except Exception as error:
        return f"raises {error!r}"


def instruction_sets() -> list[str]:
    """Those that this machine runs, which stoker lists when it is asked for another."""

    def refusal(unknown: str) -> str | None:
        os.environ["STOKER_ISA"] = unknown
        return fault_of(0)

    [(_, message)] = isolated(refusal, ["list"], 1)
    return re.findall(r"runs only: ([\w ]+)", message)[0].split()


def run(seeds: Sequence[int], isa: str, jobs: int, varying: bool) -> bool:
    """A process keeps its first instruction set, so only forked workers may compile."""
    os.environ["STOKER_ISA"] = isa
    faults: collections.Counter[str] = collections.Counter()
    pinned = []
    for seed, result in isolated(functools.partial(fault_of, varying=varying), seeds, jobs):
        if result == PINNED:
            pinned.append(seed)
        elif result is not None:
            layer = Layer(seed)
            faults[layer.kind.__name__] += 1
            print(f"seed {seed}: {result.cause if isinstance(result, Crash) else result}\n{layer}")
            again = f"--seed {seed} --count 1 --isa {isa}{' --varying' * varying}"
            print(f"  python -m {__spec__.name} {again}\n", flush=True)
    kinds = "".join(f", {count} of them {kind}" for kind, count in faults.items())
    print(f"{isa}: {len(seeds)} layers, {faults.total()} wrong{kinds}", flush=True)
    if varying:
        print(f"{len(seeds) - len(pinned)} replayed at new sizes, but not the seeds {pinned}")
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first layer")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--match", default="", help="a pattern for the kinds to keep")
    parser.add_argument("--varying", action="store_true", help="replay at sizes never recorded")
    parser.add_argument("--isa", nargs="+", help="instruction sets (default: all that run here)")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    # OpenMP's threads do not survive a fork, so the parent must never start any.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    seeds = range(options.seed, options.seed + options.count)
    kept = [seed for seed in seeds if re.search(options.match, Layer(seed).kind.__name__)]
    passed = [
        run(kept, isa, options.jobs, options.varying) for isa in options.isa or instruction_sets()
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
