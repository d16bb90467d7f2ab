"""What models do with sizes that vary, for the sweep over sizes. PyTorch's samples hold their
integer arguments constant, and so leave out most of this."""

import functools
import pathlib
from collections.abc import Iterator

import torch

from .resizing import Variable
from .suites import Choice, Entry, calling
from .trial import Copy, Program, Sample, seed

IDIOMS = pathlib.Path(__file__).with_suffix(".txt")
FIRST_SIZES = {"b": 3, "n": 7, "m": 5, "h": 6, "k": 9}
NAMES = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "D": torch.distributions}


def argument(words: list[str], dtype: torch.dtype) -> torch.Tensor:
    sizes = [FIRST_SIZES.get(word) or int(word) for word in words if word not in ("int", "bool")]
    if words[-1] == "int":
        return torch.randint(4, sizes)
    return (
        torch.rand(sizes) < 0.7
        if words[-1] == "bool"
        else torch.randn(sizes, dtype=dtype).requires_grad_()
    )


def idiom_program(expression: str, layer: str, tensors: list, copy_of: Copy) -> Program:
    seed(0, "cpu")
    module = eval(layer, NAMES)._apply(copy_of)
    function = eval(
        f"lambda {', '.join('xyzw'[: len(tensors)])}: ({expression})", NAMES | {"f": module}
    )
    program = calling(function, tensors, {}, list(module.parameters()), copy_of)
    program.state = lambda: list(module.buffers())
    return program


def idiom_samples(line: str, choice: Choice) -> Iterator[Sample]:
    arguments, expression, layer, *_ = *line.split(" | "), "nn.Identity()"
    shapes = [each.split() for each in arguments.split(", ")]
    places = [
        ((i, axis), word) for i, words in enumerate(shapes) for axis, word in enumerate(words)
    ]
    variables = tuple(
        Variable(axes, size)
        for letter, size in FIRST_SIZES.items()
        if (axes := tuple(place for place, word in places if word == letter))
    )
    seed(choice.seed, "cpu")
    tensors = [argument(words, torch.float32) for words in shapes]
    build = functools.partial(idiom_program, expression, layer, tensors)
    yield Sample(f"seed {choice.seed}", build, variables=variables)


def idiom_entries() -> list[Entry]:
    return [
        Entry(line.partition(" | ")[2] + " ", functools.partial(idiom_samples, line))
        for line in IDIOMS.read_text().splitlines()
        if not line.startswith("#")
    ]
