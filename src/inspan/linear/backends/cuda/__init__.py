"""The CUDA back end: describes each GEMM as a `Problem`, and caches the plan chosen for it.

`gemm/autotune.py` makes that choice. Plans hold no data and are cached by shapes and strides, so a
repeated call takes one look-up.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from inspan.core.cuda.driver import context_of
from inspan.core.plan_cache import PlanCache
from inspan.linear.activations import Activation
from inspan.linear.backends.cuda import activation_backward, fp8
from inspan.linear.backends.cuda.gemm import autotune
from inspan.linear.backends.cuda.problem import ALIGNMENT, Layout, Plan, Problem, layout_of
from inspan.linear.backends.reference import ReferenceBackend
from inspan.linear.epilogue import Epilogue
from inspan.linear.precisions import Precision, Quantized, fp8_size

FIRST_ARCHITECTURES = {torch.float16: 75, torch.bfloat16: 80}

_MAX_PLANS = 4096
_REFERENCE = ReferenceBackend()


class CudaBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._context = context_of(device)
        self._dtype = dtype
        self._too_old = self._context.architecture < FIRST_ARCHITECTURES[dtype]
        self._plans = PlanCache[Plan](_MAX_PLANS)

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        epilogue: Epilogue,
        precision: Precision,
        snapshot: Quantized | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if precision != "fp8":
            return self._gemm(x, weight, epilogue, precision)
        fp8.require_support(self._context)
        if x.dim() == 3 or self._needs_reference(x, weight):
            return _REFERENCE.forward(x, weight, epilogue, precision, snapshot)

        bias = None if epilogue.bias is None else _dense(epilogue.bias)
        operands = self.quantize(x), snapshot or self.quantize(weight), bias
        key = x.shape, weight.shape, bias is None, epilogue.activation, epilogue.saves_preact
        if plan := self._plans.get(key):
            return plan(*operands)
        layouts = (Layout(fp8_size(x.shape[1])),) * 2
        problem = self._describe(x, weight, layouts, epilogue, precision)
        return self._plan_and_run(key, problem, operands)

    def activation_backward(
        self, grad_y: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        if self._needs_reference(grad_y, preact):
            return _REFERENCE.activation_backward(grad_y, preact, activation)
        grad_y = grad_y.resolve_neg().contiguous()
        return activation_backward.launch(self._context, grad_y, _dense(preact), activation)

    def gemm_activation_backward(
        self, grad_y: Tensor, weight: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        if self._needs_reference(grad_y, weight):
            return _REFERENCE.gemm_activation_backward(grad_y, weight, preact, activation)
        epilogue = Epilogue(None, activation)
        grad_preact, grad_bias = self._gemm(grad_y, weight.T, epilogue, "full", preact)
        assert grad_bias is not None
        return grad_preact, grad_bias

    def quantize(self, matrix: Tensor) -> Quantized:
        fp8.require_support(self._context)
        if not matrix.numel():
            return _REFERENCE.quantize(matrix)
        return fp8.quantize(self._context, matrix.resolve_neg())

    def prepare_thread(self) -> None:
        self._context.bind_if_none()

    def _needs_reference(self, left: Tensor, right: Tensor) -> bool:
        return self._too_old or not (left.numel() and right.numel())

    def _gemm(
        self,
        x: Tensor,
        weight: Tensor,
        epilogue: Epilogue,
        precision: Precision,
        preact: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """A GEMM in half precision. Given `preact`, its epilogue is the activation backward."""
        if x.is_neg() or weight.is_neg():
            x, weight = x.resolve_neg(), weight.resolve_neg()
        bias = epilogue.bias
        extra = bias if preact is None else preact  # the tensor that the epilogue reads
        # This determines the `Problem`, and is much quicker to make.
        key = (
            x.shape,
            x.stride(),
            x.data_ptr() % ALIGNMENT,
            weight.shape,
            weight.stride(),
            weight.data_ptr() % ALIGNMENT,
            bias is not None and bias.dim(),
            epilogue.activation,
            epilogue.saves_preact,
            preact is None,
            precision,
        )
        if plan := self._plans.get(key):
            return plan(x, weight, None if extra is None else _dense(extra))

        # A call that needs the reference never has a plan, so only a cache miss pays for this.
        if preact is None and self._needs_reference(x, weight):
            return _REFERENCE.forward(x, weight, epilogue, precision)
        x_layout, weight_layout = layout_of(x), layout_of(weight)
        if x_layout is None or x_layout.transposed:
            return self._gemm(x.contiguous(), weight, epilogue, precision, preact)
        if weight_layout is None:
            return self._gemm(x, weight.contiguous(), epilogue, precision, preact)
        problem = self._describe(x, weight, (x_layout, weight_layout), epilogue, precision)
        if preact is not None:
            problem = problem._replace(mode="backward")
        operands = x, weight, None if extra is None else _dense(extra)
        return self._plan_and_run(key, problem, operands)

    def _describe(
        self,
        x: Tensor,
        weight: Tensor,
        layouts: tuple[Layout, Layout],
        epilogue: Epilogue,
        precision: Precision,
    ) -> Problem:
        *batch, rows, inner = x.shape
        bias = epilogue.bias
        return Problem(
            self._context,
            self._dtype,
            tuple(batch),
            rows,
            inner,
            weight.shape[-2],
            *layouts,
            None if bias is None else "shared" if bias.dim() == 1 else "batched",
            epilogue.activation,
            precision,
            "save_preact" if epilogue.saves_preact else "forward",
        )

    def _plan_and_run(
        self, key: Hashable, problem: Problem, operands: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor | None]:
        return self._plans.add(key, autotune.choose(problem))(*operands)


def _dense(tensor: Tensor) -> Tensor:
    """The same values, contiguous and at an aligned address."""
    if tensor.is_contiguous() and not (tensor.data_ptr() % ALIGNMENT or tensor.is_neg()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
