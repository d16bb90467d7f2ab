"""What cannot be seen through is really called by each replay, once and in order."""

import inspect
import io
import itertools
import logging
import queue
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
from replaying import compiled, ones
from scenarios import Box
from taping import CALLS, assert_matches, descends, learner, taped
from torch.utils.data import DataLoader, TensorDataset

import stoker


class Buffer:
    """Its lock keeps its methods from being traced."""

    def __init__(self):
        self.lock, self.rows, self.samples = threading.Lock(), np.random.randn(9, 3), 0
        self.records = []

    def sample(self, count):
        with self.lock:
            self.samples += 1
            return self.rows[np.random.randint(9, size=count)].astype("float32")

    def record(self, *values):
        with self.lock:
            self.records.append(values)


def logger_to(stream):
    logger = logging.Logger("training")
    logger.addHandler(logging.StreamHandler(stream))
    return logger


# Each gives a call that returns a number, and a look at what the calls so far have done.


def printing():
    return lambda: print("step", file=sys.stdout, flush=True) or 2, int


def writing():
    stream = io.StringIO()
    return lambda: stream.write("step\n"), stream.getvalue


def logging_():
    logger = logger_to(stream := io.StringIO())
    return lambda: logger.info("step %d", 1) or 2, stream.getvalue


def drawing():
    return lambda: random.random() + random.gauss(0, 1) + random.randint(1, 6), int


def drawing_from_its_own_generator():
    dice = random.Random(0)
    return lambda: dice.uniform(0, 1), lambda: hash(dice.getstate())


def drawing_from_numpy():
    return lambda: np.random.beta(2, 2) + float(np.random.randn(3)[1]), int


def drawing_from_a_numpy_generator():
    generator = np.random.default_rng(0)
    return lambda: generator.normal(), lambda: generator.bit_generator.state


def counting():
    numbers = itertools.count()
    return lambda: next(numbers), lambda: repr(numbers)


def resuming():
    made = []
    stream = (made.append(n) or n / 2 for n in itertools.count())
    return lambda: next(stream), lambda: made


def sampling():
    buffer = Buffer()
    return lambda: float(buffer.sample(2).sum()), lambda: buffer.samples


def queueing():
    waiting = queue.Queue()
    for n in range(999):
        waiting.put(n)
    return lambda: waiting.get(), waiting.qsize


KINDS = [
    printing,
    writing,
    logging_,
    drawing,
    drawing_from_its_own_generator,
    drawing_from_numpy,
    drawing_from_a_numpy_generator,
    counting,
    resuming,
    sampling,
    queueing,
]
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
def test_a_call_before_the_ops_feeds_them(kind):
    def scenario():
        call, look = kind()

        def step(x):
            first, second = call(), call()
            return x * first - second

        return step, look

    assert_matches(scenario)


@every_kind
def test_a_call_after_the_update(kind):
    def scenario():
        (call, look), (model, optimizer, backward) = kind(), learner()

        def step(x):
            backward(x)
            optimizer.step()
            call()

        return step, look, model.state_dict

    assert_matches(scenario)


@every_kind
@pytest.mark.parametrize("failing", ["guard", "shape", "check", "op", "error"])
def test_a_call_is_not_repeated_when_something_fails_after_it(kind, failing):
    def scenario():
        (call, look), numbers = kind(), itertools.count()
        box = Box(mode="plain", table=torch.ones(3), level=torch.zeros(()), row=torch.tensor([0]))

        def step(x):
            scale = call()
            y = x[box.row] * scale * box.table.sum()
            if box.mode == "stop":
                raise ValueError("stopped")
            return y.sin() if box.mode == "other" or box.level > 0 else y

        def change():
            is_odd = next(numbers) in (9, 12, 13, 17)
            if failing in ("guard", "error"):
                box.mode = "plain" if not is_odd else "other" if failing == "guard" else "stop"
            elif failing == "shape":
                box.table = torch.ones(3 + is_odd)
            else:
                (box.level if failing == "check" else box.row).fill_(9 * is_odd)

        return step, look, change

    raises = {"op": [IndexError], "error": [ValueError]}.get(failing, [])
    assert_matches(scenario, calls=30, raises=raises)


@every_kind
def test_a_call_is_not_made_if_an_op_raises_before_it(kind):
    def scenario():
        call, look = kind()
        row, numbers = torch.tensor([0]), itertools.count()

        def step(x):
            y = x[row]
            call()
            return y

        return step, look, lambda: row.fill_(9 * (next(numbers) in (9, 12)))

    assert_matches(scenario, raises=[IndexError])


@pytest.mark.parametrize(
    "kind",
    [drawing, drawing_from_its_own_generator, drawing_from_numpy, drawing_from_a_numpy_generator],
)
@pytest.mark.parametrize("raises", [False, True])
def test_a_draw_between_ops_is_undone_if_the_call_does_not_get_there(kind, raises):
    def scenario():
        call, look = kind()
        row, numbers = torch.tensor([0]), itertools.count()

        def step(x):
            y = x[row if raises else row % 4]
            return y * call() if row < 9 else y

        return step, look, lambda: row.fill_(9 * (next(numbers) in (9, 12, 13)))

    assert_matches(scenario, raises=[IndexError] if raises else [])


@every_kind
def test_stoker_check_repeats_no_call(kind, monkeypatch):
    def scenario():
        (call, look), log = kind(), []

        def step(x):
            y = x * call()
            log.append(y.sum().item())
            print(len(log))

        return step, look, lambda: log

    monkeypatch.setenv("STOKER_CHECK", "1")
    assert assert_matches(scenario).stats().spot_checks > CALLS // 2


def test_a_spot_check_repeats_no_call():
    numbers, stream, log, box = itertools.count(), io.StringIO(), [], Box(calls=0)

    @compiled
    def step(x):
        y = x * next(numbers)
        box.calls += 1
        log.append(y.item())
        stream.write(".")

    x, calls = torch.ones(()), 0
    while step.stats().spot_checks == 0 or calls % 10:
        step(x)
        calls += 1
        assert calls < 20_000, step.explain()
    assert log == list(range(calls))
    assert next(numbers) == box.calls == len(stream.getvalue()) == calls


@every_kind
@pytest.mark.parametrize("place", ["before", "after"])
def test_a_rerun_of_a_forward_repeats_no_call(kind, place):
    def run(compile_):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        (call, look), box, log = kind(), Box(calls=0), []
        weight = torch.randn(3, requires_grad=True)

        @compile_
        def forward(x):
            is_late = place == "after"
            scale = 2 if is_late else call()
            box.calls += 1
            y = (x * weight * scale + box.calls).sin().sum()
            note = call() if is_late else box.calls
            log.append(note)
            return y

        slopes = []
        for number in range(12):
            x = torch.randn(3, requires_grad=True)
            first, second = forward(x), forward(x * 2)
            (slope,) = torch.autograd.grad(first + second, x, create_graph=number in (8, 10))
            slopes += torch.autograd.grad(slope.sum(), x) if slope.requires_grad else [slope]
        return forward, slopes, (look(), box.calls, log, random.random(), np.random.rand())

    _, expected, expected_effects = run(lambda function: function)
    forward, actual, effects = run(lambda function: compiled(function, fullgraph=False))
    torch.testing.assert_close(actual, expected)
    assert effects == expected_effects
    assert forward.stats().replays > 0, forward.explain()


def test_a_rerun_of_a_forward_repeats_no_append_that_follows_a_last_call():
    weight, numbers, log = torch.randn(3, requires_grad=True), itertools.count(), []

    @compiled
    def forward(x):
        y = x * weight
        number = next(numbers)
        log.append(number)
        return y.atan().mean()

    for number in range(8):
        torch.autograd.grad(forward(ones()), weight, create_graph=number == 5)
    assert log == list(range(8))
    assert forward.stats().replays > 0, forward.explain()


def test_a_rerun_repeats_no_append_that_follows_output_to_a_stream_of_the_users():
    weight, log = torch.randn(3, requires_grad=True), []
    stream = type("Stream", (), {"write": lambda self, text: None})()

    @compiled
    def forward(x):
        y = x * weight
        print("step", file=stream)
        log.append(1)
        return y.atan().mean()

    for number in range(8):
        torch.autograd.grad(forward(ones()), weight, create_graph=number == 5)
    assert len(log) == 8
    assert forward.stats().replays > 0, forward.explain()


@taped
def test_calls_of_several_kinds_keep_their_order():
    stream, buffer, numbers = io.StringIO(), Buffer(), itertools.count()
    logger, (_, optimizer, backward) = logger_to(stream), learner()

    def step():
        number = next(numbers)
        print("before", number, file=stream)
        loss = backward(torch.from_numpy(buffer.sample(4))).item()
        logger.warning("loss %.3f", loss)
        optimizer.step()
        stream.write(f"after {number}\n")
        buffer.record(number, loss)

    return step, stream.getvalue, lambda: buffer.records


@taped(calls=60)
def test_a_step_that_prints_now_and_then():
    _, optimizer, backward = learner()

    def step(x, n):
        loss = backward(x)
        optimizer.step()
        if n % 5 == 0:
            print(f"step {n}: {loss.item():.3f}")

    return step


@taped
def test_a_tensor_is_handed_over():
    buffer = Buffer()

    def step(x):
        y = x * 2
        buffer.record(y, {"mean": y.mean()})

    return step, lambda: buffer.records


@taped
def test_mixup():
    def step(x):
        share = np.random.beta(0.4, 0.4)
        return share * x + (1 - share) * x[np.random.permutation(len(x))]

    return step


@taped(calls=60)
def test_a_draw_that_chooses_a_branch():
    return lambda x: x.flip(0) if random.random() < 0.5 else x * random.choice([2, 3])


def test_the_clock_is_read_on_each_call():
    spans = []

    @compiled
    def step(x):
        start = time.perf_counter()
        y = x + 1
        spans.append((start, time.perf_counter()))
        return y

    for _ in range(12):
        before = time.perf_counter()
        step(ones())
        assert before <= spans[-1][0] <= spans[-1][1] <= time.perf_counter()
    assert len(spans) == 12 and step.stats().replays >= 8, step.explain()


@pytest.mark.filterwarnings("ignore::stoker.EagerWarning")
def test_a_file_gains_one_line_on_each_call_replayed_or_not(tmp_path):
    path = tmp_path / "log.txt"

    def note(text):
        with open(path, "a") as file:
            file.write(text)

    step = compiled(lambda x: note(f"{x.sum().item():.0f}\n"), fullgraph=False)
    for number in range(16):
        step(ones() * number)
    assert path.read_text().split() == [str(3 * number) for number in range(16)]


def test_a_record_names_the_users_file_line_and_function(caplog):
    logger = logging.getLogger("training")

    def report(value):
        logger.warning("sum %s", value)

    @compiled
    def step(x):
        logger.warning("begun")
        report(x.sum().item())

    for number in range(10):
        step(ones() * number)
    line = inspect.getsourcelines(report)[1]
    found = [(r.pathname, r.lineno, r.funcName, r.getMessage()) for r in caplog.records]
    assert found[0::2] == [(__file__, line + 5, "step", "begun")] * 10
    assert found[1::2] == [(__file__, line + 1, "report", f"sum {3.0 * n}") for n in range(10)]
    assert step.stats().replays >= 6, step.explain()


@taped
def test_a_loggers_level_and_the_output_change_between_calls():
    logger, numbers = logging.getLogger("changing"), itertools.count()
    logger.handlers, logger.propagate = [logging.StreamHandler(stream := io.StringIO())], False
    logger.setLevel(logging.INFO)

    def step(x):
        logger.debug("%.2f", x.sum().item())
        print("step")

    return step, stream.getvalue, lambda: logger.setLevel(10 if 8 < next(numbers) < 12 else 20)


# Iterators


@taped(raises=[StopIteration])
def test_an_iterator_that_ends():
    box = Box(batches=iter(torch.randn(11, 3).unbind()), calls=0)

    def step(x):
        return x * next(box.batches)

    def renew():
        box.calls += 1
        if box.calls == 13:
            box.batches = iter(torch.randn(99, 3).unbind())

    return step, renew


@taped(calls=40)
def test_an_iterator_with_a_default():
    batches = iter(torch.randn(11, 3).unbind())

    def step(x):
        batch = next(batches, None)
        return x + 1 if batch is None else x * batch

    return step


def loader(**options):
    return DataLoader(TensorDataset(torch.randn(22, 3), torch.arange(22)), 4, **options)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_loader_that_is_cycled(shuffle):
    def scenario():
        model, optimizer, backward = learner()
        data = loader(shuffle=shuffle)
        batches = (batch for _ in itertools.count() for batch in data)

        def step():
            x, ids = next(batches)
            backward(torch.dropout(x, 0.5, True))
            optimizer.step()
            return ids

        return step, model.state_dict

    assert_matches(scenario, calls=40)


def test_a_loader_that_the_step_starts_again():
    def scenario():
        data = loader(shuffle=True, drop_last=True)
        box = Box(batches=iter(data), epochs=0)

        def step():
            try:
                x, _ = next(box.batches)
            except StopIteration:
                box.batches, box.epochs = iter(data), box.epochs + 1
                x, _ = next(box.batches)
            return x * 2

        return step, lambda: box.epochs

    step = assert_matches(scenario, calls=60, steady=0)
    assert step.stats().replays >= 20, step.explain()


@taped
def test_a_loader_that_is_started_again_between_calls():
    data, numbers = loader(shuffle=True, drop_last=True), itertools.count(1)
    box = Box(batches=iter(data))

    def renew():
        if next(numbers) % 5 == 0:
            box.batches = iter(data)

    return lambda: next(box.batches)[0] * 2, renew


@taped(calls=48)
def test_results_that_change_their_kind():
    row = torch.ones(3)
    results = itertools.cycle([row, {"x": row * 2}, 2.5, np.arange(3.0)])

    def step(x):
        found = next(results)
        return x * torch.as_tensor(found["x"] if isinstance(found, dict) else found)

    return step


@taped
def test_a_result_that_is_a_tensor_which_the_step_also_reaches():
    total, other = torch.zeros(4, 3), torch.zeros(4, 3)
    results = iter([other] * 9 + [total, other] * 20)

    def step(x):
        next(results).add_(x)
        return total * 2

    return step, lambda: other


# Calls that change what the step reads


def changing(change):
    """A host call that changes something on its 11th and 14th turns."""

    def turns():
        for number in itertools.count():
            if number in (10, 13):
                change()
            yield 2

    return turns()


CHANGES = {
    "number": lambda box: setattr(box, "scale", box.scale + 1),
    "flag": lambda box: setattr(box, "flag", not box.flag),
    "length": lambda box: box.items.append(1),
    "tensor": lambda box: setattr(box, "tensor", box.tensor + 1),
    "tensor's values": lambda box: box.tensor.add_(1),
    "array's values": lambda box: box.array.__iadd__(1),
    "mode": lambda box: box.drop.train(not box.drop.training),
    "generator": lambda box: torch.manual_seed(5),
    "counter": lambda box: setattr(box, "calls", 0),
    "keys": lambda box: box.table.setdefault(len(box.table)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("place", ["first", "between", "last"])
def test_a_call_that_changes_what_the_step_reads(change, place):
    def scenario():
        box = Box(scale=1, flag=True, items=[], tensor=ones(), array=np.ones(3), calls=0)
        box.drop, box.table = torch.nn.Dropout(), {}
        turns = changing(lambda: CHANGES[change](box))

        def settings():
            box.calls += 1
            return box.scale, box.flag, len(box.items), box.tensor, box.array.sum(), box.calls

        def compute(x, scale, flag, length, tensor, total, calls):
            return box.drop(x if flag else -x) * scale + length + tensor + total + calls

        def step(x):
            if place == "first":
                next(turns)
            before = settings()
            if place == "between":
                next(turns)
            y = compute(x, *before)
            if place == "last":
                next(turns)
            return y, settings(), list(box.table), 0 in box.table

        return step, lambda: box.calls

    step = assert_matches(scenario, calls=30, steady=0)
    assert place != "first" or step.stats().replays > 8, step.explain()


@taped
def test_a_call_sees_the_stores_before_it_and_none_after():
    box, seen, lock = Box(n=0, loss=None), [], threading.Lock()

    def look():
        with lock:
            seen.append((box.n, box.loss))

    def step(x):
        box.n += 1
        box.loss = x.sum().item()
        look()
        box.loss = None

    return step, lambda: (seen, vars(box))


@taped(raises=[OSError])
def test_a_last_call_that_raises_leaves_what_came_before_it():
    (model, optimizer, backward), box, lock = learner(), Box(before=0, after=0), threading.Lock()

    def save(number):
        with lock:
            if number in (11, 14):
                raise OSError("the disk is full")

    def step(x, n):
        backward(x)
        optimizer.step()
        box.before += 1
        save(n)
        box.after += 1

    return step, model.state_dict, lambda: vars(box)


def test_a_first_call_that_raises_is_made_once():
    def scenario():
        numbers, box = map(lambda n: 1 / (n % 9 - 8), itertools.count()), Box(n=0)  # noqa: C417

        def step(x):
            y = x * next(numbers)
            box.n += 1
            return y

        return step, lambda: box.n

    step = assert_matches(scenario, raises=[ZeroDivisionError], steady=0)
    assert step.stats().replays >= 12, step.explain()


REFILLED = {
    "tensor": (lambda: torch.zeros(3), lambda held: held),
    "array": (lambda: np.zeros(3), torch.from_numpy),
    "array that is copied": (lambda: np.zeros(3), torch.tensor),
    "list": (lambda: [0], lambda held: held[0]),
    "dict": (lambda: {0: 0}, lambda held: held[0]),
}


@pytest.mark.parametrize("kind", REFILLED)
@pytest.mark.parametrize("is_read_first", [False, True])
@pytest.mark.parametrize("check", ["0", "1"])
def test_a_result_that_the_next_call_refills(kind, is_read_first, check, monkeypatch):
    make, read = REFILLED[kind]

    def refill(held):
        while True:
            held[0] += 1
            yield held

    def scenario():
        results = refill(make())

        def step(x):
            first = next(results)
            y = x * read(first) if is_read_first else x
            second = next(results)
            return y + read(first) + read(second)

        return step

    monkeypatch.setenv("STOKER_CHECK", check)
    assert_matches(scenario, steady=0)


OP_EFFECTS = {
    "draw": lambda box, mark: random.random(),
    "numpy draw": lambda box, mark: np.random.rand(),
    "append": lambda box, mark: box.log.append(mark) or 1,
    "length": lambda box, mark: box.log.append(mark) or len(box.log),
    "array": lambda box, mark: np.add(box.array, mark, out=box.array)[0],
    "print": lambda box, mark: print(mark) or 1,
}
OP_NUMBERS = itertools.count()


@pytest.mark.parametrize("name", OP_EFFECTS)
def test_the_effects_of_a_custom_op_keep_their_place(name):
    effect = OP_EFFECTS[name]

    def scenario():
        box = Box(log=[], array=np.zeros(1))

        @torch.library.custom_op(f"host_calls::op{next(OP_NUMBERS)}", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return x * effect(box, 2)

        return lambda x: op(x * effect(box, 1)) * effect(box, 3), lambda: vars(box)

    assert_matches(scenario, steady=0)


@descends("after a call that cannot be followed")
def test_a_last_call_that_drops_the_gradients():
    model, optimizer, backward = learner()
    turns = changing(optimizer.zero_grad)
    return lambda x: (backward(x), next(turns), model.bias.grad)


# Calls that fit neither before the program nor after it


@descends("could make only after its tensor work")
def test_a_call_between_ops_that_takes_and_gives_a_value():
    stream = io.StringIO()
    return lambda x: x * stream.write(f"{x.sum().item():.1f}"), stream.getvalue


@descends("overwrites a tensor that the host has read")
def test_a_call_that_is_given_a_tensor_which_is_then_overwritten():
    buffer = Buffer()

    def step(x):
        buffer.record(y := x * 2)
        y.add_(1)

    return step, lambda: buffer.records


@descends("a value that the host has only once the tensor work is done")
def test_a_call_that_looks_at_the_weights_between_two_updates():
    (model, optimizer, backward), lock, seen = learner(), threading.Lock(), []
    weights = model.weight.detach().numpy()

    def look():
        with lock:
            seen.append(weights.copy())

    def step(x):
        for _ in range(2):
            backward(x)
            optimizer.step()
            look()

    return step, lambda: seen


@descends("might catch an error")
def test_a_call_after_the_ops_whose_error_is_caught():
    stream, box, numbers = io.StringIO(), Box(lost=0), itertools.count()

    def step(x):
        text = f"{x.sum().item():.1f}"
        try:
            stream.write(text)
        except ValueError:
            box.lost += 1

    return (
        step,
        lambda: box.lost,
        lambda: stream.getvalue() if next(numbers) < 12 else stream.close(),
    )


@descends("could make only after its tensor work")
def test_a_caught_error_of_arithmetic_on_the_result_of_a_last_call():
    numbers = itertools.count()

    def step(x):
        y = x.sum()
        number = next(numbers)
        try:
            return y, 1 / (number - 12)
        except ZeroDivisionError:
            return y, 0.0

    return step


@descends("change an object that it has made")
def test_a_call_that_changes_an_object_which_the_step_has_made():
    lock = threading.Lock()

    def fill(values):
        with lock:
            values.append(random.random())

    def step(x):
        fill(values := [])
        return x * values[0]

    return step


def test_fullgraph_names_the_line_of_a_call_that_fits_nowhere():
    def step(x):
        y = x * 2
        print(y.sum().item())
        return y * next(numbers)

    numbers = itertools.count()
    line, step = inspect.getsourcelines(step)[1] + 3, compiled(step)
    with pytest.raises(stoker.Unsupported, match=rf"test_host_calls\.py:{line}"):
        for _ in range(10):
            step(ones())
