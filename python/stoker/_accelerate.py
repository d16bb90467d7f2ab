"""Lets the Hugging Face Trainer take `torch_compile_backend="stoker"`.

The name passes through accelerate, which looks it up in an enum of its own. Importing stoker
answers that lookup through `_missing_`, the hook that enums have for values that they do not list:
at once if accelerate is loaded, and otherwise when it is.
"""

from __future__ import annotations

import importlib.util
import sys
import warnings
from types import ModuleType
from typing import Any

from _stoker_launcher.import_hook import after_import

_NAME = "STOKER"


def _extend(backends: Any) -> None:
    try:
        backends(_NAME)
    except ValueError:
        member = str.__new__(backends, _NAME)
        member._name_ = member._value_ = _NAME
        backends.STOKER = member  # Some versions of Python copy and pickle a member by its name.
        missing = backends._missing_
        backends._missing_ = lambda value: member if value == _NAME else missing(value)
        backends(_NAME)  # Raises if the lookup no longer asks the hook.


def _add_backend(utils: ModuleType) -> None:
    try:
        _extend(utils.DynamoBackend)
    except Exception as error:  # It would come out of someone else's import.
        warnings.warn(
            f'this version of accelerate may refuse torch_compile_backend="stoker" ({error!r}). '
            "If it does, leave that option out and call stoker.enable().",
            RuntimeWarning,
            stacklevel=1,
        )


if "accelerate" in sys.modules or importlib.util.find_spec("accelerate"):
    after_import("accelerate.utils", _add_backend)
