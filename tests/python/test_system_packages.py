"""What scripts/system-packages installs, on systems that are made of stand-ins for dpkg and apt."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "system-packages"
COMMON = (
    "ccache cmake git libgmock-dev libgtest-dev libxxhash-dev libzstd-dev make ninja-build "
    "zlib1g-dev"
)
# apt-cache knows nothing until the lists are fetched.
PROGRAMS = {
    "id": "echo 1000",
    "sudo": 'echo >> asked; "$@"',
    "apt-get": 'if [ $1 = update ]; then echo > lists; else shift 3; echo "$@" > added; fi',
    "apt-cache": """[ -f lists ] && case $1 in
        pkgnames) printf '%s\\n' $OFFERED ;;
        depends) echo "  Depends: llvm-$DEFAULT-dev" ;; esac""",
    "dpkg-query": """[ $1 != --search ] || { [ $2 = /usr/bin/python3.13 ]; exit; }
        shift 2; for pattern; do for name in $INSTALLED; do
        case $name in $pattern) echo installed $name ;; esac; done; done""",
    "complete": "true",
    "debians": "case $2 in *Python.h*) exit 1 ;; esac; echo /usr/bin/python3.13",
    "another": "case $2 in *Python.h*) exit 1 ;; esac; echo /opt/bin/python3.13",
}


def llvm(version):
    return f"clang-{version} libclang-rt-{version}-dev llvm-{version}-dev"


COMPLETE = f"{COMMON} {llvm(19)}"


@pytest.fixture
def install(tmp_path):
    for name, text in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("awk", "env", "grep", "head", "sed", "sort"):
        (tmp_path / name).symlink_to(shutil.which(name))

    def run(python="complete", installed=COMPLETE, offered="", default=0):
        """The packages that it installed, or its error."""
        system = {"INSTALLED": installed, "OFFERED": offered, "DEFAULT": str(default)}
        done = subprocess.run(
            [SCRIPT, python],
            cwd=tmp_path,
            env={"PATH": str(tmp_path), **system},
            capture_output=True,
            text=True,
        )
        added = tmp_path / "added"
        assert bool(done.returncode) == bool(done.stderr), done
        return added.read_text().strip() if added.exists() else done.stderr

    return run


@pytest.mark.parametrize("version", [19, 21])
def test_a_complete_system_needs_no_sudo(version, install, tmp_path):
    assert install(installed=f"{COMMON} llvm-14-dev {llvm(version)}", offered="llvm-19-dev") == ""
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize(
    ("offered", "default", "chosen"),
    [((14, 22, 19), 14, 19), ((19, 21), 21, 19), ((22, 20, 21), 21, 21), ((18, 22, 20), 18, 20)],
)
def test_which_llvm_is_installed(offered, default, chosen, install):
    offered = " ".join(map(llvm, offered))
    assert install(installed=COMMON, offered=offered, default=default) == llvm(chosen)


def test_the_oldest_llvm_that_cmake_would_choose_is_completed(install):
    added = install(installed=f"{COMMON} clang-20 {llvm(22)}")
    assert added == "libclang-rt-20-dev llvm-20-dev"


def test_a_distribution_with_only_old_llvm_is_told_so(install):
    assert "has no LLVM 19 or later" in install(installed=COMMON, offered=llvm(15), default=15)


def test_a_bare_system_gets_python_too(install):
    added = install("python3", installed="", offered=f"python3-venv {llvm(19)}")
    assert added == f"{COMMON} python3 python3-dev python3-venv {llvm(19)}"


@pytest.mark.parametrize(
    ("python", "outcome"),
    [
        ("debians", "python3.13-dev python3.13-venv"),
        ("python3.12", "python3.12 python3.12-dev python3.12-venv"),
        ("python3.99", "python3.99 is not installed, and this distribution does not offer it"),
        ("another", "another lacks Python.h or ensurepip, and is not this distribution's"),
    ],
)
def test_the_given_interpreter_is_served(python, outcome, install):
    assert outcome in install(python, offered="python3-venv python3.12-venv")


def test_a_user_without_sudo_is_told_what_to_do(install, tmp_path):
    (tmp_path / "sudo").unlink()
    assert "Run this script once as root" in install(installed=llvm(19))
