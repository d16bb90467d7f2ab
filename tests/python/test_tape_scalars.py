"""Numbers that vary reach ops, optimizers and schedulers with no program for each value."""

import math

import pytest
import torch
import torch.nn.functional as F
from taping import assert_matches, each, learner, taped
from torch import nn
from torch.optim import lr_scheduler

OPS = {
    "operators": lambda x, s: (s - x) * s + x / (s + 1) + s / (x * x + 1),
    "alpha": lambda x, s: torch.add(x, x.sin(), alpha=s),
    "power": lambda x, s: (x * x + 1) ** s,
    "clamp": lambda x, s: x.clamp(-s, s),
    "lerp": lambda x, s: x.lerp(x.cos(), s),
    "where": lambda x, s: torch.where(x > s, x, s),
    "fill": lambda x, s: x.masked_fill(x > 0, s) + torch.full_like(x, s),
    "literal": lambda x, s: x * torch.tensor(s) + torch.tensor([s, 1, 2]),
    "half": lambda x, s: (x.bfloat16() * s).float(),
    "dropout": lambda x, s: F.dropout(x, s / 2),
    "leaky_relu": F.leaky_relu,
}


@each(OPS)
def test_a_number_that_varies_reaches_an_op_and_its_gradient(case):
    def step(x, n):
        # It passes through 0, 0.5 and 1 once the step replays.
        y = case(x.requires_grad_(), abs(n - 7) / 8 if n < 16 else n / 47)
        return y.detach(), torch.autograd.grad(y.sum(), x)

    assert_matches(lambda: step, calls=32)


@taped
def test_an_int_keeps_an_integer_tensor_integral():
    return lambda x, n: ((x * 9).long() * n + n, (x * 9).int() // (n + 1), x > n - 12)


@taped(calls=40)
def test_a_counter_as_an_index():
    table = torch.randn(4, 3)
    return lambda x, n: x + table[n % 4]


class CountingAdam(torch.optim.Optimizer):
    """Written as third-party optimizers are, with its count in a Python int."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "betas": (0.9, 0.99)})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            first, second = group["betas"]
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(step=0, mean=torch.zeros_like(p), square=torch.zeros_like(p))
                state["step"] += 1
                state["mean"].mul_(first).add_(p.grad, alpha=1 - first)
                state["square"].mul_(second).addcmul_(p.grad, p.grad, value=1 - second)
                size = group["lr"] * math.sqrt(1 - second ** state["step"])
                size /= 1 - first ** state["step"]
                p.addcdiv_(state["mean"], state["square"].sqrt().add_(1e-8), value=-size)


@pytest.mark.parametrize("kind", [CountingAdam, torch.optim.Adafactor])
def test_an_optimizer_that_computes_with_its_count_in_python(kind):
    def scenario():
        model, optimizer, backward = learner(kind)
        step = lambda x: (backward(x), optimizer.step())  # noqa: E731
        return step, model.state_dict, lambda: optimizer.state_dict()["state"]

    assert_matches(scenario)


@taped
def test_batch_norm_with_a_cumulative_average():
    norm = nn.BatchNorm1d(3, momentum=None)
    return lambda x: norm(x).detach(), norm.state_dict


@taped
def test_an_average_of_weights_whose_decay_warms_up():
    model, optimizer, backward = learner()
    average = torch.zeros(2, 3)

    def step(x, n):
        backward(x)
        nn.utils.clip_grad_norm_(model.parameters(), 1 / (n + 1))
        optimizer.step()
        decay = min(0.999, (1 + n) / (10 + n))
        average.mul_(decay).add_(model.weight.detach(), alpha=1 - decay)

    return step, lambda: average


def warm_up_then_cosine(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, 1, 7),
        lr_scheduler.CosineAnnealingLR(optimizer, 50),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [7])


SCHEDULERS = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 50),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=50),
    "warm-up": lambda o: lr_scheduler.LambdaLR(o, lambda n: min((n + 1) / 10, 10 / (n + 1))),
    "steps": lambda o: lr_scheduler.StepLR(o, 3, 0.9),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [9, 14]),
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.95),
    "polynomial": lambda o: lr_scheduler.PolynomialLR(o, 50, 2),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 4),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    "sequential": warm_up_then_cosine,
}


@each(SCHEDULERS)
@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_steps_before_or_after_the_optimizer(case, comes_first):
    def scenario():
        model, optimizer, backward = learner()
        scheduler = case(optimizer)

        def step(x):
            backward(x)
            for part in (scheduler, optimizer) if comes_first else (optimizer, scheduler):
                part.step()
            return scheduler.get_last_lr()

        return step, model.state_dict, lambda: (scheduler.last_epoch, scheduler.get_last_lr())

    assert_matches(scenario, calls=40)


@taped(calls=80)
def test_a_scheduler_that_watches_the_loss():
    model, optimizer, backward = learner()
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=2)

    def step(x):
        loss = backward(x)
        optimizer.step()
        scheduler.step(loss)

    return step, model.state_dict, scheduler.state_dict


@taped(backend="cpu")
def test_a_rate_that_the_step_sets_by_hand():
    model, optimizer, backward = learner(torch.optim.AdamW)

    def step(x, n):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * min(1.0, n / 10) * 0.99**n
        backward(x)
        optimizer.step()

    return step, model.state_dict
