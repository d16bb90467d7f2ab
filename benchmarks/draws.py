"""The time of a random number, in eager and in a replay, which draws the same numbers."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import stoker

COUNT = 1 << 20
ROUNDS = 200
DRAWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "dropout": F.dropout,
    "rand": torch.rand_like,
    "randn": torch.randn_like,
}


def nanoseconds(draw: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> float:
    start = time.perf_counter_ns()
    draw(x)
    return (time.perf_counter_ns() - start) / COUNT


def main() -> None:
    x = torch.ones(COUNT)
    for name, draw in DRAWS.items():
        compiled = stoker.compile(draw, fullgraph=True)
        rounds = [(nanoseconds(draw, x), nanoseconds(compiled, x)) for _ in range(ROUNDS)]
        eager, ours = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"{name}: {ours:.2f} ns an element, against eager's {eager:.2f}")


if __name__ == "__main__":
    main()
