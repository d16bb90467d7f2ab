"""Runs the conformance suites and the fuzzer. Exits with 1 on any wrong result or crash."""

import argparse
import collections
import functools
import os
import re
import sys
import time
import warnings

import torch

from . import fuzz
from .entries import SUITES, SWEEPS, entries_of, judge_entry
from .isolation import Crash, isolated
from .sizes import ops_with_shape_rules
from .suites import DTYPES, Choice
from .trial import Status, Verdict

# A device runs any entry in seconds, so one that takes this long hangs.
DEVICE_PATIENCE_SECONDS = 90
# Sizes seldom depend on the dtype, and each sample of a sweep takes some twenty calls.
SWEEP_DTYPES = (torch.float32,)
SWEEP_SAMPLES = 8
# With their numbers of programs.
FUZZERS = {"fuzz": 20_000, "sized-fuzz": 5_000}


def run_suite(suite: str, options: argparse.Namespace, swept: set[str]) -> bool:
    """Adds the ops that replayed at new sizes to `swept`."""
    dtypes, count = (SWEEP_DTYPES, SWEEP_SAMPLES) if suite in SWEEPS else (DTYPES, None)
    dtypes = tuple(getattr(torch, name) for name in options.dtypes or ()) or dtypes
    choice = Choice(options.seed, options.samples or count, dtypes, options.device)
    names = [entry.name for entry in entries_of(suite)]
    chosen = [index for index, name in enumerate(names) if re.search(options.match, name)]
    chosen = chosen[options.seed % options.every :: options.every]
    # CUDA does not survive a fork, and importing the samples starts it.
    how = {} if options.device == "cpu" else {"start": "spawn", "patience": DEVICE_PATIENCE_SECONDS}
    job = functools.partial(judge_entry, suite=suite, choice=choice, backend=options.backend)
    tally: collections.Counter[Status] = collections.Counter()
    for index, result in isolated(job, chosen, options.jobs, **how):
        verdict = Verdict(Status.CRASHED, result.cause) if isinstance(result, Crash) else result
        tally[verdict.status] += 1
        swept |= verdict.ops
        detail = "" if verdict.status == Status.GENERATED else " ".join(verdict.detail.split())
        print(f"{verdict.status.name.lower():10}{names[index]:44}{detail}".rstrip(), flush=True)
        if time.monotonic() > options.deadline:
            print(f"{suite}: out of time, with {len(chosen) - tally.total()} entries left")
            break
    counts = ", ".join(
        f"{tally[status]} {status.name.lower()}" for status in Status if tally[status]
    )
    print(f"{suite}: {tally.total()} entries: {counts}", flush=True)
    return tally[Status.WRONG] + tally[Status.CRASHED] == 0


def covers_the_shape_rules(swept: set[str]) -> bool:
    if missing := sorted(ops_with_shape_rules() - swept):
        print(f"These ops have a shape rule that no sample has tried: {' '.join(missing)}")
    return not missing


def fuzz_one(seed: int, backend: str, varying: bool) -> fuzz.Outcome:
    program = fuzz.generate(seed, varying)
    outcome = fuzz.run(program, backend)
    if outcome.fault:
        small = fuzz.shrink(program, lambda each: fuzz.run(each, backend).fault)
        outcome.fault = f"{fuzz.run(small, backend).fault}\n{small}"
    return outcome


def run_fuzzer(part: str, options: argparse.Namespace) -> bool:
    seeds = range(options.seed, options.seed + (options.programs or FUZZERS[part]))
    faults = replayed = 0
    job = functools.partial(
        fuzz_one, backend=options.backend or "cpu", varying=part == "sized-fuzz"
    )
    for seed, result in isolated(job, seeds, options.jobs):
        outcome = fuzz.Outcome(result.cause, 0) if isinstance(result, Crash) else result
        replayed += outcome.replays > 0
        if outcome.fault:
            faults += 1
            print(f"seed {seed}: {outcome.fault}\n", flush=True)
    print(f"{part}: {len(seeds)} programs: {replayed} replayed, {faults} wrong or crashed")
    return faults == 0


def main() -> int:
    parts = [*SUITES, *FUZZERS]
    dtypes = [str(dtype).removeprefix("torch.") for dtype in DTYPES]
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--match", default="", help="a pattern for the names of entries")
    parser.add_argument("--every", type=int, default=1, help="take one entry in so many")
    parser.add_argument(
        "--samples", type=int, help="for each entry and dtype (default: all, or 8 in a sweep)"
    )
    parser.add_argument("--dtypes", nargs="+", choices=[*dtypes, "float16", "bool"])
    parser.add_argument("--programs", type=int, help="for each fuzzer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", help="default: stoker's own choice")
    parser.add_argument("--library", help="to load first, for a backend that it registers")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of the samples")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="for the suites in all")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    options.deadline = time.monotonic() + options.seconds
    if options.library:
        torch.ops.load_library(options.library)
    if options.device != "cpu":
        options.only = [part for part in options.only if part in SUITES and part not in SWEEPS]
        if not options.only:
            parser.error("the fuzzers and the sweeps over sizes run only on the CPU")
    # OpenMP's threads do not survive a fork, so the parent must never start any.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    swept: set[str] = set()
    passed = [
        run_fuzzer(part, options) if part in FUZZERS else run_suite(part, options, swept)
        for part in options.only
    ]
    is_whole = not (options.match or options.every > 1 or options.samples or options.dtypes)
    if is_whole and set(SWEEPS) <= set(options.only) and time.monotonic() < options.deadline:
        passed.append(covers_the_shape_rules(swept))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
