"""The back ends: their protocol, and the choice between them."""

from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from inspan.core.devices import is_nvidia
from inspan.linear.activations import Activation
from inspan.linear.backends.reference import ReferenceBackend
from inspan.linear.precisions import Precision, Quantized

HALF_DTYPES = (torch.float16, torch.bfloat16)


class Backend(Protocol):
    """Primitives on one device, in one dtype. They record no gradient.

    Inputs have any strides, and results are new and contiguous. z is the activation's input.
    """

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation,
        precision: Precision,
        keep: bool,
        snapshot: Quantized | None,
    ) -> tuple[Tensor, Tensor | None]:
        """activation(x weightᵀ + bias), and z if `keep`.

        x is [row, inner], weight [column, inner] and bias [column]. Or x and weight have one batch
        dimension, and bias may too. A snapshot stands for quantising the weight.
        """

    def derive(self, gradient: Tensor, z: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
        """The gradient of z [row, column] from that of its activation, and its sum over rows."""

    def backpropagate(
        self, gradient: Tensor, weight: Tensor, z: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        """`derive` of `gradient @ weight`: the way back through the next layer as well."""

    def quantize(self, matrix: Tensor) -> Quantized: ...

    def prepare_thread(self) -> None:
        """Readies this thread for torch's own products on the device."""


@cache
def select_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    if is_nvidia(device) and dtype in HALF_DTYPES:
        from inspan.linear.backends.cuda import CudaBackend

        return CudaBackend(device, dtype)
    return ReferenceBackend()
