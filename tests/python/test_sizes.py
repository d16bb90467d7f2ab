"""One program serves every size, and gives eager's answer at each."""

import concurrent.futures
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from twins import assert_same, describe, error_of, leaf

import stoker

# None of these is a constant of any model here.
LEARNING = (21, 33, 27, 39, 45, 29, 51)
UNSEEN = (23, 57, 19, 301)


@pytest.fixture(params=["reference", "auto"])
def backend(request):
    return request.param


def serves_every_size(scenario, backend="reference", sizes=UNSEEN):
    """`scenario` takes a `compile` function, and returns a function of a size."""
    compiled = []

    def compile_(function):
        compiled.append(stoker.compile(function, fullgraph=True, backend=backend))
        return compiled[-1]

    def observe(compile_):
        torch.manual_seed(0)
        call = scenario(compile_)
        seen = [snapshot(call(n)) for n in LEARNING]
        before = [function.stats() for function in compiled]
        seen += [snapshot(call(n)) for n in sizes]
        return seen, before

    expected, _ = observe(lambda function: function)
    actual, before = observe(compile_)
    assert_same(actual, expected)
    for function, earlier in zip(compiled, before, strict=True):
        stats = function.stats()
        assert stats.recordings == earlier.recordings, function.explain()
        assert stats.eager_calls == earlier.eager_calls, function.explain()
        assert stats.kernels_built == earlier.kernels_built
        assert stats.replays >= earlier.replays + len(sizes)
    return compiled[0]


def snapshot(values):
    return [describe(value) for value in torch.utils._pytree.tree_leaves(values)]


def training(make_model, loss_of, make_batch):
    def scenario(compile_):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.02)

        @compile_
        def step(*batch):
            optimizer.zero_grad()
            loss = loss_of(model, *batch)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return lambda n: (step(*make_batch(n)), model.state_dict())

    return scenario


def calling(function, make_arguments):
    def scenario(compile_):
        f = compile_(function)
        return lambda n: f(*make_arguments(n))

    return scenario


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def test_a_batch_of_any_size(backend):
    def batch(n):
        return torch.randn(n, 5), torch.randint(3, (n,))

    step = serves_every_size(
        training(mlp, lambda model, x, y: F.cross_entropy(model(x), y), batch), backend
    )
    assert "f32[s0,5], i64[s0]" in step.explain()


def test_derivatives_that_divide_by_a_size(backend):
    def loss(model, x):
        y = model(x)
        return y.mean() + y.var(0).sum() + y.std() + (y[1:] - y[:-1]).square().mean(0).sum()

    serves_every_size(training(mlp, loss, lambda n: (torch.randn(n, 5),)), backend)


def test_nodes_and_edges(backend):
    def loss(model, x, edges):
        received = torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]])
        return model(x + received).square().mean()

    def batch(n):
        return torch.randn(n, 5), torch.randint(n, (2, 3 * n + n % 7 + 1))

    serves_every_size(training(mlp, loss, batch), backend)


def test_height_and_width(backend):
    def model():
        return nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(4, 4, 3, stride=2),
            nn.AdaptiveAvgPool2d(1),
        )

    def batch(n):
        return (torch.randn(2, 3, n + 20, 2 * n + 31),)

    serves_every_size(
        training(model, lambda net, x: net(x).square().sum(), batch), backend, (23, 58, 20)
    )


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_attention_between_two_sequences(backend, dropout):
    def loss(model, target, memory):
        query, key = (model(x).unflatten(2, (2, 4)).transpose(1, 2) for x in (target, memory))
        mixed = F.scaled_dot_product_attention(query, key, key, dropout_p=dropout)
        return mixed.transpose(1, 2).flatten(2).square().mean()

    def batch(n):
        return torch.randn(3, n, 5), torch.randn(3, n + 40 + n % 5, 5)

    serves_every_size(training(lambda: nn.Linear(5, 8), loss, batch), backend)


def test_rows_chosen_by_a_mask(backend):
    def loss(model, x, labels):
        kept = labels >= 0
        return F.cross_entropy(model(x)[kept], labels[kept])

    def batch(n):
        labels = torch.randint(3, (400,)).masked_fill(torch.randperm(400) >= n, -100)
        return torch.randn(400, 5), labels

    serves_every_size(training(mlp, loss, batch), backend)


def test_a_count_inside_a_composite():
    weight = torch.tensor([0.5, 1.0, 2.0])

    def loss(model, x, y):
        return F.cross_entropy(model(x), y, weight, ignore_index=1, label_smoothing=0.2)

    def batch(n):
        return torch.randn(400, 5), (torch.randperm(400) < n).long()

    serves_every_size(training(mlp, loss, batch))


@pytest.mark.parametrize(
    "function",
    [
        lambda ids: ids.nonzero(),
        lambda ids: torch.where(ids > 0)[0] * 2,
        lambda ids: ids.masked_select(ids > 0),
        lambda ids: ids.unique(return_inverse=True, return_counts=True),
        lambda ids: ids.unique_consecutive(return_counts=True),
        lambda ids: torch.arange(400).repeat_interleave(ids),
        lambda ids: ids.bincount(),
    ],
)
def test_results_whose_sizes_depend_on_values(function):
    serves_every_size(calling(function, lambda n: (torch.arange(n - 400, n).clamp(min=0),)))


def test_counts_of_none_and_one():
    def f(x, keep):
        rows = x[keep]
        return rows.squeeze(0), rows.sum(0) + rows

    compiled = stoker.compile(f, fullgraph=True, backend="reference")
    for count in [*LEARNING, 1, 0, 2, 1, 1, 0, 0, 30]:
        arguments = torch.randn(60, 4), torch.randperm(60) < count
        assert_same(compiled(*arguments), f(*arguments))
    assert compiled.stats().replays >= 5


def test_special_sizes_give_eagers_answer():
    def f(a, b):
        return (
            (a + b).squeeze(0),
            a.mean(0),
            a.T.reshape(-1),
            a[:25].T.contiguous(),
            a[1:].squeeze(),
        )

    compiled = stoker.compile(f, fullgraph=True, backend="reference")
    for n in [*LEARNING, 1, 0, 4, 2, 25, 24, 26, 1, 2, 2, 25, 25, 4, 4, 4, 7]:
        for rows in (n, 1):
            a, b = torch.randn(n, 4), torch.randn(rows, 4)
            actual, expected = compiled(a, b), f(a, b)
            torch.testing.assert_close(actual, expected, check_stride=True, equal_nan=True)
            assert [x._is_view() for x in actual[2:4]] == [x._is_view() for x in expected[2:4]]
    assert compiled.stats().replays >= 15


def test_padding_to_a_multiple():
    def f(x):
        return F.pad(x, (0, -x.size(1) % 8)).view(3, -1, 8).mean(1)

    serves_every_size(calling(f, lambda n: (torch.randn(3, n + 80),)), sizes=(24, 57, 301))


def test_a_size_divided_by_another():
    def make(n):
        return torch.randn(n * (n + 2)), torch.randn(n)

    serves_every_size(calling(lambda x, y: x.view(len(y), -1).sum(1) * y, make))


def test_axes_of_one_stride_are_ordered_by_their_sizes():
    def f(x):
        return x.unfold(0, 5, 1) * 2

    compiled = stoker.compile(f, fullgraph=True, backend="reference")
    for n in [*LEARNING, 7, 8, 7, 9, 9, 9, 10]:
        x = torch.randn(n)
        assert_same(compiled(x), f(x))
    assert compiled.stats().replays >= 5


def test_sizes_that_were_equal_by_chance_may_part():
    def f(a, b):
        return a.sum(0) * b.mean(0), torch.cat([a, b]), a @ b.T

    compiled = stoker.compile(f, fullgraph=True, backend="reference")
    for m, n in [
        *zip(LEARNING, LEARNING, strict=True),
        *zip(LEARNING, LEARNING[::-1], strict=True),
    ]:
        a, b = torch.randn(m, 4), torch.randn(n, 4)
        assert_same(compiled(a, b), f(a, b))
    assert compiled.stats().replays >= 6


def test_errors_at_other_sizes_are_eagers():
    def f(a, b):
        return a[18] + (a + b).topk(20, 0).values

    compiled = stoker.compile(f, backend="reference")
    for n in LEARNING:
        compiled(torch.randn(n, 4), torch.randn(n, 4))
    assert compiled.stats().replays > 0
    for m, n in [(30, 31), (19, 19), (10, 10)]:
        a, b = torch.randn(m, 4), torch.randn(n, 4)
        assert error_of(lambda: compiled(a, b)) == error_of(lambda: f(a, b)) is not None


def test_operands_that_come_to_overlap_give_eagers_error():
    def f(x):
        x[:8].copy_(x[-8:])

    compiled = serves_every_size(calling(f, lambda n: (torch.randn(n),)))
    x = torch.randn(12)
    assert error_of(lambda: compiled(x)) == error_of(lambda: f(x)) is not None


def test_a_count_in_an_out_argument_is_pinned():
    def f(x):
        return torch.nonzero(x, out=torch.empty(0, dtype=torch.int64))

    compiled = stoker.compile(f, fullgraph=True, backend="reference")
    for n in (*LEARNING[:4], *[23] * 8):
        assert compiled(torch.ones(n)).equal(f(torch.ones(n)))
    assert compiled.stats().replays > 0


def test_a_gradient_penalty_from_the_first_call():
    def f(x):
        return x.tanh().mean(0)

    def penalty_of(function, x):
        (gradient,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    compiled = stoker.compile(f, backend="reference")
    for n in LEARNING:
        x = torch.randn(n, 4, requires_grad=True)
        torch.testing.assert_close(penalty_of(compiled, x), penalty_of(f, x))
    assert compiled.stats().replays > 0


def test_a_second_backward_through_freed_nodes_gives_eagers_error():
    def f(x):
        y = x.tanh()
        return y.sum(), y.mean(0)

    compiled = stoker.compile(f, backend="reference")
    for n in LEARNING:
        x = torch.randn(n, 4, requires_grad=True)
        first, second = compiled(x)
        first.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            second.sum().backward()
    assert compiled.stats().replays > 0


@pytest.mark.filterwarnings("ignore::stoker.EagerWarning")
def test_a_backward_pass_that_divides_by_a_size_runs_under_a_mode():
    compiled = stoker.compile(lambda x: x / len(x), backend="reference")
    for n in LEARNING:
        x = torch.randn(n, requires_grad=True)
        loss = compiled(x).sum()
        with FlopCounterMode(display=False):
            loss.backward()
        torch.testing.assert_close(x.grad, torch.full((n,), 1 / n))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (lambda x: (x[:, :-1], x[:, 1:]))(torch.randn(3, n + 1)),
        lambda n: tuple(torch.randn(2, 3, n)),
        lambda n: (torch.randn(3, 400)[:, :n], torch.randn(n, 3).T),
        lambda n: (torch.randn(1, n).expand(3, n), torch.randn(3, 2 * n)[:, ::2]),
    ],
)
def test_arguments_that_are_views(make):
    serves_every_size(calling(lambda a, b: (a * b, a[:, 1:], b.contiguous()), make))


def test_writes_to_arguments_and_their_gradients(backend):
    def scenario(compile_):
        @compile_
        def f(x, total):
            x.square().mean().backward()
            total[1:] += x.grad[:-1]
            total.unsqueeze(0).mul_(2)

        def call(n):
            x, total = leaf(n, 3), torch.randn(n, 3)
            f(x, total)
            return x.grad, total

        return call

    serves_every_size(scenario, backend)


def test_a_compiled_forward(backend):
    def scenario(compile_):
        model = mlp()
        forward = compile_(
            lambda x, keep: model(x).var(0) * model(x[keep]).mean(0, True) + x[:, :3]
        )

        def call(n):
            x = leaf(n, 5)
            y = forward(x, torch.arange(n) % 3 > 0)
            return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

        return call

    serves_every_size(scenario, backend)


def test_a_forward_whose_result_is_counted(backend):
    def scenario(compile_):
        forward = compile_(lambda x: x.tanh()[x > 0])

        def call(n):
            x = leaf(n)
            y = forward(x)
            return y, torch.autograd.grad(y.square().sum(), x)

        return call

    serves_every_size(scenario, backend)


def test_a_forward_between_eager_layers():
    def scenario(compile_):
        first, model = nn.Linear(5, 5), mlp()
        forward = compile_(lambda x: model(x + x.mean(0)))

        def call(n):
            y = forward(first(torch.randn(n, 5)).relu())
            return torch.autograd.grad(y.square().mean(), [first.weight, *model.parameters()])

        return call

    serves_every_size(scenario)


def test_threads_record_with_one_tensor():
    def pausing(seconds):
        def f(x):
            time.sleep(seconds)
            return x.mean(0) * x[1:].reshape(-1).mean()

        return stoker.compile(f, fullgraph=True, backend="reference")

    functions = [pausing(0.01), pausing(0.05)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for n in LEARNING:
            x = torch.randn(n, 3)
            for future in [pool.submit(function, x) for function in functions]:
                assert_same(future.result(), x.mean(0) * x[1:].mean())
            assert x.resize_(2).shape == (2,)
    assert all(function.stats().replays > 0 for function in functions)


def test_forwards_of_several_sizes_await_their_backward_passes():
    def scenario(compile_):
        model = mlp()
        forward = compile_(lambda x: model(x).softmax(0).mean(1))

        def call(n):
            losses = [forward(torch.randn(rows, 5)).square().sum() for rows in (n, n + 50)]
            return torch.autograd.grad(sum(losses), list(model.parameters()))

        return call

    serves_every_size(scenario)


def test_a_double_backward_reruns_at_the_size_of_its_call():
    def f(x):
        return (x.tanh() - x.mean(0)).square().mean(1)

    def curvature(function, x):
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    compiled = stoker.compile(f, fullgraph=True, backend="reference")
    for n in LEARNING:
        compiled(leaf(n, 3)).sum().backward()
    replays = compiled.stats().replays
    x = leaf(13, 3)
    assert_same(curvature(compiled, x), curvature(f, x))
    assert compiled.stats().replays == replays + 1


def test_a_recorded_graph_runs_later_on_another_thread():
    bias = leaf(3)
    kept = []

    def f(x):
        kept.append(((x + bias)[1:].view(-1) * torch.ones(2, 1)).var() + x.expand(2, -1, -1).mean())
        return x.sum()

    compiled = stoker.compile(f, backend="reference")
    for n in LEARNING[:4]:
        x = leaf(n, 3)
        compiled(x)
        f(x)
        found = []
        thread = threading.Thread(
            target=lambda: found.extend(torch.autograd.grad(y, (x, bias)) for y in kept)
        )
        thread.start()
        thread.join()
        assert_same(found[0], found[1])
        kept.clear()


def test_tensors_can_be_resized_afterwards():
    compiled = stoker.compile(lambda x: x.clone().unsqueeze_(0).t_(), backend="reference")
    for n in LEARNING:
        x = torch.randn(n)
        y = compiled(x)
        assert y.shape == (n, 1)
        assert (x.resize_(2).shape, y.resize_(3).shape) == ((2,), (3,))
    assert compiled.stats().replays > 0


def test_two_shapes_get_a_program_each():
    compiled = stoker.compile(lambda x: x * 2, backend="reference")
    for n in [8, 8, 8, 3] * 4:
        compiled(torch.ones(n))
    assert "f32[8]" in compiled.explain()
    assert "f32[3]" in compiled.explain()


def test_an_op_without_a_rule_pins_and_is_named():
    def f(x):
        return torch.fft.rfft(x).abs()

    compiled = stoker.compile(f, fullgraph=True, backend="reference")
    for n in [*range(5, 10)] * 4:
        x = torch.eye(n)
        assert_same(compiled(x), f(x))
    assert compiled.stats().replays >= 5
    assert "aten::fft_rfft" in compiled.explain().split("Sizes that cannot vary")[1]


@pytest.mark.parametrize("count", [0, 1, 9])
def test_spot_checks_treat_a_mask_as_its_program_does(monkeypatch, count):
    monkeypatch.setenv("STOKER_CHECK", "1")
    f = stoker.compile(lambda x, keep: x[keep] * 2, fullgraph=True, backend="reference")
    for n in [21, 33, *[count] * 6]:
        assert len(f(torch.randn(40, 3), torch.arange(40) < n)) == n
    assert f.stats().spot_checks >= 3


def test_spot_checks_pass_at_other_sizes(monkeypatch):
    monkeypatch.setenv("STOKER_CHECK", "1")
    model = mlp()
    forward = stoker.compile(lambda x: model(x).mean(0), fullgraph=True, backend="reference")
    for n in [*LEARNING, 7, 5, 3, 100]:
        forward(torch.randn(n, 5)).sum().backward()
    assert forward.stats().spot_checks >= 6
