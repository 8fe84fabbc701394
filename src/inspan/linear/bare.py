"""Whether calling a module runs its class's own `forward` and nothing else."""

from types import FunctionType, MethodType

from torch import nn


def is_bare(module: nn.Module) -> bool:
    """Whether the module has no hooks, and the `forward` that its class was written with.

    Global hooks do not count. Profilers set them, and should not change what they measure.
    """
    return not (is_intercepted(module) or is_patched(type(module)))


def is_intercepted(module: nn.Module) -> bool:
    """Whether this instance has hooks, or a `forward` of its own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or ("forward" in module.__dict__ and is_replaced(module, "forward"))
    )


def is_replaced(module: nn.Module, method: str) -> bool:
    """Whether this instance overrides its class's `method`.

    A library that removes its wrapper leaves the class's own method bound on the instance. That
    does not count.
    """
    if method not in module.__dict__:
        return False
    own = module.__dict__[method]
    return not (
        isinstance(own, MethodType)
        and own.__self__ is module
        and own.__func__ is getattr(type(module), method, None)
    )


def is_patched(kind: type[nn.Module]) -> bool:
    """Whether the class's `forward` was defined outside the class's own module.

    A converted layer's class is patched if it was given another `forward`, or its original is.
    """
    forward = kind.forward
    if not isinstance(forward, FunctionType):
        return True
    home = forward.__globals__.get("__name__")
    if home == kind.__module__:
        return False
    return home != "inspan.linear.conversion.layers" or is_patched(kind._original_class)  # type: ignore[attr-defined]
