"""Plans that complete a library's GEMMs with one pass over memory, which is epilogue.cu."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from inspan.core.cuda.nvrtc import Source
from inspan.linear.activations import activate_gemm_output
from inspan.linear.backends.cuda.problem import VECTOR_SIZE, Plan, Problem, ceil_div
from inspan.linear.backends.cuda.sources import address_of, kernel_of, source_of
from inspan.linear.precisions import Quantized, fp8_size

# (x, weight, bias, out=None) -> x @ weight.T + bias. `out` is one half of a gated pre-activation.
Gemm = Callable[..., Tensor]
# (x, weight) -> the product of their fp8 values, in bf16, as [M, fp8_size(N)].
UnscaledGemm = Callable[[Quantized, Quantized], Tensor]

_THREADS = 256
_ARGUMENTS = struct.Struct("10P3q")
_COMPOUND_ACTIVATIONS = ("quick_gelu", "relu_squared")  # torch has no single kernel for these


def plan(problem: Problem, gemm: Gemm) -> Plan:
    """For a problem in a forward mode, with neither a residual nor a group."""
    if not sources(problem):
        return partial(_activated_by_torch, problem, gemm)
    epilogue = _Pass(problem, scaled=False)
    return partial(epilogue.gated if problem.gated else epilogue.activated, gemm)


def scaling_plan(problem: Problem, gemm: UnscaledGemm) -> Plan:
    """For a problem in fp8, without a group."""
    return partial(_Pass(problem, scaled=True).scaled, gemm)


def sources(problem: Problem, scaled: bool = False) -> tuple[Source, ...]:
    if not (scaled or problem.gated or problem.activation in _COMPOUND_ACTIVATIONS):
        return ()
    source = source_of(
        "epilogue.cu",
        problem.dtype,
        problem.activation,
        THREADS=_THREADS,
        GATED=problem.gated,
        SCALED=scaled,
        VECTORIZED=problem.output_aligned,
    )
    return (source,)


def pitch_of(problem: Problem) -> int:
    """The leading dimension of what a `Gemm` writes."""
    return problem.columns * (2 if problem.gated and problem.mode == "save_preact" else 1)


def _activated_by_torch(
    problem: Problem, gemm: Gemm, x: Any, weight: Any, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    preact = gemm(x, weight, bias)
    return activate_gemm_output(preact, problem.activation, problem.mode == "save_preact")


class _Pass:
    def __init__(self, problem: Problem, scaled: bool) -> None:
        self._problem, self._saves_preact = problem, problem.mode == "save_preact"
        (source,) = sources(problem, scaled)
        self._kernel = kernel_of(source, "epilogue", problem.context.device)
        self._new_output = problem.allocator()
        self._new_preact = problem.allocator(problem.columns << problem.gated)
        rows, columns = problem.batch_count * problem.rows, problem.columns
        self._sizes = rows, columns, fp8_size(columns) if scaled else pitch_of(problem)
        self._blocks = ceil_div(rows * ceil_div(columns, VECTOR_SIZE), _THREADS)

    def activated(
        self, gemm: Gemm, x: Any, weight: Any, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        preact = gemm(x, weight, bias)
        y = self._new_output() if self._saves_preact else preact
        self._launch(preact.data_ptr(), 0, 0, 0, 0, 0, y.data_ptr(), 0, 0, 0)
        return y, preact if self._saves_preact else None

    def gated(self, gemm: Gemm, x: Any, *layers: Any) -> tuple[Tensor, Tensor | None]:
        if self._saves_preact:
            y, preact = self._new_output(), self._new_preact()
            gate, up = preact.chunk(2, -1)
            gemm(x, *layers[:2], gate)
            gemm(x, *layers[2:], up)
        else:
            gate, up = gemm(x, *layers[:2]), gemm(x, *layers[2:])
            y, preact = gate, None
        self._launch(gate.data_ptr(), 0, 0, up.data_ptr(), 0, 0, y.data_ptr(), 0, 0, 0)
        return y, preact

    def scaled(
        self, gemm: UnscaledGemm, x: Quantized, weight: Quantized, bias: Tensor | None, *more: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`more` is the up projection's weight and bias, or the residual, or nothing."""
        first = gemm(x, weight), weight.scales, bias
        second = (gemm(x, more[0]), more[0].scales, more[1]) if self._problem.gated else [None] * 3
        residual = more[0] if self._problem.residual else None
        y, preact = self._new_output(), self._new_preact() if self._saves_preact else None
        self._launch(*map(address_of, (*first, *second, y, x.scales, residual, preact)))
        return y, preact

    def _launch(self, *addresses: int) -> None:
        self._kernel.launch(_ARGUMENTS.pack(*addresses, *self._sizes), self._blocks, _THREADS)
