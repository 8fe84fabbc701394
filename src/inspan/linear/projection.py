"""A linear layer's operands, as the fused calls take them."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from inspan.core.devices import HOST
from inspan.linear.precisions import Fp8Weight, Precision, fp8_size

PLAIN_TYPES = Tensor, torch.nn.Parameter  # kernels take no subclass of these
ALIGNMENT = 16  # bytes, which vectorised loads and TMA need
_E4M3_NUMBERS = torch.arange(256, device=HOST).byte().view(torch.float8_e4m3fn).float()


@dataclass(slots=True)  # every call makes one, and a frozen class or a named tuple takes longer
class Projection:
    """x @ weight.mT + bias, with a weight of shape (N, K). An `Fp8Weight` has precision "fp8"."""

    weight: Tensor | Fp8Weight
    bias: Tensor | None = None
    precision: Precision = "full"

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's."""
        weight = self.weight
        if isinstance(weight, Fp8Weight):
            return weight.out_features, weight.in_features
        return weight.shape

    def dense_weight(self, dtype: torch.dtype) -> Tensor:
        """The weight as a tensor. An `Fp8Weight` is dequantised to `dtype`."""
        if not isinstance(self.weight, Fp8Weight):
            return self.weight
        values, scales, columns, inner = self.weight
        bits = values[:columns, :inner]
        # TorchScript cannot view a tensor as another dtype.
        if not torch.compiler.is_dynamo_compiling() and torch._C._is_tracing():
            unscaled = _E4M3_NUMBERS.to(bits.device)[bits.int()]
        else:
            unscaled = bits.view(torch.float8_e4m3fn).float()
        return (unscaled * scales[:columns, None]).to(dtype)


# What multiplies the activation in a gated layer: a second projection of x, or one half of the
# gate projection's own columns. The activation then takes the other half.
Half = Literal["first_half", "second_half"]
Up = Projection | Half


def has_halves(layer: Projection) -> bool:
    """Whether each half of the layer's columns is a projection. In fp8, it must be unpadded."""
    columns = layer.shape[0]
    half = columns // 2
    return columns == 2 * (fp8_size(half) if isinstance(layer.weight, Fp8Weight) else half)


def gate_and_up(layer: Projection, up: Up) -> tuple[Projection, Projection]:
    """The two projections of a gated layer. Halves are views of the layer's tensors."""
    if isinstance(up, Projection):
        return layer, up
    half, inner = layer.shape[0] // 2, layer.shape[1]
    weight, bias = layer.weight, layer.bias
    first, second = (
        Projection(
            Fp8Weight(weight.values[start : start + half], weight.scales[start:], half, inner)
            if isinstance(weight, Fp8Weight)
            else weight[start : start + half],
            None if bias is None else bias[start : start + half],
            layer.precision,
        )
        for start in (0, half)
    )
    return (second, first) if up == "first_half" else (first, second)
