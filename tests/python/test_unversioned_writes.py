"""Writes through `.data` and NumPy between a compiled forward and its backward pass."""

import numpy as np
import pytest
import torch
from replaying import compiled, replayed
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint
from twins import leaf, twins

import stoker

LONG = range(9)
# The last element is in no sample.
WRITES = {
    "data": lambda t, array: t.data.view(-1)[-1:].add_(1),
    "new array": lambda t, array: t.detach().numpy().reshape(-1)[-1:].fill(3),
    "old array": lambda t, array: np.add(array.reshape(-1)[-1:], 1, out=array.reshape(-1)[-1:]),
    "assignment": lambda t, array: setattr(t, "data", t.data + 1),
    "compiled": lambda t, array: compiled_write(t.data),
    "none": lambda t, array: t.data_ptr(),
}
compiled_write = compiled(lambda t: t.view(-1)[-1:].add_(1))


@pytest.mark.parametrize("size", [4, 70_000])
@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("target", ["scale", "bias"])
@pytest.mark.parametrize("write", WRITES)
def test_gradients_are_eagers(write, target, second_order, size):
    """Eager saves the scale, and so sees it change, but not the bias."""

    @twins(backend="reference")
    def scenario(compile):
        weights = {"scale": leaf(size), "bias": leaf(size)}
        array = weights[target].detach().numpy() if write == "old array" else None
        f = compile(lambda x: ((x * weights["scale"]).sin() + weights["bias"]).cos())
        for i in LONG:
            y = f(x := leaf(size))
            if i > 4:
                WRITES[write](weights[target], array)
            yield grad(y.sum(), [x, *weights.values()], create_graph=second_order and i > 4)
            yield weights

    scenario()


@pytest.mark.parametrize("engine", ["autograd", "compiled autograd"])
def test_weight_clipping_between_the_passes(engine):
    @twins
    def scenario(compile):
        model = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8), nn.GELU(), nn.Linear(8, 1))
        f = compile(model)
        for i in LONG:
            loss = f(torch.randn(4, 8)).square().sum()
            for parameter in model.parameters() if i > 4 else ():
                parameter.data.clamp_(-2 / i**2, 2 / i**2)
            if engine == "autograd" or f is model:
                loss.backward()
            else:
                with stoker.compiled_autograd(backend="reference"):
                    loss.backward()
            yield [parameter.grad for parameter in model.parameters()]

    scenario()


@pytest.mark.parametrize("second_order", [False, True])
def test_a_result_that_eager_saves(second_order):
    @twins(backend="reference")
    def scenario(compile):
        f = compile(lambda x: (x * 3).sigmoid())
        for i in LONG:
            y = f(x := leaf(1000))
            total = y.sum()
            if i > 4:
                y.data.clamp_(0.2, 0.8)
            del y
            yield grad(total, x, create_graph=second_order and i > 4)

    scenario()


def test_calls_from_before_and_after_a_write():
    @twins(backend="reference")
    def scenario(compile):
        bias = leaf(1000)
        f = compile(lambda x: (x + bias).sin().sum())
        for _ in range(5):
            f(leaf(1000)).backward()
        inputs, total = [leaf(1000) for _ in range(6)], 0
        for i, x in enumerate(inputs):
            total = total + f(x)
            bias.data[-1] += i % 2
        yield grad(total, inputs, create_graph=True)

    scenario()


def warm(f, *shape):
    for _ in range(4):
        f(leaf(*shape)).sum().backward()
    return f


def test_a_read_or_a_write_that_eager_does_not_see_costs_no_rerun():
    scale, bias = leaf(1000), leaf(1000)
    f = warm(compiled(lambda x: (x * scale + bias).tanh()), 1000)
    with replayed(f, times=2):
        y = f(leaf(1000))
        bias.data.add_(1)
        assert np.isfinite(scale.detach().numpy() + y.detach().numpy()).all()
        y.sum().backward()
    assert f.stats().eager_calls == 0


def test_a_storage_may_be_emptied_and_filled_again():
    @twins(backend="reference")
    def scenario(compile):
        weight = leaf(1000)
        f = compile(lambda x: (x * weight).sin().sum())
        for i in LONG:
            y, contents = f(x := leaf(1000)), weight.detach().clone()
            if i > 4:
                weight.untyped_storage().resize_(0)
                weight.untyped_storage().resize_(contents.nbytes)
                weight.data.copy_(contents)
            yield grad(y, x)

    scenario()


def test_a_large_array_that_has_changed_is_an_error():
    array = np.zeros(1_100_000, np.float32)
    teacher = torch.from_numpy(array)
    f = warm(compiled(lambda x: (x - teacher).sin()), len(array))
    y = f(x := leaf(len(array)))
    torch.testing.assert_close(grad(y.sum(), x, create_graph=True)[0], x.cos())
    y = f(x)
    array[-1] = 1
    with pytest.raises(RuntimeError, match=r"teacher.* has been modified"):
        grad(y.sum(), x, create_graph=True)


def test_a_large_array_that_is_hardly_read_is_not_hashed():
    table = torch.from_numpy(np.ones((1_000_000, 4), np.float32))
    f = warm(stoker.compile(lambda x: x * table[torch.arange(2)], backend="reference"), 4)
    assert f.stats().replays == 0 and f.stats().eager_calls > 0


def test_weights_in_a_mapped_file_are_not_hashed(tmp_path):
    torch.save(torch.ones(1_000_000, 4), tmp_path / "table")
    table = torch.load(tmp_path / "table", mmap=True)
    f = warm(compiled(lambda x: (x + table[torch.arange(2)]).sin()), 4)
    with replayed(f):
        y = f(x := leaf(4))
    table.data[1] = 5
    torch.testing.assert_close(grad(y.sum(), x, create_graph=True)[0], 2 * (x + 1).cos())


def test_an_input_that_is_updated_under_its_graphs_is_only_hashed():
    bias, other = leaf(5000), leaf(5000)
    f = warm(compiled(lambda x: (x + bias + other).sin()), 5000)
    kept = f(leaf(5000))
    bias.detach().add_(1)
    del kept
    y, expected = f(x := leaf(5000)), (x + bias + other).cos()
    other.data[-1] += 1
    torch.testing.assert_close(grad(y.sum(), x, create_graph=True)[0], expected)
    y = f(x)
    bias.data[-1] += 1
    with pytest.raises(RuntimeError, match=r"bias.* has been modified"):
        grad(y.sum(), x, create_graph=True)


def test_a_rerun_under_a_checkpoint_is_an_error():
    bias = leaf(1000)
    f = compiled(lambda x: (x + bias).sin())
    warm(lambda x: checkpoint(f, x, use_reentrant=False), 1000)
    y = checkpoint(f, x := leaf(1000), use_reentrant=False)
    bias.data[-1] += 1
    with pytest.raises(RuntimeError, match=r"bias.* has been modified"):
        grad(y.sum(), x, create_graph=True)


def test_a_lazy_clone_of_a_watched_input():
    @twins(backend="reference")
    def scenario(compile):
        bias = torch.randn(1000)
        f = compile(lambda x: (x + bias).sin().sum())
        for i in LONG:
            y = f(x := leaf(1000))
            clone = torch._lazy_clone(bias) if i > 4 else bias.clone()
            yield grad(y, x, create_graph=i > 6), clone.add_(1), bias

    scenario()
