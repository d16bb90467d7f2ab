"""Replays draw eager's numbers, bit for bit, and leave the generator where eager does."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from replaying import replayed
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker

GENERATED = {
    "dropout": lambda x: F.dropout(x, 0.1),
    "native_dropout": lambda x: torch.native_dropout(x.float(), 0.3, True),
    "bernoulli": lambda x: torch.bernoulli(x, 0.7),
    "bernoulli_of_bools": lambda x: torch.empty_like(x, dtype=torch.bool).bernoulli_(0.5),
    "bernoulli_of_tensor": torch.bernoulli,
    "never_and_always": lambda x: (x.clone().bernoulli_(0), x.clone().bernoulli_(1)),
    "rand": lambda x: torch.rand(x.shape, dtype=x.dtype),
    "rand_like": torch.rand_like,
    "uniform": lambda x: torch.empty_like(x).uniform_(-3, 0.7),
    "randn": lambda x: torch.randn(x.shape, dtype=x.dtype),
    "normal": lambda x: torch.empty_like(x).normal_(0.3, 1.1),
    "normal_of_numbers": lambda x: torch.normal(-2.0, 0.1, x.shape, dtype=x.dtype),
}
OTHERS = {
    "normal_of_tensors": lambda x: (torch.normal(x, x), torch.normal(x, 2.0), torch.normal(1.0, x)),
    "native_dropout_of_any_dtype": lambda x: torch.native_dropout(x, 0.3, True),
    "randn_like": torch.randn_like,
    "part": lambda x: (y := x.clone(), y[..., ::2].normal_(), y[..., 1::2].bernoulli_(0.5))[0],
    "broadcast_p": lambda x: torch.empty_like(x).bernoulli_(x[..., :1]),
    "out": lambda x: torch.rand(x.shape, out=torch.empty_like(x)),
    "unused": lambda x: (torch.randn_like(x), F.dropout(x), x + 1)[2],
    "between_calls_of_aten": lambda x: (F.dropout(x), torch.randint(9, (3,)), torch.rand_like(x)),
    "spare_normal": lambda x: (torch.randn(3), F.dropout(x), torch.randn(3)),
}


def assert_draws_as_eager(function, x, **options):
    compiled = stoker.compile(function, fullgraph=True, **options)
    compiled(x), compiled(x)
    # A new seed, and places at the end of the twister's block and between the halves of a pair.
    for skipped in 0, 1, 623, 624:
        torch.manual_seed(skipped)
        torch.rand(skipped)
        start = torch.get_rng_state()
        with replayed(compiled):
            actual = compiled(x), torch.get_rng_state()
        torch.set_rng_state(start)
        expected = function(x), torch.get_rng_state()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    return compiled


def rounds_draws_of_float32(dtype):
    def draw(dtype):
        return torch.randn(16, dtype=dtype, generator=torch.Generator().manual_seed(0))

    return draw(dtype).equal(draw(torch.float32).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", GENERATED)
def test_common_distributions_need_no_call_of_aten(name, dtype):
    compiled = [
        assert_draws_as_eager(GENERATED[name], torch.rand(count, dtype=dtype))
        for count in (16, 77, 312, 1248, 5003)
    ]
    if name.startswith(("rand", "uniform", "normal")) and not rounds_draws_of_float32(dtype):
        pytest.skip("this torch draws half floats in their own precision, which is left to ATen")
    has_avx = "AVX" in torch.backends.cpu.get_cpu_capability()
    if name.startswith(("randn", "normal")) and not has_avx:
        pytest.skip("ATen's normal numbers come from libm here, and are left to it")
    assert [f.stats().aten_calls for f in compiled] == [0] * len(compiled)


@pytest.mark.parametrize("name", GENERATED | OTHERS)
def test_any_size_layout_and_dtype(name):
    x = torch.rand(5, 6, 7)
    for each in x, x.permute(2, 0, 1), x[:, ::2], x.double(), x.half(), x[0, 0, :1], x[:0]:
        assert_draws_as_eager((GENERATED | OTHERS)[name], each)


def test_other_backends_draw_the_same():
    def function(x):
        return F.dropout(x), torch.randn_like(x)

    assert_draws_as_eager(function, torch.rand(99), backend="reference")


def test_the_fast_option_draws_the_same():
    assert_draws_as_eager(F.dropout, torch.rand(99), rng="fast")


def test_millions_of_draws_in_which_rare_cases_come_up():
    def function(x):
        return torch.randn_like(x), torch.empty_like(x, dtype=torch.bfloat16).uniform_()

    assert_draws_as_eager(function, torch.empty(1 << 22))


def test_a_probability_counts_to_its_last_bit():
    torch.manual_seed(0)
    drawn = torch.rand(100, dtype=torch.float64)[40].item()
    for p, heads in (drawn, False), (drawn + 2.0**-53, True):
        f = stoker.compile(lambda p=p: torch.empty(100).bernoulli_(p), fullgraph=True)
        f(), f()
        torch.manual_seed(0)
        with replayed(f):
            assert f()[40] == heads


@pytest.mark.parametrize("bad", [torch.bernoulli, lambda x: torch.normal(x, x)])
def test_a_bad_parameter_raises_and_draws_as_in_eager(bad):
    compiled = assert_draws_as_eager(lambda x: bad(x * torch.rand(32)), torch.ones(32))
    states = []
    for function in compiled, lambda x: bad(x * torch.rand(32)):
        torch.manual_seed(0)
        with pytest.raises(RuntimeError, match=">= 0"):
            function(-torch.ones(32))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_draws_that_run_beside_other_stages(threads):
    own, weight = torch.Generator(), torch.eye(256)

    def function(x):
        own_numbers = []
        for layer in range(6):
            x = F.dropout(x @ weight, 0.1).t().contiguous().view(-1, 256)
            x = x + torch.randn(2048, 256) if layer % 2 else x + torch.randint(3, ())
            own_numbers.append(torch.rand(1000, generator=own))
        return x, own_numbers

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        compiled, seen = stoker.compile(function, fullgraph=True), []
        for each in *[compiled] * 5, function:
            torch.manual_seed(0), own.manual_seed(1)
            seen.append((each(torch.ones(2048, 256)), torch.get_rng_state(), own.get_state()))
    finally:
        torch.set_num_threads(before)
    assert compiled.stats().replays == 3
    torch.testing.assert_close(seen[:-1], seen[-1:] * 5, rtol=0, atol=0)


def test_a_forward_saves_its_mask_as_bits():
    f, sizes = stoker.compile(nn.Dropout(), fullgraph=True), []
    x = torch.ones(80_000, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        for _ in range(6):
            sizes.clear()
            (y := f(x)).backward(torch.ones_like(y))
    assert f.stats().replays > 0
    assert 10_000 <= sum(sizes) < 10_100


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_the_mask_of_a_compiled_block(reentrant):
    block = stoker.compile(nn.Dropout())
    f = stoker.compile(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    for _ in range(10):
        y = f(x := torch.ones(64, requires_grad=True))
        y.sum().backward()
        assert torch.equal(x.grad, y)
    assert f.stats().replays > 0


def test_a_seed_gives_one_draw_in_every_grad_mode():
    f = stoker.compile(torch.randn_like, fullgraph=True)
    for seed in range(4):
        draws = []
        for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
            torch.manual_seed(seed)
            with mode():
                draws.append(f(torch.empty(64)))
        torch.testing.assert_close(draws[1:], draws[:1] * 2, rtol=0, atol=0)
    assert f.stats().replays >= 6


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("generator", "losses"),
    [
        ("seeds", [0.45529, 0.334179, 0.356678, 0.406327, 0.37634, 0.371009]),
        ("seeds_and_state", [2.217049, 3.112316, 3.031358, 3.184414, 2.671754, 5.045494]),
        ("state", [1.78698, 2.934249, 1.823036, 2.65672, 2.564335, 7.007872]),
    ],
)
def test_a_version_1_file_draws_what_it_drew_in_its_release(generator, losses, backend, tmp_path):
    """The first two had rng="fast", the second also a `randint`. Never make them anew."""
    step = stoker.load(
        Path(__file__).parent / "fixtures" / f"version1_{generator}.stoker", backend=backend
    )
    x = torch.arange(30.0).sin().view(6, 5)
    for loss in losses:
        assert step(x).item() == pytest.approx(loss, 1e-5)
        step.save(tmp_path / "step")
        step = stoker.load(tmp_path / "step", backend=backend)


@pytest.mark.parametrize(
    ("setting", "aten_calls"), [("ATEN_CPU_CAPABILITY=default", True), ("STOKER_ISA=sse4", False)]
)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86-64's kernels")
def test_other_kernels_on_either_side(setting, aten_calls):
    """ATen's scalar kernel rounds normal numbers otherwise, so that those are left to it."""
    script = (
        "import torch, test_random as t\n"
        "f = lambda x: (t.F.dropout(x), torch.randn_like(x), x.clone().uniform_(-3, 0.7))\n"
        "t.assert_draws_as_eager(torch.randn_like, torch.zeros(50_000, dtype=torch.bfloat16))\n"
        "stats = t.assert_draws_as_eager(f, torch.rand(999)).stats()\n"
        f"assert (stats.aten_calls > 0) == {aten_calls}"
    )
    environment = os.environ | dict([setting.split("=")])
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, env=environment, check=True
    )
