"""Judges the entries of a suite, in a worker process."""

import functools
import warnings
from dataclasses import replace

import torch

from .exclusions import NOT_RESIZED, UNSPECIFIED_WHEN_RESIZED, is_excluded
from .idioms import idiom_entries
from .sizes import judge_sizes
from .suites import Choice, Entry, module_entries, op_entries, optimizer_entries
from .trial import Status, Verdict, judge

SUITES = {
    "ops": (op_entries, judge),
    "modules": (module_entries, judge),
    "optimizers": (optimizer_entries, judge),
    "sized-ops": (op_entries, judge_sizes),
    "sized-modules": (module_entries, judge_sizes),
    "sized-idioms": (idiom_entries, judge_sizes),
}
SWEEPS = [name for name, (_, how) in SUITES.items() if how is judge_sizes]


@functools.cache
def entries_of(suite: str) -> list[Entry]:
    """Also prepares the process, which may be a new one."""
    torch.set_num_threads(1)
    with torch.backends.__allow_nonbracketed_mutation():
        torch.backends.cudnn.allow_tf32 = False
    warnings.simplefilter("ignore")
    return SUITES[suite][0]()


def judge_entry(index: int, suite: str, choice: Choice, backend: str | None) -> Verdict:
    entry = entries_of(suite)[index]
    if suite in SWEEPS and entry.name in NOT_RESIZED:
        return Verdict(Status.SKIPPED, "eager is unsafe at other sizes")
    worst = Verdict(Status.SKIPPED, "no sample in these dtypes")
    faults = []
    ops: frozenset[str] = frozenset()
    for sample in entry.samples(choice):
        sample.has_values &= not is_excluded(entry.name, sample.label)
        sample.has_values &= suite not in SWEEPS or entry.name not in UNSPECIFIED_WHEN_RESIZED
        sample.device = choice.device
        verdict = SUITES[suite][1](sample, backend)
        ops |= verdict.ops
        if choice.device == "cuda":
            torch.cuda.synchronize()  # If the context is broken, this ends the worker.
        if verdict.status == Status.WRONG:
            faults.append(f"{sample.label}: {verdict.detail}")
        if verdict.status > worst.status or worst.status == Status.SKIPPED:
            worst = Verdict(verdict.status, f"{sample.label}: {verdict.detail}")
    return Verdict(Status.WRONG, " | ".join(faults)) if faults else replace(worst, ops=ops)
