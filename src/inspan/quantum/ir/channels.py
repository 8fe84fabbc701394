"""Every named channel, defined once for density matrices and for trajectories.

A channel is either a mixture of Pauli words, or the relaxation of one wire. Its strengths are rows
of the circuit's angles, in PennyLane's order. The functions here take them as [strength, ...], and
keep the other axes. An extra last strength, 1 or 0, switches a conditional channel on or off.
Whoever builds a job checks that its strengths are in range.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from inspan.quantum.ir.circuit import KRAUS, Circuit, Gate
from inspan.quantum.ir.interning import interned

PAULI_ERROR = "PauliError"
RELAXATION = "Relaxation"  # by the three numbers of `_Relaxation`

_STEP = 2.0**-200  # of complex-step differentiation
_PAULIS = {
    "I": np.eye(2),
    "X": np.array([[0, 1], [1, 0]]),
    "Y": np.array([[0, -1j], [1j, 0]]),
    "Z": np.diag([1, -1]),
}


class _Relaxation(NamedTuple):
    decay: Any  # the probability that 1 becomes 0
    excitation: Any  # the probability that 0 becomes 1
    coherence: Any  # the factor on the entries off the diagonal


# The keys are PennyLane's class names, but for the last.
# A mixture's errors share its one strength equally.
_MIXTURES = {
    "BitFlip": ("X",),
    "PhaseFlip": ("Z",),
    "DepolarizingChannel": ("X", "Y", "Z"),
    PAULI_ERROR: (),  # the gate's own word
}
_RELAXATIONS: dict[str, Callable[..., _Relaxation]] = {
    "AmplitudeDamping": lambda gamma: _Relaxation(gamma, 0 * gamma, np.sqrt(1 - gamma)),
    "GeneralizedAmplitudeDamping": lambda gamma, p: _Relaxation(
        (1 - p) * gamma, p * gamma, np.sqrt(1 - gamma)
    ),
    "PhaseDamping": lambda gamma: _Relaxation(0 * gamma, 0 * gamma, np.sqrt(1 - gamma)),
    "ResetError": lambda p0, p1: _Relaxation(p0, p1, 1 - p0 - p1),
    RELAXATION: _Relaxation,
}
NAMED_CHANNELS = frozenset({*_MIXTURES, *_RELAXATIONS})
CHANNELS = NAMED_CHANNELS | {KRAUS}


def pauli_errors(gate: Gate) -> tuple[str, ...]:
    """The words, other than the identity, of a mixture of Pauli words. Other gates have none."""
    return (gate.word,) if gate.name == PAULI_ERROR else _MIXTURES.get(gate.name, ())


def error_probabilities(gate: Gate, strengths: np.ndarray) -> np.ndarray:
    """[..., outcome] for a mixture: that of no error, and then those of its `pauli_errors`."""
    count, total = len(pauli_errors(gate)), strengths.prod(axis=0)
    return np.stack([1 - total, *[total / count] * count], axis=-1)


def kraus_operators(gate: Gate, strengths: np.ndarray) -> np.ndarray:
    """[..., operator, size, size]. For weak noise, the first is close to the identity."""
    if errors := pauli_errors(gate):
        words = ["I" * len(gate.wires), *errors]
        matrices = np.array([reduce(np.kron, map(_PAULIS.__getitem__, word)) for word in words])
        return np.asarray(np.sqrt(error_probabilities(gate, strengths))[..., None, None] * matrices)
    decay, excitation, coherence = _relaxation(gate, strengths)
    # The two diagonal operators are the Cholesky factor of their Gram matrix.
    upper = np.sqrt(1 - excitation)
    lower = coherence / np.where(upper == 0, 1, upper)
    operators = np.zeros((*strengths.shape[1:], 4, 2, 2))
    operators[..., 0, 0, 0], operators[..., 0, 1, 1] = upper, lower
    operators[..., 1, 0, 1], operators[..., 2, 1, 0] = np.sqrt(decay), np.sqrt(excitation)
    operators[..., 3, 1, 1] = np.sqrt(np.maximum(1 - decay - lower**2, 0))
    return operators


def transfer_matrices(gate: Gate, strengths: np.ndarray) -> np.ndarray:
    """[..., parity, 2, 2]: how it mixes the pairs of a density matrix's entries.

    On one wire, those are (ρ00, ρ11) and then (ρ01, ρ10). For a longer word, the two entries of a
    pair differ by its X and Y, in both row and column. Their parity is that of row XOR column,
    where it has Y or Z.
    """
    matrices = np.zeros((*strengths.shape[1:], 2, 2, 2), strengths.dtype)
    if errors := pauli_errors(gate):
        probabilities = np.moveaxis(error_probabilities(gate, strengths), -1, 0)
        for word, probability in zip(["I", *errors], probabilities, strict=True):
            flips, reads = (not set(word).isdisjoint(letters) for letters in ("XY", "YZ"))
            action = np.multiply.outer([1, -1 if reads else 1], _PAULIS["X" if flips else "I"])
            matrices += probability[..., None, None, None] * action
        return matrices
    decay, excitation, coherence = _relaxation(gate, strengths)
    matrices[..., 0, 0, 0], matrices[..., 0, 0, 1] = 1 - excitation, decay
    matrices[..., 0, 1, 0], matrices[..., 0, 1, 1] = excitation, 1 - decay
    matrices[..., 1, 0, 0] = matrices[..., 1, 1, 1] = coherence
    return matrices


def transfer_derivatives(gate: Gate, strengths: np.ndarray) -> np.ndarray:
    """[strength, ..., parity, 2, 2]. That of √(1 - γ) is infinite at 1."""
    steps = np.multiply.outer(np.eye(len(strengths)), np.full(strengths.shape[1:], 1j * _STEP))
    slopes: np.ndarray = transfer_matrices(gate, strengths[:, None] + steps).imag / _STEP
    return np.where(np.abs(slopes) > _STEP**-0.4, np.copysign(np.inf, slopes), slopes)


def needs_unravelling(circuit: Circuit) -> bool:
    """Whether it has channels on a state vector, which only shots can sample."""
    return not (circuit.mixed or CHANNELS.isdisjoint(circuit.counts))


@interned()
def strength_rows(circuit: Circuit) -> np.ndarray:
    """The angles that are strengths of channels."""
    gates = (gate for gate in circuit.gates if gate.name in NAMED_CHANNELS)
    return np.array(sorted({row for gate in gates for row in gate.inputs}), int)


def _relaxation(gate: Gate, strengths: np.ndarray) -> _Relaxation:
    if not gate.conditional:
        return _RELAXATIONS[gate.name](*strengths)
    own, is_on = _RELAXATIONS[gate.name](*strengths[:-1]), strengths[-1]
    return _Relaxation(own.decay * is_on, own.excitation * is_on, own.coherence * is_on + 1 - is_on)
