"""Optimizers and schedulers that a step, or somebody else, changes or patches."""

import functools
import importlib
import operator
import types
import warnings

import pytest
import torch
from replaying import compiled
from torch import optim
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

import stoker

RATES = [0.1] * 4 + [0.001] * 4 + [0.1, 0.001, 0.1, 0.001]


class Problem:
    def __init__(self, kind=optim.SGD, listed=lambda p, q: [p, q], **options):
        self.p = torch.tensor([1.0, -2.0], dtype=torch.float64, requires_grad=True)
        self.q = torch.tensor([0.5], dtype=torch.float64, requires_grad=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*duplicate parameters")
            self.optimizer = kind(listed(self.p, self.q), **{"lr": 0.1, **options})
        self.group = self.optimizer.param_groups[0]

    def backward(self):
        self.optimizer.zero_grad()
        loss = (self.p * self.q).sin().sum()
        loss.backward()
        return loss.detach()

    def descend(self):
        loss = self.backward()
        self.optimizer.step()
        return loss

    def snapshot(self):
        tensors = [self.p, self.q, self.p.grad, *self.optimizer.state.get(self.p, {}).values()]
        return [tensor.detach().clone() for tensor in tensors], float(self.group["lr"])


def compare(scenario, eager_because=None):
    """`scenario(compile)` yields what it sees. It must replay, or else warn as given."""
    steps = []

    def compile_(function):
        steps.append(compiled(function, fullgraph=eager_because is None))
        return steps[-1]

    expected = list(scenario(lambda function: function))
    if eager_because is None:
        actual = list(scenario(compile_))
        assert steps[0].stats().replays > 0, steps[0].explain()
    else:
        with pytest.warns(stoker.EagerWarning, match=eager_because):
            actual = list(scenario(compile_))
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-9)
    return steps[0]


def set_before(key, make=lambda rate: rate):
    def body(problem, rate):
        problem.group[key] = make(rate)
        problem.descend()

    return body


def set_after(problem, rate):
    problem.descend()
    problem.group["lr"] = rate


def set_for_each_update(problem, rate):
    problem.descend()
    for factor in 1, 3:
        problem.group["lr"] = rate * factor
        problem.descend()


def set_and_restore(problem, rate):
    problem.group.update(lr=rate)
    problem.descend()
    problem.group.update(lr=0.1)


def set_in_the_closure(problem, rate):
    def closure():
        problem.group["lr"] = rate
        return problem.backward()

    problem.optimizer.step(closure)


def set_one_beta(problem, rate):
    problem.group["betas"][0] = rate
    problem.descend()


SETTERS = {
    "rate": set_before("lr"),
    "tensor rate": set_before("lr", torch.tensor),
    "decay": set_before("weight_decay", lambda rate: rate if rate > 0.01 else 0),
    "betas": set_before("betas", lambda rate: (rate, 0.9)),
    "flag": set_before("maximize", lambda rate: rate > 0.01),
    "after": set_after,
    "for each update": set_for_each_update,
    "and restored": set_and_restore,
    "in the closure": set_in_the_closure,
    "one beta": set_one_beta,
}


@pytest.mark.parametrize("name", SETTERS)
def test_a_setting_that_the_step_sets_takes_effect_in_order(name):
    def scenario(compile_):
        problem = Problem(optim.Adam)
        problem.group["betas"] = [0.8, 0.9]
        step = compile_(functools.partial(SETTERS[name], problem))
        for rate in RATES:
            step(rate)
            yield problem.snapshot()

    compare(scenario)


def test_a_rate_that_the_step_reads_from_a_tensor():
    def scenario(compile_):
        problem = Problem()
        step = compile_(lambda rate: set_before("lr")(problem, rate.item()))
        for rate in RATES:
            step(torch.tensor(rate))
            yield problem.snapshot()

    compare(scenario)


def test_a_rate_set_in_whichever_group_is_passed():
    def scenario(compile_):
        problem, other = Problem(), Problem()

        @compile_
        def step(group):
            group["lr"] = 0.01
            problem.descend()

        for target in [other] * 4 + [problem] * 4 + [other] * 2:
            problem.group["lr"] = 0.1
            step(target.group)
            yield problem.snapshot()

    compare(scenario)


def test_a_group_that_the_step_replaces():
    def scenario(compile_):
        problem = Problem()
        groups = problem.optimizer.param_groups

        @compile_
        def step():
            groups[0] = {**problem.group, "lr": 0.01}
            problem.descend()

        for _ in range(6):
            step()
            groups[0]["lr"] = 0.5
            yield problem.snapshot()

    compare(scenario, r"optimizer\.param_groups was replaced")


def test_parameters_that_the_step_lists_for_one_update():
    def scenario(compile_):
        problem = Problem()
        chosen = [problem.p]

        @compile_
        def step():
            problem.backward()
            everything, problem.group["params"] = problem.group["params"], chosen
            problem.optimizer.step()
            problem.group["params"] = everything

        for number in range(8):
            chosen[:] = [problem.p if number < 5 else problem.q]
            step()
            yield problem.snapshot()

    compare(scenario, "has just changed")


def test_a_step_count_that_the_step_resets():
    def scenario(compile_):
        problem = Problem(optim.Adam)
        problem.descend()

        @compile_
        def step(keep):
            problem.optimizer.state[problem.q]["step"].mul_(keep)
            problem.descend()

        for number in range(8):
            step(torch.tensor(float(number != 5)))
            yield problem.snapshot()

    compare(scenario)


def descents(make, count=7):
    def scenario(compile_):
        problem = make()
        step = compile_(problem.descend)
        for _ in range(count):
            step()
            yield problem.snapshot()

    return scenario


@pytest.mark.parametrize(
    "kind", [optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Adamax, optim.NAdam]
)
def test_keys_that_an_optimizer_ignores(kind):
    def make():
        problem = Problem(kind, weight_decay=0.5)
        for key in "decoupled_weight_decay", "amsgrad", "nesterov", "centered", "momentum":
            problem.group.setdefault(key, True)
        return problem

    compare(descents(make))


@pytest.mark.parametrize(
    ("kind", "options", "eager_because"),
    [
        (optim.SGD, {"momentum": 0.9}, None),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.5}, None),
        (optim.NAdam, {}, None),
        (optim.Adam, {"foreach": True}, "listed twice"),
        (optim.Adam, {"fused": True}, "listed twice"),
    ],
)
def test_a_parameter_that_is_listed_twice(kind, options, eager_because):
    make = functools.partial(Problem, kind, lambda p, q: [p, q, p], weight_decay=0.1, **options)
    compare(descents(make), eager_because)


def test_nesterovs_foreach_kernel_leaves_its_sum_in_the_gradient():
    compare(descents(lambda: Problem(momentum=0.9, nesterov=True, foreach=True)))


def patched_at(call, owner, name, patch, make):
    def scenario(compile_):
        problem = make()
        step = compile_(problem.descend)
        with pytest.MonkeyPatch.context() as monkeypatch:
            for number in range(9):
                if number == call:
                    monkeypatch.setattr(owner, name, patch(getattr(owner, name)))
                step()
                yield problem.snapshot()

    return scenario


def clipping(kernel):
    @functools.wraps(kernel)
    def patched(parameters, *args, **kwargs):
        kernel(parameters, *args, **kwargs)
        for parameter in parameters:
            parameter.clamp_(-0.4, 0.4)

    return patched


@pytest.mark.parametrize("call", [0, 5])
@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        (optim.SGD, "sgd", {}),
        (optim.SGD, "_single_tensor_sgd", {}),
        (optim.AdamW, "adam", {}),
        (optim.Adam, "_fused_adam", {"fused": True}),
        (optim.RMSprop, "_multi_tensor_rmsprop", {"foreach": True}),
    ],
)
def test_a_patched_kernel_is_called(kind, name, options, call):
    module = importlib.import_module(f"torch.optim.{name.rpartition('_')[2]}")
    scenario = patched_at(call, module, name, clipping, lambda: Problem(kind, **options))
    step = compare(scenario, f"a patched `{module.__name__}.{name}`")
    assert (step.stats().replays > 0) == (call > 0)


def test_a_method_that_is_patched_after_compiling():
    def skipping_the_first(init_group):
        return lambda self, group, *lists: init_group(
            self, {**group, "params": group["params"][1:]}, *lists
        )

    compare(patched_at(5, optim.SGD, "_init_group", skipping_the_first, Problem))


@pytest.mark.parametrize("call", [0, 5])
def test_a_torch_that_computes_something_else_is_caught(call):
    """Its kernels are torch's own, so only the comparison with the rule can tell."""
    adam = importlib.import_module("torch.optim.adam")
    counting_from_two = lambda stock: lambda step: stock(step) + 1  # noqa: E731
    scenario = patched_at(call, adam, "_get_value", counting_from_two, lambda: Problem(optim.Adam))
    compare(scenario, "Adam with a torch whose own step leaves another parameter")


def test_the_check_of_a_rule_leaves_no_trace(monkeypatch):
    # Another function in the module makes the check run again.
    adamax = importlib.import_module("torch.optim.adamax")
    steps_read = []

    def get_value(step):
        steps_read.append(step.item())
        return step.item()

    monkeypatch.setattr(adamax, "_get_value", get_value)
    problem, hooked, generator = Problem(optim.Adamax), [], torch.get_rng_state()
    step = compiled(problem.descend)
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: stoker.defer(hooked.append, optimizer)
    ):
        for _ in range(4):
            step()
    assert steps_read == [1, 2, 3, 4, 5, 6, 7]
    assert hooked == [problem.optimizer] * 4 and step.stats().replays == 2
    assert torch.equal(torch.get_rng_state(), generator)
    assert problem.optimizer.state[problem.p]["step"] == 4


@pytest.mark.parametrize("fused", [False, True])
def test_autograd_sees_an_update_only_if_it_sees_torchs(fused):
    def scenario(compile_):
        problem = Problem(optim.Adam, fused=fused)
        step = compile_(problem.descend)
        for _ in range(4):
            version = problem.p._version
            step()
            yield problem.p._version != version

    compare(scenario)


def test_a_missing_option_raises_before_the_update():
    problem = Problem()
    del problem.group["nesterov"]
    with pytest.raises(KeyError, match="nesterov"):
        compiled(problem.descend)()
    assert problem.q == 0.5


class Wrapper(optim.Optimizer):
    """As accelerate's."""

    param_groups = property(lambda self: self.inner.param_groups)

    def __init__(self, inner):
        self.inner = inner

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()


@pytest.mark.parametrize("updates", [1, 3])
def test_a_scheduler_of_a_wrapped_optimizer(updates):
    def scenario(compile_):
        problem = Problem()
        problem.optimizer = Wrapper(problem.optimizer)
        schedule = lr_scheduler.ExponentialLR(problem.optimizer, 0.7)

        @compile_
        def step():
            for update in range(updates):
                problem.descend()
                if update == 0:
                    schedule.step()

        for _ in range(7):
            step()
            yield problem.p.detach().clone()

    compare(scenario)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_that_the_closure_steps():
    def scenario(compile_):
        problem = Problem()
        schedule = lr_scheduler.ExponentialLR(problem.optimizer, 0.7)
        step = compile_(
            lambda: problem.optimizer.step(lambda: (problem.backward(), schedule.step()))
        )
        for _ in range(6):
            step()
            yield problem.snapshot()

    compare(scenario)


@pytest.mark.parametrize(
    "read",
    [
        lambda rates, loss: loss * 2,
        lambda rates, loss: rates.clone(),
        lambda rates, loss: loss * rates,
        lambda rates, loss: torch.cat([rates, rates]),
    ],
)
def test_a_scheduler_with_a_tensor_rate(read):
    def scenario(compile_):
        rates = torch.full((2,), 0.1, dtype=torch.float64)
        problem = Problem(lr=rates[1])
        schedule = lr_scheduler.ExponentialLR(problem.optimizer, 0.5)

        @compile_
        def step():
            loss = problem.descend()
            schedule.step()
            return read(rates, loss)

        for _ in range(6):
            yield step(), problem.snapshot()

    compare(scenario)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: setattr(state, "unrelated", state.count),
        lambda state: setattr(state, "count", state.count + 1),
        lambda state: operator.iadd(state.tensor, 1),
        lambda state: state.items.append(None),
    ],
)
def test_a_schedule_that_reads_what_the_step_changes_later(change):
    def scenario(compile_):
        state = types.SimpleNamespace(count=1, tensor=torch.zeros(()), items=[])
        problem = Problem()
        schedule = lr_scheduler.LambdaLR(
            problem.optimizer,
            lambda n: 1 / (n + state.count + float(state.tensor) + len(state.items)),
        )
        step = compile_(lambda: (problem.descend(), schedule.step(), change(state))[0])
        for _ in range(7):
            yield step(), problem.snapshot()

    compare(scenario)
