"""The build backend for pip: scikit-build-core, pointed at the torch that the user already has.

Note [The user's torch]
torch has no stable C++ interface for this work, so a build fits one minor version of it. Installers
build in an environment of their own, which hides the user's torch. So this backend asks the
interpreter that is being installed into where its torch is.

The package does not list torch among its requirements. If it did, `--force-reinstall`, or a wheel
that pip has cached from another environment, would replace the user's. The version tells which
torch fits, as in 0.1.0+torch2.13, and python/stoker/_torch_version.py checks that on import.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

_ROOT = Path(__file__).parents[1]
_MINOR = r"(\d+\.\d+)"
# The current folder is dropped from the path, as pip drops it.
_PRINT_TORCH = """
import importlib.util, sys
sys.path = list(filter(None, sys.path))
print(getattr(importlib.util.find_spec("torch"), "origin", None) or "")
"""


class Torch(NamedTuple):
    folder: Path
    minor_version: str


def _stop(message: str) -> NoReturn:
    sys.exit(f"stoker: {message}")


def _read(file: Path, pattern: str) -> tuple[str, ...]:
    found = re.search(pattern, file.read_text(encoding="utf-8"))
    if found is None:
        _stop(f"{file} has nothing like {pattern}")
    return found.groups()


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _check_python() -> None:
    header = _ROOT / "src/python/cpython/objects.h"
    first, last = _read(header, f"supports Python {_MINOR} to {_MINOR}")
    version = "{}.{}".format(*sys.version_info)
    if sys.platform != "linux":
        _stop("only Linux is supported. Use a container or a virtual machine.")
    if not _numbers(first) <= _numbers(version) <= _numbers(last):
        _stop(f"Python {version} is not supported. Use Python {first} to {last}.")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        _stop(f"free-threaded Python is not supported. Use the ordinary build of Python {version}.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        _stop(f"Python's headers are missing. On Debian or Ubuntu, install python{version}-dev.")


def _ask_installer() -> tuple[str, str]:
    """The interpreter that is being installed into, and the `__init__.py` of its torch or ""."""
    installer = Path("/proc", str(os.getppid()))

    def strings(name: str) -> list[str]:
        return os.fsdecode((installer / name).read_bytes()).split("\0")

    # Isolation has replaced PYTHONPATH, PYTHONNOUSERSITE and VIRTUAL_ENV in this process.
    environment = dict(line.split("=", 1) for line in strings("environ") if "=" in line)
    folder = (installer / "cwd").resolve()
    if (installer / "exe").resolve().name.startswith("python"):
        python = strings("cmdline")[0]
    else:  # uv's defaults: the active environment, the nearest .venv, the system's Python.
        venvs = [parent / ".venv" for parent in (folder, *folder.parents)]
        venv = environment.get("VIRTUAL_ENV") or next(filter(Path.is_dir, venvs), None)
        python = str(Path(venv, "bin/python") if venv else Path(sys.executable).resolve())
    answer = subprocess.check_output([python, "-c", _PRINT_TORCH], env=environment, cwd=folder)
    return python, os.fsdecode(answer.splitlines()[-1])


def _torch_folder(supported: str) -> Path:
    if named := os.environ.get("STOKER_TORCH_DIR"):
        return Path(named)
    spec = importlib.util.find_spec("torch")
    if spec is not None and spec.origin is not None:  # The build is not isolated.
        return Path(spec.origin).parent
    try:
        python, origin = _ask_installer()
    except (OSError, subprocess.CalledProcessError) as error:
        _stop(f"cannot look for torch ({error}). Set STOKER_TORCH_DIR to torch's folder.")
    if not origin:
        _stop(
            f"{python} has no torch. Run `pip install '{supported}'` first, "
            "or set STOKER_TORCH_DIR to torch's folder."
        )
    return Path(origin).parent


def find_torch() -> Torch:
    """The torch to build against. Exits with one line if stoker cannot be built for it here."""
    _check_python()
    header = _ROOT / "src/support/torch_version.h"
    first, last = _read(header, f"supports torch {_MINOR} to {_MINOR}")
    major, minor = _numbers(last)
    supported = f"torch>={first},<{major}.{minor + 1}"
    folder = _torch_folder(supported)
    for part in ("version.py", "include/ATen/ATen.h", "lib/libtorch_python.so"):
        if not (folder / part).exists():
            _stop(f"{folder} has no {part}. Use a torch from `pip install '{supported}'`.")
    version, minor_version = _read(folder / "version.py", f"__version__ = .({_MINOR}[^'\"]*)")
    if not _numbers(first) <= _numbers(minor_version) <= _numbers(last):
        _stop(f"torch {version} is not supported. Run `pip install '{supported}'` first.")
    return Torch(folder, minor_version)


class Version:
    """Gives scikit-build-core the package's version."""

    def build_state(self, state: str) -> None:
        # A source archive fits any torch, and what is built from it must keep its version.
        self._is_plain = state == "sdist" or (_ROOT / "PKG-INFO").exists()

    def dynamic_metadata(self, settings: object, project: object) -> dict[str, str]:
        (version,) = _read(_ROOT / "CMakeLists.txt", r"project\(stoker VERSION (\S+)")
        label = "" if self._is_plain else f"+torch{find_torch().minor_version}"
        return {"version": version + label}


# The hooks of PEP 517 and PEP 660. Those that are not here are scikit-build-core's.


def __getattr__(hook: str) -> Any:
    return getattr(importlib.import_module("scikit_build_core.build"), hook)


def _with_torch(hook: str, settings: dict[str, Any] | None) -> Any:
    # Before scikit-build-core is imported, since a Python that is too old has none.
    define = {"cmake.define.STOKER_TORCH_DIR": str(find_torch().folder)}
    return functools.partial(__getattr__(hook), config_settings={**define, **(settings or {})})


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> Any:
    return _with_torch("get_requires_for_build_wheel", config_settings)()


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> Any:
    return _with_torch("get_requires_for_build_editable", config_settings)()


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> Any:
    build = _with_torch("build_wheel", config_settings)
    return build(wheel_directory, metadata_directory=metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> Any:
    build = _with_torch("build_editable", config_settings)
    return build(wheel_directory, metadata_directory=metadata_directory)
