"""Plain eager forms of the ops in Dynamo's graphs that are private to PyTorch.

The ops themselves are written to be traced. Run eagerly, some trace their own backward with fake
tensors, and some skip what eager code would do, such as keeping a checkpoint's random state.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

# The key in a graph's `meta` that says of each input whether it is a tensor that the graph writes.
# Code that stoker watches cannot look at the nodes, which are native objects.
WRITTEN_INPUTS = "stoker_written_inputs"

# The kernels of these are loops and branches over their subgraphs, which autograd can follow.
_CONTROL_FLOW = {
    "associative_scan",
    "cond",
    "map_impl",
    "scan",
    "while_loop",
    "while_loop_stack_output",
}


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, hidden from Dynamo along with all that it calls."""
    hidden: Callable[..., Any] = torch.compiler.disable(function)
    return hidden


def plain_form(op: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(op, torch._ops.OpOverload) and op.name() == "prims::fma":
        return _multiply_add
    if not isinstance(op, torch._ops.HigherOrderOperator):
        return op
    if op.name() in _CONTROL_FLOW:
        return op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]
    return _REPLACEMENTS.get(op.name(), op)


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    """Dynamo spells the optimizers' updates with an op whose only kernel is this, in Python."""
    return a * b + c


def _checkpoint(body: GraphModule, *args: Any, **options: Any) -> Any:
    if "_checkpoint_context_fn" in body.meta:
        options["context_fn"] = body.meta["_checkpoint_context_fn"]
    # Dynamo lifts the module's tensors into arguments. A checkpoint saves its arguments, and would
    # take a buffer that the body updates for one that was modified, so the body keeps those itself.
    written = body.meta[WRITTEN_INPUTS]
    kept = {i: arg for i, arg in enumerate(args) if _is_module_state(arg, written[i])}

    @untraced  # The backward may be called from a frame that Dynamo is watching.
    def run(*passed: Any) -> Any:
        return body(*(kept.get(i, arg) for i, arg in enumerate(passed)))

    passed = (None if i in kept else arg for i, arg in enumerate(args))
    # Only this kind gives gradients to what the body keeps, whatever its arguments require.
    return checkpoint(run, *passed, **{**options, "use_reentrant": False})


def _is_module_state(value: Any, is_written: bool) -> bool:
    """Whether the value is a parameter, or a buffer that the graph writes."""
    return isinstance(value, torch.nn.Parameter) or (is_written and not value.requires_grad)


def _invoke_subgraph(body: GraphModule, _identifier: str | None, *args: Any) -> Any:
    return body(*args)


def _refuse_traced_backward(*_args: Any, **_marks: Any) -> Any:
    raise RuntimeError(
        "stoker: Dynamo traced a custom autograd function for another backend, which passed the "
        'graph on. Give backend="stoker" to torch.compile itself'
    )


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "autograd_function_apply": _refuse_traced_backward,
    "invoke_subgraph": _invoke_subgraph,
    "tag_activation_checkpoint": _checkpoint,
    "wrap_activation_checkpoint": _checkpoint,
}
