"""An fp8 weight as the kernels read it, and as a `state_dict` holds it.

The latter is a stored format, which docs/models.md describes: `weight` is e4m3, and `weight_scale`
is float32 with one number for each output. Their product is the weight.

Both have an extra axis of length 1, second of three. Loaders cast a tensor to their parameter's
dtype and may ignore other keys, but they all check its shape. So none can put the values into an
ordinary layer without their scales, even in a process that has never imported Inspan.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from inspan.core.views import describe
from inspan.linear.backends import select_backend
from inspan.linear.conversion.aliases import can_alias, leading_rows
from inspan.linear.functional import are_plain
from inspan.linear.precisions import SCALE_PADDING, Fp8Weight, fp8_size

NAMES = "weight", "weight_scale"
_E4M3 = torch.float8_e4m3fn
_NAN_BITS = 0x7F


def quantized(weight: Tensor) -> Fp8Weight:
    # A backward pass cannot save tensors that were made in inference mode.
    with torch.inference_mode(False):
        values, scales = select_backend(weight.device, weight.dtype).quantize(weight.detach())
    return Fp8Weight(values, scales, *weight.shape)


def to_state(weight: Fp8Weight, is_transposed: bool) -> dict[str, Tensor]:
    """Both are live views, or else both are copies, so that a write never reaches only one.

    Safetensors takes only contiguous tensors, which transposed or padded rows are not.
    """
    values, scales, rows, columns = weight
    if not is_transposed and columns == values.shape[1] and can_alias(values):
        parts = leading_rows(values, rows), leading_rows(scales, rows)[:, None]
    else:
        parts = (
            _copy(values[:rows, :columns], is_transposed),
            _copy(scales[:rows, None], is_transposed),
        )
    return dict(zip(NAMES, (parts[0].view(_E4M3)[:, None], parts[1][:, None]), strict=True))


def refuses_fp8(layer: nn.Module, state: dict[str, Any], prefix: str, errors: list[str]) -> bool:
    """Keeps a layer with an ordinary weight from taking fp8 values without their scales."""
    if "weight" not in layer._parameters or hasattr(layer, "weight_scale"):
        return False
    if f"{prefix}weight_scale" not in state:
        return False
    errors.append(f"{prefix}weight is in fp8, with scales. Call quantize() before you load it.")
    return True


def fault_in(key: str, weight: Any, scale: Any, shape: Sequence[int], axis: int) -> str | None:
    """Why these cannot be loaded as a weight of `shape`, whose outputs lie along `axis`."""
    if weight is None:
        return f"Got {key}_scale without {key}. Load the two together."
    if not _is_floats(weight) or _matrix(weight).shape != tuple(shape):
        return f"Expected {key} to be floats of shape {tuple(shape)}, but got {_kind(weight)}."
    if scale is None and weight.dim() == 3:
        return f"Got a quantised {key} without {key}_scale. Load the two together."
    if scale is None and weight.element_size() == 1:
        return (
            f"Got {key} as {weight.dtype} without {key}_scale. Load the two together, or convert "
            "the weight to bfloat16 if it was saved with no scale."
        )
    expected = (shape[0], 1) if axis == 0 else (1, shape[1])
    if scale is None:
        return None
    if _is_floats(scale) and (_matrix(scale).shape == expected or scale.numel() == 1):
        return None
    return f"Expected {key}_scale to be floats of shape {expected}, but got {_kind(scale)}."


def from_state(
    weight: Tensor, scale: Tensor | None, is_transposed: bool, device: torch.device
) -> Fp8Weight:
    """Takes e4m3 values bit for bit, and quantises any others."""
    with torch.inference_mode(False):
        weight = _matrix(weight).detach().to(device)
        weight = weight.T if is_transposed else weight
        if scale is None:
            return quantized(weight)
        scale = scale.detach().to(device, torch.float32).reshape(-1, 1)
        if weight.dtype != _E4M3:
            return quantized(weight.float() * scale)
        rows, columns = weight.shape
        values = weight.new_zeros((fp8_size(rows), fp8_size(columns)), dtype=torch.uint8)
        values[:rows, :columns] = weight.view(torch.uint8)
        scales = scale.new_zeros(len(values) + SCALE_PADDING)
        # The kernels read a NaN as ±480, unless its row's scale is not finite.
        has_nan = (values[:rows] & _NAN_BITS).eq_(_NAN_BITS).any(1).bool()
        scales[:rows] = scale[:, 0].masked_fill(has_nan & scale[:, 0].isfinite(), torch.nan)
    return Fp8Weight(values, scales, rows, columns)


def dequantized(weight: Tensor, scale: Tensor) -> Tensor:
    """The float32 weight that a state's two entries stand for."""
    return _matrix(weight).float() * _matrix(scale)


def _matrix(entry: Tensor) -> Tensor:
    """Other libraries store the same entries without the extra axis."""
    return entry.squeeze(1) if entry.dim() == 3 else entry


def _copy(matrix: Tensor, transposes: bool) -> Tensor:
    return (matrix.T if transposes else matrix).clone(memory_format=torch.contiguous_format)


def _is_floats(value: Any) -> bool:
    return are_plain(value) and bool(value.is_floating_point())


def _kind(value: Any) -> str:
    return describe(value) if are_plain(value) else f"a {type(value).__name__}"
