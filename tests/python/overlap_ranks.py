"""What each of two gloo ranks runs for test_distributed.py, on models with several buckets.

Each case trains from one seed under eager's DDP and then with stoker, and prints its name if the
two agree. Arguments name the cases to run, which are otherwise all.
"""

import contextlib
import dataclasses
import datetime
import gc
import sys
import warnings
from collections.abc import Callable
from itertools import pairwise

import torch

# Optimizers import this on first use. Imported once a group exists, it holds that group for good.
import torch._dynamo
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import stoker

STEPS = 6
#: A weight is one megabyte, which fills a piece of the backward and a bucket.
WIDTH = 512
LAYERS = 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def block(self, layer, x):
        return layer(x).tanh()

    def forward(self, x):
        for layer in self.layers:
            x = self.block(layer, x)
        return x


class Spare(Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2)


class Narrowing(Net):
    """Where a layer narrows, a piece ends between a weight's gradient and its last use."""

    def __init__(self):
        super().__init__()
        widths = pairwise([WIDTH, 2 * WIDTH] * 2 + [WIDTH])
        self.layers = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in widths)


class Embedded(Net):
    """Its index checks come last in the backward pass."""

    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(16, WIDTH, sparse=sparse)

    def forward(self, x):
        x = super().forward(self.table(x[:, :16].argmax(1)))
        return x if self.table.sparse else F.linear(x, self.table.weight) / 16


class Shared(Net):
    """Two parameters get one gradient, which is also that of an activation."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.zeros(4, WIDTH)) for _ in range(2))

    def block(self, layer, x):
        x = super().block(layer, x)
        return x + (self.first + self.second) if layer is self.layers[2] else x


class Checkpointed(Net):
    def block(self, layer, x):
        return checkpoint(lambda x: F.dropout(layer(x).tanh(), 0.1), x, use_reentrant=False)


class TwoResults(Net):
    def forward(self, x):
        hidden = self.layers[1](self.layers[0](x).tanh())
        return self.layers[3](self.layers[2](hidden.tanh()).tanh()), hidden


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, grad):
        return grad / 2 if grad.abs().max() > 1 else grad


class Branching(Net):
    def block(self, layer, x):
        x = super().block(layer, x)
        return Halved.apply(x) if layer is self.layers[2] else x


class Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(total := grad / dist.get_world_size(), group=ctx.group)
        return total, None


class Communicating(Net):
    def __init__(self):
        super().__init__()
        self.group = dist.new_group()

    def block(self, layer, x):
        return Averaged.apply(super().block(layer, x), self.group)


class Synchronized(Net):
    """As with `SyncBatchNorm`, both passes have collectives on DDP's own group."""

    def block(self, layer, x):
        x = super().block(layer, x)
        dist.all_reduce(mean := x.detach().mean(0) / dist.get_world_size())
        return Averaged.apply(x - mean, None)


def loss_of(result):
    parts = result if isinstance(result, tuple) else (result,)
    return sum(part.square().mean() for part in parts)


def plain(ddp, x, _step):
    loss_of(ddp(x)).backward()


def accumulating(ddp, x, step):
    with ddp.no_sync():
        plain(ddp, x * 2, step)
    plain(ddp, x, step)


def two_forwards(ddp, x, _step):
    (loss_of(ddp(x)) + loss_of(ddp(x * 2))).backward()


def with_a_penalty(ddp, x, _step):
    penalty = ddp.module.layers[-1].weight.square().sum()
    (penalty + loss_of(ddp(x)) + ddp.module.layers[-2].weight.square().sum()).backward()


def retaining(ddp, x, _step):
    with ddp.no_sync():
        loss = loss_of(ddp(x))
        loss.backward(retain_graph=True)
        loss.backward()
    loss = loss_of(ddp(x))
    torch.autograd.grad(loss, list(ddp.parameters()), retain_graph=True)
    loss.backward()


def with_varying_sizes(ddp, x, step):
    plain(ddp, x.repeat(step + 1 + dist.get_rank(), 1), step)


def out_of_step(ddp, x, step):
    """New strides make one rank record while the other replays."""
    plain(ddp, x.T.contiguous().T if dist.get_rank() == 1 and step in (3, 4) else x, step)


def with_a_spike(ddp, x, step):
    (loss_of(ddp(x)) * (1e6 if dist.get_rank() == 1 and step == 4 else 1)).backward()


def under_compiled_autograd(ddp, x, step):
    is_eager = type(ddp.module) is Net
    with contextlib.nullcontext() if is_eager else stoker.compiled_autograd():
        plain(ddp, x, step)


@dataclasses.dataclass
class Case:
    model: Callable = Net
    backward: Callable = plain
    options: dict = dataclasses.field(default_factory=dict)
    #: Where stoker comes in: "inside" or "outside" the wrapper, or by "enable".
    way: str = "inside"
    updates_in_hooks: bool = False
    overlaps: bool = True
    replays: bool = True
    steps: int = STEPS


CASES = {
    "plain": Case(),
    "compiled_wrapper": Case(way="outside"),
    "enabled": Case(way="enable", steps=12),
    "compiled_autograd": Case(backward=under_compiled_autograd),
    "no_sync": Case(backward=accumulating),
    "unused_parameters": Case(Spare, options={"find_unused_parameters": True}, overlaps=False),
    "search_for_unused_parameters": Case(options={"find_unused_parameters": True}),
    "bucket_views": Case(options={"gradient_as_bucket_view": True}),
    "static_graph": Case(options={"static_graph": True}),
    "tied_weights": Case(Embedded),
    "sparse_gradient": Case(lambda: Embedded(sparse=True)),
    "shared_gradient": Case(Shared),
    "checkpoints": Case(Checkpointed),
    "two_results": Case(TwoResults),
    "two_forwards": Case(backward=two_forwards),
    "parameters_used_outside": Case(backward=with_a_penalty, overlaps=False),
    "retain_graph": Case(backward=retaining),
    "varying_sizes": Case(backward=with_varying_sizes),
    "out_of_step": Case(backward=out_of_step),
    "branch_in_the_backward": Case(Branching, with_a_spike, steps=8),
    "collective_in_the_backward": Case(Communicating, out_of_step, overlaps=False),
    "collectives_in_both_passes": Case(Synchronized, out_of_step, overlaps=False, replays=False),
    "updates_in_hooks": Case(Narrowing, updates_in_hooks=True),
}


def train(case, compiles):
    """Returns each step's gradients, and counts of replays: at the last step's buckets and ends."""
    torch.manual_seed(0)
    model, events, states = case.model(), [], []
    way = case.way if compiles else None
    inner = stoker.compile(model, fullgraph=case.replays) if way == "inside" else model
    ddp = DistributedDataParallel(inner, bucket_cap_mb=1, **case.options)

    def all_reduce(_, bucket):
        # A program counts as a replay once it has ended.
        events.append(stoker.stats().replays)
        pending = dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True)
        return pending.get_future().then(lambda done: done.value()[0])

    def update(parameter):
        parameter.data.sub_(parameter.grad, alpha=10)

    ddp.register_comm_hook(None, all_reduce)
    for parameter in model.parameters() if case.updates_in_hooks else ():
        parameter.register_hook(lambda grad: grad * 2)
        parameter.register_post_accumulate_grad_hook(update)
    forward = stoker.compile(ddp, fullgraph=True) if way == "outside" else ddp
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    torch.manual_seed(1 + dist.get_rank())
    if way == "enable":
        stoker.enable()
    try:
        for step in range(case.steps):
            events.clear()
            optimizer.zero_grad()
            before = stoker.stats().replays
            case.backward(forward, torch.randn(4, WIDTH), step)
            after = stoker.stats().replays
            states.append(
                [p.grad if p.grad is None else p.grad.clone() for p in model.parameters()]
            )
            optimizer.step()
    finally:
        stoker.disable()
    return states, events, before, after


def check(name):
    case = CASES[name]
    expected, eager_events, _, _ = train(case, compiles=False)
    actual, events, before, after = train(case, compiles=True)
    for gradients, references in zip(actual, expected, strict=True):
        for gradient, reference in zip(gradients, references, strict=True):
            scale = 0 if reference is None else reference.to_dense().abs().max().item()
            torch.testing.assert_close(gradient, reference, rtol=1e-4, atol=1e-4 * scale)
    assert (after >= before + 2) == case.replays, "a forward and its backward replay, or neither"
    assert len(events) == len(eager_events) > 2, (events, eager_events)
    if case.overlaps:
        assert events[:2] == [after - 1] * 2, (events, after)
    print(f"rank {dist.get_rank()} passed {name}\n", end="", flush=True)


def main():
    warnings.simplefilter("ignore", stoker.EagerWarning)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    for name in sys.argv[1:] or CASES:
        check(name)
    # A group that something still holds keeps its threads, which may abort the process at exit.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
