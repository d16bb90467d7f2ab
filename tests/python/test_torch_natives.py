"""Native code of torch reads, writes and calls nothing unseen: it is guarded, or refused."""

import functools
import operator
import threading
import weakref

import pytest
import torch
from replaying import WARM, compiled, ones
from scenarios import Box, assert_replay_sees, item_setter, of_tensor, refused, replays, setter

import stoker


@pytest.fixture(autouse=True)
def restore_the_settings():
    yield
    torch.set_autocast_dtype("cpu", torch.bfloat16)
    torch.backends.cudnn.benchmark = False


# Hooks and closures that are not functions.


def scale_by(table, grad):
    return grad * table["scale"]


def hooked(register):
    weight, table = torch.ones(3, requires_grad=True), {"scale": 2}
    kept = register(weight, functools.partial(scale_by, table))

    def f():
        weight.grad = None
        weight.sum().backward()
        return weight.grad.clone()

    return f, item_setter(table, "scale", 3), lambda: kept is None


@replays
def test_a_partial_that_hooks_a_parameter():
    return hooked(torch.Tensor.register_hook)


@replays
def test_a_partial_that_hooks_an_accumulator():
    def register(weight, hook):
        node = weight.view_as(weight).grad_fn.next_functions[0][0]
        node.register_prehook(functools.partial(lambda hook, grads: (hook(grads[0]),), hook))
        return node

    return hooked(register)


@replays
def test_a_partial_that_hooks_an_intermediate():
    table = {"scale": 2}
    hook = functools.partial(scale_by, table)

    def f():
        hidden = (x := torch.ones(3, requires_grad=True)) * 1
        hidden.register_hook(hook)
        return torch.autograd.grad(hidden.sum(), x)

    return f, item_setter(table, "scale", 3)


@refused("the length of")
def test_a_list_that_a_hook_grows():
    weight, seen = torch.ones(3, requires_grad=True), []
    weight.register_hook(seen.append)
    return lambda: torch.autograd.grad(weight.sum(), weight), lambda: None, seen.__len__


@replays
def test_a_list_that_a_hook_of_the_call_grows():
    def f():
        hidden = (x := torch.ones(3, requires_grad=True)) * 1
        hidden.register_hook(seen.append)
        return torch.autograd.grad(hidden.sum(), x)

    seen = []
    return f, lambda: None, seen.__len__


@replays
def test_a_partial_that_is_an_optimizers_closure():
    weight, table = torch.ones(3, requires_grad=True), {"scale": 2}
    optimizer = torch.optim.SGD([weight], 0.1)

    def loss(table):
        optimizer.zero_grad()
        (weight * table["scale"]).sum().backward()

    closure = functools.partial(loss, table)
    return lambda: optimizer.step(closure), item_setter(table, "scale", 3), lambda: weight


@refused("grad_fn")
def test_a_hook_on_an_earlier_node():
    hidden, calls = torch.ones(3, requires_grad=True) * 2, []

    def look():
        hidden.sum().backward(retain_graph=True)
        return len(calls)

    return lambda: hidden.grad_fn.register_prehook(calls.append) and None, lambda: None, look


# The state of torch and of threads.


@replays
def test_a_setting_of_torch():
    def f():
        with torch.autocast("cpu"):
            return torch.ones(2, 2) @ torch.ones(2, 2)

    torch.set_autocast_dtype("cpu", torch.bfloat16)
    return f, lambda: torch.set_autocast_dtype("cpu", torch.float16)


@replays
def test_a_setting_that_the_call_makes():
    def f():
        torch.backends.cudnn.benchmark = True

    def look():
        return torch.backends.cudnn.benchmark

    return f, setter(torch.backends.cudnn, "benchmark", False), look


@replays
def test_the_dtype_that_a_gradient_is_given():
    weight = torch.ones(3, requires_grad=True)

    def f():
        return torch.autograd.grad((weight / 3).sum(), weight)[0]

    return f, setter(weight, "grad_dtype", torch.bfloat16)


@refused("`eval`")
def test_a_callback_that_looks_at_its_caller():
    return lambda scale=2: ones() * next(map(eval, ["scale"])), lambda: None


def custom_op(name, body):
    schema = "(Tensor x) -> Tensor"
    return torch.library.custom_op(f"natives::{name}", body, mutates_args=(), schema=schema)


@refused("both it and a custom op use `box.scale`")
def test_a_setting_that_a_custom_op_reads_in_between():
    box = Box(scale=1)
    op = custom_op("scaled", lambda x: x * box.scale)

    def f():
        box.scale = 3
        y = op(ones())
        box.scale = 1
        return y

    return f, lambda: None


@refused("both it and a custom op use `calls`")
def test_a_list_that_a_custom_op_grows():
    calls = []
    op = custom_op("counted", lambda x: calls.append(1) or x + 0)
    return lambda: op(ones()) * (len(calls) > 7), lambda: None


def descending():
    weight = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], 1.0)
    return (
        weight,
        optimizer,
        lambda: (optimizer.zero_grad(), (weight * 1).backward(), optimizer.step()),
    )


@refused("both it and a custom op use")
def test_a_rate_that_a_custom_op_sets():
    (weight, optimizer, descend), rate = descending(), torch.tensor(1.0)
    group = optimizer.param_groups[0]
    op = custom_op("rated", lambda x: operator.setitem(group, "lr", float(x)) or x + 0)
    return lambda: (op(rate), descend()), lambda: rate.fill_(3), lambda: weight


@refused("both it and a custom op use `scheduler._last_lr`")
def test_a_rate_that_a_custom_op_reads_after_the_scheduler():
    _, optimizer, descend = descending()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    op = custom_op("scheduled", lambda x: x * scheduler.get_last_lr()[0])
    return lambda: (descend(), scheduler.step(), op(ones())), lambda: None


@replays
def test_a_setting_that_only_a_custom_op_reads():
    box, log = Box(scale=1), []
    op = custom_op("logged", lambda x: stoker.defer(log.append, 1) or x * box.scale)
    return lambda: op(ones()), setter(box, "scale", 3), log.__len__


@refused("a lock")
def test_a_lock_that_is_taken():
    lock = threading.Lock()

    def f():
        with lock:
            return ones()

    return f, lambda: None


@refused("Store.add`, native code whose effects cannot be seen")
def test_a_store():
    store = torch.distributed.HashStore()
    return lambda: store.add("calls", 1) and None, lambda: None, lambda: store.add("calls", 0)


def restored(prepare):
    generator = torch.Generator().manual_seed(0)
    state = generator.get_state()

    def f():
        generator.set_state(prepare(state))
        return torch.randn(2, generator=generator)

    return f, lambda: None


@refused("Generator.set_state")
def test_a_generator_that_is_restored():
    return restored(lambda state: state)


@refused("Generator.set_state")
def test_a_generator_that_is_restored_from_a_copy():
    return restored(torch.clone)


@refused("prim::tolist")
def test_a_script_that_reads_memory():
    unit = torch.jit.CompilationUnit(
        "def first(x):\n  values: List[float] = x.tolist()\n  return x * values[0]\n"
    )
    first = unit.first
    return of_tensor(first, [1.0], [3.0])


@refused("`torch._C._cpu._init_amx`, native code whose effects cannot be seen")
def test_a_function_of_torch_that_is_not_listed():
    return lambda: torch._C._cpu._init_amx(), lambda: None


def test_a_scripted_function_of_plain_ops_replays():
    gelu = torch.jit.CompilationUnit(
        "def gelu(x, k: float):\n  return x * torch.sigmoid(k * x)\n"
    ).gelu
    assert_replay_sees(lambda: of_tensor(lambda x: gelu(x, 1.7), [1.0], [3.0]))


def test_a_backward_pass_may_not_use_a_number_that_its_forward_only_passed_on():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.scale = scale.item()
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.scale, None

    f = compiled(lambda x, scale: Scaled.apply(x, scale).sum(), fullgraph=False)
    with pytest.warns(stoker.EagerWarning, match="a value that varies in its forward pass"):
        for scale in [2.0] * 8 + [3.0]:
            x = torch.ones(1, requires_grad=True)
            assert torch.autograd.grad(f(x, torch.tensor(scale)), x)[0] == scale


def test_an_unpack_hook_inside_a_compiled_forward_is_guarded():
    box = Box(scale=1)

    def f(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: t * box.scale):
            return x.square().sum()

    f = compiled(f)
    for box.scale in [1] * 6 + [3] * 6:
        x = torch.ones(1, requires_grad=True)
        assert torch.autograd.grad(f(x), x)[0] == 2 * box.scale
    assert f.stats().replays >= 8, f.explain()


def test_a_compiled_forward_lets_what_it_reached_weakly_die():
    boxes = [Box()]
    reference, x = weakref.ref(boxes[0]), torch.ones(1, requires_grad=True)
    f = compiled(lambda: x * (reference() is not None))
    for _ in range(WARM):
        f().backward()
    assert f.stats().replays > 0
    boxes.clear()
    assert reference() is None and f() == 0
