"""A replay counts, appends, formats and compares as Python would."""

import collections
import dataclasses
import functools
import math
import operator
import types
import typing

import numpy as np
import pytest
import torch
from scenarios import Box
from taping import STEADY, assert_matches, descends, each, learner, taped
from torch import nn
from torch.optim import lr_scheduler

COUNT = 0


# Counters


class Slotted:
    __slots__ = ("n",)


class Guarded:
    def __init__(self):
        self._n = 0

    @property
    def n(self):
        return self._n

    @n.setter
    def n(self, value):
        self._n = value


@dataclasses.dataclass
class Progress:
    n: int = 0


OWNERS = {
    "object": Box,
    "slot": Slotted,
    "property": Guarded,
    "dataclass": Progress,
    "namespace": types.SimpleNamespace,
    "class": lambda: type("Shared", (), {}),
    "torch module": nn.Identity,
    "python module": lambda: types.ModuleType("settings"),
    "function": lambda: lambda: None,
}


@each(OWNERS)
@pytest.mark.parametrize("start", [0, 250])
def test_a_counter_in_an_attribute(case, start):
    def scenario():
        owner = case()
        owner.n = start

        def step(x):
            owner.n += 1
            return x * owner.n, owner.n

        return step, lambda: owner.n

    assert_matches(scenario)


HOLDERS = {
    "dict": lambda: {0: 0},
    "list": lambda: [0],
    "defaultdict": lambda: collections.defaultdict(int),
    "Counter": collections.Counter,
    "OrderedDict": lambda: collections.OrderedDict({0: 0}),
}


@each(HOLDERS)
def test_a_counter_in_an_item(case):
    def scenario():
        holder = case()

        def step(x):
            holder[0] += 1
            return x * holder[0]

        return step, lambda: holder

    assert_matches(scenario)


@taped
def test_counters_in_a_global_and_in_a_cell():
    global COUNT
    COUNT = down = 0

    def step(x):
        global COUNT
        nonlocal down
        COUNT += 1
        down -= 1
        return x * COUNT + down

    return step, lambda: (COUNT, down)


@taped
def test_counters_that_are_counted_by_methods():
    table, box = {}, Box(n=0)

    def step(x):
        table["n"] = table.get("n", 0) + len(x)
        for name in ["n"]:
            setattr(box, name, getattr(box, name) + 2)
        return x + 1

    return step, lambda: (table, box.n)


@taped
def test_a_counter_that_equals_constants_by_chance():
    box = Box(n=0)

    def step(x):
        box.n += 1
        box.constants = [1, 2, 3, 4, 5]
        return x.sum(1)[:2] * 3 + box.n, x.view(3, 4) * 2, 3, 4, box.n

    return step, lambda: vars(box)


@taped
def test_counters_that_are_equal_for_a_while():
    box = Box(a=0, b=0, stride=1)

    def step(x):
        box.a += 1
        box.b += box.stride
        return x * box.a - box.b, box.a, box.b

    def part():
        if box.a == 12:
            box.b = 40
        return vars(box)

    return step, part


@taped
def test_a_counter_that_is_reset_and_retyped_between_calls():
    box, values = Box(n=0), iter([None] * 7 + [0, None, 2.5, None, True, None, 2**70, 0.5])

    def step(x):
        box.n += 1
        return x + 1, box.n

    def change():
        if (value := next(values, None)) is not None:
            box.n = value

    return step, lambda: box.n, change


@taped
def test_numbers_that_trade_places():
    box = Box(a=0, b=1)

    def step(x):
        box.a, box.b = box.b, box.a + box.b
        return x / box.b

    return step, lambda: vars(box)


class Pair(typing.NamedTuple):
    first: int
    second: int = 3


def generate(n):
    yield 3
    yield n


def through_a_default(n):
    def inner(value=n):
        return value

    return inner()


def through_a_match(n):
    match {"n": [n, 3]}:
        case {"n": [first, _]}:
            return first


def through_an_error(n):
    try:
        raise ValueError(n)
    except ValueError as error:
        return error.args[0]


def through_a_star(n):
    _, *rest = 3, 4, n
    return rest[-1]


FOLLOWED = {
    "args": lambda n: (lambda *args: args[1])(3, n),
    "starred args": lambda n: (lambda a, b: b)(*(3, n)),
    "kwargs": lambda n: (lambda **kwargs: kwargs["b"])(a=3, b=n),
    "starred kwargs": lambda n: (lambda a, b: b)(**{"a": 3, "b": n}),
    "tuple": lambda n: (3, n, 4)[1],
    "nested": lambda n: {"a": [(n, 3)]}["a"][0][0],
    "merged dicts": lambda n: {**{"a": n}, "b": 3}["a"],
    "closure": lambda n: (lambda: n)(),
    "named tuple": lambda n: Pair(n).first,
    "dataclass": lambda n: Progress(n).n,
    "max": lambda n: max(n, 3),
    "text": lambda n: int(str(n)),
    "comprehension": lambda n: [each + 0 for each in (3, n)][1],
    "object": lambda n: Box(n=n).n,
}
# Along these a small int may be guarded instead.
PINNED = {
    "list": lambda n: [3, n].pop(),
    "dict call": lambda n: dict({"a": 3}, b=n).get("b"),
    "default": through_a_default,
    "generator": lambda n: [*generate(n)][1],
    "sum": lambda n: sum(each for each in (n, 3)),
    "locals": lambda n: locals()["n"],
    "partial": lambda n: functools.partial(lambda a, b: a, n)(3),
    "star": through_a_star,
    "zip": lambda n: dict(zip("ab", (3, n), strict=True))["b"],
    "sorted": lambda n: sorted([n, 5, 3])[1],
    "reduce": lambda n: functools.reduce(operator.add, [n, 3]),
    "match": through_a_match,
    "error": through_an_error,
    "key": lambda n: next(iter({n: 3})),
    "range": lambda n: len(range(n)),
}


@pytest.mark.parametrize("name", FOLLOWED | PINNED)
def test_a_small_int_is_never_taken_for_its_equal(name):
    route = (FOLLOWED | PINNED)[name]

    def scenario():
        box = Box(n=0)

        def step(x):
            box.n += 1
            box.found = route(box.n)
            return x * box.found + 3

        return step, lambda: vars(box)

    assert_matches(scenario, steady=STEADY if name in FOLLOWED else 0)


@taped
def test_small_ints_and_bools_stay_the_objects_that_python_shares():
    box, small = Box(n=0), list(range(50))

    def step(x):
        box.n += 1
        is_odd = box.n % 2 == 1
        return x + 1, box.n, is_odd is True, (box.n - box.n) is small[0]

    return step, lambda: box.n is small[box.n]


ARITHMETIC = {
    "floors": lambda n: (-n // 3, -n % 3, divmod(n, -4), n / 7, (n + 0.5) // 2),
    "powers": lambda n: (0.9**n, 2**-n, n**0.5, 3 ** (5 * n), pow(n, 2, 7)),
    "bits": lambda n: (n << 60, n >> 1, n & 5, n | 8, n ^ 3, ~n),
    "rounding": lambda n: (round(n / 2), round(n / 7, 2), int(-n / 3), math.ceil(n / 3)),
    "math": lambda n: (math.cos(n), math.log(n), math.sqrt(n), math.exp(-n), abs(5 - n)),
    "choices": lambda n: (min(1.0, n / 10), max(n, 7), min(n, 7.5), float(n), bool(n % 3)),
    "numpy": lambda n: (np.exp(-n / 9), np.clip(n, 3, 9), np.float32(n) * 2),
}


@each(ARITHMETIC)
def test_arithmetic_is_pythons(case):
    assert_matches(lambda: lambda x, n: (x + 1, case(n + 1)), calls=32)


# Totals, bests and text


@taped
def test_totals_and_means_of_items():
    _, optimizer, backward = learner()
    box = Box(total=0, seen=0, right=0, smooth=None)

    def step(x):
        loss = backward(x).item()
        optimizer.step()
        box.total += loss * len(x)
        box.seen += len(x)
        box.right += (x > 0).sum().item()
        box.smooth = loss if box.smooth is None else 0.9 * box.smooth + 0.1 * loss
        return box.total / box.seen, 100 * box.right / box.seen

    return step, lambda: vars(box)


@taped
def test_bests_of_items():
    box = Box(least=math.inf, most=-math.inf)

    def step(x):
        value = x.sum().item()
        box.least, box.most = min(box.least, value), max(box.most, value)

    return step, lambda: vars(box)


@taped(calls=60)
def test_a_best_and_the_patience_since():
    box = Box(best=-math.inf, at=None, waited=0)

    def step(x, n):
        value = x.sum().item() + n / 3
        if value > box.best:
            box.best, box.at, box.waited = value, n, 0
        else:
            box.waited += 1

    return step, lambda: vars(box)


@taped
def test_a_total_of_items_that_reaches_an_op():
    box = Box(baseline=0.0)

    def step(x):
        box.baseline = 0.9 * box.baseline + 0.1 * x.mean().item()
        return x - box.baseline

    return step, lambda: box.baseline


TEXTS = {
    "f-string": lambda n, value: f"step {n:04d}: {value:.3f} {n!r:>5} {n=}",
    "width": lambda n, value: f"{value:{n}.2f}",
    "percent": lambda n, value: "%d %.2e" % (n, value) + "%3d" % n,  # noqa: UP031
    "format": lambda n, value: "{} {v:.1%}".format(n, v=value),  # noqa: UP032
    "join": lambda n, value: ", ".join(f"{k}={v:.2f}" for k, v in {"n": n / 2, "v": value}.items()),
    "str": lambda n, value: ("#" + str(n)).ljust(6) + repr(round(value, 2)),
    "bar": lambda n, value: "#" * n + "." * (30 - n),
    "container": lambda n, value: str({"n": n, "v": [round(value, 2)]}),
}


@each(TEXTS)
def test_text_is_formatted_on_each_call(case):
    assert_matches(lambda: lambda x, n: case(n, x.sum().item()))


@taped
def test_a_tensor_in_text():
    return lambda x: f"{x.sum():.3f} {x.max()}"


# Containers


@taped
def test_appends_of_numbers_tensors_and_records():
    numbers, tensors, records, history = [], [], [], collections.defaultdict(list)

    def step(x, n):
        y = x * 2
        numbers.append(y.sum().item())
        numbers.extend([n, 1])
        tensors.append(y)
        records.append({"n": n, "rows": [y[0], (n, "text")]})
        history["mean"].append(y.mean().item())
        return y

    return step, lambda: (numbers, tensors, records, history)


@taped
def test_each_call_appends_an_object_of_its_own():
    log = []

    def step(x):
        log.append(record := {"tags": [], "sum": x.sum().item()})
        return record

    return step, lambda: (log, len({id(record["tags"]) for record in log}))


@taped
def test_the_length_of_a_list_before_and_after_it_grows():
    log = []

    def step(x):
        before = len(log)
        log.append(x.sum().item())
        return x * len(log) + before

    return step, lambda: log, lambda: log.clear() if len(log) == 13 else None


WINDOWS = {
    "last": lambda log: log[-1] - log[0],
    "slice": lambda log: sum(log[-3:]) / len(log[-3:]),
    "all": lambda log: (sum(log) / len(log), max(log)),
    "numpy": lambda log: np.mean(log[-5:]),
    "median": lambda log: sorted(log)[len(log) // 2],
}


@each(WINDOWS)
def test_a_window_of_a_list(case):
    def scenario():
        log = []
        return lambda x: (log.append(x.sum().item()), case(log)), lambda: log

    assert_matches(scenario)


@taped
def test_a_deque_that_fills_up():
    window = collections.deque(maxlen=12)

    def step(x):
        window.append(x.sum().item())
        return x * len(window), sum(window) / len(window)

    return step, lambda: window


@taped
def test_a_list_that_is_kept_short():
    window = []

    def step(x):
        window.append(x.sum().item())
        if len(window) > 5:
            window.pop(0)
        return sum(window)

    return step, lambda: window


@taped
def test_a_ring_buffer():
    box = Box(ring=[0.0] * 5, at=0)

    def step(x):
        box.ring[box.at] = x.sum().item()
        box.at = (box.at + 1) % 5

    return step, lambda: vars(box)


@taped
def test_a_dict_and_a_set_that_gain_a_key_on_each_call():
    losses, seen = {}, set()

    def step(x, n):
        losses[n] = x.sum().item()
        seen.add(n)

    return step, lambda: (losses, seen)


@taped
def test_a_list_that_grows_by_an_operator():
    box = Box(log=[])

    def step(x):
        box.log += [x.sum().item()]

    return step, lambda: box.log


@taped
def test_two_names_that_come_to_mean_one_list():
    box = Box(first=[], second=[])

    def step(x):
        box.first.append(1)
        box.second.append(2)
        return x * len(box.first)

    def join():
        if len(box.first) == 9:
            box.second = box.first

    return step, lambda: vars(box), join


@taped
def test_scratch_state_that_is_emptied():
    layer, found, table = nn.Linear(3, 3), [], {}
    layer.register_forward_hook(lambda module, inputs, output: found.append(output.detach()))

    def step(x):
        layer(layer(x))
        table["sum"] = sum(found)
        found.clear()
        return table.pop("sum")

    return step, lambda: (found, table)


@taped
def test_scratch_state_that_is_emptied_by_the_next_call():
    found = []

    def step(x):
        found.clear()
        found.extend([x + 1, x * 2])
        return torch.stack(found)

    return step, lambda: found


@pytest.mark.parametrize("kind", [list, dict])
@pytest.mark.parametrize("held_from", [0, 12, 99])
def test_scratch_state_that_is_dropped_is_filled_for_whoever_holds_it(kind, held_from):
    def scenario():
        box, held, calls = Box(scratch=kind()), [], iter(range(99))

        def step(x):
            if kind is list:
                box.scratch.append(x * 2)
            else:
                box.scratch[0] = x * 2
            result = box.scratch[0] + 1
            box.scratch = kind()
            return result

        def hold():
            if next(calls) >= held_from:
                held.append(box.scratch)
            return held, box.scratch

        return step, hold

    assert_matches(scenario, steady=STEADY if held_from == 99 else 0)


@taped
def test_an_attribute_that_comes_and_goes():
    box = Box()

    def step(x, n):
        box.scale = n
        y = x * box.scale
        del box.scale
        return y

    return step, lambda: vars(box)


# Errors


ERRORS = {
    "division": (ZeroDivisionError, lambda n: 1 / n),
    "remainder": (ZeroDivisionError, lambda n: 5 % n),
    "power": (ZeroDivisionError, lambda n: n**-1.0),
    "overflow": (OverflowError, lambda n: math.exp(-1 + 800 / (1 + 900 * n * n))),
    "overflowing power": (OverflowError, lambda n: 10.0 ** (400 / (1 + 900 * n * n))),
    "domain": (ValueError, lambda n: math.log(abs(n))),
    "not a number": (ValueError, lambda n: int(min(abs(math.inf * n), 1.0))),
}


@each(ERRORS)
@pytest.mark.parametrize("source", ["counter", "item"])
@pytest.mark.parametrize("reaches_an_op", [False, True])
def test_an_error_of_arithmetic_comes_at_eagers_point(case, source, reaches_an_op):
    error, compute = case

    def scenario():
        box, count, after = Box(n=-12, before=0, after=0), torch.tensor(-12), torch.zeros(())

        def step(x):
            box.n += 1
            count.add_(1)
            box.before += 1
            value = compute(box.n if source == "counter" else count.item())
            box.after += 1
            after.add_(value if reaches_an_op else 1)
            return value

        return step, lambda: (vars(box), count, after)

    assert_matches(scenario, raises=[error], calls=32)


@taped(raises=[IndexError], steady=0)
def test_an_index_past_the_end_of_a_schedule():
    rates, box = [n / 7 for n in range(12)], Box(n=0, total=torch.zeros(4, 3))

    def step(x):
        box.n += 1
        box.total.add_(x)
        return x * rates[box.n]

    def rewind():
        box.n %= 12
        return vars(box)

    return step, rewind


def store(log, n, value):
    log[n] = value


LATE_ERRORS = {
    "list": (IndexError, lambda: [0.0] * 15, store),
    "array": (IndexError, lambda: np.zeros(15), store),
    "pop": (IndexError, lambda: [0.0] * 15, lambda log, n, value: log.pop()),
}


@each(LATE_ERRORS)
def test_a_late_error_comes_before_the_ops_that_follow_it(case):
    error, make, note = case

    def scenario():
        log, total = make(), torch.zeros(())

        def step(x, n):
            note(log, n, (15 - total.add_(1)).sqrt().item())
            total.add_(0.01)

        return step, lambda: (log, total)

    step = assert_matches(scenario, raises=[error], steady=0)
    assert step.stats().replays >= 8, step.explain()


@descends("a value from a tensor that is different on each call")
def test_a_caught_error_of_formatting_an_item():
    def step(x, n):
        value = (x.abs().sum() * (15 - n)).sqrt().item()
        try:
            return "%d" % value  # noqa: UP031
        except ValueError:
            return "no number"

    return step


@taped(calls=32)
def test_an_error_that_the_step_catches():
    def step(x, n):
        try:
            scale = 1 / (n - 12)
        except ZeroDivisionError:
            scale = 0.0
        return x * scale

    return step


@taped(raises=[RuntimeError], steady=0)
def test_a_number_that_outgrows_its_tensor():
    return lambda x, n: x.new_zeros(3, dtype=torch.int8).fill_(n * 8)


# Branches that turn often


def delayed_update():
    (actor, actors, actor_backward), (critic, critics, critic_backward) = learner(), learner()
    box = Box(updates=0)

    def step(x):
        box.updates += 1
        critic_backward(x)
        critics.step()
        if box.updates % 3 == 0:
            actor_backward(x)
            actors.step()

    return step, actor.state_dict, critic.state_dict


def early_stop():
    model, optimizer, backward = learner()
    box = Box(stops=0)

    def step(x):
        loss = backward(x)
        divergence = (x.exp() - 1 - x).mean().item()
        if divergence > 0.5:
            box.stops += 1
            return None
        optimizer.step()
        return loss

    return step, model.state_dict, lambda: box.stops


def skipped_step():
    model, optimizer, backward = learner()
    box = Box(scale=64.0)

    def step(x):
        loss = backward(x * x[0, 0].sqrt())
        if loss.isfinite():
            optimizer.step()
            box.scale *= 1.1
        else:
            box.scale /= 2

    return step, model.state_dict, lambda: box.scale


def accumulation():
    model, optimizer, _ = learner()
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.95)

    def step(x, n):
        (model(x).square().mean() / 4).backward()
        if (n + 1) % 4 == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    return step, model.state_dict, lambda: model.weight.grad


def periodic_copy():
    model, optimizer, backward = learner()
    target = nn.Linear(3, 2)

    def step(x, n):
        backward(x)
        optimizer.step()
        if n % 5 == 0:
            target.load_state_dict(model.state_dict())

    return step, target.state_dict


@pytest.mark.parametrize(
    "scenario", [delayed_update, early_stop, skipped_step, accumulation, periodic_copy]
)
def test_a_branch_that_turns_often_settles(scenario):
    assert_matches(scenario, calls=80, steady=40)
