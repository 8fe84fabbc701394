"""The CUDA back end: describes each GEMM as a `Problem`, and caches the plan chosen for it.

`gemm/autotune.py` makes that choice. Plans hold no data and are cached by shapes and strides, so a
repeated call takes one look-up.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from inspan.core.cuda.driver import context_of
from inspan.core.plan_cache import PlanCache
from inspan.linear.activations import Activation
from inspan.linear.backends.cuda import activation_backward, fp8, host_time
from inspan.linear.backends.cuda.gemm import autotune
from inspan.linear.backends.cuda.operands import (
    dense,
    key_of,
    with_input_layout,
    with_one_layout,
)
from inspan.linear.backends.cuda.problem import Layout, Mode, Plan, Problem
from inspan.linear.backends.reference import ReferenceBackend
from inspan.linear.backends.work import Work
from inspan.linear.epilogue import Epilogue
from inspan.linear.precisions import Fp8Weight, Precision, Quantized, fp8_size, is_weight_only
from inspan.linear.projection import Projection

FIRST_ARCHITECTURES = {torch.float16: 75, torch.bfloat16: 80}

_MAX_PLANS = 4096
_REFERENCE = ReferenceBackend()

# A plan that takes (x, layers, extra). `extra` is the residual, or the saved pre-activation.
_Call = Callable[[Tensor, Sequence[Projection], Tensor | None], Any]


class CudaBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._context = context_of(device)
        self._dtype = dtype
        self._too_old = self._context.architecture < FIRST_ARCHITECTURES[dtype]
        self._plans = PlanCache[_Call](_MAX_PLANS)

    def repeat(
        self,
        x: Tensor,
        layers: Sequence[Projection],
        activation: Activation,
        gated: bool,
        residual: Tensor | None,
    ) -> Any:
        try:
            options = activation, "forward", gated, False
            call = self._plans.get(key_of(x, layers, residual, options, True))
        except (RuntimeError, TypeError):  # a tensor with no strides, or an option with no hash
            return None
        return call and call(x, layers, residual)

    def forward(
        self,
        x: Tensor,
        weight: Tensor | Fp8Weight,
        epilogue: Epilogue,
        precision: Precision,
        snapshot: Quantized | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        layer = Projection(weight, epilogue.bias, precision)
        if self._needs_reference(x, [layer]):
            return _REFERENCE.forward(x, weight, epilogue, precision, snapshot)
        mode: Mode = "save_preact" if epilogue.saves_preact else "forward"
        y, preact = self._gemm(
            x, [layer], epilogue.residual, epilogue.activation, mode, snapshot=snapshot
        )
        return y, preact

    def gated(
        self,
        x: Tensor,
        gate: Projection,
        up: Projection,
        activation: Activation,
        saves_preact: bool,
    ) -> tuple[Tensor, Tensor | None]:
        if self._needs_reference(x, [gate]):
            return _REFERENCE.gated(x, gate, up, activation, saves_preact)
        mode: Mode = "save_preact" if saves_preact else "forward"
        y, preact = self._gemm(x, [gate, up], None, activation, mode, gated=True)
        return y, preact

    def group(self, x: Tensor, layers: Sequence[Projection]) -> Sequence[Tensor]:
        if self._needs_reference(x, layers):
            return _REFERENCE.group(x, layers)
        results: Sequence[Tensor] = self._gemm(x, layers, None, None, "forward")
        return results

    def activation_backward(
        self, grad_y: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor | None]:
        if self._too_old or not preact.numel():
            return _REFERENCE.activation_backward(grad_y, preact, activation)
        grad_y = grad_y.resolve_neg().contiguous()
        return activation_backward.launch(self._context, grad_y, dense(preact), activation)

    def gemm_activation_backward(
        self, grad_y: Tensor, weight: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor | None]:
        layers = [Projection(weight.T)]
        if self._needs_reference(grad_y, layers):
            return _REFERENCE.gemm_activation_backward(grad_y, weight, preact, activation)
        gated = preact.shape[1] != weight.shape[1]
        grad_preact, grad_bias = self._gemm(grad_y, layers, preact, activation, "backward", gated)
        return grad_preact, grad_bias

    def quantize(self, matrix: Tensor) -> Quantized:
        if not matrix.numel() or self._context.architecture < fp8.FIRST_QUANTIZING_ARCHITECTURE:
            return _REFERENCE.quantize(matrix)
        return fp8.quantize(self._context, matrix.resolve_neg())

    def prepare_thread(self) -> None:
        self._context.bind_if_none()

    def host_bound_work(self) -> Work:
        return host_time.work_in(self._context, host_time.INDIRECT_CALL_SECONDS)

    def is_capturing(self) -> bool:
        return torch._C._cuda_isCurrentStreamCapturing()

    def waits_for_host(self) -> bool:
        return autotune.may_adapt() and self._context.is_idle()

    def _needs_reference(self, x: Tensor, layers: Sequence[Projection]) -> bool:
        first = layers[0]
        if first.precision == "fp8" and isinstance(first.weight, Tensor):
            fp8.require_support(self._context)
            if first.weight.dim() == 3:
                return True
        return self._too_old or not x.numel() or any(0 in layer.shape for layer in layers)

    def _gemm(
        self,
        x: Tensor,
        layers: Sequence[Projection],
        extra: Tensor | None,
        activation: Activation,
        mode: Mode,
        gated: bool = False,
        snapshot: Quantized | None = None,
    ) -> Any:
        """Runs the `_Call` for these operands, and returns what its plan does."""
        # Precision "fp8" promises to round x. An `Fp8Weight` leaves that to the GEMM's size.
        rounds_x = layers[0].precision == "fp8" and isinstance(layers[0].weight, Tensor)
        if rounds_x:
            layers = [self._quantized(layer, snapshot) for layer in layers]
        options = activation, mode, gated, rounds_x
        if call := self._plans.get(key_of(x, layers, extra, options)):
            return call(x, layers, extra)

        # Operands that the kernels cannot read are copied, and the plan is that of the copies.
        x, x_layout = with_input_layout(x, is_batch=len(layers[0].shape) == 3)
        layers, weight_layout = with_one_layout(layers)
        extra = None if extra is None else dense(extra)
        key = key_of(x, layers, extra, options)
        if not (call := self._plans.get(key)):
            problem = self._describe(x, layers, (x_layout, weight_layout), extra, *options)
            quantize = None
            if problem.precision == "fp8" and not problem.weight_only:
                sizes = problem.rows, problem.inner
                quantize = fp8.quantizer(self._context, self._dtype, *sizes, x_layout)
            call = self._plans.add(key, _bind(problem, autotune.choose(problem), quantize))
        return call(x, layers, extra)

    def _quantized(self, layer: Projection, snapshot: Quantized | None) -> Projection:
        assert isinstance(layer.weight, Tensor)
        values, scales = snapshot or self.quantize(layer.weight)
        return Projection(Fp8Weight(values, scales, *layer.weight.shape), layer.bias, "fp8")

    def _describe(
        self,
        x: Tensor,
        layers: Sequence[Projection],
        layouts: tuple[Layout, Layout],
        extra: Tensor | None,
        activation: Activation,
        mode: Mode,
        gated: bool,
        rounds_x: bool,
    ) -> Problem:
        first = layers[0]
        *batch, columns, inner = first.shape
        rows = x.shape[1] if batch else x.numel() // inner
        group = () if gated or len(layers) == 1 else tuple(layer.shape[0] for layer in layers)
        in_fp8, weight_only = isinstance(first.weight, Fp8Weight), False
        if in_fp8 and not rounds_x:
            all_columns = sum(layer.shape[0] for layer in layers)
            has_fp8_cores = self._context.architecture >= fp8.FIRST_ARCHITECTURE
            weight_only = not has_fp8_cores or is_weight_only(rows, inner, all_columns)
        return Problem(
            self._context,
            self._dtype,
            tuple(batch),
            rows,
            inner,
            sum(group) or columns,
            Layout(fp8_size(inner)) if in_fp8 and not weight_only else layouts[0],
            layouts[1],
            None if first.bias is None else "shared" if first.bias.dim() == 1 else "batched",
            activation,
            first.precision,
            mode,
            residual=extra is not None and mode != "backward",
            gated=gated,
            group=group,
            weight_only=weight_only,
            leading=None if batch or x.dim() == 2 else tuple(x.shape[:-1]),
        )


def _bind(problem: Problem, plan: Plan, quantize: Callable[[Tensor], Quantized] | None) -> _Call:
    """Passes the operands in the order that problem.py gives."""

    def plain(x: Any, layers: Sequence[Projection], _: Tensor | None) -> Any:
        return plan(x, layers[0].weight, layers[0].bias)

    def residual(x: Any, layers: Sequence[Projection], residual: Tensor | None) -> Any:
        return plan(x, layers[0].weight, layers[0].bias, residual)

    def gated(x: Any, layers: Sequence[Projection], _: Tensor | None) -> Any:
        gate, up = layers
        return plan(x, gate.weight, gate.bias, up.weight, up.bias)

    def group(x: Any, layers: Sequence[Projection], _: Tensor | None) -> Any:
        return plan(x, [layer.weight for layer in layers], [layer.bias for layer in layers])

    def backward(x: Any, layers: Sequence[Projection], preact: Tensor | None) -> Any:
        return plan(x, layers[0].weight, preact)

    call: Any = plain
    if problem.mode == "backward":
        call = backward
    elif problem.group or problem.gated or problem.residual:
        call = group if problem.group else gated if problem.gated else residual
    if quantize is None:
        return call  # type: ignore[no-any-return]
    return lambda x, layers, extra: call(quantize(x), layers, extra)
