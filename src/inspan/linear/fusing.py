"""Fusing the layers of an existing model.

The layers stay where they are. Their parent gets a subclass that looks at them on every call, so
hooks, adapters and direct calls to a layer, even those added later, work as they did.
"""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from itertools import pairwise
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from inspan.core.subclasses import quiet_subclass, watches_subclasses
from inspan.linear.functional import linear, two_layers
from inspan.linear.inspection import (
    activation_of,
    chain_of,
    does_nothing,
    is_patched,
    is_replaced,
    linear_parameters,
)

Model = TypeVar("Model", bound=nn.Module)

# Torch's transformer layers keep their linear layers in the second.
_METHODS = ("forward", "_ff_block")
_SEQUENTIAL = None if is_patched(nn.Sequential) else nn.Sequential.forward


def fuse(model: Model, *, report: Callable[[str], object] | None = print) -> Model:
    """Makes each linear layer and the activation after it one call, in place. Returns `model`.

    Parameters, `state_dict` keys and the kind of GELU stay as they are. `report` gets a line for
    each pair, and a total.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got {type(model).__name__}.")
    lines = []
    for path, module in model.named_modules():
        original = vars(type(module)).get("_unfused_class", type(module))
        for method in _METHODS:
            if (pairs := _pairs(module, original, method)) and _may_subclass(module, original):
                module.__class__ = _fused_class(original, method, getattr(original, method))
                vars(module).pop(method, None)  # an undone wrapper's, which would hide ours
                lines += [f"Fused {path}{'.' * bool(path)}{pair}" for pair in pairs]
                break
    total = f"Fused {len(lines)} linear layer{'s' * (len(lines) != 1)} in all."
    if report:
        for line in *lines, total:
            report(line)
    return model


def _pairs(module: Any, original: type, method: str) -> list[str]:
    if is_replaced(module, method):
        return []
    function = getattr(original, method, None)
    if function is None:
        return []
    names = list(module._modules) if function is _SEQUENTIAL else chain_of(function)
    steps = {name: getattr(module, name, None) for name in names}
    return [
        f"{first} with {activation_of(steps[second])}"
        for first, second in pairwise(names)
        if linear_parameters(steps[first]) and activation_of(steps[second])
    ]


def _may_subclass(module: nn.Module, original: type) -> bool:
    """Not if its author must know of each subclass, or if torch has made one of its own."""
    return not watches_subclasses(original) and not is_parametrized(module)


@cache
def _fused_class(original: type, method: str, function: Any) -> Any:
    names = chain_of(function)
    is_chain = bool(names) or function is _SEQUENTIAL

    def fused(self: Any, *arguments: Any, **keywords: Any) -> Any:
        current = getattr(original, method)
        if not is_chain or current is not function or keywords or len(arguments) != 1:
            return current(self, *arguments, **keywords)
        return _run([getattr(self, name) for name in names] if names else list(self), *arguments)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_fused, (original, method), self.__getstate__()

    # torch.compile limits the graphs of each code object, so each class gets its own.
    fused.__code__ = fused.__code__.replace(co_name=f"fused_{original.__name__}")
    members = {method: wraps(function)(fused), "__reduce_ex__": reduce, "_unfused_class": original}
    return quiet_subclass(original, members)


def _new_fused(original: type, method: str) -> Any:
    """For copying and saving whole models: the fused class has no name to be imported by."""
    fused = _fused_class(original, method, getattr(original, method))
    return fused.__new__(fused)


def _run(steps: Sequence[Any], x: Any) -> Any:
    place = 0
    while place < len(steps):
        x, place = _run_from(steps, place, x)
    return x


def _run_from(steps: Sequence[Any], place: int, x: Any) -> tuple[Any, int]:
    """Takes as many steps as fuse, or else one. Returns the result and the next place."""
    activation = activation_of(steps[place + 1]) if place + 1 < len(steps) else None
    first = linear_parameters(steps[place]) if activation and isinstance(x, Tensor) else None
    if first is None:
        return steps[place](x), place + 1
    after = place + 2
    while after < len(steps) and does_nothing(steps[after]):
        after += 1
    second = linear_parameters(steps[after]) if after < len(steps) else None
    # A second layer with an activation of its own is better off in a pair with that.
    if second is None or (after + 1 < len(steps) and activation_of(steps[after + 1])):
        return linear(x, *first, activation), after
    return two_layers(x, first, activation, second), after + 1
