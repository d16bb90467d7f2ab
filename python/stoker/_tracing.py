"""The Python code that the tracer needs, since it can only follow Python code."""

from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

from torch._C import DispatchKey
from torch._ops import OpOverload, OpOverloadPacket


def relay(callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a native callback by an instruction. See Note [Calls that no instruction makes]."""
    return callback(*args, **kwargs)


_OP_CALLS = (OpOverload.__call__.__code__, OpOverloadPacket.__call__.__code__)


def calls_custom_op(frame: FrameType | None, last: FrameType | None) -> bool:
    """Whether a frame from the one up to the other is the call of an op that is no composite."""
    while frame is not None and frame is not last:
        if frame.f_code in _OP_CALLS:
            op = frame.f_locals["self"]
            if isinstance(op, OpOverloadPacket):
                op = getattr(op, op.overloads()[0])
            if not op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
                return True
        frame = frame.f_back
    return False


_KNOWN = SimpleNamespace(table={"key": [object()]})


def probe() -> Any:
    """Reaches an object through a global, an attribute, a native call and a subscript."""
    return _KNOWN.table.get("key")[0]
