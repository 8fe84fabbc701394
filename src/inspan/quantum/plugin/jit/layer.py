"""A `TorchLayer` under `jit`."""

from functools import partial
from typing import Any

import torch
from pennylane.qnn import TorchLayer

from inspan.quantum.plugin.jit.function import JitFunction


class JitLayer(torch.nn.Module):
    """Shares the layer's parameters, buffers and children, under the same names."""

    def __init__(self, layer: TorchLayer) -> None:
        super().__init__()
        self.qnode, self.training = layer.qnode, layer.training
        self._parameters.update(layer._parameters)
        self._buffers, self._modules = layer._buffers, layer._modules
        self._non_persistent_buffers_set = layer._non_persistent_buffers_set
        self._names, self._weight_names = tuple(layer._parameters), tuple(layer.qnode_weights)
        # The parameters are arguments, so that `functional_call` and pruning can replace them.
        bare = _copy_of(layer, _parameters={}, qnode_weights={})
        self._function = JitFunction(partial(_forward, bare, self._weight_names), static_argnums=0)
        self._function.__name__ = getattr(layer.qnode, "__name__", "the layer")

    @property
    def qnode_weights(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, name) for name in self._weight_names}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parameters = {name: getattr(self, name) for name in self._names}
        return self._function(self.training, parameters, *args, **kwargs)


def _forward(
    bare: TorchLayer,
    weight_names: tuple[str, ...],
    training: bool,
    parameters: dict[str, torch.Tensor],
    *args: Any,
    **kwargs: Any,
) -> Any:
    weights = {name: parameters[name] for name in weight_names}
    layer = _copy_of(bare, training=training, _parameters=parameters, qnode_weights=weights)
    return layer.forward(*args, **kwargs)


def _copy_of(layer: TorchLayer, **changes: Any) -> TorchLayer:
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), **changes)
    return twin
