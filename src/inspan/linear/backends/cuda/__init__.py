"""The CUDA back end: describes each product, and keeps the plan that was chosen for it."""

import warnings
from typing import Any

import torch
from torch import Tensor

from inspan.core.cuda.driver import context_of
from inspan.linear.activations import Activation
from inspan.linear.backends.cuda import fp8
from inspan.linear.backends.cuda.activation_backward import derive
from inspan.linear.backends.cuda.gemm import autotune, torch_matmul
from inspan.linear.backends.cuda.gemm.cublaslt import RefusedError
from inspan.linear.backends.cuda.problem import (
    ALIGNMENT,
    Layout,
    Mode,
    Plan,
    Problem,
    layout_of,
)
from inspan.linear.backends.reference import ReferenceBackend
from inspan.linear.precisions import Precision, Quantized, fp8_size

FIRST_ARCHITECTURES = {torch.float16: 75, torch.bfloat16: 80}

_MAX_PLANS = 4096
_REFERENCE = ReferenceBackend()


class CudaBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._context = context_of(device)
        self._dtype = dtype
        self._too_old = self._context.architecture < FIRST_ARCHITECTURES[dtype]
        self._plans: dict[tuple[Any, ...], Plan] = {}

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
        if precision == "fp8":
            fp8.require_support(self._context)
        if self._needs_reference(x, weight) or (precision == "fp8" and x.dim() == 3):
            return _REFERENCE.forward(x, weight, bias, activation, precision, keep, snapshot)
        if bias is not None:
            bias = _dense(bias)
        mode: Mode = "keep" if keep else "infer"
        if precision != "fp8":
            return self._solve(x, weight, bias, activation, precision, mode)

        operands = self.quantize(x), snapshot or self.quantize(weight), bias
        key = x.shape, weight.shape, bias is None, activation, mode
        if plan := self._plans.get(key):
            return plan(*operands)
        layouts = (Layout(fp8_size(x.shape[1])),) * 2
        problem = self._describe(x, weight, bias, layouts, activation, precision, mode)
        return self._first_call(key, problem, operands)

    def derive(self, gradient: Tensor, z: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
        if self._needs_reference(gradient, z):
            return _REFERENCE.derive(gradient, z, activation)
        return derive(self._context, gradient.resolve_neg().contiguous(), _dense(z), activation)

    def backpropagate(
        self, gradient: Tensor, weight: Tensor, z: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        if self._needs_reference(gradient, weight):
            return _REFERENCE.backpropagate(gradient, weight, z, activation)
        result, sums = self._solve(gradient, weight.T, _dense(z), activation, "full", "backward")
        assert sums is not None
        return result, sums

    def quantize(self, matrix: Tensor) -> Quantized:
        fp8.require_support(self._context)
        if not matrix.numel():
            return _REFERENCE.quantize(matrix)
        return fp8.quantize(self._context, matrix.resolve_neg())

    def prepare_thread(self) -> None:
        self._context.bind_if_none()

    def _needs_reference(self, left: Tensor, right: Tensor) -> bool:
        return self._too_old or not (left.numel() and right.numel())

    def _solve(
        self,
        x: Tensor,
        weight: Tensor,
        third: Tensor | None,
        activation: Activation,
        precision: Precision,
        mode: Mode,
    ) -> tuple[Tensor, Tensor | None]:
        """`third` is the bias, or going backward, z."""
        if x.is_neg() or weight.is_neg():
            x, weight = x.resolve_neg(), weight.resolve_neg()
        # This is all that a `Problem` depends on, and much quicker to make.
        key = (
            (x.shape, x.stride(), x.data_ptr() % ALIGNMENT),
            (weight.shape, weight.stride(), weight.data_ptr() % ALIGNMENT),
            (third is not None and third.dim(), activation, precision, mode),
        )
        if plan := self._plans.get(key):
            return plan(x, weight, third)

        of_x, of_weight = layout_of(x), layout_of(weight)
        if of_x is None or of_x.transposed:
            return self._solve(x.contiguous(), weight, third, activation, precision, mode)
        if of_weight is None:
            return self._solve(x, weight.contiguous(), third, activation, precision, mode)
        bias = None if mode == "backward" else third
        problem = self._describe(x, weight, bias, (of_x, of_weight), activation, precision, mode)
        return self._first_call(key, problem, (x, weight, third))

    def _describe(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layouts: tuple[Layout, Layout],
        activation: Activation,
        precision: Precision,
        mode: Mode,
    ) -> Problem:
        *batch, rows, inner = x.shape
        return Problem(
            self._context,
            self._dtype,
            tuple(batch),
            rows,
            inner,
            weight.shape[-2],
            *layouts,
            None if bias is None else "shared" if bias.dim() == 1 else "batched",
            activation,
            precision,
            mode,
        )

    def _first_call(
        self, key: tuple[Any, ...], problem: Problem, operands: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor | None]:
        plan, final = autotune.choose(problem, operands)
        try:
            result = plan(*operands)
        except RefusedError as refusal:
            warnings.warn(
                f"cuBLASLt refused an algorithm that it had offered for {problem.sizes}, so "
                f"torch's own product is used. {refusal}",
                stacklevel=1,
            )
            plan = torch_matmul.option(problem).build()
            result = plan(*operands)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        if final:
            self._plans[key] = plan
        return result


def _dense(tensor: Tensor) -> Tensor:
    """The same values, contiguous from an aligned address."""
    if tensor.is_contiguous() and not (tensor.data_ptr() % ALIGNMENT or tensor.is_neg()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
