"""The calls that descent serves behave as in eager, whatever the code around them does."""

import copy
import functools
import sys
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from descending import (
    STEPS,
    Net,
    batch,
    failure,
    make,
    matches_eager,
    obstruct,
    state,
    train,
    under,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import error_of

import stoker

WAYS = ("refused", "enable")
both = under(*WAYS)


def busy(x):
    return (x.sin() * x.cos() + x.tanh()).exp().log1p().sqrt() - x.sigmoid() / 2


def piecewise(model, optimizer):
    """A step that cannot be served whole, so that its forward and backward are served apart."""

    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        obstruct()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


@both
def test_every_kind_of_parameter(serve):
    def function(a, /, b, c=2.0, *rest, d, e=3.0, **others):
        return busy(a) + b * c + sum(rest) + d * e, list(others), others

    def captured(a, *, b):
        return (lambda: busy(a) + b)()

    @serve
    def step(x, phase):
        if phase == 0:
            return function(x, x, d=x), captured(x, b=x)
        if phase == 1:
            return function(x, x, 4.0, x, -x, d=x, e=5.0, z=x, a=1), captured(x, b=-x)
        return function(x, x, 4.0, x, -x, d=x, e=5.0, a=1, z=x), captured(b=x, a=-x)

    for n in range(3 * STEPS):
        yield step(torch.randn(3), n // STEPS)


@both
def test_a_callee_that_changes_its_keywords_and_defaults(serve):
    def function(x, scales=[2.0], **options):  # noqa: B006
        options["seen"] = options.pop("shift") + 1
        return busy(x) * scales[0], options

    step = serve(lambda x, options: function(x, **options))
    options = {"shift": 1}
    for n in range(3 * STEPS):
        if n == STEPS:
            function.__defaults__[0][0] = 3.0
        if n == 2 * STEPS:
            function.__defaults__ = ([5.0],)
        result, returned = step(torch.randn(3), options)
        yield result, returned, list(returned), list(options)
        returned.clear()


@both
def test_closures_that_share_their_code(serve):
    def scaled(scale):
        return lambda x: busy(x) * scale

    functions = [scaled(2.0), scaled(3.0), scaled(torch.tensor(4.0))]
    step = serve(lambda x: [function(x) for function in functions])
    for n in range(2 * STEPS):
        if n == STEPS:
            functions[0].__closure__[0].cell_contents = 7.0
        yield step(torch.randn(3))


@both
def test_a_fresh_closure_that_writes_to_its_cell(serve):

    @serve
    def step(x):
        total = x

        def add():
            nonlocal total
            total = total + busy(x)

        obstruct()
        add()
        return total

    for _ in range(STEPS):
        yield step(torch.randn(3))


@both
def test_the_same_code_with_other_globals(serve):
    code = compile("def f(x): return busy(x) * scale", "<cell>", "exec").co_consts[0]
    functions = [types.FunctionType(code, {"busy": busy, "scale": n}) for n in (2.0, 3.0)]
    step = serve(lambda function, x: function(x))
    for n in range(3 * STEPS):
        yield step(functions[n // STEPS % 2], torch.randn(3))


def patch_forward(model, _):
    model.last.forward = lambda x: F.linear(x, model.last.weight) * 2


def patch_class(model, _):
    type(model).forward = lambda self, x: self.last(self.first(x).sin())


def load_other(model, _, **options):
    model.load_state_dict(Net().state_dict(), **options)


def reload_optimizer(_, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["momentum_buffer"].zero_()
    optimizer.load_state_dict(saved)


def new_head(model, optimizer):
    model.last = nn.Linear(8, 2)
    optimizer.add_param_group({"params": model.last.parameters(), "lr": 0.01})


def rebind_data(model, _):
    model.first.weight.data = torch.randn(8, 4)


def add_accumulation_hook(model, _):
    def halve(bias):
        bias.grad.mul_(0.5)

    model.first.bias.register_post_accumulate_grad_hook(halve)


CHANGES = {
    "patched forward": patch_forward,
    "patched class": patch_class,
    "forward hook": lambda model, _: model.norm.register_forward_hook(lambda m, x, y: y * 2),
    "backward hook": lambda model, _: model.norm.register_full_backward_hook(
        lambda m, grads, _: (grads[0] * 2,)
    ),
    "tensor hook": lambda model, _: model.first.weight.register_hook(torch.neg),
    "accumulation hook": add_accumulation_hook,
    "eval": lambda model, _: model.eval(),
    "freezing": lambda model, _: model.first.requires_grad_(False),
    "loaded state": load_other,
    "assigned state": functools.partial(load_other, assign=True),
    "loaded optimizer": reload_optimizer,
    "learning rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.2),
    "new head": new_head,
    "rebound data": rebind_data,
    "weight norm": lambda model, _: nn.utils.parametrizations.weight_norm(model.last),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("way", WAYS)
def test_a_change_in_the_middle_of_a_run(way, change):
    def scenario(serve):
        model, optimizer = make(type("Patchable", (Net,), {})())
        step = serve(piecewise(model, optimizer))
        for n in range(28):
            if n == 16:
                replays.append(stoker.stats().replays - first)
                CHANGES[change](model, optimizer)
            yield step(*batch()), state(model)

    replays, first = [], stoker.stats().replays
    matches_eager(scenario, way)
    assert replays[-1] > 0


@both
def test_training_and_evaluation_in_turn(serve):
    model, optimizer = make(nn.Sequential(nn.BatchNorm1d(4), Net()))
    step = serve(piecewise(model, optimizer))
    evaluate = serve(torch.no_grad()(lambda x: model(x)))
    for _ in range(5):
        model.train()
        yield [step(*batch()) for _ in range(6)], state(model)
        model.eval()
        yield [evaluate(batch()[0]) for _ in range(3)]
        with torch.inference_mode():
            yield evaluate(batch()[0])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_checkpoints(way, reentrant):
    def scenario(serve):
        model, optimizer = make(nn.Sequential(nn.Linear(4, 4), Net()))

        def forward(x):
            return checkpoint(model[1], model[0](x), use_reentrant=reentrant)

        step = serve(piecewise(forward, optimizer))
        for _ in range(STEPS):
            yield step(*batch()), state(model)

    matches_eager(scenario, way)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_checkpoints_of_a_block_with_an_effect(way, reentrant):
    def scenario(serve):
        model, optimizer = make(nn.Sequential(nn.Linear(4, 4), Net()))
        log = []

        def block(x):
            obstruct()
            log.append(None)
            return model[1](x)

        def forward(x):
            return checkpoint(block, model[0](x), use_reentrant=reentrant)

        step = serve(piecewise(forward, optimizer))
        for _ in range(STEPS):
            yield step(*batch()), state(model), len(log)

    matches_eager(scenario, way)


@pytest.mark.parametrize("start", [0, 16])
@pytest.mark.parametrize("way", WAYS)
def test_double_backward(way, start):
    def scenario(serve):
        model, optimizer = make()

        @serve
        def step(x, is_penalized):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            obstruct()
            if is_penalized:
                [grad] = torch.autograd.grad(loss, x, create_graph=True)
                loss = loss + grad.square().sum()
            loss.backward()
            optimizer.step()

        for n in range(start + STEPS):
            x = batch()[0].requires_grad_()
            step(x, n >= start)
            yield x.grad, state(model)

    matches_eager(scenario, way)


@both
def test_retained_graphs(serve):
    model = Net()

    @serve
    def step(x):
        model.zero_grad()
        y = model(x)
        obstruct()
        y[:, 0].sum().backward(retain_graph=True)
        y[:, 1].square().sum().backward()
        return y

    for _ in range(STEPS):
        y = step(batch()[0])
        yield y, state(model)
    yield error_of(y.sum().backward)


@both
def test_an_actor_that_starts_to_learn_after_its_critic(serve):
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.critic, self.actor = Net(), Net()

        def forward(self, x):
            return self.critic(x), self.actor(x)

    agent = Agent()
    optimizers = [make(each)[1] for each in (agent.critic, agent.actor)]

    @serve
    def step(x, learners):
        obstruct()
        for y, optimizer in zip(agent(x), optimizers[:learners], strict=False):
            optimizer.zero_grad()
            y.square().mean().backward()
            optimizer.step()

    for n in range(2 * STEPS):
        step(batch()[0], 1 + n // STEPS)
        yield state(agent)


@both
def test_a_reused_input_and_a_rare_gradient_penalty(serve):
    model, optimizer = make()
    buffer = torch.zeros(6, 4)

    def forward(x):
        return model(x * 2).square().mean()

    @serve
    def step(is_penalized):
        obstruct()
        optimizer.zero_grad()
        loss = forward(buffer.normal_()) + forward(buffer.normal_())
        if is_penalized:
            [grad] = torch.autograd.grad(loss, model.first.weight, create_graph=True)
            loss = loss + grad.square().mean()
        loss.backward()
        optimizer.step()

    for n in range(STEPS):
        step(n == STEPS - 1)
        yield state(model)


@both
def test_a_callee_that_asks_whether_an_error_is_being_handled(serve):
    def retrying(x):
        return busy(x) * (2 if sys.exc_info()[0] else 1)

    @serve
    def step(x, fails):
        obstruct()
        try:
            if fails:
                raise MemoryError
        except MemoryError:
            return retrying(x), busy(x)
        return retrying(x), busy(x)

    for n in range(2 * STEPS):
        yield step(torch.randn(3), n > STEPS)


@both
def test_changes_in_place_between_forward_and_backward(serve):
    model = Net()
    forward = serve(lambda x: model(x))
    for n in range(2 * STEPS):
        x = batch()[0]
        y = forward(x)
        if n > STEPS:
            # Eager saves the input and the last weight, and neither a bias nor the result.
            (x, model.last.weight, model.last.bias)[n % 3].detach().mul_(0.9)
        model.zero_grad()
        error = error_of(y.mul_(2).square().sum().backward)
        yield error, error or state(model)


@both
def test_what_is_kept_of_an_inner_result(serve):
    class Keeping(Net):
        def forward(self, x):
            self.hidden = self.norm(self.first(x)).tanh()
            return self.last(self.drop(self.hidden))

    model = Keeping()
    forward = serve(lambda x: model(x))
    for n in range(2 * STEPS):
        y = forward(batch()[0])
        if n > STEPS:
            model.hidden.retain_grad()
        y.square().sum().backward()
        yield model.hidden.grad if n > STEPS else None, state(model)


@both
def test_a_gradient_with_respect_to_an_activation(serve):
    class Both(Net):
        def forward(self, x):
            hidden = self.norm(self.first(x)).tanh()
            return hidden, self.last(self.drop(hidden))

    model = Both()
    forward = serve(lambda x: model(x))
    for n in range(2 * STEPS):
        hidden, y = forward(batch()[0])
        yield torch.autograd.grad(y.square().sum(), hidden if n > STEPS else model.first.weight)


@both
def test_warnings_keep_their_lines(serve):
    def noisy(x):
        warnings.warn("from the caller", stacklevel=2)
        warnings.warn("from here", stacklevel=1)
        return busy(x).sum(), x[:1].var().isnan()

    log = []

    @serve
    def step(x):
        obstruct()
        log.append(None)
        if len(log) % 5:
            return noisy(x), busy(x)
        return noisy(-x), busy(x)

    for _ in range(2 * STEPS):
        yield step(torch.randn(3))


@both
def test_an_error_in_an_op_of_a_served_call(serve):
    def pick(x, rows):
        return busy(x).index_select(0, rows)

    step = serve(lambda *args: pick(*args))
    for _ in range(STEPS):
        yield step(torch.randn(3), torch.tensor([0, 2]))
    yield failure(step, torch.randn(3), torch.tensor([0, 9]))[:2]


@both
def test_an_error_in_the_backward_pass(serve):
    model, optimizer = make()
    limit = [100]

    def check(_):
        limit[0] -= 1
        if limit[0] < 0:
            raise ValueError("out of patience")

    model.first.weight.register_hook(check)
    step = serve(piecewise(model, optimizer))
    for _ in range(STEPS):
        yield step(*batch())
    limit[0] = 0
    yield failure(step, *batch())
    limit[0] = 100
    yield step(*batch()), state(model)


@both
def test_a_callee_that_looks_at_its_caller(serve):
    def peeking(x):
        return busy(x) * sys._getframe(1).f_locals["scale"]

    @serve
    def step(x, scale):
        obstruct()
        return peeking(x)

    for n in range(2 * STEPS):
        yield step(torch.randn(3), 1.0 + n // STEPS)


@both
def test_a_tensor_subclass(serve):
    class Logged(torch.Tensor):
        names = []

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is F.linear:
                cls.names.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    model, optimizer = make()
    step = serve(piecewise(model, optimizer))
    for n in range(2 * STEPS):
        x, y = batch()
        loss = step(x.as_subclass(Logged) if n >= STEPS else x, y)
        yield type(loss).__name__, loss.item(), len(Logged.names), state(model)


@both
def test_a_generator_of_tensors(serve):
    model, optimizer = make()

    def losses():
        while True:
            with torch.no_grad():
                x, y = batch()
            yield train(model, optimizer, x, y)

    stream = losses()
    step = serve(lambda: next(stream))
    for _ in range(STEPS):
        yield step(), state(model)


@both
def test_deep_recursion(serve):
    def descend(x, depth):
        return descend(x, depth - 1) if depth else busy(x)

    @serve
    def step(x, depth):
        obstruct()
        return descend(x, depth), busy(x)

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(60_000)
    try:
        for n in range(STEPS):
            yield step(torch.randn(3), 50_000 if n in (0, 20) else 2)
    finally:
        sys.setrecursionlimit(limit)
    yield failure(step, torch.randn(3), 50_000)[0]


@pytest.mark.parametrize("way", WAYS)
def test_a_disabled_function_and_all_that_it_calls_run_as_written(way):
    def scenario(serve):
        model, optimizer = make()
        step = serve(stoker.disable(lambda x, y: train(model, optimizer, x, y)))
        for _ in range(STEPS):
            yield step(*batch()), state(model)

    assert matches_eager(scenario, way, replays=False).counts.replays == 0


@pytest.mark.parametrize("way", ["compile", "enable"])
def test_the_calls_beside_a_disabled_function_are_served(way):
    def scenario(serve):
        class Partly(Net):
            @stoker.disable
            def forward(self, x):
                return busy(x)

        model, optimizer = make(nn.Sequential(Partly(), Net()))
        step = serve(lambda x, y: train(model, optimizer, x, y))
        for _ in range(STEPS):
            yield step(*batch()), state(model)

    explanation = matches_eager(scenario, way).explanation
    assert "stoker.disable" in explanation and "Partly" not in explanation.partition("Replayed:")[2]


@pytest.mark.parametrize("wrong", [(3,), (nn.ReLU(),), (Net,), (len, len)])
def test_disable_takes_one_function(wrong):
    with pytest.raises(TypeError, match="expected nothing, or one function"):
        stoker.disable(*wrong)


@both
def test_the_dense_part_of_a_model_with_a_sparse_embedding(serve):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), Net())
    step = serve(piecewise(model, torch.optim.SGD(model.parameters(), 0.05)))
    for _ in range(2 * STEPS):
        yield step(torch.randint(9, (6,)), batch()[1]), list(model.parameters())


@both
def test_callees_that_leave_a_mode_changed(serve):
    model = Net()

    def switch(x, is_enabled):
        torch.set_grad_enabled(is_enabled)
        return busy(x)

    @serve
    def step(x):
        obstruct()
        return switch(x, False), model(x), switch(x, True), model(x)

    for _ in range(STEPS):
        yield step(batch()[0])


@both
def test_results_that_are_or_view_the_arguments(serve):
    def function(x, options):
        return x, options, x.view(-1), busy(x)

    @serve
    def step(x, options):
        obstruct()
        same_x, same_options, view, result = function(x, options)
        view.add_(1)
        return same_x is x, same_options is options, view._base is x, x, result

    for _ in range(STEPS):
        yield step(torch.randn(2, 2), {"sizes": [1]})
