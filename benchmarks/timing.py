"""Steady-state timings, with the modes taking turns so that they all meet the same machine."""

from __future__ import annotations

import statistics
import sys
import timeit

import torch
import workloads
from modes import MODES, Runner
from tables import Row, failure

WARM_UP_STEPS = 6
ROUNDS = 5
LONGEST_TURN = 200
SETTLING_STEPS = 30
UNSEEN_SIZES = 40


def replays() -> int:
    return sys.modules["stoker"].stats().replays if "stoker" in sys.modules else 0


def time_modes(suite: str, name: str, modes: list[str], seconds: float) -> Row:
    """The median milliseconds of a step in each mode. The slowest is timed for about `seconds`."""
    torch.compiler.reset()
    row: Row = {}
    runners: dict[str, Runner] = {}
    slowest = 1e-6
    for mode in modes:
        workload = workloads.build(name)
        try:
            runner = MODES[suite][mode](workload)
            times = [runner.step(*runner.convert(workload.batch())) for _ in range(WARM_UP_STEPS)]
        except Exception as error:
            row[mode] = failure(error)
        else:
            runners[mode] = runner
            slowest = max(slowest, min(times))

    samples: dict[str, list[float]] = {mode: [] for mode in runners}
    steps = max(1, min(LONGEST_TURN, round(seconds / ROUNDS / slowest)))
    for _ in range(ROUNDS):
        # The first step of a turn pays for the caches and threads that the last mode left behind.
        batches = [workload.batch() for _ in range(1 + steps)]
        for mode, runner in runners.items():
            converted = [runner.convert(batch) for batch in batches]
            before = replays()
            samples[mode] += [runner.step(*batch) for batch in converted][1:]
            if mode.startswith("stoker") and replays() - before < len(batches):
                row[mode] = "did not replay"
    return {mode: row.get(mode) or statistics.median(samples[mode]) * 1e3 for mode in modes}


def time_unseen_sizes(name: str) -> Row:
    """The median milliseconds of a step at sizes that it has never seen, and at those alone."""
    workload = workloads.build(name)
    general = MODES["step"]["stoker"](workload)
    samples: dict[str, list[float]] = {"stoker": [], "alone": []}
    seen: set[tuple[torch.Size, ...]] = set()

    def unseen_batch() -> tuple[torch.Tensor, ...]:
        batch = workload.batch()
        while (sizes := tuple(tensor.shape for tensor in batch)) in seen:
            batch = workload.batch()
        seen.add(sizes)
        return batch

    for _ in range(SETTLING_STEPS):
        general.step(*unseen_batch())
    other = workloads.build(name)
    for _ in range(UNSEEN_SIZES):
        batch = unseen_batch()
        alone = MODES["step"]["stoker"](other)
        # Only the last of each counts. The others bring its weights and its code into the cache.
        for mode, runner, batches in (
            ("alone", alone, [batch] * (WARM_UP_STEPS + 3)),
            ("stoker", general, [unseen_batch(), unseen_batch(), unseen_batch(), batch]),
        ):
            for each in batches:
                before, seconds = replays(), runner.step(*each)
            if replays() == before:
                return {mode: "did not replay"}
            samples[mode].append(seconds)
    return {mode: statistics.median(times) * 1e3 for mode, times in samples.items()}


def time_tiny_call(modes: list[str]) -> Row:
    """The microseconds of a call that adds to one tensor of four numbers."""

    def function(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    row: Row = {}
    x = torch.ones(4)
    for mode in modes:
        if mode == "stoker":
            import stoker

            call = stoker.compile(function, fullgraph=True)
        else:
            call = torch.compile(function) if mode == "inductor" else function
        timer = timeit.Timer("call(x)", globals={"call": call, "x": x})
        timer.timeit(WARM_UP_STEPS)
        row[mode] = statistics.median(timer.repeat(9, 2000)) / 2000 * 1e6
    return row
