"""A replay warns as eager does."""

import functools
import threading
import warnings

import numpy as np
import pytest
import torch
import torch._dynamo  # Otherwise a custom op's first call imports it, which adds a filter.
import torch.nn.functional as F
from replaying import compiled, ones, replayed, warmed
from torch import nn
from torch.autograd import Function, grad
from twins import assert_same, leaf

import stoker

LONG = range(10)


class Clipped(UserWarning):
    def __init__(self, count):
        super().__init__(f"{count} values were clipped")


def plain(x):
    warnings.warn("careful", FutureWarning, stacklevel=1)
    return x * 2


def twice(x):
    return plain(plain(x))


def at_the_caller(x):
    warnings.warn("careful", stacklevel=2)
    return x * 2


def of_its_own_class(x):
    warnings.warn(Clipped(3), stacklevel=1)
    return x * 2


REGISTRY = {}


def explicit(x):
    warnings.warn_explicit("careful", UserWarning, "elsewhere.py", 7, registry=REGISTRY)
    return x * 2


def ignored_inside(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        x = of_its_own_class(x)
    return plain(x)


def forced_inside(x):
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        return plain(x)


def listed_inside(x):
    with warnings.catch_warnings(record=True) as caught:
        x = plain(x)
    return x + len(caught)


def filtered_for_good(x):
    x = of_its_own_class(x)
    warnings.filterwarnings("ignore", category=FutureWarning)
    return plain(x)


def caught_as_an_error(x):
    try:
        return plain(x)
    except FutureWarning:
        return x - 1


op = torch.library.custom_op(
    "stoker_warnings::plain", plain, mutates_args=(), schema="(Tensor x) -> Tensor"
)

FUNCTIONS = {
    **{
        function.__name__: function
        for function in (
            plain,
            twice,
            at_the_caller,
            of_its_own_class,
            explicit,
            ignored_inside,
            forced_inside,
            listed_inside,
            filtered_for_good,
            caught_as_an_error,
        )
    },
    "torch's Python": lambda x: F.softmax(x),
    "a binding": lambda x: torch.tensor(x),
    "a lowered op": lambda x: x[:1].var().isnan(),
    "an op left to ATen": lambda x: x[:1].to(torch.complex64).var().isnan(),
    "NumPy": lambda x: x.clamp(min=float(np.log(0.0))),
    "a custom op": lambda x: op(x),
}


def story(call, actions):
    """What calls give, show and raise, under each filter in turn."""
    events = []
    for action in actions:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            for _ in LONG:
                try:
                    result = call(ones())
                    events.append([result, call(ones())])
                except Warning as error:
                    events.append([type(error).__name__, str(error)])
                events.append([(w.category, str(w.message), w.filename, w.lineno) for w in caught])
                events.append(repr(warnings.filters))
    return events


@pytest.mark.parametrize("first", ["always", "default", "ignore"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_under_each_filter(name, first):
    actions = [first, "once", "error", "always", "module", "ignore", "default"]
    f = compiled(FUNCTIONS[name])
    assert_same(story(f, actions), story(FUNCTIONS[name], actions))
    assert f.stats().replays >= 100, f.explain()


def test_one_that_eager_has_shown_already_is_still_learnt():
    f = compiled(plain)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        plain(ones())
        warmed(f, ones())
    assert len(caught) == 1
    with pytest.warns(FutureWarning, match="careful"), replayed(f):
        f(ones())
    assert all(type(mark) in (int, bool) for mark in globals()["__warningregistry__"].values())


def test_an_error_comes_at_eagers_point():
    before, after = torch.zeros(3), torch.zeros(3)
    f = compiled(lambda x: after.add_(plain(before.add_(x))))
    with pytest.warns(FutureWarning):
        warmed(f, ones())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "care", module=__name__)
        with pytest.raises(FutureWarning, match="careful"):
            f(ones())
    assert (before[0], after[0]) == (6, 30)
    assert "the filter for its FutureWarning changed to 'error'" in f.explain()


def test_a_replaced_showwarning(monkeypatch):
    f, shown = compiled(plain), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warmed(f, ones())
        warnings.simplefilter("always")
        monkeypatch.setattr(warnings, "showwarning", lambda message, *_: shown.append(str(message)))
        with replayed(f):
            f(ones())
    assert shown == ["careful"]


def test_one_behind_a_cache_comes_once_for_each_filling():
    warn_once = functools.cache(lambda text: warnings.warn(text, stacklevel=1))
    f = compiled(lambda x: (warn_once("careful"), x * 2)[1])
    for _ in range(3):
        warn_once.cache_clear()
        with pytest.warns(UserWarning, match="careful") as caught:
            warmed(f, ones())
        assert len(caught) == 1


def test_another_threads_are_not_taken_for_the_calls():
    started, done = threading.Event(), threading.Event()

    def wait(x):
        started.set()
        done.wait()
        return x * 2

    waits = torch.library.custom_op(
        "stoker_warnings::wait", wait, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    f = compiled(lambda x: waits(x))
    with pytest.warns(FutureWarning) as caught:
        for _ in range(5):
            thread = threading.Thread(target=lambda: (started.wait(), plain(1), done.set()))
            thread.start()
            f(ones())
            thread.join()
            started.clear()
            done.clear()
    assert len(caught) == 5 and f.stats().replays > 0


def test_one_that_holds_a_tensor_runs_eagerly():
    f = stoker.compile(lambda x: warnings.warn(UserWarning("large", x.shape, [x.dim()])))  # noqa: B028
    with pytest.warns(UserWarning) as caught:
        for _ in LONG:
            f(ones())
    assert len(caught) == len(LONG) + 1 and f.stats().replays == 0
    assert any("holds more than numbers and strings" in str(w.message) for w in caught)


class Noisy(Function):
    @staticmethod
    def forward(ctx, x):
        return of_its_own_class(x)

    @staticmethod
    def backward(ctx, gradient):
        return plain(gradient)


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("engine", ["autograd", "compiled autograd"])
def test_forward_and_backward(second_order, engine):
    def function(x):
        return Noisy.apply(x).sin().sum()

    def step(f, x):
        y = f(x.requires_grad_())
        if engine == "autograd":
            return grad(y, x, create_graph=second_order)[0].detach()
        with stoker.compiled_autograd(backend="reference"):
            return grad(y, x, create_graph=second_order)[0].detach()

    def backward_is_an_error(f):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", FutureWarning)
            with pytest.raises(FutureWarning, match="careful"):
                step(f, ones())

    f, actions = compiled(function), ["default", "always", "error", "always"]
    actual, expected = (story(functools.partial(step, g), actions) for g in (f, function))
    assert_same(actual, expected)
    assert f.stats().replays >= (10 if second_order else 100)
    backward_is_an_error(f)


@pytest.mark.parametrize("door", ["step", "forward", "compiled autograd"])
def test_autograds_own_nodes(door):
    """Each backward pass through this cast warns that it discards the imaginary part."""

    def loss(x):
        return x.to(torch.complex64).to(torch.float32).sum()

    def step(x):
        return grad(loss(x), x)

    scope = stoker.compiled_autograd(backend="reference")
    f = compiled(step if door == "step" else loss)

    def call(x):
        if door != "compiled autograd":
            return f(x) if door == "step" else grad(f(x), x)
        with scope:
            return step(x)

    def texts(function):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in LONG:
                function(leaf(3))
        return [str(w.message) for w in caught]

    torch.set_warn_always(True)
    try:
        assert texts(call) == texts(step) != []
    finally:
        torch.set_warn_always(False)
    assert (scope if door == "compiled autograd" else f).stats().replays > 0
    assert len(texts(call)) <= 1


def test_a_module_in_a_training_step():
    def scenario(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Softmax())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @compile
        def step(x):
            optimizer.zero_grad()
            F.mse_loss(model(x), x[:1]).backward()
            optimizer.step()
            return model[0].weight.detach().clone()

        return step, story(step, ["default", "error", "always"])

    step, actual = scenario(compiled)
    assert_same(actual, scenario(lambda f: f)[1])
    assert step.stats().replays >= 35


def test_through_dynamo():
    f = torch.compile(lambda x: x[:1].var().isnan(), backend="stoker")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(3):
            f(ones())
    before = stoker.stats().replays
    with pytest.warns(UserWarning, match="degrees of freedom") as caught:
        f(ones())
    assert [w.filename for w in caught] == [__file__] and stoker.stats().replays == before + 1
