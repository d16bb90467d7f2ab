"""Which torch pip builds against, and what it says when it cannot build. Nothing is compiled."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BACKEND = "cmake/build_backend.py"
SITE = "lib/python{}.{}/site-packages".format(*sys.version_info)
PRINT_FOLDER = f"import runpy; print(runpy.run_path({str(ROOT / BACKEND)!r})['find_torch']()[0])"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    for name in ("PYTHONPATH", "PYTHONNOUSERSITE", "STOKER_TORCH_DIR", "VIRTUAL_ENV"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def backend():
    return runpy.run_path(str(ROOT / BACKEND))


@pytest.fixture
def project(tmp_path):
    """The files that the backend reads."""
    headers = ["src/python/cpython/objects.h", "src/support/torch_version.h"]
    for name in [BACKEND, "CMakeLists.txt", "pyproject.toml", *headers]:
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "project" / name)
    return tmp_path / "project"


def put_torch(site, version="2.13.0+cpu"):
    folder = Path(site, "torch").absolute()
    for name in ("__init__.py", "include/ATen/ATen.h", "lib/libtorch_python.so"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("raise SystemExit('torch is slow to import')")
    (folder / "version.py").write_text(f"__all__ = ['__version__']\n__version__ = '{version}'\n")
    return folder


def environment(name, **options):
    venv.create(name, symlinks=True, **options)
    return Path(name, "bin/python").absolute()


def build_under(*installer, **variables):
    """Looks for torch from an empty environment, in a child of the installer."""
    isolated = ["env", "PYTHONPATH=", "PYTHONNOUSERSITE=1", f"VIRTUAL_ENV={Path.cwd()}/isolated"]
    command = [*installer, *isolated, environment("isolated"), "-c", PRINT_FOLDER]
    variables = {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return (done.stdout + done.stderr).strip()


def like_pip(python):
    return python, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"


LIKE_UV = "sh", "-c", '"$@"; exit', "uv"


def test_pip_gives_cmake_the_torch_of_the_environment_that_it_installs_into(project):
    python, torch = environment("an env"), put_torch(f"an env/{SITE}")
    (project / "pyproject.toml").write_text(
        'build-system = {requires = [], build-backend = "build_backend", backend-path = ["cmake"]}'
    )
    (project / "cmake/scikit_build_core").mkdir()
    (project / "cmake/scikit_build_core/build.py").write_text(
        "import json, sys\n"
        "get_requires_for_build_wheel = lambda config_settings: []\n"
        "def build_wheel(folder, config_settings, metadata_directory):\n"
        "    sys.exit(json.dumps(config_settings))\n"
    )
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-index", project]
    done = subprocess.run([*pip, "-C", "a=b"], capture_output=True, text=True)
    assert json.dumps({"cmake.define.STOKER_TORCH_DIR": str(torch), "a": "b"}) in done.stderr


@pytest.mark.parametrize("program", ["{cwd}/env/bin/python", "env/bin/python", "python"])
def test_the_installers_torch_is_found_however_it_was_started(program):
    python, torch = environment("env"), put_torch(f"env/{SITE}")
    put_torch(".")  # pip does not look in the current folder.
    path = f"{python.parent}:{os.environ['PATH']}"
    installer = like_pip(program.format(cwd=Path.cwd()))
    assert build_under(*installer, "env", "-C", "/", PATH=path) == str(torch)


def test_the_users_variables_choose_as_they_will_at_run_time():
    installer = like_pip(environment("env", system_site_packages=True))
    users, on_path = put_torch(f"user/{SITE}"), put_torch("modules")
    base = {"PYTHONUSERBASE": Path("user").absolute()}
    assert build_under(*installer, **base) == str(users)
    assert str(users) not in build_under(*installer, **base, PYTHONNOUSERSITE=1)
    assert build_under(*installer, **base, PYTHONPATH=on_path.parent) == str(on_path)


def test_uvs_environment_is_the_active_one_or_the_nearest(monkeypatch):
    environment(".venv"), environment("active")
    nearest, active = put_torch(f".venv/{SITE}"), put_torch(f"active/{SITE}")
    assert build_under(*LIKE_UV, VIRTUAL_ENV=Path("active").absolute()) == str(active)
    monkeypatch.chdir("active")
    assert build_under(*LIKE_UV) == str(nearest)


def test_without_torch_one_line_says_what_to_run():
    python = environment("env")
    Path("env", SITE, "torch").mkdir()  # What an uninstall may leave.
    (line,) = build_under(*like_pip(python)).splitlines()
    assert line.startswith(f"stoker: {python} has no torch. Run `pip install 'torch>=2.11,<2.")


def test_an_environment_that_has_gone_is_reported():
    (line,) = build_under(*LIKE_UV, VIRTUAL_ENV="gone").splitlines()
    assert "gone/bin/python" in line and "Set STOKER_TORCH_DIR" in line


def test_without_isolation_the_torch_at_hand_is_used(backend):
    import torch

    folder, version = backend["find_torch"]()
    assert folder == Path(torch.__file__).parent and torch.__version__.startswith(f"{version}.")


@pytest.mark.parametrize(
    ("version", "minor"),
    [
        ("2.11.0", "2.11"),
        ("2.13.1+cpu", "2.13"),
        ("2.16.0.dev20261101+cu130", "2.16"),
        ("2.14.0a0+git1234abc", "2.14"),
    ],
)
def test_the_version_tells_which_torch_fits(version, minor, backend, monkeypatch):
    monkeypatch.setenv("STOKER_TORCH_DIR", str(put_torch(".", version)))
    provider = backend["Version"]()
    provider.build_state("wheel")
    assert provider.dynamic_metadata({}, {})["version"].endswith(f"+torch{minor}")


def test_a_source_archive_needs_no_torch_and_its_wheels_keep_its_version(project, monkeypatch):
    monkeypatch.setenv("STOKER_TORCH_DIR", "nowhere")
    provider = runpy.run_path(str(project / BACKEND))["Version"]()
    provider.build_state("sdist")
    plain = provider.dynamic_metadata({}, {})
    (project / "PKG-INFO").touch()
    provider.build_state("wheel")
    assert provider.dynamic_metadata({}, {}) == plain and "+" not in plain["version"]


def test_the_package_requires_nothing_so_nothing_is_replaced(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.syspath_prepend(ROOT / "cmake")
    info = backend["__getattr__"]("prepare_metadata_for_build_wheel")(str(tmp_path))
    assert info.endswith(f"+torch{backend['find_torch']().minor_version}.dist-info")
    assert "Requires-Dist" not in (tmp_path / info / "METADATA").read_text()


@pytest.mark.parametrize("version", ["2.10.0", "2.2.2+cpu", "1.13.1", "2.99.0", "3.12.0"])
def test_an_unsupported_torch_is_refused(version, backend, monkeypatch):
    monkeypatch.setenv("STOKER_TORCH_DIR", str(put_torch(".", version)))
    with pytest.raises(SystemExit) as stop:
        backend["build_wheel"]("dist")
    assert f"torch {version} is not supported. Run `pip install 'torch>=" in stop.value.code


def test_a_torch_without_headers_is_refused(backend, monkeypatch):
    monkeypatch.setenv("STOKER_TORCH_DIR", str(put_torch(".")))
    shutil.rmtree("torch/include")
    with pytest.raises(SystemExit, match=r"has no include/ATen/ATen\.h\. Use a torch from"):
        backend["build_editable"]("dist")


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (sys, "version_info", (3, 9, 2), "Python 3.9 is not supported. Use Python 3.10 to"),
        (sys, "version_info", (3, 99, 0), "Python 3.99 is not supported"),
        (sys, "platform", "darwin", "only Linux"),
        (sysconfig, "get_config_var", {"Py_GIL_DISABLED": 1}.get, "free-threaded"),
        (sysconfig, "get_path", lambda name: "nowhere", "headers are missing"),
    ],
)
def test_an_unsupported_python_is_refused(owner, name, value, message, backend):
    with pytest.raises(SystemExit, match=message), pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        backend["get_requires_for_build_wheel"]()


def test_a_build_that_finds_no_torch_names_the_one_that_fits(backend):
    source = "import sys; sys.modules['torch'] = None; import stoker"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.stderr.endswith(f"Install torch=={backend['find_torch']().minor_version}.*.\n")
