"""What each shot shows of a measurement: a value, or a row of bits."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.measurements import (
    CountsMP,
    ExpectationMP,
    MeasurementProcess,
    SampleMP,
    VarianceMP,
)
from pennylane.operation import Operator
from pennylane.ops import MeasurementValue
from pennylane.ops.qubit.observables import BasisStateProjector

from inspan.quantum.bits import packed
from inspan.quantum.budget import check_host_room
from inspan.quantum.fates import Drawn
from inspan.quantum.measurements import Expectation
from inspan.quantum.plugin.bases import Bases
from inspan.quantum.plugin.matrices import dense_matrix, projected_bits
from inspan.quantum.plugin.mid_circuit import MidMeasurements, evaluate, measured_in
from inspan.quantum.plugin.observables import Constant, read_observable
from inspan.quantum.plugin.values import (
    is_plainly_hermitian,
    linear_terms,
    plain_sentence,
    product_of,
    to_array,
)

# Gives values [sample, shot], or bits [sample, shot, wire].
Observer = Callable[[Drawn], np.ndarray]

# With more words than this to a draw, it pays to work on its distinct outcomes only.
_FEW_WORDS = 16
_BYTES_PER_MATRIX_ENTRY = 64  # with the copies that diagonalising makes


def observer_of(
    measurement: MeasurementProcess, bases: Bases, outcomes: MidMeasurements
) -> Observer:
    has_values = type(measurement) in (SampleMP, CountsMP, ExpectationMP, VarianceMP)
    if (value := measurement.mv) is not None:
        bits = _outcome_bits(measurement, bases, outcomes)
        is_value = has_values and isinstance(value, MeasurementValue)
        return (lambda drawn: evaluate(value, bits(drawn))) if is_value else bits
    observable = measurement.obs.base if isinstance(measurement.obs, Constant) else measurement.obs
    if observable is not None and has_values:
        return _values(observable, bases, termwise=type(measurement) is ExpectationMP)
    gates = () if observable is None else _diagonalizing_gates(observable)
    bits = _wire_bits(measurement.wires or list(bases.positions), bases, gates)
    if has_values and (spectrum := measurement.eigvals()) is not None:
        return lambda drawn: to_array(spectrum)[packed(bits(drawn))]
    return bits


def spectrum_of(measurement: MeasurementProcess) -> np.ndarray:
    """The values that a shot could show."""
    sentence = None if measurement.obs is None else plain_sentence(measurement.obs)
    if sentence is not None and len(sentence) == 1:
        ((word, coefficient),) = sentence.items()
        return np.array([coefficient, -coefficient] if word else [coefficient], complex).real
    if type(measurement.obs) is BasisStateProjector:
        return np.array([0.0, 1.0])
    return _eigenvalues(
        measurement if measurement.obs is None else _diagonalizable(measurement.obs)
    )


def _outcome_bits(
    measurement: MeasurementProcess, bases: Bases, outcomes: MidMeasurements
) -> Observer:
    ops = measured_in(measurement)
    if not outcomes:  # they were deferred, so each is on a wire of its own
        return _wire_bits([op.wires[0] for op in ops], bases)
    numbers = outcomes.numbers(ops)
    return lambda drawn: drawn.records.take(numbers, axis=-1).view(np.uint8)


def _wire_bits(wires: Sequence[Hashable], bases: Bases, gates: Sequence[Operator] = ()) -> Observer:
    draw, columns = bases.for_wires(wires, gates), [bases.positions[label] for label in wires]

    def observe(drawn: Drawn) -> np.ndarray:
        octets = np.ascontiguousarray(drawn.outcomes[:, draw, :, None], "<i8").view(np.uint8)
        bits = np.unpackbits(octets, axis=-1, count=max(columns, default=0) + 1, bitorder="little")
        return bits if columns == list(range(bits.shape[-1])) else bits.take(columns, axis=-1)

    return observe


def _values(observable: Operator, bases: Bases, termwise: bool) -> Observer:
    """`termwise` lets terms come from different draws, which is right for their mean alone."""
    if plain_sentence(observable) is not None:
        if observer := _pauli_values(read_observable(observable, bases.positions), bases, termwise):
            return observer
    elif termwise and not _has_plain_terms(observable):
        reading = read_observable(observable, bases.positions)
        if not reading.terms and (observer := _pauli_values(reading, bases, termwise)):
            return observer
    elif termwise and observable.arithmetic_depth:
        terms = [
            (to_array(coefficient).real, _values(product_of(factors), bases, termwise=False))
            for coefficient, factors in linear_terms(observable)
        ]
        return lambda drawn: np.asarray(sum(c * observe(drawn) for c, observe in terms))
    observable = _diagonalizable(observable)
    bits = _wire_bits(observable.wires, bases, _diagonalizing_gates(observable))
    if type(observable) is BasisStateProjector:
        wanted = [bit for _, bit in projected_bits(observable)]
        return lambda drawn: (bits(drawn) == wanted).all(axis=-1) + 0.0
    spectrum = _eigenvalues(observable)
    return lambda drawn: spectrum[packed(bits(drawn))]


def _pauli_values(reading: Expectation, bases: Bases, termwise: bool) -> Observer | None:
    """None if the words need one draw, but disagree on a wire."""
    x, z = reading.words.x, reading.words.z
    all_x, all_z = (int(np.bitwise_or.reduce(masks)) for masks in (x, z))
    if not (((x ^ all_x) | (z ^ all_z)) & (x | z)).any():
        return _word_values(reading, {bases.for_word(all_x, all_z): list(range(len(x)))})
    if not termwise:
        return None
    groups = defaultdict(list)
    for k in np.argsort(-np.bitwise_count(x | z).astype(int), kind="stable").tolist():
        groups[bases.for_word(int(x[k]), int(z[k]))].append(k)
    return _word_values(reading, groups)


def _has_plain_terms(observable: Operator) -> bool:
    return all(is_plainly_hermitian(*term) for term in linear_terms(observable))


def _diagonalizable(observable: Operator) -> Operator:
    """PennyLane's eigenbases are right only where each term is Hermitian by itself."""
    if _has_plain_terms(observable) or not observable.has_diagonalizing_gates:
        return observable
    _check_room_to_diagonalize(len(observable.wires))
    matrix = dense_matrix(observable)
    return qml.Hermitian((matrix + matrix.conj().T) / 2, observable.wires)


def _check_room_to_diagonalize(wires: int) -> None:
    check_host_room(_BYTES_PER_MATRIX_ENTRY << 2 * wires)


def _word_values(reading: Expectation, groups: dict[int, list[int]]) -> Observer:
    supports = reading.words.x | reading.words.z

    def total(outcomes: np.ndarray, members: list[int]) -> np.ndarray:
        sums = np.zeros(outcomes.shape)
        for support, c in zip(supports[members], reading.coefficients[members], strict=True):
            sums += np.where(np.bitwise_count(outcomes & support) & 1, -c, c)
        return sums

    def observe(drawn: Drawn) -> np.ndarray:
        values = np.zeros(drawn.kept.shape)
        for draw, members in groups.items():
            if len(members) <= _FEW_WORDS:
                values += total(drawn.outcomes[:, draw], members)
            else:
                distinct, which = np.unique(drawn.outcomes[:, draw], return_inverse=True)
                values += total(distinct, members)[which]
        return values

    return observe


def _diagonalizing_gates(observable: Operator) -> list[Operator]:
    if not observable.has_diagonalizing_gates:
        raise DeviceError(
            f"{observable.name} is not supported on inspan.qubit with shots, since it has no "
            "diagonalizing gates. Write it as a sum of Pauli words, or leave the shots out."
        )
    if getattr(observable, "has_overlapping_wires", False):
        for group in observable.overlapping_ops:  # PennyLane diagonalises the matrix of each
            _check_room_to_diagonalize(len({wire for op in group for wire in op.wires}))
    return list(observable.diagonalizing_gates())


def _eigenvalues(source: Operator | MeasurementProcess) -> np.ndarray:
    check_host_room(32 << len(source.wires))
    return to_array(source.eigvals()).real.astype(float)
