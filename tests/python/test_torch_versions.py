"""What only some versions of torch have."""

import inspect

import pytest
import torch
from replaying import WARM, compiled, ones, same, warmed
from scenarios import Box, replays, setter

import stoker

CHECK_ON_SUMS = "disallow_implicit_grad_accumulation"


def needs(is_there):
    return pytest.mark.skipif(not is_there, reason="this torch does not have it")


def passes_in_a_scope(make_loss):
    """Returns the gradient of the last pass, which has to be a replay."""
    with stoker.compiled_autograd(backend="reference") as scope:
        for _ in range(WARM):
            leaf = ones().requires_grad_()
            make_loss(leaf).backward()
    assert scope.stats().replays > 0, scope.explain()
    return leaf.grad


@needs(hasattr(torch.autograd.graph, "node_creation_hook"))
@pytest.mark.filterwarnings("ignore::stoker.EagerWarning")
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_node_creation_hook_sees_every_node(is_inside):
    weight, names = ones().requires_grad_(), []

    def hooked():
        return torch.autograd.graph.node_creation_hook(lambda node: names.append(node.name()))

    def loss():
        return (weight * 2).sin().sum()

    def hooked_loss():
        with hooked():
            return loss()

    f = compiled(hooked_loss if is_inside else loss, fullgraph=False)
    if not is_inside:
        warmed(f)
    for _ in range(WARM):
        names.clear()
        if is_inside:
            f()
        else:
            with hooked():
                f()
        assert [name for name in names if "Backward" in name] == [
            "MulBackward0",
            "SinBackward0",
            "SumBackward0",
        ]


@needs(CHECK_ON_SUMS in inspect.signature(torch.autograd.backward).parameters)
def test_the_check_on_sums_holds_under_compiled_autograd():
    def used_twice(leaf):
        hidden = leaf * 2
        return (hidden.sin() + hidden.cos()).sum()

    passes_in_a_scope(used_twice)
    with stoker.compiled_autograd(), pytest.raises(RuntimeError, match="accumulat"):
        used_twice(ones().requires_grad_()).backward(**{CHECK_ON_SUMS: True})


class AddsInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, gradient):
        (buffer,) = ctx.input_grad_buffers
        if buffer is None:
            return gradient * 3
        buffer.add_(gradient, alpha=3)
        return None


@needs(hasattr(torch.autograd.function.FunctionCtx, "input_grad_buffers"))
@pytest.mark.parametrize("way", ["step", "forward", "compiled autograd"])
def test_a_backward_that_adds_to_the_engines_buffer(way):
    def loss(leaf):
        hidden = leaf * 2
        return (AddsInPlace.apply(hidden) + hidden * 5).sum()

    def step(leaf, loss=loss):
        return torch.autograd.grad(loss(leaf), leaf)[0]

    if way == "step":
        gradient = warmed(compiled(step), ones().requires_grad_())
    elif way == "forward":
        f = compiled(loss)
        gradient = [step(ones().requires_grad_(), f) for _ in range(WARM)][-1]
        assert f.stats().replays > 0, f.explain()
    else:
        gradient = passes_in_a_scope(loss)
    same(gradient, ones() * 16)


@replays
def test_a_function_that_is_decorated_inside_the_step():
    box = Box(scale=2)

    def step():
        @torch.no_grad()
        def scaled(x):
            return x * box.scale

        return scaled(ones())

    return step, setter(box, "scale", 3)


@replays
def test_a_function_whose_code_is_replaced_inside_the_step():
    box = Box(scale=2)

    def step():
        def scaled(x):
            return x * box.scale

        scaled.__code__ = scaled.__code__.replace(co_name="renamed")
        return scaled(ones())

    return step, setter(box, "scale", 3)
