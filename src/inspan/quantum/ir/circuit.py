"""A job for the engine: a circuit's structure, its numbers, and what to measure.

Structure is kept apart from numbers, so that plans outlive a change of angles. Wires count from 0.
"""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from inspan.core.lazy import cached_property
from inspan.quantum.ir.hamiltonians import Hamiltonian
from inspan.quantum.ir.measurements import Controls, Draws, Expectation, Measurement, Wires

# The first two of these operations read an array in place of angles, and the other three are not
# unitary. All other gates are defined in gates.py and composites.py.
MATRIX = "Matrix"
PREPARE = "Prepare"  # amplitudes; only as the first gate
POSTSELECT = "Postselect"  # keeps the part in which the controls have their values, and normalises
MEASURE = "Measure"  # one wire, in mid-circuit; a word of "0" or "1" discards the other outcome
DRAW = "Draw"  # samples all wires, and leaves the state as it is
# These read an array too. The named channels are in channels.py.
KRAUS = "Kraus"  # a channel, by its operators [batch or 1, operator, size, size]
PREPARE_DENSITY = "PrepareDensity"  # traces its wires out, and gives them [batch or 1, size, size]
JUMP = "Jump"  # in a trajectory, one of a channel's Kraus operators, drawn by its probability
# For forward mode: tiny rotations about each letter of the word on one wire, ⊗ X on an ancilla.
TANGENT = "Tangent"
EVOLVE = "Evolve"  # time evolution, whose inputs hamiltonians.py describes


class Gate(NamedTuple):
    name: str
    wires: Wires
    inputs: tuple[int, ...] = ()  # rows of Inputs.angles, or a position in Inputs.arrays
    controls: Controls = ()
    inverse: bool = False
    trainable: bool = False
    word: str = ""  # the letters of a PauliRot or a PauliError
    # Whether it is under classical control. An extra input, 1 or 0, then scales the rotations
    # that have no angle.
    conditional: bool = False
    # How many of forward mode's ancillas it is coupled to. For each, it has an extra wire, and a
    # tangent of every input.
    coupled: int = 0
    hamiltonian: Hamiltonian | None = None
    conjugate: bool = False  # as it acts on the columns of a density matrix


@dataclass(frozen=True, eq=False)
class Circuit:
    wire_count: int
    angle_count: int
    gates: tuple[Gate, ...]
    mixed: bool = False  # whether its state is a density matrix

    def __len__(self) -> int:
        return len(self.gates)

    @property
    def state_bits(self) -> int:
        """A state has 2^this complex numbers."""
        return self.wire_count << self.mixed

    @cached_property
    def counts(self) -> Counter[str]:
        """How many gates have each name."""
        return Counter(gate.name for gate in self.gates)

    @cached_property
    def digest(self) -> bytes:
        """A hash of the structure, which is the same in every process."""
        return hashlib.blake2b(repr(self).encode()).digest()


class Inputs(NamedTuple):
    angles: np.ndarray  # [angle, batch]
    arrays: tuple[np.ndarray, ...]  # each [batch or 1, ...]

    @property
    def batch_size(self) -> int:
        return int(self.angles.shape[1])

    def select(self, elements: slice | np.ndarray) -> "Inputs":
        arrays = tuple(array if len(array) == 1 else array[elements] for array in self.arrays)
        return Inputs(self.angles[:, elements], arrays)

    def angle_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.angles[rows])

    def array(self, position: int) -> np.ndarray:
        return self.arrays[position]


class Numbers(Protocol):
    """The view of `Inputs` that steps read. A branch computes its own inputs on demand."""

    def angle_rows(self, rows: np.ndarray) -> np.ndarray: ...

    def array(self, position: int) -> np.ndarray: ...


class ClassicalControl(NamedTuple):
    """A condition on mid-circuit outcomes. Where it fails, its gates become the identity."""

    holds: Callable[[np.ndarray], np.ndarray]  # [branch, measurement] → [branch]
    reads: tuple[int, ...]  # the measurements that it depends on
    angles: range
    arrays: range


class Gradients(NamedTuple):
    """Jacobian rows: the derivatives of real outputs by each batch element's inputs.

    For a complex array z, an output changes by Re Σ gradient · dz.
    """

    angles: np.ndarray  # [angle, row, batch]
    arrays: dict[int, np.ndarray]  # each [row, batch, ...]

    def weighted(self, weights: np.ndarray) -> "Gradients":
        """Combines the rows into one: Σ weights[row, batch] × row."""
        return Gradients(
            (self.angles * weights).sum(axis=1, keepdims=True),
            {i: np.einsum("rs,rs...->s...", weights, a)[None] for i, a in self.arrays.items()},
        )


class Job(NamedTuple):
    circuit: Circuit
    inputs: Inputs
    measurements: tuple[Measurement, ...]
    classical_controls: tuple[ClassicalControl, ...] = ()
    draws: Draws | None = None  # in place of measurements

    @property
    def only_expectations(self) -> bool:
        return not self.branches and all(isinstance(m, Expectation) for m in self.measurements)

    @property
    def only_words(self) -> bool:
        """Whether it measures just sums of Pauli words."""
        sums = [m for m in self.measurements if isinstance(m, Expectation) and m.only_words]
        return not self.branches and len(sums) == len(self.measurements)

    @property
    def branches(self) -> bool:
        """Whether it has shots or mid-circuit measurements. Such a job has no derivatives."""
        return self.draws is not None or MEASURE in self.circuit.counts
