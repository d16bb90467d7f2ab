"""Checks, before the extension is loaded, that torch is the one that it was built against.

torch's C++ interface changes with each minor version, and a mismatch would crash the process.
"""

import importlib.util
from pathlib import Path


def check(built_for: str, installed: str) -> None:
    if installed.split(".")[:2] != built_for.split(".")[:2]:
        raise ImportError(
            f"this build of stoker needs torch {built_for}, but torch {installed} is installed. "
            f"Install torch=={built_for}.*, or install stoker again from its source, "
            "with pip's --force-reinstall --no-cache-dir."
        )


def _built_for() -> str:
    extension = importlib.util.find_spec("stoker._C")
    if extension is None or extension.origin is None:
        raise ImportError("stoker's extension has not been built. Run `make` in its checkout.")
    # In a checkout, the extension is a link into the build folder.
    return Path(extension.origin).resolve().with_name("torch_version.txt").read_text().strip()


if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        f"this build of stoker needs torch {_built_for()}. Install torch=={_built_for()}.*.",
        name="torch",
    )
check(_built_for(), importlib.import_module("torch").__version__)
