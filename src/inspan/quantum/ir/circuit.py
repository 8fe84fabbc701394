"""What the engine is asked: a circuit's structure, its numbers, and what to measure.

Structure is kept apart from numbers, so that plans outlive a change of angles. Wires count from 0.
"""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from inspan.core.lazy import cached_property
from inspan.quantum.ir.measurements import Controls, Draws, Expectation, Measurement, Wires

# Two gates read an array rather than angles, and three are no gates at all. The other names are
# defined in gates.py and composites.py.
MATRIX = "Matrix"
PREPARE = "Prepare"  # amplitudes; only as the first gate
POSTSELECT = "Postselect"  # keeps the part in which the controls have their values, and normalises
MEASURE = "Measure"  # one wire, in mid-circuit; a word of "0" or "1" discards the other outcome
DRAW = "Draw"  # samples all wires, and leaves the state as it is


class Gate(NamedTuple):
    name: str
    wires: Wires
    inputs: tuple[int, ...] = ()  # rows of Inputs.angles, or a position in Inputs.arrays
    controls: Controls = ()
    inverse: bool = False
    trainable: bool = False
    word: str = ""  # the letters of a PauliRot
    switched: bool = False  # one more input, 1 or 0, scales the turns that have no angle
    coupled: bool = False  # one more wire, and a tangent for each input: see tangents.py


@dataclass(frozen=True, eq=False)
class Circuit:
    wire_count: int
    angle_count: int
    gates: tuple[Gate, ...]

    def __len__(self) -> int:
        return len(self.gates)

    @cached_property
    def counts(self) -> Counter[str]:
        """How many gates have each name."""
        return Counter(gate.name for gate in self.gates)

    @cached_property
    def digest(self) -> bytes:
        """The same in every process."""
        return hashlib.blake2b(repr(self).encode()).digest()


class Inputs(NamedTuple):
    angles: np.ndarray  # [angle, sample]
    arrays: tuple[np.ndarray, ...]  # each [sample or 1, ...]

    @property
    def samples(self) -> int:
        return int(self.angles.shape[1])

    def select(self, samples: slice | np.ndarray) -> "Inputs":
        arrays = tuple(array if len(array) == 1 else array[samples] for array in self.arrays)
        return Inputs(self.angles[:, samples], arrays)

    def angle_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.angles[rows])

    def array(self, position: int) -> np.ndarray:
        return self.arrays[position]


class Numbers(Protocol):
    """What steps read of `Inputs`, so that those of a branch can be worked out on demand."""

    def angle_rows(self, rows: np.ndarray) -> np.ndarray: ...

    def array(self, position: int) -> np.ndarray: ...


class Switch(NamedTuple):
    """A condition on mid-circuit outcomes. Where it fails, its angles are 0 and its matrices 1."""

    holds: Callable[[np.ndarray], np.ndarray]  # [branch, measurement] → [branch]
    reads: tuple[int, ...]  # the measurements that it depends on
    angles: range
    arrays: range


class Gradients(NamedTuple):
    """Derivatives of some real outputs, the rows, with respect to each sample's inputs.

    For a complex array z, an output changes by Re Σ gradient · dz.
    """

    angles: np.ndarray  # [angle, row, sample]
    arrays: dict[int, np.ndarray]  # each [row, sample, ...]

    def weighted(self, weights: np.ndarray) -> "Gradients":
        """The one row Σ weights[row, sample] × row."""
        return Gradients(
            (self.angles * weights).sum(axis=1, keepdims=True),
            {i: np.einsum("rs,rs...->s...", weights, a)[None] for i, a in self.arrays.items()},
        )


class Job(NamedTuple):
    circuit: Circuit
    inputs: Inputs
    measurements: tuple[Measurement, ...]
    switches: tuple[Switch, ...] = ()
    draws: Draws | None = None  # in place of measurements

    @property
    def only_expectations(self) -> bool:
        return not self.branches and all(isinstance(m, Expectation) for m in self.measurements)

    @property
    def branches(self) -> bool:
        """Whether it runs as in branching.py, where there are no derivatives."""
        return self.draws is not None or MEASURE in self.circuit.counts
