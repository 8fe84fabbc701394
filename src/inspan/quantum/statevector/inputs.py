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

    def strengths(self, rows: np.ndarray) -> np.ndarray:
        """Those angles on the host, as [row, batch], or [row, 1] where all batch elements agree."""

    def array(self, position: int) -> np.ndarray: ...


class DeviceInputs(NamedTuple):
    angles: torch.Tensor  # [angle, batch]
    varying: np.ndarray  # for each angle, whether it may differ between batch elements
    arrays: tuple[np.ndarray, ...]
    on_host: np.ndarray  # the angles, of which at least the channels' strengths are right

    @classmethod
    def of(cls, backend: Backend, inputs: Inputs) -> "DeviceInputs":
        angles, arrays = inputs
        return cls(_uploaded(backend, angles), varying_rows(angles), arrays, angles.copy())

    @property
    def batch_size(self) -> int:
        return self.angles.shape[1]

    def elements_for(self, rotations: Rotations) -> int:
        """How many batch elements need parameters of their own."""
        return self.batch_size if self.varying[rotations.used].any() else 1

    def parameters(self, backend: Backend, rotations: Rotations) -> torch.Tensor:
        return backend.bind(rotations, self.angles, self.elements_for(rotations))

    def strengths(self, rows: np.ndarray) -> np.ndarray:
        return _distinct(self.on_host[rows])

    def array(self, position: int) -> np.ndarray:
        return self.arrays[position]


class HostInputs(NamedTuple):
    """Sends only the angles that a step reads, so a circuit of many steps stays linear in time."""

    numbers: Numbers

    def parameters(self, backend: Backend, rotations: Rotations) -> torch.Tensor:
        angles = _distinct(self.numbers.angle_rows(rotations.used))
        return backend.bind(rotations.compact, _uploaded(backend, angles), angles.shape[1])

    def strengths(self, rows: np.ndarray) -> np.ndarray:
        return _distinct(self.numbers.angle_rows(rows))

    def array(self, position: int) -> np.ndarray:
        return self.numbers.array(position)


def varying_rows(table: np.ndarray) -> np.ndarray:
    return np.asarray((table[:, 1:] != table[:, :1]).any(axis=1))


def _distinct(table: np.ndarray) -> np.ndarray:
    return np.asarray(table if varying_rows(table).any() else table[:, :1], float)


def _uploaded(backend: Backend, angles: np.ndarray) -> torch.Tensor:
    """Always a copy, since the adjoint pass reads the angles again."""
    numbers = backend.numbers(angles.shape)
    # CUDA has taken its own copy of pageable memory by the time that this returns.
    source = torch.from_numpy(np.require(angles, float, ["C", "W"]))
    return numbers.copy_(source, non_blocking=True)
