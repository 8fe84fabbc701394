"""The Pauli channels at the end of a circuit, in the Heisenberg picture.

They are never applied. An error negates the words that it anticommutes with, so each channel scales
each word, and X, CNOT and SWAP take words to words.
"""

from dataclasses import dataclass

import numpy as np

from inspan.core.lazy import cached_property
from inspan.quantum.ir.channels import pauli_errors
from inspan.quantum.ir.circuit import Gate
from inspan.quantum.ir.measurements import PauliWords


@dataclass(frozen=True, eq=False)
class TrailingChannels:
    gates: tuple[Gate, ...] = ()  # the channels and the linear gates, with the last first

    @cached_property
    def rows(self) -> np.ndarray:
        """The angle that is each channel's strength."""
        return np.array([gate.inputs[0] for gate in self.gates if pauli_errors(gate)], int)

    def losses(self, words: PauliWords) -> np.ndarray:
        """[channel, word]: a channel of strength p scales a word by 1 - p × loss."""
        x, z, losses = words.x, words.z, []
        for gate in self.gates:
            if errors := pauli_errors(gate):
                signs = sum(_anticommutes(error, gate.wires, x, z) for error in errors)
                losses.append(2 / len(errors) * signs)
            elif gate.name == "SWAP":
                first, second = gate.wires
                for control, target in (first, second), (second, first), (first, second):
                    x, z = _through_cnot(control, target, x, z)
            elif gate.controls:
                x, z = _through_cnot(gate.controls[0][0], gate.wires[0], x, z)
        return np.reshape(losses, (len(losses), len(words)))


NO_CHANNELS = TrailingChannels()


def _through_cnot(
    control: int, target: int, x: np.ndarray, z: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return x ^ (x >> control & 1) << target, z ^ (z >> target & 1) << control


def _anticommutes(error: str, wires: tuple[int, ...], x: np.ndarray, z: np.ndarray) -> np.ndarray:
    flips, reads = (
        sum(1 << wire for wire, letter in zip(wires, error, strict=True) if letter in letters)
        for letters in ("XY", "YZ")
    )
    return np.asarray(np.bitwise_count(x & reads ^ z & flips) & 1)
