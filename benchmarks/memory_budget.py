"""What a compiled forward saves, and what forward and backward cost, at each `memory_budget`.

    python benchmarks/memory_budget.py gpt2 --chart docs/memory_budget.svg
    python benchmarks/memory_budget.py gpt2 --step

With --step, it is the arena and the time of a whole step, optimizer included.
Times are the processor time of one thread, the least of a few turns.
"""

from __future__ import annotations

import argparse
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
import workloads
from tables import Row, markdown
from torch import Tensor

import stoker

BUDGETS = (1.0, 0.7, 0.5, 0.3, 0.0)
WARM_UP_STEPS = 3
TURNS = 3
UNITS = {"KiB": 2**10, "MiB": 2**20}
WIDTH, HEIGHT, MARGIN = 560, 320, 56


def measure(workload: workloads.Workload, loss: Callable[..., Tensor]) -> tuple[float, float]:
    """The megabytes that one call saves, parameters aside, and its milliseconds with backward."""
    parameters = {p.untyped_storage().data_ptr() for p in workload.model.parameters()}
    saved = {}

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in parameters:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    batch = workload.batch()
    workload.model.zero_grad()
    start = time.thread_time()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        value = loss(*batch)
    value.backward()
    return sum(saved.values()) / 1e6, (time.thread_time() - start) * 1e3


def measure_step(name: str, budget: float) -> tuple[float, float]:
    """The megabytes of a whole step's arena, and its milliseconds."""
    workload = workloads.build(name)
    step = stoker.compile(workload.step, fullgraph=True, memory_budget=budget)
    batch = workload.batch()
    # The first step also makes the optimizer's state.
    for _ in range(WARM_UP_STEPS + 1):
        step(*batch)
    arena = re.search(r"arena: ([\d.]+) (\w+)", step.explain(kernels=True))
    if step.stats().replays == 0 or arena is None:
        raise SystemExit(step.explain())
    times = []
    for _ in range(TURNS):
        start = time.thread_time()
        step(*batch)
        times.append(time.thread_time() - start)
    return float(arena[1]) * UNITS[arena[2]] / 1e6, min(times) * 1e3


def step_rows(name: str) -> dict[str, Row]:
    points = {f"{budget:g}": measure_step(name, budget) for budget in BUDGETS}
    return {
        budget: {"arena, MB": arena, "share of the default's": arena / points["1"][0], "ms": cost}
        for budget, (arena, cost) in points.items()
    }


def chart(points: dict[str, tuple[float, float]]) -> str:
    right, top = (1.1 * max(values) for values in zip(*points.values(), strict=True))
    floor = HEIGHT - MARGIN

    def place(saved: float, cost: float) -> tuple[int, int]:
        return round(MARGIN + saved / right * (WIDTH - 80)), round(
            floor * (1 - cost / top) + 8 * cost / top
        )

    def text(x: int, y: int, words: object, anchor: str = "middle") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'

    curve = " ".join("{},{}".format(*place(*points[name])) for name in points if name != "eager")
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<path d="M{MARGIN} 8V{floor}H{WIDTH - 16}" fill="none" stroke="gray"/>',
        f'<polyline points="{curve}" fill="none" stroke="steelblue"/>',
        text(WIDTH // 2, HEIGHT - 14, "saved for the backward, MB"),
        f'<g transform="rotate(-90)">{text(-floor // 2, 14, "forward and backward, ms")}</g>',
    ]
    for quarter in range(4):
        saved, cost = (float(f"{limit / 4:.1g}") * quarter for limit in (right, top))
        x, y = place(saved, cost)
        parts += [text(x, floor + 16, f"{saved:g}"), text(MARGIN - 6, y + 4, f"{cost:g}", "end")]
    for name, point in points.items():
        x, y = place(*point)
        color = "gray" if name == "eager" else "steelblue"
        parts += [
            f'<circle cx="{x}" cy="{y}" r="4" fill="{color}"/>',
            text(x + 4, y - 8, name, "start"),
        ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=workloads.WORKLOADS | workloads.FULL_SIZE)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--step", action="store_true", help="compile the whole step")
    kind.add_argument("--chart", type=Path, help="also draw the results into this SVG file")
    options = parser.parse_args()

    torch.set_num_threads(1)
    if options.step:
        print(markdown(step_rows(options.workload), [], {}))
        return
    workload = workloads.build(options.workload)
    losses = {"eager": workload.loss}
    for budget in BUDGETS:
        loss = stoker.compile(workload.loss, fullgraph=True, memory_budget=budget)
        for _ in range(WARM_UP_STEPS):
            measure(workload, loss)
        if loss.stats().replays == 0:
            raise SystemExit(loss.explain())
        losses[f"{budget:g}"] = loss

    turns = [{name: measure(workload, f) for name, f in losses.items()} for _ in range(TURNS)]
    points = {name: min(turn[name] for turn in turns) for name in losses}
    rows: dict[str, Row] = {
        name: {"saved, MB": saved, "share of eager's": saved / points["eager"][0], "ms": cost}
        for name, (saved, cost) in points.items()
    }
    print(markdown(rows, [], {}))
    if options.chart:
        options.chart.write_text(chart(points))


if __name__ == "__main__":
    main()
