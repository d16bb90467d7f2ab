"""Each shape of product in a workload, alone, against MKL and oneDNN, in GFLOP/s.

    python benchmarks/products.py distilgpt2 lora_bf16

A product's operands take turns from a pool larger than the caches, as a model's weights do.
"""

from __future__ import annotations

import argparse
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
import workloads
from tables import Row, markdown
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import stoker

POOL_BYTES = 128 << 20
LARGEST_POOL = 16
TURNS = 5


class Shape(NamedTuple):
    rows: int
    depth: int
    columns: int
    #: "n" for an operand with contiguous rows, and "t" for a transposed one.
    layouts: str
    dtype: torch.dtype

    def operands(self) -> tuple[Tensor, Tensor]:
        def matrix(rows: int, columns: int, layout: str) -> Tensor:
            x = torch.randn(rows * columns, dtype=self.dtype)
            return x.view(rows, columns) if layout == "n" else x.view(columns, rows).T

        return (
            matrix(self.rows, self.depth, self.layouts[0]),
            matrix(self.depth, self.columns, self.layouts[1]),
        )


class ShapeCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.shapes: Counter[Shape] = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            a, b = args[-2:]
            layouts = "".join("n" if x.stride(1) == 1 else "t" for x in (a, b))
            self.shapes[Shape(*a.shape, b.size(1), layouts, a.dtype)] += 1
        return op(*args, **(kwargs or {}))


def by_onednn(a: Tensor, b: Tensor) -> Tensor:
    """It takes an `a` with contiguous rows, so a transposed one pays for a copy."""
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


def gigaflops(shape: Shape) -> Row:
    size = (shape.rows + shape.columns) * shape.depth * shape.dtype.itemsize
    pool = [shape.operands() for _ in range(min(max(POOL_BYTES // size, 1), LARGEST_POOL))]
    results = [torch.empty(shape.rows, shape.columns, dtype=shape.dtype) for _ in pool]

    def over_pool(multiply: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], list[Tensor]]:
        return lambda: [multiply(a, b) for a, b in pool]

    def by_aten() -> None:
        for (a, b), result in zip(pool, results, strict=True):
            torch.mm(a, b, out=result)

    ours = stoker.compile(by_aten, fullgraph=True)
    modes = {"ATen": by_aten, "oneDNN": over_pool(by_onednn), "stoker": ours}
    while ours.stats().replays == 0:
        ours()
    least = dict.fromkeys(modes, float("inf"))
    for _ in range(TURNS):
        for name, run in modes.items():
            start = time.perf_counter()
            run()
            least[name] = min(least[name], time.perf_counter() - start)
    work = 2 * shape.rows * shape.depth * shape.columns * len(pool) / 1e9
    return {name: work / seconds for name, seconds in least.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="+")
    rows: dict[str, Row] = {}
    for name in parser.parse_args().workloads:
        workload = workloads.build(name)
        with ShapeCounter() as counter:
            workload.loss(*workload.batch()).backward()
        for shape, count in counter.shapes.items():
            title = f"{name}: {shape.rows} x {shape.depth} x {shape.columns} {shape.layouts}"
            rows[f"{title}, {count} times"] = gigaflops(shape)
    print(markdown(rows, [], {}))


if __name__ == "__main__":
    main()
