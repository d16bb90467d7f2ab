"""The sweep over sizes: records a sample at some sizes, and replays it at others."""

import contextlib
import functools
import math
import pathlib
import random
import re
import warnings
from collections.abc import Iterator

import stoker

from .compare import aliasing, duplicate, first_fault, snapshot
from .resizing import Axis, resized, variables_of
from .trial import Copy, Program, Sample, Status, Verdict, calls_left, in_float64, next_draw, seed

SHAPE_RULES = pathlib.Path(__file__).parents[2] / "src/capture/shape_rules.cpp"
# Three shapes make symbols, and two recordings must agree. The rest allow for unlucky sizes.
MOST_WARMUP_CALLS = 9
NEW_SIZES = 3
MOST_ELEMENTS = 60_000
# Of a norm. The reference backend adds long sums in order, and a wrong size is off by far more.
ROUNDING = 1e-5

Sizes = dict[Axis, int]


class Sweep:
    def __init__(self, sample: Sample, backend: str) -> None:
        self.sample = sample
        self.eager, self.compiled = sample.build(duplicate), sample.build(duplicate)
        self.step = self.compiled.function = stoker.compile(self.compiled.function, backend=backend)
        self.tensors = self.eager.arguments()
        self.random = random.Random(sample.label)
        self.history: list[Sizes] = []
        self.probe = sample.build(duplicate)
        self.variables = sample.variables or variables_of(self.tensors, self.accepts)

    def observe(self, program: Program, sizes: Sizes, call: int, copy_of: Copy = duplicate) -> list:
        seed(call, "cpu")
        given = resized(self.tensors, sizes)
        arguments = [copy_of(x).requires_grad_(x.requires_grad) for x in given]
        result = program.function(*arguments)
        shared = repr(aliasing([*arguments, *result[0]]))
        return snapshot([result, arguments, program.state(), shared, next_draw("cpu")])

    def accepts(self, sizes: Sizes) -> bool:
        with contextlib.suppress(Exception):
            return bool(self.observe(self.probe, sizes, 0))
        return False

    def truth(self) -> list:
        program, truth = self.sample.build(in_float64), []
        for call, sizes in enumerate(self.history):
            truth = []
            with contextlib.suppress(Exception):
                truth = self.observe(program, sizes, call, in_float64)
        return truth

    def outcome(self, program: Program) -> list | Exception:
        try:
            return self.observe(program, self.history[-1], len(self.history) - 1)
        except Exception as error:
            return error

    def replays_at(self, sizes: Sizes) -> bool | None:
        """None if eager raises. Fails an assertion unless the compiled call does as eager's."""
        self.history.append(sizes)
        before = self.step.stats().replays
        expected, actual = self.outcome(self.eager), self.outcome(self.compiled)
        if isinstance(expected, Exception) or isinstance(actual, Exception):
            fault = (
                None if type(actual) is type(expected) else f"{actual!r:.200}, {expected!r:.200}"
            )
        else:
            truth = functools.cache(self.truth) if self.sample.has_values else None
            fault = first_fault(actual, expected, truth, ROUNDING)
        replayed = self.step.stats().replays > before
        how = "replayed" if replayed else "called"
        assert fault is None, f"{how} at {self.shapes(sizes)}: {fault}"
        return None if isinstance(expected, Exception) else replayed

    def shapes(self, sizes: Sizes) -> list[list[int]]:
        return [
            [sizes.get((position, axis), size) for axis, size in enumerate(tensor.shape)]
            for position, tensor in enumerate(self.tensors)
        ]

    def ordinary(self, most: int = 14) -> Sizes:
        """New, unequal and no smaller than the sample's, as far as the bound on elements allows."""
        for attempt in range(300):
            sizes: Sizes = {}
            for variable in self.variables:
                sizes |= variable.grown(self.random.randint(0, max(most - attempt // 10, 2)))
            is_distinct = len(set(sizes.values())) == len(self.variables) or attempt > 200
            is_small = max(map(math.prod, self.shapes(sizes))) <= MOST_ELEMENTS
            if is_distinct and is_small and sizes not in self.history:
                break
        return sizes

    def unusual(self) -> Iterator[Sizes]:
        """Sizes that a guard may have to turn away, and that eager may refuse."""
        pick = self.random
        axes = [axis for variable in self.variables for axis in variable.axes]
        base = self.ordinary(4)
        for axis in pick.sample(axes, min(len(axes), 6)):
            yield base | {axis: base[axis] + pick.choice((-1, 1))}
        yield dict.fromkeys(axes, pick.randint(4, 6))
        yield dict.fromkeys(axes, 2)
        yield base | pick.choice(self.variables).at(pick.choice((2, 3)))
        for _ in range(2):
            variable = pick.choice(self.variables)
            yield base | variable.grown(pick.choice((40, 97, 256)) // variable.step)
        yield base | {pick.choice(axes): 1}
        yield base | pick.choice(self.variables).at(1)
        yield base | pick.choice(self.variables).at(0)

    def verdict(self) -> Verdict:
        if not self.variables or not self.accepts({}):
            return Verdict(Status.SKIPPED, "eager lets no size vary")
        for _ in range(MOST_WARMUP_CALLS):
            if self.replays_at(self.ordinary()):
                break
        tried = [self.replays_at(self.ordinary(24)) for _ in range(NEW_SIZES)]
        verdict = self.classified([each for each in tried if each is not None])
        for sizes in self.unusual() if verdict.status < Status.PINNED else ():
            if max(map(math.prod, self.shapes(sizes))) <= 4 * MOST_ELEMENTS:
                self.replays_at(sizes)
        return verdict

    def classified(self, replays: list[bool]) -> Verdict:
        if not replays:
            return Verdict(Status.SKIPPED, "eager refuses the new sizes")
        pins = re.findall(r"(\S+) pins ", self.step.explain())
        if not any(replays):
            return Verdict(Status.PINNED, " ".join(dict.fromkeys(pins)))
        calls = re.findall(r"= call .*?aten::(\w+).*", self.step.graph("captured"))
        ops = frozenset(name.removesuffix("_") for name in calls)
        if not all(replays):
            return Verdict(Status.GUARDED, " ".join(dict.fromkeys(pins)), ops)
        left = calls_left(self.step)
        return Verdict(Status.ATEN if left else Status.GENERATED, " ".join(left), ops)


def judge_sizes(sample: Sample, backend: str | None = None) -> Verdict:
    """The reference backend has no kernels to build, which makes it the quickest here."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            verdict = Sweep(sample, backend or "reference").verdict()
        except AssertionError as fault:
            return Verdict(Status.WRONG, str(fault))
    said = [str(each.message) for each in caught if "stoker" in str(each.message)]
    if internal := [message for message in said if "compiler" in message]:
        return Verdict(Status.WRONG, internal[0])
    if verdict.status == Status.PINNED and not verdict.detail and said:
        return Verdict(Status.EAGER, said[0].partition(" because ")[2] or said[0])
    return verdict


def ops_with_shape_rules() -> set[str]:
    rows = re.findall(r'\{\{(".*?")\},', SHAPE_RULES.read_text(), re.DOTALL)
    return set(re.findall(r"\w+", " ".join(rows)))
