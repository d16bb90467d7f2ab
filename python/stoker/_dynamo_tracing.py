"""Changes how Dynamo traces a frame for stoker, and for no other backend.

A backend is called only after tracing, and not at all for a frame without ops. So this wraps
the private callback that Dynamo runs on each frame that it has not compiled yet.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

from torch._dynamo import config
from torch._dynamo.convert_frame import CatchErrorsWrapper, compile_lock
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import UnspecializedNNModuleVariable

from stoker._dynamo_functions import own_backwards

_GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)
_dynamos_module_call = UnspecializedNNModuleVariable.call_function


def adjust_tracing_for(backend: Callable[..., Any]) -> None:
    convert = CatchErrorsWrapper.__call__

    def convert_adjusted(callback: Any, *frame: Any, **options: Any) -> Any:
        compiler = innermost_backend(callback)
        # `torch.compile` keeps the backend in a wrapper, with its options.
        if getattr(compiler, "compiler_fn", compiler) is not backend:
            return convert(callback, *frame, **options)
        with (
            compile_lock,
            # By default, Dynamo assumes that a module without hooks never gets one.
            config.patch(skip_nnmodule_hook_guards=False),
            mock.patch.object(UnspecializedNNModuleVariable, "call_function", _trace_module_call),
            own_backwards(),
        ):
            return convert(callback, *frame, **options)

    callbacks: Any = CatchErrorsWrapper
    callbacks.__call__ = convert_adjusted


def _trace_module_call(module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo counts the global hooks, and has no setting that guards the count."""
    owner = tx.import_source("torch.nn.modules.module")
    for name in _GLOBAL_HOOKS:
        install_guard(AttrSource(owner, name).make_guard(GuardBuilder.SEQUENCE_LENGTH))
    return _dynamos_module_call(module, tx, args, kwargs)
