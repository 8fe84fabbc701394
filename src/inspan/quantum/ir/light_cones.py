"""Light cones: the gates that a measurement can see, and a job that has only those.

Going backward through the circuit, an observable O becomes U† O U. That is a sum of Pauli words,
and for each wire we track whether any word may flip it (X or Y), and whether any may read it
(Z or Y). A gate commutes with the sum if it flips nothing that is read, and reads nothing that is
flipped. Such a gate changes neither the result nor any derivative, so it is left out.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from inspan.quantum.ir.channels import NAMED_CHANNELS
from inspan.quantum.ir.circuit import (
    EVOLVE,
    KRAUS,
    MATRIX,
    POSTSELECT,
    PREPARE,
    PREPARE_DENSITY,
    Circuit,
    Gate,
    Job,
)
from inspan.quantum.ir.composites import FOURIER, GROVER, with_a_wire
from inspan.quantum.ir.gates import rotations_of
from inspan.quantum.ir.gf2 import set_bits
from inspan.quantum.ir.interning import interned
from inspan.quantum.ir.measurements import (
    Amplitudes,
    Controls,
    Density,
    Expectation,
    Measurement,
    PauliWords,
    Probabilities,
    Records,
    Square,
    Wires,
    sums_in,
)

# These may change the norm, or have derivatives that do, so every measurement sees them.
_NOT_UNITARY = frozenset({KRAUS, MATRIX, POSTSELECT, PREPARE, PREPARE_DENSITY})


class Support(NamedTuple):
    """The wires that an observable may flip, and those that it may read, as bit sets."""

    flipped: int
    read: int


class Cone(NamedTuple):
    """Bit sets of a circuit's gates, and of the wires that they or the observable touch."""

    gates: int
    wires: int

    def union(self, other: "Cone") -> "Cone":
        return Cone(self.gates | other.gates, self.wires | other.wires)


def has_cones(job: Job) -> bool:
    """Amplitudes show every phase, and a NaN angle must spoil all results of its batch element."""
    return (
        bool(job.measurements)
        and not job.branches
        and not any(isinstance(m, Amplitudes | Records) for m in job.measurements)
        and bool(np.isfinite(job.inputs.angles).all())
    )


def support_of(measurements: Sequence[Measurement]) -> Support:
    flipped = read = 0
    for observable in sums_in(measurements):
        flipped |= int(np.bitwise_or.reduce(observable.words.x))
        read |= int(np.bitwise_or.reduce(observable.words.z))
        for term in observable.terms:
            wires = _bit_set(wire for factor in term.factors for wire in factor.wires)
            flipped |= wires
            read |= wires | _bit_set(wire for wire, _ in term.controls)
    for measurement in measurements:
        if isinstance(measurement, Probabilities | Density):
            read |= _bit_set(measurement.wires)
            flipped |= _bit_set(measurement.wires) * isinstance(measurement, Density)
    return Support(flipped, read)


def light_cones(circuit: Circuit, supports: Sequence[Support]) -> list[Cone]:
    """Follows all supports in one walk, as the bits of an integer for each wire."""
    count, everyone = len(supports), (1 << len(supports)) - 1
    flipped = _transposed([support.flipped for support in supports], circuit.wire_count)
    read = _transposed([support.read for support in supports], circuit.wire_count)
    touched = [x | z for x, z in zip(flipped, read, strict=True)]
    seen_by = []
    for gate in map(with_a_wire, reversed(circuit.gates)):
        flips, reads = _action_of(gate)
        seers = everyone if gate.name in _NOT_UNITARY else 0
        for wire in flips:
            seers |= read[wire]
        for wire in reads:
            seers |= flipped[wire]
        seen_by.append(seers)
        if not seers:
            continue
        for wire in (*gate.wires, *reads):
            touched[wire] |= seers
        if not _conjugate_by_clifford(gate, flipped, read):
            for wire in flips:
                flipped[wire] |= seers
            for wire in reads:
                read[wire] |= seers
    return list(map(Cone, _transposed(seen_by[::-1], count), _transposed(touched, count)))


def cut(job: Job, cone: Cone, measurements: Iterable[Measurement]) -> Job:
    """The job within a cone that holds those of `measurements`. Its inputs stay as they are."""
    wires = tuple(set_bits(cone.wires))
    moved = tuple(_moved(measurement, wires) for measurement in measurements)
    return Job(_cut_circuit(job.circuit, cone), job.inputs, moved)


def _action_of(gate: Gate) -> tuple[Sequence[int], Sequence[int]]:
    """The wires that the gate may flip, and those that it may read."""
    controls = [wire for wire, _ in gate.controls]
    if (
        gate.name in _NOT_UNITARY
        or gate.name in NAMED_CHANNELS
        or gate.name in (FOURIER, GROVER, EVOLVE)
    ):
        return gate.wires, [*gate.wires, *controls]
    flips, reads = _own_action(gate.name, len(gate.wires), gate.word)
    return [gate.wires[at] for at in flips], [gate.wires[at] for at in reads] + controls


@lru_cache(maxsize=1024)
def _own_action(name: str, width: int, word: str) -> tuple[Wires, Wires]:
    flips, reads = set[int](), set[int]()
    for rotation in rotations_of(Gate(name, tuple(range(width)), word=word)):
        flips.update(rotation.flip if rotation.axis in "XY" else ())
        reads.update(rotation.select if rotation.axis in "YZ" else ())
        reads.update(wire for wires, _ in rotation.when for wire in wires)
    return tuple(flips), tuple(reads)


def _conjugate_by_clifford(gate: Gate, flipped: list[int], read: list[int]) -> bool:
    """These gates take words to words, so they spread less. Returns whether it is one of them."""
    match gate.name, gate.wires, gate.controls:
        case "PauliX" | "PauliY" | "PauliZ", _, ():
            pass
        case name, _, () if name in NAMED_CHANNELS:  # They scale words, and may turn a Z into 1.
            pass
        case "Hadamard", (wire,), ():
            flipped[wire], read[wire] = read[wire], flipped[wire]
        case "SWAP", (first, second), ():
            for table in (flipped, read):
                table[first], table[second] = table[second], table[first]
        case "PauliX", (target,), ((control, _),):
            flipped[target] |= flipped[control]
            read[control] |= read[target]
        case "PauliZ", (target,), ((control, _),):
            read[target] |= flipped[control]
            read[control] |= flipped[target]
        case _:
            return False
    return True


@interned()
def _cut_circuit(circuit: Circuit, cone: Cone) -> Circuit:
    wires = tuple(set_bits(cone.wires))
    (are_kept,) = _bit_matrix([cone.gates], len(circuit))
    gates = tuple(
        gate._replace(wires=_among(gate.wires, wires), controls=_controls(gate.controls, wires))
        for gate in (with_a_wire(circuit.gates[at]) for at in np.flatnonzero(are_kept))
    )
    return Circuit(max(len(wires), 1), circuit.angle_count, gates, circuit.mixed)


def _moved(measurement: Measurement, wires: Wires) -> Measurement:
    match measurement:
        case Probabilities() | Density():
            return measurement._replace(wires=_among(measurement.wires, wires))
        case Square(observable):
            return Square(_moved_sum(observable, wires))
    assert isinstance(measurement, Expectation)
    return _moved_sum(measurement, wires)


def _moved_sum(observable: Expectation, wires: Wires) -> Expectation:
    terms = tuple(
        term._replace(
            factors=tuple(f._replace(wires=_among(f.wires, wires)) for f in term.factors),
            controls=_controls(term.controls, wires),
        )
        for term in observable.terms
    )
    products = tuple(
        product._replace(factors=tuple(_moved_sum(factor, wires) for factor in product.factors))
        for product in observable.products
    )
    words = _moved_words(observable.words, wires)
    return Expectation(words, observable.coefficients, terms, products)


@interned()
def _moved_words(words: PauliWords, wires: Wires) -> PauliWords:
    old, new = np.array(wires, np.int64), 1 << np.arange(len(wires))
    return PauliWords(*((masks[:, None] >> old & 1) @ new for masks in (words.x, words.z)))


def _among(own: Wires, wires: Wires) -> Wires:
    return tuple(map(wires.index, own))


def _controls(controls: Controls, wires: Wires) -> Controls:
    return tuple((wires.index(wire), value) for wire, value in controls)


def _bit_set(wires: Iterable[int]) -> int:
    return sum(1 << wire for wire in set(wires))


def _bit_matrix(rows: Sequence[int], width: int) -> np.ndarray:
    size = -(-width // 8)
    raw = np.frombuffer(b"".join(row.to_bytes(size, "little") for row in rows), np.uint8)
    return np.unpackbits(raw.reshape(len(rows), size), axis=1, count=width, bitorder="little")


def _transposed(rows: Sequence[int], width: int) -> list[int]:
    """Entry j has bit i where rows[i] has bit j."""
    columns = np.packbits(_bit_matrix(rows, width).T, axis=1, bitorder="little")
    return [int.from_bytes(column.tobytes(), "little") for column in columns]
