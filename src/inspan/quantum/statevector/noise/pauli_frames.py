"""Pauli errors, which are drawn without the state and then tracked on the host.

A Clifford gate maps one Pauli word to another. So a shot's errors so far are one word, its Pauli
frame, which is applied to a wire only when another kind of gate needs that wire. There it is two
rotations by 0 or π, which fuse with that gate. What reaches a draw only flips the drawn bits.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from inspan.core.member import checkpoint
from inspan.quantum.ir.circuit import DRAW, MEASURE, Gate
from inspan.quantum.ir.measurements import Wires
from inspan.quantum.statevector.streams import Streams, Use

X, Z = 0, 1  # the two bits of a Pauli letter
Bit = tuple[int, int]  # one of those, and a wire


class PauliChannel(NamedTuple):
    wires: Wires
    errors: np.ndarray  # [error, X or Z, wire], of booleans
    probabilities: np.ndarray  # [batch or 1, error]; the remainder is that of no error


class Frames(NamedTuple):
    """What the Pauli errors of some shots come to."""

    applied: np.ndarray  # [rotation, shot]: whether it is by π
    at_draws: np.ndarray  # [draw, X or Z, shot], with wire w in bit w


class _Sampled(NamedTuple):
    bits: np.ndarray  # [X or Z, wire, shot]
    elements: np.ndarray
    shots: np.ndarray
    streams: Streams
    applied: list[np.ndarray]
    at_draws: list[np.ndarray]


# By name and number of controls: each pair of bits (target, source) stands for target ^= source.
# Their wires count through the gate's own and then its controls. Signs are global phases.
_CLIFFORDS: dict[tuple[str, int], list[tuple[Bit, Bit]]] = {
    ("S", 0): [((Z, 0), (X, 0))],
    ("SX", 0): [((X, 0), (Z, 0))],
    ("Hadamard", 0): [((X, 0), (Z, 0)), ((Z, 0), (X, 0)), ((X, 0), (Z, 0))],
    ("PauliX", 1): [((X, 0), (X, 1)), ((Z, 1), (Z, 0))],
    ("PauliZ", 1): [((Z, 0), (X, 1)), ((Z, 1), (X, 0))],
    ("SWAP", 0): [((bit, a), (bit, 1 - a)) for bit in (X, Z) for a in (0, 1, 0)],
}
_PAULIS = frozenset({"PauliX", "PauliY", "PauliZ", "FlipIf"})
_COMMUTE_WITH_Z = frozenset({"PauliZ", "S", "T", "RZ", "PhaseShift", "IsingZZ", "MultiRZ", MEASURE})


class PauliTracker:
    """Takes a circuit's gates and Pauli channels in order, and then samples shots of it."""

    def __init__(self, wire_count: int, angle_count: int) -> None:
        self.gates: list[Gate] = []  # with the rotations in place of the channels
        self.rotation_count = 0  # Their angles follow the circuit's own.
        self._wire_count, self._first_angle = wire_count, angle_count
        self._live: set[Bit] = set()  # the bits that some shot may have set
        self._actions: list[Callable[[_Sampled], None]] = []
        self._channel_count = 0

    @property
    def shot_bytes(self) -> int:
        """About how much memory `sample` takes for each shot."""
        draws = self._actions.count(_record)
        return 2 * (self._wire_count + self.rotation_count) + 32 * (draws + 1)

    def add_channel(self, channel: PauliChannel) -> None:
        stream, struck = self._channel_count, np.argwhere(channel.errors.any(axis=0)).tolist()
        self._channel_count += 1
        self._live.update((kind, channel.wires[at]) for kind, at in struck)
        self._actions.append(lambda sampled: _add_errors(channel, stream, sampled))

    def add_gate(self, gate: Gate) -> None:
        wires = (*gate.wires, *(wire for wire, _ in gate.controls))
        additions = None if gate.conditional else _CLIFFORDS.get((gate.name, len(gate.controls)))
        if gate.name == DRAW:
            self._actions.append(_record)
        elif additions:
            for (kind, at), (source_kind, source_at) in additions:
                self._add_bit((kind, wires[at]), (source_kind, wires[source_at]))
        elif gate.controls or gate.name not in _PAULIS:
            flipped = () if gate.name in _COMMUTE_WITH_Z else gate.wires
            for bit in [*((X, wire) for wire in wires), *((Z, wire) for wire in flipped)]:
                if bit in self._live:
                    self._apply(bit)
        self.gates.append(gate)

    def sample(self, streams: Streams, elements: np.ndarray, shots: np.ndarray) -> Frames:
        bits = np.zeros((2, self._wire_count, len(shots)), bool)
        sampled = _Sampled(bits, elements, shots, streams, [], [])
        for action in self._actions:
            checkpoint()
            action(sampled)
        applied = np.array(sampled.applied, bool).reshape(-1, len(shots))
        return Frames(applied, np.array(sampled.at_draws, np.int64).reshape(-1, 2, len(shots)))

    def _add_bit(self, target: Bit, source: Bit) -> None:
        def act(sampled: _Sampled) -> None:
            sampled.bits[target] ^= sampled.bits[source]

        if source in self._live:
            self._live.add(target)
            self._actions.append(act)

    def _apply(self, bit: Bit) -> None:
        def act(sampled: _Sampled) -> None:
            sampled.applied.append(sampled.bits[bit].copy())
            sampled.bits[bit] = False

        angle = self._first_angle + self.rotation_count
        self.gates.append(Gate("RX" if bit[0] == X else "RZ", (bit[1],), (angle,)))
        self.rotation_count += 1
        self._live.remove(bit)
        self._actions.append(act)


def _add_errors(channel: PauliChannel, stream: int, sampled: _Sampled) -> None:
    if not len(channel.errors):
        return
    uniforms = sampled.streams.uniforms(Use.PAULI_ERROR, stream, sampled.shots)
    bounds = channel.probabilities.cumsum(axis=1)
    struck = np.flatnonzero(uniforms < bounds.max())
    bounds = bounds if len(bounds) == 1 else bounds[sampled.elements[struck]]
    errors = (uniforms[struck] >= bounds).sum(axis=1)
    are_errors = errors < len(channel.errors)
    where = np.ix_((X, Z), channel.wires, struck[are_errors])
    sampled.bits[where] ^= np.moveaxis(channel.errors[errors[are_errors]], 0, -1)


def _record(sampled: _Sampled) -> None:
    words = np.zeros((2, len(sampled.shots)), np.int64)
    for wire in range(sampled.bits.shape[1]):
        words |= sampled.bits[:, wire].astype(np.int64) << wire
    sampled.at_draws.append(words)
