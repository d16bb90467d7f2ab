"""A model, not a measurement, of how a step scales with threads, from timed tasks and barriers.

    python benchmarks/threads.py                   the full-size workloads
    python benchmarks/threads.py lora --stages 12  also the stages that lose the most

Each step is planned for so many threads, and its tasks are then run and timed on one. The model
deals them out as the thread pool does, and adds a barrier for each region. Every thread is taken to
be as fast as that one: it knows nothing of shared memory bandwidth, of NUMA or of lower clocks.
"""

from __future__ import annotations

import argparse
import heapq
import math
import os
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
import workloads
from tables import Row, markdown

import stoker
from stoker import _C

TURNS = 3

T = TypeVar("T")
#: For each region: its stage, the serial seconds before it, and the seconds of each task.
Trace = list[tuple[str, float, list[float]]]


@dataclass
class Region:
    stage: str
    serial: float
    tasks: list[float]

    def seconds(self, threads: int, barrier: float) -> float:
        return self.serial + (barrier + makespan(self.tasks, threads) if self.tasks else 0)


def makespan(tasks: list[float], threads: int) -> float:
    """A thread starts on its own share, and then takes from those of the next threads."""
    workers = min(threads, len(tasks))
    shares: list[deque[float]] = [deque() for _ in range(workers)]
    for index, task in enumerate(tasks):
        shares[index * workers // len(tasks)].append(task)
    clocks = [(0.0, worker) for worker in range(workers)]
    for _ in tasks:
        now, worker = heapq.heappop(clocks)
        share = next(share for share in shares[worker:] + shares[:worker] if share)
        heapq.heappush(clocks, (now + share.popleft(), worker))
    return max(clocks)[0]


def seconds_on(threads: int, step: Callable[[], object]) -> float:
    torch.set_num_threads(threads)
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def beside_one_thread(step: Callable[[], object], turn: Callable[[], T]) -> tuple[float, list[T]]:
    """Takes turns with a step on one thread, since a machine's speed drifts."""
    alone, results = zip(
        *[(seconds_on(1, step), turn()) for _ in range(1 + TURNS)][1:], strict=True
    )
    return min(alone), list(results)


def trace(threads: int, step: Callable[[], object]) -> Trace:
    torch.set_num_threads(threads)
    return _C.trace_tasks(step)


def least_of(traces: list[Trace]) -> list[Region]:
    """The least time of each task, so that no interrupt holds up a whole region."""
    usual = statistics.mode(map(len, traces))
    regions = []
    # An odd call does more than the replay.
    for same in zip(*(each for each in traces if len(each) == usual), strict=True):
        stages, serials, tasks = zip(*same, strict=True)
        regions.append(Region(stages[0], min(serials), list(map(min, zip(*tasks, strict=True)))))
    return regions


def print_losses(regions: list[Region], threads: int, barrier: float, count: int) -> None:
    lost: Counter[str] = Counter()
    for region in regions:
        lost[region.stage] += (
            region.seconds(threads, barrier) - (region.serial + sum(region.tasks)) / threads
        )
    for stage, seconds in lost.most_common(count):
        print(f"{seconds * 1e3:8.2f} ms idle in {stage or 'the call itself'}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(workloads.FULL_SIZE))
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--stages", type=int, default=0, help="how many to list")
    options = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)
    # A barrier is taken to be a tree, each level of which costs as much as one of this machine's.
    level = _C.barrier_seconds() / max(math.log2(cores), 1)
    rows: dict[str, Row] = {}
    for name in options.workloads:
        torch.set_num_threads(cores)
        workload = workloads.build(name)
        compiled = stoker.compile(workload.step, fullgraph=True)
        step = partial(compiled, *workload.batch())
        while compiled.stats().replays == 0:
            step()
        recordings = compiled.stats().recordings
        alone, times = beside_one_thread(step, partial(seconds_on, cores, step))
        rows[name] = {f"{cores} measured": alone / cores / min(times)}
        for threads in (cores, *options.threads):
            alone, traces = beside_one_thread(step, partial(trace, threads, step))
            regions = least_of(traces)
            barrier = level * math.log2(threads)
            seconds = sum(region.seconds(threads, barrier) for region in regions)
            rows[name][f"{threads} modelled"] = alone / threads / seconds
            if options.stages and threads in options.threads:
                work = sum(region.serial + sum(region.tasks) for region in regions)
                print(
                    f"{name}, {threads} threads: {seconds * 1e3:.1f} ms, {work * 1e3:.0f} of work"
                )
                print_losses(regions, threads, barrier, options.stages)
        if compiled.stats().recordings != recordings:
            raise SystemExit(f"{name} did not replay every step")
    print(f"Parallel efficiency. One level of a barrier takes {level * 1e6:.2f} us.\n")
    print(markdown(rows, [], {}))


if __name__ == "__main__":
    main()
