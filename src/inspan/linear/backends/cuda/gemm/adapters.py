"""Candidates for a problem, made from those for simpler ones."""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from inspan.core.cuda.nvrtc import Source
from inspan.linear.backends.cuda.problem import (
    VECTOR_SIZE,
    Candidate,
    Layout,
    Plan,
    Problem,
    ceil_div,
)
from inspan.linear.backends.cuda.sources import kernel_of, source_of
from inspan.linear.precisions import Quantized, fp8_size

Provider = Callable[[Problem], Iterator[Candidate]]

_THREADS = 256
_DEQUANTIZE = struct.Struct("3P2q")


def one_by_one(problem: Problem, provider: Provider) -> Iterator[Candidate]:
    """For a group: a launch for each weight."""

    def build(parts: Sequence[Candidate]) -> Plan:
        return partial(_one_by_one, [part.build() for part in parts])

    offers = [provider(problem._replace(group=(), columns=each)) for each in problem.group]
    for parts in zip(*offers, strict=False):
        sources = tuple(source for part in parts for source in part.sources)
        yield parts[0]._replace(build=partial(build, parts), sources=sources)


def dequantizing(problem: Problem, provider: Provider) -> Iterator[Candidate]:
    """For a weight-only problem: each call dequantises the weights, for a GEMM in 16 bits."""

    def build(candidate: Candidate) -> Plan:
        return _Dequantizing(problem, candidate.build()).run

    weight = Layout(fp8_size(problem.inner))
    for candidate in provider(problem._replace(precision="full", weight_only=False, weight=weight)):
        sources = dequantize_source(problem.dtype), *candidate.sources
        yield candidate._replace(build=partial(build, candidate), sources=sources)


def dequantize_source(dtype: torch.dtype) -> Source:
    return source_of("dequantize.cu", dtype, THREADS=_THREADS)


def _one_by_one(plans: list[Plan], x: Any, weights: Any, biases: Any) -> list[Tensor]:
    layers = zip(plans, weights, biases or [None] * len(plans), strict=True)
    return [plan(x, weight, bias)[0] for plan, weight, bias in layers]


class _Dequantizing:
    def __init__(self, problem: Problem, plan: Plan) -> None:
        self._problem, self._plan = problem, plan
        source = dequantize_source(problem.dtype)
        self._kernel = kernel_of(source, "dequantize", problem.context.device)

    def run(self, x: Tensor, weight: Any, *more: Any) -> Any:
        problem = self._problem
        if problem.group:
            layers = zip(weight, problem.group, strict=True)
            return self._plan(x, [self._dequantize(x, *layer) for layer in layers], *more)
        if problem.gated:
            more = more[0], self._dequantize(x, more[1], problem.columns), more[2]
        return self._plan(x, self._dequantize(x, weight, problem.columns), *more)

    def _dequantize(self, x: Tensor, weight: Quantized, rows: int) -> Tensor:
        pitch = fp8_size(self._problem.inner)
        target, vectors = x.new_empty((rows, pitch)), rows * pitch // VECTOR_SIZE
        addresses = weight.values.data_ptr(), weight.scales.data_ptr(), target.data_ptr()
        record = _DEQUANTIZE.pack(*addresses, vectors, pitch // VECTOR_SIZE)
        self._kernel.launch(record, ceil_div(vectors, _THREADS), _THREADS)
        return target[:, : self._problem.inner]
