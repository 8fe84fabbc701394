"""The reference back end: plain PyTorch, for any device and dtype."""

import torch
from torch import Tensor
from torch.nn import functional

from inspan.linear.activations import ACTIVATIONS, Activation, activate_fresh
from inspan.linear.precisions import FP8_MAX, SPARE_SCALES, Precision, Quantized, fp8_size


class ReferenceBackend:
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
        if precision == "fp8" and x.numel() and weight.numel():
            z = _affine_in_fp8(x, weight, bias, snapshot)
        else:
            z = affine(x, weight, bias)
        return activate_fresh(z.contiguous(), activation, keep)

    def derive(self, gradient: Tensor, z: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
        result = ACTIVATIONS[activation].derive(gradient, z).contiguous()
        return result, result.sum(0, dtype=result.dtype)

    def backpropagate(
        self, gradient: Tensor, weight: Tensor, z: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        return self.derive(product(gradient, weight), z, activation)

    def quantize(self, matrix: Tensor) -> Quantized:
        rows, columns = matrix.shape
        padding = 0, fp8_size(columns) - columns, 0, fp8_size(rows) - rows
        values, scales = _scale_and_round(functional.pad(matrix, padding).contiguous())
        scales = functional.pad(scales[:, 0], (0, SPARE_SCALES))
        return Quantized(values.to(torch.float8_e4m3fn).view(torch.uint8), scales)

    def prepare_thread(self) -> None:
        pass


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x weightᵀ + bias, which torch can differentiate and transform in any way."""
    if weight.dim() == 2:
        return functional.linear(x, weight, bias)
    if bias is None:
        return torch.bmm(x, weight.mT)
    return torch.baddbmm(bias.unsqueeze(-2), x, weight.mT)


def product(left: Tensor, right: Tensor) -> Tensor:
    """In the operands' own dtype: autocast leaves a call with `out` alone."""
    return torch.matmul(left, right, out=left.new_empty((*left.shape[:-1], right.shape[-1])))


def _affine_in_fp8(
    x: Tensor, weight: Tensor, bias: Tensor | None, snapshot: Quantized | None
) -> Tensor:
    left, row_scales = _scale_and_round(x)
    if snapshot is None:
        right, column_scales = _scale_and_round(weight)
    else:
        columns, inner = weight.shape
        right = snapshot.values.view(torch.float8_e4m3fn).float()[:columns, :inner]
        column_scales = snapshot.scales[:columns, None]
    z = product(left, right.mT) * row_scales * column_scales.mT
    return (z if bias is None else z + bias.unsqueeze(-2)).to(x.dtype)


def _scale_and_round(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 values in float32, and the scales of their rows."""
    wide = matrix.float()
    largest = wide.abs().amax(-1, keepdim=True) if wide.numel() else wide.sum(-1, keepdim=True)
    scales = (largest * (1 / FP8_MAX)).clamp(min=torch.finfo(torch.float32).tiny)
    return (wide * scales.reciprocal()).to(torch.float8_e4m3fn).float(), scales
