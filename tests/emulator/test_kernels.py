"""The CUDA backend's kernels for every workload, with no GPU: run on the host, and assembled."""

import functools
import importlib.resources
import re
import subprocess
from pathlib import Path

import pytest
import torch
import workloads
from accuracy import assert_as_accurate_as_eager, replayed_outcome
from kinks import Kinks

import stoker

# In a checkout, the extension is a link into the build folder.
BUILD = Path(stoker._C.__file__).resolve().parent
EMULATOR = BUILD / "tests" / "cpp" / "libcuda_emulator.so"
# Turing, Ampere and Hopper.
ARCHITECTURES = (75, 80, 90)
WORKLOADS = [
    pytest.param(name, marks=[] if name == "ppo" else [pytest.mark.slow])
    for name in workloads.WORKLOADS
]


@pytest.fixture(autouse=True)
def emulator(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "cache"))
    torch.ops.load_library(EMULATOR)


@pytest.mark.parametrize("name", WORKLOADS)
def test_emulated_replay_is_as_accurate_as_eager(name, monkeypatch):
    kinks = Kinks(monkeypatch)
    workload, twin = (kinks.watch(workloads.build(name)) for _ in range(2))
    step = stoker.compile(workload.step, fullgraph=True, backend="cuda-emulator")
    replay = replayed_outcome(workload, step)
    assert_as_accurate_as_eager(twin, kinks, kinks.seen, *replay)


def spilled_bytes(architecture, kernel):
    ptxas = importlib.resources.files("nvidia.cuda_nvcc") / "bin" / "ptxas"
    command = [ptxas, "-v", f"-arch=sm_{architecture}", kernel, "-o", kernel.with_suffix(".cubin")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return int(re.search(r"(\d+) bytes spill stores", done.stderr)[1])


@pytest.mark.parametrize("name", WORKLOADS)
def test_ptxas_accepts_every_kernel(name, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_PTX_DIR", str(tmp_path))
    workload = workloads.build(name)
    replayed_outcome(workload, stoker.compile(workload.step, fullgraph=True, backend="cuda-ptx"))
    kernels = sorted(tmp_path.glob("*.ptx"))
    assert len(kernels) > 1
    # Each thread would have its own copy of the table of arguments there.
    assert not [kernel.name for kernel in kernels if ".local" in kernel.read_text()]
    # LLVM ignores a mark that is in the form of another of its versions.
    assert all(re.search(r"\.entry [^{]*\.maxntid \d", kernel.read_text()) for kernel in kernels)
    for architecture in ARCHITECTURES:
        spills = list(map(functools.partial(spilled_bytes, architecture), kernels))
        print(
            f"{name} on sm_{architecture}: {sum(map(bool, spills))} of {len(kernels)} kernels "
            f"spill, at most {max(spills)} bytes"
        )
