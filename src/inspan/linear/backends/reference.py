"""The reference back end: plain PyTorch, for any device and dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from inspan.linear.activations import Activation, activate_gemm_output, preact_gradient
from inspan.linear.backends.work import Work
from inspan.linear.epilogue import Epilogue
from inspan.linear.precisions import (
    FP8_MAX,
    SCALE_PADDING,
    Fp8Weight,
    Precision,
    Quantized,
    fp8_size,
    is_weight_only,
)
from inspan.linear.projection import Projection


class ReferenceBackend:
    def repeat(
        self,
        x: Tensor,
        layers: Sequence[Projection],
        activation: Activation,
        gated: bool,
        residual: Tensor | None,
    ) -> None:
        return None

    def planned(
        self, x: Tensor, layers: Sequence[Projection], epilogue: Epilogue, gated: bool
    ) -> None:
        return None

    def forward(
        self,
        x: Tensor,
        weight: Tensor | Fp8Weight,
        epilogue: Epilogue,
        precision: Precision,
        snapshot: Quantized | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        (preact,) = _project(x, [Projection(weight, epilogue.bias, precision)], snapshot)
        if epilogue.residual is not None:
            return preact.add_(epilogue.residual), None
        return activate_gemm_output(preact, epilogue.activation, epilogue.saves_preact)

    def gated(
        self,
        x: Tensor,
        gate: Projection,
        up: Projection,
        activation: Activation,
        saves_preact: bool,
    ) -> tuple[Tensor, Tensor | None]:
        halves = _project(x, [gate, up])
        preact = torch.cat(halves, -1) if saves_preact else None
        return activate_gemm_output(halves[0], activation, False)[0].mul_(halves[1]), preact

    def group(self, x: Tensor, layers: Sequence[Projection]) -> Sequence[Tensor]:
        return _project(x, layers)

    def activation_backward(
        self, grad_y: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor | None]:
        grad_preact = preact_gradient(grad_y, preact, activation).contiguous()
        is_gated = preact.shape != grad_y.shape
        return grad_preact, None if is_gated else grad_preact.sum(0, dtype=grad_preact.dtype)

    def gemm_activation_backward(
        self, grad_y: Tensor, weight: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor | None]:
        return self.activation_backward(matmul(grad_y, weight), preact, activation)

    def column_sums(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        return [matrix.sum(0, dtype=matrix.dtype) for matrix in matrices]

    def quantize(self, matrix: Tensor) -> Quantized:
        rows, columns = matrix.shape
        padding = 0, fp8_size(columns) - columns, 0, fp8_size(rows) - rows
        values, scales = _scale_and_round(functional.pad(matrix, padding).contiguous())
        scales = functional.pad(scales[:, 0], (0, SCALE_PADDING))
        return Quantized(values.to(torch.float8_e4m3fn).view(torch.uint8), scales)

    def prepare_thread(self) -> None:
        pass

    def host_bound_work(self) -> Work:
        return 0, 0

    def is_capturing(self) -> bool:
        return False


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


def _project(
    x: Tensor, layers: Sequence[Projection], snapshot: Quantized | None = None
) -> list[Tensor]:
    """The pre-activations of layers that share x and a precision."""
    first = layers[0]
    holds_fp8 = isinstance(first.weight, Fp8Weight)
    if first.precision != "fp8" or not x.numel():
        return [affine(x, each.dense_weight(x.dtype), each.bias).contiguous() for each in layers]
    rows = x if len(first.shape) == 3 else x.reshape(-1, x.shape[-1])
    columns = sum(each.shape[0] for each in layers)
    if holds_fp8 and is_weight_only(len(rows), x.shape[-1], columns):
        left, row_scales = rows.float(), None
    else:
        left, row_scales = _scale_and_round(rows)

    def project(layer: Projection) -> Tensor:
        right, column_scales = _weight_in_fp8(layer, snapshot)
        preact = matmul(left, right.mT)
        preact = (preact if row_scales is None else preact * row_scales) * column_scales.mT
        preact = preact if layer.bias is None else preact + layer.bias.unsqueeze(-2)
        return preact.view(*x.shape[:-1], preact.shape[-1]).to(x.dtype, copy=True)

    return [project(layer) for layer in layers]


def _weight_in_fp8(layer: Projection, snapshot: Quantized | None) -> tuple[Tensor, Tensor]:
    weight = snapshot or layer.weight
    if isinstance(weight, Tensor):
        return _scale_and_round(weight)
    columns, inner = layer.shape
    values = weight.values.view(torch.float8_e4m3fn).float()[:columns, :inner]
    return values, weight.scales[:columns, None]


def _scale_and_round(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the matrix rounded to e4m3 but held in float32, and the scale of each row."""
    wide = matrix.float()
    amax = wide.abs().amax(-1, keepdim=True) if wide.numel() else wide.sum(-1, keepdim=True)
    scales = (amax * (1 / FP8_MAX)).clamp(min=torch.finfo(torch.float32).tiny)
    return (wide * scales.reciprocal()).to(torch.float8_e4m3fn).float(), scales
