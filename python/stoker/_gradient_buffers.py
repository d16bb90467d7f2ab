"""Lets a custom backward ask for `ctx.input_grad_buffers` while stoker runs its node.

From torch 2.16 that offers the engine's partial sums, and raises an error for a node that the
engine is not running. stoker's sums are values of a program, so it offers none, which such a
backward has to allow for anyway.
"""

from typing import Any

from torch.autograd.function import FunctionCtx

from stoker import _C

_NAME = "input_grad_buffers"


def _buffers(context: Any) -> Any:
    if _C.is_running_a_node():
        return (None,) * len(context.needs_input_grad)
    return context._input_grad_buffers


if _offered := getattr(FunctionCtx, _NAME, None):
    setattr(FunctionCtx, _NAME, property(_buffers, doc=_offered.__doc__))
