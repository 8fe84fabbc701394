"""Validation of the options, types and shapes that users pass."""

import torch
from torch import Tensor

from inspan.linear.activations import ACTIVATIONS
from inspan.linear.precisions import PRECISIONS, SCALE_PADDING, Fp8Weight, fp8_size
from inspan.linear.projection import Projection

_ACTIVATIONS = tuple(ACTIVATIONS)


def check_options(activation: object, precision: object) -> None:
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"Expected activation to be one of {_ACTIVATIONS}, but got {activation!r}."
        )
    if precision not in PRECISIONS:
        raise ValueError(f"Expected precision to be one of {PRECISIONS}, but got {precision!r}.")


def check_types(x: object, weight: object, bias: object, prefix: str = "") -> None:
    if not isinstance(x, Tensor):
        raise _type_error("x", x)
    if not isinstance(weight, (Tensor, Fp8Weight)):
        raise _type_error(f"{prefix}weight", weight)
    if bias is not None and not isinstance(bias, Tensor):
        raise _type_error(f"{prefix}bias", bias)


def check_operands(
    x: Tensor, layer: Projection, prefix: str = "", inner: int | None = None
) -> None:
    """With `inner`, the layer's input is like x but has that last dimension."""
    weight, bias, shape = layer.weight, layer.bias, layer.shape
    dtype, device = x.dtype, x.device
    if isinstance(weight, Fp8Weight):
        _check_fp8_weight(x, weight, layer.precision)
    elif weight.dtype != dtype or weight.device != device:
        raise _mismatch_error(x, f"{prefix}weight", weight)
    if len(shape) < 2 or x.dim() == 0 or (x.size(-1) if inner is None else inner) != shape[-1]:
        raise _shape_error(x, shape)
    if bias is not None:
        if bias.dtype != dtype or bias.device != device:
            raise _mismatch_error(x, f"{prefix}bias", bias)
        if bias.shape != (shape[-2],) and bias.shape != shape[:-1]:
            batched = f" or {tuple(shape[:-1])}" if len(shape) > 2 else ""
            raise ValueError(
                f"For the {prefix}weight of shape {tuple(shape)}, expected a bias of shape "
                f"({shape[-2]},){batched}, but got {tuple(bias.shape)}."
            )
    if layer.precision == "fp8" and not dtype.is_floating_point:
        raise TypeError(f"Precision 'fp8' expects real floating-point tensors, but got {dtype}.")


def check_gated_shapes(gate: object, up: object) -> None:
    if isinstance(gate, Tensor) and isinstance(up, Tensor) and gate.shape != up.shape:
        raise ValueError(
            "Expected gate_weight and up_weight to have one shape, but got "
            f"{tuple(gate.shape)} and {tuple(up.shape)}."
        )


def _check_fp8_weight(x: Tensor, weight: Fp8Weight, precision: str) -> None:
    """Kernels read the padding without checking bounds."""
    if precision != "fp8":
        raise ValueError(f"A weight that is held in fp8 needs precision 'fp8', not {precision!r}.")
    values, scales, columns, inner = weight
    for each in values, scales:
        if each.device != x.device:
            raise _mismatch_error(x, "weight", each)
    padded, count = (fp8_size(columns), fp8_size(inner)), fp8_size(columns) + SCALE_PADDING
    has_values = values.dtype == torch.uint8 and values.shape == padded
    has_scales = scales.dtype == torch.float32 and scales.dim() == 1 and scales.shape[0] >= count
    if not (has_values and has_scales):
        raise ValueError(
            f"Expected an fp8 weight to hold uint8 values of shape {padded} and {count} float32 "
            f"scales, but got {values.dtype} {tuple(values.shape)} and {scales.dtype} "
            f"{tuple(scales.shape)}."
        )


def batch_shape(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    for left, right in zip(reversed(x.shape[:-2]), reversed(weight.shape[:-2]), strict=False):
        if left != right and left != 1 and right != 1:
            raise ValueError(
                f"The batch dimensions of x {tuple(x.shape)} and weight {tuple(weight.shape)} do "
                "not broadcast. They are all but the last two."
            )
    return tuple(torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2]))


def _type_error(name: str, value: object) -> TypeError:
    return TypeError(f"Expected {name} to be a tensor, but got {type(value).__name__}.")


def _mismatch_error(x: Tensor, name: str, other: Tensor) -> Exception:
    if other.device != x.device:
        return ValueError(
            f"Expected one device, but x is on {x.device} and {name} is on {other.device}."
        )
    return TypeError(
        f"Expected one dtype, but x is {x.dtype} and {name} is {other.dtype}. "
        "Convert one of them, or use torch.autocast."
    )


def _shape_error(x: Tensor, weight: tuple[int, ...]) -> ValueError:
    is_transposed = x.dim() > 0 and len(weight) > 1 and x.size(-1) == weight[-2]
    transpose = "T" if len(weight) == 2 else "mT"
    return ValueError(
        "Expected x of shape (..., K) and a weight of shape (N, K), but got "
        f"{tuple(x.shape)} and {tuple(weight)}."
        + (f" This weight is (K, N), so pass its `.{transpose}`." if is_transposed else "")
    )
