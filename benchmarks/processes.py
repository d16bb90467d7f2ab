"""Start-up time, whole runs and peak memory, which each need a process of their own.

Run as a script, this is that process: `processes.py startup|varying|memory WORKLOAD MODE`.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads
from modes import MODES
from tables import Row

FIRST_STEPS = 5
RUN_STEPS = {"molecules": 1000, "pairs": 200, "experts": 500}


def first_steps(name: str, mode: str) -> dict[str, float]:
    workload = workloads.build(name)
    batches = [workload.batch() for _ in range(FIRST_STEPS)]
    start = time.perf_counter()
    runner = MODES["step"][mode](workload)
    for batch in batches:
        runner.step(*batch)
    return {"seconds": time.perf_counter() - start}


def whole_run(name: str, mode: str) -> dict[str, float]:
    """Each step has a new batch, and the time to draw it does not count."""
    workload = workloads.build(name)
    batches = [workload.batch() for _ in range(RUN_STEPS[name])]
    runner = MODES["varying"][mode](workload)
    times = [runner.step(*batch) for batch in batches]
    return {"seconds": sum(times), "late ms": statistics.mean(times[len(times) // 2 :]) * 1e3}


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def memory_floor() -> float:
    """The resident MiB, without the free memory that a measurement could hide in."""
    ctypes.CDLL(None).malloc_trim(0)
    reset_peak()
    return megabytes("VmRSS")


def peaks(name: str, mode: str) -> dict[str, float]:
    """Peak resident memory, from the weights up, in the first steps and in later ones."""
    import stoker  # noqa: F401  In every mode, so that the library's own code is below the floor.

    workload = workloads.build(name)
    weights = sum(parameter.nbytes for parameter in workload.model.parameters()) / 2**20
    floor = memory_floor() - weights
    runner = MODES["step"][mode](workload)
    found = {}
    for phase in ("first", "later"):
        for _ in range(FIRST_STEPS):
            runner.step(*workload.batch())
        found[phase] = megabytes("VmHWM") - floor
        reset_peak()
    return found


def in_process(
    *arguments: str, script: str = __file__, **environment: str
) -> dict[str, float] | str:
    """What the script prints as JSON on its last line, or its error."""
    command = [sys.executable, script, *arguments]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if run.returncode != 0:
        return (run.stderr.strip().splitlines() or [f"exit status {run.returncode}"])[-1]
    return json.loads(run.stdout.splitlines()[-1])


def caches_in(folder: str) -> dict[str, str]:
    return {
        "STOKER_CACHE_DIR": f"{folder}/stoker",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        # Inductor keeps its precompiled headers under the temporary folder.
        "TMPDIR": folder,
    }


def measure_startup(name: str, modes: list[str]) -> Row:
    """The seconds that each compiler adds to eager's first steps, with cold and warm caches."""
    eager = in_process("startup", name, "eager")
    if isinstance(eager, str):
        return {"eager": eager}
    row: Row = {}
    for mode in modes:
        with tempfile.TemporaryDirectory() as folder:
            for warmth in ("cold", "warm"):
                run = in_process("startup", name, mode, **caches_in(folder))
                added = run if isinstance(run, str) else run["seconds"] - eager["seconds"]
                row[f"{mode} {warmth}"] = added
    return row


def measure_run(name: str, modes: list[str]) -> Row:
    """The seconds of a whole run with cold caches, and the mean step of its second half."""
    runs = {}
    for mode in modes:
        with tempfile.TemporaryDirectory() as folder:
            runs[mode] = in_process("varying", name, mode, **caches_in(folder))
    return {
        mode + suffix: run if isinstance(run, str) else run[figure]
        for figure, suffix in (("seconds", ""), ("late ms", " late"))
        for mode, run in runs.items()
    }


def measure_memory(name: str, modes: list[str]) -> Row:
    row: Row = {}
    for mode in modes:
        run = in_process("memory", name, mode, STOKER_CACHE_MB="0")
        for phase in ("first", "later"):
            row[f"{mode} {phase}"] = run if isinstance(run, str) else run[phase]
    return row


if __name__ == "__main__":
    measure = {"startup": first_steps, "varying": whole_run, "memory": peaks}[sys.argv[1]]
    print(json.dumps(measure(*sys.argv[2:])))
