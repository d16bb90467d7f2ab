"""The symbols in a graph from Dynamo, as sizes that stoker follows. See Note [Sizes in Python]."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, is_concrete_int


def has_symbols(node: Node) -> bool:
    """Whether the node gives a number that varies, or a tensor with such a size."""
    example = node.meta.get("example_value")
    kinds = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    return isinstance(example, kinds) and bool(free_symbols(example))


def varying_sizes(module: GraphModule) -> list[tuple[int, int | None]]:
    """The position of each input that is an int, and of each tensor with an axis that varies."""
    found: list[tuple[int, int | None]] = []
    for position, (_, example) in enumerate(_inputs(module)):
        if isinstance(example, torch.SymInt):
            found.append((position, None))
        elif isinstance(example, torch.Tensor) and not example.is_nested:
            sizes = enumerate(example.shape)
            found += [(position, axis) for axis, size in sizes if not is_concrete_int(size)]
    return found


def ask_tensors_for_sizes(module: GraphModule) -> None:
    """Dynamo passes each size beside its tensor. Only the tensor's own is known to be that."""
    inputs = list(_inputs(module))
    sources: dict[Any, tuple[str, tuple[Node, int]]] = {}
    for method in ("size", "stride"):
        for node, example in inputs:
            if isinstance(example, torch.Tensor) and _is_strided(example):
                for axis, size in enumerate(getattr(example, method)()):
                    if isinstance(size, torch.SymInt):
                        sources.setdefault(size.node.expr, (method, (node, axis)))
    for node, example in inputs:
        if isinstance(example, torch.SymInt) and node.users and example.node.expr in sources:
            with module.graph.inserting_after(inputs[-1][0]):
                node.replace_all_uses_with(module.graph.call_method(*sources[example.node.expr]))


def _inputs(module: GraphModule) -> Iterator[tuple[Node, Any]]:
    for node in module.graph.find_nodes(op="placeholder"):
        yield node, node.meta.get("example_value")


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
