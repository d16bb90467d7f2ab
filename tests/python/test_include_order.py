"""The check on includes that `make lint` runs."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "layers.py"


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)


def test_downward_includes_pass(tmp_path):
    run = check(
        tmp_path,
        {
            "src/driver/a.cpp": '#include "driver/a.h"\n#include "driver/forward/b.h"',
            "src/driver/forward/b.h": '#include <stoker/backend.h>\n#include "ir/c.h"',
            "src/python/cpython/d.h": "#include <pybind11/pybind11.h>\n#if PY_VERSION_HEX",
            "src/support/torch_version.h": "#if TORCH_VERSION_MINOR > 0",
            "include/stoker/ir/e.h": "#include <vector>\n#include <stoker/errors.h>",
        },
    )
    assert run.returncode == 0, run.stdout


def test_a_cycle_is_caught_at_its_upward_edge(tmp_path):
    run = check(
        tmp_path,
        {
            "src/driver/a.h": '#include "engine/b.h"',
            "src/engine/b.h": '#pragma once\n#include "driver/a.h"',
        },
    )
    assert run.returncode == 1
    assert run.stdout == "src/engine/b.h:2: includes driver/a.h, which is not below engine\n"


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("src/cpu/a.h", '#include "capture/b.h"', "not below cpu"),
        ("src/driver/forward/a.h", '#include "driver/function.h"', "not below driver/forward"),
        ("src/ir/a.h", "#  include <driver/function.h>", "not below ir"),
        ("src/ir/a.h", '#include "../driver/function.h"', "not below ir"),
        ("src/driver/a.h", '#include "ir/../api/modules.h"', "not below driver"),
        ("src/passes/a.h", "#include <stoker/backend_tools.h>", "not below passes"),
        ("include/stoker/ir/a.h", "#include <stoker/stoker.h>", "not below ir"),
        ("src/loops/a.h", "#include <llvm/IR/Module.h>", "includes LLVM"),
        ("src/api/a.h", "#include <torch/csrc/utils/pybind.h>", "includes Python"),
        ("src/python/guards/a.h", "#if PY_VERSION_HEX > 0", "tests Python's version"),
        ("src/support/a.h", "#if TORCH_VERSION_MINOR > 0", "tests torch's version"),
        ("src/jit/a.h", "#if LLVM_VERSION_MAJOR > 0", "tests LLVM's version"),
        ("src/new/a.h", "", "has no layer"),
        ("src/ir/new/a.h", "", "has no layer"),
        ("include/stoker/new.h", "", "has no layer"),
    ],
)
def test_faults_are_named(tmp_path, file, line, message):
    run = check(tmp_path, {file: line})
    assert run.returncode == 1
    assert run.stdout.startswith(f"{file}:1: ")
    assert message in run.stdout
