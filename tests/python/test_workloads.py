"""The benchmark's workloads, through a real replay, under PyTorch's own accuracy rule."""

import copy

import pytest
import torch
import workloads
from kinks import Kinks

import stoker


def whole_step(workload):
    return stoker.compile(workload.step, fullgraph=True)


def step_around(workload, loss_of, backward=torch.Tensor.backward):
    def step(*batch):
        workload.optimizer.zero_grad()
        loss = loss_of(*batch)
        backward(loss)
        workload.update()
        return loss.detach()

    return step


def compiled_loss(workload):
    return step_around(workload, stoker.compile(workload.loss, fullgraph=True))


def dynamo_backend(workload):
    torch.compiler.reset()
    loss = torch.compile(workload.loss, backend="stoker")
    return step_around(workload, loss)


def compiled_backward(workload):
    def backward(loss):
        with stoker.compiled_autograd():
            loss.backward()

    return step_around(workload, workload.loss, backward)


def outcome(workload, step, batch):
    """The loss, generator, gradients, parameters and buffers after one step, by name."""
    torch.manual_seed(1)
    found = {"loss": step(*batch), "generator": torch.get_rng_state()}
    found |= workload.model.state_dict()
    for name, parameter in workload.model.named_parameters():
        if parameter.grad is not None:
            found[f"{name}.grad"] = parameter.grad
    return {name: tensor.clone() for name, tensor in found.items()}


def eager_outcome(workload, start, batch, dtype):
    workload.model.to(dtype).load_state_dict(start[0])
    workload.optimizer.load_state_dict(copy.deepcopy(start[1]))
    batch = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in batch]
    return outcome(workload, workload.step, batch)


def error(tensor, exact):
    return (tensor.double() - exact).square().mean().sqrt()


def cases():
    for name in workloads.WORKLOADS:
        yield pytest.param(name, whole_step)
        for route in (compiled_loss, dynamo_backend, compiled_backward):
            yield pytest.param(name, route, marks=[] if name == "ppo" else [pytest.mark.slow])


def replayed_outcome(workload, step, reruns=0):
    """The state before a replayed step, its batch, and its outcome."""
    for _ in range(5):
        batch = workload.batch()
        start = copy.deepcopy((workload.model.state_dict(), workload.optimizer.state_dict()))
        before = stoker.stats()
        actual = outcome(workload, step, batch)
        after = stoker.stats()
        misses = (after.recordings - before.recordings, after.eager_calls - before.eager_calls)
        if after.replays > before.replays and misses == (0, reruns):
            return start, batch, actual
    pytest.fail("no step was replayed")


@pytest.mark.parametrize(("name", "route"), list(cases()))
def test_replay_is_as_accurate_as_eager(name, route, monkeypatch):
    """One step, with each float32 run set against the float64 run that takes its branches. The
    values that decide the branches are held to the rule too."""
    kinks = Kinks(monkeypatch)
    workload, twin = (kinks.watch(workloads.build(name)) for _ in range(2))
    # Dynamo breaks the graph at pinn's two passes with `create_graph`, which only reruns serve.
    reruns = 2 if (name, route) == ("pinn", dynamo_backend) else 0
    start, batch, actual = replayed_outcome(workload, route(workload), reruns)
    ours = kinks.seen

    def run(dtype, guide=None):
        kinks.guide = guide
        return eager_outcome(twin, start, batch, dtype) | dict(enumerate(kinks.seen))

    actual |= enumerate(ours)
    eager = run(torch.float32)
    eagers = kinks.seen
    assert actual.keys() == eager.keys()
    far = [key for key in eager if not actual[key].allclose(eager[key], rtol=1e-4, atol=1e-6)]
    if far:
        our_exact, eager_exact = run(torch.float64, ours), run(torch.float64, eagers)
        ratios = {k: error(actual[k], our_exact[k]) / error(eager[k], eager_exact[k]) for k in far}
        assert not {
            k: r for k, r in ratios.items() if not r <= (3 if eager[k].numel() < 1000 else 2)
        }


@pytest.mark.parametrize("name", ["resnet18", "mobilenet"])
def test_in_float64_a_deep_relu_network_agrees_in_every_tensor(name):
    workload, twin = workloads.build(name), workloads.build(name)
    workload.model.double()
    pixels, labels = workload.batch()
    workload.batch = lambda: (pixels[:4].double(), labels[:4])
    start, batch, actual = replayed_outcome(workload, whole_step(workload))
    expected = eager_outcome(twin, start, batch, torch.float64)
    torch.testing.assert_close(actual, expected)
