"""Gives a sample's tensors other sizes, and finds which of their axes eager lets vary."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

Axis = tuple[int, int]
"""The position of a tensor among the arguments, and one of its axes."""


@dataclass(frozen=True)
class Variable:
    """Axes that have one size."""

    axes: tuple[Axis, ...]
    size: int
    step: int = 1
    """Eager takes sizes that differ from the sample's by multiples of this."""

    def at(self, size: int) -> dict[Axis, int]:
        return dict.fromkeys(self.axes, size)

    def grown(self, steps: int) -> dict[Axis, int]:
        return self.at(self.size + steps * self.step)


def values_like(tensor: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """They stay in the op's domain: floats within the old range, and others among the old ones."""
    old = tensor.detach().flatten()
    if old.numel() == 0:
        return old.new_zeros(sizes)
    if not old.is_floating_point():
        return old[torch.randint(old.numel(), sizes)]
    low, high = old.double().nan_to_num(0, 0, 0).aminmax()
    return (low + (high - low) * torch.rand(sizes, dtype=torch.float64)).to(old.dtype)


def resized(tensors: list[torch.Tensor], sizes: dict[Axis, int]) -> list[torch.Tensor]:
    """Each keeps the order of its axes in memory, and the gaps between its elements."""
    results = []
    for position, tensor in enumerate(tensors):
        shape = [sizes.get((position, axis), size) for axis, size in enumerate(tensor.shape)]
        if shape == list(tensor.shape):
            results.append(tensor)
            continue
        strides = [0] * len(shape)
        order = sorted(range(len(shape)), key=lambda axis: (tensor.stride(axis), -axis))
        stride = max(tensor.stride(order[0]), 1)
        for axis in order:
            strides[axis] = stride
            stride *= max(shape[axis], 1)
        result = torch.zeros(stride, dtype=tensor.dtype).as_strided(shape, strides)
        result.copy_(values_like(tensor, shape))
        results.append(result.requires_grad_(tensor.requires_grad))
    return results


def candidates(tensors: list[torch.Tensor], axes: list[Axis]) -> Iterator[tuple[Axis, ...]]:
    """Sets of axes that might vary together, the small ones first."""
    yield from itertools.combinations(axes, 1)
    yield from itertools.islice(itertools.combinations(axes, 2), 28)
    for place in (lambda i, axis: axis - tensors[i].dim(), lambda _, axis: axis):
        for each in sorted({place(*axis) for axis in axes}):
            yield tuple(axis for axis in axes if place(*axis) == each)
    yield tuple(axes)


def variables_of(
    tensors: list[torch.Tensor], accepts: Callable[[dict[Axis, int]], bool]
) -> list[Variable]:
    by_size: dict[int, list[Axis]] = {}
    for position, tensor in enumerate(tensors):
        for axis, size in enumerate(tensor.shape if tensor.layout == torch.strided else ()):
            if size > 1:
                by_size.setdefault(size, []).append((position, axis))
    found: list[Variable] = []
    grown: dict[Axis, int] = {}
    for size, axes in by_size.items():
        for chosen in dict.fromkeys(candidates(tensors, axes)):
            if any(axis in grown for axis in chosen):
                continue
            for variable in (Variable(chosen, size), Variable(chosen, size, step=size)):
                if all(accepts(grown | variable.grown(steps)) for steps in (1, 2)):
                    found.append(variable)
                    grown |= variable.grown(1)
                    break
    return found
