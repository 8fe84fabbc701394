"""The inputs of each branch, where gates depend on mid-circuit outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inspan.quantum.ir.circuit import Inputs, Numbers, Switch

_ALWAYS = -1


class SwitchedInputs:
    def __init__(self, inputs: Inputs, switches: Sequence[Switch]) -> None:
        self.inputs = inputs
        self.switches = switches
        self.of_angles = np.full(len(inputs.angles), _ALWAYS)
        self.of_arrays = np.full(len(inputs.arrays), _ALWAYS)
        for number, switch in enumerate(switches):
            self.of_angles[switch.angles] = self.of_arrays[switch.arrays] = number

    def of(self, samples: np.ndarray, records: np.ndarray) -> Numbers:
        """For branches of these samples, with these outcomes [branch, measurement]."""
        return _Branches(self, samples, records)


@dataclass
class _Branches:
    source: SwitchedInputs
    samples: np.ndarray
    records: np.ndarray

    def angle_rows(self, rows: np.ndarray) -> np.ndarray:
        angles, numbers = self.source.inputs.angles[rows], self.source.of_angles[rows]
        used, which = np.unique(numbers, return_inverse=True)
        if angles.shape[1] == 1 and (used == _ALWAYS).all():
            return np.asarray(angles)
        holds = np.array([self._holds(number) for number in used], bool)
        return np.where(holds.reshape(-1, len(self.samples))[which], angles[:, self.samples], 0)

    def array(self, position: int) -> np.ndarray:
        matrices, number = self.source.inputs.arrays[position], self.source.of_arrays[position]
        matrices = matrices if len(matrices) == 1 else matrices[self.samples]
        if number == _ALWAYS:
            return matrices
        return np.where(self._holds(number)[:, None, None], matrices, np.eye(matrices.shape[-1]))

    def _holds(self, number: int) -> np.ndarray:
        holds = True if number == _ALWAYS else self.source.switches[number].holds(self.records)
        return np.broadcast_to(np.asarray(holds, bool), len(self.samples))
