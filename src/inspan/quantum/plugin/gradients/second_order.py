"""Refusing second derivatives by the adjoint method, under autograd and torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from autograd.extend import defvjp, primitive
from autograd.tracer import getval, isbox
from pennylane.exceptions import QuantumFunctionError


def second_derivative_error() -> QuantumFunctionError:
    return QuantumFunctionError(
        "Adjoint differentiation on inspan.qubit gives first derivatives only. For higher ones, "
        "create the QNode with diff_method='parameter-shift' and max_diff=2."
    )


def refuse_nested_tracing(traced: Sequence[Any]) -> None:
    """A device sees plain numbers, so every derivative after the first would be a silent zero."""
    boxes = [value for value in traced if isbox(value)]
    if len({box._trace for box in boxes}) > 1 or any(isbox(box._value) for box in boxes):
        raise second_derivative_error()


def guard_results(results: Any) -> Any:
    """The same results, but an error if their backward pass is itself being recorded."""
    if isbox(results):
        values = getval(results)
        if isinstance(values, tuple) and len({(v.shape, v.dtype) for v in values}) == 1:
            # Autograd's backward pass for one entry of a tuple is linear in the tuple's length.
            stacked = _guarded_stack(results)
            return tuple(stacked[index] for index in range(len(values)))
        return _guarded(results)
    if isinstance(results, tuple):
        return tuple(map(guard_results, results))
    if isinstance(results, torch.Tensor) and results.requires_grad:
        results.register_hook(_refuse_create_graph)
    return results


def _refuse_create_graph(gradient: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        raise second_derivative_error()


@primitive
def _guarded(results: Any) -> Any:
    return results


@primitive
def _guarded_stack(results: Any) -> Any:
    return np.stack(results)


def _untraced(cotangent: Any) -> Any:
    if any(map(isbox, cotangent if isinstance(cotangent, tuple) else [cotangent])):
        raise second_derivative_error()
    return cotangent


defvjp(_guarded, lambda output, results: _untraced)
defvjp(_guarded_stack, lambda output, results: lambda cotangent: tuple(_untraced(cotangent)))
