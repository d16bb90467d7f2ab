"""`stoker.compile` of a refused function serves the calls inside it."""

import gc
import random
import re
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from descending import (
    LOCK,
    STEPS,
    Net,
    batch,
    failure,
    make,
    matches_eager,
    refused,
    state,
    train,
    under,
)
from torch import nn

import stoker

pytestmark = pytest.mark.filterwarnings("ignore::stoker.EagerWarning")
both = under("compile", "enable")


def logging_step(**options):
    model, optimizer = make()
    losses = []

    def step(x, y):
        with LOCK:
            losses.append(train(model, optimizer, x, y).item())

    return stoker.compile(step, **{"backend": "reference"} | options), losses


@both
def test_a_counter_in_the_step(serve):
    model, optimizer = make()
    counts = {"steps": 0}

    @serve
    def step(x, y):
        with LOCK:
            counts["steps"] += 1
        return train(model, optimizer, x, y)

    for _ in range(STEPS):
        yield step(*batch()), counts, state(model)


@both
def test_a_list_that_grows_deep_in_the_model(serve):
    class Logged(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.means = Net(), []

        def forward(self, x):
            y = self.net(x)
            with LOCK:
                self.means.append(y.mean().item())
            return y

    model, optimizer = make(Logged())
    step = serve(lambda x, y: train(model, optimizer, x, y))
    for _ in range(STEPS):
        yield step(*batch()), state(model)
    yield model.means


@both
def test_a_rare_backward_pass_of_a_forward_that_writes_to_a_large_buffer(serve):
    net, bank = Net(), torch.zeros(600_000, 2)

    @serve
    def loss_of(x):
        y = net(x)
        bank[: len(x)] += y.detach()
        return (y - bank[: len(x)]).square().mean()

    for step in range(1, STEPS + 1):
        x = torch.randn(6, 4, requires_grad=True)
        yield torch.autograd.grad(loss_of(x), x, create_graph=step == STEPS), bank[:8]


def test_a_large_step_that_returns_a_metric_with_a_graph_is_served_whole():
    model = nn.Linear(1_100, 1_000)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    @stoker.compile(backend="reference")
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        return model.bias.norm()

    for _ in range(6):
        assert step(torch.randn(2, 1_100)).requires_grad
    assert step.stats().replays > 0


@both
def test_draws_from_numpy_and_random(serve):
    model, optimizer = make()
    xs, ys = np.random.randn(32, 4).astype("float32"), torch.randn(32, 2)

    @serve
    def step():
        with LOCK:
            rows = np.random.permutation(32)[:6]
        x = torch.from_numpy(xs[rows]) * random.random()
        return train(model, optimizer, x, ys[rows]).numpy().item()

    for _ in range(STEPS):
        yield step(), state(model)


@both
def test_a_closure_that_is_made_anew_for_each_step(serve):
    model, optimizer = make()
    log = []

    @serve
    def step(x, y, scale):
        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y) * scale
            loss.backward()
            return loss

        with LOCK:
            log.append(optimizer.step(closure).item())

    for n in range(2 * STEPS):
        step(*batch(), 1.0 if n < STEPS else 0.5)
        yield log[-1], state(model)


@pytest.mark.parametrize("way", ["compile", "enable"])
def test_the_model_clipping_and_the_optimizer_are_each_served(way):
    def scenario(serve):
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
        log = []

        @serve
        def step(x, y):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            with LOCK:
                log.append(loss.item())
            loss.backward()
            log.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
            optimizer.step()
            schedule.step()

        for _ in range(STEPS):
            step(*batch())
            yield state(model), schedule.get_last_lr()
        yield log

    served = matches_eager(scenario, way, backend="auto").explanation.partition("Replayed:")[2]
    parts = {"Net", "_get_total_norm", "_clip_grads_with_norm_", "AdamW.step"}
    assert set(re.findall(r"% `(.*?)`", served)) == parts, served


@under("refused", "enable")
def test_hooks_with_effects_run_in_order(serve):
    model, optimizer = make()
    events = []
    model.register_forward_hook(lambda *_: events.append("forward"))
    model.last.weight.register_hook(lambda grad: events.append(grad.sum().item()))
    optimizer.register_step_post_hook(lambda *_: events.append("update"))
    step = serve(lambda x, y: train(model, optimizer, x, y))
    for _ in range(STEPS):
        yield step(*batch())
    yield events


@both
def test_deferred_work_of_a_served_call(serve):
    model, optimizer = make()
    log = []

    def inner(x, y):
        stoker.defer(log.append, train(model, optimizer, x, y).item())

    @serve
    def step(x, y):
        with LOCK:
            inner(x, y)

    for _ in range(STEPS):
        yield step(*batch()), log[-1], len(log)


def test_deferred_work_waits_for_the_compiled_function_and_not_the_inner_call():
    model, optimizer = make()
    events = []

    def inner(x, y):
        stoker.defer(events.append, "deferred")
        return train(model, optimizer, x, y)

    @stoker.compile(backend="reference")
    def step(x, y):
        inner(x, y)
        with LOCK:
            events.append("end")

    for _ in range(STEPS):
        step(*batch())
    assert events == ["end", "deferred"] * STEPS
    assert step.stats().inner_replays > 0


def test_the_warning_comes_once_and_the_counters_tell_inner_from_whole():
    step, losses = logging_step()
    with pytest.warns(stoker.EagerWarning, match="LOCK") as caught:
        for _ in range(STEPS):
            step(*batch())
    assert len(caught) == 1 and len(losses) == STEPS
    assert step.stats().replays == 0 and STEPS // 2 <= step.stats().inner_replays < STEPS


def test_fullgraph_still_raises():
    step, _ = logging_step(fullgraph=True)
    with pytest.raises(stoker.Unsupported, match="LOCK"):
        for _ in range(STEPS):
            step(*batch())
    assert step.stats().inner_replays == 0


def test_a_function_that_is_served_whole_does_not_descend():
    model, optimizer = make()
    step = stoker.compile(lambda x, y: train(model, optimizer, x, y), backend="reference")
    for _ in range(STEPS):
        step(*batch())
    assert step.stats().replays > STEPS // 2 and step.stats().inner_replays == 0


def test_nothing_is_served_once_the_function_has_returned():
    step, _ = logging_step()
    model, optimizer = make()
    for _ in range(STEPS):
        step(*batch())
    before = stoker.stats()
    for _ in range(STEPS):
        train(model, optimizer, *batch())
    after = stoker.stats()
    assert (after.replays, after.recordings) == (before.replays, before.recordings)


def test_dropping_the_function_frees_the_model():
    model, optimizer = make()
    step = stoker.compile(refused(lambda *args: train(*args).item()), backend="reference")
    for _ in range(STEPS):
        step(model, optimizer, *batch())
    assert step.stats().inner_replays > 0
    alive = weakref.ref(model), weakref.ref(model.first.weight)
    del model, optimizer, step
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_a_cycle_through_the_compiled_function_is_collected():
    class Trainer:
        def __init__(self):
            self.model, self.optimizer = make()
            self.log, self.step = [], stoker.compile(self.run, backend="reference")

        def update(self, x, y):
            return train(self.model, self.optimizer, x, y)

        def run(self, x, y):
            with LOCK:
                self.log.append(self.update(x, y).item())

    trainer = Trainer()
    for _ in range(STEPS):
        trainer.step(*batch())
    assert trainer.step.stats().inner_replays > 0
    alive = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert alive() is None


@both
def test_an_error_has_eagers_traceback_at_every_stage(serve):
    model, optimizer = make()
    log = []

    def checked(x, y):
        loss = train(model, optimizer, x, y)
        if loss > 1e3:
            raise ValueError("diverged")
        return loss

    @serve
    def step(x, y):
        with LOCK:
            log.append(None)
        return checked(x, y)

    for n in range(3 * STEPS):
        yield step(*batch())
        if n % 7 == 2:
            yield failure(step, torch.ones(6, 5), torch.ones(6, 2))
    yield failure(step, torch.ones(6, 4), torch.full((6, 2), 1e3)), len(log)


@under("refused", "enable")
def test_threads_that_share_a_step(serve):
    def steady(model, optimizer, x, y):
        return train(model, optimizer, x, y)

    step = serve(steady)
    jobs = [(*make(Net().eval()), [batch() for _ in range(2 * STEPS)], []) for _ in range(3)]

    def work(model, optimizer, batches, losses):
        for x, y in batches:
            losses.append(step(model, optimizer, x, y))

    threads = [threading.Thread(target=work, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    yield [(state(model), losses) for model, _, _, losses in jobs]


def test_a_compiled_function_with_a_scheduler_inside_one_that_runs_eagerly():
    def scenario(serve):
        model, optimizer = make()
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        log = []

        @serve
        def step(x, y):
            loss = train(model, optimizer, x, y)
            schedule.step()
            return loss

        @serve
        def epoch():
            with LOCK:
                for _ in range(4):
                    log.append((step(*batch()).item(), schedule.get_last_lr()))

        for _ in range(10):
            epoch()
            yield state(model)
        yield log

    assert matches_eager(scenario, "compile", replays=None).counts.replays > 0
