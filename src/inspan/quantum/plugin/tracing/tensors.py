"""Tracing torch. Real tensors flow through the function, and a mode records the calls on them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from inspan.quantum.plugin.tracing.calls import METADATA, writes_in_place
from inspan.quantum.plugin.tracing.errors import UnreplayableError
from inspan.quantum.plugin.tracing.graph import Node
from inspan.quantum.plugin.tracing.guards import Reader, current_reader
from inspan.quantum.plugin.tracing.trace import Trace, active_trace

# These reach into torch's backward graph, of which a replay builds its own.
_REFUSED = frozenset({"backward", "grad", "register_hook", "retain_grad", "set_grad_enabled"})


class TensorRecorder(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (trace := active_trace()) is None:
            return function(*args, **kwargs)
        return record_torch_call(trace, function, args, kwargs)


def record_torch_call(
    trace: Trace, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    node = Node(function, (), kwargs)
    name, converts = node.name, node.name == "type" and len(args) + len(kwargs) > 1
    if name in METADATA and not (converts or writes_in_place(node)):
        return trace.ask(function, *args, **kwargs)
    if name in ("repr", "format"):
        return trace.describe(args[0])
    if name in _REFUSED:
        trace.fail(UnreplayableError(f"it uses torch's {name}"))
    if not torch.is_grad_enabled():
        trace.fail(UnreplayableError("it calls a torch.autograd.Function, or turns gradients off"))
    if name == "array" or (name == "numpy" and current_reader()[0] is Reader.BASIS_STATE):
        return trace.read(function, *args, **kwargs)
    return trace.call(function, args, kwargs)
