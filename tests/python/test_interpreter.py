"""The tracer on each version of Python, and beside others who watch the interpreter.

On an interpreter that it does not understand, nothing is replayed.
"""

import contextlib
import cProfile
import functools
import itertools
import subprocess
import sys
import threading
import typing

import numpy as np
import pytest
import torch
from replaying import WARM, compiled, ones, replayed, same, warmed
from scenarios import Box, replays, setter
from taping import assert_matches, each

import stoker


def since(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"needs Python 3.{minor}")


SCRIPT = """
import opcode, warnings, torch, stoker

{sabotage}
settings = [2]

def f(x):
    return -x * settings[0]

def calls():
    g = stoker.compile(f, backend="reference")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for settings[0] in [2] * 6 + [3]:
            assert g(torch.ones(())) == -settings[0]
    assert g.stats().replays == 0
    print(*(warning.message for warning in caught))

calls()
"""

# The tracer builds its table from `opcode.opmap` on first use.
CASES = {
    "cannot follow the instructions of this Python": (
        "names = opcode.opmap; names['NOP'] = names.pop('LOAD_GLOBAL')"
    ),
    "runs the instruction UNARY_NEGATIVE": "del opcode.opmap['UNARY_NEGATIVE']",
}


@pytest.mark.parametrize("cause", CASES)
def test_calls_run_eagerly_with_a_warning(cause):
    script = SCRIPT.format(sabotage=CASES[cause])
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert cause in result.stdout, result.stderr


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="a frame cannot switch these events off")
def test_a_frame_whose_instructions_go_unreported_is_refused():
    def mute(frame, event, argument):
        frame.f_trace_opcodes = False

    f, before = compiled(lambda x: x + 1), sys.gettrace()
    sys.settrace(mute)
    try:
        with pytest.raises(stoker.Unsupported, match="did not report its instructions"):
            for _ in range(WARM):
                f(ones())
    finally:
        sys.settrace(before)


@since(12)
def test_with_no_monitoring_id_left_calls_run_eagerly():
    script = SCRIPT.format(
        sabotage="import sys; [sys.monitoring.use_tool_id(id, 'other') for id in range(6)]"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "cannot follow the instructions" in result.stdout, result.stderr


INTERRUPTED = """
import sys, torch, stoker

def audit(event, _):
    if event == "sys.settrace" and switches and switches.pop():
        raise KeyboardInterrupt("in the hook")

switches = []
sys.addaudithook(audit)
for before in range(4):
    f = stoker.compile(lambda x: x + 1, backend="reference", fullgraph=True)
    switches[:] = [True] + [False] * before
    try:
        for _ in range(4):
            f(torch.ones(1))
    except KeyboardInterrupt as interrupt:
        print(interrupt, sys.gettrace())
    assert [f(torch.ones(1)).item() for _ in range(4)] == [2] * 4 and f.stats().replays > 0
"""


def test_an_interrupt_in_an_audit_hook_is_not_lost():
    result = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("in the hook None\n" * 4, 0), result.stderr


# Instructions go on being reported, whatever else runs the same code.


@replays
def test_a_read_after_an_inner_call_of_the_same_function():
    box = Box(scale=2)

    def nested(depth):
        return ones() if depth == 0 else nested(depth - 1) * box.scale

    return lambda: nested(1), setter(box, "scale", 3)


def test_a_read_after_another_thread_has_run_the_same_function():
    box = Box(scale=2)

    def shared(x):
        return x if x is None else meet_other_thread(x) * box.scale

    @torch.library.custom_op("interpreter::meet_other_thread", mutates_args=())
    def meet_other_thread(x: torch.Tensor) -> torch.Tensor:
        thread = threading.Thread(target=shared, args=(None,))
        thread.start()
        thread.join()
        return x.clone()

    f = compiled(shared)
    same(warmed(f, ones()), ones() * 2)
    box.scale = 3
    same(f(ones()), ones() * 3)


@contextlib.contextmanager
def monitoring(tool, events):
    """Gives the names of the functions whose lines it sees."""
    seen = []
    sys.monitoring.use_tool_id(tool, "test")
    sys.monitoring.register_callback(
        tool, sys.monitoring.events.LINE, lambda code, _: seen.append(code.co_name)
    )
    sys.monitoring.set_events(tool, events)
    try:
        yield seen
    finally:
        sys.monitoring.set_events(tool, 0)
        sys.monitoring.free_tool_id(tool)


@contextlib.contextmanager
def tracing_instructions():
    def trace(frame, event, argument):
        frame.f_trace_opcodes = True
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize(
    "watcher",
    [
        cProfile.Profile,
        tracing_instructions,
        pytest.param(lambda: monitoring(1, sys.monitoring.events.LINE), marks=since(12)),
        pytest.param(lambda: monitoring(1, sys.monitoring.events.INSTRUCTION), marks=since(12)),
    ],
)
def test_each_instruction_is_followed_once_beside_another_watcher(watcher):
    def scenario():
        log, box = [], Box(count=0)

        def step(x):
            box.count += 1
            log.append(box.count % 3)
            return x * box.count

        return step, log.copy

    with watcher():
        assert_matches(scenario, calls=16, steady=4)


@since(12)
def test_code_is_left_as_it_was_found():
    def f(x):
        return x + 1

    warmed(compiled(f), ones())
    (tool,) = [tool for tool in range(6) if sys.monitoring.get_tool(tool) == "stoker"]
    assert sys.monitoring.get_local_events(tool, f.__code__) == 0


@since(12)
def test_a_monitoring_debugger_sees_the_lines_of_calls_that_were_being_served():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(8)))

    def step():
        model(torch.ones(2, 4)).sum().backward()

    stoker.enable(backend="reference")
    for _ in range(60):
        step()
    assert stoker.stats().replays > 0, stoker.explain()
    with monitoring(sys.monitoring.DEBUGGER_ID, sys.monitoring.events.LINE) as seen:
        step()
    assert seen.count("step") == 1 and "forward" in seen


# What newer versions compile or count otherwise.


def test_two_arguments_that_borrow_one_list():
    def f(first, second):
        first[0] = 5
        return ones() * second[0]

    f = compiled(f)
    for _ in range(WARM):
        f([1], [1])
    with replayed(f):
        same(f([1], [1]), ones())
    both = [1]
    result = f(both, both)
    same(result, ones() * 5)


class Batch(typing.Generic[typing.AnyStr]):
    def __init__(self, x):
        self.x = x


def test_an_instance_of_a_generic_class_is_passed_made_and_returned():
    f = compiled(lambda batch: Batch(batch.x * 2))
    for value in range(WARM):
        f(Batch(ones() * value))
    with replayed(f):
        same(f(Batch(ones() * 7)).x, ones() * 14)


def test_an_iterator_that_leads_back_to_itself():
    class Ring(itertools.repeat):
        pass

    def step(x, number):
        held, ring = [number], Ring(2)
        ring.itself, ring.chain = ring, itertools.chain(ring)
        return x * next(ring) * held[0]

    assert_matches(lambda: step)


def store_in_a_loop(box, value):
    for _ in range(100):  # So that the interpreter specialises the instruction.
        box.scale = value


CHANGES = {
    "a specialised store": store_in_a_loop,
    "setattr": lambda box, value: setattr(box, "scale", value),
    "an item": lambda box, value: vars(box).__setitem__("scale", value),
    "an update": lambda box, value: vars(box).update(scale=value),
    "an update of an empty one": lambda box, value: (
        vars(box).clear(),
        vars(box).update({"scale": value}),
    ),
    "a pop": lambda box, value: (vars(box).popitem(), vars(box).setdefault("scale", value)),
    "a new dictionary": lambda box, value: setattr(box, "__dict__", {"scale": value}),
}


@each(CHANGES)
def test_each_change_to_an_attribute_is_seen(case):
    class Settings:
        def __init__(self):
            self.scale = torch.tensor(1.0)

    box = Settings()
    store_in_a_loop(Settings(), box.scale)
    f = compiled(lambda: ones() * box.scale)
    for value in 2.0, 3.0:
        warmed(f)
        case(box, torch.tensor(value))
        same(f(), ones() * value)


class Rows:
    def __init__(self):
        self.rows = torch.arange(64.0)

    def __getitem__(self, key):
        return self.rows[key]

    def __setitem__(self, key, value):
        self.rows[key] = value


def assigns_to_a_slice(x, number):
    rows = Rows()
    rows[number : number + 3] = x[0]
    return rows.rows


def handles_an_error(x, number):
    with contextlib.suppress(KeyError), torch.no_grad():
        try:
            raise KeyError
        finally:
            x = x * (number + 0.5)
    return x


STEPS = {
    "a test of NumPy's number": lambda x, number: x * (2 if np.float64(number) < 1000 else 3),
    "a test of text": lambda x, number: x * (2 if f"{number}" != "never" else 3),
    "a negation": lambda x, number: (x + 1, not number % 2),
    "inlined builtins": lambda x, number: (x + 1, all(number >= n for n in (-1, -2))),
    "a slice for a class": lambda x, number: Rows()[number : number + 3] * x,
    "an assignment to one": assigns_to_a_slice,
    "an error on the stack": handles_an_error,
}


@each(STEPS)
def test_a_number_that_varies_is_not_pinned(case):
    assert_matches(lambda: case)


@since(13)
def test_a_comparison_that_also_tests_an_array():
    assert_matches(lambda: lambda x, number: x * (2 if np.full(1, number) < 1000 else 3))


@since(14)
@replays
def test_a_partial_with_a_placeholder():
    box = Box(scale=2)
    scale_of = functools.partial(getattr, functools.Placeholder, "scale")
    return lambda: ones() * scale_of(box), setter(box, "scale", 3)


@since(14)
@replays
def test_a_template_string():
    box = Box(scale=2)
    f = eval(
        'lambda: ones() * t"{box.scale:>3}".interpolations[0].value', {**globals(), "box": box}
    )
    return f, setter(box, "scale", 3)


@since(14)
def test_warnings_under_context_aware_filters():
    chosen = "test_under_each_filter and (inside or plain or for_good or error)"
    command = [sys.executable, "-X", "context_aware_warnings=1", "-m", "pytest", "-q", "-k", chosen]
    result = subprocess.run(
        [*command, __file__.replace("interpreter", "warnings")], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
