"""Backward passes on autograd's thread for a device: compiled forwards, and compiled autograd."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker

from .observing import assert_same, observe
from .training import CALLS, adam, batch, like_eager, loss_of, network, without_waiting


def noisy_network(device):
    """The norm follows a curve, or the gradient of the last bias would be nothing but rounding."""
    norm = nn.BatchNorm1d(4, device=device)
    return network(device).insert(3, nn.Dropout(0.2)).extend([nn.Tanh(), norm])


def gradients_of(model):
    return [p.grad for p in model.parameters()]


@pytest.mark.parametrize("route", ["forward", "dynamo", "autograd", "forward_and_autograd"])
def test_no_pass_waits_for_the_device(device, route):
    model, x = noisy_network(device), batch(device)
    optimizer = adam(model)

    def forward(x):
        y = model(x).tanh()
        return (y, y.sum()) if route == "forward" else (y,)

    if route == "dynamo":
        torch.compiler.reset()
        forward = torch.compile(forward, backend="stoker")
    elif "forward" in route:
        forward = stoker.compile(forward, fullgraph=True)

    def step():
        optimizer.zero_grad()
        loss = sum(y.square().mean() for y in forward(x))
        scope = stoker.compiled_autograd if "autograd" in route else contextlib.nullcontext
        with scope():
            loss.backward()
        optimizer.step()

    for _ in CALLS:
        step()
    before = stoker.stats()
    with without_waiting(device):
        step()
    assert stoker.stats().recordings == before.recordings
    assert stoker.stats().replays == before.replays + (1 if route == "autograd" else 2)


@like_eager
def test_a_forward_with_results_on_both_devices(compile, device):
    model, head = noisy_network(device), nn.Linear(4, 2)

    def forward(x):
        y = model(x)
        return y, head(y.cpu()), y.tanh().sum()

    forward = compile(forward)
    for call in range(16):
        model.zero_grad()
        y, z, total = forward(batch(device))
        if call > 12:
            y.retain_grad()
        (y.square().mean() + z.sum().to(device) + total).backward()
        yield gradients_of(model), gradients_of(head), y.grad if call > 12 else None


@pytest.mark.parametrize("by_default", [False, True])
@like_eager
def test_a_rerun_draws_the_same_numbers(compile, device, by_default):
    model = noisy_network(device)
    place = {} if by_default else {"device": device}
    forward = compile(lambda x: model(x) * torch.rand(4, **place) * torch.rand((), device="cpu"))
    for call in range(16):
        x = batch(device).requires_grad_()
        with torch.device(device) if by_default else contextlib.nullcontext():
            y = forward(x)
        between = torch.rand(2, device=device)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=call > 9)
        yield between, slope, model.state_dict()
        if call > 9:
            yield torch.autograd.grad(slope.square().sum(), model[0].weight)


@pytest.mark.parametrize("size", [3, 3001])
@like_eager
def test_a_write_through_data_between_the_passes(compile, device, size):
    weight = torch.rand(size, device=device, requires_grad=True)
    forward = compile(lambda x: (x * weight.sin()).exp())
    for call in CALLS:
        x = torch.rand(size, device=device, requires_grad=True)
        y = forward(x)
        if call == 7:
            weight.data.copy_(weight.data.flip(0))
        elif call == 8:
            y.data.copy_(y.data.flip(0))
        elif call == 9:
            weight.data_ptr(), y.data_ptr()
        yield torch.autograd.grad(y.sum(), (x, weight))


def test_a_modified_input_gives_eagers_error(device):
    weight = torch.ones(3, device=device, requires_grad=True)
    forward = stoker.compile(lambda x: (x * weight).sum(), fullgraph=True)
    for _ in CALLS:
        forward(torch.ones(3, device=device)).backward()
    x = torch.ones(3, device=device)
    y = forward(x)
    assert y.grad_fn.name() == "StokerBackward"
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@like_eager
def test_a_lazy_clone_of_a_watched_input(compile, device):
    weight = torch.rand(8, device=device, requires_grad=True)
    forward = compile(lambda x: (x * weight).sin().sum())
    for _ in CALLS:
        x = torch.rand(8, device=device)
        y = forward(x)
        yield x._lazy_clone().add_(1), torch.autograd.grad(y, weight)


@pytest.mark.parametrize("wrap", ["checkpoint", "reentrant", "save_on_cpu"])
@like_eager
def test_a_forward_under_saved_tensor_hooks(compile, device, wrap):
    model = network(device).insert(3, nn.Dropout(0.2))
    forward = compile(model.forward)
    for _ in CALLS:
        model.zero_grad()
        x = batch(device).requires_grad_()
        if wrap == "save_on_cpu":
            with torch.autograd.graph.save_on_cpu():
                y = forward(x)
        else:
            y = checkpoint(forward, x, use_reentrant=wrap == "reentrant")
        F.dropout(y, 0.1).square().mean().backward()
        yield x.grad, gradients_of(model)


@like_eager
def test_a_custom_backward_is_guarded(compile, device):
    settings = {"scale": 2.0}

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * settings["scale"]

    forward = compile(Scaled.apply)
    for call in range(16):
        x = batch(device).requires_grad_()
        y = forward(x)
        settings["scale"] = 2.0 if call < 10 else 3.0
        yield torch.autograd.grad(y.sum(), x)


@like_eager
def test_a_rerun_sees_what_the_callers_thread_did(compile, device):
    local = threading.local()
    local.power = 3
    forward = compile(lambda x: x.pow(getattr(local, "power", 1)).sum())
    for call in CALLS:
        x = batch(device).requires_grad_()
        yield torch.autograd.grad(forward(x), x, create_graph=call > 8)


@like_eager
def test_a_forward_on_another_stream(compile, device):
    model, side = network(device), torch.Stream(device)
    forward = compile(lambda x: (model(x).sum(), model[0](x).square().mean()))
    for _ in CALLS:
        x = batch(device)
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            loss = sum(forward(x))
        x.record_stream(side)
        yield torch.autograd.grad(loss, list(model.parameters()))


def compiled_passes(scenario, device, **options):
    expected = observe(scenario(contextlib.nullcontext()), device)
    scope = stoker.compiled_autograd(**options)
    assert_same(observe(scenario(scope), device), expected)
    return scope


def test_compiled_autograd_with_hooks_and_both_devices(device):
    def scenario(scope):
        model, head = noisy_network(device), nn.Linear(4, 1)
        threads = set()
        model[0].weight.register_hook(lambda _: threads.add(threading.get_ident()))
        for _ in CALLS:
            y = checkpoint(model, batch(device), use_reentrant=False)
            loss = head(y.cpu()).square().mean().to(device) + y.mean()
            with scope:
                loss.backward()
            yield gradients_of(model), gradients_of(head), threading.get_ident() in threads

    assert compiled_passes(scenario, device, fullgraph=True).stats().replays > 0


def test_compiled_autograd_tells_where_a_gradient_goes(device):
    def scenario(scope):
        for call in CALLS:
            number = torch.ones((), device=device if call % 2 else "cpu", requires_grad=True)
            loss = (batch(device) + number).sin().sum()
            with scope:
                gradient = torch.autograd.grad(loss, number)
            yield gradient

    assert compiled_passes(scenario, device, fullgraph=True).stats().replays > 0


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_compiled_autograd_leaves_other_streams_to_the_engine(device):
    def scenario(scope):
        model, side = network(device), torch.Stream(device)
        x = batch(device)
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            loss = loss_of(model, x)
        with scope:
            gradients = torch.autograd.grad(loss, list(model.parameters()))
        yield gradients

    assert "made on another stream" in compiled_passes(scenario, device).explain()


@pytest.mark.parametrize("deterministic", [False, True])
def test_numbers_that_change_reach_a_backward_program(device, deterministic, request):
    """An exact op stays a call of ATen, which reads its number on the host."""
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(deterministic)
    x = (torch.rand(40) + 0.5).to(device).requires_grad_()
    for step in range(12):
        number = 1.25 + step / 8
        loss = ((x * number).clamp(max=number) ** number).sum()
        (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
        with stoker.compiled_autograd(fullgraph=True) as scope:
            (actual,) = torch.autograd.grad(loss, x)
        torch.testing.assert_close(actual.cpu(), expected.cpu())
    assert (scope.stats().replays, scope.stats().recordings) == (1, 0), scope.explain()
