"""Runs one sample in eager and compiled, until it has replayed, and gives a verdict."""

import enum
import functools
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

import stoker

from .compare import duplicate, first_fault, snapshot
from .resizing import Variable

# State that first calls create, as an optimizer's does, delays the two recordings that must agree.
MOST_CALLS = 6


class Status(enum.IntEnum):
    """From best to worst. An entry has the worst status of its samples."""

    SKIPPED = enum.auto()
    GENERATED = enum.auto()
    ATEN = enum.auto()
    GUARDED = enum.auto()
    """It replays at some new sizes."""
    PINNED = enum.auto()
    EAGER = enum.auto()
    WRONG = enum.auto()
    CRASHED = enum.auto()


@dataclass(frozen=True, order=True)
class Verdict:
    status: Status
    detail: str = ""
    ops: frozenset[str] = frozenset()
    """Those that have replayed at new sizes."""


@dataclass
class Program:
    function: Callable
    arguments: Callable[[], list] = list
    """Makes the arguments of one call."""
    state: Callable[[], object] = list
    """The tensors besides its arguments that a call may change."""


Copy = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Sample:
    label: str
    build: Callable[[Copy], Program]
    """Makes a program that shares nothing with any other, from copies of the sample's tensors."""
    replays: int = 1
    has_values: bool = True
    device: str = "cpu"
    variables: tuple[Variable, ...] = ()
    """For the sweep over sizes, which otherwise finds them by trial."""


def in_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().double().clone() if tensor.is_floating_point() else duplicate(tensor)


def halve(tensor: torch.Tensor) -> None:
    if tensor.is_floating_point() and tensor.layout == torch.strided:
        tensor.detach().new_empty(0).set_(tensor.untyped_storage()).mul_(0.5)


def seed(value: int, device: str) -> None:
    torch.default_generator.manual_seed(value)
    if device != "cpu":
        torch.get_device_module(device).manual_seed(value)


def next_draw(device: str) -> torch.Tensor:
    return torch.rand(1, dtype=torch.float32, device=device)


def observe(program: Program, device: str, call: int, halved: bool = False) -> list:
    seed(call, device)
    arguments = program.arguments()
    for argument in arguments if halved else ():
        halve(argument)
    result = program.function(*arguments)
    return snapshot([result, arguments, program.state(), next_draw(device)])


def truth_at(sample: Sample, call: int, halved: bool) -> list:
    try:
        program = sample.build(in_float64)
        for each in range(call + 1):
            truth = observe(program, sample.device, each, halved and each == call)
    except (RuntimeError, TypeError):
        return []
    # A GPU draws other numbers in float64. Next to that error, any other would pass for small.
    seed(call, sample.device)
    return truth if sample.device == "cpu" or truth[-1].equal(next_draw(sample.device)) else []


def calls_left(step) -> list[str]:
    return sorted(set(re.findall(r"= call .*?(\w+::\w+)", step.graph("optimized"))))


def judge(sample: Sample, backend: str | None = None) -> Verdict:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        verdict = _judge(sample, backend)
    if verdict.status == Status.EAGER:
        causes = [str(w.message) for w in caught if "stoker" in str(w.message)]
        return Verdict(Status.EAGER, causes[0] if causes else "never replayed")
    return verdict


def _judge(sample: Sample, backend: str | None) -> Verdict:
    eager, compiled = sample.build(duplicate), sample.build(duplicate)
    options = {"backend": backend} if backend else {}
    step = compiled.function = stoker.compile(compiled.function, **options)

    def compare(call: int, halved: bool = False) -> Verdict | None:
        try:
            expected = observe(eager, sample.device, call, halved)
        except Exception as error:
            return Verdict(Status.SKIPPED, f"eager raises {error!r}")
        try:
            actual = observe(compiled, sample.device, call, halved)
        except Exception as error:
            return Verdict(Status.WRONG, f"call {call} raises {error!r}")
        truth = functools.cache(functools.partial(truth_at, sample, call, halved))
        fault = first_fault(actual, expected, truth if sample.has_values else None)
        return Verdict(Status.WRONG, f"call {call}, {fault}") if fault else None

    for call in range(MOST_CALLS + sample.replays):
        if verdict := compare(call):
            return verdict
        if step.stats().replays >= sample.replays:
            left = calls_left(step)
            # Other values show whether the recording took any that it saw for constants.
            verdict = compare(call + 1, halved=True)
            if verdict and verdict.status == Status.WRONG:
                return verdict
            return Verdict(Status.ATEN if left else Status.GENERATED, " ".join(left))
    return Verdict(Status.EAGER)
