"""A differential fuzzer: random programs, called many times in eager and compiled.

A program is Python text that is grown one statement at a time, each kept only if eager runs it.
Rounding is told from faults by tracking which variables are *exact*: made only by operations that
every implementation rounds alike. Those must match exactly, and only they feed discontinuous
operations, such as comparisons. The others must be close.
"""

import contextlib
import dataclasses
import random
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import stoker

from .compare import aliasing, describe, snapshot, value_fault

# In a template, {a}, {b} and {c} are variables, and {i} and {j} are axes of {a}.
VIEWS = """
    {a}.transpose({i}, {j}) | {a}.unsqueeze({i}) | {a}.select({i}, -1) | {a}[1:] | {a}[..., ::2]
    {a}.reshape(-1) | {a}.flatten({i}) | {a}.expand(2, *{a}.shape) | {a}.diagonal() | {a}.detach()
    {a}.chunk(2, {i})[-1] | {a}.contiguous() | {a}.squeeze() | {a}.expand_as({b}) | {a}[:0]
    {a}.float() | {a}.double() | {a}.unfold({i}, 2, 1) | {a}.reshape({b}.shape)
    {a}.movedim({i}, 0)
"""
# Exact on exact operands, and continuous.
EXACT = """
    {a} + {b} | {a} - {b} | {a} * {b} | -{a} | {a} * settings.scale | {a} + 1 | 2 - {a} | {a} / 4
    {a}.clone() | torch.cat([{a}, {b}], {i}) | torch.stack([{a}, {b}], {i}) | {a}.flip({i})
    {a}.roll(1, {i}) | {a}.tril() | F.pad({a}, (1, 2)) | {a}.repeat(2, 1) | {a}.square()
    {a}.index_select({i}, rows({a}, {i})) | {a}[rows({a}, 0)] | torch.full_like({a}, 2)
    {a}.gather({i}, places({a}, {i})) | {a}.new_zeros({b}.shape) | {a} * torch.rand({a}.shape)
    ({a} + 1 if settings.flag else {a} * 2) | {a}.select_scatter({a}.select({i}, 0) * 2, {i}, -1)
    F.dropout({a}, 0.5, settings.flag) | {a} + torch.arange({a}.shape[-1])
"""
# Exact too, but they or their gradients jump.
JUMPING = """
    {a} < {b} | {a} == {b} | {a} >= 0.5 | torch.where({a} > 0, {b}, {c}) | {a}.floor() | {a}.sign()
    {a}.masked_fill({b} > 0, -1) | {a}.argmax({i}) | {a}.max({i})[0] | {a}.amin({i}) | {a}.max()
    {a}.relu() | {a}.abs() | {a}.clamp(-1, 1) | torch.maximum({a}, {b}) | {a}.any({i}) | {a}.bool()
    {a}.nan_to_num(0, 0, 0).clamp(-9, 9).long() | {a}.nan_to_num(0, 0, 0).clamp(0, 9).int()
    {a} / ({b} + 0.0) | {a}.long() // 3 if {a}.dtype == torch.int32 else {a}.isnan()
    {a}.bfloat16() | {a}.half() | {a} & {b} | ~{a} | {a}.logical_or({b}) | ({a} > 0).sum({i})
    ({a} > 0).long() // ({b} > -2).long() | {a}[({b} > 0).long()] | {a}[{a} > 0] | {a}.sort({i})[0]
    ({a} * 2 if ({b} > 0).any() else {a} - 1) | F.max_pool1d({a}, 2, 1, 1) | ({a} > 0).cumsum({i})
"""
ROUNDING = """
    {a}.sum({i}) | {a}.sum() | {a}.mean({i}, keepdim=True) | {a}.tanh() | {a}.sigmoid() | {a}.sin()
    {a}.cumsum({i}) | {a}.softmax({i}) | {a}.log_softmax({i}) | {a} @ {b} | {a} @ {a}.mT
    {a}.sum(({i}, {j})) | F.layer_norm({a}, {a}.shape[-1:], eps=0.5) | F.silu({a}) | {a}.var({i})
    {a}.index_add({i}, rows({a}, {i}), {a}.index_select({i}, rows({a}, {i})))
    {a}.add({b}, alpha=3)
    {a}.scatter_add({i}, places({a}, {i}), {a}) | {a} - {a}.mean({i}, keepdim=True) | {a}.erf()
"""
MUTATIONS = """
    {a}.add_({b}) | {a}.mul_({b}) | {a}.copy_({b}) | {a}.neg_() | {a}.mul_(2) | {a}.zero_()
    {a}[0].fill_(3) | {a}[..., -1:].sub_(1) | {a}.transpose({i}, {j}).add_(1) | {a}[1:].copy_({b})
    {a}.index_fill_({i}, rows({a}, {i}), 2)
    torch.add({b}, 1, out={a}) if {a}.shape == {b}.shape else 0
"""
# For programs whose sizes vary. All are exact, and none is a view.
SIZED = """
    {a} * len({b}) | {a} + {b}.numel() | {a}[: len({a}) // 2] + 0 | {a}[-len({b}) :] + 0
    {a}.narrow({i}, 1, {a}.size({i}) - 1) + 0 | F.pad({a}, (0, -{a}.shape[-1] % 4))
    {a}.reshape(len({a}), -1) + 0 | {a}.repeat(len({b}), 1) | {a}.triu({a}.size(-1) - {a}.size(0))
    ({a} + 1 if len({a}) > len({b}) else {a} * 2) | ({a} * 3 if len({a}) % 2 else {a} - 1)
    {a}.split(len({a}) // 2 + 1)[-1] + 0 | {a}[..., None] * torch.ones({b}.shape[-1])
    {a}[torch.arange(len({a})) % 3 > 0] | {a}.repeat_interleave(torch.arange(len({a})) % 3, 0)
"""

SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 5, 8, 9, 17, 33)
DTYPES = ("float32",) * 6 + ("float64", "float64", "bfloat16", "float16", "int64", "int32", "bool")
TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 1e-4, torch.float64: 1e-9}
MOST_ELEMENTS = 20_000


def templates(table: str) -> list[str]:
    return [each.strip() for line in table.strip().splitlines() for each in line.split(" | ")]


def rows(x: torch.Tensor, axis: int) -> torch.Tensor:
    return torch.arange(5) * 3 % x.shape[axis]


def places(x: torch.Tensor, axis: int) -> torch.Tensor:
    return (torch.arange(x.numel()) * 7 % x.shape[axis]).view(x.shape)


@dataclass(frozen=True)
class Call:
    seed: int
    sizes: tuple[int, ...]
    special_values: bool = False
    grad_mode: bool = True
    scale: float = 2.0
    flag: bool = True


@dataclass(frozen=True)
class Program:
    inputs: tuple[str, ...]
    """Statements that make the arguments x0, x1, ... of one call."""
    body: tuple[str, ...]
    results: tuple[str, ...]
    inexact: frozenset[str]
    backward: bool
    calls: tuple[Call, ...]

    def source(self) -> str:
        names = ", ".join(line.split()[0] for line in self.inputs)
        lines = [f"def step({names}):", *self.body, f"results = [{', '.join(self.results)}]"]
        if self.backward:
            lines.append("roots = [x.sum().float() for x in results if x.requires_grad]")
            lines.append("if roots and torch.is_grad_enabled(): sum(roots).backward()")
        return "\n    ".join([*lines, "return [x.detach() for x in results]"])

    def __str__(self) -> str:
        return "\n".join([*self.inputs, self.source(), *map(repr, self.calls)])


def namespace() -> dict:
    settings = types.SimpleNamespace(scale=2.0, flag=True)
    functions = {"torch": torch, "F": torch.nn.functional, "rows": rows, "places": places}
    return {**functions, "settings": settings}


def make_arguments(inputs: tuple[str, ...], call: Call) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(call.seed)
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0])

    def fresh(dtype: torch.dtype, *axes: int) -> torch.Tensor:
        steps = torch.randint(-8, 9, [call.sizes[axis] for axis in axes], generator=generator)
        values = steps / 4
        if call.special_values and dtype.is_floating_point:
            values = torch.where(steps.abs() > 6, special[steps % 4], values)
        return (values > 0) if dtype == torch.bool else values.to(dtype)

    arguments: dict[str, torch.Tensor] = {}
    exec("\n".join(inputs), {"torch": torch, "fresh": fresh}, arguments)
    return arguments


class Generator:
    def __init__(self, seed: int, varying: bool) -> None:
        self.varying = varying
        self.random = random.Random(seed)
        self.body: list[str] = []
        # Variables that may share memory have the same owner.
        self.owner: dict[str, str] = {}
        self.inexact_owners: set[str] = set()

    def program(self) -> Program:
        pick = self.random
        first = Call(pick.getrandbits(30), self.sizes(), special_values=pick.random() < 0.25)
        backward = pick.random() < 0.5
        inputs = tuple(self.input(f"x{i}", backward) for i in range(pick.randint(1, 4)))
        try:
            self.scope = namespace() | make_arguments(inputs, first)
        except (RuntimeError, IndexError):
            self.owner.clear()
            return self.program()
        length = pick.randint(2, 16)
        for _ in range(8 * length):
            if len(self.body) < length:
                self.try_statement()
        names = list(self.owner)
        results = {names[-1], *pick.sample(names, min(len(names), pick.randint(1, 4)))}
        inexact = frozenset(name for name in names if not self.is_exact(name))
        calls = self.varying_calls(first) if self.varying else self.calls(first)
        return Program(inputs, tuple(self.body), tuple(sorted(results)), inexact, backward, calls)

    def sizes(self, ordinary: bool = True) -> tuple[int, ...]:
        if self.varying and ordinary:
            return tuple(self.random.sample(range(4, 24), k=3))
        return tuple(self.random.choices(SIZES[self.random.random() < 0.8 :], k=3))

    def calls(self, first: Call) -> tuple[Call, ...]:
        """Enough alike to replay, then a change, and then the first kind again."""
        changes = [{"sizes": self.sizes()}] * 2 + [{"grad_mode": False}, {"scale": -0.5}]
        changes += [{"flag": False}, {"special_values": not first.special_values}]
        changed = dataclasses.replace(first, **self.random.choice(changes))
        kinds = [first] * 3 + [changed] * self.random.choice((1, 1, 3)) + [first]
        return tuple(dataclasses.replace(kind, seed=first.seed + i) for i, kind in enumerate(kinds))

    def varying_calls(self, first: Call) -> tuple[Call, ...]:
        """Enough sizes to replay at a new one, and then small, equal and empty ones among them."""
        sizes = [first.sizes] + [self.sizes(ordinary=i < 6 or i % 3 == 0) for i in range(13)]
        return tuple(
            dataclasses.replace(first, seed=first.seed + i, sizes=each)
            for i, each in enumerate(sizes)
        )

    def input(self, name: str, backward: bool) -> str:
        pick = self.random
        if self.owner and pick.random() < 0.2:
            other = pick.choice(list(self.owner))
            self.owner[name] = self.owner[other]
            view = pick.choice(("", "[1:]", "[..., :-1]", ".transpose(0, -1)", "[None]"))
            return f"{name} = {other}{view and '.detach()' + view}"
        self.owner[name] = name
        dtype = pick.choice(DTYPES)
        axes = pick.choice(("", "2", "1, 2", "1, 2", "1, 2", "2, 2", "2, 1", "0, 1, 2", "0, 1, 2"))
        layout = pick.choice(("", "", "", ".transpose(0, -1)", "[..., ::2]", "[..., :1]"))
        grad = ".requires_grad_()" if backward and "float" in dtype and pick.random() < 0.7 else ""
        return f"{name} = fresh(torch.{dtype}, {axes}){layout}{grad}"

    def is_exact(self, name: str) -> bool:
        return self.owner[name] not in self.inexact_owners

    def try_statement(self) -> None:
        pick = self.random
        table = pick.choice(
            (VIEWS, EXACT, EXACT, JUMPING, ROUNDING, MUTATIONS, *[SIZED] * self.varying)
        )
        template = pick.choice(templates(table))
        names = [name for name in self.owner if table is not JUMPING or self.is_exact(name)]
        if not names:
            return
        a, b, c = pick.choices(names, weights=range(1, len(names) + 1), k=3)
        i, j = (pick.randrange(max(self.scope[a].dim(), 1)) for _ in range(2))
        exact = table is not ROUNDING and self.is_exact(a)
        exact &= self.is_exact(b) or "{b}" not in template
        if table is MUTATIONS:
            self.try_mutation(template, a, b, i, j, exact)
            return
        name = f"v{len(self.body)}"
        statement = f"{name} = {template.format(a=a, b=b, c=c, i=i, j=j)}"
        if self.runs(statement) and self.scope[name].numel() <= MOST_ELEMENTS:
            self.body.append(statement)
            self.owner[name] = self.owner[a] if table is VIEWS or "dropout" in template else name
            if not exact:
                self.inexact_owners.add(self.owner[name])

    def try_mutation(self, template: str, a: str, b: str, i: int, j: int, exact: bool) -> None:
        # Eager's result is unspecified where it reads what it writes, or writes one place twice;
        # and an inexact value may not be truncated to an integer.
        shares = self.owner[a] == self.owner[b]
        statement = template.format(a=a, b=f"{b}.clone()" if shares else b, i=i, j=j)
        family = [name for name in self.owner if self.owner[name] == self.owner[a]]
        repeats = any(
            line.split()[0] in family and ("expand" in line or "unfold" in line)
            for line in self.body
        )
        truncates = "copy_" in template and not self.scope[a].is_floating_point()
        if not repeats and not truncates and self.runs(statement):
            self.body.append(statement)
            if not exact:
                self.inexact_owners.add(self.owner[a])

    def runs(self, statement: str) -> bool:
        try:
            exec(statement, self.scope)
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            return False
        return True


def generate(seed: int, varying: bool = False) -> Program:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Generator(seed, varying).program()


def observe(program: Program, scope: dict, call: Call) -> dict[str, object]:
    """All that a caller can see after one call, by name."""
    arguments = make_arguments(program.inputs, call)
    scope["settings"].scale, scope["settings"].flag = call.scale, call.flag
    torch.default_generator.manual_seed(call.seed)
    seen: dict[str, object] = {}
    try:
        with torch.set_grad_enabled(call.grad_mode):
            results = scope["step"](*arguments.values())
        seen |= zip(program.results, results, strict=True)
        seen["aliasing"] = repr(aliasing([*arguments.values(), *results]))
    except Exception as error:
        seen["error"] = repr(error)
    for name, tensor in arguments.items():
        seen[f"{name} afterwards"] = tensor
        seen[f"{name}.grad"] = tensor.grad if tensor.is_leaf else None
    seen["the next random number"] = torch.rand(1)
    return {name: snapshot([value])[0] for name, value in seen.items()}


def tolerance(program: Program, call: Call) -> float:
    """The rounding of the coarsest dtype that the call meets, at its largest magnitude."""
    scope = namespace() | make_arguments(program.inputs, call)
    scope["settings"].scale, scope["settings"].flag = call.scale, call.flag
    floats = []
    for statement in ("", *program.body):
        with contextlib.suppress(Exception), torch.no_grad():
            exec(statement, scope)
        tensors = [x for x in scope.values() if isinstance(x, torch.Tensor)]
        floats += [x.detach().clone() for x in tensors if x.is_floating_point()]
    largest = max([float(x.nan_to_num(0, 0, 0).abs().max()) for x in floats if x.numel()] + [1])
    return max([TOLERANCES[x.dtype] for x in floats] + [1e-9]) * largest


def call_fault(program: Program, call: Call, actual: dict, expected: dict) -> str | None:
    if actual.get("error") != expected.get("error"):
        return f"raised {actual.get('error')}, not {expected.get('error')}"
    for name, eagers in expected.items():
        ours = actual[name]
        if describe(ours) != describe(eagers):
            return f"{name} is {describe(ours)}, not {describe(eagers)}"
        fault = value_fault(ours, eagers, rtol=0, atol=0)
        if fault and (name.endswith(".grad") or name.split()[0] in program.inexact):
            slack = tolerance(program, call)
            largest = float(eagers.detach().nan_to_num(0, 0, 0).abs().max())
            fault = value_fault(ours, eagers, rtol=0, atol=slack * max(largest, 1))
        if fault:
            return f"{name}: {fault}"
    return None


@dataclass
class Outcome:
    fault: str | None
    replays: int


def run(program: Program, backend: str = "cpu") -> Outcome:
    eager, compiled = namespace(), namespace()
    for scope in (eager, compiled):
        exec(program.source(), scope)
    step = compiled["step"] = stoker.compile(compiled["step"], backend=backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number, call in enumerate(program.calls):
            try:
                expected = observe(program, eager, call)
            except (RuntimeError, IndexError, NameError):  # The inputs cannot be made.
                continue
            if fault := call_fault(program, call, observe(program, compiled, call), expected):
                return Outcome(f"call {number}: {fault}", step.stats().replays)
    internal = [str(w.message) for w in caught if "compiler" in str(w.message)]
    return Outcome(internal[0] if internal else None, step.stats().replays)


def without(items: tuple, index: int) -> tuple:
    return items[:index] + items[index + 1 :]


def simpler(program: Program) -> Iterator[Program]:
    replace = dataclasses.replace
    if program.backward:
        yield replace(program, backward=False)
    for field in ("results", "body", "inputs", "calls"):
        items = getattr(program, field)
        for index in reversed(range(len(items))):
            yield replace(program, **{field: without(items, index)})
    for limit in (2, 4):
        calls = [replace(c, sizes=tuple(min(n, limit) for n in c.sizes)) for c in program.calls]
        if tuple(calls) != program.calls:
            yield replace(program, calls=tuple(calls))


def shrink(program: Program, fails) -> Program:
    """Simplifies a program for as long as `fails` holds. A broken one fails alike in both modes."""
    while smaller := next(filter(fails, simpler(program)), None):
        program = smaller
    return program
