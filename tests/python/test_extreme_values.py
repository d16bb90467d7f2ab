"""Kernels on masks, outliers, infinities and sums that overflow, where shortcuts would show."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from replaying import replay_of, replayed, warmed

import stoker

PIXELS = list(itertools.product((8, 9), repeat=2))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_gradients(function):
    """Takes the result's gradient last, and gives the result and the gradients of all the rest."""

    def step(*tensors):
        inputs = [x.detach().requires_grad_() for x in tensors[:-1]]
        result = function(*inputs)
        return result.detach(), *torch.autograd.grad(result, inputs, tensors[-1])

    return step


convolve = with_gradients(lambda x, weight: F.conv2d(x, weight, padding=1))


def operands(dtype=torch.float32):
    """An image, a weight and a gradient, of sizes for which Winograd's method pays."""
    shapes = (4, 32, 16, 16), (48, 32, 3, 3), (4, 48, 16, 16)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def replayer(function, *examples):
    step = stoker.compile(function, fullgraph=True)
    warmed(step, *examples)

    def replay(*args):
        with replayed(step):
            return step(*args)

    return replay


def changed(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def causal_mask():
    mask = torch.ones(3, 3)
    mask[1, 1:] = mask[2] = 0
    return mask


def assert_as_accurate_as_a_direct_sum(actual, tensors):
    """Each element may be off by some roundings of the terms that belong to it, and no more."""
    exact = convolve(*(x.double() for x in tensors))
    terms = convolve(*(x.double().abs() for x in tensors))
    for found, wanted, size in zip(actual, exact, terms, strict=True):
        assert ((found - wanted).abs() <= 2e-6 * size).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_mask_that_arrives_after_compiling_hides_the_future(dtype):
    x, weight, gradient = operands(dtype)
    step = replayer(lambda x, mask, g: convolve(x, weight * mask, g), x, torch.ones(3, 3), gradient)
    output, x_gradient, _ = step(x, causal_mask(), gradient)
    for row, column in PIXELS:
        pixel, place = (..., row, column), 16 * row + column
        seen = step(changed(x, pixel, 1e4), causal_mask(), changed(gradient, pixel, 1e4))
        assert torch.equal(
            seen[0].flatten(2)[..., : place + 1], output.flatten(2)[..., : place + 1]
        )
        assert torch.equal(seen[1].flatten(2)[..., place:], x_gradient.flatten(2)[..., place:])


def test_a_single_zero_weight_hides_its_input():
    x, weight, gradient = operands()
    weight[47, 31, 2, 2] = 0
    step = replayer(convolve, x, weight, gradient)
    before = step(x, weight, gradient)[0]
    for row, column in PIXELS:
        after = step(changed(x, (..., 31, row, column), 7.0), weight, gradient)[0]
        assert torch.equal(after[:, 47, row - 1, column - 1], before[:, 47, row - 1, column - 1])


def test_the_weights_gradient_ignores_pixels_that_the_loss_does_not_read():
    x, weight, gradient = operands()
    gradient[:, :, 9:] = 0
    step = replayer(convolve, x, weight, gradient)
    before = step(x, weight, gradient)[2]
    after = step(changed(x, (..., 9, 5), 7.0), weight, gradient)[2]
    assert torch.equal(after[:, :, :2], before[:, :, :2])


@pytest.mark.parametrize("value", [1e6, math.inf, math.nan])
def test_a_pixel_changes_no_bit_outside_its_window(value):
    x, weight, gradient = operands()
    step = replayer(convolve, x, weight, gradient)
    before = step(x, weight, gradient)
    for row, column in [(0, 0), *PIXELS]:
        pixel = 1, 3, row, column
        tensors = changed(x, pixel, value), weight, changed(gradient, pixel, value)
        window = 1, ..., slice(max(row - 1, 0), row + 2), slice(max(column - 1, 0), column + 2)
        results = zip(step(*tensors)[:2], before, convolve(*tensors), strict=False)
        for after, wanted, eager in results:
            assert torch.equal(changed(after, window, 0), changed(wanted, window, 0))
            torch.testing.assert_close(
                after[window], eager[window], equal_nan=True, rtol=1e-4, atol=1e-3
            )


def test_an_outlier_spoils_no_sum_in_which_it_has_little_weight():
    x, weight, gradient = operands()
    step = replayer(convolve, x, weight, gradient)
    faint = changed(weight, (slice(5), ..., 2, 2), 1e-9)
    corner_only = changed(changed(x, (slice(None), 3), 0), (..., 3, 0, 0), 1.0)
    for tensors in [
        (x, weight, gradient),
        (changed(x, (..., 8, 9), 1e7), faint, gradient),
        (changed(x, (0, 3, 0, 0), 1e7), weight, gradient),
        (corner_only, weight, gradient),
        (x.relu(), changed(weight, (5, 3, 1, 1), 1e7), gradient),
        (x.relu(), weight, changed(gradient, (0, 3, 8, 9), 1e7)),
        (x.sign() * 2e38, weight * 1e-9, gradient * 1e-9),
    ]:
        assert_as_accurate_as_a_direct_sum(step(*tensors), tensors)


def test_a_nan_query_leaves_the_gradients_of_later_values_finite():
    attend = with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True))
    tensors = [torch.randn(1, 1, 8, 4) for _ in range(4)]
    tensors[0][0, 0, 2] = math.nan
    torch.testing.assert_close(replay_of(attend, *tensors)[3], attend(*tensors)[3], equal_nan=True)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: F.layer_norm(x, (7,)), torch.float32),
        (lambda x: F.layer_norm(x, (7,)), torch.float64),
        (lambda x: F.group_norm(x[:, None], 1), torch.float32),
        (lambda x: F.instance_norm(x[None]), torch.float32),
        (lambda x: x.std(1), torch.float64),
    ],
)
def test_equal_elements_do_not_deviate_from_their_mean(function, dtype):
    x = (torch.randn(64, 1, dtype=dtype) * 1e6).repeat(1, 7)
    assert replay_of(function, x).count_nonzero() == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_batch_norm_does_not_round_its_sums_to_half_floats(dtype):
    normalize = with_gradients(lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True))
    x, gradient = (torch.randn(2, 4, 2, 40, 40) + 20).to(dtype)
    tensors = x, torch.ones(2), torch.zeros(2), gradient
    exact = normalize(*(tensor.double() for tensor in tensors))
    output, _, _, bias_gradient = replay_of(normalize, *tensors)
    torch.testing.assert_close(output, exact[0].to(dtype))
    torch.testing.assert_close(bias_gradient, exact[3].float())


@pytest.mark.parametrize("size", [(3, 3), (3, 6)])
def test_interpolation_spreads_no_nan_along_an_axis_that_keeps_its_size(size):
    resize = with_gradients(lambda x: F.interpolate(x, size, mode="bilinear"))
    tensors = [changed(torch.randn(1, 1, *s), (..., 1, 1), math.nan) for s in ((3, 3), size)]
    torch.testing.assert_close(replay_of(resize, *tensors), resize(*tensors), equal_nan=True)
