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
from pennylane.wires import Wires

from inspan.quantum.budget import check_host_room
from inspan.quantum.fates import Drawn
from inspan.quantum.measurements import Expectation
from inspan.quantum.plugin.bases import Bases
from inspan.quantum.plugin.matrices import projected_bits
from inspan.quantum.plugin.observables import Constant, read_observable
from inspan.quantum.plugin.outcomes import Outcomes, evaluate, measured_in
from inspan.quantum.plugin.values import linear_terms, plain_sentence, to_array

# Gives values [sample, shot], or bits [sample, shot, wire].
Observer = Callable[[Drawn], np.ndarray]

# With more words than this to a draw, it pays to work on its distinct outcomes only.
_FEW_WORDS = 16


def observer_of(measurement: MeasurementProcess, bases: Bases, outcomes: Outcomes) -> Observer:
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
    return _eigenvalues(measurement)


def packed(bits: np.ndarray) -> np.ndarray:
    """The first bit is the most significant."""
    return np.asarray(bits @ (1 << np.arange(bits.shape[-1]))[::-1])


def _outcome_bits(measurement: MeasurementProcess, bases: Bases, outcomes: Outcomes) -> Observer:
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
        reading = read_observable(observable, bases.positions)
        x, z = reading.words.x, reading.words.z
        all_x, all_z = (int(np.bitwise_or.reduce(masks)) for masks in (x, z))
        if not (((x ^ all_x) | (z ^ all_z)) & (x | z)).any():
            return _word_values(reading, {bases.for_word(all_x, all_z): list(range(len(x)))})
        if termwise:
            groups = defaultdict(list)
            for k in np.argsort(-np.bitwise_count(x | z).astype(int), kind="stable").tolist():
                groups[bases.for_word(int(x[k]), int(z[k]))].append(k)
            return _word_values(reading, groups)
    if termwise and observable.arithmetic_depth:
        terms = [
            (to_array(coefficient).real, _values(_product(factors), bases, termwise=False))
            for coefficient, factors in linear_terms(observable)
        ]
        return lambda drawn: np.asarray(sum(c * observe(drawn) for c, observe in terms))
    bits = _wire_bits(observable.wires, bases, _diagonalizing_gates(observable))
    if type(observable) is BasisStateProjector:
        wanted = [bit for _, bit in projected_bits(observable)]
        return lambda drawn: (bits(drawn) == wanted).all(axis=-1) + 0.0
    spectrum = _eigenvalues(observable)
    return lambda drawn: spectrum[packed(bits(drawn))]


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


def _product(factors: list[Operator]) -> Operator:
    return qml.prod(*factors) if factors[1:] else factors[0]


def _diagonalizing_gates(observable: Operator) -> list[Operator]:
    if not observable.has_diagonalizing_gates:
        raise DeviceError(
            f"{observable.name} is not supported on inspan.qubit with shots, since it has no "
            "diagonalizing gates. Write it as a sum of Pauli words, or leave the shots out."
        )
    if getattr(observable, "has_overlapping_wires", False):  # PennyLane diagonalises its matrix
        check_host_room(
            64
            << 2
            * max(
                len(Wires.all_wires([o.wires for o in group]))
                for group in observable.overlapping_ops
            )
        )
    return list(observable.diagonalizing_gates())


def _eigenvalues(source: Operator | MeasurementProcess) -> np.ndarray:
    check_host_room(32 << len(source.wires))
    return to_array(source.eigvals()).real.astype(float)
