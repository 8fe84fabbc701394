"""The back ends: their protocol, and the choice between them."""

from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from inspan.core.devices import is_nvidia
from inspan.linear.activations import Activation
from inspan.linear.backends.reference import ReferenceBackend
from inspan.linear.epilogue import Epilogue
from inspan.linear.precisions import Precision, Quantized

HALF_DTYPES = (torch.float16, torch.bfloat16)


class Backend(Protocol):
    """Primitives on one device, in one dtype. They record no gradient.

    Inputs may have any strides. Results are new and contiguous.
    """

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        epilogue: Epilogue,
        precision: Precision,
        snapshot: Quantized | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The GEMM x @ weight.mT and its epilogue. Returns y, and the pre-activation if saved.

        x is [M, K], the weight [N, K] and the bias [N]. In a batched GEMM, x and the weight have
        one more dimension in front, and the bias may too. In fp8, a `snapshot` is the weight,
        quantised already.
        """

    def activation_backward(
        self, grad_y: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the pre-activation [M, N] and of the bias [N]."""

    def gemm_activation_backward(
        self, grad_y: Tensor, weight: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        """`activation_backward` of `grad_y @ weight`, which is the next layer's input gradient."""

    def quantize(self, matrix: Tensor) -> Quantized:
        """Rounds a matrix to fp8, with one scale for each row."""

    def prepare_thread(self) -> None:
        """Readies this thread for torch's own GEMMs on the device."""


@cache
def select_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    if is_nvidia(device) and dtype in HALF_DTYPES:
        from inspan.linear.backends.cuda import CudaBackend

        return CudaBackend(device, dtype)
    return ReferenceBackend()
