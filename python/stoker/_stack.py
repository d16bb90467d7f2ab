"""Tells the user's code from libraries, also in stacks that PyTorch has kept as text."""

from __future__ import annotations

import os
import re
import site
import sys
import sysconfig
from typing import NamedTuple

import torch

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def frames_in(stack: str) -> list[Frame]:
    """The frames that lie outside PyTorch, or all if none does. The outermost comes first."""
    frames = [Frame(file, int(line), name) for file, line, name in _FRAME.findall(stack)]
    return [frame for frame in frames if not frame.file.startswith(_TORCH_FOLDER)] or frames


def package_folders() -> list[str]:
    """Where installed packages lie, also those of the Python behind a virtual environment."""
    prefixes = [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix]
    return [
        sysconfig.get_path("purelib"),
        sysconfig.get_path("platlib"),
        *site.getsitepackages(prefixes),
        site.getusersitepackages(),
    ]
