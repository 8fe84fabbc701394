"""Unravelling a job's channels into trajectories of state vectors.

Mixtures of Pauli words go to `pauli_frames.py`, and every other channel becomes a jump. Shots that
apply the same Pauli errors have the same history, and start as one branch.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import hadamard

from inspan.quantum.ir.channels import CHANNELS, error_probabilities, kraus_operators, pauli_errors
from inspan.quantum.ir.circuit import JUMP, KRAUS, Circuit, Gate, Inputs, Job
from inspan.quantum.ir.gf2 import packed
from inspan.quantum.ir.interning import interned
from inspan.quantum.statevector.noise.jumps import KrausChannel
from inspan.quantum.statevector.noise.pauli_frames import Frames, PauliChannel, PauliTracker

# A channel that is this close to a mixture of Pauli words is taken for one.
_TOLERANCE = 1e-14
_MAX_DETECTED_WIRES = 3
_MAX_CONDITIONAL_WIRES = 8


class Histories(NamedTuple):
    inputs: Inputs  # with a batch element for each history
    shots: np.ndarray  # by their places in the frames
    elements: np.ndarray  # of each shot
    weights: np.ndarray  # of each shot. They average 1, and every history has the same total.


class Unravelling:
    """Every chunk of a job unravels all of it, so that all find the same kinds of channel."""

    def __init__(self, job: Job) -> None:
        circuit, self._inputs = job.circuit, job.inputs
        self.tracker = tracker = PauliTracker(circuit.wire_count, circuit.angle_count)
        self.jumps: list[KrausChannel] = []
        self._known: dict[object, PauliChannel | KrausChannel] = {}
        for gate in circuit.gates:
            if gate.name not in CHANNELS:
                tracker.add_gate(gate)
            elif isinstance(channel := self._channel_of(gate), PauliChannel):
                tracker.add_channel(channel._replace(wires=gate.wires))
            else:
                self.jumps.append(channel)
                wires = (*(wire for wire, _ in gate.controls), *gate.wires)
                switch = gate.inputs[-1:] if gate.conditional else ()
                tracker.add_gate(Gate(JUMP, wires, switch, conditional=gate.conditional))
        self.circuit = _unravelled(circuit, tracker.rotation_count, tuple(tracker.gates))

    def histories(self, elements: np.ndarray, frames: Frames, width: int) -> Iterator[Histories]:
        """Batches of up to `width`, in the order of their first shots, which keeps those close."""
        keys = np.hstack([elements[:, None].view(np.uint8), np.packbits(frames.applied, axis=0).T])
        keys = np.ascontiguousarray(keys).view(f"V{keys.shape[1]}")[:, 0]
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        firsts, histories = np.unique(firsts[inverse], return_inverse=True)
        weights = len(histories) / len(firsts) / np.bincount(histories)
        order = np.argsort(histories // width, kind="stable")
        ends = np.cumsum(np.bincount(histories // width))
        for number, shots in enumerate(np.split(order, ends[:-1])):
            some = firsts[number * width :][:width]
            angles, arrays = self._inputs.select(elements[some])
            angles = np.vstack([angles, np.pi * frames.applied[:, some]])
            own = histories[shots]
            yield Histories(Inputs(angles, arrays), shots, own % width, weights[own])

    def _channel_of(self, gate: Gate) -> PauliChannel | KrausChannel:
        """A noise model repeats a few channels many times, so each is analysed once."""
        if gate.name == KRAUS:
            numbers = self._inputs.arrays[gate.inputs[0]]
        else:
            numbers = self._inputs.angles[list(gate.inputs)]
            numbers = numbers[:, :1] if (numbers == numbers[:, :1]).all() else numbers
        values = tuple(value for _, value in gate.controls)
        key = gate.name, gate.word, values, gate.conditional, numbers.shape, numbers.tobytes()
        if key not in self._known:
            self._known[key] = _analysed(gate, numbers, self._inputs.batch_size)
        return self._known[key]


@interned(lambda circuit, rotations, gates: (circuit.wire_count, circuit.angle_count, gates))
def _unravelled(circuit: Circuit, rotations: int, gates: tuple[Gate, ...]) -> Circuit:
    return replace(circuit, angle_count=circuit.angle_count + rotations, gates=gates)


def _analysed(gate: Gate, numbers: np.ndarray, batch_size: int) -> PauliChannel | KrausChannel:
    always_acts = not (gate.controls or gate.conditional)
    if always_acts and (words := pauli_errors(gate)):
        bits = [[[letter in pair for letter in word] for pair in ("XY", "YZ")] for word in words]
        return PauliChannel((), np.array(bits), error_probabilities(gate, numbers)[:, 1:])
    if pauli_errors(gate) and len(gate.wires) > _MAX_CONDITIONAL_WIRES:
        raise ValueError(
            "Under qml.cond, a PauliError becomes dense matrices, so it may have at most "
            f"{_MAX_CONDITIONAL_WIRES} wires, but got {len(gate.wires)}. Use inspan.mixed."
        )
    operators = numbers if gate.name == KRAUS else kraus_operators(gate, numbers)
    operators = operators[:, operators.any(axis=(0, 2, 3))]
    if always_acts and (mixture := _as_pauli_channel(operators, len(gate.wires))):
        return mixture
    return KrausChannel(_controlled(operators, gate) if gate.controls else operators, batch_size)


def _as_pauli_channel(operators: np.ndarray, width: int) -> PauliChannel | None:
    """A mixture of Pauli words has a diagonal χ matrix, whichever Kraus operators it comes in."""
    if width > _MAX_DETECTED_WIRES:
        return None
    size = 1 << width
    columns = np.arange(size)
    # [..., x, z] of each operator's part along X^x Z^z.
    parts = operators[..., columns[:, None] ^ columns, columns] @ hadamard(size) / size
    parts = parts.reshape(*operators.shape[:2], -1)
    chi = parts.mT @ parts.conj()
    if np.abs(chi * (1 - np.eye(size**2))).max() > _TOLERANCE:
        return None
    probabilities = chi.diagonal(axis1=1, axis2=2).real
    words = 1 + np.flatnonzero(probabilities[:, 1:].any(axis=0))
    bits = words[:, None] >> np.arange(2 * width)[::-1] & 1
    return PauliChannel((), bits.reshape(-1, 2, width).astype(bool), probabilities[:, words])


def _controlled(operators: np.ndarray, gate: Gate) -> np.ndarray:
    """The controls hold measured outcomes, so the channel may measure them again."""
    values = np.array([value for _, value in gate.controls])
    holds = np.diag(np.arange(1 << len(values)) == packed(values))
    otherwise = np.kron(np.eye(len(holds)) - holds, np.eye(operators.shape[-1]))
    otherwise = np.broadcast_to(otherwise, (len(operators), 1, *otherwise.shape))
    return np.hstack([otherwise, np.kron(holds, operators)])
