"""A `CircuitFunction` under autograd, and on plain NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.extend import defvjp, primitive
from autograd.tracer import getval, isbox

from inspan.quantum.plugin.gradients.function import CircuitFunction, Evaluation
from inspan.quantum.plugin.gradients.second_order import second_derivative_error
from inspan.quantum.plugin.gradients.wiring import Layout


def call(function: CircuitFunction, operands: Sequence[Any]) -> list[Any]:
    parts = list(map(_reals, operands))
    pattern = tuple((part.size, isbox(part)) for part in parts)
    values = anp.concatenate([np.zeros(0), *parts])
    results = _results(values, Evaluation(function, getval(values), pattern))
    return [_read(layout, results) for layout in function.outputs]


def _reals(operand: Any) -> Any:
    flat = anp.ravel(operand if isbox(operand) else np.asarray(operand))
    if flat.dtype.kind != "c":
        return flat
    return anp.ravel(anp.stack([anp.real(flat), anp.imag(flat)], axis=1))


def _read(layout: Layout, results: Any) -> Any:
    if not isbox(results):
        return layout.read(results)
    part = results[layout.span]
    return anp.reshape(part[0::2] + 1j * part[1::2] if layout.is_complex else part, layout.shape)


@primitive
def _results(values: np.ndarray, evaluation: Evaluation) -> np.ndarray:
    return evaluation.results


def _vjp(results: Any, values: Any, evaluation: Evaluation) -> Any:
    def pull_back(cotangents: Any) -> Any:
        if isbox(values) or isbox(cotangents):
            raise second_derivative_error()
        return evaluation.vjp(np.asarray(cotangents, float))

    return pull_back


defvjp(_results, _vjp)
