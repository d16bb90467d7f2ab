"""`torch.compile(backend="stoker")` behaves as eager does, and its graphs are replayed."""

import os
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
from twins import assert_same, error_of, leaf, snapshot

import stoker

STEPS = range(5)
pytestmark = pytest.mark.filterwarnings("error::stoker.EagerWarning")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def through_dynamo(function, **keywords):
    options = {"fullgraph": True}
    return torch.compile(function, backend="stoker", options=options, **keywords)


def matches_eager(program):
    """Compares what the generator `program(compile)` yields. Its last step must only replay."""
    runs = []
    for compile_with in (lambda function, **_: function, through_dynamo):
        torch.manual_seed(0)
        runs.append([])
        counts = []
        for seen in program(compile_with):
            runs[-1].append(snapshot(seen))
            counts.append(stoker.stats())
    assert_same(runs[1], runs[0])
    before, after = counts[-2:]
    assert after.replays > before.replays
    assert (after.recordings, after.eager_calls) == (before.recordings, before.eager_calls)
    return counts


def gradients_match(function, *shapes, reference=None):
    def program(compile_with):
        f = compile_with(function) if compile_with is through_dynamo else reference or function
        for _ in STEPS:
            inputs = [leaf(*shape) for shape in shapes]
            output = f(*inputs)
            yield output, torch.autograd.grad(output.sum(), inputs), torch.rand(())

    matches_eager(program)


def test_a_module_with_buffers_trains():
    def program(compile_with):
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1))
        forward = compile_with(model)
        for _ in STEPS:
            forward(torch.randn(5, 4)).square().mean().backward()
            yield model.state_dict(), [p.grad for p in model.parameters()]

    matches_eager(program)


def test_a_parameter_is_swapped_between_replays():
    def program(compile_with):
        model = nn.Linear(3, 2)
        forward = compile_with(model)
        for step in range(7):
            if step == 3:
                torch.utils.swap_tensors(model.weight, nn.Parameter(torch.ones(2, 3)))
            yield torch.autograd.grad(forward(torch.randn(3)).square().sum(), model.weight)

    matches_eager(program)


def test_graph_breaks_keep_host_code_and_modes():
    def program(compile_with):
        log = []
        note = torch.compiler.disable(lambda value: log.append(value.item()))

        def function(x):
            y = x.sin()
            with torch.no_grad():
                scale = y.abs().max()
                note(scale)
                scale = scale + 1
            return (y * scale).sum()

        function = compile_with(function)
        for _ in STEPS:
            x = leaf(4)
            yield torch.autograd.grad(function(x), x), torch.tensor(log)

    matches_eager(program)


def test_a_graph_may_leave_grad_mode_changed():
    def program(compile_with):
        @compile_with
        def function(x):
            y = x * 2
            torch.set_grad_enabled(False)
            return y + 1

        for _ in STEPS:
            with torch.enable_grad():
                seen = function(torch.randn(3)), torch.is_grad_enabled()
            yield seen

    matches_eager(program)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (torch.optim.AdamW, torch.float32),
        (torch.optim.SGD, torch.float32),
        (torch.optim.SGD, torch.bfloat16),
    ],
)
def test_a_compiled_optimizer_follows_its_scheduler(make, dtype):
    def program(compile_with):
        model = nn.Linear(3, 2, bias=False, dtype=dtype)
        optimizer = make(model.parameters(), 0.1 if dtype == torch.float32 else 0.125)
        schedule = torch.optim.lr_scheduler.ExponentialLR(
            optimizer, 0.8 if dtype == torch.float32 else 0.5
        )
        update = compile_with(optimizer.step)
        for _ in range(8):
            model.weight.grad = torch.randn(2, 3, dtype=dtype)
            update()
            schedule.step()
            yield model.weight

    matches_eager(program)


def test_a_float_that_changes_stays_a_run_time_value():
    def program(compile_with):
        f = compile_with(lambda x, s: ((x * (1 - s)).add(x, alpha=s) / s, x.sum() * (s / 2)))
        for step in range(6):
            yield f(torch.randn(3), 0.5 + step)

    matches_eager(program)


def test_a_float_that_changes_beside_a_half_and_left_of_an_augmented_assignment():
    def function(x, half, scale):
        total = scale * 2
        total += x
        return total, half[0] / scale

    def program(compile_with):
        f = compile_with(function)
        for scale in 1.5, 2.5, 3.5, 131072.0, 131072.0, 131072.0:
            yield f(torch.ones(3), torch.tensor([1000.0]).half(), scale)

    matches_eager(program)


@pytest.mark.parametrize("marked", [False, True])
def test_new_sizes_build_no_kernel_once_a_size_has_varied(marked):
    def program(compile_with):
        weight = leaf(8)
        f = compile_with(
            lambda x: (x * weight).tanh().sum() / len(x), dynamic=None if marked else True
        )
        for rows in (20, 30, 40, 50, 70):
            for _ in range(3):
                x = torch.randn(rows, 8)
                if marked:
                    torch._dynamo.mark_dynamic(x, 0)
                yield torch.autograd.grad(f(x), weight)

    counts = matches_eager(program)
    assert counts[-1].kernels_built == counts[-7].kernels_built


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_same_mask(reentrant):
    def program(compile_with):
        @compile_with
        def f(x):
            return checkpoint(lambda v: F.dropout(v.sin(), 0.5).exp(), x, use_reentrant=reentrant)

        for _ in STEPS:
            x = leaf(6, 6)
            f(x).sum().backward()
            yield x.grad, torch.rand(())

    matches_eager(program)


class ScaledExp(Function):
    @staticmethod
    def forward(ctx, x, y):
        result, rank = x.exp(), y.argsort()
        ctx.save_for_backward(result, y)
        ctx.shift = x + 1
        ctx.mark_non_differentiable(rank)
        return result, rank

    @staticmethod
    def backward(ctx, gradient, _):
        result, y = ctx.saved_tensors
        return gradient * result * y, gradient * ctx.shift


def test_a_custom_function_keeps_its_backward():
    gradients_match(lambda x, y: ScaledExp.apply(x, y)[0].cos(), (4,), (4,))


def test_a_custom_function_checks_what_it_saved():
    f = through_dynamo(lambda x, y: ScaledExp.apply(x, y)[0].sum())
    for step in STEPS:
        y, replays = torch.randn(3), stoker.stats().replays
        loss = f(leaf(3), y)
        assert step < 4 or stoker.stats().replays > replays
        if step not in (0, 4):
            loss.backward()
            continue
        y.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_custom_backward_can_be_differentiated():
    def second_derivative(f, x):
        (slope,) = torch.autograd.grad(f(x), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    def function(x):
        return ScaledExp.apply(x, x.sin())[0].square().sum()

    f, replays = through_dynamo(function), stoker.stats().replays
    for _ in STEPS:
        f(x := leaf(3)).backward()
        assert_same(second_derivative(f, x), second_derivative(function, x))
    assert stoker.stats().replays > replays


def custom_function(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (Function,), methods)


def square(ctx, x):
    ctx.save_for_backward(x)
    ctx.slope = 2 * x
    ctx.result = x * x
    return ctx.result


def slope_without_grad(ctx, gradient):
    with torch.no_grad():
        slope = 2 * ctx.saved_tensors[0]
    return gradient * slope


Round = custom_function(lambda ctx, x: x.round(), lambda ctx, gradient: gradient)
BACKWARDS = {
    "no_grad": slope_without_grad,
    "once_differentiable": once_differentiable(lambda ctx, g: g * ctx.saved_tensors[0]),
    "detach": lambda ctx, g: g * ctx.saved_tensors[0].detach(),
    "grad_mode": lambda ctx, g: g * (2 if torch.is_grad_enabled() else 3),
    "requires_grad": lambda ctx, g: g * (2 if g.requires_grad else 3),
    "layout": lambda ctx, g: g * (2 if g.is_contiguous() else 3),
    "nested_function": lambda ctx, g: g * Round.apply(ctx.saved_tensors[0]),
    "intermediate": lambda ctx, g: g * ctx.slope,
    "output_as_attribute": lambda ctx, g: g * ctx.result,
}


@pytest.mark.parametrize("backward", BACKWARDS.values(), ids=BACKWARDS)
def test_a_custom_backward_runs_as_written(backward):
    function = custom_function(square, backward)

    def second_derivative(f, x):
        (slope,) = torch.autograd.grad(f(x).sin().sum(), x, create_graph=True)
        return slope, error_of((slope * x).sum().backward), x.grad

    def program(compile_with):
        f = compile_with(lambda x: function.apply(x), fullgraph=True)
        for step in range(12):
            x = leaf(3)
            if step == 5:
                yield second_derivative(f, x)
            else:
                gradient = torch.ones(()).expand(3) if step == 6 else torch.ones(3)
                yield torch.autograd.grad(f(x), x, gradient)

    matches_eager(program)


def test_a_custom_backward_reads_the_python_state_of_its_own_time():
    def forward(ctx, x, settings):
        ctx.settings, ctx.parts = settings, {"sizes": [x.shape]}
        return x.sum()

    def backward(ctx, gradient):
        _, _ = ctx.needs_input_grad
        return gradient.expand(ctx.parts["sizes"][0]) * ctx.settings.scale, None

    def program(compile_with):
        function, settings = custom_function(forward, backward), types.SimpleNamespace()
        f = compile_with(lambda x: checkpoint(scaled, x, use_reentrant=False), fullgraph=True)
        scaled = lambda x: function.apply(x.sin(), settings)  # noqa: E731
        for step in range(12):
            settings.scale = 2
            y = f(x := leaf(3))
            settings.scale = 5 if step == 6 else 2
            yield torch.autograd.grad(y, x)

    matches_eager(program)


def test_a_numpy_scalar_kept_for_a_custom_backward_may_change():
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    def program(compile_with):
        reverse = custom_function(forward, lambda ctx, g: (-g * ctx.strength, None))
        f = compile_with(lambda x, k: reverse.apply(x, k).sin().sum(), fullgraph=True)
        for step in STEPS:
            yield torch.autograd.grad(f(x := leaf(3), np.tanh(step)), x)

    matches_eager(program)


def test_a_custom_backward_with_a_side_effect_leaves_the_rest_compiled():
    def program(compile_with):
        log = []
        function = custom_function(lambda ctx, x: x * 2, lambda ctx, g: (log.append(None), g)[1])
        f = compile_with(lambda x: function.apply(x.sin()).cos().sum())
        for _ in STEPS:
            yield torch.autograd.grad(f(x := leaf(3)), x), len(log)

    matches_eager(program)


def test_a_custom_forward_gives_no_gradient_to_what_is_not_its_argument():
    def program(compile_with):
        weight = leaf(3)
        function = custom_function(lambda ctx, x: x * weight, lambda ctx, g: g)
        f = compile_with(lambda x: function.apply(x))
        for _ in STEPS:
            yield f(torch.ones(3)).requires_grad

    matches_eager(program)


def test_a_custom_function_keeps_its_backward_under_vmap():
    class StraightThrough(Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.round())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    def rows(x):
        return torch.vmap(lambda row: StraightThrough.apply(row))(x)

    gradients_match(lambda x: rows(x.sin()).exp(), (2, 3))


def test_a_custom_function_traced_for_another_backend_is_refused():
    backend = torch._dynamo.lookup_backend("stoker")
    f = torch.compile(lambda x: Round.apply(x), backend=lambda *graph: backend(*graph))
    with pytest.raises(RuntimeError, match=r'Give backend="stoker" to torch\.compile itself'):
        f(leaf(3))


def test_a_custom_function_in_a_graph_that_is_split_for_data_parallel():
    class Rounded(nn.Linear):
        def forward(self, x):
            return Round.apply(super().forward(x))

    def program(compile_with):
        model = nn.Sequential(Rounded(600, 600), Rounded(600, 600), nn.Linear(600, 1))
        parallel = DistributedDataParallel(model, bucket_cap_mb=1)
        f = compile_with(parallel)
        for _ in STEPS:
            model.zero_grad()
            with parallel.no_sync():
                f(torch.randn(2, 600)).sum().backward()
            yield model[0].bias.grad

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        matches_eager(program)
    finally:
        torch.distributed.destroy_process_group()


def doubled(_module, values, *_):
    return (values[0] * 2,)


HOOKS = {
    "forward": lambda layer: layer.register_forward_hook(lambda _, __, y: y * 2),
    "forward_pre": lambda layer: layer.register_forward_pre_hook(doubled),
    "backward": lambda layer: layer.register_full_backward_hook(doubled),
    "backward_pre": lambda layer: layer.register_full_backward_pre_hook(doubled),
    "global": lambda _: nn.modules.module.register_module_forward_pre_hook(doubled),
    "global_backward": lambda _: nn.modules.module.register_module_full_backward_hook(doubled),
}


@pytest.mark.parametrize("register", HOOKS.values(), ids=HOOKS)
def test_a_module_hook_is_added_and_removed_between_replays(register):
    def program(compile_with):
        model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        f = compile_with(lambda x: model(x).sum())

        def steps():
            for _ in range(4):
                yield torch.autograd.grad(f(x := leaf(3)), x)

        yield from steps()
        with register(model[0]):
            yield from steps()
        yield from steps()

    matches_eager(program)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_module_hook_is_replaced_inside_a_checkpoint(is_global):
    def program(compile_with):
        layer = nn.Linear(3, 3)
        f = compile_with(lambda x: checkpoint(layer, x, use_reentrant=False).sin().sum())
        register_globally = nn.modules.module.register_module_forward_pre_hook
        register = register_globally if is_global else layer.register_forward_pre_hook
        for hook in doubled, lambda _, inputs: (inputs[0] + 1,):
            with register(hook):
                for _ in range(4):
                    yield torch.autograd.grad(f(x := leaf(3)), x)

    matches_eager(program)


def test_a_late_hook_is_seen_in_a_frame_that_had_no_ops():
    layer = nn.Identity()
    f = through_dynamo(lambda x: layer(x))
    assert f(torch.ones(())) == 1
    layer.register_forward_pre_hook(doubled)
    assert f(torch.ones(())) == 2


def test_other_backends_are_traced_as_ever():
    def other(graph, _inputs):
        targets = [str(node.target) for node in graph.graph.nodes]
        seen.append((torch._dynamo.config.skip_nnmodule_hook_guards, targets))
        return graph

    seen = []
    for backend in "stoker", other:
        torch.compile(lambda x: Round.apply(x), backend=backend)(leaf(3))
    ((skips_hook_guards, targets),) = seen
    assert skips_hook_guards
    assert "autograd_function_apply" in targets


def test_cond_takes_each_branch():
    def program(compile_with):
        def branch(x):
            if compile_with is through_dynamo:
                return torch.cond(x.sum() > 0, torch.sin, torch.exp, (x,))
            return x.sin() if x.sum() > 0 else x.exp()

        f = compile_with(branch)
        for sign in (1, 1, 1, -1, -1, -1, -1, -1):
            x = (torch.rand(3) * sign).requires_grad_()
            yield torch.autograd.grad(f(x).sum(), x)

    matches_eager(program)


def looped(x):
    return while_loop(lambda i, _: i < 3, lambda i, v: (i + 1, v.sin()), (torch.tensor(0), x))[1]


def scanned(x):
    return scan(lambda carry, row: (carry + row, (carry + row).sin()), torch.zeros(3), x)[1]


@torch.compiler.nested_compile_region
def region(x):
    return x.sin()


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (looped, lambda x: x.sin().sin().sin()),
        (scanned, lambda x: x.cumsum(0).sin()),
        (lambda x: map_rows(torch.cos, x), torch.cos),
        (
            lambda x: associative_scan(torch.mul, x, 0, combine_mode="generic"),
            lambda x: x.cumprod(0),
        ),
        (lambda x: region(region(x)), lambda x: x.sin().sin()),
        (torch.vmap(lambda row: row.dot(row)), lambda x: x.square().sum(1)),
    ],
    ids=["while_loop", "scan", "map", "associative_scan", "nested_region", "vmap"],
)
def test_higher_order_ops(function, reference):
    gradients_match(function, (4, 3), reference=reference)


def test_an_opaque_function_with_a_side_effect_still_runs_every_time():
    calls = []

    @torch.compiler.allow_in_graph
    def counted(x):
        calls.append(None)
        return x + 1

    f = torch.compile(lambda x: counted(x).sin(), backend="stoker")
    f(torch.ones(2))
    traced, replays = len(calls), stoker.stats().replays
    for number in range(1, 9):
        f(torch.ones(2))
        assert len(calls) == traced + number
    assert stoker.stats().replays > replays


def test_pytorchs_compiled_autograd():
    def program(compile_with):
        model, log = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), []
        model[0].weight.register_hook(lambda gradient: gradient * 2)
        model[2].weight.register_hook(torch.compiler.disable(lambda _: log.append(None)))
        with torch._dynamo.config.patch(compiled_autograd=True):
            step = compile_with(lambda x: model(x).square().sum().backward())
            for _ in range(6):
                model.zero_grad()
                step(torch.randn(2, 3))
                yield [p.grad for p in model.parameters()], len(log)

    matches_eager(program)


def test_dynamo_traces_no_frame_of_ours(monkeypatch):
    traced, compile_frame = [], torch._dynamo.convert_frame._compile

    def spy(code, *args, **kwargs):
        traced.append(code)
        return compile_frame(code, *args, **kwargs)

    @through_dynamo
    def step(x, create_graph):
        y = checkpoint(torch.sin, ScaledExp.apply(x, x)[0], use_reentrant=False).sum()
        with stoker.compiled_autograd():
            return torch.autograd.grad(y, x, create_graph=create_graph)

    monkeypatch.setattr(torch._dynamo.convert_frame, "_compile", spy)
    # torch 2.11 traces a helper of `autograd.grad`, whatever the backend.
    torch.compile(lambda x: torch.autograd.grad(x.sum(), x), backend="eager")(leaf(3))
    torchs_own = [c for c in traced if c.co_filename != __file__]
    torch.compiler.reset()
    traced.clear()

    for create_graph in (False, False, False, True):
        step(leaf(3), create_graph)
    traced = [c for c in traced if c not in torchs_own]
    assert traced
    assert [c for c in traced if c.co_filename != __file__ or c.co_name.startswith("call_")] == []


def test_an_error_is_eagers_own_and_shows_the_users_line():
    def pick(x, index):
        return x[index] + 1

    f, replays = through_dynamo(pick), stoker.stats().replays
    for _ in STEPS:
        f(torch.ones(3), torch.tensor([1]))
    assert stoker.stats().replays > replays
    with pytest.raises(IndexError, match="out of bounds") as caught:
        f(torch.ones(3), torch.tensor([3]))
    lines = [(os.fspath(entry.path), entry.lineno + 1) for entry in caught.traceback]
    assert (__file__, pick.__code__.co_firstlineno + 1) in lines


@pytest.mark.parametrize(
    "keywords", [{"options": {"rng": "quick"}}, {"options": {"quick": 1}}, {"mode": "quick"}]
)
def test_a_wrong_option_is_named(keywords):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="quick"):
        torch.compile(torch.sin, backend="stoker", **keywords)(torch.ones(2))


@pytest.mark.parametrize("page", ["torch-compile.md", "compiled-autograd.md"])
def test_the_manuals_sample_replays(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    before = stoker.stats().replays
    exec(text.partition("```python\n")[2].partition("```")[0], {"__name__": "sample"})
    assert stoker.stats().replays > before


def test_step_that_makes_a_module_replays_beside_dynamo():
    layers = torch.nn.ModuleList([torch.nn.Tanh(), torch.nn.ReLU()])
    step = stoker.compile(lambda x: layers[:-1][0](x), fullgraph=True)
    other = torch.compile(lambda x: x + 1, backend="eager")
    for _ in range(6):
        step(other(torch.ones(3)))
    assert step.stats().replays >= 3, step.explain()
