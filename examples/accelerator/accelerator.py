"""The Python side of the simulated accelerator. Once loaded, this module is `torch.sim`."""

import sys
from pathlib import Path

import torch

import stoker  # The library links to stoker's, which this loads.

NAME = "sim"
# Where stoker's own build puts it. In a checkout, the extension is a link into that build.
LIBRARY = (
    Path(stoker._C.__file__).resolve().parent / "examples" / "accelerator" / "libaccelerator.so"
)

default_generators: list[torch.Generator] = []
# A checkpoint saves the state of a device's generator only if it finds this set.
_initialized = True


def load(library=LIBRARY):
    """Registers the device, and returns its name. It must come before the first backward pass."""
    if not default_generators:
        torch.ops.load_library(library)
        torch.utils.rename_privateuse1_backend(NAME)
        torch._register_device_module(NAME, sys.modules[__name__])
        default_generators.extend(map(torch.ops.sim.default_generator, range(device_count())))
    return NAME


def synchronizations():
    """How often the host has waited for the device."""
    return torch.ops.sim.synchronizations()


# The rest is what torch looks for in the module of any device.

current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
synchronize = torch.accelerator.synchronize


def is_available():
    return True


def device_count():
    return 2


def _index(device):
    index = device if isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def device(device):
    return torch.accelerator.device_index(_index(device))


def get_rng_state(device=NAME):
    return default_generators[_index(device)].get_state()


def set_rng_state(state, device=NAME):
    default_generators[_index(device)].set_state(state)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)


def _lazy_init():
    """Without it, torch 2.11 takes the device for unused, and `synchronize` does nothing."""


def _is_in_bad_fork():
    return False


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]
