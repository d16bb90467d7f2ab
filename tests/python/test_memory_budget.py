"""Under a `memory_budget`, a whole step recomputes activations and gives the same results."""

import re

import pytest
import torch
import torch.nn.functional as F
from replaying import replayed
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker

WIDTH = 16
STEPS = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH, affine=False)

    def forward(self, x):
        return x + F.dropout(self.down(self.up(self.norm(x)).tanh()), 0.25)


def blocks(count=6):
    return nn.Sequential(*(Block() for _ in range(count)))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)


def training(backward):
    """From a function that takes a model and a batch, to one that makes a model and its step."""

    def make():
        model = blocks()
        optimizer = sgd(model)

        def step(x):
            optimizer.zero_grad()
            loss = backward(model, x)
            optimizer.step()
            return loss.detach()

        return model, step

    make.__name__ = backward.__name__
    return make


def descend(y):
    loss = y.square().mean()
    loss.backward()
    return loss


@training
def plain(model, x):
    return descend(model(x))


@training
def accumulation(model, x):
    return sum(descend(model(part)) for part in x.chunk(3))


@training
def retained_graph(model, x):
    y = model(x)
    y.mean().backward(retain_graph=True)
    return descend(y)


@training
def double_backward(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return descend(slope)


@training
def checkpointed(model, x):
    return descend(model[2:](checkpoint(model[:2], x, use_reentrant=False)))


@training
def calls_and_counts(model, x):
    for block in model:
        x = block(x).lgamma().clamp(-1, 1).cumsum(1).topk(WIDTH).values * 0.01 + x + 3
    return descend(x[x[:, 0] > x[:, 0].mean()] * 0.1)


def adversarial():
    generator, critic = blocks(), blocks(2)
    optimizers = sgd(generator), sgd(critic)

    def step(x):
        fake = generator(torch.randn_like(x))
        critic.zero_grad()
        descend(critic(x) - critic(fake.detach()))
        optimizers[1].step()
        generator.zero_grad()
        loss = descend(critic(fake))
        optimizers[0].step()
        return loss.detach()

    return nn.ModuleList([generator, critic]), step


def train(make, rows=lambda _: 96, **options):
    """The compiled step, and all that it leaves behind."""
    torch.manual_seed(0)
    model, step = make()
    step = stoker.compile(step, fullgraph=True, **options) if options else step
    losses = [step(torch.randn(rows(i), WIDTH)) for i in range(STEPS)]
    gradients = [p.grad for p in model.parameters()]
    return step, (losses, gradients, model.state_dict(), torch.get_rng_state())


def products_in(step):
    return str(step.graph()).count(" = matmul ")


def arena_of(step):
    size, unit = re.search(r"arena: ([\d.]+) (\w+)", step.explain(kernels=True)).groups()
    return float(size) * {"KiB": 2**10, "MiB": 2**20}[unit]


@pytest.mark.parametrize(
    "make",
    [
        plain,
        accumulation,
        retained_graph,
        double_backward,
        checkpointed,
        calls_and_counts,
        adversarial,
    ],
)
def test_recomputed_values_have_the_bits_of_the_originals(make):
    default, expected = train(make, backend="reference")
    for budget in [0.5, 0.0]:
        step, actual = train(make, backend="reference", memory_budget=budget)
        assert step.stats().replays == default.stats().replays > 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert products_in(step) < 2 * products_in(default)
    # A double backward has no narrow place for a checkpoint, so it may have nothing to gain.
    assert products_in(step) > products_in(default) or make is double_backward


@pytest.mark.parametrize("make", [plain, retained_graph, adversarial])
def test_a_lower_budget_takes_less_memory(make):
    _, expected = train(make, rows=lambda _: 2048)
    arenas = []
    for budget in [1.0, 0.5, 0.0]:
        step, actual = train(make, rows=lambda _: 2048, memory_budget=budget)
        assert step.stats().replays > 0
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        arenas.append(arena_of(step))
    assert arenas[0] > arenas[1] > arenas[2]
    assert arenas[2] < 0.6 * arenas[0]


def test_sizes_may_vary():
    _, expected = train(plain, rows=lambda i: 70 + 3 * i)
    step, actual = train(plain, rows=lambda i: 70 + 3 * i, memory_budget=0.0)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    with replayed(step):
        step(torch.randn(201, WIDTH))
    assert "Recomputation" in str(step.graph())


def test_a_failed_check_leaves_no_trace():
    model = blocks()
    optimizer = sgd(model)

    @stoker.compile(fullgraph=True, memory_budget=0.0, backend="reference")
    def step(x, labels):
        optimizer.zero_grad()
        F.cross_entropy(model.eval()(x), labels).backward()
        optimizer.step()

    x, labels = torch.randn(96, WIDTH), torch.randint(WIDTH, (96,))
    for _ in range(STEPS):
        step(x, labels)
    assert step.stats().replays > 0
    before = [p.detach().clone() for p in model.parameters()]
    with pytest.raises(IndexError, match="out of bounds"):
        step(x, labels + WIDTH)
    assert all(map(torch.equal, before, model.parameters()))


def test_what_the_backward_needs_at_once_is_not_recomputed():
    def make():
        model = nn.Linear(WIDTH, 512)
        return model, lambda x: (model.zero_grad(), descend(model(x).log_softmax(1)).detach())[1]

    default, _ = train(make, backend="reference")
    step, _ = train(make, backend="reference", memory_budget=0.0)
    assert step.stats().replays > 0
    assert products_in(step) == products_in(default)
