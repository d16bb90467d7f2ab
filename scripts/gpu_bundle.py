"""Packs a build of stoker, the device tests and the benchmarks, for a GPU machine with no network.

Run it with the Python that the build is for. scripts/gpu_check.py becomes the bundle's run.py.
"""

import argparse
import importlib.util
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[1]
LARGEST_MB = 60
CARRIED = [
    "benchmarks/*.py",
    "pyproject.toml",
    "THIRD_PARTY.md",
    "tests/conformance/*.py",
    "tests/device/*.py",
    *(
        f"tests/python/{name}.py"
        for name in ("accuracy", "kinks", "replaying", "scenarios", "twins")
    ),
]
# What even a bare Ubuntu 24.04 has, and the driver, which must be the machine's own.
SYSTEM_LIBRARIES = r"lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+|z|zstd|tinfo|cuda)\.so"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def install_stoker(build: Path, site: Path) -> None:
    """The Python files come from the checkout that was built, so that they fit the extension."""
    cache = (build / "CMakeCache.txt").read_text()
    source = Path(re.findall(r"CMAKE_HOME_DIRECTORY:INTERNAL=(.*)", cache)[0])
    package = site / "stoker"
    shutil.copytree(source / "python", site, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for component in ("cpp", "python"):
        output_of(
            "cmake", "--install", build, "--component", component, "--strip", "--prefix", package
        )
    for folder in ("include", "lib/cmake", "share"):
        shutil.rmtree(package / folder)

    extension = build / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    if not extension.exists():
        sys.exit(f"{build} was not built for this Python: it has no {extension.name}")
    for name, path in re.findall(r"(\S+) => (/\S+)", output_of("ldd", extension)):
        is_there = re.match(SYSTEM_LIBRARIES, name) or "site-packages" in path
        if not is_there and not (package / "lib" / name).exists():
            print(f"carrying {name}")
            shutil.copy(path, package / "lib" / name)

    # torch.compile finds a backend by its entry point.
    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    version = re.findall(r"CMAKE_PROJECT_VERSION:STATIC=(.*)", cache)[0]
    info = site / f"stoker-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: stoker\nVersion: {version}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in points.items()), sep="\n", file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="CMake's build folder")
    parser.add_argument("output", type=Path, help="the .tar.gz file to write")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch) / "gpu-check"
        install_stoker(args.build.resolve(), bundle / "site")
        # PyTorch's op samples import it, and torch does not require it.
        expecttest = Path(importlib.util.find_spec("expecttest").origin).parent
        shutil.copytree(expecttest, bundle / "site/expecttest")
        for path in (path for pattern in CARRIED for path in ROOT.glob(pattern)):
            target = bundle / path.relative_to(ROOT)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
        shutil.copy(ROOT / "scripts/gpu_check.py", bundle / "run.py")
        args.output.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(args.output, "w:gz", compresslevel=4) as archive:
            archive.add(bundle, bundle.name)
    megabytes = args.output.stat().st_size / 1e6
    if megabytes > LARGEST_MB:
        sys.exit(f"{args.output} has {megabytes:.0f} MB, and the limit is {LARGEST_MB}")
    print(f"{args.output} has {megabytes:.0f} MB. On the GPU machine:")
    print(f"  tar xzf {args.output.name} && python3 gpu-check/run.py --out results")


if __name__ == "__main__":
    main()
