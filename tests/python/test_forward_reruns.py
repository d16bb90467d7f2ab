"""Backward passes that run a compiled forward again, and forwards that change their inputs."""

import functools
import itertools
import threading

import pytest
import torch
from scenarios import Box
from torch import nn
from torch.autograd import Function, grad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from twins import error_of, leaf, twins

import stoker

LONG = range(8)


class Net(nn.Module):
    power = 2

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3), nn.Tanh())
        self.settings = {"scale": 2.0, "shift": 0.5}
        self.factors = [1.5, 2.5]
        self.names = {"a"}
        self.state = (torch.ones(3), torch.ones(3))

    def forward(self, x):
        x = self.layers(x) * self.state[0] + self.state[1] + sum(self.settings.values())
        self.state = (x.detach()[0].sin(), x.detach()[1].cos())
        for factor in self.factors:
            x = x * factor
        return x**self.power * len(self.names) * getattr(self, "extra", 1)


def describe(net):
    return (
        [list(net.settings.items()), net.factors, sorted(net.names), net.state, list(vars(net))],
        [net.power, "power" in vars(Net), net.training, str(net), len(net.layers._forward_hooks)],
        [parameter.requires_grad for parameter in net.parameters()],
    )


CHANGES = {
    "eval": lambda net: net.eval(),
    "item": lambda net: net.settings.update(scale=7.0),
    "new key": lambda net: net.settings.update(other=7.0),
    "no key": lambda net: net.settings.pop("scale"),
    "longer": lambda net: net.factors.append(3.0),
    "shorter": lambda net: net.factors.clear(),
    "set": lambda net: net.names.add("b"),
    "shadowed": lambda net: setattr(net, "power", 3),
    "class": lambda net: setattr(type(net), "power", 3),
    "new attribute": lambda net: setattr(net, "extra", 3),
    "reset": lambda net: setattr(net, "state", None),
    "module": lambda net: net.layers.__setitem__(2, nn.ReLU()),
    "parameter": lambda net: setattr(net.layers[0], "weight", nn.Parameter(torch.eye(3))),
    "hook": lambda net: net.layers.register_forward_hook(lambda *args: args[2] * 2),
    "other class": lambda net: setattr(net.layers[2], "__class__", nn.Sigmoid),
    "frozen": lambda net: net.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_rerun_sees_the_state_of_its_call(change):
    @twins(backend="reference")
    def scenario(compile):
        forward = compile(net := type("Child", (Net,), {})())
        for _ in range(6):
            forward(leaf(2, 3)).sum().backward()
        y = forward(x := leaf(2, 3))
        assert forward is net or y.grad_fn.name() == "StokerBackward"
        CHANGES[change](net)
        yield grad(y.sum(), x, create_graph=True), describe(net)

    scenario()


@twins(backend="reference")
def test_a_rerun_with_an_argument_whose_id_was_taken(compile):
    weight, x = leaf(3), torch.randn(3)
    scales = {id(x): 2.0}
    f = compile(lambda x: (x * weight * scales[id(x)]).sin().sum())
    for call in LONG:
        yield grad(f(x), weight, create_graph=call == 6)


@twins(backend="reference")
def test_a_hook_asks_about_a_tensor_that_no_op_uses(compile):
    weight, other = leaf(3), torch.ones(2)

    @compile
    def f(x):
        y = x * weight
        y.register_hook(lambda gradient: gradient * len(other) + other.requires_grad)
        return y.sin().sum()

    for change in (lambda: None, lambda: other.resize_(5), other.requires_grad_):
        change()
        for _ in LONG:
            yield grad(f(torch.randn(3)), weight)


@pytest.mark.parametrize("use", ["root", "once", "tied", "tied later", "hooked", "grad", "inputs"])
def test_a_hook_reads_the_gradient_of_a_later_layer(use):
    @twins(replays=False)
    def scenario(compile):
        first, second, seen = leaf(3), leaf(3), []
        if use == "hooked":
            second.register_hook(lambda g: (seen.append(g), g * 2)[1])
            second.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))

        @compile
        def f(x):
            h = x * first
            h.register_hook(lambda g: g if second.grad is None else g * second.grad)
            return (h * second).sum()

        for _ in LONG:
            first.grad = second.grad = None
            loss = second.sum() if use == "tied" else 0
            loss = f(torch.randn(3)) if use == "root" else loss + f(torch.randn(3))
            loss = loss + second.square().sum() if use == "tied later" else loss
            if use == "grad":
                yield grad(loss, [first, second])
            else:
                loss.backward(inputs=[first] if use == "inputs" else None)
            yield first.grad, second.grad, seen

    scenario()


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("rerun", ["create_graph", "retain_grad"])
def test_a_hook_reads_a_gradient_in_a_pass_that_is_not_recorded(rerun):
    @twins(backend="reference")
    def scenario(compile):
        first, second, seen = leaf(3), leaf(3), []
        second.register_hook(lambda g: seen.append(g))

        @compile
        def f(x):
            h = x * first
            h.register_hook(lambda g: g if second.grad is None else g * second.grad)
            return (middle := h * second).sum(), middle

        for _ in LONG:
            first.grad = second.grad = None
            # This one's pass comes later, inside the same task.
            loss, middle = f(checkpoint(lambda x: x * second, leaf(3), use_reentrant=True))
            if rerun == "retain_grad":
                middle.retain_grad()
            (loss + second.sum()).backward(create_graph=rerun == "create_graph")
            yield first.grad, second.grad, seen

    scenario()


@pytest.mark.parametrize("custom", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_calls_that_await_different_results_settle(custom, checkpointed):
    class Halved(Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / 2

    @twins
    def scenario(compile):
        layer = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2))

        def heads(x):
            h = Halved.apply(layer(x)) if custom else layer(x)
            return h.logsumexp(1), (h @ layer[0].weight).tanh(), (h * 0).sqrt()

        f = compile(heads)
        call = (lambda x: checkpoint(f, x, use_reentrant=False)) if checkpointed else f
        for i in range(14):
            if i == 10 and f is not heads:
                before = f.stats()
            x = torch.randn(5, 4)
            loss = call(x)[0].mean() + call(x)[1].sum() + sum(y.sum() for y in call(x)[:2])
            yield grad(loss, layer[0].weight)
        if f is not heads:
            assert f.stats().recordings == before.recordings, f.explain()
            assert f.stats().eager_calls == before.eager_calls, f.explain()

    scenario()


def rounded():
    return saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float())


def counted():
    count = itertools.count()
    return saved_tensors_hooks(lambda t: (t.detach(), next(count)), lambda p: p[0] + p[1])


def noisy():
    return saved_tensors_hooks(lambda t: t + torch.rand_like(t), lambda t: t)


@pytest.mark.parametrize("hooks", [rounded, counted, noisy])
@pytest.mark.parametrize("start", [0, 4])
def test_lossy_hooks_see_what_eager_saves(hooks, start):
    def gradients(compile):
        torch.manual_seed(0)
        f = compile(nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4), nn.Tanh()))
        for i in LONG:
            with hooks() if i >= start else torch.enable_grad():
                y = f(x := leaf(3, 4))
            yield grad(y.sum(), x)

    with pytest.warns(UserWarning, match="saved-tensor hooks that change what they pack"):
        actual = list(gradients(stoker.compile))
    torch.testing.assert_close(actual, list(gradients(lambda f: f)))


@twins(fullgraph=False, replays=True)
def test_hooks_that_turn_lossy(compile):
    f = compile(lambda x: x.sin().exp() * x)
    for dtype in [torch.float64] * 5 + [torch.bfloat16]:
        with saved_tensors_hooks(lambda t, dtype=dtype: t.to(dtype), lambda t: t.float()):
            y = f(x := leaf(4))
        yield grad(y.sum(), x)


@twins
def test_lossless_hooks_replay(compile):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()).double()
    f = compile(model)
    for hooks in save_on_cpu, lambda: saved_tensors_hooks(torch.clone, lambda t: t):
        for _ in range(5):
            with hooks():
                y = f(x := leaf(6, 4).double())
            yield grad(y.square().sum(), x), model.state_dict()
        assert f is model or y.grad_fn.name() == "StokerBackward"


def misses(f):
    return f.stats().recordings + f.stats().eager_calls if hasattr(f, "stats") else 0


ARGUMENTS = {
    "interior": lambda x: (x * 1,) * 2,
    "view": lambda x: ((base := x * 1)[1:], base),
    "constant": lambda x: (x.detach().clone(),) * 2,
}


@pytest.mark.parametrize("argument", ARGUMENTS)
@pytest.mark.parametrize("returns_it", [False, True])
def test_forward_overwrites_an_argument(argument, returns_it):
    @twins
    def scenario(compile):
        weight = leaf(3)

        def f(h):
            early = h + 1
            h.add_(weight).relu_()
            return h if returns_it else (h * early).sin()

        f = compile(f)
        for i in range(9):
            before = misses(f)
            h, base = ARGUMENTS[argument](x := leaf(3, 3))
            y = f(h)
            if i in (1, 7) and argument != "view":
                h.retain_grad()
            loss = y.sum() + h.square().sum() + base.sum()
            if i == 8:
                loss = grad(loss, weight, create_graph=True)[0].square().sum()
            loss.backward()
            yield y is h, h, h._version, x.grad, weight.grad, h.grad if h.retains_grad else None
            assert i != 6 or misses(f) == before, f.explain()

    scenario()


@twins
def test_forward_overwrites_an_argument_and_the_caller_another(compile):
    f = compile(lambda h, skip: h.tanh_() + skip)
    for _ in LONG:
        skip = (x := leaf(3)) * 2
        skip += f(x + 1, skip)
        yield grad(skip.square().sum(), x)


@twins(fullgraph=False)
def test_overwriting_gives_eagers_errors(compile):
    f = compile(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3)))
    for i in LONG:
        y = f(h := leaf(2, 3) * 1)
        if i == 7:
            h.mul_(2)
        yield error_of(y.sum().backward)
    yield error_of(lambda: f(leaf(2, 3)[:]))
    yield error_of(lambda: f((leaf(4, 3) * 1).chunk(2)[0]))


def test_checkpoint_around_a_batch_norm_under_dynamo():
    def train(compile):
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.GELU()).double()
        f = compile(lambda x: checkpoint(block, x, use_reentrant=False))
        for _ in range(5):
            loss = sum(f(torch.randn(6, 4).double()).square().sum() for _ in range(2))
            yield grad(loss, block[0].weight), [buffer.clone() for buffer in block.buffers()]

    before = stoker.stats().replays
    actual = list(train(lambda f: torch.compile(f, backend="stoker")))
    torch.testing.assert_close(actual, list(train(lambda f: f)))
    assert stoker.stats().replays > before


@twins
def test_backward_updates_a_buffer(compile):
    scale, passes = torch.ones(3), torch.zeros(())

    class Tracked(Function):
        @staticmethod
        def forward(ctx, x):
            return x * scale

        @staticmethod
        def backward(ctx, gradient):
            passes.add_(1)
            scale.lerp_(gradient.abs(), 0.1)
            return gradient * scale

    f = compile(lambda x: Tracked.apply(x).sin())
    for i in range(10):
        before = misses(f)
        loss = f(f(x := leaf(3))).square().sum()
        yield grad(loss, x, create_graph=i == 9)[0].detach(), scale.detach(), passes
        assert i != 8 or misses(f) == before, f.explain()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_checkpoint_around_a_batch_norm(reentrant, where):
    @twins
    def scenario(compile):
        block = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.GELU()).double()
        inner = compile(block) if where == "outside" else block

        def forward(x):
            return checkpoint(inner, x, use_reentrant=reentrant)

        f = compile(forward) if where == "inside" else forward
        for _ in LONG:
            block.zero_grad()
            f(f(leaf(6, 4).double())).square().sum().backward()
            yield block[0].weight.grad, block.state_dict()

    scenario()


calls = []


@torch.library.custom_op("stoker_test::counted_sine", mutates_args=[])
def counted_sine(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    return x.sin()


counted_sine.register_autograd(lambda ctx, gradient: gradient * 2)


def test_forward_that_serves_two_backwards_calls_its_ops_once():
    def f(x):
        h = counted_sine(x).sort().values
        return counted_sine(h).exp().sum(), h.logcumsumexp(0).sum()

    compiled = stoker.compile(f, fullgraph=True)
    for i in range(14):
        calls.clear()
        before = misses(compiled)
        actual = grad(compiled(x := leaf(5))[i % 2], x)
        assert i < 12 or (len(calls), misses(compiled)) == (2, before), compiled.explain()
        torch.testing.assert_close(actual, grad(f(x)[i % 2], x))


def test_rerun_with_a_frozen_parameter_under_dynamo():
    layer = nn.Linear(4, 4).requires_grad_(False)

    def function(x):
        return layer(h := layer(x).tanh()), h

    f = torch.compile(function, backend="stoker")
    for i in LONG:
        y, h = f(x := leaf(2, 4))
        if i > 5:
            assert y.grad_fn.name() == "StokerBackward"
            h.retain_grad()
        torch.testing.assert_close(grad(y.sum(), x), grad(function(x)[0].sum(), x))


def test_a_running_metric_keeps_no_batch():
    layer = nn.Linear(4, 4)
    f = stoker.compile(lambda x: ((h := layer(x)).square().mean(), h.mean()), backend="reference")
    batches, total = [], 0
    for _ in range(12):
        loss, metric = f(x := torch.randn(3, 4))
        batches.append(StorageWeakRef(x.untyped_storage()))
        loss.backward()
        total = total + metric
    del x
    assert metric.grad_fn.name() == "StokerBackward"
    assert sum(not batch.expired() for batch in batches) <= 2
    with pytest.raises(RuntimeError, match="a second time"):
        metric.backward()


@twins(backend="reference")
def test_a_head_has_its_pass_after_the_trunk_is_freed(compile):
    trunk, head = nn.Linear(4, 4), nn.Linear(4, 1)
    f = compile(lambda x: ((h := trunk(x)).square().mean(), head(h).sum()))
    for _ in LONG:
        loss, other = f(x := torch.randn(3, 4))
        loss.backward()
        yield grad(other, head.weight), x


@twins(backend="reference")
def test_rerun_steps_no_scheduler(compile):
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    optimizer.step()
    f = compile(lambda x: (scheduler.step(), layer(h := layer(x)), h))
    for i in LONG:
        _, y, h = f(x := leaf(4))
        if i > 5:
            h.retain_grad()
        yield grad(y.sum(), x), scheduler.last_epoch, scheduler.get_last_lr()


def test_rerun_draws_its_own_numbers_beside_another_thread():
    w, stop, drawn = torch.ones(20000, requires_grad=True), threading.Event(), []

    def function():
        h = nn.functional.dropout(w.exp().log()) * torch.rand(20000) * torch.randint(1, 9, ())
        return h * 2, h

    def draw():
        while not stop.is_set():
            drawn.append(torch.randint(2**62, ()).item())

    f = stoker.compile(function, backend="reference")
    for _ in range(6):
        f()[0].sum().backward()
    (thread := threading.Thread(target=draw)).start()
    try:
        for _ in range(20):
            y, h = f()
            h.retain_grad()
            torch.testing.assert_close(grad(y.sum(), w)[0], y.detach())
    finally:
        stop.set()
        thread.join()
    assert y.grad_fn.name() == "StokerBackward"
    assert len(set(drawn)) == len(drawn)


@pytest.mark.parametrize("reentrant", [False, True])
def test_rerun_of_a_checkpoint_that_draws(reentrant):
    @twins(backend="reference")
    def scenario(compile):
        def function(x):
            h = checkpoint(lambda x: nn.functional.dropout(x).sin(), x, use_reentrant=reentrant)
            return h.exp(), h

        f = compile(function)
        for i in LONG:
            y, h = f(x := leaf(16))
            if i > 5:
                h.retain_grad()
            y.sum().backward()
            yield x.grad

    scenario()


@pytest.mark.parametrize("start", [0, 5])
def test_a_pass_for_some_inputs_skips_the_effects_of_others(start):
    @twins(backend="reference")
    def scenario(compile):
        count, a, b = torch.zeros(()), leaf(3), leaf(3)

        class Count(Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

            @staticmethod
            def backward(ctx, gradient):
                count.add_(1)
                return gradient * 2

        f = compile(lambda x: Count.apply(a * x) * b)
        for i in LONG:
            yield grad(f(torch.ones(3)).sum(), [a, b] if i < start else [b]), count

    scenario()


@pytest.mark.parametrize("kind", ["teacher", "data", "queue"])
def test_stays_eager_if_its_reruns_would_fail(kind):
    @twins(replays=False, backend="reference")
    def scenario(compile):
        layer, teacher, queue = nn.Linear(4, 4), torch.zeros(2000, 4), torch.zeros(300000, 4)

        def function(x):
            h = layer(x)
            if kind == "queue":
                queue[0] = h.detach()
            return layer(h) - teacher, h

        f = compile(function)
        for _ in LONG:
            y, h = f(leaf(4))
            h.retain_grad()
            if kind != "queue":
                (teacher.data if kind == "data" else teacher).add_(0.1)
            y.square().mean().backward()
            yield h.grad

    scenario()


@pytest.mark.parametrize("start", [0, 5])
def test_rerun_lets_an_outer_checkpoint_recompute(start):
    @twins(backend="reference")
    def scenario(compile):
        norm = nn.BatchNorm1d(4)
        f = compile(lambda x: ((h := norm(x).tanh()).sin(), h))
        for i in LONG:
            y, h = checkpoint(f, leaf(5, 4), use_reentrant=False)
            if i >= start:
                h.retain_grad()
            y.sum().backward()
            yield norm.state_dict()

    scenario()


@twins(backend="reference")
def test_rerun_empties_the_store_of_its_hooks(compile):
    f, store = compile(lambda x: ((h := x.tanh()).sin(), h)), {}

    def pack(tensor):
        store[key := object()] = tensor.detach().clone()
        return key

    for i in LONG:
        with saved_tensors_hooks(pack, store.pop):
            y, h = f(x := leaf(4))
        if i > 5:
            h.retain_grad()
        y.sum().backward()
        yield x.grad, len(store)


def late_backwards(f, weight, change=lambda call: None):
    """The first calls get no backward pass, so a rerun has to record it."""
    for call in range(14):
        change(call)
        y = f(torch.randn(3))
        yield y, grad(y[0].sum(), weight) if call >= 5 else None


@twins
def test_a_recorded_rerun_keeps_the_checks_on_what_the_host_read(compile):
    weight, factor = leaf(3), torch.tensor([2.0])
    f = compile(lambda x: (x * weight * factor.tolist()[0],))
    yield from late_backwards(f, weight, lambda call: factor.fill_(2 if call < 10 else 3))


@twins
def test_a_recorded_rerun_keeps_the_numbers_that_are_returned(compile):
    weight = leaf(3)
    f = compile(lambda x: (x * weight, x.sum().item() / 2))
    yield from late_backwards(f, weight)
    if hasattr(f, "stats"):
        assert "Its backward" in f.explain(kernels=True) and f.stats().eager_calls == 0, f.explain()


@twins
def test_a_recorded_rerun_guards_the_arguments_of_a_partial_hook(compile):
    weight, settings = leaf(3), Box(scale=2)
    hook = functools.partial(lambda settings, gradient: gradient * settings.scale, settings)

    @compile
    def f(x):
        (y := x * weight).register_hook(hook)
        return (y.sin(),)

    yield from late_backwards(f, weight, lambda call: setattr(settings, "scale", call // 10 + 2))


@pytest.mark.parametrize("size", [3, 300_000])
def test_a_rerun_does_not_assign_to_data_twice(size):
    @twins(backend="reference")
    def scenario(compile):
        weight, count = leaf(3), torch.zeros(size)

        @compile
        def f(x):
            count.data = count + 1
            return (x * weight * count[:3].clone(), count.sum())

        yield from late_backwards(f, weight)
        yield grad(f(torch.ones(3))[0].sum(), weight, create_graph=True), count

    scenario()
