"""A training compiler for PyTorch."""

from stoker import _torch_version  # noqa: F401  It has to come before the extension.

# isort: split
from stoker import _accelerate, _gradient_buffers, _higher_order, _in_python  # noqa: F401
from stoker._C import EagerWarning, Stats, Unsupported, compiled_autograd, explain, stats
from stoker._compile import compile
from stoker._descent import disable, enable
from stoker._export import LoadedStep, export, load
from stoker._tape import defer

__all__ = [
    "EagerWarning",
    "LoadedStep",
    "Stats",
    "Unsupported",
    "compile",
    "compiled_autograd",
    "defer",
    "disable",
    "enable",
    "explain",
    "export",
    "load",
    "stats",
]
