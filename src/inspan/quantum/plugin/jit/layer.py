"""A `TorchLayer` under `jit`."""

from functools import cache, partial
from typing import Any, SupportsIndex

import torch
from pennylane.qnn import TorchLayer

from inspan.quantum.plugin.jit.function import JitFunction


def jitted_layer(layer: TorchLayer) -> torch.nn.Module:
    """The same layer with another `forward`. The two share all their attributes and hooks."""
    if isinstance(layer, _JittedForward):
        return layer
    kind: type = type(layer)
    jitted: torch.nn.Module = _sharing(vars(layer), _jitted_class(kind))
    return jitted


class _JittedForward(torch.nn.Module):
    __slots__ = ("_function",)  # A slot is the one attribute that is not shared.
    _plain_class: type

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            function = object.__getattribute__(self, "_function")
        except AttributeError:
            function = JitFunction(partial(_forward, _sharing(vars(self), self._plain_class)))
            function.__name__ = type(self).__name__
            object.__setattr__(self, "_function", function)
        # The weights are arguments, so that `functional_call` and sharding can replace them.
        stored: dict[str, Any] = vars(self)["qnode_weights"]
        weights = {name: self._parameters.get(name, each) for name, each in stored.items()}
        return function(weights, *args, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return jitted_layer, (_sharing(vars(self), self._plain_class),)


@cache
def _jitted_class(kind: type) -> type:
    return type(f"Jitted{kind.__name__}", (_JittedForward, kind), {"_plain_class": kind})


def _forward(layer: TorchLayer, weights: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    stored = layer.qnode_weights
    layer.qnode_weights = weights
    try:
        return layer.forward(*args, **kwargs)
    finally:
        layer.qnode_weights = stored


def _sharing(attributes: dict[str, Any], kind: type) -> Any:
    twin: Any = object.__new__(kind)
    object.__setattr__(twin, "__dict__", attributes)
    return twin
