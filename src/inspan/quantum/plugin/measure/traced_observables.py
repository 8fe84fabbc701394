"""Means and variances of observables whose own numbers are differentiated.

The engine differentiates only gates, so the user's framework combines those numbers with what the
engine measures. There are three methods, and the cheapest one that applies is taken:

- Termwise: the engine measures each constant term. It needs no extra memory, but a variance has a
  term for every pair, and a product of sums one for every choice of addends.
- In the framework: it applies the observable to the state itself, and keeps a state for each term.
- By rotations, for the variance of Pauli words in a large state: the coefficients become angles.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pennylane as qml
from pennylane.measurements import DensityMatrixMP, ExpectationMP, ProbabilityMP, StateMP
from pennylane.operation import Operator
from pennylane.pauli import PauliWord
from pennylane.wires import Wires

from inspan.core.out_of_memory import require_host_memory
from inspan.quantum.plugin.convert.algebra import (
    LinearTerm,
    count_multiplied_out,
    dagger,
    has_traced_entries,
    is_plainly_hermitian,
    is_word,
    leaves_of,
    multiplied_out,
    product_of,
    weighted_words,
)
from inspan.quantum.plugin.convert.observables import OpaqueObservable
from inspan.quantum.plugin.convert.operator_matrices import MAX_MATRIX_WIRES
from inspan.quantum.plugin.convert.parameters import (
    has_complex_type,
    is_differentiated,
    stacked,
    times,
    traced_numbers,
)
from inspan.quantum.plugin.convert.templates import PauliRotations
from inspan.quantum.plugin.measure.operator_action import apply_terms
from inspan.quantum.plugin.measure.recipes import FinalState, Recipe, joined

# Rough nanoseconds on a CPU for a measurement or an operator: fixed, and for each amplitude.
_CALL_COST, _ENGINE_COST, _FRAMEWORK_COST = 300_000, 4, 100
_SMALL_BYTES, _MAX_BYTES = 256 << 20, 4 << 30  # of the framework's states
_MAX_TERMS = 1 << 13  # With more, the termwise method takes minutes on states of `_MAX_BYTES`.
_STEP = 2.0**-27  # Its square is below a rounding error, and far from underflowing a float32.
_ANCILLA = object()


def traced_mean(terms: Sequence[LinearTerm], state: FinalState, has_vjp: bool) -> Recipe:
    """`has_vjp` is whether a state can be differentiated, which a device Jacobian cannot do."""
    recipes, of_state = [], []
    for term in terms:
        count = count_multiplied_out([term])
        if not _has_traced_entries([term]) and not (
            has_vjp and count > 1 and _framework_is_cheaper([term], count, state, passes=1)
        ):
            recipes.append(termwise_mean([term]))
        elif _reads_state(_wires_of([term]), state):
            of_state.append(term)  # One copy of the state serves them all.
        else:
            recipes.append(_in_framework([term], state, variance=False))
    if of_state:
        recipes.append(_in_framework(of_state, state, variance=False))
    return joined(recipes, _total)


def traced_variance(terms: Sequence[LinearTerm], state: FinalState, has_vjp: bool) -> Recipe:
    hermitian = [half for term in terms for half in _hermitian_part(term)]
    pairs = count_multiplied_out(hermitian) ** 2 // 2
    if has_vjp and (words := _words_for_rotations(terms, pairs, state)):
        return _by_rotations(words)
    if _has_traced_entries(terms) or (
        has_vjp and _framework_is_cheaper(hermitian, pairs, state, passes=2)
    ):
        return _in_framework(hermitian, state, variance=True)
    return termwise_variance(terms)


def termwise_mean(terms: Sequence[LinearTerm]) -> Recipe:
    """Only coefficients may be traced. It measures expectations alone, so shift rules hold."""
    return joined([_constant_term(*term) for term in multiplied_out(terms)], _total)


def termwise_variance(terms: Sequence[LinearTerm]) -> Recipe:
    """As `termwise_mean`. The real part of <A†B> is that of <B†A>, so each pair counts twice."""
    hermitian = [half for term in multiplied_out(terms) for half in _hermitian_part(term)]
    square = [
        (times(times(2 - (j == k), a), b), [*left, *right])
        for j, (a, left) in enumerate(map(dagger, hermitian))
        for k, (b, right) in enumerate(hermitian[j:], j)
    ]
    parts = [termwise_mean(square), termwise_mean(terms)]
    return joined(parts, lambda square, mean: square - mean**2)


def _total(*values: Any) -> Any:
    return reduce(add, values)


def _has_traced_entries(terms: Sequence[LinearTerm]) -> bool:
    return any(has_traced_entries(factor) for _, factors in terms for factor in factors)


def _framework_is_cheaper(
    terms: Sequence[LinearTerm], count: int, state: FinalState, passes: int
) -> bool:
    """`count` is how many expectations the termwise method would measure."""
    leaves, batch = _leaves(terms), state.batch_size
    if not all(map(_has_small_matrices, leaves)):
        return False
    if _framework_bytes(terms, state) > _MAX_BYTES:
        return count > 16 * _MAX_TERMS  # Then it is refused at once, unless the host has room.
    termwise = count * (_CALL_COST + (_ENGINE_COST * batch << len(state.wires)))
    each = _CALL_COST + _FRAMEWORK_COST * _framework_amplitudes(terms, state)
    return 2 * passes * len(leaves) * each < termwise  # A close call goes to the leaner method.


def _words_for_rotations(
    terms: Sequence[LinearTerm], pairs: int, state: FinalState
) -> list[tuple[Any, PauliWord]] | None:
    """The words for the method by rotations, or None if that method should not be used.

    It gives up third derivatives. So it is used only where trained gates rule those out anyway,
    or where both other methods would cost too much.
    """
    size = _framework_bytes(terms, state)
    if size <= _SMALL_BYTES or state.is_mixed or count_multiplied_out(terms) > len(terms):
        return None
    is_last_resort = size > _MAX_BYTES and pairs > _MAX_TERMS
    has_trained_gates = any(map(is_differentiated, traced_numbers(state.tape)))
    return weighted_words(terms) if is_last_resort or has_trained_gates else None


def _hermitian_part(term: LinearTerm) -> list[LinearTerm]:
    if is_plainly_hermitian(*term):
        return [term]
    return [(coefficient / 2, factors) for coefficient, factors in (term, dagger(term))]


def _constant_term(coefficient: Any, factors: Sequence[Operator]) -> Recipe:
    term = product_of(factors)
    if not has_complex_type(coefficient):
        return Recipe(
            [ExpectationMP(OpaqueObservable(term))], lambda value: times(coefficient, value)
        )
    real, imaginary = qml.math.real(coefficient), qml.math.imag(coefficient)
    parts = [ExpectationMP(OpaqueObservable(part)) for part in (term, qml.s_prod(1j, term))]
    return Recipe(parts, lambda a, b: times(real, a) + times(imaginary, b))


def _by_rotations(words: Sequence[tuple[Any, PauliWord]]) -> Recipe:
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
    return Recipe(natives, finish, [gate])


def _in_framework(terms: Sequence[LinearTerm], state: FinalState, variance: bool) -> Recipe:
    """<A> is <ψ|Aψ> for the state, and the trace of Aρ for the density matrix of A's wires."""
    wires = _wires_of(terms)
    subject = f"Differentiating the numbers of an observable on {len(wires)} wires"
    require_host_memory(_framework_bytes(terms, state), subject, "Detach them, or use fewer wires.")
    reads_state, size = _reads_state(wires, state), 1 << len(wires)
    axes = {wire: 1 + index for index, wire in enumerate(wires)}

    def finish(result: Any) -> Any:
        batch = qml.math.shape(result)[: -1 if reads_state else -2]
        ket = qml.math.reshape(result, (int(np.prod(batch)), *[2] * len(wires), -1))
        ket = qml.math.cast(ket, complex)
        bra = qml.math.conj(ket) if reads_state else np.eye(size).reshape(1, *ket.shape[1:])

        def mean_of(image: Any) -> Any:
            products = qml.math.reshape(qml.math.real(times(bra, image)), (*batch, -1))
            return qml.math.sum(products, axis=-1)

        image = apply_terms(terms, ket, axes)
        mean = mean_of(image)
        return mean_of(apply_terms(terms, image, axes)) - mean**2 if variance else mean

    native = StateMP(wires + state.wires) if reads_state else DensityMatrixMP(wires)
    return Recipe([native], finish)


def _framework_bytes(terms: Sequence[LinearTerm], state: FinalState) -> int:
    """The framework keeps up to two states for each leaf, for its backward pass."""
    return (2 * len(_leaves(terms)) + 4) * 16 * _framework_amplitudes(terms, state)


def _framework_amplitudes(terms: Sequence[LinearTerm], state: FinalState) -> int:
    wires = _wires_of(terms)
    bits = len(state.wires) if _reads_state(wires, state) else 2 * len(wires)
    return state.batch_size << bits


def _reads_state(wires: Wires, state: FinalState) -> bool:
    return 2 * len(wires) > len(state.wires) and not state.is_mixed


def _wires_of(terms: Sequence[LinearTerm]) -> Wires:
    return Wires.all_wires([factor.wires for _, factors in terms for factor in factors])


def _leaves(terms: Sequence[LinearTerm]) -> list[Operator]:
    return [leaf for _, factors in terms for factor in factors for leaf in leaves_of(factor)]


def _has_small_matrices(leaf: Operator) -> bool:
    return is_word(leaf) or len(leaf.wires) <= MAX_MATRIX_WIRES
