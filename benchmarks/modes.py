"""The ways of running a workload. A mode takes a fresh workload and returns its step function."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from workloads import Workload


@dataclass
class Runner:
    """`step` does one training step and returns the seconds that count."""

    step: Callable[..., float]
    #: Turns a batch of tensors into the step's arguments, outside the timing.
    convert: Callable[[tuple[torch.Tensor, ...]], tuple[Any, ...]] = tuple


Mode = Callable[[Workload], Runner]


def timed(step: Callable[..., object]) -> Callable[..., float]:
    def run(*batch: Any) -> float:
        start = time.perf_counter()
        step(*batch)
        return time.perf_counter() - start

    return run


def fuse_optimizer(workload: Workload) -> None:
    """Where there is no fused kernel, as for RMSprop, `foreach` is the nearest thing."""
    for settings in (workload.optimizer.defaults, *workload.optimizer.param_groups):
        settings["fused" if "fused" in settings else "foreach"] = True


def inductor(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    # Inductor drops to scalar code without a word, and would then be no baseline at all.
    if not pick_vec_isa():
        raise SystemExit("Inductor is not vectorising. Check that a C++ compiler is on PATH.")
    # Without this, a loss that calls `autograd.grad`, as pinn's does, cannot be compiled.
    torch._dynamo.config.trace_autograd_ops = True
    return torch.compile(function, **settings)


def eager(workload: Workload) -> Runner:
    return Runner(timed(workload.step))


def eager_fused(workload: Workload) -> Runner:
    fuse_optimizer(workload)
    return eager(workload)


def inductor_loss(workload: Workload, **settings: Any) -> Runner:
    workload.loss = inductor(workload.loss, **settings)
    return eager(workload)


def inductor_fused(workload: Workload, **settings: Any) -> Runner:
    fuse_optimizer(workload)
    return inductor_loss(workload, **settings)


def inductor_whole(workload: Workload) -> Runner:
    workload.update = inductor(workload.update)
    return inductor_loss(workload)


def stoker_whole(workload: Workload) -> Runner:
    import stoker

    return Runner(timed(stoker.compile(workload.step, fullgraph=True)))


def stoker_loss(workload: Workload) -> Runner:
    import stoker

    workload.loss = stoker.compile(workload.loss)
    return eager(workload)


def stoker_backend(workload: Workload) -> Runner:
    workload.loss = torch.compile(workload.loss, backend="stoker")
    return eager(workload)


def jax_jit(workload: Workload) -> Runner:
    import jax_steps

    return Runner(timed(jax_steps.translate(workload)), jax_steps.convert)


def backward_under(scope: Callable[[], AbstractContextManager[object]]) -> Mode:
    def mode(workload: Workload) -> Runner:
        @timed
        def backward(loss: torch.Tensor) -> None:
            with scope():
                loss.backward()

        def step(*batch: torch.Tensor) -> float:
            workload.optimizer.zero_grad()
            return backward(workload.loss(*batch))

        return Runner(step)

    return mode


def torch_compiled_autograd() -> AbstractContextManager[object]:
    from torch._dynamo import compiled_autograd

    return compiled_autograd._enable(inductor)


def stoker_compiled_autograd() -> AbstractContextManager[object]:
    import stoker

    return stoker.compiled_autograd()


#: What each of the timed suites compares. Modes whose names start with "stoker" must replay.
MODES: dict[str, dict[str, Mode]] = {
    "step": {
        "eager": eager,
        "eager-fused": eager_fused,
        "inductor": inductor_whole,
        "inductor-fused": inductor_fused,
        "inductor-cpp": partial(inductor_fused, options={"cpp_wrapper": True}),
        "jax": jax_jit,
        "stoker": stoker_whole,
    },
    "loss": {
        "eager": eager,
        "inductor": inductor_loss,
        "stoker-backend": stoker_backend,
        "stoker": stoker_loss,
    },
    "varying": {
        "eager-fused": eager_fused,
        "inductor-dynamic": partial(inductor_fused, dynamic=True),
        "stoker": stoker_whole,
    },
    "backward": {
        "eager": backward_under(nullcontext),
        "inductor": backward_under(torch_compiled_autograd),
        "stoker": backward_under(stoker_compiled_autograd),
    },
}
