"""Means and variances of observables whose own numbers are differentiated.

The engine differentiates only gates, so the user's framework combines those numbers with what the
engine measures. There are three ways to do that, and each is taken where it costs least:

- One expectation for each constant term. A variance has a term for every pair, and a product of
  sums one for every choice, so those go this way only while they are few.
- The framework applies the observable to the state, and keeps a state for each term.
- For the variance of Pauli words in a large state, the coefficients become angles.
"""

from collections.abc import Hashable, Sequence
from functools import reduce
from itertools import product
from operator import add
from typing import Any

import numpy as np
import pennylane as qml
from pennylane.measurements import DensityMatrixMP, ExpectationMP, ProbabilityMP, StateMP
from pennylane.operation import Operator
from pennylane.ops import MidMeasure, Prod
from pennylane.pauli import PauliWord
from pennylane.tape import QuantumScript
from pennylane.wires import Wires

from inspan.quantum.plugin.convert.algebra import (
    LinearTerm,
    count_multiplied_out,
    dagger,
    has_traced_entries,
    is_compound,
    is_plainly_hermitian,
    is_word,
    leaves_of,
    linear_terms,
    multiplied_out,
    product_of,
    weighted_words,
)
from inspan.quantum.plugin.convert.observables import Constant
from inspan.quantum.plugin.convert.operator_matrices import MAX_MATRIX_WIRES, matrix_of
from inspan.quantum.plugin.convert.parameters import (
    has_complex_type,
    in_one_framework,
    stacked,
    times,
)
from inspan.quantum.plugin.convert.templates import PauliRotations
from inspan.quantum.plugin.measure.recipes import Reading, joined
from inspan.quantum.scheduling.memory import check_room_for

# The most terms to measure one by one, where the framework's states are small and where not.
_FEW_TERMS, _FEW_TERMS_OF_LARGE_STATES = 16, 512
_SMALL_BYTES = 256 << 20
_STEP = 2.0**-27  # Its square is below a rounding error, and far from underflowing a float32.
_ANCILLA = object()


def traced_mean(terms: Sequence[LinearTerm], tape: QuantumScript) -> Reading:
    readings, of_state = [], []
    for term in terms:
        if not _suits_framework([term], count_multiplied_out([term]), tape):
            readings += [_constant_term(*each) for each in multiplied_out([term])]
        elif _reads_state(_wires_of([term]), tape):
            of_state.append(term)  # One copy of the state serves them all.
        else:
            readings.append(_in_framework([term], tape, variance=False))
    if of_state:
        readings.append(_in_framework(of_state, tape, variance=False))
    return joined(readings, lambda *values: reduce(add, values))


def traced_variance(terms: Sequence[LinearTerm], tape: QuantumScript) -> Reading:
    terms = [half for term in terms for half in _hermitian_part(term)]
    count = count_multiplied_out(terms)
    if _suits_framework(terms, count**2, tape):
        is_large = _framework_bytes(terms, tape) > _SMALL_BYTES
        fits_gates = is_large and count == len(terms) and not _is_mixed(tape)
        if fits_gates and (words := weighted_words(terms)):
            return _by_rotations(words)
        if not (is_large and count**2 <= _FEW_TERMS_OF_LARGE_STATES):
            return _in_framework(terms, tape, variance=True)
    square = [(times(a, b), [*left, *right]) for (a, left), (b, right) in product(terms, terms)]
    parts = [traced_mean(square, tape), traced_mean(terms, tape)]
    return joined(parts, lambda square, mean: square - mean**2)


def _hermitian_part(term: LinearTerm) -> list[LinearTerm]:
    if is_plainly_hermitian(*term):
        return [term]
    return [(coefficient / 2, factors) for coefficient, factors in (term, dagger(term))]


def _suits_framework(terms: Sequence[LinearTerm], count: int, tape: QuantumScript) -> bool:
    """`count` is how many expectations the engine would otherwise measure."""
    if any(has_traced_entries(factor) for _, factors in terms for factor in factors):
        return True
    if count <= _FEW_TERMS or not all(map(_has_small_matrices, _leaves(terms))):
        return False
    return count > _FEW_TERMS_OF_LARGE_STATES or _framework_bytes(terms, tape) <= _SMALL_BYTES


def _constant_term(coefficient: Any, factors: Sequence[Operator]) -> Reading:
    term = product_of(factors)
    if not has_complex_type(coefficient):
        return Reading([ExpectationMP(Constant(term))], lambda value: times(coefficient, value))
    real, imaginary = qml.math.real(coefficient), qml.math.imag(coefficient)
    parts = [ExpectationMP(Constant(part)) for part in (term, qml.s_prod(1j, term))]
    return Reading(parts, lambda a, b: times(real, a) + times(imaginary, b))


def _by_rotations(words: Sequence[tuple[Any, PauliWord]]) -> Reading:
    """Tiny rotations about each word ⊗ X leave -iεHψ where a new wire is 1.

    So that wire is 1 with probability ε²<H²>, and its Y has the mean -2ε<H>. Nothing is subtracted
    on the way, so ε can be small enough for its higher powers to vanish.
    """
    weights = qml.math.real(stacked([coefficient for coefficient, _ in words]))
    size = qml.math.detach(qml.math.sum(qml.math.abs(weights)))
    step = _STEP / (size + (size == 0))
    coupled = tuple(PauliWord({**word, _ANCILLA: "X"}) for _, word in words)
    wires = list(dict.fromkeys(wire for word in coupled for wire in word))
    gate = PauliRotations(2 * step * weights, wires, coupled, tuple(range(len(coupled))))

    def finish(probabilities: Any, mean: Any) -> Any:
        return times((1 / step) ** 2, probabilities[..., 1] - mean**2 / 4)

    natives = [ProbabilityMP(wires=Wires([_ANCILLA])), ExpectationMP(qml.Y([_ANCILLA]))]
    return Reading(natives, finish, [gate])


def _in_framework(terms: Sequence[LinearTerm], tape: QuantumScript, variance: bool) -> Reading:
    """<A> is <ψ|Aψ> for the state, and the trace of Aρ for the density matrix of A's wires."""
    wires = _wires_of(terms)
    subject = f"Differentiating the numbers of an observable on {len(wires)} wires"
    check_room_for(subject, _framework_bytes(terms, tape), "Detach them, or use fewer wires.")
    reads_state, size = _reads_state(wires, tape), 1 << len(wires)
    axes = {wire: 1 + index for index, wire in enumerate(wires)}

    def finish(result: Any) -> Any:
        batch = qml.math.shape(result)[: -1 if reads_state else -2]
        ket = qml.math.reshape(result, (int(np.prod(batch)), *[2] * len(wires), -1))
        ket = qml.math.cast(ket, complex)
        bra = qml.math.conj(ket) if reads_state else np.eye(size).reshape(1, *ket.shape[1:])

        def mean_of(image: Any) -> Any:
            products = qml.math.reshape(qml.math.real(times(bra, image)), (*batch, -1))
            return qml.math.sum(products, axis=-1)

        image = _sum_applied(terms, ket, axes)
        mean = mean_of(image)
        return mean_of(_sum_applied(terms, image, axes)) - mean**2 if variance else mean

    native = StateMP(wires + tape.wires) if reads_state else DensityMatrixMP(wires)
    return Reading([native], finish)


def _sum_applied(terms: Sequence[LinearTerm], ket: Any, axes: dict[Hashable, int]) -> Any:
    images = (
        times(coefficient, reduce(lambda image, f: _applied(f, image, axes), factors[::-1], ket))
        for coefficient, factors in terms
    )
    return reduce(lambda left, right: add(*in_one_framework(left, right)), images)


def _applied(op: Operator, ket: Any, axes: dict[Hashable, int]) -> Any:
    if is_compound(op):
        return _sum_applied(linear_terms(op), ket, axes)
    if type(op) is Prod:
        return _sum_applied([(1, op.operands)], ket, axes)
    if type(op) is qml.Identity:
        return ket
    own = [axes[wire] for wire in op.wires]
    order = [*own, *(axis for axis in range(ket.ndim) if axis not in own)]
    moved = qml.math.transpose(ket, order)
    matrix, columns = in_one_framework(matrix_of(op), qml.math.reshape(moved, (1 << len(own), -1)))
    image = qml.math.reshape(matrix @ columns, moved.shape)
    return qml.math.transpose(image, np.argsort(order).tolist())


def _framework_bytes(terms: Sequence[LinearTerm], tape: QuantumScript) -> int:
    """It keeps the image under each part for its backward pass, and for a variance two."""
    wires = _wires_of(terms)
    bits = len(tape.wires) if _reads_state(wires, tape) else 2 * len(wires)
    return (tape.batch_size or 1) * (2 * len(_leaves(terms)) + 4) * 16 << bits


def _reads_state(wires: Wires, tape: QuantumScript) -> bool:
    return 2 * len(wires) > len(tape.wires) and not _is_mixed(tape)


def _is_mixed(tape: QuantumScript) -> bool:
    return MidMeasure in map(type, tape.operations)


def _wires_of(terms: Sequence[LinearTerm]) -> Wires:
    return Wires.all_wires([factor.wires for _, factors in terms for factor in factors])


def _leaves(terms: Sequence[LinearTerm]) -> list[Operator]:
    return [leaf for _, factors in terms for factor in factors for leaf in leaves_of(factor)]


def _has_small_matrices(leaf: Operator) -> bool:
    return is_word(leaf) or len(leaf.wires) <= MAX_MATRIX_WIRES
