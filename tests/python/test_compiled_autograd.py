"""Backward passes under `stoker.compiled_autograd` behave as eager's do, and are replayed."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function, Variable
from torch.autograd.graph import register_multi_grad_hook, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from twins import assert_same, leaf, snapshot

import stoker

STEPS = 4


def matches_eager(step, steps=STEPS):
    """Compares what `step(scope)` returns, and gives back the scope of its last compiled call."""
    scopes = []

    def compiled():
        scopes.append(stoker.compiled_autograd(fullgraph=True))
        return scopes[-1]

    results = []
    for scope in (contextlib.nullcontext, compiled):
        torch.manual_seed(0)
        results.append([snapshot(step(scope)) for _ in range(steps)])
    assert_same(results[1], results[0])
    stats = scopes[-1].stats()
    assert stats.replays > 0, scopes[-1].explain()
    assert stats.recordings == stats.eager_calls == 0, scopes[-1].explain()
    return scopes[-1]


def message_of(action, cause):
    with pytest.raises(RuntimeError, match=cause) as caught:
        action()
    return caught.type, str(caught.value).splitlines()[0]


def test_a_whole_model_is_one_program():
    def step(scope):
        model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.GELU(), nn.Linear(7, 3))
        loss = F.cross_entropy(model(torch.randn(6, 5)), torch.randint(3, (6,)))
        with scope():
            loss.backward()
        return [p.grad for p in model.parameters()]

    assert matches_eager(step).stats().replays == 1


def test_gradients_take_the_layout_of_their_parameter():
    def step(scope):
        weight = torch.randn(4, 3).T.requires_grad_()
        with scope():
            (torch.randn(3, 4) * weight).cos().sum().backward()
        return weight.grad.stride(), weight.grad

    matches_eager(step)


def test_gradients_share_no_memory():
    def step(scope):
        a, b, seed = leaf(4), leaf(4), torch.randn(4)
        with scope():
            (a + b).backward(seed)
        a.grad.zero_()
        return b.grad, seed

    matches_eager(step)


def test_an_existing_gradient_is_updated_in_place():
    def step(scope):
        x = leaf(5)
        x.grad = before = torch.ones(5)
        with scope():
            (x.sin() + x * x).sum().backward()
        return x.grad is before, before._version, before

    matches_eager(step)


def test_grad_returns_leaves_intermediates_and_unused_inputs():
    def step(scope):
        x, w, unused = leaf(3), leaf(3), leaf(3)
        hidden = (x * w).tanh()
        with scope():
            found = torch.autograd.grad(
                hidden.exp().sum(), [x, hidden, unused, x], allow_unused=True
            )
            error = message_of(
                lambda: torch.autograd.grad((x * 2).sum(), [x, unused]), "not have been used"
            )
        return found, error, x.grad, w.grad

    matches_eager(step)


def test_inputs_limit_what_is_accumulated():
    def step(scope):
        grads = []
        for chosen in range(3):
            a, b = leaf(3), leaf(3)
            product = a * b
            with scope():
                product.sin().sum().backward(inputs=[(a, b, product)[chosen]])
            grads += [a.grad, b.grad, product.grad if product.retains_grad else None]
        return grads

    matches_eager(step)


def test_several_roots_and_outputs():
    def step(scope):
        x = leaf(6)
        first, _, third = x.exp().chunk(3)
        with scope():
            torch.autograd.backward([first, third.sum(), first], [torch.randn(2), None, first])
        return x.grad

    matches_eager(step)


def test_in_place_ops_on_views():
    def step(scope):
        x = leaf(4, 4)
        y = x * 2
        y[1].mul_(x[0].sin())
        y[:, 2] = x[3]
        with scope():
            y.square().sum().backward()
        return x.grad

    matches_eager(step)


def test_a_graph_is_freed_unless_it_is_retained():
    def step(scope):
        x = leaf(3)
        loss = x.cos().exp().sum()
        with scope():
            loss.backward(retain_graph=True)
            loss.backward()
            return message_of(loss.backward, "a second time"), x.grad

    matches_eager(step)


def test_a_modified_saved_tensor_raises_after_the_nodes_before_it():
    def step(scope):
        early, late, data = leaf(3), leaf(3), torch.randn(3)
        loss = ((early * data).sin() * late).sum()
        data.zero_()
        with scope():
            return message_of(loss.backward, "modified by an inplace"), early.grad, late.grad

    matches_eager(step)


def test_the_second_pass_after_create_graph_is_compiled():
    def step(scope):
        x = leaf(4)
        with scope():
            (slope,) = torch.autograd.grad((x.sin() * x).sum(), x, create_graph=True)
        with scope():
            slope.square().sum().backward()
        return slope, x.grad

    matches_eager(step)


def test_every_kind_of_hook_runs_once_and_in_order():
    def step(scope):
        calls = []

        def note(name, change=lambda *_: None):
            def hook(*args):
                calls.append((name, snapshot(args)))
                return change(*args)

            return hook

        layer, other = nn.Linear(3, 3), leaf(3)
        layer.register_full_backward_pre_hook(lambda _, g: note("module pre")(g))
        layer.register_full_backward_hook(lambda _, gi, go: note("module")(gi, go))
        layer.weight.register_hook(note("leaf", lambda g: g + 1))
        layer.bias.register_post_accumulate_grad_hook(lambda p: note("accumulated")(p.grad))

        x = leaf(2, 3)
        with saved_tensors_hooks(lambda t: t.detach(), note("unpack", lambda t: t)):
            hidden = layer(x.sin() * other).tanh()
        hidden.retain_grad()
        hidden.register_hook(note("tensor", lambda g: g * 2))
        hidden.grad_fn.register_prehook(note("node pre", lambda g: (g[0] - 1,)))
        hidden.grad_fn.register_hook(note("node", lambda gi, _: (gi[0] * 3,)))
        register_multi_grad_hook([x, other, leaf(1)], note("multi"))
        loss = hidden.exp().sum()
        loss.register_hook(lambda _: Variable._execution_engine.queue_callback(note("final")))
        with scope():
            loss.backward()
        return calls, x.grad, other.grad, hidden.grad, layer.weight.grad

    matches_eager(step)


def test_leaves_of_one_node_are_accumulated_in_the_engines_order():
    def step(scope):
        order, leaves = [], [leaf(2) for _ in range(7)]
        for i, x in enumerate(leaves):
            x.register_post_accumulate_grad_hook(lambda _, i=i: order.append(i))
        with scope():
            torch.cat(leaves).sin().sum().backward()
        return order

    matches_eager(step)


def test_a_hook_may_add_a_hook_to_a_later_node():
    def step(scope):
        x = leaf(3)
        inner = x.sin()
        outer = inner.exp().cos()
        outer.register_hook(lambda _: inner.register_hook(torch.neg) and None)
        with scope():
            outer.sum().backward()
        return x.grad

    matches_eager(step)


def test_a_mode_that_a_hook_leaves_changed_ends_with_its_node():
    def step(scope):
        x = leaf(3)
        hidden = x.sin().exp()
        hidden.grad_fn.register_hook(lambda *_: torch._C._set_grad_enabled(True))
        with scope():
            hidden.sum().backward()
        return x.grad, x.grad.requires_grad

    matches_eager(step)


def test_hooks_of_captured_tensors():
    def step(scope):
        x = leaf(3)
        hidden = x.sin()
        x.register_hook(lambda g: g * 5)
        hidden.register_hook(lambda g: g * 2)
        with scope():
            return torch.autograd.grad(hidden.exp().sum(), [hidden, x])

    matches_eager(step)


def test_a_custom_backward_runs_between_programs():
    class Counted(Function):
        @staticmethod
        def forward(ctx, x, y, calls):
            ctx.calls = calls
            return x * 2, y * 3

        @staticmethod
        def backward(ctx, gx, gy):
            ctx.calls.append(ctx.needs_input_grad)
            return gx * len(ctx.calls), None, None

    def step(scope):
        x, y, calls = leaf(3), leaf(3), []
        a, _ = Counted.apply(x.sin(), y.cos(), calls)
        with scope():
            a.exp().sum().backward()
        return x.grad, y.grad, calls

    assert "CountedBackward, which is a custom backward" in matches_eager(step).explain()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_recompute_once_each(reentrant):
    def step(scope):
        calls = []

        def block(value):
            calls.append(torch.is_grad_enabled())
            return F.dropout(value @ weight, 0.5).tanh()

        x, weight = leaf(4, 4), leaf(4, 4)
        hidden = checkpoint(block, x.sin(), use_reentrant=reentrant)
        loss = checkpoint(block, hidden, use_reentrant=reentrant).sum()
        with scope():
            loss.backward()
        return x.grad, weight.grad, calls

    matches_eager(step)


@pytest.mark.parametrize("retain", [False, True])
def test_a_packed_list_is_unpacked_once_in_each_pass(retain):
    def step(scope):
        x, unpacked = leaf(4, 4), []
        with saved_tensors_hooks(torch.clone, lambda t: unpacked.append(t.clone()) or t):
            loss = x[torch.tensor([0, 2]), torch.tensor([1, 3])].exp().sum()
        with scope():
            for _ in range(1 + retain):
                loss.backward(retain_graph=retain)
        return x.grad, unpacked

    matches_eager(step)


def test_numbers_are_never_stale_and_soon_stop_causing_recordings():
    def step(scope):
        x, scale = leaf(3), torch.rand(()).item()
        with scope():
            ((x.tan() * scale).sigmoid() ** (1 + scale)).sum().backward()
        return x.grad

    assert matches_eager(step).stats().replays == 1


SAVES_A_NUMBER = {
    "mul": lambda x, c: x * c,
    "div": lambda x, c: x / c,
    "mul.Scalar": torch.ops.aten.mul.Scalar,
    "div.Scalar": torch.ops.aten.div.Scalar,
    "add": lambda x, c: x.add(x.sin(), alpha=c),
    "sub": lambda x, c: x.sub(x.sin(), alpha=c),
    "rsub": lambda x, c: torch.rsub(x, x.sin(), alpha=c) + torch.ops.aten.rsub.Scalar(x, 2, c),
    "pow": lambda x, c: x.abs() ** c,
    "lerp": lambda x, c: x.lerp(x.sin(), c),
    "clamp": lambda x, c: x.clamp(-c, c) + x.clamp_min(c) + x.clamp_max(c),
    "either bound": lambda x, c: x.clamp(min=c) if c in (0.6, 2) else x.clamp(max=c),
    "hardtanh": lambda x, c: F.hardtanh(x, -abs(c), abs(c) + 1),
    "leaky_relu": lambda x, c: F.leaky_relu_(F.leaky_relu(x, c), abs(c)),
    "huber_loss": lambda x, c: F.huber_loss(x, x.sin(), delta=abs(c) + 0.1),
    "smooth_l1_loss": lambda x, c: F.smooth_l1_loss(x, x.sin(), beta=abs(c) + 0.1),
    "native_dropout": lambda x, c: torch.native_dropout(x, min(abs(c), 1), True)[0],
}


@pytest.mark.parametrize("name", SAVES_A_NUMBER)
def test_a_number_that_changes_is_an_argument_of_the_program(name):
    def gradient(scope, number):
        torch.manual_seed(0)
        x = leaf(12)
        with scope:
            loss = SAVES_A_NUMBER[name](x * 2, number).atan().sum()
            return torch.autograd.grad(loss, x)[0].nan_to_num(nan=99)

    for number in (0.1, 0.2, 0.3, 0.4, 0.6, 1.0, 0.5, 0.0, -1.0, 2, 1, 3, 0.7):
        scope = stoker.compiled_autograd(fullgraph=True)
        assert_same(gradient(scope, number), gradient(contextlib.nullcontext(), number))
        if number == 0.4:
            assert (scope.stats().replays, scope.stats().recordings) == (1, 0), scope.explain()


def test_a_node_whose_index_keeps_changing_runs_between_programs():
    def step(scope):
        x = leaf(500)
        with scope():
            x.tan()[-1 - int(torch.randint(500, ()))].sigmoid().backward()
        return x.grad

    assert "a constant that keeps changing" in matches_eager(step, steps=7).explain()


def attention(x):
    batch, length, _ = x.shape
    heads = x.view(batch, length, 2, 2).transpose(1, 2)
    scores = (heads @ heads.mT).masked_fill(torch.ones(length, length).triu(1) > 0, -1e9)
    return (scores.softmax(-1) @ heads).transpose(1, 2).reshape(batch * length, 4).mean(0)


def written_view(x):
    y = x.clone()
    y[:, 1:].mul_(x[:, :-1])
    return y


WITH_SIZES = {
    "mean": lambda x: x.tanh().mean(),
    "attention": attention,
    "shifted": lambda x: torch.cat([x[:, 1:] * x[:, :-1], x], 1)[:, -1] / len(x),
    "written view": written_view,
    "loss": lambda x: F.cross_entropy(F.layer_norm(x, [4]).flatten(0, 1), x.argmax(2).flatten()),
    "mask": lambda x: x.sin()[x[..., 0] > 0].exp().mean(0),
    "pooled": lambda x: F.avg_pool2d(x.permute(2, 0, 1).contiguous(), 2, padding=1).sigmoid(),
    "no rule": lambda x: torch.pdist(x.sum(1)).cos(),
    "formula with no symbols": lambda x: torch.block_diag(x[0], x[:, 0]).sin(),
    "checkpoint": lambda x: checkpoint(attention, x.sin(), use_reentrant=False),
}


def sizes_seen_once(count):
    random = torch.Generator().manual_seed(0)
    return (6 + torch.randperm(2 * count, generator=random)).view(-1, 2).tolist()


@pytest.mark.parametrize("name", WITH_SIZES)
def test_a_new_size_costs_no_recording(name):
    def gradients(scope, sizes):
        torch.manual_seed(0)
        x, weight = leaf(*sizes, 3), leaf(3, 4)
        loss = WITH_SIZES[name](x @ weight).square().sum()
        with scope:
            loss.backward()
        return x.grad, weight.grad

    for step, sizes in enumerate([*sizes_seen_once(24), (1, 5), (4, 4), (2, 3)]):
        scope = stoker.compiled_autograd(backend="auto" if name == "attention" else "reference")
        assert_same(gradients(scope, sizes), gradients(contextlib.nullcontext(), sizes))
        if 20 <= step < 24:
            stats = scope.stats()
            assert stats.replays > 0, scope.explain()
            assert stats.recordings == stats.eager_calls == 0, scope.explain()


def test_a_kept_graph_gets_its_sizes_back():
    for sizes in sizes_seen_once(5):
        x = leaf(*sizes, 4)
        loss = attention(x.cosh()).sum()
        with stoker.compiled_autograd(backend="reference") as scope:
            (compiled,) = torch.autograd.grad(loss, x, retain_graph=True)
        assert_same(compiled, torch.autograd.grad(loss, x)[0])
    assert scope.stats().replays == 1


def test_a_compiled_forward_with_symbols_runs_its_own_program():
    forward = stoker.compile(lambda x: x.tanh() * x.mean(), backend="reference")
    for sizes in sizes_seen_once(10):
        x = leaf(*sizes)
        with stoker.compiled_autograd(backend="reference") as scope:
            (compiled,) = torch.autograd.grad(forward(x.sinh()).square().sum(), x)
        y = x.sinh()
        assert_same(compiled, torch.autograd.grad((y.tanh() * y.mean()).square().sum(), x)[0])
    assert (scope.stats().recordings, scope.stats().replays) == (0, 2), scope.explain()


def test_a_miss_names_the_node_and_the_difference():
    def explain(activation, size):
        with stoker.compiled_autograd(backend="reference") as scope:
            activation(leaf(size).erf().cosh().sinh()).sum().backward()
        return scope.explain()

    explain(torch.tanh, 3)
    assert "node 1 is SigmoidBackward0, where" in explain(torch.sigmoid, 3)
    text = explain(torch.sigmoid, 5)
    assert "node 0 (SumBackward0) gives a gradient of Float[5], where it was Float[3]" in text


def test_structures_that_never_recur_stop_being_compiled():
    with stoker.compiled_autograd(backend="reference") as scope:
        for depth in range(1, 31):
            y = x = leaf(2)
            for _ in range(depth):
                y = y.neg()
            y.sum().backward()
            assert x.grad.tolist() == [(-1) ** depth] * 2
    assert scope.stats().recordings + scope.stats().eager_calls == 30
    assert scope.stats().recordings < 20


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_origins_name_the_node_and_in_anomaly_mode_its_line():
    with torch.autograd.detect_anomaly(), stoker.compiled_autograd() as scope:
        for _ in range(2):
            y = leaf(3).atan()
            line = (
                test_origins_name_the_node_and_in_anomaly_mode_its_line.__code__.co_firstlineno + 4
            )
            y.sum().backward()
    for stage in ("captured", "optimized"):
        lines = [text for text in scope.graph(stage).splitlines() if "AtanBackward0" in text]
        assert lines
        assert all(f"{__file__}" in text and f":{line}" in text for text in lines)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_finds_a_nan_in_a_replayed_graph():
    def backward(value):
        x = torch.full((3,), value, requires_grad=True)
        x.sqrt().sum().backward()

    with torch.autograd.detect_anomaly(), stoker.compiled_autograd() as scope:
        for value in (1.0, 2.0, -1.0):
            if value > 0:
                backward(value)
                continue
            with (
                pytest.warns(UserWarning, match="Error detected in SqrtBackward0"),
                pytest.raises(RuntimeError, match="'SqrtBackward0' returned nan"),
            ):
                backward(value)
    assert scope.stats().replays == 1


def test_an_exception_passes_through_and_the_engine_is_restored():
    def fail(_):
        raise KeyError("from a hook")

    engine = Variable._execution_engine
    y = leaf(3).sin()
    y.register_hook(fail)
    with pytest.raises(KeyError, match="from a hook"), stoker.compiled_autograd():
        y.sum().backward()
    assert Variable._execution_engine is engine
    before = stoker.stats()
    leaf(3).sum().backward()
    assert (stoker.stats().recordings, stoker.stats().replays) == (
        before.recordings,
        before.replays,
    )


def test_wrong_calls_raise_eagers_errors():
    def calls():
        return [
            message_of(lambda: torch.ones(()).backward(), "does not require grad"),
            message_of(
                lambda: torch.autograd.grad(leaf(2).sum(), torch.ones(2)), "does not require grad"
            ),
            message_of(lambda: leaf(2).backward(torch.ones(3)), "Mismatch in shape"),
        ]

    with stoker.compiled_autograd():
        compiled = calls()
    assert compiled == calls()


def test_wrong_options_raise_at_once():
    with pytest.raises(ValueError, match="quick"):
        stoker.compiled_autograd(rng="quick")
    with pytest.raises(ValueError, match="no backward pass"):
        stoker.compiled_autograd().graph("captured")


def test_the_innermost_scope_serves():
    with stoker.compiled_autograd() as outer:
        with stoker.compiled_autograd() as inner:
            leaf(3).sum().backward()
        assert outer.stats().recordings + outer.stats().replays == 0
        leaf(3).sum().backward()
    assert inner.stats().recordings + inner.stats().replays == outer.stats().replays == 1


def test_other_threads_run_eagerly():
    x = leaf(3)
    with stoker.compiled_autograd() as scope:
        before = stoker.stats()
        thread = threading.Thread(target=lambda: (x * 2).sum().backward())
        thread.start()
        thread.join()
        assert (
            stoker.stats().recordings + stoker.stats().replays == before.recordings + before.replays
        )
    assert x.grad.tolist() == [2, 2, 2]
    assert scope.stats().eager_calls == 0


def test_threads_that_share_a_leaf_lose_no_gradient():
    x = leaf(1000)

    def train():
        for _ in range(100):
            with stoker.compiled_autograd():
                (x + 1).sum().backward()

    train()
    before = stoker.stats().replays
    threads = [threading.Thread(target=train) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert stoker.stats().replays == before + 300
    assert torch.equal(x.grad, torch.full((1000,), 400.0))


def test_another_device_is_left_to_the_engine():
    def backward():
        x = torch.ones(3, device="meta", requires_grad=True)
        return torch.autograd.grad(x.sin().sum(), x)[0]

    with stoker.compiled_autograd() as scope, pytest.warns(UserWarning, match="device meta"):
        assert backward().shape == (3,)
    assert scope.stats().eager_calls == 1
    with stoker.compiled_autograd(fullgraph=True), pytest.raises(stoker.Unsupported, match="meta"):
        backward()


def test_sparse_gradients_are_right():
    table = nn.Embedding(5, 2, sparse=True)
    with stoker.compiled_autograd():
        for _ in range(3):
            table(torch.tensor([1, 1])).sum().backward()
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense()[1].tolist() == [6, 6]


def test_compiled_forwards_are_inlined_with_their_lines():
    first = stoker.compile(lambda x: F.dropout(x.sin(), 0.5), fullgraph=True)
    second = stoker.compile(lambda x, w: (x.T @ w).exp().sum(), fullgraph=True)

    def step(scope):
        compiled = scope is not contextlib.nullcontext
        f, g = (first, second) if compiled else (first.__wrapped__, second.__wrapped__)
        x, w = leaf(3, 2), leaf(3, 2)
        loss = g(f(x).cos(), w)
        with scope():
            loss.backward()
        return x.grad, w.grad

    scope = matches_eager(step, steps=6)
    assert "outside the programs" not in scope.explain()
    lines = scope.graph("optimized").splitlines()
    assert any("CosBackward0" in line for line in lines)
    assert any("SinBackward0" in line and __file__ in line for line in lines)


@pytest.mark.parametrize("route", [stoker.compile, lambda f: torch.compile(f, backend="stoker")])
def test_an_inlined_backward_takes_gradients_in_another_layout(route):
    f = route(lambda x: x.tanh() * x)
    for _ in range(3):
        f(leaf(3, 4)).backward(torch.randn(3, 4))

    def step(scope):
        x = leaf(3, 4)
        y = f(x) if scope is not contextlib.nullcontext else x.tanh() * x
        with scope():
            (y.T * torch.randn(4, 3)).sum().backward()
        return x.grad

    assert "outside the programs" not in matches_eager(step).explain()


def test_an_inlined_backward_keeps_its_errors_and_unpack_hooks():
    weight, unpacked = leaf(3, 3), []
    f = stoker.compile(lambda x: (x @ weight).sin(), fullgraph=True)
    for _ in range(4):
        f(torch.randn(2, 3)).sum().backward()
    with stoker.compiled_autograd(fullgraph=True) as scope:
        for _ in range(3):
            x = torch.randn(2, 3)
            unpacked.clear()
            with saved_tensors_hooks(torch.clone, lambda t: unpacked.append(id(t)) or t):
                (found,) = torch.autograd.grad(f(x).sum(), weight)
            assert len(set(unpacked)) == len(unpacked) > 0
            torch.testing.assert_close(found, x.T @ (x @ weight).cos())
        assert scope.stats().replays == 2
        loss = f(x).sum()
        x.zero_()
        message_of(loss.backward, "modified by an inplace operation")


def test_a_scope_inside_or_around_a_compiled_step_joins_it():
    x = leaf(3)

    def step():
        with stoker.compiled_autograd():
            return torch.autograd.grad(x.sin().sum(), x)[0]

    step = stoker.compile(step, fullgraph=True)
    for scope in (contextlib.nullcontext, stoker.compiled_autograd):
        before = step.stats().replays
        for _ in range(5):
            with scope():
                torch.testing.assert_close(step(), x.cos())
        assert step.stats().replays > before


def test_a_hook_is_told_its_own_node():
    names = []
    y = torch.ones(3, requires_grad=True).sin()
    y.register_hook(lambda _: names.append(torch._C._current_autograd_node().name()))
    with stoker.compiled_autograd(backend="reference"):
        y.sum().backward()
    assert names == ["SinBackward0"]
