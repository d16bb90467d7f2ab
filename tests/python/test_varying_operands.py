"""A float that varies gives eager's result on either side of each of a tensor's operators."""

import math
import operator
import warnings

import pytest
import torch

import stoker

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64]
NUMBERS = [
    0.0,
    -0.0,
    1e-50,
    1e-8,
    0.3,
    0.5,
    -0.5,
    1.0,
    2.0,
    -1.0,
    131072.0,
    1e39,
    math.inf,
    math.nan,
]
ELEMENTS = [1000.0, 0.3, -0.0, 1e-39, -2.5, math.nan, -math.inf, 60000.0]
ORDINARY = [0.11, 0.12, 0.13, 0.14, 0.15]

OPERATORS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "pow",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ipow",
]
FUNCTIONS = [*(getattr(operator, name) for name in OPERATORS), torch.add, torch.div, torch.pow]
# The target, its arguments and its keyword. "n" is the number, and other letters are tensors.
CALLS = [
    *((function, ("x", "n"), None) for function in FUNCTIONS),
    *((function, ("n", "x"), None) for function in FUNCTIONS if function is not torch.add),
    *((name, ("x", "n"), None) for name in ["add_", "sub", "mul_", "div_", "pow_", "lt_"]),
    *((name, ("x", "y"), "alpha") for name in ["add", "add_", "sub", "sub_"]),
    *((name, ("x", "y", "y"), "value") for name in ["addcmul", "addcmul_", "addcdiv", "addcdiv_"]),
    *((name, ("x", "y", "n"), None) for name in ("lerp", "lerp_")),
]


def callable_for(target):
    return getattr(torch.Tensor, target) if isinstance(target, str) else target


def outcome(function, number, x, y):
    """The result and the first tensor afterwards, or the error."""
    x = x.clone()
    try:
        result = function(x, y, number)
    except (RuntimeError, TypeError, ZeroDivisionError) as error:
        return f"{type(error).__name__}: {error}"
    return result, x, result is x


def operand_pairs():
    for dtype in DTYPES:
        x = torch.tensor(ELEMENTS, dtype=torch.float64).to(dtype)
        yield from [(x, x.roll(1)), (x[0], x[1])]


@pytest.mark.parametrize(
    ("target", "pattern", "keyword"), CALLS, ids=lambda value: getattr(value, "__name__", None)
)
def test_a_float_that_varies_beside_tensors(target, pattern, keyword):
    op = callable_for(target)

    def apply(x, y, number):
        operands = [{"x": x, "y": y, "n": number}[part] for part in pattern]
        return op(*operands, **({keyword: number} if keyword else {}))

    for x, y in operand_pairs():
        function = stoker.compile(apply)
        for index, number in enumerate([*ORDINARY, *NUMBERS]):
            if index == len(ORDINARY) and x.dtype == torch.float32:
                assert function.stats().replays > 0, function.explain()
            if number == 1e-50 and "pow" in op.__name__:
                continue  # Eager takes it for zero in its vector loop, and not in that loop's tail.
            expected = outcome(apply, number, x, y)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", stoker.EagerWarning)
                actual = outcome(function, number, x, y)
            if isinstance(expected, str) or isinstance(actual, str):
                assert actual == expected, (number, x, y)
            else:
                case = f"{number} with {x.tolist()} and {y.tolist()} of {x.dtype}: {{}}"
                torch.testing.assert_close(actual, expected, equal_nan=True, msg=case.format)
