"""Runs a script eagerly and compiled, and compares all that it shows to `see`."""

import collections
import contextlib
import contextvars
import enum
import math
import numbers
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import stoker

from .generate import Program
from .grammar import TABLES
from .ways import WAYS, Api, Whole

IMPORTS = [each.text for each in TABLES["IMPORTS"]]
PRELUDE = compile("\n".join(IMPORTS), "<imports>", "exec")
MODULE_NAME = "fuzzed"
MOST_DEPTH = 6
TOLERANCE = 2e-4
NUDGE = 1 + 2**-23
INPUT = "torch.randint(1, 9, (2, 3)) / 8"

STANDALONE_SEE = """
def see(*probes):
    for probe in probes:
        try:
            print(probe(), end="; ")
        except Exception as error:
            print(repr(error), end="; ")
    print()
"""
STANDALONE_WAY = """import types
from tests.conformance.host.ways import WAYS
way = WAYS["{}"]().api()
stoker = types.SimpleNamespace(**vars(stoker) | way.__enter__())
"""


@dataclass(frozen=True)
class Raised:
    error: str

    @staticmethod
    def of(error: Exception) -> "Raised":
        """Without addresses, a traceback, or the place at which the stack ran out."""
        message = re.sub(r"(?s)0x[0-9a-f]+|\d{12,}|\n\nAt:.*|(?<=depth exceeded).*", "", str(error))
        return Raised(f"{type(error).__name__}: {message}")


def describe(value: object, depth: int = 0) -> object:
    """A value as it is now, in plain data that is equal between the twins."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        facts = f"{value.dtype} {tuple(value.shape)} {value.stride()} {value.requires_grad}"
        return [facts, value.tolist()]
    if isinstance(value, np.ndarray | np.generic):
        return [kind, describe(value.tolist(), depth + 1)]
    if type(value) in (bool, int, float):
        return value
    if isinstance(value, numbers.Number | str | bytes | enum.Enum | torch.dtype | None):
        return repr(value)
    if isinstance(value, dict) and depth < MOST_DEPTH:
        return [kind, *(describe(item, depth + 1) for item in value.items())]
    if isinstance(value, types.SimpleNamespace):
        return [kind, describe(vars(value), depth + 1)]
    if isinstance(value, set):
        return [kind, *sorted(map(repr, value))]
    if isinstance(value, list | tuple | collections.deque) and depth < MOST_DEPTH:
        return [kind, *(describe(item, depth + 1) for item in value)]
    return f"<{kind}>"


def difference(ours: object, eagers: object) -> str | None:
    """The first part in which two descriptions differ."""
    if type(ours) is type(eagers):
        if isinstance(eagers, list) and len(ours) == len(eagers):
            return next(filter(None, map(difference, ours, eagers)), None)
        if isinstance(eagers, float):
            is_close = math.isclose(ours, eagers, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
            if is_close or (math.isnan(ours) and math.isnan(eagers)):
                return None
        elif ours == eagers:
            return None
    return f"{ours!r} where eager has {eagers!r}"


def observe(program: Program, code: types.CodeType, api: Api) -> list[list]:
    """One row for each call of `see`, and a last one if the script itself raises."""
    rows = []

    def look(probe: Callable) -> object:
        try:
            return describe(probe())
        except Exception as error:
            return Raised.of(error)

    module = sys.modules[MODULE_NAME] = types.ModuleType(MODULE_NAME)
    scope = vars(module)
    exec(PRELUDE, scope)
    scope["stoker"] = types.SimpleNamespace(**vars(stoker) | api)
    scope["see"] = lambda *probes: rows.append([look(probe) for probe in probes])
    try:
        contextvars.Context().run(exec, code, scope)
    except Exception as error:
        rows.append([Raised.of(error)])
    for line in program.cleanup.splitlines():
        with contextlib.suppress(NameError):  # The script ended before it made that object.
            exec(line, scope)
    return rows


def first_difference(actual: list[list], expected: list[list]) -> str | None:
    for call, rows in enumerate(zip(actual, expected, strict=False)):
        for probe, (ours, eagers) in enumerate(zip(*rows, strict=False)):
            if fault := difference(ours, eagers):
                return f"line {call + 1} of the output, value {probe + 1}: {fault}"
    return None if len(actual) == len(expected) else f"{len(actual)} calls, not {len(expected)}"


def misfit(rows: list[list]) -> str | None:
    """The error of a script whose rules do not fit together, so that it or every call raises."""
    *calls, last = (row[0] for row in rows)
    if isinstance(last, Raised):
        return last.error
    return calls[0].error if calls and all(isinstance(each, Raised) for each in calls) else None


@dataclass
class Outcome:
    fault: str | None = None
    replayed: bool = False
    calls: int = 0
    whole_replays: int = 0
    refusal: str | None = None
    """The warning that it ran eagerly."""
    invalid: str | None = None
    """Why it tests nothing."""


def lengthened(source: str, way: type[Whole]) -> str:
    """With as many calls as it takes for the step to be served in this way."""
    extras = iter([way.first_extra_calls])
    return re.sub(
        r"(?m)(?:(?<=^call\()|(?<=target=call, args=\())\d+",
        lambda times: str(int(times[0]) + next(extras, way.later_extra_calls)),
        source,
    )


def amplifies_rounding(program: Program, way: Whole, actual: list, expected: list) -> bool:
    """Whether the first wrong value is a float that eager loses too, given a nudge of one ulp.

    The longer scripts may diverge, or meet the square root of what should be zero.
    """
    source = lengthened(program.source, type(way)).replace(INPUT, f"{INPUT} * {NUDGE}")
    with register_optimizer_step_post_hook(nudge_parameters):
        nudged = observe(program, compile(source, "<fuzzed>", "exec"), way.eager_api())
    lost = {probe for probe, _, _ in differing_values(nudged, expected)}
    for probe, ours, eagers in differing_values(actual, expected):
        return probe in lost and not difference(without_floats(ours), without_floats(eagers))
    return False


def nudge_parameters(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.data.mul_(NUDGE)


def differing_values(actual: list[list], expected: list[list]) -> Iterator[tuple]:
    for rows in zip(actual, expected, strict=False):
        for probe, (ours, eagers) in enumerate(zip(*rows, strict=False)):
            if difference(ours, eagers):
                yield probe, ours, eagers


def without_floats(value: object) -> object:
    if isinstance(value, list):
        return [without_floats(each) for each in value]
    return 0.0 if isinstance(value, float) else value


def run(program: Program, way_name: str = "compile") -> Outcome:
    way = WAYS[way_name]()
    code = compile(lengthened(program.source, type(way)), "<fuzzed>", "exec")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", stoker.EagerWarning)
        expected = observe(program, code, way.eager_api())
        with way.api() as api:
            actual = observe(program, code, api)
        fault = first_difference(actual, expected)
        # Rules that do not fit can lead to an object's address being used as a number.
        if fault and first_difference(observe(program, code, way.eager_api()), expected):
            return Outcome(invalid="eager differs from itself")
        if fault and way.later_extra_calls and amplifies_rounding(program, way, actual, expected):
            return Outcome(invalid="eager differs as much after changes in the last bit")
    refusals = [str(each.message) for each in caught if each.category is stoker.EagerWarning]
    internal = next((text for text in refusals if "fault in stoker" in text), None)
    return Outcome(
        fault=fault or internal,
        replayed=way.has_replayed(),
        calls=len(expected) - 1,
        whole_replays=way.whole_replays(),
        refusal=next(iter(refusals), None),
        invalid=misfit(expected),
    )


def standalone(program: Program, way_name: str = "compile") -> str:
    """A script whose output should not change under STOKER_DISABLE=1."""
    source = program.source
    if way_name != "compile":
        source = STANDALONE_WAY.format(way_name) + lengthened(source, WAYS[way_name])
    words = set(re.findall(r"\w+", program.source))
    imports = [
        line
        for line in IMPORTS
        if words & set(re.findall(r"\w+", re.split("import| as ", line)[-1]))
    ]
    return "\n".join([*imports, STANDALONE_SEE, source])
