"""Fails on an include that points upward, and on a library that is included outside its folder.

A folder may include its own headers and those of the rows below its own. docs/architecture.md says
what each folder is for.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# The rows of each folder under src/ that has subfolders, top first. "." is the folder's own files.
LAYERS = {
    "": [
        "api python",
        "export compiled_autograd optim",
        "deferral",
        "driver",
        "backends",
        "capture cpu cuda reference",
        "engine jit",
        "passes loops",
        "runtime cache report",
        "ir",
        "support",
    ],
    "python": ["bindings", "descent", "host", "optim", "guards", "tape", "snapshot", "cpython"],
    "python/guards": ["natives", "."],
    "driver": [".", "forward", "variants", "program", "host", "policy"],
    "cpu": [".", "specialize run", "schedule", "kernels random", "products"],
    "cuda": [".", "run", "plan", "kernels", "gpu"],
    "passes": ["partition", ".", "lowering simplify"],
}

# The folder that each installed header, or folder of them, belongs to.
PUBLIC_HEADERS = {
    "stoker/stoker.h": "api",
    "stoker/detail": "api",
    "stoker/export.h": "export",
    "stoker/compiled_autograd.h": "compiled_autograd",
    "stoker/backend_tools.h": "backends",
    "stoker/backend.h": "runtime",
    "stoker/ir": "ir",
    "stoker/errors.h": "support",
    "stoker/stats.h": "support",
}

# What a line must not do outside the folders and files that are named.
CONFINED = [
    (r"#include <llvm[-/]", "includes LLVM", "jit cpu cuda/kernels"),
    (
        r"#include <(pybind11/|Python\.h|torch/csrc/(\S*/)?(py|utils/py))",
        "includes Python",
        "python",
    ),
    (r".*\bPY_(VERSION_HEX|MINOR_VERSION)\b", "tests Python's version", "python/cpython"),
    (r".*\bTORCH_(ABI_)?VERSION", "tests torch's version", "support/torch_version"),
    (r".*\bLLVM_VERSION_(MAJOR|MINOR)\b", "tests LLVM's version", "jit/llvm_version"),
    (r"#include <xxhash\.h>", "includes xxHash", "support"),
]

OWN_PREFIXES = tuple(f"{name}/" for row in ["stoker", *LAYERS[""]] for name in row.split())

Folder = tuple[str, ...]


def folder_of(name: str) -> Folder | None:
    """The folder of a file, given as it would be included."""
    path = PurePosixPath(name)
    if path.parts[0] != "stoker":
        return path.parent.parts
    owner = PUBLIC_HEADERS.get(name) or PUBLIC_HEADERS.get(str(path.parent))
    return (owner,) if owner else None


def rows_of(folder: Folder) -> list[tuple[int, str]] | None:
    """The row and the name of the folder at each level of nesting. None if it has no layer."""
    found = []
    for depth, name in enumerate((*folder, ".")):
        rows = LAYERS.get("/".join(folder[:depth]), ["."])
        positions = [i for i, row in enumerate(rows) if name in row.split()]
        if not positions:
            return None
        found.append((positions[0], name))
    return found


def may_include(source: Folder, target: Folder | None) -> bool:
    above, below = rows_of(source), None if target is None else rows_of(target)
    if above is None or below is None:
        return False
    return next((a[0] < b[0] for a, b in zip(above, below, strict=False) if a != b), True)


def faults_in(file: Path, name: str) -> Iterator[tuple[int, str]]:
    folder = folder_of(name)
    if folder is None or rows_of(folder) is None:
        yield 1, "has no layer: give it one in scripts/layers.py"
        return
    place = "/".join((*folder, file.name))
    for number, line in enumerate(file.read_text().splitlines(), 1):
        line = re.sub(r"^\s*#\s*include\s*", "#include ", line)
        if include := re.match(r'#include ([<"])(.+?)[>"]', line):
            is_ours = include[1] == '"' or include[2].startswith(OWN_PREFIXES)
            if is_ours and not may_include(folder, folder_of(include[2])):
                yield number, f"includes {include[2]}, which is not below {'/'.join(folder)}"
        for pattern, action, homes in CONFINED:
            is_home = any(place.startswith((f"{home}/", f"{home}.")) for home in homes.split())
            if re.match(pattern, line) and not is_home:
                yield number, f"{action}, which only {' or '.join(homes.split())} may do"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=Path(__file__).parent.parent)
    root = parser.parse_args().root
    faults = [
        f"{file.relative_to(root)}:{line}: {fault}"
        for tree in (root / "src", root / "include")
        for file in sorted([*tree.rglob("*.h"), *tree.rglob("*.cpp")])
        for line, fault in faults_in(file, file.relative_to(tree).as_posix())
    ]
    print(*faults or ["layers: every include points downward"], sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
