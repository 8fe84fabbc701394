"""Validation of the options, types and shapes that users pass."""

import torch
from torch import Tensor

from inspan.linear.activations import ACTIVATIONS
from inspan.linear.precisions import PRECISIONS

_ACTIVATIONS = tuple(ACTIVATIONS)


def check_options(activation: object, precision: object) -> None:
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"Expected activation to be one of {_ACTIVATIONS}, but got {activation!r}."
        )
    if precision not in PRECISIONS:
        raise ValueError(f"Expected precision to be one of {PRECISIONS}, but got {precision!r}.")


def check_types(x: object, weight: object, bias: object) -> None:
    for name, value in ("x", x), ("weight", weight), ("bias", bias):
        if not isinstance(value, Tensor) and (name != "bias" or value is not None):
            raise TypeError(f"Expected {name} to be a tensor, but got {type(value).__name__}.")


def check_operands(x: Tensor, weight: Tensor, bias: Tensor | None, precision: str) -> None:
    dtype, device, shape = x.dtype, x.device, weight.shape
    if weight.dtype != dtype or weight.device != device:
        raise _mismatch_error(x, "weight", weight)
    if len(shape) < 2 or x.dim() == 0 or x.size(-1) != shape[-1]:
        raise _shape_error(x, weight)
    if bias is not None:
        if bias.dtype != dtype or bias.device != device:
            raise _mismatch_error(x, "bias", bias)
        if bias.shape != (shape[-2],) and bias.shape != shape[:-1]:
            batched = f" or {tuple(shape[:-1])}" if len(shape) > 2 else ""
            raise ValueError(
                f"For a weight of shape {tuple(shape)}, expected a bias of shape "
                f"({shape[-2]},){batched}, but got {tuple(bias.shape)}."
            )
    if precision == "fp8" and not dtype.is_floating_point:
        raise TypeError(f"Precision 'fp8' expects real floating-point tensors, but got {dtype}.")


def batch_shape(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    for left, right in zip(reversed(x.shape[:-2]), reversed(weight.shape[:-2]), strict=False):
        if left != right and left != 1 and right != 1:
            raise ValueError(
                f"The batch dimensions of x {tuple(x.shape)} and weight {tuple(weight.shape)} do "
                "not broadcast. They are all but the last two."
            )
    return tuple(torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2]))


def _mismatch_error(x: Tensor, name: str, other: Tensor) -> Exception:
    if other.device != x.device:
        return ValueError(
            f"Expected one device, but x is on {x.device} and {name} is on {other.device}."
        )
    return TypeError(
        f"Expected one dtype, but x is {x.dtype} and {name} is {other.dtype}. "
        "Convert one of them, or use torch.autocast."
    )


def _shape_error(x: Tensor, weight: Tensor) -> ValueError:
    is_transposed = x.dim() > 0 and weight.dim() > 1 and x.size(-1) == weight.size(-2)
    transpose = "T" if weight.dim() == 2 else "mT"
    return ValueError(
        "Expected x of shape (..., K) and a weight of shape (N, K), but got "
        f"{tuple(x.shape)} and {tuple(weight.shape)}."
        + (f" This weight is (K, N), so pass its `.{transpose}`." if is_transposed else "")
    )
