"""`stoker.export` and `stoker.load`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from stoker import _C
from stoker._module import function_of


def export(step: Callable[..., Any], path: str | os.PathLike[str]) -> None:
    """Writes a compiled step to one file, with the state that it has now.

    The file holds the program that the next call would run, so call the step until it replays
    first.

    Raises:
        ValueError: No single program covers the step, or it cannot leave this process.
        OSError: The file cannot be written. Whatever was at `path` is still there.
    """
    function = function_of(step)
    _C.export(function, os.fsencode(path), _parameters(getattr(function, "_callable", None)))


def _parameters(target: Any) -> list[str]:
    """The names that a call can give as keywords, in the order of the signature."""
    try:
        signature = inspect.signature(target.forward if isinstance(target, nn.Module) else target)
    except (TypeError, ValueError):  # Native functions may have none.
        return []
    return list(signature.parameters)


def load(path: str | os.PathLike[str], *, backend: str = "auto") -> LoadedStep:
    """Verifies a file from `stoker.export`, and compiles it for this machine.

    Raises:
        ValueError: The file is damaged, or is of a newer format.
        OSError: It cannot be read.
    """
    return LoadedStep(_C.LoadedStep(os.fsencode(path), backend))


class LoadedStep:
    """An exported step, with its own parameters, optimizer state and random generator."""

    def __init__(self, step: _C.LoadedStep) -> None:
        self._step = step

    def __call__(self, *arguments: Tensor) -> Any:
        """Takes the recorded function's tensors, and returns its one tensor, a tuple, or None.

        They go in the order of its parameters, however the recorded calls passed them.
        Other dtypes, or sizes outside its range, raise `ValueError`, and a check that fails inside
        the step raises `RuntimeError`. Nothing has changed then.
        """
        for position, argument in enumerate(arguments):
            if not isinstance(argument, Tensor):
                kind = type(argument).__name__
                raise TypeError(
                    f"the exported step takes a tensor as argument {position}, not {kind}"
                )
        results = self._step.run(arguments)
        return results[0] if len(results) == 1 else tuple(results) or None

    def state(self) -> dict[str, Tensor]:
        """Parameters, buffers and optimizer state: the very tensors that the step updates."""
        return self._step.state()

    def hyperparameters(self) -> dict[str, float]:
        """Under names such as "optimizer.0.lr", where 0 is the parameter group."""
        return self._step.hyperparameters()

    def set_hyperparameter(self, name: str, value: float) -> None:
        self._step.set_hyperparameter(name, value)

    def set_learning_rate(self, value: float) -> None:
        """For every parameter group of every optimizer."""
        self._step.set_learning_rate(value)

    def copy_to(self, module: nn.Module, prefix: str | None = None) -> list[str]:
        """Copies the step's weights into a module, and returns the names that the step lacks.

        `prefix` is what stands before the module's own names in `state()`. It is needed if more
        than one of the step's modules could be this one. After an error nothing has been copied.
        """
        targets: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
        targets.update(module.named_buffers(remove_duplicate=False))
        return self._step.copy_to(targets, prefix)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the step as it is now. An existing file is replaced at once or not at all."""
        self._step.save(os.fsencode(path))

    def explain(self) -> str:
        """What the file held, and what the backend made of it."""
        return self._step.explain()
