"""torch's tools for modules do to a compiled module, and to its original, what they do to any."""

import copy
import io
from pathlib import Path

import pytest
import torch
from replaying import WARM, compiled, replayed, same, warmed
from torch import nn
from torch.nn.utils import parametrizations, parametrize

X = torch.linspace(-1, 1, 6).view(2, 3)
FIXTURE = Path(__file__).parent / "fixtures" / "compiled_module.pt"

on_either = pytest.mark.parametrize("on_compiled", [False, True])


def train(module):
    """Leaves its last loss, and so that graph, alive."""
    for _ in range(WARM):
        module.zero_grad()
        loss = module(X.to(next(module.parameters()).dtype)).square().sum()
        loss.backward()
    return loss, {name: p.grad for name, p in module.named_parameters()}


class Twins:
    """A plain module, and an equal one with its compiled form."""

    def __init__(self, make, on_compiled):
        torch.manual_seed(0)
        self.plain = make()
        torch.manual_seed(0)
        self.original = make()
        self.fast = compiled(self.original)
        self.targets = self.plain, self.fast if on_compiled else self.original

    def agree(self):
        replays = self.fast.stats().replays
        self.outcome = train(self.fast)
        same(self.outcome, train(self.plain))
        same(self.fast.state_dict(), self.plain.state_dict())
        assert self.fast.stats().replays > replays, self.fast.explain()


@on_either
@pytest.mark.parametrize("when", ["before compiling", "before a call", "after replays"])
def test_a_parametrization_comes_and_goes(when, on_compiled):
    def make():
        layer = nn.Linear(3, 2)
        return parametrizations.weight_norm(layer) if when == "before compiling" else layer

    twins = Twins(make, on_compiled)
    if when == "after replays":
        twins.agree()
    for module in twins.targets:
        if when != "before compiling":
            parametrizations.weight_norm(module)
        parametrize.register_parametrization(module, "bias", nn.Tanh())
    for module in twins.plain, twins.fast:
        module.weight = torch.arange(6.0).view(2, 3)
    same((twins.fast.weight, twins.original.bias), (twins.plain.weight, twins.plain.bias))
    assert parametrize.type_before_parametrizations(twins.fast) is nn.Linear
    twins.agree()
    same(train(copy.deepcopy(twins.fast)), twins.outcome)
    for module in twins.targets:
        parametrize.remove_parametrizations(module, "bias")
        parametrize.remove_parametrizations(module, "weight")
    twins.agree()
    assert twins.fast.__class__ is type(twins.original) is nn.Linear


def test_a_module_with_slots_takes_a_parametrization():
    class Slotted(nn.Linear):
        __slots__ = ("spare",)

    twins = Twins(lambda: Slotted(3, 2), on_compiled=True)
    for module in twins.targets:
        parametrizations.weight_norm(module)
    twins.agree()


def test_a_lazy_module_becomes_what_it_should():
    fast = compiled(nn.LazyLinear(2), fullgraph=False)
    train(fast)
    assert fast.weight.shape == (2, 3) and not isinstance(fast, nn.LazyLinear)


def swap_weight(module):
    torch.utils.swap_tensors(module.weight, nn.Parameter(torch.ones(2, 3)))


def load_ones(module):
    module.load_state_dict({name: torch.ones_like(x) for name, x in module.state_dict().items()})


@pytest.fixture
def swapping_on_conversion():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


SWAPS = [swap_weight, load_ones, nn.Module.double]


@on_either
@pytest.mark.usefixtures("swapping_on_conversion")
@pytest.mark.parametrize("swap", SWAPS)
def test_parameters_are_swapped_between_replays(swap, on_compiled):
    twins = Twins(lambda: nn.Linear(3, 2), on_compiled)
    for _ in range(2):
        twins.agree()
        for module in twins.targets:
            swap(module)
    twins.agree()


@pytest.mark.usefixtures("swapping_on_conversion")
@pytest.mark.parametrize("swap", [swap_weight, load_ones])
def test_parameters_and_optimizer_state_are_swapped_under_a_whole_step(swap):
    def run(compile_):
        torch.manual_seed(0)
        model = nn.Linear(3, 2)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        step = compile_(
            lambda: (optimizer.zero_grad(), model(X).square().sum().backward(), optimizer.step())
        )
        for number in range(2 * WARM):
            if number == WARM:
                swap(model)
                for tensor in optimizer.state[model.bias].values():
                    torch.utils.swap_tensors(tensor, tensor * 2)
            step()
        return step, model.state_dict()

    step, actual = run(compiled)
    same(actual, run(lambda function: function)[1])
    with replayed(step):
        step()


class Scaled(nn.Module):
    __constants__ = ("scale",)
    __jit_unused_properties__ = ("unscriptable",)
    sizes: list[int]

    def __init__(self):
        super().__init__()
        self.inner, self.scale, self.sizes = nn.Linear(3, 2), 2.0, []

    @property
    def unscriptable(self):
        return lambda: None

    def forward(self, x):
        return self.inner(x) * self.scale + len(self.sizes)


@on_either
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("make", [Scaled, lambda: nn.Sequential(nn.Linear(3, 2), nn.Tanh())])
def test_a_module_is_scripted(make, on_compiled):
    twins = Twins(make, on_compiled)
    twins.agree()
    parent = nn.Sequential(twins.targets[1])
    for module in twins.targets[1], parent:
        same(torch.jit.script(module)(X), twins.plain(X))
    assert parent[0] is twins.targets[1]
    twins.agree()


def reloaded(value, allowed):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    with torch.serialization.safe_globals(allowed):
        return torch.load(file, weights_only=True)


@pytest.mark.parametrize("class_of", [type, lambda module: module.__class__])
def test_a_module_loads_with_weights_only_once_its_classes_are_allowed(class_of):
    fast = compiled(nn.Sequential(nn.Linear(3, 2), nn.Tanh()).requires_grad_(False))
    expected = warmed(fast, X)
    same(reloaded(fast.state_dict(), []), fast.state_dict())
    same(warmed(reloaded(fast, [class_of(module) for module in fast.modules()]), X), expected)


def test_a_module_that_the_first_release_saved_still_loads():
    """The file is what that release's `torch.save` wrote. Never make it anew."""
    fast = torch.load(FIXTURE, weights_only=False).requires_grad_(False)
    same(warmed(fast, X), (X @ torch.arange(6.0).view(2, 3).T / 10 + 0.5).tanh())


def test_another_of_its_kind_is_not_compiled():
    kind = type(compiled(nn.Sequential()))
    for other in kind(nn.ReLU()), kind().append(nn.ReLU()):
        same(copy.deepcopy(other)(X), X.relu())
        assert not hasattr(other, "stats")
