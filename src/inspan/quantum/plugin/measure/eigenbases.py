"""An observable's diagonalizing gates, and the eigenvalue of each outcome after them.

The basis is PennyLane's, so that `probs(op=...)` has its order. PennyLane's own cache is of no use:
it takes two sums for the same if their numbers print alike.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import add, mul
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.operation import Operator
from pennylane.ops import Adjoint, Exp, Pow, Prod, SProd, Sum
from pennylane.ops.qubit.observables import BasisStateProjector

from inspan.quantum.ir.digests import digest_of
from inspan.quantum.ir.gf2 import packed
from inspan.quantum.ir.interning import interned
from inspan.quantum.plugin.convert.algebra import (
    LazyProduct,
    as_scalars,
    has_traced_numbers,
    is_plainly_hermitian,
    linear_terms,
    weighted_words,
)
from inspan.quantum.plugin.convert.matrix_terms import dense_matrix, projected_bits
from inspan.quantum.plugin.convert.operator_matrices import matrix_of
from inspan.quantum.plugin.convert.parameters import holds_operators, to_array
from inspan.quantum.scheduling.memory import check_results

# Gives the bits [..., wire] that the wires showed.
Bits = Callable[[Sequence[Hashable]], np.ndarray]


class Eigenbasis(NamedTuple):
    gates: list[Operator]
    values: Callable[[Bits], np.ndarray]


class _NotHermitianError(Exception):
    """A block has no orthogonal eigenbasis that is known."""


def gates_for_probabilities(observable: Operator) -> list[Operator]:
    return _eigenbasis(observable, _pennylane_block).gates


def eigenbasis_of(observable: Operator) -> Eigenbasis:
    """The eigenbasis of the observable's Hermitian part."""
    try:
        gates, values = _eigenbasis(observable, _hermitian_block)
    except _NotHermitianError:
        matrix = dense_matrix(observable)
        gates, values = _from_matrix((matrix + matrix.conj().T) / 2, observable, hermitian=True)
    return Eigenbasis(gates, lambda bits: values(bits).real.astype(float))


def widest_block(observable: Operator) -> int:
    """The wires of the largest matrix that its eigenbasis needs diagonalised."""
    if isinstance(observable, Sum | Prod):
        return max(
            len({wire for op in group for wire in op.wires}) if group[1:] else widest_block(*group)
            for group in _overlapping(observable.operands)
        )
    return widest_block(observable.base) if isinstance(observable, _FUNCTIONS) else 0


_FUNCTIONS = SProd, Adjoint, Pow, Exp


def _eigenbasis(op: Operator, of_block: Callable[[Operator], Eigenbasis]) -> Eigenbasis:
    if isinstance(op, Sum | Prod):
        kind, combine = (_LazySum, add) if isinstance(op, Sum) else (LazyProduct, mul)
        parts = [
            of_block(kind(*group)) if group[1:] else _eigenbasis(group[0], of_block)
            for group in _overlapping(op.operands)
        ]
        gates = [gate for part in parts for gate in part.gates]
        return Eigenbasis(gates, lambda bits: reduce(combine, (p.values(bits) for p in parts)))
    if isinstance(op, SProd) or (isinstance(op, _FUNCTIONS) and holds_operators(op.base)):
        gates, values = _eigenbasis(op.base, of_block)
        return Eigenbasis(gates, lambda bits: _function_of(op, values(bits) + 0j))
    if not op.has_diagonalizing_gates:
        raise DeviceError(
            f"{op.name} is not supported with shots or in probs(op=...), since it "
            "has no diagonalizing gates. Write it as a sum of Pauli words, or leave the shots out."
        )
    return Eigenbasis(list(op.diagonalizing_gates()), lambda bits: _own_values(op, bits))


class _LazySum(Sum):
    def _build_pauli_rep(self) -> None:
        return None


def _overlapping(operands: Sequence[Operator]) -> list[list[Operator]]:
    """Groups that share no wires, in the order of PennyLane's `overlapping_ops`."""
    groups: list[tuple[list[Operator], set[Hashable]]] = []
    for op in operands:
        met = [group for group in groups if not group[1].isdisjoint(op.wires.labels)]
        if not met:
            groups.append(([op], set(op.wires.labels)))
            continue
        (members, wires), *others = met
        for other in others:
            members += other[0]
            wires |= other[1]
        members.append(op)
        wires.update(op.wires.labels)
        groups = [group for group in groups if not any(group is other for other in others)]
    return [members for members, _ in groups]


def _function_of(op: Operator, values: np.ndarray) -> Any:
    if isinstance(op, SProd):
        return as_scalars([op.scalar])[0] * values
    if isinstance(op, Exp):
        return np.exp(as_scalars([op.coeff])[0] * values)
    return values**op.z if isinstance(op, Pow) else values.conj()


def _own_values(op: Operator, bits: Bits) -> np.ndarray:
    if type(op) is BasisStateProjector:
        wanted = [bit for _, bit in projected_bits(op)]
        return np.asarray((bits(op.wires) == wanted).all(axis=-1) + 0.0)
    if type(op) is qml.Identity:
        return np.ones(bits(op.wires).shape[:-1])
    check_results(32 << len(op.wires))
    return np.asarray(to_array(op.eigvals())[packed(bits(op.wires))])


def _hermitian_block(block: Operator) -> Eigenbasis:
    matrix = dense_matrix(block)
    if np.abs(matrix - matrix.conj().T).max() > 1e-13 * np.abs(matrix).max():
        raise _NotHermitianError
    return _from_matrix(matrix, block, hermitian=True)


def _pennylane_block(block: Operator) -> Eigenbasis:
    """PennyLane sorts the eigenvalues only of what it can tell to be Hermitian."""
    terms = linear_terms(block)
    hermitian = isinstance(block, Sum) and all(is_plainly_hermitian(*term) for term in terms)
    if has_traced_numbers(block):  # The framework differentiates the eigenvectors.
        _, vectors = (qml.math.linalg.eigh if hermitian else qml.math.linalg.eig)(matrix_of(block))
        gate = qml.QubitUnitary(qml.math.transpose(qml.math.conj(vectors)), block.wires)
        return Eigenbasis([gate], lambda bits: _hermitian_block(block).values(bits))
    if isinstance(block, Sum) and not hermitian and (words := weighted_words(terms)):
        hermitian = not as_scalars([coefficient for coefficient, _ in words]).imag.any()
    return _from_matrix(dense_matrix(block), block, hermitian)


def _from_matrix(matrix: np.ndarray, op: Operator, hermitian: bool) -> Eigenbasis:
    rows = _diagonalised(matrix, hermitian).reshape(-1, len(matrix))
    gate = qml.QubitUnitary(rows[1:].conj().T, op.wires)
    return Eigenbasis([gate], lambda bits: rows[0][packed(bits(op.wires))])


@interned(lambda *arguments: digest_of(arguments))
def _diagonalised(matrix: np.ndarray, hermitian: bool) -> np.ndarray:
    """The eigenvalues and then the eigenvectors, flat, so that the cache weighs all entries."""
    return np.vstack(np.linalg.eigh(matrix) if hermitian else np.linalg.eig(matrix)).ravel()
