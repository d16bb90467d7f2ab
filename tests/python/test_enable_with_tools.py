"""`stoker.enable` beside workers, debuggers, profilers and torch's other tracers."""

import bdb
import cProfile
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from descending import STEPS, Net, batch, counted, make, matches_eager, state, train, under
from torch import distributed, nn
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import stoker

enabled = under("enable")


def fit(model, optimizer, steps=STEPS):
    losses = []
    for _ in range(steps):
        losses.append(train(model, optimizer, *batch()))
    return losses


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 4 * STEPS

    def __getitem__(self, n):
        x = (torch.randn(4).mul(0.1).add(n / 100).sin() * torch.rand(4)).flip(0).clamp(-1, 1)
        return x, x[:2].cos().square()


@pytest.mark.parametrize("start", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_data_loader(start):
    def scenario(_):
        model, optimizer = make()
        options = {"num_workers": 1, "multiprocessing_context": start} if start else {}
        loader = DataLoader(Augmented(), 4, shuffle=True, **options)
        for _ in range(1 if start == "spawn" else 2):
            for x, y in loader:
                yield train(model, optimizer, x, y), state(model)

    matches_eager(scenario, "enable")


def test_the_rows_that_a_loader_picks_are_not_compiled():
    def scenario(_):
        model, optimizer = make()
        data = torch.utils.data.TensorDataset(torch.randn(640, 4), torch.randn(640, 2))
        for _ in range(10):
            yield [train(model, optimizer, x, y) for x, y in DataLoader(data, 64, shuffle=True)]

    run = matches_eager(scenario, "enable")
    assert "__next__` (" not in run.explanation and "fetch` (" not in run.explanation


def test_a_breakpoint_stops_on_every_call():
    class Debugger(bdb.Bdb):
        stops = 0

        def user_line(self, frame):
            self.stops += frame.f_code is Net.forward.__code__
            self.set_continue()

    def scenario(_):
        model, optimizer = make()
        yield fit(model, optimizer, 2 * STEPS)
        debugger, code = Debugger(), Net.forward.__code__
        debugger.set_break(code.co_filename, code.co_firstlineno + 1)
        try:
            yield debugger.runcall(fit, model, optimizer, 5), debugger.stops
        finally:
            debugger.clear_all_breaks()
        assert debugger.stops == 5

    matches_eager(scenario, "enable")


def test_nothing_is_served_under_a_trace_function():
    def scenario(_):
        model, optimizer = make()
        yield fit(model, optimizer, 2 * STEPS)
        calls = []
        sys.settrace(lambda frame, *_: calls.append(frame.f_code.co_name))
        try:
            with counted() as traced:
                losses = fit(model, optimizer)
        finally:
            sys.settrace(None)
        yield losses, calls.count("forward")
        with counted() as afterwards:
            for _ in range(2 * STEPS):
                yield train(model, optimizer, *batch())
        replays.append((traced.replays, afterwards.replays))

    replays = []
    matches_eager(scenario, "enable")
    assert replays[-1][0] == 0 < replays[-1][1]


@enabled
def test_pythons_profiler(_):
    model, optimizer = make()
    with cProfile.Profile() as profile:
        losses = fit(model, optimizer, 2 * STEPS)
    names = [getattr(each.code, "co_name", "") for each in profile.getstats()]
    yield losses, state(model), "forward" in names


@pytest.mark.parametrize("first", [0, 2 * STEPS])
def test_torchs_profiler(first):
    def scenario(_):
        model, optimizer = make()
        yield fit(model, optimizer, first)
        # Without `acc_events`, torch 2.11 warns once in a process, and so only in the eager run.
        with torch.profiler.profile(with_stack=True, acc_events=True) as profile:
            losses = fit(model, optimizer, 6)
        yield losses, len(profile.events()) > 0, fit(model, optimizer, 2 * STEPS), state(model)

    matches_eager(scenario, "enable")


@pytest.mark.parametrize("backend", ["eager", "stoker"])
@pytest.mark.parametrize("is_inline", [False, True])
def test_torch_compile(backend, is_inline):
    def scenario(_):
        torch._dynamo.reset()
        model, optimizer = make()
        fast = torch.compile(model, backend=backend)
        for _ in range(STEPS):
            if is_inline:
                optimizer.zero_grad()
                fast(batch()[0]).square().mean().backward()
                optimizer.step()
            else:
                train(fast, optimizer, *batch())
            yield state(model)

    matches_eager(scenario, "enable")


def test_torch_compile_of_a_model_that_is_being_served():
    def scenario(_):
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph

        torch._dynamo.reset()
        model, optimizer = make()
        graphs = []
        yield fit(model, optimizer, 2 * STEPS)
        yield torch.compile(model, backend=backend, fullgraph=True)(batch()[0]), graphs
        with counted() as counts:
            yield fit(model, optimizer)
        replays.append(counts.replays)

    replays = []
    matches_eager(scenario, "enable")
    assert replays[-1] > 0


@pytest.mark.parametrize("way", ["enable", "refused"])
@pytest.mark.parametrize("steps_before", [0, STEPS])
def test_training_after_torch_compile_has_failed(way, steps_before):
    """Dynamo then leaves its frame hook in for good."""

    def broken(graph, inputs):
        raise OSError("no compiler")

    def scenario(serve):
        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        torch._dynamo.reset()
        model, optimizer = make()
        step, graphs = serve(train), []
        yield [step(model, optimizer, *batch()) for _ in range(steps_before)]
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
            torch.compile(lambda x: x.sin(), backend=broken)(torch.ones(3))
        for _ in range(2):
            with counted() as counts:
                yield [step(model, optimizer, *batch()) for _ in range(4 * STEPS)]
            replays.append(counts.replays)
            torch._dynamo.reset()
            yield torch.compile(model, backend=backend, fullgraph=True)(batch()[0]), len(graphs)

    replays = []
    matches_eager(scenario, way)
    assert min(replays[-2:]) > 0


def test_stoker_compile_keeps_its_own_programs():
    model, optimizer = make()
    step = stoker.compile(lambda x, y: train(model, optimizer, x, y), backend="reference")
    stoker.enable(backend="reference")
    for _ in range(STEPS):
        step(*batch())
    assert step.stats().replays > STEPS // 2


def jit_traced(model, x):
    return torch.jit.trace(model, x, check_trace=False)


TRACERS = {
    **({"jit.trace": jit_traced} if hasattr(torch.jit, "trace") else {}),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, x: torch.fx.experimental.proxy_tensor.make_fx(model)(x),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_sees_the_ops_of_a_model_that_is_being_served(tracer):
    def scenario(_):
        model = nn.Sequential(Net().eval())
        for _ in range(3 * STEPS):
            model(batch()[0]).sum().backward()
        traced = TRACERS[tracer](model, batch()[0])
        yield traced(batch()[0]), model(batch()[0]), state(model)

    matches_eager(scenario, "enable")


@enabled
def test_function_transforms(_):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # What the first jvp imports warns on Python 3.14.
        torch.func.jvp(torch.sin, (torch.ones(1),), (torch.ones(1),))
    model, optimizer = make(Net().eval())

    def loss(parameters, x, y):
        return F.mse_loss(torch.func.functional_call(model, parameters, x), y)

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
    for _ in range(STEPS):
        x, y = batch()
        yield train(model, optimizer, x, y), per_sample(dict(model.named_parameters()), x, y)
        yield torch.func.jvp(model, (x,), (x,)), torch.func.jacrev(model)(x[0])


@enabled
def test_a_dispatch_mode_sees_every_op(_):
    model, optimizer = make()
    yield fit(model, optimizer, 2 * STEPS)
    with FlopCounterMode(display=False) as counter:
        losses = fit(model, optimizer, 3)
    yield losses, counter.get_total_flops()


def test_distributed_data_parallel(monkeypatch):
    def scenario(_):
        model, optimizer = make()
        parallel = nn.parallel.DistributedDataParallel(model)
        for _ in range(2 * STEPS):
            yield train(parallel, optimizer, *batch()), state(model)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", rank=0, world_size=1, store=distributed.HashStore())
    try:
        matches_eager(scenario, "enable")
    finally:
        distributed.destroy_process_group()
