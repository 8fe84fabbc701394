"""The numbers inside PennyLane's operators, and which of them are being differentiated."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from operator import is_
from typing import Any

import numpy as np
import pennylane as qml
import scipy.sparse
import torch
from autograd.tracer import getval, isbox
from pennylane.exceptions import QuantumFunctionError
from pennylane.operation import Operator
from pennylane.ops import Conditional, LinearCombination, Prod, SProd, Sum
from pennylane.pauli import PauliSentence
from pennylane.tape import QuantumScript

_PLAIN_NUMBERS = frozenset({int, float, complex, np.int64, np.float64, np.complex128})


def numbers_of(op: Operator) -> Sequence[Any]:
    """Unlike `op.data`, with those of inner operators, and the entries of arrays of objects."""
    if isinstance(op, Conditional):
        return numbers_of(op.base)
    leaves = qml.pytrees.flatten(op)[0] if _holds_operators(op) else op.data
    return [
        number
        for leaf in leaves
        for number in (
            leaf.flat if isinstance(leaf, np.ndarray) and leaf.dtype == object else [leaf]
        )
    ]


def _holds_operators(op: Operator) -> bool:
    if not op.hyperparameters or type(op) is qml.CNOT:
        return False
    values = (v[0] if isinstance(v, list | tuple) and v else v for v in op.hyperparameters.values())
    return any(isinstance(value, Operator) for value in values)


def is_trainable(value: Any) -> bool:
    """Whether PennyLane will want a derivative for it, be it only to throw that away."""
    if type(value) in _PLAIN_NUMBERS or value is None:
        return False
    return bool(isbox(value) or qml.math.requires_grad(value))


def traced_numbers(tape: QuantumScript) -> list[Any]:
    return [value for op in tape.operations for value in numbers_of(op) if is_traced(value)]


def has_history(value: Any) -> bool:
    """Unlike `is_traced`, this also holds while torch has recording turned off."""
    if isinstance(value, torch.Tensor):
        return value.requires_grad
    return not isinstance(value, np.ndarray) and is_trainable(value)


def has_complex_type(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_complex()
    return bool(np.iscomplexobj(getval(value)))


def is_traced(value: Any) -> bool:
    """Whether a framework is recording it, so that its derivative matters."""
    if isinstance(value, torch.Tensor):
        if torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
            raise QuantumFunctionError(
                "inspan.qubit has no forward-mode derivatives under torch. Use backward()."
            )
        return value.requires_grad and torch.is_grad_enabled()
    return not isinstance(value, np.ndarray) and is_trainable(value)


def is_differentiated(value: Any) -> bool:
    """As `is_traced`, but not for what `jax.jit` or `jax.vmap` trace for their own ends."""
    return is_traced(value) and type(value).__name__ not in ("DynamicJaxprTracer", "BatchTracer")


def to_array(value: Any) -> np.ndarray:
    if type(value) in _PLAIN_NUMBERS or isinstance(value, np.ndarray | list | tuple):
        return np.asarray(value)
    if scipy.sparse.issparse(value):
        return np.asarray(value.toarray())
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(qml.math.to_numpy(value))


def plain_sentence(observable: Operator) -> PauliSentence | None:
    """The words that PennyLane has worked out, unless they hold tensors, which may have changed."""
    sentence = observable.pauli_rep
    if sentence is None:
        return None
    kinds = set(map(type, sentence.values())) - _PLAIN_NUMBERS
    return sentence if kinds <= {np.ndarray, np.float32, np.complex64} else None


def has_traced_entries(observable: Operator) -> bool:
    """Whether it has traced numbers other than coefficients, as those of a Hermitian are."""
    if observable.pauli_rep is not None:
        return False
    factors = (factor for _, factors in linear_terms(observable) for factor in factors)
    return any(is_traced(value) for factor in factors for value in numbers_of(factor))


def product_of(factors: Sequence[Operator]) -> Operator:
    return qml.prod(*factors) if factors[1:] else factors[0]


def are_same(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """By identity, since comparing operators is slow."""
    return len(left) == len(right) and all(map(is_, left, right))


def is_plainly_hermitian(coefficient: Any, factors: Sequence[Operator]) -> bool:
    """Whether a term of `linear_terms` is real times Hermitian factors on different wires."""
    wires = [wire for factor in factors for wire in factor.wires]
    is_real = not has_complex_type(coefficient) or not (
        is_traced(coefficient) or to_array(coefficient).imag
    )
    return (
        is_real and len(set(wires)) == len(wires) and all(f.is_verified_hermitian for f in factors)
    )


def linear_terms(observable: Operator) -> Iterator[tuple[Any, list[Operator]]]:
    """Coefficients, as the tensors that they are, each with the factors that it multiplies."""
    if isinstance(observable, LinearCombination):
        for coefficient, term in zip(*observable.terms(), strict=True):
            yield from ((coefficient * inner, factors) for inner, factors in linear_terms(term))
    elif isinstance(observable, Sum):
        for operand in observable.operands:
            yield from linear_terms(operand)
    elif isinstance(observable, SProd):
        yield from (
            (observable.scalar * c, factors) for c, factors in linear_terms(observable.base)
        )
    elif isinstance(observable, Prod):
        for choice in product(*map(linear_terms, observable.operands)):
            yield prod(c for c, _ in choice), [factor for _, part in choice for factor in part]
    else:
        yield 1, [observable]
