"""Calls agree with each other, whether they are recorded, replayed or run eagerly."""

import contextlib
import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from descending import obstruct
from torch import nn, optim

import stoker

CALLS = 6


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.SiLU())
        self.block = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(2))
        self.encoder = nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True)
        self.table, self.cell = nn.Embedding(7, 16), nn.LSTM(16, 5, batch_first=True)

    def forward(self, x):
        h = self.encoder(self.block(self.stem(x)) + self.table(torch.arange(32) % 7) / 3)
        h = F.scaled_dot_product_attention(*[h[:, None]] * 3, is_causal=True)[:, 0]
        h = self.cell(h)[0].mean(1)
        return F.cross_entropy(h, torch.arange(len(x))) + F.mse_loss(h, h.flip(0))


def train(model, optimizer, loss_of, compile_step=lambda f: f, backward=contextlib.nullcontext):
    def step(x):
        optimizer.zero_grad()
        loss = loss_of(x)
        with backward():
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.item()

    step = compile_step(step)
    return [step(torch.randn(4, 3, 10, 10)) for _ in range(CALLS)], model.state_dict()


@pytest.mark.usefixtures("deterministic")
@pytest.mark.filterwarnings("error:An output")
@pytest.mark.parametrize("way", ["step", "forward", "backend", "autograd"])
def test_training_has_eagers_bits(way):
    def run(way):
        torch.manual_seed(0)
        model = Mixed()
        compile_ = functools.partial(stoker.compile, fullgraph=True)
        loss_of = {
            "forward": compile_,
            "backend": functools.partial(torch.compile, backend="stoker"),
        }.get(way, lambda f: f)(model)
        options = {
            "step": {"compile_step": compile_},
            "autograd": {"backward": stoker.compiled_autograd},
        }
        return train(model, optim.AdamW(model.parameters()), loss_of, **options.get(way, {}))

    before = stoker.stats().replays
    assert_same_bits(run(way), run(None))
    assert stoker.stats().replays > before


@pytest.mark.usefixtures("deterministic")
@pytest.mark.filterwarnings("ignore::stoker.EagerWarning")
@pytest.mark.parametrize(
    ("kind", "options", "dtype", "replays"),
    [
        (optim.SGD, {"momentum": 0.9, "weight_decay": 0.01}, torch.float32, True),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.01}, torch.float32, True),
        (optim.AdamW, {"foreach": True}, torch.float64, True),
        (optim.RMSprop, {"momentum": 0.5}, torch.float32, True),
        (optim.Adagrad, {}, torch.float32, True),
        (optim.Adamax, {}, torch.float32, True),
        (optim.NAdam, {}, torch.float32, False),
        (optim.Adam, {}, torch.bfloat16, False),
    ],
)
def test_an_optimizer_replays_only_with_the_bits_of_its_own_step(kind, options, dtype, replays):
    def run(compile_step):
        torch.manual_seed(0)
        model = nn.Linear(10, 13, dtype=dtype)
        optimizer = kind(model.parameters(), 0.01, **options)
        return train(model, optimizer, lambda x: model(x.to(dtype)).sin().sum(), compile_step)

    before = stoker.stats().replays
    assert_same_bits(run(stoker.compile), run(lambda f: f))
    assert (stoker.stats().replays > before) == replays


def test_programs_from_outside_the_mode_are_not_used_inside_it(request):
    x = torch.randn(16, 64)
    f = stoker.compile(lambda x: F.gelu(x).softmax(1), fullgraph=True)
    for _ in range(CALLS):
        f(x)
    request.getfixturevalue("deterministic")
    assert_same_bits([f(x) for _ in range(CALLS)], [F.gelu(x).softmax(1)] * CALLS)
    assert f.stats().replays == 2 * (CALLS - 2)


def test_a_function_that_turns_the_mode_on_itself_runs_eagerly():
    @stoker.compile(fullgraph=True)
    def f(x):
        torch._C._set_deterministic_algorithms(True)
        total = x.index_put((torch.zeros(3, dtype=torch.int64),), x, accumulate=True)
        torch._C._set_deterministic_algorithms(False)
        return total

    with pytest.raises(stoker.Unsupported, match="turns on deterministic algorithms"):
        for _ in range(CALLS):
            f(torch.ones(3))


@pytest.mark.usefixtures("deterministic")
@pytest.mark.filterwarnings("ignore::stoker.EagerWarning")
def test_functions_of_a_number_have_pythons_bits():
    def function(x):
        return math.exp(x.item()), math.log(x.item()), math.sqrt(x.item())

    f = stoker.compile(function)
    for x in torch.rand(300, dtype=torch.float64):
        assert f(x) == function(x)


@pytest.mark.filterwarnings("ignore::stoker.EagerWarning")
@pytest.mark.parametrize("replays", [True, False])
@pytest.mark.parametrize("enabled", [True, False])
def test_every_call_drops_the_casts_of_an_open_autocast(enabled, replays):
    layer, x = nn.Linear(4, 1), torch.ones(1, 4)
    optimizer = optim.SGD(layer.parameters(), 0.1)
    predict = torch.autocast("cpu")(lambda: layer(x).sum())

    @stoker.compile
    def step():
        optimizer.zero_grad()
        (loss := predict()).backward()
        optimizer.step()
        if not replays:
            obstruct()
        return loss.item()

    with torch.autocast("cpu", enabled=enabled):
        seen = [(predict().item(), step()) for _ in range(CALLS)]
    assert all(outside == pytest.approx(inside, abs=0.02) for outside, inside in seen)
    assert all(b[0] == pytest.approx(a[0] - 0.5, abs=0.05) for a, b in itertools.pairwise(seen))
    assert (step.stats().replays > 0) == replays
