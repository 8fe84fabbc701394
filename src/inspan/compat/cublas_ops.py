"""The interface of `cublas_ops`, on `inspan.linear`. Every function computes a @ b.mT.

The result has the dtype of the first operand, and the others are converted to that.
"""

from typing import Any

import torch
from torch import Tensor, nn

from inspan.core.out_of_memory import raise_if_out_of_memory
from inspan.linear import linear
from inspan.linear.activations import Activation
from inspan.linear.functional import autocasts
from inspan.linear.validation import check_types

__all__ = [
    "CublasLinear",
    "CublasLinearGelu",
    "CublasLinearRelu",
    "cublas_half_matmul",
    "cublas_half_matmul_batched_simple",
    "cublas_half_matmul_simple",
    "cublaslt_fused_half_matmul_batched_simple",
    "cublaslt_fused_half_matmul_simple",
    "hgemv_simt",
]

_EPILOGUES: dict[str, Activation] = {"NONE": None, "RELU": "relu", "GELU": "gelu_tanh"}


def cublas_half_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    epilogue_str: str | None = None,
    has_bias: bool = False,
) -> Tensor:
    """A bias that is given is added, whatever `has_bias` says."""
    check_types(x, weight, bias)
    dtype = x.dtype
    if not dtype.is_floating_point:
        raise TypeError(f"Expected a floating-point input, but got {dtype}.")
    try:
        if not autocasts(x):  # which converts all three by itself
            weight, bias = _convert(weight, dtype), None if bias is None else _convert(bias, dtype)
        return _convert(linear(x, weight, bias, _activation(epilogue_str), "fp16"), dtype)
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        raise


def cublas_half_matmul_simple(a: Tensor, b: Tensor) -> Tensor:
    return cublas_half_matmul(a, b)


def cublaslt_fused_half_matmul_simple(
    a: Tensor, b: Tensor, bias: Tensor | None = None, epilogue_str: str | None = "NONE"
) -> Tensor:
    return cublas_half_matmul(a, b, bias, epilogue_str)


# The plain forms take batches too.
cublas_half_matmul_batched_simple = cublas_half_matmul_simple
cublaslt_fused_half_matmul_batched_simple = cublaslt_fused_half_matmul_simple


def hgemv_simt(vec: Tensor, mat: Tensor, block_dim_x: int = 32) -> Tensor:
    """`block_dim_x` has no effect: the kernel is chosen by timing."""
    return cublas_half_matmul(vec, mat)


class CublasLinear(nn.Linear):
    """Keeps nothing derived from its weight, and may be one of several `nn.Linear` bases."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = torch.float16,
        epilogue_str: str | None = "NONE",
    ) -> None:
        _activation(epilogue_str)
        try:
            super().__init__(in_features, out_features, bias=bias, device=device, dtype=dtype)
        except (MemoryError, RuntimeError) as error:
            raise_if_out_of_memory(error)
            raise
        self._epilogue_str = epilogue_str
        self.has_bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return cublas_half_matmul(x, self.weight, self.bias, self._epilogue_str)


class CublasLinearGelu(CublasLinear):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{"epilogue_str": "GELU", **options})


class CublasLinearRelu(CublasLinear):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{"epilogue_str": "RELU", **options})


def _activation(epilogue_str: str | None) -> Activation:
    name = "NONE" if epilogue_str is None else str(epilogue_str).upper()
    if name not in _EPILOGUES:
        raise ValueError(
            f"Expected epilogue_str to be None or one of {tuple(_EPILOGUES)}, "
            f"but got {epilogue_str!r}."
        )
    return _EPILOGUES[name]


def _convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes a microsecond even when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
