"""Rewrites a graph from Dynamo as eager code that is fit to be recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from stoker._dynamo_ops import WRITTEN_INPUTS, plain_form
from stoker._stack import Frame, frames_in


def user_frames(node: Node) -> list[Frame]:
    return frames_in(node.meta.get("stack_trace") or "")


def nodes_within(module: GraphModule) -> Iterator[Node]:
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from part.graph.nodes


def as_eager_code(module: GraphModule) -> GraphModule:
    """A copy in which each call is made from the user's own line, in its plain form."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op in ("call_function", "call_method"):
            copies[node] = graph.call_function(_at_users_line(node, _callee(node)), args, kwargs)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            # It refers weakly to an input, which would keep `swap_tensors` from taking that.
            copies[node].meta.pop("grapharg", None)

    copy = GraphModule(module, graph)
    copy.meta.update(module.meta)
    copy.meta[WRITTEN_INPUTS] = tuple(map(_is_written, graph.find_nodes(op="placeholder")))
    for name, child in list(copy.named_children()):
        if isinstance(child, GraphModule):
            setattr(copy, name, as_eager_code(child))
    # Global module hooks must not take it for a module of the user's. Its class is its own.
    own_class: Any = type(copy)
    own_class.__call__ = own_class.forward
    return copy


def _is_written(node: Node) -> bool:
    traced = node.meta.get("example_value")
    return isinstance(traced, torch.Tensor) and traced._version > 0


def _callee(node: Node) -> Callable[..., Any]:
    return _method(node.target) if isinstance(node.target, str) else plain_form(node.target)


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *args, **kwargs: getattr(owner, name)(*args, **kwargs)


def _at_users_line(node: Node, op: Callable[..., Any]) -> Callable[..., Any]:
    """`op`, called from a frame that origins, warnings and tracebacks take for the user's."""
    call = lambda *args, **kwargs: op(*args, **kwargs)  # noqa: E731 - its code has to be one line
    if node.op == "call_method":
        call = op  # It is a frame of its own.
    call.__name__ = call.__qualname__ = f"call_{node.name}"
    if frames := user_frames(node):
        file, line, function = frames[-1]
        call.__code__ = call.__code__.replace(
            co_filename=file, co_firstlineno=line, co_name=function
        )
    return call
