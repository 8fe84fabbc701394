"""Differentiable matrices of operators, with sums, products and powers worked out here.

PennyLane's own come from a stale `pauli_rep` where there is one. Under torch, its product of a real
matrix with a complex one also drops the imaginary part. So PennyLane supplies only the leaves'
matrices.
"""

import copy
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pennylane as qml
import scipy.sparse
import torch
from pennylane.exceptions import DeviceError
from pennylane.operation import Operator
from pennylane.ops import Adjoint, Controlled, Exp, Pow
from pennylane.pauli import PauliSentence
from pennylane.wires import Wires

from inspan.core.out_of_memory import require_host_memory
from inspan.quantum.plugin.convert.algebra import (
    LinearTerm,
    is_compound,
    is_word,
    linear_terms,
    weighted_words,
)
from inspan.quantum.plugin.convert.parameters import (
    holds_operators,
    in_one_framework,
    is_traced,
    is_trainable,
    numbers_of,
    times,
    to_array,
)
from inspan.quantum.plugin.convert.wires import with_opaque_labels

MAX_MATRIX_WIRES = 12  # 256 MiB
_BYTES_PER_ENTRY = 64  # with the copies that multiplying or diagonalising makes


def matrix_of(op: Operator, wires: Wires | None = None) -> Any:
    """A complex matrix, or a batch of them, in the order of `wires`."""
    wires = op.wires if wires is None else wires
    subject = f"The matrix of {op.name} on {len(wires)} wires"
    require_host_memory(_BYTES_PER_ENTRY << 2 * len(wires), subject, "Use fewer wires.")
    if is_compound(op):
        return _sum_matrix(linear_terms(op), wires)
    matrix = _own_matrix(op)
    if qml.math.shape(matrix)[-2:] != (1 << len(op.wires),) * 2:
        raise ValueError(
            f"{op.name} acts on {len(op.wires)} wires, but its matrix has the shape "
            f"{tuple(qml.math.shape(matrix))}."
        )
    return qml.math.expand_matrix(_complex(matrix), op.wires, wires)


def _own_matrix(op: Operator) -> Any:
    if not op.wires and is_word(op):
        return np.ones((1, 1))
    if isinstance(op, Exp) and _is_trained_by_autograd(op):
        return _autograd_exponential(op)
    if isinstance(op, Adjoint | Controlled | Pow | Exp):
        if isinstance(op, Exp) or holds_operators(op.base):
            op = _with_dense_base(op)
    elif holds_operators(op) and op.has_decomposition and (_has_tensors(op) or not op.has_matrix):
        parts = with_opaque_labels(op).decomposition()[::-1]
        if parts and all(part.has_matrix or holds_operators(part) for part in parts):
            return _term_matrix((1, parts), op.wires)
    matrix = op.matrix() if op.has_matrix else op.sparse_matrix()
    return to_array(matrix) if scipy.sparse.issparse(matrix) else matrix


def _with_dense_base(op: Operator) -> Operator:
    twin = copy.copy(op)
    twin.hyperparameters["base"] = qml.QubitUnitary(matrix_of(op.base), op.base.wires)
    if isinstance(op, Exp):
        twin.scalar = op.coeff  # When an Evolution gets new data, only `coeff` follows.
    return twin


def _has_tensors(op: Operator) -> bool:
    return any(isinstance(value, torch.Tensor) for value in numbers_of(op))


def _sum_matrix(terms: list[LinearTerm], wires: Wires) -> Any:
    if wires and all(len(f) == 1 and is_word(f[0]) and not qml.math.ndim(c) for c, f in terms):
        words = weighted_words(terms) or []
        if not any(is_traced(coefficient) for coefficient, _ in words):
            # Words that flip the same wires fill the same entries, and PennyLane makes use of that.
            sentence = PauliSentence()
            for coefficient, word in words:
                sentence[word] += complex(to_array(coefficient))
            return _complex(sentence.to_mat(wires))
    matrices = (_term_matrix(term, wires) for term in terms)
    return reduce(lambda left, right: add(*in_one_framework(left, right)), matrices)


def _term_matrix(term: LinearTerm, wires: Wires) -> Any:
    coefficient, factors = term
    own = Wires.all_wires([factor.wires for factor in factors])
    matrix = reduce(_matmul, (matrix_of(factor, own) for factor in factors))
    if qml.math.ndim(coefficient):
        coefficient = qml.math.reshape(coefficient, (-1, 1, 1))
    return qml.math.expand_matrix(times(coefficient, matrix), own, wires)


def _matmul(left: Any, right: Any) -> Any:
    left, right = in_one_framework(left, right)
    return left @ right


def _complex(matrix: Any) -> Any:
    return qml.math.cast(matrix, complex)


def _is_trained_by_autograd(op: Exp) -> bool:
    numbers = [value for value in numbers_of(op) if is_trainable(value)]
    return bool(numbers) and qml.math.get_interface(*numbers) == "autograd"


def _autograd_exponential(op: Exp) -> Any:
    """Autograd has no matrix exponential, and PennyLane's way around that is wrong for a sum."""
    generator = matrix_of(op.base, op.wires)
    if (
        not isinstance(generator, np.ndarray)
        or np.abs(generator - generator.conj().T).max() > 1e-13
    ):
        raise DeviceError(
            f"Under autograd, {op.name} needs commuting Pauli words or a constant Hermitian "
            "operator. Use qml.TrotterProduct, or torch."
        )
    energies, basis = np.linalg.eigh(np.asarray(generator))
    phases = qml.math.exp(qml.math.expand_dims(op.coeff, -1) * energies)
    return (basis * phases[..., None, :]) @ basis.conj().T
