"""An evolution's inputs as the weights of its Pauli words in time, and the way back."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from inspan.quantum.ir.circuit import Gate
from inspan.quantum.ir.hamiltonians import NODE_WEIGHTS, Hamiltonian, PanelKind
from inspan.quantum.ir.interning import interned
from inspan.quantum.ir.measurements import PauliWords, Wires


class Panel(NamedTuple):
    number: int
    elements: slice  # of the batch; those outside rest
    amplitudes: np.ndarray  # [node, element or 1, operator], with one node if they are constant


class Schedule(NamedTuple):
    """In forward mode, H has a tiny dH ⊗ X for each ancilla, with its own operators and words."""

    words: PauliWords  # on the gate's wires
    coefficients: csr_array  # [operator, word]
    kinds: np.ndarray  # [panel, batch or 1]
    amplitudes: np.ndarray  # [panel, node, batch or 1, operator]
    tolerance: float

    @classmethod
    def of(cls, gate: Gate, inputs: np.ndarray) -> "Schedule":
        """`inputs` is [input, batch or 1]."""
        hamiltonian, parts = hamiltonian_of(gate), gate.coupled + 1
        blocks = inputs.reshape(parts, -1, inputs.shape[1])
        count, shape = hamiltonian.coefficient_count, hamiltonian.amplitude_shape
        first = count + hamiltonian.panels
        kinds = blocks[0, count:first] if hamiltonian.panels else np.ones_like(inputs[:1])
        if (kinds == PanelKind.OVERFLOW).any():
            raise ValueError(
                f"The pulse's coefficients need more than {hamiltonian.panels} panels to meet its "
                "tolerance. It takes one for each jump, and about one for each oscillation. Pass a "
                "larger atol, or divide the window among several pulses. Under jax.jit or "
                "jax.vmap, a larger mxstep gives more room."
            )
        amplitudes = blocks[:, first : first + np.prod(shape)].reshape(parts, *shape, -1)
        amplitudes = amplitudes.transpose(1, 2, 4, 0, 3).reshape(*shape[:2], inputs.shape[1], -1)
        # All batch elements have the same coefficients, but zeros where a condition has failed.
        coefficients = blocks[0, :count, np.abs(blocks[0, :count]).sum(axis=0).argmax()]
        words = _coupled_words(hamiltonian, len(gate.wires), gate.coupled)
        matrix = _coefficient_matrix(gate, coefficients)
        schedule = cls(words, matrix, kinds, amplitudes, hamiltonian.tolerance)
        return schedule.inverse() if gate.inverse else schedule

    @property
    def is_constant(self) -> bool:
        return bool(self.amplitudes.shape[1] == 1)

    @property
    def is_identity(self) -> np.ndarray:
        return np.asarray((self.words.x | self.words.z) == 0)

    @property
    def is_one_history(self) -> bool:
        """Whether the batch is one evolution, which each element leaves after the one before."""
        if self.kinds.shape[1] == 1:
            return False
        used = (self.kinds[self.kinds.any(axis=1)] != 0).astype(int)
        is_staircase = (np.diff(used, axis=0) <= 0).all() and (np.diff(used, axis=1) >= 0).all()
        return bool(is_staircase and (self.amplitudes == self.amplitudes[:, :, :1]).all())

    def inverse(self) -> "Schedule":
        """The nodes are symmetric, so reversing them reverses time."""
        return self._replace(kinds=self.kinds[::-1], amplitudes=-self.amplitudes[::-1, ::-1])

    def panels(self) -> list[Panel]:
        panels = []
        for number in np.flatnonzero(self.kinds.any(axis=1)).tolist():
            kinds = self.kinds[number]
            used = np.flatnonzero(kinds)
            elements = slice(None) if len(kinds) == 1 else slice(used[0], used[-1] + 1)
            amplitudes = np.where(kinds[elements, None], self.amplitudes[number, :, elements], 0)
            if not (self.is_constant or PanelKind.VARYING in kinds):
                amplitudes = mean_of(amplitudes)[None]
            panels.append(Panel(number, elements, amplitudes))
        return panels

    def weights(self, amplitudes: np.ndarray) -> np.ndarray:
        """[..., operator] → [..., word]."""
        return _along_last_axis(self.coefficients.T, amplitudes)

    def by_amplitudes(self, by_weights: np.ndarray) -> np.ndarray:
        """A gradient [..., word] → [..., operator]."""
        return _along_last_axis(self.coefficients, by_weights)


def hamiltonian_of(gate: Gate) -> Hamiltonian:
    assert gate.hamiltonian
    return gate.hamiltonian


def mean_of(samples: np.ndarray) -> np.ndarray:
    """The integral over a panel, from [node, ...]."""
    return np.asarray(samples[0] if len(samples) == 1 else np.tensordot(NODE_WEIGHTS, samples, 1))


def by_angles(gate: Gate, schedule: Schedule, gradient: np.ndarray) -> dict[int, np.ndarray]:
    """From [panel, node, row, batch, operator] to [row, batch] for the angles of used panels."""
    hamiltonian, is_used = hamiltonian_of(gate), np.asarray(schedule.kinds.any(axis=1))
    if gate.inverse:
        gradient, is_used = -gradient[::-1, ::-1], is_used[::-1]
    own = np.moveaxis(gradient[is_used, ..., : len(hamiltonian.operators)], -1, 2)
    size = math.prod(hamiltonian.amplitude_shape[1:])
    starts = hamiltonian.coefficient_count + hamiltonian.panels + size * np.flatnonzero(is_used)
    angles = (angle for start in starts for angle in gate.inputs[start : start + size])
    return dict(zip(angles, own.reshape(-1, *own.shape[3:]), strict=True))


@interned()
def placed(words: PauliWords, wires: Wires) -> PauliWords:
    """Moves words from a gate's wires to those of the circuit."""
    own, bits = np.arange(len(wires)), 1 << np.array(wires, np.int64)
    return PauliWords(*((masks[:, None] >> own & 1) @ bits for masks in (words.x, words.z)))


@interned()
def _coupled_words(hamiltonian: Hamiltonian, wires: int, ancillas: int) -> PauliWords:
    flips = np.array([0, *(1 << wire for wire in range(wires - ancillas, wires))])
    x, z = np.array(hamiltonian.x, np.int64), np.array(hamiltonian.z, np.int64)
    return PauliWords((flips[:, None] | x).ravel(), np.tile(z, len(flips)))


def _coefficient_matrix(gate: Gate, values: np.ndarray) -> csr_array:
    hamiltonian, parts = hamiltonian_of(gate), gate.coupled + 1
    words, count = np.concatenate(hamiltonian.operators), len(hamiltonian.x)
    if gate.conjugate:  # The conjugate of exp(-iH) has -conj(H), and only Y is imaginary.
        ys = np.bitwise_count(np.bitwise_and(hamiltonian.x, hamiltonian.z))
        values = np.where(ys[words] % 2, values, -values)
    starts = np.cumsum([0, *map(len, hamiltonian.operators * parts)])
    columns = (count * np.arange(parts)[:, None] + words).ravel()
    return csr_array((np.tile(values, parts), columns, starts), (len(starts) - 1, count * parts))


def _along_last_axis(matrix: csr_array, array: np.ndarray) -> np.ndarray:
    product = matrix @ array.reshape(-1, array.shape[-1]).T
    return np.asarray(product.T.reshape(*array.shape[:-1], -1))
