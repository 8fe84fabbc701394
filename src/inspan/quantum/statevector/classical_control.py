"""The inputs of each branch, where gates depend on mid-circuit outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inspan.quantum.ir.circuit import ClassicalControl, Inputs, Numbers

_ALWAYS = -1


class ConditionalInputs:
    def __init__(self, inputs: Inputs, classical_controls: Sequence[ClassicalControl]) -> None:
        self.inputs = inputs
        self.classical_controls = classical_controls
        self.of_angles = np.full(len(inputs.angles), _ALWAYS)
        self.of_arrays = np.full(len(inputs.arrays), _ALWAYS)
        for number, control in enumerate(classical_controls):
            self.of_angles[control.angles] = self.of_arrays[control.arrays] = number

    def of(self, elements: np.ndarray, records: np.ndarray) -> Numbers:
        """For branches of these batch elements, with these outcomes [branch, measurement]."""
        return _Branches(self, elements, records)


@dataclass
class _Branches:
    source: ConditionalInputs
    elements: np.ndarray
    records: np.ndarray

    def angle_rows(self, rows: np.ndarray) -> np.ndarray:
        angles, numbers = self.source.inputs.angles[rows], self.source.of_angles[rows]
        used, which = np.unique(numbers, return_inverse=True)
        if angles.shape[1] == 1 and (used == _ALWAYS).all():
            return np.asarray(angles)
        holds = np.array([self._holds(number) for number in used], bool)
        return np.where(holds.reshape(-1, len(self.elements))[which], angles[:, self.elements], 0)

    def array(self, position: int) -> np.ndarray:
        matrices, number = self.source.inputs.arrays[position], self.source.of_arrays[position]
        matrices = matrices if len(matrices) == 1 else matrices[self.elements]
        if number == _ALWAYS:
            return matrices
        identity = np.zeros(matrices.shape[1:])  # Of Kraus operators, the others are 0.
        identity.reshape(-1, *identity.shape[-2:])[0] = np.eye(matrices.shape[-1])
        return np.where(self._holds(number).reshape(-1, *[1] * identity.ndim), matrices, identity)

    def _holds(self, number: int) -> np.ndarray:
        holds = (
            True
            if number == _ALWAYS
            else self.source.classical_controls[number].holds(self.records)
        )
        return np.broadcast_to(np.asarray(holds, bool), len(self.elements))
