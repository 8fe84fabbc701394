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
    """Computes `epilogue(x @ weight.mT + bias)`, with fp16 accumulation where that is faster.

    Args:
        x: The input, of shape (..., K). The result has its dtype.
        weight: Of shape (N, K), or a batch of shape (..., N, K).
        bias: None, or of shape (N,) or `weight.shape[:-1]`.
        epilogue_str: "NONE" or None, "RELU", or "GELU" (the tanh form).
        has_bias: Ignored. A bias that is given is always added.

    Example:
        >>> import torch
        >>> from inspan.compat.cublas_ops import cublas_half_matmul
        >>> x, weight = torch.ones(1, 8).half(), torch.ones(2, 8).half()
        >>> cublas_half_matmul(x, weight, torch.tensor([1.0, -9.0]).half(), "RELU")
        tensor([[9., 0.]], dtype=torch.float16)
    """
    check_types(x, weight, bias)
    dtype = x.dtype
    if not dtype.is_floating_point:
        raise TypeError(f"Expected a floating-point input, but got {dtype}.")
    try:
        if not autocasts(x):  # autocast converts all three itself
            weight, bias = _convert(weight, dtype), None if bias is None else _convert(bias, dtype)
        return _convert(linear(x, weight, bias, _activation(epilogue_str), "fp16"), dtype)
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        raise


def cublas_half_matmul_simple(a: Tensor, b: Tensor) -> Tensor:
    """Computes `a @ b.mT`, in the dtype of `a`.

    Args:
        a: Of shape (..., K).
        b: Of shape (N, K), or a batch of shape (..., N, K).
    """
    return cublas_half_matmul(a, b)


def cublaslt_fused_half_matmul_simple(
    a: Tensor, b: Tensor, bias: Tensor | None = None, epilogue_str: str | None = "NONE"
) -> Tensor:
    """Computes `epilogue(a @ b.mT + bias)`, in the dtype of `a`.

    Args:
        a: Of shape (..., K).
        b: Of shape (N, K), or a batch of shape (..., N, K).
        bias: None, or of shape (N,) or `b.shape[:-1]`.
        epilogue_str: "NONE" or None, "RELU", or "GELU" (the tanh form).
    """
    return cublas_half_matmul(a, b, bias, epilogue_str)


# The plain forms take batches too.
cublas_half_matmul_batched_simple = cublas_half_matmul_simple
cublaslt_fused_half_matmul_batched_simple = cublaslt_fused_half_matmul_simple


def hgemv_simt(vec: Tensor, mat: Tensor, block_dim_x: int = 32) -> Tensor:
    """Computes the GEMV `vec @ mat.mT`, in the dtype of `vec`.

    Args:
        vec: Of shape (K,) or (1, K).
        mat: Of shape (N, K).
        block_dim_x: Ignored, since autotuning chooses the kernel.
    """
    return cublas_half_matmul(vec, mat)


class CublasLinear(nn.Linear):
    """An `nn.Linear` that computes with `cublas_half_matmul`.

    It caches nothing, so its weight may change at any time. A class may inherit from it and from
    another subclass of `nn.Linear`.

    Args:
        in_features: The size of the input's last dimension.
        out_features: The size of the output's last dimension.
        bias: Whether the layer has a bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        epilogue_str: "NONE" or None, "RELU", or "GELU" (the tanh form).

    Attributes:
        has_bias: The `bias` argument.

    Example:
        >>> import torch
        >>> from inspan.compat.cublas_ops import CublasLinear
        >>> y = CublasLinear(8, 4, epilogue_str="GELU")(torch.ones(2, 8).half())
        >>> y.shape, y.dtype
        (torch.Size([2, 4]), torch.float16)
    """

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
        """Maps `x` of shape (..., in_features) to (..., out_features), in the dtype of `x`."""
        return cublas_half_matmul(x, self.weight, self.bias, self._epilogue_str)


class CublasLinearGelu(CublasLinear):
    """A `CublasLinear` whose epilogue is GELU, in the tanh form.

    Args:
        *arguments: The positional arguments of `CublasLinear`, up to `dtype`.
        **options: Its keyword arguments.

    Attributes:
        has_bias: The `bias` argument.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{"epilogue_str": "GELU", **options})


class CublasLinearRelu(CublasLinear):
    """A `CublasLinear` whose epilogue is ReLU.

    Args:
        *arguments: The positional arguments of `CublasLinear`, up to `dtype`.
        **options: Its keyword arguments.

    Attributes:
        has_bias: The `bias` argument.
    """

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
    """Skips `Tensor.to`, which takes a microsecond even when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
