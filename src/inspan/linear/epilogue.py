"""The epilogue: what a layer does to its GEMM's result before storing it."""

from dataclasses import dataclass

from torch import Tensor

from inspan.linear.activations import Activation


@dataclass(slots=True)  # every call makes one, and a frozen class or a named tuple takes longer
class Epilogue:
    """y = activation(x @ weight.mT + bias), or with no activation, the same plus `residual`.

    With `saves_preact`, the pre-activation is stored too, for the backward pass.
    """

    bias: Tensor | None = None
    activation: Activation = None
    saves_preact: bool = False
    residual: Tensor | None = None
