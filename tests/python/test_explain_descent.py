"""What `explain` says of a descent fits a screen, and leads to the line to change."""

import inspect
import os
import re
from pathlib import Path

import pytest
import torch
from descending import LOCK, STEPS, Net, batch, make, train
from torch import nn

import stoker

pytestmark = pytest.mark.filterwarnings("ignore::stoker.EagerWarning")
both = pytest.mark.parametrize("way", ["compile", "enable"])


def explainer(way, step, steps=2 * STEPS, **options):
    if way == "enable":
        stoker.enable(**options)
    else:
        step = stoker.compile(step, **options)
    for _ in range(steps):
        step()
    return stoker.explain if way == "enable" else step.explain


def share(text):
    return int(re.search(r"(\d+)% of \w+ work is replayed", text.splitlines()[0])[1])


@both
def test_it_gives_the_share_the_line_and_the_remedy(way):
    model, optimizer = make()

    def step():
        loss = train(model, optimizer, *batch())
        with LOCK:
            return loss.item()

    explain = explainer(way, step)
    text, line = explain(), inspect.getsourcelines(step)[1] + 2
    assert 50 < share(text) < 100, text
    assert re.search(rf"% because .*`LOCK`.*{Path(__file__).name}:{line}\b.*Take the lock", text)
    assert re.search(r"% `train`.*, \d+ times", text)
    assert "Program for" not in text and "Program for" in explain(kernels=True)


@both
def test_it_names_a_decorated_function_and_counts_each_call_once(way):
    model, log = Net(), []

    def step():
        with LOCK:
            log.append(None)
        model(batch()[0]).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    text = explainer(way, step, backend="reference")()
    assert re.search(r"% `\w*norm", text) and "wrapper" not in text, text
    assert int(re.search(r"`Net`.*, (\d+) times", text)[1]) <= len(log), text


@both
def test_it_fits_a_screen_however_many_calls_there_are(way):
    scope = {"LOCK": LOCK}
    for n in range(20):
        exec(f"def layer{n}(net, x):\n    with LOCK:\n        return net(x)", scope)
    layers = [(scope[f"layer{n}"], Net()) for n in range(20)]

    def step():
        x, _ = batch()
        sum(layer(net, x) for layer, net in layers).sum().backward()

    explain = explainer(way, step, STEPS, backend="reference")
    text = explain()
    assert share(text) > 0 and len(text.splitlines()) < 30, text
    assert len(explain(kernels=True).splitlines()) > 30


@both
def test_it_holds_no_folders_and_no_values_from_the_environment(way, monkeypatch):
    model, optimizer = make()
    monkeypatch.setenv("RUN_TOKEN", "hunter0")
    calls = []

    def inner():
        return train(model, optimizer, *batch()) * len(os.environ["RUN_TOKEN"])

    def step():
        calls.append(os.environ["RUN_TOKEN"])
        os.environ["RUN_TOKEN"] = f"hunter{len(calls) // 16}"
        inner()

    explain = explainer(way, step, backend="reference")
    for text in (explain(), explain(kernels=True)):
        assert share(text) > 0 and "hunter" not in text
        assert not re.search(r"[\s(`']/\w", text), text


@both
def test_a_run_that_replays_nothing_says_so(way):
    layer = nn.Identity()
    text = explainer(way, lambda: layer(torch.ones(2)).data_ptr())()
    assert share(text) == 0 and "Replayed" not in text
