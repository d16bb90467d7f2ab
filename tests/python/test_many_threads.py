"""Plans for more threads than the machine has cores: their results, and how they divide work."""

import pytest
import torch
import torch.nn.functional as F
import workloads
from accuracy import assert_as_accurate_as_eager, replayed_outcome, whole_step
from kinks import Kinks

import stoker
from stoker import _C


@pytest.fixture
def threads():
    """Gives `torch.set_num_threads`, and undoes it."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["tabular", "gnn", "bert", "llama", "resnet18"])
def test_a_step_on_64_threads_is_as_accurate_as_eager(name, threads, monkeypatch):
    kinks = Kinks(monkeypatch)
    workload, twin = (kinks.watch(workloads.build(name)) for _ in range(2))
    step, usual = whole_step(workload), torch.get_num_threads()
    replayed_outcome(workload, step)
    threads(64)
    replay = replayed_outcome(workload, step)
    assert "on 64 threads" in step.explain(kernels=True)
    threads(usual)
    assert_as_accurate_as_eager(twin, kinks, kinks.seen, *replay)


@pytest.mark.parametrize("count", [8, 13, 64])
@pytest.mark.parametrize("used", [0, 1, 623])
def test_threads_that_jump_ahead_draw_eagers_numbers(count, used, threads):
    def draw(x):
        sizes = (700_001, 5, 31, 1_200_007, 64)
        masks = [F.dropout(x.expand(size), 0.3) for size in sizes]
        return *masks, torch.rand(900_003), F.dropout(x.expand(77), 0.5)

    def outcome(function):
        torch.manual_seed(5)
        torch.rand(used)
        return function(torch.ones(1)), torch.get_rng_state()

    expected = outcome(draw)
    compiled = stoker.compile(draw, fullgraph=True)
    outcome(compiled), outcome(compiled)
    threads(count)
    torch.testing.assert_close(outcome(compiled), expected, rtol=0, atol=0)
    assert compiled.stats().replays == 1
    regions = _C.trace_tasks(lambda: compiled(torch.ones(1)))
    assert any("draw" in stage and len(tasks) > count / 2 for stage, _, tasks in regions)


def test_few_heads_keep_many_threads_busy(threads):
    def attend(q, k):
        output = F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
        return output.detach(), torch.autograd.grad(output.square().sum(), (q, k))

    operands = [torch.randn(1, heads, 500, 16, requires_grad=True) for heads in (4, 2)]
    compiled = stoker.compile(attend, fullgraph=True)
    expected = compiled(*operands)
    compiled(*operands)
    threads(32)
    torch.testing.assert_close(compiled(*operands), expected, rtol=1e-4, atol=1e-4)
    assert compiled.stats().replays == 1
    regions = _C.trace_tasks(lambda: compiled(*operands))
    counts = [len(tasks) for stage, _, tasks in regions if "attend" in stage and tasks]
    assert counts and min(counts) >= 16
