"""`stoker run`, which runs an unedited script under `stoker.enable()`.

Note [Running a script]
The command replaces its process with `python SCRIPT ARGS`, so `__main__`, `sys.path`, tracebacks
and the exit status are Python's own work. One folder, put first on PYTHONPATH, holds a
`sitecustomize` module, which Python imports before the script. That module calls `attach`, which
puts the environment back and waits for the script to import torch. Importing torch any sooner would
defeat the variables and paths that scripts set for it.
"""

from __future__ import annotations

import argparse
import atexit
import importlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import NoReturn

from _stoker_launcher.import_hook import after_import

_STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")
# Carries the options from `start` to `attach`.
_REQUEST_VARIABLE = "_STOKER_RUN"
# stoker is enabled as soon as torch is loaded, before a script can register a backend of its own.
_BACKENDS = ("auto", "cpu", "cuda", "reference")


def _fraction(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to 1, not {text!r}")
    return value


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stoker run",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Runs a script as `python` would, and compiles the training in it.",
        allow_abbrev=False,
    )
    parser.add_argument("--backend", choices=_BACKENDS, help="what runs the compiled programs")
    parser.add_argument(
        "--memory-budget",
        type=_fraction,
        metavar="SHARE",
        help="from 1 down to 0, how much a step or a forward saves rather than recomputes",
    )
    parser.add_argument("--quiet", action="store_true", help="print no summary at exit")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module by its name")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _interpreter_flags() -> list[str]:
    """Those of this process. torchrun passes -u, which the standard library's list leaves out."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [*flags, "-u"] if getattr(sys.__stdout__, "write_through", False) else flags


def start(arguments: argparse.Namespace) -> NoReturn:
    """Replaces this process with the one that runs the script."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser().error(f"name the {'module' if arguments.module else 'script'} to run")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser().error(
            "it cannot work under Python's -E, -I or -S. "
            "Leave that flag out, or call stoker.enable() in the script"
        )
    options = {"backend": arguments.backend, "memory_budget": arguments.memory_budget}
    path = os.environ.get("PYTHONPATH")
    request = {
        "options": {name: value for name, value in options.items() if value is not None},
        "quiet": arguments.quiet,
        "path": path,
    }
    environment = os.environ | {
        _REQUEST_VARIABLE: json.dumps(request),
        "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP_FOLDER, path])),
    }
    python = [sys.executable, *_interpreter_flags(), "-m" if arguments.module else "--"]
    os.execve(sys.executable, [*python, *command], environment)


@contextmanager
def _exit_on_failure() -> Iterator[None]:
    """An error would come out of `import torch`, and a script could take it for torch's own."""
    try:
        yield
    except Exception as error:
        sys.exit(f"stoker run: cannot enable stoker: {error}")


def _print_summary(stoker: ModuleType) -> None:
    # The script may have replaced or closed either stream.
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    summary = stoker._C.summary()
    with suppress(OSError, ValueError):
        print(summary, end="", file=sys.__stderr__, flush=True)


def attach() -> None:
    """Runs in the script's process, before the script."""
    request = json.loads(os.environ.pop(_REQUEST_VARIABLE))
    sys.path.remove(os.path.abspath(_STARTUP_FOLDER))
    if request["path"] is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environ["PYTHONPATH"] = request["path"]

    process = os.getpid()
    enabled: ModuleType | None = None

    @_exit_on_failure()
    def enable(stoker: ModuleType) -> None:
        nonlocal enabled
        stoker.enable(**request["options"])
        enabled = stoker

    def summarize() -> None:
        if enabled and os.getpid() == process and os.environ.get("RANK", "0") == "0":
            _print_summary(enabled)

    if not request["quiet"]:
        atexit.register(summarize)  # The first to be registered is the last to run.
    # Two steps, because a script may import stoker first, which is then only half loaded when
    # torch's import ends.
    after_import("stoker", enable)
    after_import("torch", _exit_on_failure()(lambda _: importlib.import_module("stoker")))
