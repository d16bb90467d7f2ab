"""The backend behind `torch.compile(f, backend="stoker")`.

Each graph from Dynamo is rewritten as ordinary eager code, which is then compiled as any other
function is. Dynamo has guarded the Python state already, so one recording is enough. This module
and those that it imports rely on Dynamo's private interfaces.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from stoker._compile import compile_graph
from stoker._dynamo_graph import as_eager_code, nodes_within, user_frames
from stoker._dynamo_ops import untraced
from stoker._dynamo_sizes import ask_tensors_for_sizes, has_symbols, varying_sizes
from stoker._dynamo_tracing import adjust_tracing_for

# Inductor's presets. There is nothing that they could switch on here.
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")
_PURE_MODULES = {"_operator", "builtins", "math", "torch"}
_IMPURE_OPS = {"call_torchbind", "flat_apply", "invoke_leaf_function", "print", "trace_wrapped"}


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one graph. `options` are the keywords of `stoker.compile`."""
    del example_inputs
    if mode not in _MODES:
        raise ValueError(f"torch.compile: unknown mode {mode!r}; the modes are {', '.join(_MODES)}")

    eager = as_eager_code(graph)
    # A float that changes comes in a tensor, and the tape follows it from its `item()` on.
    sizes = varying_sizes(graph) if any(map(has_symbols, nodes_within(graph))) else None
    if sizes:
        ask_tensors_for_sizes(eager)
        eager.recompile()
    # A backward may run the graph again, from a frame that Dynamo is watching.
    code = untraced(eager.forward)
    on_entry, on_exit = torch.is_grad_enabled(), _grad_mode_on_exit(graph)
    if on_exit != on_entry:
        code = _leaving_grad_mode(code, on_entry)
    pure = all(map(_is_pure, nodes_within(graph)))
    compiled = compile_graph(code, _name_of(graph), pure, sizes, **(options or {}))
    return compiled if on_exit == on_entry else _leaving_grad_mode(compiled, on_exit)


adjust_tracing_for(backend)


def _name_of(graph: GraphModule) -> str:
    for node in graph.graph.nodes:
        for frame in user_frames(node):
            return f"the graph that Dynamo made of {frame.function}"
    return "the graph that Dynamo made"


def _is_pure(node: Node) -> bool:
    """Whether the node does nothing but call ops. If not, its Python code has to be watched."""
    target = node.target
    if node.op != "call_function":
        return node.op != "call_module"
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() not in _IMPURE_OPS
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return not _is_custom_composite(target)
    module = getattr(target, "__module__", None) or "torch"
    if module.startswith("torch._dynamo."):
        # The formulas of built-in nodes, in PyTorch's own compiled autograd. The rest call hooks.
        return module == "torch._dynamo.compiled_autograd.ops"
    return module.partition(".")[0] in _PURE_MODULES


def _is_custom_composite(op: Any) -> bool:
    """Its kernel is recorded in parts, so a replay skips the Python code in it."""
    overloads = (
        [op]
        if isinstance(op, torch._ops.OpOverload)
        else [getattr(op, name) for name in op.overloads()]
    )
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return any(
        overload.namespace not in ("aten", "prim", "prims")
        and overload.has_kernel_for_dispatch_key(composite)
        for overload in overloads
    )


def _grad_mode_on_exit(graph: GraphModule) -> bool:
    changes = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return bool(changes[-1].args[0]) if changes else torch.is_grad_enabled()


def _leaving_grad_mode(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    """A compiled function must leave the modes as it found them, and a graph need not."""

    @untraced
    def call(*args: Any) -> Any:
        result = function(*args)
        torch.set_grad_enabled(enabled)
        return result

    return call
