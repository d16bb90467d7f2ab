"""PyTorch's `op_db`, `module_db` and `optim_db`, as entries that each yield some samples."""

import copy
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from .trial import Copy, Program, Sample, seed

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64)

# These return uninitialised memory, so only their dtypes, sizes and strides are compared.
UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


@dataclass
class Entry:
    name: str
    samples: Callable[["Choice"], Iterator[Sample]]


@dataclass
class Choice:
    """Which of an entry's samples to run."""

    seed: int = 0
    count: int | None = None
    """For each dtype; all of them if None."""
    dtypes: tuple[torch.dtype, ...] = DTYPES
    device: str = "cpu"

    def pick(self, key: str, make: Callable[[], Iterator]) -> list[tuple[int, object]]:
        seed(self.seed, self.device)
        random.seed(self.seed)
        numbered = list(enumerate(make()))
        count = min(self.count or len(numbered), len(numbered))
        return random.Random(f"{self.seed} {key}").sample(numbered, count)


def with_gradients(function: Callable, parameters: list[torch.Tensor]) -> Callable:
    """Also gives the gradients of all that needs one, under cotangents that vary by element."""

    def step(*tensors):
        outputs = function(*tensors)
        roots = [out for out in outputs if isinstance(out, torch.Tensor) and out.requires_grad]
        leaves = [leaf for leaf in (*tensors, *parameters) if leaf.requires_grad]
        gradients = []
        if roots and leaves:
            cotangents = [
                ((torch.arange(root.numel(), device=root.device) % 7 - 2) / 4)
                .to(root.dtype)
                .view(root.shape)
                for root in roots
            ]
            gradients = torch.autograd.grad(roots, leaves, cotangents, allow_unused=True)
        return [o.detach() if isinstance(o, torch.Tensor) else o for o in outputs], gradients

    return step


def flat(result) -> list:
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in flat(item)]
    return [result]


def calling(function: Callable, args, kwargs, parameters: list, copy_of: Copy) -> Program:
    """A program whose arguments are the tensors among `args` and `kwargs`."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]

    def fill(item, supply):
        if isinstance(item, torch.Tensor):
            return supply.pop()
        if type(item) in (tuple, list):
            return type(item)([fill(each, supply) for each in item])
        if type(item) is dict:
            return {key: fill(each, supply) for key, each in item.items()}
        return item

    def forward(*given):
        filled_args, filled_kwargs = fill((args, kwargs), list(given[::-1]))
        return flat(function(*filled_args, **filled_kwargs))

    return Program(
        with_gradients(forward, parameters),
        lambda: [copy_of(x).requires_grad_(x.requires_grad) for x in tensors],
    )


def op_samples(op, choice: Choice) -> Iterator[Sample]:
    for dtype in [dtype for dtype in choice.dtypes if op.supports_dtype(dtype, choice.device)]:
        backward = op.supports_autograd and dtype in op.supported_backward_dtypes(choice.device)
        make = functools.partial(op.sample_inputs, choice.device, dtype, requires_grad=backward)
        picked = choice.pick(f"{op.full_name} {dtype}", make)
        for turn, (number, sample) in enumerate(picked):
            # A slice alternates between the layouts, and a full run takes both.
            for gaps in (False, True) if choice.count is None else (turn % 2 == 1,):
                gaps &= "sparse" not in op.name
                shown = sample.noncontiguous() if gaps else sample
                yield Sample(
                    f"{dtype} sample {number}{' non-contiguous' * gaps}",
                    functools.partial(calling, op.op, (shown.input, *shown.args), shown.kwargs, []),
                    has_values=op.name not in UNINITIALISED,
                )


def op_entries() -> list[Entry]:
    from torch.testing._internal import common_methods_invocations as invocations

    # Random ops reseed the generator around themselves. Here it is seeded before every call.
    invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return [
        Entry(op.full_name, functools.partial(op_samples, op))
        for op in invocations.op_db
        if op.supported_dtypes("cpu")
    ]


def module_program(module: torch.nn.Module, given, copy_of: Copy) -> Program:
    module = copy.deepcopy(module)._apply(copy_of)
    program = calling(module, given.args, given.kwargs, list(module.parameters()), copy_of)
    program.state = lambda: list(module.buffers())
    return program


def module_samples(info, choice: Choice) -> Iterator[Sample]:
    dtypes = [dtype for dtype in choice.dtypes if dtype in info.dtypes]
    modes = (True, False) if info.train_and_eval_differ else (True,)
    for dtype, training in itertools.product(dtypes, modes):
        make = functools.partial(
            info.module_inputs_func, info, choice.device, dtype, True, training
        )
        for number, sample in choice.pick(f"{info.name} {dtype}", make):
            built, given = sample.constructor_input, sample.forward_input
            module = (
                info.module_cls(*built.args, **built.kwargs)
                .to(choice.device, dtype)
                .train(training)
            )
            if info.is_lazy:
                module(*given.args, **given.kwargs)
            yield Sample(
                f"{dtype} sample {number} training={training}",
                functools.partial(module_program, module, given),
                replays=2,
            )


def module_entries() -> list[Entry]:
    from torch.testing._internal.common_modules import module_db

    return [Entry(info.name, functools.partial(module_samples, info)) for info in module_db]


def optimizer_program(info, options: dict, start: list[torch.Tensor], copy_of: Copy) -> Program:
    x, weight, bias = [copy_of(tensor).requires_grad_(i > 0) for i, tensor in enumerate(start)]
    optimizer = info.optim_cls([weight, bias], **copy.deepcopy(options))

    def closure():
        optimizer.zero_grad()
        loss = (x @ weight + bias).sin().square().mean()
        loss.backward()
        if info.only_supports_sparse_grads:
            weight.grad, bias.grad = weight.grad.to_sparse(), bias.grad.to_sparse()
        return loss.detach()

    def step():
        if info.step_requires_closure:
            return optimizer.step(closure)
        loss = closure()
        optimizer.step()
        return loss

    return Program(step, state=lambda: [weight, bias, optimizer.state_dict()["state"]])


def optimizer_samples(info, choice: Choice) -> Iterator[Sample]:
    from torch.testing._internal import common_optimizers

    for dtype in [dtype for dtype in choice.dtypes if dtype in (torch.float32, torch.float64)]:
        make = functools.partial(
            common_optimizers._get_optim_inputs_including_global_cliquey_kwargs,
            *(choice.device, dtype, info, ("differentiable",)),
        )
        for _, sample in choice.pick(f"{info.name} {dtype}", make):
            start = [
                torch.randn(shape, dtype=dtype, device=choice.device)
                for shape in ((6, 5), (5, 9), (1, 9))
            ]
            yield Sample(
                f"{dtype} {sample.kwargs}",
                functools.partial(optimizer_program, info, sample.kwargs, start),
                replays=4,
            )


def optimizer_entries() -> list[Entry]:
    from torch.testing._internal.common_optimizers import optim_db

    return [Entry(info.name, functools.partial(optimizer_samples, info)) for info in optim_db]
