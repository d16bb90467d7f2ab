"""What a second process sees of the first one's cache."""

import json
import os
import subprocess
import sys

import pytest
import torch

import stoker

# Prints what each route computed. FACTOR stands for a number in a custom backward.
SCRIPT = """
import json
import torch, stoker

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * FACTOR

def loss(x):
    return Scaled.apply(x).sin().sum()

def whole(x):
    return torch.autograd.grad(loss(x), x)[0]

def under_compiled_autograd(x):
    value = loss(x)
    with stoker.compiled_autograd():
        return torch.autograd.grad(value, x)[0]

def across_a_break(x):
    value = loss(x)
    torch._dynamo.graph_break()
    return torch.autograd.grad(value, x)[0] + 0

forward = stoker.compile(loss, fullgraph=True)
routes = {
    "step": stoker.compile(whole, fullgraph=True),
    "forward": lambda x: torch.autograd.grad(forward(x), x)[0],
    "compiled autograd": under_compiled_autograd,
    "dynamo": torch.compile(across_a_break, backend="stoker"),
}
seen = {"gradients": {}}
for name, route in routes.items():
    for _ in range(5):
        replays = stoker.stats().replays
        gradient = route(torch.linspace(0, 1, 20).requires_grad_())
    assert stoker.stats().replays > replays, name
    seen["gradients"][name] = gradient.tolist()
seen["frames"] = [code().co_name for code in torch._dynamo.convert_frame.input_codes.seen]
seen["graph"] = routes["step"].graph("optimized")
seen["built"], seen["loaded"] = stoker.stats().kernels_built, stoker.stats().kernels_loaded
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A cold run, a warm one, and a warm one after the custom backward has been edited."""
    folder = tmp_path_factory.mktemp("processes")
    cache, script = folder / "cache", folder / "script.py"
    found = []
    for factor in ("2", "2", "3"):
        script.write_text(SCRIPT.replace("FACTOR", factor))
        environment = os.environ | {"STOKER_CACHE_DIR": str(cache)}
        run = subprocess.run(
            [sys.executable, script], env=environment, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stderr
        found.append(json.loads(run.stdout) | {"entries": sorted(os.listdir(cache))})
    return found


def test_a_second_process_compiles_nothing_and_gives_the_same_bits(runs):
    cold, warm, _ = runs
    assert cold["built"] > 0
    assert (warm["built"], warm["loaded"]) == (0, cold["built"])
    assert len(cold["entries"]) > cold["built"], "programs are cached beside the kernels"
    for part in ("entries", "gradients", "graph"):
        assert warm[part] == cold[part]


def test_dynamo_traces_the_same_frames_on_a_hit(runs):
    cold, warm, _ = runs
    assert "across_a_break" in cold["frames"]
    assert warm["frames"] == cold["frames"]


def test_an_edited_custom_backward_gives_the_new_gradient(runs):
    before, _, after = runs
    for route, gradient in before["gradients"].items():
        assert after["gradients"][route] == pytest.approx([1.5 * each for each in gradient])


@pytest.mark.parametrize("whole", [True, False], ids=["step", "forward"])
def test_a_warm_cache_serves_sizes_that_it_never_saw(whole, monkeypatch, tmp_path):
    def loss(x, weight):
        hidden = torch.nn.functional.layer_norm(x @ weight, (8,))
        return hidden[hidden[:, 0] > 0].softmax(1).square().mean()

    def gradients(folder, first_size):
        monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / folder))
        torch.manual_seed(0)
        weight = torch.randn(5, 8, requires_grad=True)
        forward = loss if whole else stoker.compile(loss, fullgraph=True)

        def step(x):
            return torch.autograd.grad(forward(x, weight), weight)[0]

        step = stoker.compile(step, fullgraph=True) if whole else step
        found = [step(torch.randn(first_size + 6 * i, 5)) for i in range(8)]
        assert (step if whole else forward).stats().replays > 0
        return torch.stack(found)

    gradients("shared", 21)
    entries = sorted(os.listdir(tmp_path / "shared"))
    assert entries
    warm = gradients("shared", 701)
    assert sorted(os.listdir(tmp_path / "shared")) == entries
    assert torch.equal(warm, gradients("cold", 701))
