"""Compiled functions get along with the rest of the process."""

import _thread
import concurrent.futures
import functools
import gc
import importlib.util
import itertools
import multiprocessing
import operator
import signal
import subprocess
import sys

import pytest
import torch
from limits import address_space
from replaying import WARM, compiled, ones, replayed, same, warmed
from torch import nn

import stoker


def test_an_installed_trace_function_sees_the_lines_and_stays():
    events = []

    def f(x):
        y = x + 1
        return y * 2

    def trace(frame, event, _):
        if frame.f_code is f.__code__:
            events.append(event)
            return trace
        return None

    g, previous = compiled(f), sys.gettrace()
    sys.settrace(trace)
    try:
        result = warmed(g, ones())
        assert sys.gettrace() is trace
    finally:
        sys.settrace(previous)
    same(result, ones() * 4)
    assert events == ["call", "line", "line", "return"] * 2


def test_an_installed_profile_function_stays():
    calls = []
    f = compiled(lambda x: x + 1)
    sys.setprofile(lambda frame, event, _: calls.append((frame.f_code.co_name, event)))
    try:
        warmed(f, ones())
    finally:
        sys.setprofile(None)
    assert calls.count(("<lambda>", "call")) == 2


def test_a_debugger_that_starts_inside_the_function_keeps_it_eager():
    events, previous = set(), sys.gettrace()

    def trace(frame, event, _):
        events.add(event)
        return trace

    def f(x):
        sys._getframe().f_trace = trace
        sys.settrace(trace)
        return x + 1

    g = compiled(f, fullgraph=False)
    with pytest.warns(stoker.EagerWarning, match="settrace"):
        for _ in range(WARM):
            try:
                g(ones())
            finally:
                sys.settrace(previous)
    assert g.stats().replays == 0
    assert "opcode" not in events


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c")
def test_an_interrupted_recording_leaves_the_function_usable():
    def f(x, interrupt):
        y = x + 1
        if interrupt:
            signal.raise_signal(signal.SIGINT)
        return y

    g, previous = compiled(f), sys.gettrace()
    with pytest.raises(KeyboardInterrupt):
        g(ones(), True)
    assert sys.gettrace() is previous
    same(warmed(g, ones(), False), ones() * 2)


@pytest.mark.usefixtures("ctrl_c")
def test_an_interrupt_that_is_pending_when_a_guard_fails_is_raised():
    g = compiled(lambda x, factor: x * factor)
    warmed(g, ones(), 2)
    # No Python code runs between these two, so it is stoker that meets the signal first.
    actions = [_thread.interrupt_main, functools.partial(g, ones(), 3)]
    with pytest.raises(KeyboardInterrupt):
        list(map(operator.methodcaller("__call__"), actions))
    same(warmed(g, ones(), 3), ones() * 3)


def test_an_error_from_a_keys_hash_is_not_taken_for_a_fault_of_ours():
    errors = []

    class Key:
        def __hash__(self):
            if errors:
                raise errors.pop()
            return 0

    key = Key()
    factors = {key: 2}
    g = compiled(lambda x: x * factors[key])
    errors.append(TimeoutError("from the key"))
    with pytest.raises(TimeoutError, match="from the key"):
        g(ones())
    same(warmed(g, ones()), ones() * 2)


def test_an_interrupt_while_optimizer_state_is_looked_up_is_raised():
    """A tensor's `__hash__` is Python code, so signal handlers run in it."""

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code is torch.Tensor.__hash__.__code__:
            hashes.append(frame)
            if len(hashes) == chosen:
                raise KeyboardInterrupt

    for chosen in itertools.count(1):
        (step, _), hashes = counting_step(1, 1, momentum=0.9), []
        sys.setprofile(interrupt)
        try:
            with torch.enable_grad():
                step(torch.ones(1))
        except KeyboardInterrupt:
            warmed(step, torch.ones(1))
        else:
            assert 0 < len(hashes) < chosen
            return
        finally:
            sys.setprofile(None)


def counting_step(count=40, size=20_000, **options):
    """A compiled step that takes 1 from every element of many weights, and those weights."""
    weights = [nn.Parameter(torch.zeros(size)) for _ in range(count)]
    optimizer = torch.optim.SGD(weights, 1.0, **options)

    def step(x):
        optimizer.zero_grad()
        sum((weight * x).sum() for weight in weights).backward()
        optimizer.step()

    return compiled(step, backend="cpu"), weights


def steps_taken(weights):
    (taken,) = torch.cat(weights).unique().tolist()
    return -taken


def test_ctrl_c_never_leaves_half_an_update():
    def train(step, x):
        for _ in range(10**6):
            step(x)

    x = torch.ones(1)
    gc.collect()  # Python drops an interrupt that lands in the finalizer of another test's garbage.
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        # The delays fall into the recordings, the compile and the replays.
        for delay in (0.001 * 1.5**i for i in range(15)):
            step, weights = counting_step()
            # As in eager, an interrupt in the optimizer's own `finally` leaves grad mode off.
            with torch.enable_grad(), pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                train(step, x)
            taken = steps_taken(weights)
            warmed(step, x)
            assert steps_taken(weights) == taken + WARM
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_running_out_of_memory_changes_nothing():
    weight = nn.Parameter(torch.ones(4096))
    optimizer = torch.optim.SGD([weight], 1.0)

    def step(x):
        optimizer.zero_grad()
        (x[:, None] * weight).cumsum(1).mean().backward()
        optimizer.step()

    f, x = compiled(step, backend="cpu"), torch.ones(8192)
    while "stage" not in f.explain(kernels=True):
        f(x)
    before = weight.detach().clone()
    with address_space(16 << 20), pytest.raises(MemoryError, match="stoker"):
        f(x)
    assert weight.equal(before)
    with replayed(f):
        f(x)
    assert not weight.equal(before)


def test_the_number_of_threads_may_change():
    step, weights = counting_step(count=3, size=200_000)
    warmed(step, torch.ones(1))
    threads = torch.get_num_threads()
    try:
        for count in (1, 5, threads):
            torch.set_num_threads(count)
            with replayed(step):
                step(torch.ones(1))
    finally:
        torch.set_num_threads(threads)
    assert steps_taken(weights) == WARM + 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_data_loader_workers_feed_a_step_and_replay_their_own():
    double = compiled(lambda x: x * 2, backend="cpu")
    step, weights = counting_step(count=2)
    warmed(step, torch.ones(1))

    def collate(items):
        return warmed(double, torch.tensor(items))

    loader = torch.utils.data.DataLoader(
        [0.5] * 6, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
    )
    with replayed(step, 6):
        for batch in loader:
            step(batch)
    assert steps_taken(weights) == WARM + 6


USES_OF_LLVM = {
    "llvmlite": "import llvmlite.binding as llvm; llvm.initialize_native_target()\n"
    "llvm.Target.from_default_triple().create_target_machine()",
    "triton": "import triton; triton._C.libtriton.llvm.init_targets()",
}
REPLAY = """
import stoker, torch
f = stoker.compile(lambda x: x.{op}().sum())
results = [f(torch.zeros(9)).item() for _ in range(3)]
assert f.stats().replays == 1 and f.stats().kernels_built > 0 and results == [9] * 3
"""


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("package", USES_OF_LLVM)
def test_another_llvm_can_be_loaded_in_either_order(package, first, monkeypatch):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    monkeypatch.setenv("STOKER_CACHE_MB", "0")
    parts = [REPLAY.format(op="cos"), USES_OF_LLVM[package], REPLAY.format(op="exp")]
    command = [sys.executable, "-c", "\n".join(parts[first:])]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_signal_handler_is_not_part_of_the_function():
    ticks = []

    def f(x):
        for _ in range(200):
            x = x + 1
        return x

    previous = signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    try:
        result = warmed(compiled(f), ones())
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    same(result, ones() * 201)
    assert ticks


def test_a_finalizer_is_not_part_of_the_function():
    finalized = []

    class Litter:
        def __del__(self):
            finalized.append(1)

    def f(x):
        gc_bait = [[] for _ in range(2000)]
        return x + len(gc_bait)

    g = compiled(f)
    for _ in range(WARM):
        litter = Litter()
        litter.cycle = litter
        del litter
        g(ones())
    assert (g.stats().recordings, g.stats().replays) == (2, WARM - 2), g.explain()


def test_threads_share_a_function():
    f = compiled(lambda batch, tag: (batch["x"] * 2, tag))

    def work(thread):
        for step in range(50):
            tag = []
            result, returned = f({"x": ones() * (thread + step)}, tag)
            assert returned is tag
            same(result, ones() * 2 * (thread + step))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert f.stats().replays >= 180


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_replays_and_compiles():
    f = compiled(lambda x: x * 2, backend="cpu")
    warmed(f, ones())

    def child():
        with replayed(f):
            same(f(ones()), ones() * 2)
        same(warmed(compiled(lambda x: x.sin() * 7, backend="cpu"), ones()), ones().sin() * 7)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


FORK_AFTER_COMPILING = """
import os, signal, torch, stoker

torch.set_num_threads(2)
step = stoker.compile(lambda x: x.sin() * 2)
for _ in range(4):
    step(torch.ones(3))  # Eager would start no thread for this, but compiling does.
assert step.stats().replays > 0
if os.fork() == 0:
    signal.alarm(60)
    os._exit(torch.ones(1 << 20).sum().item() != 1 << 20)
assert os.wait()[1] == 0
assert torch.ones(1 << 20).sum() == 1 << 20
"""


def test_a_forked_child_can_use_threads_after_its_parent_has_compiled():
    command = [sys.executable, "-c", FORK_AFTER_COMPILING]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


FIRST_CALLS = """
import os, signal, sys, threading, torch, stoker

def call():
    compiled = stoker.compile(lambda x: x * 2 + 1)
    barrier.wait()
    compiled(torch.ones(3))
    recorded.append(compiled.stats().recordings)

torch.set_num_threads(1)
sys.setswitchinterval(1e-5)
for _ in range(5):
    if os.fork() == 0:
        signal.alarm(60)
        barrier, recorded = threading.Barrier(4), []
        threads = [threading.Thread(target=call) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        os._exit(recorded != [1] * 4)
    assert os.wait()[1] == 0
"""


def test_threads_can_make_the_first_recordings_of_a_process_together():
    run = subprocess.run([sys.executable, "-c", FIRST_CALLS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def counting_backend():
    graphs = []
    return graphs, lambda graph, _: graphs.append(graph) or graph.forward


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("target", [lambda x: x.tanh(), nn.Tanh()])
def test_dynamo_stays_out_of_a_compiled_function(target):
    graphs, backend = counting_backend()
    inner = compiled(target)
    outer = torch.compile(lambda x: inner(x + 1) * 2, backend=backend)
    for _ in range(WARM):
        same(outer(ones()), (ones() * 2).tanh() * 2)
    torch.compiler.reset()
    assert inner.stats().replays == WARM - 2
    assert graphs and not any("tanh" in graph.code for graph in graphs)


def test_what_torch_compile_wraps_becomes_part_of_the_step():
    graphs, backend = counting_backend()
    inner = torch.compile(nn.LeakyReLU(0.5), backend=backend)
    f = compiled(lambda x: inner(-x) * 2)
    same(warmed(f, ones()), -ones())
    assert not graphs
    inner._orig_mod.negative_slope = 0.25
    same(f(ones()), ones() * -0.5)


def test_optimizers_replay_once_dynamo_has_patched_them():
    torch.compile(torch.neg, backend="eager")(ones())
    torch.compiler.reset()
    weight = nn.Parameter(ones())
    optimizer = torch.optim.AdamW([weight], 0.1, weight_decay=0)

    def step(x):
        optimizer.zero_grad()
        (weight * x).sum().backward()
        optimizer.step()

    warmed(compiled(step), ones())
    same(weight.detach(), ones() - 0.1 * WARM)
