"""Random layers, and those that reach the recorder as one op and are lowered as far as used."""

import copy
import pathlib
import subprocess
import sys

import pytest
import torch
from conformance import layers
from torch import nn
from torch.utils._pytree import tree_leaves
from twins import CALLS, assert_same, error_of, leaf, snapshot

import stoker


def run_random_layers(count, *options):
    command = [sys.executable, "-m", "tests.conformance.layers", "--count", str(count), *options]
    run = subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], capture_output=True)
    assert run.returncode == 0, (run.stdout + run.stderr).decode()
    assert f"{count} layers, 0 wrong" in run.stdout.decode()
    return run.stdout.decode()


def test_random_layers_of_each_kind_match_float64():
    run_random_layers(2 * len(layers.KINDS))


def test_random_layers_replay_at_new_sizes():
    assert "4 replayed at new sizes" in run_random_layers(4, "--varying")


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--varying",)])
def test_many_random_layers_match_float64(options):
    run_random_layers(1000, *options)


@pytest.mark.parametrize(("error", "passes"), [(1e-6, True), (1e-4, False), (torch.nan, False)])
def test_one_wrong_element_fails_a_random_layer(error, passes):
    truth = torch.linspace(-1, 1, 100_000, dtype=torch.float64)
    actual = truth.float()
    actual[77] += error
    fault = layers.tensor_fault([actual], [truth.float()], [truth])
    assert fault is None if passes else "at [77] in replay 0" in fault


def gradients(layer, call):
    def run(*inputs):
        results = tree_leaves(call(layer, *inputs))
        wanted = [x for x in (*inputs, *layer.parameters()) if x.requires_grad]
        loss = sum(result.sin().sum() for result in results)
        return [result.detach() for result in results], torch.autograd.grad(loss, wanted)

    return run


def replayed_like_eager(layer, make_inputs, call=lambda layer, *inputs: layer(*inputs)):
    """Returns how many ATen calls the replays made."""
    torch.manual_seed(0)
    step = stoker.compile(gradients(layer, call), fullgraph=True)
    eager = gradients(copy.deepcopy(layer), call)
    for _ in CALLS:
        inputs = make_inputs()
        assert_same(snapshot(step(*inputs)), snapshot(eager(*inputs)))
    assert step.stats().replays > 0
    return step.stats().aten_calls


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"num_layers": 2, "bidirectional": True, "batch_first": True}]
)
@pytest.mark.parametrize("used", [lambda all_: all_, lambda all_: all_[0], lambda all_: all_[1][1]])
def test_an_lstm_is_generated(options, used):
    layer = nn.LSTM(5, 7, **options)
    assert not replayed_like_eager(layer, lambda: [leaf(4, 3, 5)], lambda f, x: used(f(x)))


def test_an_lstm_gives_the_gradients_of_its_first_state():
    def inputs():
        return leaf(4, 3, 5), leaf(1, 3, 7), leaf(1, 3, 7)

    assert not replayed_like_eager(nn.LSTM(5, 7), inputs, lambda f, x, *state: f(x, state))


def test_an_lstm_runs_forward_once_in_a_step():
    step = stoker.compile(gradients(nn.LSTM(40, 48), lambda f, x: f(x)[0]), fullgraph=True)
    for _ in CALLS:
        step(leaf(3, 32, 40))
    assert step.stats().replays > 0
    assert step.explain(kernels=True).count("matmul [96,192,40]") == 1


@pytest.mark.parametrize("width", [7, 80])
def test_an_lstm_under_compiled_autograd(width):
    run, replays = gradients(nn.LSTM(5, width), lambda f, x: f(x)), stoker.stats().replays
    for _ in CALLS:
        x = leaf(4, 3, 5)
        with stoker.compiled_autograd():
            actual = run(x)
        assert_same(snapshot(actual), snapshot(run(x)))
    assert stoker.stats().replays > replays


def test_a_long_lstm_is_left_to_aten():
    assert replayed_like_eager(nn.LSTM(2, 3), lambda: [leaf(200, 1, 2)], lambda f, x: f(x)[1])


def test_an_lstm_under_a_compiled_forward():
    layer = nn.LSTM(5, 7)
    fast = stoker.compile(copy.deepcopy(layer), fullgraph=True)
    for _ in CALLS:
        x = leaf(4, 3, 5)
        assert_same(*(snapshot(gradients(f, lambda f, x: f(x))(x)) for f in (fast, layer)))
    assert fast.stats().replays > 0


def bags(*last):
    offsets = torch.cat([torch.zeros(1), torch.randint(10, (3,)).sort().values, torch.tensor(last)])
    return torch.randint(6, (9,)), offsets.long()


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"include_last_offset": True}])
def test_bags_of_embeddings_are_generated(mode, options):
    assert not replayed_like_eager(nn.EmbeddingBag(6, 5, mode=mode, **options), lambda: bags(9))


def test_bags_with_trained_weights_and_with_maxima():
    replayed_like_eager(nn.EmbeddingBag(6, 5, mode="sum"), lambda: (*bags(), leaf(9)))
    replayed_like_eager(nn.EmbeddingBag(6, 5, mode="max"), bags)


@pytest.mark.parametrize(
    ("index", "offsets"), [([0, 6], [0, 1]), ([0, 1], [1, 1]), ([0, 1], [0, 3])]
)
def test_bad_bags_raise_the_error_of_eager(index, offsets):
    layer = nn.EmbeddingBag(6, 5)
    fast = stoker.compile(gradients(layer, lambda f, *inputs: f(*inputs)))
    for _ in CALLS:
        fast(torch.tensor([0, 1]), torch.tensor([0, 1]))
    assert fast.stats().replays > 0
    bad = torch.tensor(index), torch.tensor(offsets)
    assert error_of(lambda: fast(*bad)) == error_of(lambda: layer(*bad)) is not None
