"""Fusing the layers of an existing model.

The layers stay where they are. Their parent module gets a subclass that inspects them on every
call. So hooks and adapters, even those added later, and direct calls to a layer work as before.
"""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from itertools import pairwise
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from inspan.core.subclasses import quiet_subclass, watches_subclasses
from inspan.linear.bare import is_patched, is_replaced
from inspan.linear.functional import fused_mlp, linear
from inspan.linear.inspection import (
    activation_of,
    chain_of,
    is_identity,
    linear_parameters,
)

Model = TypeVar("Model", bound=nn.Module)

# Torch's transformer layers call their linear layers in `_ff_block`.
_METHODS = ("forward", "_ff_block")
_SEQUENTIAL = None if is_patched(nn.Sequential) else nn.Sequential.forward


def fuse(model: Model, *, report: Callable[[str], object] | None = print) -> Model:
    """Fuses each linear layer of a model with the ReLU, GELU or SiLU after it, in place.

    It finds such pairs in `nn.Sequential`, in torch's transformer layers, and in any module whose
    `forward` only passes its input from one attribute to the next. Parameters, `state_dict` keys
    and the kind of GELU stay as they are.

    Args:
        model: The module to change, with all its submodules.
        report: Called with a line for each fused pair, and then with a total. None is silent.

    Returns:
        `model` itself.

    Example:
        >>> from torch import nn
        >>> from inspan.linear import fuse
        >>> model = fuse(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)))
        Fused 0 with gelu
        Fused 1 linear layer in all.
        >>> list(model.state_dict())
        ['0.weight', '0.bias', '2.weight', '2.bias']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got {type(model).__name__}.")
    lines = []
    for path, module in model.named_modules():
        original = vars(type(module)).get("_unfused_class", type(module))
        for method in _METHODS:
            if (pairs := _pairs(module, original, method)) and _may_subclass(module, original):
                module.__class__ = _fused_class(original, method, getattr(original, method))
                # A removed wrapper leaves the old method on the instance, where it hides ours.
                vars(module).pop(method, None)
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
    """False if the class tracks its subclasses, or a parametrization has subclassed it."""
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

    # torch.compile's recompile limit is per code object, so each class gets its own copy.
    fused.__code__ = fused.__code__.replace(co_name=f"fused_{original.__name__}")
    members = {method: wraps(function)(fused), "__reduce_ex__": reduce, "_unfused_class": original}
    return quiet_subclass(original, members)


def _new_fused(original: type, method: str) -> Any:
    """Pickles call this by name, since a fused class cannot be imported. Do not rename it."""
    fused = _fused_class(original, method, getattr(original, method))
    return fused.__new__(fused)


def _run(steps: Sequence[Any], x: Any) -> Any:
    index = 0
    while index < len(steps):
        x, index = _run_from(steps, index, x)
    return x


def _run_from(steps: Sequence[Any], index: int, x: Any) -> tuple[Any, int]:
    """Runs the steps that fuse from `index` on, or else one. Returns x and the next index."""
    activation = activation_of(steps[index + 1]) if index + 1 < len(steps) else None
    first = linear_parameters(steps[index]) if activation and isinstance(x, Tensor) else None
    if first is None:
        return steps[index](x), index + 1
    after = index + 2
    while after < len(steps) and is_identity(steps[after]):
        after += 1
    second = linear_parameters(steps[after]) if after < len(steps) else None
    # If the second layer has an activation too, it gains more from fusing with that.
    if second is None or (after + 1 < len(steps) and activation_of(steps[after + 1])):
        return linear(x, *first, activation), after
    return fused_mlp(x, first, activation, second), after + 1
