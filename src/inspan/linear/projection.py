"""A linear layer's operands, as the fused calls take them."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from inspan.linear.precisions import Fp8Weight, Precision


@dataclass(slots=True)  # every call makes one, and a frozen class or a named tuple takes longer
class Projection:
    """x @ weight.mT + bias, with a weight of shape (N, K). An `Fp8Weight` has precision "fp8"."""

    weight: Tensor | Fp8Weight
    bias: Tensor | None = None
    precision: Precision = "full"


# What multiplies the activation in a gated layer: a second projection of x, or one half of the
# gate projection's own columns. The activation then takes the other half.
Up = Projection | Literal["first_half", "second_half"]
