"""A job's numbers as its steps read them: from the device, or from the host one step at a time."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from inspan.quantum.backends import Backend
from inspan.quantum.compiler.rotations import Rotations
from inspan.quantum.ir.circuit import Inputs, Numbers


class StepInputs(Protocol):
    def parameters(self, backend: Backend, rotations: Rotations) -> torch.Tensor:
        """[batch, parameter], or [1, parameter] where all batch elements agree."""

    def array(self, position: int) -> np.ndarray: ...


class DeviceInputs(NamedTuple):
    angles: torch.Tensor  # [angle, batch]
    varying: np.ndarray  # for each angle, whether it may differ between batch elements
    arrays: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, backend: Backend, inputs: Inputs) -> "DeviceInputs":
        return cls(_uploaded(backend, inputs.angles), varying_rows(inputs.angles), inputs.arrays)

    @property
    def batch_size(self) -> int:
        return self.angles.shape[1]

    def elements_for(self, rotations: Rotations) -> int:
        """How many batch elements need parameters of their own."""
        return self.batch_size if self.varying[rotations.used].any() else 1

    def parameters(self, backend: Backend, rotations: Rotations) -> torch.Tensor:
        return backend.bind(rotations, self.angles, self.elements_for(rotations))

    def array(self, position: int) -> np.ndarray:
        return self.arrays[position]


class HostInputs(NamedTuple):
    """Sends only the angles that a step reads, so a circuit of many steps stays linear in time."""

    numbers: Numbers

    def parameters(self, backend: Backend, rotations: Rotations) -> torch.Tensor:
        angles = self.numbers.angle_rows(rotations.used)
        angles = angles if varying_rows(angles).any() else angles[:, :1]
        return backend.bind(rotations.compact, _uploaded(backend, angles), angles.shape[1])

    def array(self, position: int) -> np.ndarray:
        return self.numbers.array(position)


def varying_rows(table: np.ndarray) -> np.ndarray:
    return np.asarray((table[:, 1:] != table[:, :1]).any(axis=1))


def _uploaded(backend: Backend, angles: np.ndarray) -> torch.Tensor:
    """Always a copy, since the adjoint pass reads the angles again."""
    numbers = backend.numbers(angles.shape)
    # CUDA has taken its own copy of pageable memory by the time that this returns.
    source = torch.from_numpy(np.require(angles, float, ["C", "W"]))
    return numbers.copy_(source, non_blocking=True)
