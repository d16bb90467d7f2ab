"""Fuzzes the guards and the tape. Exits with 1 if any program differs from eager or crashes."""

import argparse
import collections
import functools
import gc
import importlib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..isolation import Crash, isolated
from . import tape
from .choices import Indices, shrink
from .compare import Outcome, run, standalone
from .generate import Program
from .generate import generate as generate_guards
from .ways import WAYS

Generate = Callable[[int | Indices], Program]

FAMILIES: dict[str, Generate] = {"guards": generate_guards, "tape": tape.generate}
PATIENCE_SECONDS = 60
# Shrinking a program that hangs waits this long many times.
ATTEMPT_SECONDS = 5


@dataclass
class Failure:
    seed: int
    fault: str
    program: Program


def run_isolated(program: Program, way: str) -> Outcome:
    [(_, result)] = isolated(functools.partial(run, way_name=way), [program], 1, ATTEMPT_SECONDS)
    return Outcome(fault=result.cause) if isinstance(result, Crash) else result


def shrunken(
    seed: int, generate: Generate, way: str, runner: Callable[[Program, str], Outcome] = run
) -> Failure:
    faults: dict[str, str | None] = {}

    def fault_of(program: Program) -> str | None:
        if program.source not in faults:
            faults[program.source] = runner(program, way).fault
        return faults[program.source]

    small = generate(shrink(generate(seed).indices, lambda indices: fault_of(generate(indices))))
    return Failure(seed, fault_of(small) or "it failed only after the programs before it", small)


def shrink_all(seeds: list[int], generate: Generate, way: str, jobs: int) -> list[Failure]:
    """Those that end a worker are shrunk with a process for each attempt."""
    job = functools.partial(shrunken, generate=generate, way=way)
    results = list(isolated(job, seeds, jobs, PATIENCE_SECONDS))
    return [
        shrunken(seed, generate, way, run_isolated) if isinstance(result, Crash) else result
        for seed, result in results
    ]


def print_failures(failures: list[Failure], way: str) -> None:
    groups = collections.defaultdict(list)
    for failure in sorted(failures, key=lambda failure: failure.seed):
        groups[failure.program.rules].append(failure)
    for rules, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        first = group[0]
        print(f"#### {len(group)} failed, such as seed {first.seed}, by way of:")
        print(*(f"#   {rule}" for rule in rules), f"# {first.fault}", sep="\n")
        print(standalone(first.program, way), end="\n\n")
    topics = collections.Counter(" and ".join(each.program.topics) for each in failures)
    print_counts(f"{len(failures)} shrunk to {len(groups)} groups, by subject", topics)


def print_counts(title: str, counts: collections.Counter) -> None:
    if counts:
        print(f"{title}:", *(f"{n:7} {text}" for text, n in counts.most_common()), sep="\n")


def print_causes(outcomes: dict[int, Outcome]) -> None:
    """Why programs did not replay, each cause with one seed."""
    for title in ("refusal", "invalid"):
        seeds = collections.defaultdict(list)
        for seed, outcome in outcomes.items():
            if (cause := getattr(outcome, title)) and not outcome.replayed:
                cause = re.sub(r"^.*? because | \(\S+:\d+\).*", "", cause.splitlines()[0])
                seeds[re.sub(r"`[pqr][\d_].*?`|[-\d.]{3,}", "_", cause)].append(seed)
        counts = {f"{cause} (seed {min(each)})": len(each) for cause, each in seeds.items()}
        print_counts(title, collections.Counter(counts))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.conformance.host", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--family", choices=FAMILIES, help="by default, --count programs of each")
    parser.add_argument("--way", choices=WAYS, default="compile", help="how the step is served")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--match", default="", help="run only programs with this pattern in them")
    parser.add_argument("--shrink", type=int, default=200, help="at most so many failures")
    parser.add_argument("--causes", action="store_true", help="list why programs did not replay")
    parser.add_argument("--show", action="store_true", help="print the programs, and run none")
    return parser.parse_args()


def summary(outcomes: list[Outcome], way: str) -> str:
    replayed = sum(each.replayed for each in outcomes)
    shares = f"{replayed / max(len(outcomes), 1):.1%}"
    if way == "compile":
        calls = sum(each.calls for each in outcomes)
        replays = sum(each.whole_replays for each in outcomes)
        shares = f"whole ({shares}, and {replays / max(calls, 1):.1%} of calls)"
    else:
        shares = f"({shares})"
    invalid = sum(each.invalid is not None for each in outcomes)
    failed = sum(bool(each.fault) for each in outcomes)
    return (
        f"{len(outcomes)} programs: {replayed} replayed {shares}, "
        f"{invalid} invalid, {failed} wrong or crashed"
    )


def fuzz(family: str, options: argparse.Namespace) -> bool:
    """Whether every program matched eager."""
    generate = FAMILIES[family]
    seeds = range(options.seed, options.seed + options.count)
    if options.match:
        seeds = [seed for seed in seeds if re.search(options.match, generate(seed).source)]
    if options.show:
        print(*(standalone(generate(seed), options.way) for seed in seeds), sep="\n\n")
        return True
    # OpenMP's threads do not survive a fork, so the parent must never start any.
    torch.set_num_threads(1)
    # Optimizers import it on first use, which would cost each new worker seconds.
    importlib.import_module("torch._dynamo")
    gc.freeze()
    results = isolated(
        lambda seed: run(generate(seed), options.way), seeds, options.jobs, PATIENCE_SECONDS
    )
    outcomes = {
        seed: Outcome(fault=result.cause) if isinstance(result, Crash) else result
        for seed, result in results
    }
    failed = sorted(seed for seed, outcome in outcomes.items() if outcome.fault)
    failures = shrink_all(failed[: options.shrink], generate, options.way, options.jobs)
    print_failures(failures, options.way)
    if rest := failed[options.shrink :]:
        print("not shrunk: seeds", *rest)
    if options.causes:
        print_causes(outcomes)
    print(f"host, {family}, {options.way}: {summary(list(outcomes.values()), options.way)}")
    return not failed


def main() -> int:
    options = parse_options()
    families = [options.family] if options.family else FAMILIES
    matched = [fuzz(family, options) for family in families]
    return 0 if all(matched) else 1


if __name__ == "__main__":
    sys.exit(main())
