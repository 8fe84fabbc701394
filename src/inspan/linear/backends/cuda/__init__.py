"""The CUDA back end: describes each GEMM as a `Problem`, and caches the plan chosen for it.

`gemm/autotune.py` makes that choice. Plans hold no data and are cached by shapes and strides. A
call that has run before finds its plan with one look-up.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from inspan.core.cuda.driver import context_of
from inspan.core.plan_cache import PlanCache
from inspan.linear.activations import Activation
from inspan.linear.backends.cuda import activation_backward, column_sums, fp8, host_time
from inspan.linear.backends.cuda.gemm import autotune
from inspan.linear.backends.cuda.operands import (
    dense,
    key_of,
    with_input_layout,
    with_one_layout,
)
from inspan.linear.backends.cuda.problem import VECTOR_SIZE, Layout, Mode, Plan, Problem
from inspan.linear.backends.protocol import Gemm
from inspan.linear.backends.reference import ReferenceBackend
from inspan.linear.backends.work import Work
from inspan.linear.call_cache import CallCache
from inspan.linear.epilogue import Epilogue
from inspan.linear.precisions import Fp8Weight, Precision, Quantized, fp8_size, is_weight_only
from inspan.linear.projection import Projection

FIRST_ARCHITECTURES = {torch.float16: 75, torch.bfloat16: 80}

_MAX_PLANS = 4096
_REFERENCE = ReferenceBackend()


class CudaBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._context = context_of(device)
        self._dtype = dtype
        self._too_old = self._context.architecture < FIRST_ARCHITECTURES[dtype]
        self._plans = PlanCache[Gemm](_MAX_PLANS)
        self._calls = CallCache[Gemm](records=False)
        self._are_usable = cache(partial(autotune.are_usable, self._context))

    def repeat(
        self,
        x: Tensor,
        layers: Sequence[Projection],
        activation: Activation,
        gated: bool,
        residual: Tensor | None,
    ) -> Any:
        call = self._calls.find((activation, "forward", gated), x, layers, residual)
        return call and call(x, layers, residual)

    def planned(
        self, x: Tensor, layers: Sequence[Projection], epilogue: Epilogue, gated: bool
    ) -> Gemm | None:
        options = epilogue.activation, _mode_of(epilogue.saves_preact), gated, False
        return self._plans.get(key_of(x, layers, epilogue.residual, options))

    def forward(
        self,
        x: Tensor,
        weight: Tensor | Fp8Weight,
        epilogue: Epilogue,
        precision: Precision,
        snapshot: Quantized | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        layers = [Projection(weight, epilogue.bias, precision)]
        mode = _mode_of(epilogue.saves_preact)
        found = self._gemm(x, layers, epilogue.residual, epilogue.activation, mode, False, snapshot)
        return found or _REFERENCE.forward(x, weight, epilogue, precision, snapshot)

    def gated(
        self,
        x: Tensor,
        gate: Projection,
        up: Projection,
        activation: Activation,
        saves_preact: bool,
    ) -> tuple[Tensor, Tensor | None]:
        found = self._gemm(x, [gate, up], None, activation, _mode_of(saves_preact), gated=True)
        return found or _REFERENCE.gated(x, gate, up, activation, saves_preact)

    def group(self, x: Tensor, layers: Sequence[Projection]) -> Sequence[Tensor]:
        return self._gemm(x, layers, None, None, "forward") or _REFERENCE.group(x, layers)

    def activation_backward(
        self, grad_y: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor | None]:
        vectorized, gated = grad_y.shape[1] % VECTOR_SIZE == 0, preact.shape != grad_y.shape
        sources = activation_backward.sources(self._dtype, activation, vectorized, gated)
        if self._too_old or not (preact.numel() and self._are_usable(sources)):
            return _REFERENCE.activation_backward(grad_y, preact, activation)
        return activation_backward.launch(self._context, dense(grad_y), dense(preact), activation)

    def gemm_activation_backward(
        self, grad_y: Tensor, weight: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor | None]:
        gated = preact.shape[1] != weight.shape[1]
        found = self._gemm(grad_y, [Projection(weight.T)], preact, activation, "backward", gated)
        return found or _REFERENCE.gemm_activation_backward(grad_y, weight, preact, activation)

    def column_sums(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._has_column_sums:
            return _REFERENCE.column_sums(matrices)
        return column_sums.launch(self._context, matrices, self._dtype)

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

    @cached_property
    def _has_column_sums(self) -> bool:
        return not self._too_old and self._are_usable((column_sums.source(self._dtype),))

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
        """What the plan for these operands returns, or None if they need the reference."""
        options = activation, mode, gated
        if call := self._calls.find(options, x, layers, extra):
            return call(x, layers, extra)
        if self._needs_reference(x, layers):
            return None
        # Precision "fp8" promises to round x. An `Fp8Weight` leaves that to the GEMM's size.
        rounds_x = layers[0].precision == "fp8" and isinstance(layers[0].weight, Tensor)
        if rounds_x:
            layers = [self._quantized(layer, snapshot) for layer in layers]
        if not (call := self._plans.get(key_of(x, layers, extra, (*options, rounds_x)))):
            # Operands that the kernels cannot read are copied, and the plan is that of the copies.
            x, x_layout = with_input_layout(x, is_batch=len(layers[0].shape) == 3)
            layers, weight_layout = with_one_layout(layers)
            extra = None if extra is None else dense(extra)
            key = key_of(x, layers, extra, (*options, rounds_x))
            if not (call := self._plans.get(key)):
                layouts = x_layout, weight_layout
                problem = self._describe(x, layers, layouts, extra, *options, rounds_x)
                call = self._plans.add(key, self._plan(problem, x_layout))
        if not rounds_x:
            self._calls.add(options, x, layers, extra, call)
        return call(x, layers, extra)

    def _plan(self, problem: Problem, x_layout: Layout) -> Gemm:
        quantize = None
        if problem.precision == "fp8" and not problem.weight_only:
            sizes = problem.rows, problem.inner
            quantize = fp8.quantizer(self._context, self._dtype, *sizes, x_layout)
        return _bind(problem, autotune.choose(problem), quantize)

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


def _mode_of(saves_preact: bool) -> Mode:
    return "save_preact" if saves_preact else "forward"


def _bind(problem: Problem, plan: Plan, quantize: Callable[[Tensor], Quantized] | None) -> Gemm:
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
