"""Seeded slices of what `make conformance` runs in full, and the faults that it has found."""

import dataclasses
import pathlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from conformance import fuzz
from conformance.idioms import idiom_samples
from conformance.sizes import judge_sizes
from conformance.suites import Choice, calling
from conformance.trial import Sample, Status, Verdict, judge
from torch.nn.utils import rnn
from twins import CALLS, leaf, twins

import stoker

ROOT = pathlib.Path(__file__).parents[2]


def statuses_of(*options):
    # In another process, because importing the samples changes PyTorch's global settings.
    command = [sys.executable, "-m", "tests.conformance", *options]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    return [line.split()[0] for line in run.stdout.splitlines()]


def test_a_slice_of_pytorchs_samples_replays():
    statuses = statuses_of(
        "--only", "ops", "modules", "optimizers", "--every", "20", "--samples", "1"
    )
    assert statuses.count("generated") > statuses.count("aten") > statuses.count("eager")


def test_a_slice_of_the_sweep_replays_at_new_sizes():
    suites = ["sized-ops", "sized-modules", "sized-idioms"]
    statuses = statuses_of("--only", *suites, "--every", "20", "--samples", "1")
    assert statuses.count("generated") + statuses.count("aten") > 3 * statuses.count("pinned")


@pytest.mark.parametrize(
    "idiom",
    [
        "n m | F.pad(x.T, (0, -len(x) % 2))",
        "n m | x.max(), x.floor().add(x - x.detach()).min()",
        "n 5 | torch.randn_like(x), torch.randn_like(x, dtype=torch.bfloat16)",
        "b 3 n m | F.interpolate(x, scale_factor=1.5, mode='bilinear')",
        "b 2 3 3 4 | f(x.movedim(4, 1)) | nn.Conv3d(4, 2, 1)",
        "n | torch.searchsorted(x.sort()[0], 0.5)",
        "n b 3 | f(x) | nn.LSTM(3, 5)",
        "b n 4 | f(x) | nn.RMSNorm(4)",
    ],
)
def test_an_op_that_reads_its_sizes_replays_at_new_ones(idiom):
    [sample] = idiom_samples(idiom, Choice())
    verdict = judge_sizes(sample)
    assert verdict.status < Status.PINNED, verdict.detail


def test_the_sweep_names_what_pins_and_reports_what_is_wrong():
    [sample] = idiom_samples("n 2 | torch.kron(x, x)", Choice())
    assert judge_sizes(sample) == Verdict(Status.PINNED, "aten::kron")
    limits = iter([1000, 30])

    def build(copy_of):
        limit = next(limits, 1000)
        return calling(lambda x: x[:limit] + 1, (torch.ones(3),), {}, [], copy_of)

    assert judge_sizes(Sample("", build)).status == Status.WRONG


@pytest.mark.parametrize(("varying", "count"), [(False, 60), (True, 15)])
def test_random_programs_match_eager(varying, count):
    replayed = 0
    for seed in range(count):
        program = fuzz.generate(seed, varying)
        outcome = fuzz.run(program)
        assert outcome.fault is None, f"seed {seed}\n{program}"
        replayed += outcome.replays > 0
    assert replayed > count * 2 // 3


def test_shrinking_keeps_only_what_fails():
    program = dataclasses.replace(fuzz.generate(0), body=("v0 = x0 + 1", "v1 = x0.sin()", "v2 = 3"))
    small = fuzz.shrink(program, lambda each: "sin" in each.source())
    assert (small.body, small.calls) == (("v1 = x0.sin()",), ())


def verdict_on(function, *tensors):
    return judge(Sample("", lambda copy_of: calling(function, tensors, {}, [], copy_of)))


def test_a_wrong_result_is_reported():
    offsets = iter([0.0, 1.0])

    def build(copy_of):
        offset = next(offsets, 0.0)
        return calling(lambda x: x + offset, (torch.ones(3),), {}, [], copy_of)

    assert judge(Sample("", build)).status == Status.WRONG


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.as_strided_copy(x, (2, 2), (1, 2), 1),
        lambda x: torch.as_strided_scatter(x, x[:2] * 2, (2,), (1,), 1),
    ],
)
def test_ops_that_address_the_storage_around_their_operand(function):
    verdict = verdict_on(function, torch.arange(12.0)[2::3])
    assert verdict.status == Status.GENERATED, verdict.detail


def test_a_selection_that_was_empty_is_checked_again():
    step = stoker.compile(lambda x: x + len(x[x > 0]), fullgraph=True)
    for _ in range(4):
        step(-torch.ones(3))
    assert step.stats().replays > 0
    assert step(torch.ones(3)).tolist() == [4, 4, 4]


def test_recordings_that_differ_in_the_kind_of_a_node_are_told_apart():
    def step(x, y):
        results = [(2 - y.roll(1, 1))[:0], x]
        roots = [each.sum().float() for each in results if each.requires_grad]
        if torch.is_grad_enabled():
            sum(roots).backward()
        return [each.detach() for each in results]

    compiled = stoker.compile(step, fullgraph=True)
    for grad_mode in (True, False, False, False):
        x, y = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2).t().requires_grad_()
        with torch.set_grad_enabled(grad_mode):
            assert compiled(x, y)[1].equal(x)
    assert compiled.stats().replays > 0


def test_an_op_whose_out_form_computes_something_else():
    norm = torch.ops.aten._native_batch_norm_legit.no_stats
    x = torch.arange(12.0)[::2].view(1, 2, 3)
    verdict = verdict_on(lambda x: norm(x, None, None, True, 0.5, 1e-5), x)
    assert verdict.status == Status.ATEN, verdict.detail


# Composite ops that reach memory without the dispatcher. The recordings all see the same values.


@twins
def test_max_pool1d_without_gradients(compile):
    pool, x = compile(lambda x: F.max_pool1d(x, 2, 1, 1)), torch.randn(2, 5, 3).transpose(1, 2)
    yield [pool(x) for _ in CALLS], pool(-x)


@twins
def test_ctc_loss_takes_other_lengths(compile):
    def step(scores, targets, lengths):
        loss = F.ctc_loss(scores.log_softmax(2), targets, lengths + 3, lengths, zero_infinity=True)
        return loss.detach(), torch.autograd.grad(loss, scores)

    step, scores, targets = compile(step), leaf(6, 2, 4), torch.randint(1, 4, (2, 3))
    for lengths in [[3, 2]] * 4 + [[1, 3], [2, 2]]:
        yield step(scores, targets, torch.tensor(lengths))


@twins
def test_packed_sequences_of_other_lengths_and_the_same_shape(compile):
    layer, x = torch.nn.GRU(2, 3), leaf(4, 3, 2)

    def step(x, lengths):
        outputs, _ = rnn.pad_packed_sequence(layer(rnn.pack_padded_sequence(x, lengths))[0])
        return outputs.detach(), torch.autograd.grad(outputs.sum(), x)

    step = compile(step)
    for lengths in [[4, 2, 2]] * 4 + [[4, 3, 1]]:
        yield step(x, torch.tensor(lengths))


@twins
def test_tensor_split_at_other_positions(compile):
    split = compile(lambda x, at: [part.sum() for part in x.tensor_split(at)])
    for at in [[1, 3]] * 4 + [[2, 4]]:
        yield split(torch.arange(6.0), torch.tensor(at))
