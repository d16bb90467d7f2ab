"""`stoker.enable` finds and serves what a script runs again and again, until `stoker.disable`."""

import gc
import subprocess
import sys
import textwrap
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from descending import STEPS, Net, batch, counted, make, matches_eager, state, train, under
from torch import nn

import stoker

enabled = under("enable")


def fit(model, optimizer, steps=STEPS):
    return [train(model, optimizer, *batch()) for _ in range(steps)]


@pytest.mark.filterwarnings("error")
def test_the_outermost_call_is_served():
    def scenario(_):
        model, optimizer = make()
        for _ in range(STEPS):
            yield train(model, optimizer, *batch()), state(model)

    run = matches_eager(scenario, "enable", backend="auto")
    assert STEPS // 2 <= run.counts.replays < STEPS and "`train`" in run.explanation


@pytest.mark.parametrize("needs_grad", [True, False])
def test_a_module_that_is_one_composite_op(needs_grad):
    def scenario(_):
        cell = nn.LSTMCell(4, 8).requires_grad_(needs_grad)
        for _ in range(STEPS):
            memory = torch.randn(2, 8), torch.randn(2, 8)
            for x in torch.randn(3, 2, 4):
                memory = cell(x, memory)
            if needs_grad:
                memory[0].sum().backward()
            yield memory[0].detach(), state(cell)

    assert "LSTMCell" in matches_eager(scenario, "enable").explanation.partition("Replayed:")[2]


def test_a_step_that_is_written_in_the_loop():
    def scenario(_):
        model, optimizer = make()
        for _ in range(STEPS):
            x, y = batch()
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            yield loss.item(), state(model)

    served = matches_eager(scenario, "enable").explanation.partition("Replayed:")[2]
    assert "Net" in served and "SGD" in served


@enabled
def test_accumulation_in_the_loop(_):
    model, optimizer = make()
    for n in range(2 * STEPS):
        x, y = batch()
        (F.mse_loss(model(x), y) / 3).backward()
        if n % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=n % 2 == 0)
        yield state(model)


@enabled
def test_two_models_in_the_loop(_):
    (maker, maker_optimizer), (judge, judge_optimizer) = make(), make()
    for _ in range(2 * STEPS):
        fake = maker(batch()[0]).repeat(1, 2)
        judge_optimizer.zero_grad()
        (judge(fake.detach()) - judge(batch()[0])).sigmoid().mean().backward()
        judge_optimizer.step()
        maker_optimizer.zero_grad()
        judge(fake).neg().sigmoid().mean().backward()
        maker_optimizer.step()
        yield state(maker), state(judge)


@enabled
def test_a_cell_that_is_called_at_each_time_step(_):
    cell, optimizer = make(nn.GRUCell(4, 2))
    for n in range(STEPS):
        hidden = torch.zeros(6, 2)
        for _ in range(3 + n % 4):
            hidden = cell(batch()[0], hidden)
        optimizer.zero_grad()
        hidden.square().sum().backward()
        optimizer.step()
        yield hidden, state(cell)


@enabled
def test_inference_alone(_):
    model = Net().eval()
    for _ in range(3 * STEPS):
        with torch.no_grad():
            y = model(batch()[0])
        yield y


@enabled
def test_training_after_a_long_time_without_tensors(_):
    model, optimizer = make()
    for _ in range(2):
        yield sum((lambda n: n)(n) for n in range(100_000))
        yield fit(model, optimizer, 2 * STEPS), state(model)


def test_a_probe_on_a_large_model_that_starts_to_train_late():
    class Probed(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.probe = nn.Linear(300_000, 4), Net()

        def forward(self, x):
            features = self.trunk(x).tanh()
            return features.square().mean(), self.probe(features.detach()).square().mean()

    def scenario(_):
        model = Probed()
        optimizer = torch.optim.SGD(model.trunk.parameters(), 1e-3)
        x = torch.eye(2, 300_000)
        for step in range(1, STEPS + 1):
            loss, probe_loss = model(x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step == STEPS:
                probe_loss.backward()
        yield state(model.probe)

    assert "`Probed`" in matches_eager(scenario, "enable").explanation


def test_autocast_around_the_loop_keeps_its_first_casts():
    def scenario(_):
        model, optimizer = make()
        with torch.autocast("cpu"):
            for _ in range(STEPS):
                yield train(model, optimizer, *batch()).bfloat16()

    matches_eager(scenario, "enable", replays=None)


def test_a_step_with_much_python_in_it_is_served():
    def scenario(_):
        model, optimizer = make()
        for _ in range(STEPS):
            for n in range(20_000):
                (lambda n: n)(n)
            yield train(model, optimizer, *batch())

    matches_eager(scenario, "enable")


CELLS = [
    """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Net()
        def forward(self, x):
            return self.net(x) * scale
    scale = 1.0
    model, optimizer = make(Model())
    def step(x, y):
        return train(model, optimizer, x, y)
    """,
    "scale = 0.5",
    "def step(x, y):\n    return train(model, optimizer, -x, y)",
    "model, optimizer = make(Model())",
    "Model.forward = lambda self, x: self.net(x).sin()",
]


def test_a_notebook_whose_cells_redefine_things():
    def scenario(_):
        scope = dict(globals())
        for cell in [*CELLS, CELLS[0]]:
            exec(textwrap.dedent(cell), scope)
            with counted() as counts:
                exec("losses = []\nfor _ in range(40): losses.append(step(*batch()))", scope)
            replays.append(counts.replays)
            yield scope["losses"], state(scope["model"])

    replays = []
    matches_eager(scenario, "enable")
    assert all(replays[len(CELLS) + 1 :]), replays


def test_nothing_is_served_after_disable_and_either_may_be_called_twice():
    model, optimizer = make()
    stoker.disable()
    for _ in range(2):
        stoker.enable(backend="reference")
        stoker.enable(backend="reference")
        with counted() as during:
            fit(model, optimizer, 2 * STEPS)
        stoker.disable()
        stoker.disable()
        with counted() as after:
            fit(model, optimizer)
        assert during.replays > 0 and (after.replays, after.recordings) == (0, 0)


@pytest.mark.parametrize("switch", ["disable", "enable"])
@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("when", [0, 2, 3, 20])
def test_a_switch_from_inside_a_running_call(switch, place, when):
    def scenario(_):
        model, optimizer = make()
        is_due, runs[0] = False, runs[0] + 1

        def hook(*_):
            if is_due and runs[0] == 2:
                stoker.disable() if switch == "disable" else stoker.enable(backend="reference")

        if place == "forward":
            model.norm.register_forward_hook(hook)
        else:
            model.first.weight.register_hook(hook)
        for n in range(when + 16):
            is_due = n == when
            yield train(model, optimizer, *batch()), state(model)

    runs = [0]
    matches_eager(scenario, "enable", replays=switch == "enable" or when == 20)


def test_a_switch_from_another_thread():
    def scenario(_):
        model, optimizer = make()
        has_ended, runs[0] = threading.Event(), runs[0] + 1

        def switch():
            while runs[0] == 2 and not has_ended.wait(0.005):
                stoker.enable(backend="reference")

        thread = threading.Thread(target=switch)
        thread.start()
        try:
            yield fit(model, optimizer, 8 * STEPS), state(model)
        finally:
            has_ended.set()
            thread.join()
        yield fit(model, optimizer, 2 * STEPS)

    runs = [0]
    matches_eager(scenario, "enable")


@pytest.mark.parametrize(
    ("options", "error"),
    [({"fullgraph": True}, ValueError), ({"speed": 1}, TypeError), ({"backend": "?"}, ValueError)],
)
def test_a_wrong_option_raises_and_enables_nothing(options, error):
    with pytest.raises(error):
        stoker.enable(**options)
    with counted() as counts:
        fit(*make(), 2 * STEPS)
    assert counts.recordings == 0


def test_code_without_tensors_is_never_recorded():
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    stoker.enable()
    with counted() as counts:
        assert fibonacci(22) == 17_711
    assert counts.recordings == 0


@pytest.mark.parametrize("release", [gc.collect, stoker.disable])
@pytest.mark.parametrize("is_inline", [False, True])
def test_a_deleted_model_is_freed(is_inline, release):
    stoker.enable(backend="reference")
    model, optimizer = make()
    with counted() as counts:
        for _ in range(2 * STEPS):
            if is_inline:
                model(batch()[0]).sum().backward()
                optimizer.step()
            else:
                train(model, optimizer, *batch())
    assert counts.replays > 0
    alive = [weakref.ref(each) for each in (model, optimizer, model.first.weight)]
    del model, optimizer
    release()
    assert [each() for each in alive] == [None] * 3


@pytest.mark.parametrize("is_inline", [False, True])
def test_a_sweep_does_not_pile_up_models(is_inline):
    weights, replays = [], []
    stoker.enable(backend="reference")
    gc.disable()
    try:
        for _ in range(10):
            model, optimizer = make()
            weights.append(weakref.ref(model.first.weight))
            with counted() as counts:
                for _ in range(2 * STEPS):
                    if is_inline:
                        model(batch()[0]).sum().backward()
                        optimizer.step()
                    else:
                        train(model, optimizer, *batch())
            replays.append(counts.replays)
        assert sum(each() is not None for each in weights) <= 3
    finally:
        gc.enable()
    assert all(replays[:3]), replays


@pytest.mark.parametrize("reuses_address", [False, True])
def test_a_sweep_without_backward_passes_does_not_pile_up_models(reuses_address):
    weights = []
    stoker.enable(backend="reference")
    with torch.no_grad(), counted() as counts:
        for _ in range(10):
            model = Net().eval()
            weights.append(weakref.ref(model.first.weight))
            for _ in range(4 * STEPS):
                model(batch()[0])
            if reuses_address:
                del model
    assert counts.replays > 0 and sum(each() is not None for each in weights) <= 3


def test_a_batch_is_freed_when_eager_frees_it():
    stoker.enable(backend="reference")
    model, optimizer = make()
    with counted() as counts:
        for n in range(2 * STEPS):
            x, y = batch()
            train(model, optimizer, x, y)
            alive = weakref.ref(x)
            del x
            assert alive() is None, n
    assert counts.replays > 0


SCRIPT = """
import torch, stoker
from torch import nn

stoker.enable()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(9, 33), nn.GELU(), nn.Dropout(), nn.LayerNorm(33), nn.Linear(33, 1))
optimizer = torch.optim.Adam(model.parameters())
for n in range(40):
    optimizer.zero_grad()
    loss = model(torch.randn(5 if n % 4 else 3, 9)).square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item().hex())
print(stoker.stats().replays)
"""


def test_the_same_bits_with_a_cold_and_a_warm_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-c", SCRIPT]
    cold, warm = (subprocess.check_output(command, text=True).split() for _ in range(2))
    assert cold == warm and int(cold[-1]) > 0
