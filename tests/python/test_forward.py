"""Compiled forwards, with `backward` called outside them, and custom functions in them."""

import pytest
import torch
import torch.nn.functional as F
from descending import obstruct
from torch import nn
from torch.autograd import Function
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from twins import CALLS, error_of, leaf, twins

import stoker

LONG = range(10)


def block():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Dropout(0.3))


def grads(module):
    return [parameter.grad for parameter in module.parameters()]


@twins
def test_module_trains(compile):
    # A batch norm over five rows magnifies rounding, which float64 keeps out of sight.
    model = block().double()
    forward = compile(model)
    for _ in LONG:
        model.zero_grad()
        forward((x := leaf(5, 4)).double()).square().sum().backward()
        yield x.grad, model[0].weight.grad, model.state_dict()


def test_forward_and_backward_both_replay():
    f = stoker.compile(lambda x: x.sin().sum(), fullgraph=True)
    for _ in range(3):
        f(leaf(3)).backward()
    before = f.stats().replays
    loss = f(x := leaf(3))
    loss.backward()
    assert f.stats().replays == before + 2
    assert loss.grad_fn.next_functions[0][0].variable is x
    assert all("sin" in f.graph(stage) for stage in ["captured", "joint", "forward"])
    assert "cos" in f.graph("backward")


@twins
def test_cell_called_many_times_before_one_backward(compile):
    layer = nn.Linear(3, 3)
    cell = compile(lambda h: layer(h).tanh())
    for _ in range(3):
        layer.zero_grad()
        h = leaf(3)
        for _ in range(12):
            h = cell(h)
        h.sum().backward()
        yield grads(layer)


@twins
def test_inputs_that_depend_on_each_other_and_their_hooks(compile):
    f = compile(lambda a, b: (a * b).sum())
    for _ in CALLS:
        calls = []
        a = leaf(3)
        b = a.exp()
        b.register_hook(lambda grad, calls=calls: calls.append(grad))
        f(a, b).backward()
        yield a.grad, calls


@twins
def test_gradients_for_other_outputs_and_in_other_layouts(compile):
    f = compile(lambda x: (x.sin(), x.exp(), x.argmax()))
    losses = [
        lambda a, b: a.sum(),
        lambda a, b: (a * a).sum(),
        lambda a, b: (a + b).sum(),
        lambda a, b: b.t().contiguous().square().sum(),
    ]
    for loss in losses:
        for _ in range(4):
            a, b, index = f(x := leaf(2, 3))
            loss(a, b).backward()
            yield x.grad, index


@twins
def test_backward_arrives_after_calls_without_one(compile):
    model = block()
    forward = compile(model)
    for i in LONG:
        y = forward(torch.randn(5, 4))
        if i > 5:
            y.sum().backward()
        yield y, model[0].weight.grad, model.state_dict(), torch.rand(())


@twins
def test_gradient_penalty_on_every_step(compile):
    model = nn.Sequential(nn.Linear(3, 5), nn.Softplus(), nn.Dropout(0.2), nn.Linear(5, 1))
    critic = compile(model)
    for _ in LONG:
        model.zero_grad()
        score = critic(x := leaf(4, 3)).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        (score + slope.square().sum()).backward()
        yield x.grad, [grad.flatten() for grad in grads(model)]


@twins
def test_rerun_starts_from_the_buffers_of_its_own_call(compile):
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    forward = compile(lambda x: layer(x).tanh().sum())
    for i in LONG:
        first, second = forward(x := leaf(4)), forward(x * 2)
        yield torch.autograd.grad(first + second, x, create_graph=i > 7)[0].detach()
        yield layer.state_dict()


def test_a_rerun_undoes_an_update_that_eager_would_not_notice():
    f = stoker.compile(lambda x: (x * 2).sin().sum())
    for _ in range(3):
        f(leaf(3) + 1).backward()
    loss = f(y := (x := leaf(3)) + 1)
    assert f.stats().replays >= 3
    y.detach().zero_()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    torch.testing.assert_close(gradient, 2 * (2 * (x + 1)).cos())
    assert not y.any()


def test_a_rerun_raises_for_an_update_of_what_eager_saves():
    f = stoker.compile(lambda x: x.sin().sum())
    for _ in range(3):
        f(leaf(3) + 1).backward()
    loss = f(y := (x := leaf(3)) + 1)
    assert f.stats().replays >= 3
    y.detach().zero_()
    with pytest.raises(RuntimeError, match="needed for gradient computation has been modified"):
        torch.autograd.grad(loss, x, create_graph=True)


@twins
def test_derivatives_inside_the_forward(compile):
    model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))

    def loss(points):
        points = points.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        return slope.square().mean()

    loss = compile(loss)
    for _ in CALLS:
        model.zero_grad()
        loss(torch.rand(6, 2)).backward()
        yield grads(model)


@twins
def test_saved_output_modified_is_an_error_and_unsaved_is_not(compile):
    f = compile(lambda x: (x.exp(), x.sin()))
    for i in LONG:
        saved, unsaved = f(x := leaf(3))
        (saved if i == 8 else unsaved).mul_(2)
        yield error_of((saved + unsaved).sum().backward), x.grad


@twins
def test_outputs_that_are_views_may_be_modified(compile):
    def f(x):
        y = x * 2
        return y[0], y.t(), x[1]

    f = compile(f)
    for i in LONG:
        row, flipped, passed = f((x := leaf(2, 3)) + 1)
        if i > 6:
            row.mul_(3)
        (row.sum() + flipped.square().sum() + passed.sum()).backward()
        yield x.grad, flipped


@twins
def test_gradient_that_passes_through_is_not_stolen(compile):
    f = compile(lambda a, b: a + b)
    for _ in CALLS:
        a, b, given = leaf(3), leaf(3), torch.ones(3)
        f(a, b).backward(given)
        a.grad.zero_()
        yield b.grad, given


@twins
def test_autocast(compile):
    layer = nn.Linear(4, 4, bias=False)
    nn.init.constant_(layer.weight, 0.5)
    forward = compile(layer)
    for i in CALLS:
        layer.zero_grad()
        with torch.autocast("cpu"):
            y = forward(torch.full((2, 4), float(i))) + forward(torch.ones(2, 4))
        y.sum().backward()
        yield y, layer.weight.grad


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_checkpoints(reentrant, where):
    @twins
    def scenario(compile):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh())
        inner = compile(model) if where == "outside" else model

        def forward(x):
            for _ in range(3):
                x = checkpoint(lambda v: inner(v).sin(), x, use_reentrant=reentrant)
            return x.sum()

        outer = compile(forward) if where == "inside" else forward
        for _ in LONG:
            model.zero_grad()
            outer(x := leaf(3, 4)).backward()
            yield x.grad, grads(model), torch.rand(())

    scenario()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:stoker")
@pytest.mark.parametrize("replayable", [False, True])
def test_mask_is_the_same_when_a_checkpoint_repeats_it(reentrant, replayable):
    def f(x):
        if not replayable:
            obstruct()
        return checkpoint(lambda v: F.dropout(v, 0.5), x, use_reentrant=reentrant)

    f = stoker.compile(f)
    for _ in range(10):
        y = f(x := torch.ones(200, requires_grad=True))
        y.sum().backward()
        assert torch.equal(x.grad, y)
    assert (f.stats().replays > 0) == replayable


def saved_bytes(function, *arguments):
    sizes = []
    with saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t.clone(), lambda t: t):
        result = function(*arguments)
    return result, sum(sizes)


def test_budget_trades_saved_bytes_and_keeps_the_mask():
    weights = [torch.eye(64) for _ in range(4)]

    def f(x):
        for weight in weights:
            x = F.dropout(x @ weight, 0.5).square()
        return x

    totals = []
    for budget in [1.0, 0.0]:
        compiled = stoker.compile(f, memory_budget=budget, fullgraph=True)
        for _ in range(4):
            y, total = saved_bytes(compiled, x := torch.ones(256, 64, requires_grad=True))
            y.sum().backward()
            assert torch.equal(x.grad, 16 * y)
        assert compiled.stats().replays > 0
        totals.append(total)
    assert totals[1] < totals[0] < saved_bytes(f, x)[1]


def test_backward_outlives_its_function():
    f = stoker.compile(lambda x: x.sin().sum())
    for _ in range(3):
        f(leaf(3)).backward()
    loss = f(x := leaf(3))
    assert f.stats().replays > 0
    del f
    loss.backward()
    torch.testing.assert_close(x.grad, x.cos())


@twins
def test_function_with_every_option(compile):
    class Mixed(Function):
        @staticmethod
        def forward(x, options, layer, unused):
            return x * options["scale"][0] * layer.weight[0], x.sign(), x + 1, "label"

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(output[1])
            ctx.save_for_backward(inputs[0])
            ctx.scale = inputs[1]["scale"][0]

        @staticmethod
        def backward(ctx, first, _sign, second, _label):
            assert second is None
            return first * ctx.scale * ctx.saved_tensors[0], None, None, None

    layer = nn.Linear(3, 1).requires_grad_(False)
    f = compile(lambda x, y: Mixed.apply(x, {"scale": [2.0]}, layer, y))
    for _ in LONG:
        first, sign, _second, label = f(x := leaf(3), y := leaf(3))
        first.sum().backward()
        yield first, sign, label, x.grad, y.grad


@twins
def test_custom_backward_reads_a_value_that_changes(compile):
    settings = {"strength": 1.0}

    class Reverse(Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return -settings["strength"] * grad

    f = compile(lambda x: Reverse.apply(x).sin().sum())
    for i in range(18):
        loss = f(x := leaf(3))
        settings["strength"] = 1.0 + i // 6
        loss.backward()
        yield x.grad


@twins(replays=False)
def test_custom_backward_with_a_side_effect(compile):
    log = []

    class Logged(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            log.append(len(log))
            return grad * 2

    f = compile(lambda x: Logged.apply(x).sum())
    for _ in range(12):
        f(leaf(3)).backward()
    yield log


@torch.library.custom_op("stoker_test::cosine_into", mutates_args=["out"])
def cosine_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out.mul_(x.cos())


@torch.library.custom_op("stoker_test::sine", mutates_args=[])
def sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


def sine_backward(ctx, grad):
    (x,) = ctx.saved_tensors
    slope = torch.ones_like(x)
    cosine_into(x, slope)
    return grad * slope


sine.register_autograd(
    sine_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0])
)


def test_buffer_that_a_custom_op_fills_is_made_in_backward():
    f = stoker.compile(lambda x: sine(x).sum(), fullgraph=True)
    for _ in range(8):
        loss, total = saved_bytes(f, x := leaf(100))
        loss.backward()
        torch.testing.assert_close(x.grad, x.cos())
    assert f.stats().replays > 0
    assert total == x.nbytes
    assert "cosine_into" in f.graph("backward")
    assert "cosine_into" not in f.graph("forward")


host_calls = []


@torch.library.custom_op("stoker_test::on_the_host", mutates_args=[])
def on_the_host(x: torch.Tensor) -> torch.Tensor:
    host_calls.append(len(host_calls))
    return torch.from_numpy(x.detach().numpy() * 2)


on_the_host.register_autograd(lambda ctx, grad: on_the_host(grad))


@twins
def test_custom_op_may_do_anything_inside(compile):
    host_calls.clear()
    f = compile(lambda x: on_the_host(x.sin()).square().sum())
    for _ in LONG:
        f(x := leaf(3)).backward()
        yield x.grad, len(host_calls)
