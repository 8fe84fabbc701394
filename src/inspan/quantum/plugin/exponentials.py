"""`qml.exp`, `qml.evolve` and `qml.TrotterProduct`.

PennyLane decomposes only a single Pauli word, and not under torch. Its matrix of a sum is wrong
under autograd.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import accumulate, combinations
from operator import matmul
from typing import Any

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.operation import Operator
from pennylane.ops import Evolution, Exp
from pennylane.pauli import PauliWord

from inspan.quantum.plugin.templates import PauliRotations
from inspan.quantum.plugin.values import (
    has_complex_type,
    is_traced,
    is_trainable,
    linear_terms,
    numbers_of,
    plain_sentence,
    to_array,
)


def commuting_rotations(op: Exp) -> list[Operator] | None:
    """A rotation for each term, if they are commuting Pauli words and the result is unitary."""
    # Only an Evolution's form says that the exponent stays imaginary as the coefficient moves.
    if isinstance(op, Evolution):
        if not _is_real(op.param):
            return None
    elif is_trainable(op.coeff) or to_array(op.coeff).real.any():
        return None
    if (terms := _commuting_terms(op.base)) is None:
        return None
    rotations = []
    for coefficient, word in terms:
        angle, letters = -2 * coefficient * qml.math.imag(op.coeff), "".join(word.values())
        rotations.append(
            qml.PauliRot(angle, letters, [*word]) if word else qml.GlobalPhase(angle / 2)
        )
    return rotations


def trotter_rotations(op: qml.TrotterProduct) -> PauliRotations | None:
    """All its rotations as one operation, if each operand is a sum of commuting Pauli words."""
    time, options = op.data[-1], op.hyperparameters
    operands = [_commuting_terms(operand) for operand in options["base"].operands]
    groups = [terms for terms in operands if terms is not None]
    if len(groups) < len(operands) or not _is_real(time) or not any(groups):
        return None
    coefficients, words = zip(*(term for terms in groups for term in terms), strict=True)
    starts = [0, *accumulate(map(len, groups))]
    stages = list(_suzuki(options["order"], len(groups)))
    fractions = sorted({fraction for _, fraction in stages})
    order = tuple(
        fractions.index(fraction) * len(words) + term
        for operand, fraction in stages
        for term in range(starts[operand], starts[operand + 1])
    )
    # Like PennyLane's, this approximates exp(+iHt).
    step = qml.math.expand_dims(qml.math.real(time), -1) * (-2 / options["n"])
    weights = (
        qml.math.stack(coefficients)
        if any(map(is_traced, coefficients))
        else np.array(list(map(to_array, coefficients)))
    )
    step, weights = qml.math.coerce(
        [step, weights + 0.0], like=qml.math.get_interface(step, weights)
    )
    angles = qml.math.concatenate([fraction * step * weights for fraction in fractions], axis=-1)
    return PauliRotations(angles, op.wires, words, order * options["n"])


def _suzuki(order: int, operands: int) -> Iterator[tuple[int, float]]:
    """One step of the product formula: which operand acts, for what fraction of the time."""
    if order == 1:
        yield from ((operand, 1.0) for operand in reversed(range(operands)))
    elif order == 2:
        yield from ((operand, 0.5) for operand in (*range(operands), *reversed(range(operands))))
    else:
        outer = 1 / (4 - 4 ** (1 / (order - 1)))
        for part in (outer, outer, 1 - 4 * outer, outer, outer):
            yield from ((operand, part * inner) for operand, inner in _suzuki(order - 2, operands))


def _commuting_terms(generator: Operator) -> list[tuple[Any, PauliWord]] | None:
    """Real coefficients, as the tensors that they are, with their words."""
    terms = []
    for coefficient, factors in linear_terms(generator):
        sentences: list[Any] = [plain_sentence(factor) for factor in factors]
        if not _is_real(coefficient) or any(sentence is None for sentence in sentences):
            return None
        for word, weight in reduce(matmul, sentences).items():
            if np.imag(weight):
                return None
            terms.append((qml.math.real(coefficient) * float(np.real(weight)), word))
    commuting = all(a.commutes_with(b) for (_, a), (_, b) in combinations(terms, 2))
    return terms if commuting else None


def _is_real(value: Any) -> bool:
    """Whether it is, and stays so as it is trained."""
    return not has_complex_type(value) or not (is_traced(value) or to_array(value).imag.any())


def exponential_matrix(op: Exp) -> Operator:
    numbers = [value for value in numbers_of(op) if is_trainable(value)]
    if not numbers or qml.math.get_interface(*numbers) != "autograd":
        return qml.QubitUnitary(op.matrix(), op.wires)
    generator = op.base.matrix(op.wires)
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
    return qml.QubitUnitary((basis * phases[..., None, :]) @ basis.conj().T, op.wires)
