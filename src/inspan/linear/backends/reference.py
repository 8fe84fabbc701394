"""The reference back end: plain PyTorch, for any device and dtype."""

import torch
from torch import Tensor
from torch.nn import functional

from inspan.linear.activations import ACTIVATIONS, Activation, activate_gemm_output
from inspan.linear.epilogue import Epilogue
from inspan.linear.precisions import FP8_MAX, SCALE_PADDING, Precision, Quantized, fp8_size


class ReferenceBackend:
    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        epilogue: Epilogue,
        precision: Precision,
        snapshot: Quantized | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if precision == "fp8" and x.numel() and weight.numel():
            preact = _affine_in_fp8(x, weight, epilogue.bias, snapshot)
        else:
            preact = affine(x, weight, epilogue.bias)
        return activate_gemm_output(preact.contiguous(), epilogue.activation, epilogue.saves_preact)

    def activation_backward(
        self, grad_y: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        grad_preact = ACTIVATIONS[activation].backward(grad_y, preact).contiguous()
        return grad_preact, grad_preact.sum(0, dtype=grad_preact.dtype)

    def gemm_activation_backward(
        self, grad_y: Tensor, weight: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        return self.activation_backward(matmul(grad_y, weight), preact, activation)

    def quantize(self, matrix: Tensor) -> Quantized:
        rows, columns = matrix.shape
        padding = 0, fp8_size(columns) - columns, 0, fp8_size(rows) - rows
        values, scales = _scale_and_round(functional.pad(matrix, padding).contiguous())
        scales = functional.pad(scales[:, 0], (0, SCALE_PADDING))
        return Quantized(values.to(torch.float8_e4m3fn).view(torch.uint8), scales)

    def prepare_thread(self) -> None:
        pass


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.mT + bias, in operations that torch can differentiate and transform."""
    if weight.dim() == 2:
        return functional.linear(x, weight, bias)
    if bias is None:
        return torch.bmm(x, weight.mT)
    return torch.baddbmm(bias.unsqueeze(-2), x, weight.mT)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """left @ right in the operands' own dtype, since autocast skips a call that has `out`."""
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
    preact = matmul(left, right.mT) * row_scales * column_scales.mT
    return (preact if bias is None else preact + bias.unsqueeze(-2)).to(x.dtype)


def _scale_and_round(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the matrix rounded to e4m3 but held in float32, and the scale of each row."""
    wide = matrix.float()
    amax = wide.abs().amax(-1, keepdim=True) if wide.numel() else wide.sum(-1, keepdim=True)
    scales = (amax * (1 / FP8_MAX)).clamp(min=torch.finfo(torch.float32).tiny)
    return (wide * scales.reciprocal()).to(torch.float8_e4m3fn).float(), scales
