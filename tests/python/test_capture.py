"""What the recorder and the tensor guards must get right: memory, modes and generators."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import CALLS, error_of, leaf, twins

import stoker


@twins
def test_writes_through_views_of_an_input(compile):
    def f(x):
        x[1:, ::2].mul_(2)
        x.t()[0].add_(x[0, :4])
        x.diagonal().zero_()
        return x.sum(0)

    f = compile(f)
    for _ in CALLS:
        yield f(x := torch.randn(4, 6)), x, x._version


@twins
def test_strided_input_keeps_its_gaps(compile):
    f = compile(lambda x: x.neg_().sum())
    for i in CALLS:
        whole = torch.randn(6, 8)
        yield f(whole[i % 2 :: 2, 1:5]), whole


@twins
def test_batches_cut_from_one_tensor_share_a_program(compile):
    data = torch.randn(100, 3)
    f = compile(lambda x, y: x * y)
    for i in range(8):
        yield f(data[i : i + 4], data[90 - 5 * i : 94 - 5 * i])


@twins
def test_overlap_moves_between_calls(compile):
    def f(a, b):
        a.mul_(3)
        return a + b

    f = compile(f)
    for shift in [0, 1, 2, 4] * 4:
        whole = torch.arange(8.0)
        yield f(whole[:4], whole[shift : shift + 4]), whole


@twins
def test_one_leaf_passed_twice(compile):
    f = compile(lambda a, b: (a * b.sin()).sum().backward())
    for i in range(12):
        a = leaf(3)
        b = a if i > 5 else leaf(3)
        f(a, b)
        yield a.grad, b.grad


@twins
def test_as_strided_reaches_outside_its_input(compile):
    f = compile(lambda x: x.as_strided((3,), (2,), 1) + 1)
    for start in [2, 2, 2, 2, 4, 4, 4, 4]:
        yield f(torch.arange(10.0)[start : start + 2])


@twins
def test_results_alias_each_other_and_inputs(compile):
    def f(x):
        y = x + 1
        return y, y[1], y.t(), y, x, x[0], y.detach()

    f = compile(f)
    for _ in CALLS:
        y, row, flipped, twin, same, first, detached = f(x := torch.randn(2, 3))
        row.zero_()
        first.fill_(7)
        yield y, flipped, detached, x, twin is y, same is x, row._base is y, y._version


@twins
def test_dtype_views_and_literals(compile):
    def f(x):
        bits = x.view(torch.int32) & 0x7FFFFFFF
        x[0] = 2.5
        return bits.view(torch.float32) * torch.tensor([1.0, 2.0, 3.0]), torch.tensor(4).add_(1)

    f = compile(f)
    for _ in CALLS:
        yield f(x := torch.randn(3)), x


@twins
def test_out_arguments_and_resizing(compile):
    def f(x, into):
        grown = torch.empty(0)
        torch.add(x, 1, out=grown)
        torch.mul(grown, 2, out=into)
        return grown.resize_(8)[:4].clone(), torch.empty(0, 3).sum(0)

    f = compile(f)
    for _ in CALLS:
        yield f(torch.randn(4), into := torch.empty(4)), into


@twins
def test_updates_through_data(compile):
    layer = nn.Linear(3, 2)

    def step(x):
        layer(x).square().sum().backward()
        layer.weight.data -= 0.1 * layer.weight.grad.data
        layer.bias.data = layer.bias.data - 0.1 * layer.bias.grad
        layer.weight.grad = None
        layer.bias.grad.zero_()

    step = compile(step)
    for _ in CALLS:
        step(torch.randn(4, 3))
        yield layer.weight, layer.bias, layer.weight.grad, layer.bias.grad


@twins
def test_parameter_storage_swapped_between_calls(compile):
    layer = nn.Linear(3, 3)
    f = compile(lambda x: layer(x).detach())
    for _ in CALLS:
        layer.weight.data = torch.randn(3, 3)
        yield f(torch.ones(3))


@twins
def test_kept_gradients_are_not_overwritten(compile):
    layer = nn.Linear(3, 3)

    def step(x):
        layer.zero_grad()
        layer(x).square().sum().backward()

    step = compile(step)
    kept = []
    for _ in CALLS:
        step(torch.randn(3))
        kept += [layer.weight.grad, layer.bias.grad[:2]]
    yield kept


@twins
def test_input_made_to_require_grad(compile):
    def f(x):
        x.requires_grad_()
        inner = x.detach().mul(2).requires_grad_()
        (x.sin() * inner).sum().backward()
        return inner

    f = compile(f)
    for _ in CALLS:
        inner = f(x := torch.randn(3))
        yield x, x.grad, inner, inner.grad


@twins
def test_returned_loss_cannot_go_backward_again(compile):
    weight = leaf(3)

    def step(x):
        loss = (weight * x).sin().sum()
        loss.backward()
        return loss

    step = compile(step)
    for _ in CALLS:
        yield (loss := step(torch.randn(3))), error_of(loss.backward), weight.grad


@twins
def test_mutation_invalidates_a_saved_tensor(compile):
    f = compile(lambda x: x.add_(1).sum())
    for _ in CALLS:
        loss = (leaf(3) * (x := torch.randn(3))).sum()
        f(x)
        yield error_of(loss.backward)


@twins
def test_modes_pick_their_own_program(compile):
    layer = nn.Linear(4, 4)
    f = compile(lambda x: (layer(x).detach() > 100, layer(x).dtype, torch.ones(1)))
    for mode in [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")] * 4:
        with mode():
            result = f(torch.randn(2, 4))
        yield result, result[0].is_inference()


@twins
def test_both_sides_of_a_branch_replay(compile):
    f = compile(lambda x: x.add_(1).exp() if x.sum() > 0 else x.sub_(1).abs())
    for sign in [1, -1] * 5:
        yield f(x := sign * torch.rand(3)), x


@twins
def test_data_dependent_shape_is_checked(compile):
    f = compile(lambda x: x[x > 0].sum() / len(x[x > 0]))
    for count in [2, 2, 2, 2, 3, 2]:
        yield f(torch.arange(5.0) + count - 4)


@twins
def test_failed_check_restores_the_generator(compile):
    table = torch.arange(4.0)
    f = compile(lambda index: torch.rand(2) + table[index] + torch.randperm(2))
    for i in CALLS:
        yield error_of(lambda i=i: f(torch.tensor([1, 9 if i == 4 else 2]))), torch.rand(())


@twins
def test_own_generator_and_rewinding(compile):
    generator = torch.Generator().manual_seed(5)

    def f(x):
        with torch.random.fork_rng():
            first = torch.rand(3)
        return x + first, torch.rand(3), torch.randn(3, generator=generator)

    f = compile(f)
    for _ in CALLS:
        yield f(torch.zeros(3)), torch.rand(1, generator=generator)


@twins
def test_gradients_of_complex_products_and_transforms(compile):
    x, weight = leaf(3, 8), torch.randn(5, dtype=torch.cfloat, requires_grad=True)

    def step(angles):
        x.grad = weight.grad = None
        turns = torch.polar(torch.ones(4), angles)
        turned = torch.view_as_real(torch.view_as_complex(x.view(3, 4, 2)) * turns).flatten(1)
        spectrum = torch.fft.rfft(turned).conj() * weight
        (torch.fft.irfft(spectrum).square().mean() + spectrum.conj().imag.mean()).backward()

    step = compile(step)
    for _ in CALLS:
        yield step(torch.randn(4)), x.grad, weight.grad


@twins(replays=False)
def test_a_lazily_conjugated_argument_runs_eagerly(compile):
    f = compile(lambda z: z + 1)
    for i in range(8):
        z = torch.randn(3, dtype=torch.cfloat)
        yield f(z.conj() if i < 7 else z)


@twins
def test_forward_mode_derivatives(compile):
    net = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))

    def step(x):
        net.zero_grad()
        _, slope = torch.func.jvp(net, (x,), (torch.ones_like(x),))
        curvature = torch.func.vmap(torch.func.hessian(net))(x)
        (slope.square().mean() + curvature.square().mean()).backward()

    step = compile(step)
    for _ in CALLS:
        yield step(torch.randn(4, 2)), net[0].weight.grad


@twins
def test_reentrant_checkpoint_in_a_step(compile):
    layer = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh())

    def step(x):
        layer.zero_grad()
        checkpoint(layer, x.requires_grad_(), use_reentrant=True).sum().backward()

    step = compile(step)
    for _ in CALLS:
        step(torch.randn(3, 4))
        yield layer[0].weight.grad, torch.rand(())


@twins(replays=False)
def test_backward_into_an_earlier_graph_runs_eagerly(compile):
    weight = leaf(3)
    f = compile(lambda y: y.square().sum().backward())
    for i in CALLS:
        f(weight * i)
        yield weight.grad


@twins(replays=False)
def test_sparse_blocks_run_eagerly(compile):
    f = compile(lambda x: x.to_sparse_bsr((2, 2)).values())
    for _ in CALLS:
        yield f(torch.rand(4, 4))


@twins(replays=False)
def test_caught_error_runs_eagerly(compile):
    def f(x):
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return x * 0

    f = compile(f)
    for i in CALLS:
        yield f(torch.eye(2) * (1 if i > 3 else -1))


@twins(replays=False)
def test_reshaping_an_input_in_place_runs_eagerly(compile):
    f = compile(lambda x: x.t_() * 2)
    for _ in CALLS:
        yield f(x := torch.randn(2, 3)), x


def test_a_number_that_varies_is_named_with_its_line():
    def f(x):
        return x.histc(x.abs().mul(1e4).long().sum().item() + 1)

    f = stoker.compile(f, fullgraph=True)
    with pytest.raises(stoker.Unsupported, match=r"reads a value.*test_capture.py:\d+.*defer"):
        for _ in range(10):
            f(torch.randn(3))


def test_recording_resumes_after_a_warm_up():
    f = stoker.compile(lambda x, digits: x.round(decimals=digits))
    with pytest.warns(UserWarning, match="different number"):
        for i in range(100):
            assert f(torch.tensor(0.5), min(i, 20)) == (0.5 if i else 0)
    assert f.stats().replays > 0


def test_endless_new_values_of_a_pinned_size_stop_the_recordings():
    f = stoker.compile(lambda x: torch.fft.rfft(x).abs())
    with pytest.warns(
        UserWarning, match=r"fft_rfft pins size 0 of tensor argument 0 \(test_capture"
    ):
        for size in range(1, 200):
            f(torch.ones(size))
    assert f.stats().eager_calls > 0


def test_explain_gives_the_old_and_the_new_value():
    f = stoker.compile(lambda x: x + 1)
    for size in [3, 3, 3, 5]:
        f(torch.ones(size))
    assert "sizes changed from [3] to [5]" in f.explain()


def test_check_passes_a_step_whose_gradients_cancel(monkeypatch):
    monkeypatch.setenv("STOKER_CHECK", "1")
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 1))
    optimizer = torch.optim.Adam(model.parameters())

    @stoker.compile(fullgraph=True)
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for _ in range(8):
        step(torch.randn(16, 5))
    assert step.stats().replays > 0


@twins
def test_deterministic_mode_fills_what_is_left_empty(compile):
    def f(x):
        partly = torch.empty(4)
        partly[:2] = x[:2]
        grown = x.clone().resize_(5)
        return (
            partly,
            grown,
            torch.empty(2, dtype=torch.int16),
            torch.empty_like(x, dtype=torch.bool),
            torch.empty_strided((2, 2), (1, 3)) + 1,
            torch.empty_permuted((2, 3), (1, 0)),
            x.new_empty(2, dtype=torch.bfloat16),
            x.new_empty_strided((2,), (1,), dtype=torch.complex64).isnan(),
            torch.tensor([0.0, 2.0]) + torch.tensor([0.0, 0.0]),
        )

    f = compile(f)
    torch.use_deterministic_algorithms(True)
    try:
        for fills in [False] * 4 + [True] * 4:
            torch.utils.deterministic.fill_uninitialized_memory = fills
            results = f(torch.randn(3))
            yield results if fills else results[-1]
    finally:
        torch.utils.deterministic.fill_uninitialized_memory = True
        torch.use_deterministic_algorithms(False)


@twins
def test_a_shape_that_a_tensor_holds_is_checked(compile):
    f = compile(lambda x, shape: torch._reshape_from_tensor(x * 2, shape))
    for shape in [[2, 3]] * 4 + [[3, 2]]:
        yield f(torch.randn(6), torch.tensor(shape))


@twins
def test_a_custom_function_may_mark_a_tensor_dirty_without_gradients(compile):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.mul_(2))
            return x

    f = compile(lambda x: Doubled.apply(Doubled.apply(x + 1)).t_() + 1)
    for _ in CALLS:
        yield f(torch.randn(2, 3))


@twins
def test_a_foreach_op_sees_its_own_earlier_writes(compile):
    def f(a, b):
        torch._foreach_mul_([a, a[:2]], 2.0)
        torch._foreach_add_([a, b], [b, a])

    f = compile(f)
    for _ in range(5):
        a, b = torch.randn(3), torch.randn(3)
        yield f(a, b), a, b


@twins(replays=False)
def test_an_op_that_writes_one_tensor_twice_runs_eagerly(compile):
    unscale = torch._amp_foreach_non_finite_check_and_unscale_
    f = compile(lambda a: unscale([a, a], torch.zeros(1), torch.full((1,), 0.5)))
    for _ in range(5):
        yield f(a := torch.randn(3)), a


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
@pytest.mark.parametrize("is_argument", [False, True])
def test_named_tensors_run_eagerly(is_argument):
    x = torch.ones(2, names=("row",)) if is_argument else torch.ones(2)
    f = stoker.compile(lambda x: x * 2 if is_argument else x.refine_names("row") * 2)
    with pytest.warns(stoker.EagerWarning):
        assert [f(x).names for _ in range(4)] == [("row",)] * 4
    assert f.stats().replays == 0
