"""Runs clang-tidy on the project's C++ files, or on those that are named.

Nearly all of its time goes on torch's headers, 13 s or more a file. Three things cut that:

- It cannot read the build's precompiled headers, which come from another version of Clang. It can
  build modules for itself, though, so each of those headers is declared to be one.
- Many checks need a map of the whole syntax tree, so files are joined into batches that share one.
  A file that does not compile beside the others, as when two define one name, is checked apart.
- A file that has passed is skipped until it, a header that it includes, or the checks change.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADERS = ROOT / "cmake" / "precompiled"
BATCH = 60
DIAGNOSTIC = re.compile(r"^(.+?):\d+:\d+: error: .*\[([^\]]+)\]$", re.MULTILINE)
PRECOMPILED = re.compile(r"-Xclang -include-pch -Xclang \S+ -Xclang -include -Xclang (\S+)")


def header_in(stub: str) -> str:
    """The name of the header that a stub of CMake's includes."""
    return re.findall(r'precompiled/(\w+)\.h"', Path(stub).read_text())[0]


def sources_in(unit: Path) -> list[Path]:
    """The project's files in one of the build's translation units."""
    if unit.suffix == ".cpp":
        return [unit]
    return [Path(name) for name in re.findall(r'#include "(.*\.cpp)"', unit.read_text())]


def module_flags(header: str, folder: Path) -> list[str]:
    path = HEADERS / f"{header}.h"
    module_map = folder / f"{header}.modulemap"
    if not module_map.exists():
        module_map.write_text(f'module {header} [system] {{ header "{path}" export * }}\n')
    return [
        "-fmodules",
        "-fno-implicit-module-maps",
        f"-fmodule-map-file={module_map}",
        f"-fmodules-cache-path={folder / header}",
        *("-include", str(path)),
    ]


def commands(build: Path, folder: Path) -> dict[Path, tuple[str, list[str]]]:
    """Each file's precompiled header, and the flags to parse it with."""
    found = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        for file in sources_in(Path(entry["file"])):
            stub = PRECOMPILED.search(entry["command"])
            header = header_in(stub[1]) if stub else ""
            words = shlex.split(PRECOMPILED.sub("", entry["command"]))
            flags = words[1 : words.index("-o")] + (module_flags(header, folder) if stub else [])
            found[file] = header, flags
    # The examples, the libtorch benchmark and the fuzz targets are outside the build, and are
    # parsed as tests are.
    folders = ["benchmarks/libtorch", "examples", "tests"]
    for file in sorted(file for name in folders for file in ROOT.glob(f"{name}/**/*.cpp")):
        if file not in found:
            wanted = "test_torch" if "#include <torch/" in file.read_text() else "test_std"
            like = [command for command in found.values() if command[0] == wanted]
            found[file] = like[0] if like else found[max(found)]
    return found


def fingerprint(file: Path, flags: list[str]) -> str:
    digest = hashlib.sha256(repr((flags, version("clang-tidy"), version("torch"))).encode())
    files = [ROOT / ".clang-tidy", file]
    for current in files:
        text = current.read_text()
        digest.update(text.encode())
        for name in re.findall(r'^#include [<"](.*)[>"]', text, re.MULTILINE):
            for root in (current.parent, ROOT / "src", ROOT / "include", ROOT / "tests" / "cpp"):
                if (header := (root / name).resolve()).is_file() and header not in files:
                    files.append(header)
    return digest.hexdigest()


def check(files: list[Path], flags: list[str], folder: Path) -> list[Path]:
    """Prints the findings in `files`, and returns those that pass."""
    command = [Path(sys.executable).with_name("clang-tidy"), "--quiet"]
    command += [f"--config-file={ROOT / '.clang-tidy'}", "--checks=-bugprone-suspicious-include"]
    with tempfile.NamedTemporaryFile("w", suffix=".cpp", dir=folder) as joined:
        print(*(f'#include "{file}"' for file in files), sep="\n", file=joined, flush=True)
        command += [joined.name, "--", *flags, "-ferror-limit=0"]
        run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode == 0:
        return files
    found = DIAGNOSTIC.findall(run.stdout)
    blamed = {Path(path) for path, _ in found}
    is_placed = bool(blamed) and blamed <= set(files)
    clean = [file for file in files if is_placed and file not in blamed]
    if len(files) > 1 and any(name.startswith("clang-diagnostic") for _, name in found):
        rest = [file for file in files if file not in clean]
        parts = [rest] if clean else [rest[::2], rest[1::2]]
        return clean + [file for part in parts for file in check(part, flags, folder)]
    print(run.stdout, run.stderr, sep="", flush=True)
    return clean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("files", nargs="*", type=Path)
    args = parser.parse_args()
    folder = args.build.resolve() / "tidy"
    folder.mkdir(exist_ok=True)
    known = commands(args.build, folder)
    files = [file.resolve() for file in args.files] or list(known)
    if unknown := [file for file in files if file not in known]:
        parser.error(f"{unknown[0]} is not a C++ source file of the project")

    stamps = {file: folder / f"{fingerprint(file, known[file][1])}.passed" for file in files}
    alike: dict[tuple[str, ...], list[Path]] = {}
    for file in sorted(files):
        if not stamps[file].exists():
            alike.setdefault(tuple(known[file][1]), []).append(file)
    # Taking the kinds in turn keeps workers from waiting for one another to build a module.
    batches = [
        group[start : start + BATCH]
        for start in range(0, len(files), BATCH)
        for group in alike.values()
        if start < len(group)
    ]

    def check_batch(batch: list[Path]) -> None:
        for file in check(batch, known[batch[0]][1], folder):
            stamps[file].touch()

    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(check_batch, batches))
    passed = sum(stamp.exists() for stamp in stamps.values())
    print(f"clang-tidy: {passed} of {len(stamps)} files pass")
    return 0 if passed == len(stamps) else 1


if __name__ == "__main__":
    sys.exit(main())
