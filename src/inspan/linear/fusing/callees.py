"""What runs when a module or another callable is called."""

from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import nn

from inspan.linear.bare import is_intercepted

SKIPPED = "_inspan_skipped"  # an attribute of the modules that `skip` named

_CALL = nn.Module.__call__  # `torch.fx` replaces it while it traces


def function_of(callee: Any) -> tuple[Any, Any]:
    """The function that a call runs, and the object that holds the rest of its arguments.

    The function is None if anything else might run too, such as a hook.
    """
    if isinstance(callee, nn.Module):
        kind = type(callee)
        is_direct = kind.__call__ is _CALL and callee._compiled_call_impl is None
        if is_direct and not is_intercepted(callee) and SKIPPED not in callee.__dict__:
            forward = getattr(kind, "forward", None)
            return forward if type(forward) is FunctionType else None, callee
    elif isinstance(callee, MethodType):
        return _if_function(callee.__func__), callee.__self__
    elif type(callee) is partial:
        return call_partial, callee
    elif isinstance(callee, (FunctionType, BuiltinFunctionType)):
        return callee, None
    return None, None


def call_partial(callee: Any, *arguments: Any) -> Any:
    """What every `partial` runs, so that none is taken for the bare function that it wraps."""
    return callee(*arguments)


def _if_function(value: Any) -> Any:
    return value if isinstance(value, (FunctionType, BuiltinFunctionType)) else None
