"""What it means for a compiled result to match eager's."""

from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def duplicate(tensor: torch.Tensor) -> torch.Tensor:
    """A detached copy with the same strides and offset, overlap and gaps included."""
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone()
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def snapshot(tree) -> list:
    """The leaves of a result, safe from later mutation."""
    return tree_leaves(
        tree_map_only(torch.Tensor, lambda t: duplicate(t).requires_grad_(t.requires_grad), tree)
    )


def describe(leaf) -> tuple:
    """All that must agree exactly. The stride of an axis of size 1 addresses nothing."""
    if not isinstance(leaf, torch.Tensor):
        return (type(leaf).__name__,)
    strided = leaf.layout == torch.strided and leaf.numel() > 0
    strides = [leaf.stride(i) for i, size in enumerate(leaf.shape) if size > 1] if strided else None
    return leaf.device, leaf.dtype, tuple(leaf.shape), strides, leaf.requires_grad


def aliasing(leaves: list) -> list[int]:
    """For each tensor, the first one that shares its storage. Empty ones share nothing."""
    tensors = [x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided]
    storages = [x.untyped_storage()._cdata for x in tensors if x.numel() > 0]
    return [storages.index(storage) for storage in storages]


def value_fault(actual, expected, **tolerances) -> str | None:
    if not isinstance(expected, torch.Tensor | float):
        return None if repr(actual) == repr(expected) else f"{actual!r} is not {expected!r}"
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def accuracy_fault(
    actual: torch.Tensor, expected: torch.Tensor, truth: torch.Tensor, share: float = 0
) -> str | None:
    """PyTorch's own rule for compilers: a small multiple of eager's error against float64. An error
    within this `share` of the norm passes too."""
    if not expected.is_floating_point() or truth.shape != expected.shape:
        return "no float64 run to compare with"
    finite = expected.isfinite() & truth.isfinite()
    odd = actual[~finite].double()
    if value_fault(odd, expected[~finite].double()) and value_fault(odd, truth[~finite].double()):
        return "other infinities or NaNs"
    ours, eagers = (torch.dist(x[finite].double(), truth[finite]) for x in (actual, expected))
    lenient = expected.numel() < 1000 or expected.element_size() == 2
    if ours <= eagers * (3 if lenient else 2) or ours < share * truth[finite].norm():
        return None
    return f"error {ours:.2e} against eager's {eagers:.2e}, on a norm of {truth[finite].norm():.2e}"


def first_fault(
    actual: list, expected: list, in_float64: Callable[[], list] | None, share: float = 0
) -> str | None:
    """Compares two snapshots. Without `in_float64`, values are unspecified and left alone."""
    if len(actual) != len(expected):
        return f"{len(actual)} results, not {len(expected)}"
    for i, (ours, eagers) in enumerate(zip(actual, expected, strict=True)):
        if describe(ours) != describe(eagers):
            return f"result {i} is {describe(ours)}, not {describe(eagers)}"
        if in_float64 and (fault := value_fault(ours, eagers)):
            truth = in_float64()
            if len(truth) != len(expected) or not isinstance(eagers, torch.Tensor):
                return f"result {i}: {fault}"
            if worse := accuracy_fault(ours.detach(), eagers.detach(), truth[i].detach(), share):
                return f"result {i}: {worse}. {fault}"
    return None
