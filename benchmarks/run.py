"""Measures stoker against PyTorch's own modes. docs/benchmarks.md describes each suite.

run.py                                 whole steps of all workloads, in every mode
run.py ppo rnn --modes eager,stoker    a quick look
run.py small --suite startup --json startup.json
run.py --suite varying                 whole runs on batches of ever new sizes
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import processes
import timing
import torch
from modes import MODES
from tables import Ratio, Row, markdown
from workloads import FULL_SIZE, LARGE, SMALL, VARYING

SETS = {
    "small": list(SMALL),
    "large": list(LARGE),
    "full": list(FULL_SIZE),
    "bf16": [f"{name}_bf16" for name in FULL_SIZE],
    "varying": list(VARYING),
}
PYTORCH_MODES = ("eager", "eager-fused", "inductor", "inductor-fused", "inductor-cpp")


@dataclass
class Suite:
    title: str
    modes: list[str]
    ratios: list[Ratio]
    workloads: tuple[str, ...] = (*SMALL, *LARGE, *FULL_SIZE)


SUITES = {
    "step": Suite(
        "A whole training step, in ms",
        list(MODES["step"]),
        [Ratio("vs best PyTorch", PYTORCH_MODES, "stoker"), Ratio("vs jax", ("jax",), "stoker")],
    ),
    "loss": Suite(
        "A training step with only the loss compiled, in ms",
        list(MODES["loss"]),
        [
            Ratio("backend vs inductor", ("inductor",), "stoker-backend"),
            Ratio("stoker vs eager", ("eager",), "stoker"),
        ],
    ),
    "backward": Suite(
        "Backward alone under compiled autograd, in ms",
        list(MODES["backward"]),
        [Ratio("vs eager", ("eager",), "stoker"), Ratio("vs inductor", ("inductor",), "stoker")],
    ),
    "varying": Suite(
        "A run with a new batch at each step and a cold cache, in s, and its late steps, in ms",
        list(MODES["varying"]),
        [
            Ratio("vs eager", ("eager-fused",), "stoker"),
            Ratio("vs inductor", ("inductor-dynamic",), "stoker"),
            Ratio("late vs eager", ("eager-fused late",), "stoker late"),
            Ratio("late vs inductor", ("inductor-dynamic late",), "stoker late"),
        ],
        tuple(VARYING),
    ),
    # The sizes of experts depend on values, so no program is compiled for one of them alone.
    "unseen": Suite(
        "A step at sizes never seen, and one compiled for those alone, in ms",
        ["stoker"],
        [Ratio("unseen / alone", ("stoker",), "alone")],
        ("molecules", "pairs"),
    ),
    "startup": Suite(
        "Time that compiling adds to the first five steps, in s",
        ["inductor", "stoker"],
        [Ratio(f"{c} ratio", (f"inductor {c}",), f"stoker {c}") for c in ("cold", "warm")],
    ),
    "memory": Suite(
        "Peak memory in the first five steps and in later ones, in MiB",
        ["eager", "stoker"],
        [Ratio(f"{p} / eager", (f"stoker {p}",), f"eager {p}") for p in ("first", "later")],
    ),
    "overhead": Suite(
        "A call on one tiny tensor, in microseconds", ["eager", "inductor", "stoker"], []
    ),
}


def suits(mode: str, name: str) -> bool:
    if mode == "jax":
        return name in ("ppo", "pinn", "rnn") and importlib.util.find_spec("jax") is not None
    # A C++ wrapper saves microseconds a kernel, and takes minutes to build for a large model.
    return mode != "inductor-cpp" or name in SMALL


def measure(suite: str, name: str, modes: list[str], seconds: float) -> Row:
    if suite == "startup":
        return processes.measure_startup(name, modes)
    if suite == "varying":
        return processes.measure_run(name, modes)
    if suite == "unseen":
        return timing.time_unseen_sizes(name)
    if suite == "memory":
        return processes.measure_memory(name, modes)
    if suite == "overhead":
        return timing.time_tiny_call(modes)
    return timing.time_modes(suite, name, [mode for mode in modes if suits(mode, name)], seconds)


def machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{(models or [platform.machine()])[0]}, {len(os.sched_getaffinity(0))} cores, "
        f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "workloads", nargs="*", help=", ".join([*SMALL, *LARGE, *FULL_SIZE, *VARYING, *SETS])
    )
    parser.add_argument("--suite", choices=SUITES, default="step")
    parser.add_argument("--modes", help="separated by commas; by default all that the suite has")
    parser.add_argument("--seconds", type=float, default=3, help="to time each mode for, at most")
    parser.add_argument("--json", type=Path, help="also write the measurements to this file")
    args = parser.parse_args()
    takes = SUITES[args.suite].workloads
    names = [name for given in args.workloads or takes for name in SETS.get(given, [given])]
    known_modes = SUITES[args.suite].modes
    args.modes = args.modes.split(",") if args.modes else known_modes
    plain = [name.removesuffix("_bf16") for name in names]
    for kind, given, known in (("workload", plain, takes), ("mode", args.modes, known_modes)):
        if unknown := [item for item in given if item not in known]:
            parser.error(f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    args.workloads = ["x + 1"] if args.suite == "overhead" else names
    return args


def main() -> int:
    args = parse_arguments()
    suite = SUITES[args.suite]
    rows: dict[str, Row] = {}
    for name in args.workloads:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        rows[name] = measure(args.suite, name, args.modes, args.seconds)
        if args.json:
            results = {"suite": args.suite, "title": suite.title, "machine": machine()}
            args.json.write_text(json.dumps(results | {"results": rows}, indent=2) + "\n")
    means = {f"geometric mean, {title}": names for title, names in SETS.items()}
    print(f"{suite.title} ({machine()})\n\n{markdown(rows, suite.ratios, means)}")
    ours = [value for row in rows.values() for key, value in row.items() if "stoker" in key]
    return 1 if any(isinstance(value, str) for value in ours) else 0


if __name__ == "__main__":
    sys.exit(main())
