"""The `--device` option, the `device` fixture and the `cuda` marker.

Run these tests in a process of their own: a device must be registered before autograd's first
backward pass, and stays registered.
"""

import faulthandler
import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

import stoker

ROOT = Path(__file__).parents[2]
ACCELERATOR = ROOT / "examples" / "accelerator"
# In a checkout, the extension is a link into the build folder.
BUILD = Path(stoker._C.__file__).resolve().parent
EMULATOR = BUILD / "tests" / "cpp" / "libcuda_on_accelerator.so"
# By `--device`: the backend of any function that a test compiles without naming one.
BACKENDS = {"simulated": "auto", "emulated": "cuda-on-accelerator", "cuda": "cuda", "cpu": "auto"}
STDERR = pytest.StashKey[int]()

pytest.register_assert_rewrite("accuracy", "device.observing")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="simulated",
        choices=list(BACKENDS),
        help="where tests/device runs; emulated is the CUDA backend on the simulated device, and "
        "cpu is for debugging the tests themselves",
    )
    parser.addoption(
        "--patience", type=float, help="the seconds after which a test's process is ended"
    )


def pytest_configure(config):
    config.stash[STDERR] = os.dup(sys.__stderr__.fileno())


def pytest_collection_modifyitems(config, items):
    device = config.getoption("--device")
    for item in items:
        marker = item.get_closest_marker("cuda")
        if marker and device != "cuda" and not marker.kwargs.get("or_cpu"):
            item.add_marker(pytest.mark.skip(reason="needs --device cuda"))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """The tests neither read the user's cache nor fill it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def device(request):
    """The name of the device's type, as `torch.device` takes it."""
    name = request.config.getoption("--device")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.fail("torch finds no CUDA device", pytrace=False)
    stoker._compile._DEFAULTS["backend"] = BACKENDS[name]
    if name in ("cuda", "cpu"):
        return name
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ACCELERATOR)
        accelerator = importlib.import_module("accelerator")
    if name == "emulated":
        torch.ops.load_library(EMULATOR)
    return accelerator.load()


@pytest.fixture(autouse=True)
def contained(request, device):
    """Under xdist, a test that hangs or breaks the CUDA context costs its worker, which is then
    replaced, and not the tests after it. TF32 is off, since it would hide errors of rounding."""
    if patience := request.config.getoption("--patience"):
        faulthandler.dump_traceback_later(patience, exit=True, file=request.config.stash[STDERR])
    if device == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    yield
    if device == "cuda":
        try:
            torch.cuda.set_stream(torch.cuda.default_stream())
            torch.cuda.synchronize()
            torch.rand(1, device=device).item()  # A capture that failed can leave this unusable.
        except RuntimeError as error:
            message = f"{request.node.nodeid} left CUDA unusable: {error}\n"
            if not hasattr(request.config, "workerinput"):
                pytest.exit(message, returncode=1)
            os.write(request.config.stash[STDERR], message.encode())
            os._exit(1)
    if patience:
        faulthandler.cancel_dump_traceback_later()
