"""Reading the terms of observables that stay matrices."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.operation import Operator
from pennylane.ops import Prod
from pennylane.ops.qubit.observables import BasisStateProjector, StateVectorProjector
from scipy.sparse import csr_array

from inspan.quantum.ir.measurements import Factor, Outer, Term
from inspan.quantum.plugin.convert.operator_matrices import MAX_MATRIX_WIRES, matrix_of
from inspan.quantum.plugin.convert.parameters import to_array

# Up to this width, one matrix is quicker to apply than two.
_MAX_MERGED_WIRES = 6


def read_term(scale: complex, ops: Sequence[Operator], positions: Mapping[Hashable, int]) -> Term:
    letters = (each for op in ops for each in (op.operands if type(op) is Prod else [op]))
    ops = [op for op in letters if not isinstance(op, qml.Identity)]
    # A basis-state projector acts as a control, if nothing else acts on its wires.
    apart = len({wire for op in ops for wire in op.wires}) == sum(len(op.wires) for op in ops)
    if apart and any(type(op) is BasisStateProjector for op in ops):
        factors = _merged([op for op in ops if type(op) is not BasisStateProjector], positions)
        if len(factors) <= 1:
            projectors = [op for op in ops if type(op) is BasisStateProjector]
            controls = ((positions[w], bit) for op in projectors for w, bit in projected_bits(op))
            return Term(scale, factors, tuple(controls))
    return Term(scale, _merged(ops, positions))


def projected_bits(projector: Operator) -> Iterator[tuple[Hashable, int]]:
    return zip(projector.wires, map(int, to_array(projector.data[0])), strict=True)


def dense_matrix(op: Operator) -> np.ndarray:
    if not (op.has_matrix or op.has_sparse_matrix):
        raise _unsupported(op)
    matrix = to_array(matrix_of(op))
    if matrix.ndim != 2:
        raise DeviceError(f"An observable cannot be a batch, but {op.name} is {matrix.shape}.")
    return matrix.astype(complex)


def _merged(ops: Sequence[Operator], positions: Mapping[Hashable, int]) -> tuple[Factor, ...]:
    merged: list[Factor] = []
    for factor in (factor for op in ops for factor in _factors(op, positions)):
        pair = [*merged[-1:], factor]
        wires = tuple(dict.fromkeys(wire for each in pair for wire in each.wires))
        is_dense = all(isinstance(each.matrix, np.ndarray) for each in pair)
        if merged and is_dense and len(wires) <= _MAX_MERGED_WIRES:
            left, right = (qml.math.expand_matrix(f.matrix, f.wires, wires) for f in pair)
            merged[-1] = Factor(wires, left @ right)
        else:
            merged.append(factor)
    return tuple(merged)


def _factors(op: Operator, positions: Mapping[Hashable, int]) -> list[Factor]:
    wires = tuple(positions[label] for label in op.wires)
    if type(op) is BasisStateProjector:
        return [Factor((positions[w],), np.diag([1.0 - b, b])) for w, b in projected_bits(op)]
    if type(op) is StateVectorProjector:
        return [Factor(wires, Outer(to_array(op.data[0]).copy()))]
    if isinstance(op, qml.Hermitian) or (op.has_matrix and len(wires) <= MAX_MATRIX_WIRES):
        return [Factor(wires, dense_matrix(op))]
    if not op.has_sparse_matrix:
        raise _unsupported(op)
    # The backward pass needs the entries as they are now, whatever the user does to them.
    matrix = csr_array(op.sparse_matrix(), copy=True)
    matrix.sum_duplicates()
    if matrix.shape != (1 << len(wires),) * 2:
        raise ValueError(
            f"{op.name} acts on {len(wires)} wires, but its matrix has the shape {matrix.shape}."
        )
    return [Factor(wires, matrix)]


def _unsupported(op: Operator) -> DeviceError:
    return DeviceError(
        f"The observable {op.name} on {len(op.wires)} wires is not supported by Inspan. It "
        f"needs Pauli words, a sparse matrix, or a dense one on at most {MAX_MATRIX_WIRES} wires."
    )
