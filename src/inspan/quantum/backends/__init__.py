"""The back ends: their protocol, and the choice between them."""

from functools import cache
from typing import Protocol

import numpy as np
import torch

from inspan.core.devices import is_nvidia
from inspan.core.forks import importing
from inspan.quantum.compiler.paulis import PauliSum
from inspan.quantum.compiler.sweep import Sweep

MAX_PADDING_BITS = 8  # no back end's `min_bits` is larger


class Backend(Protocol):
    """Primitives on one device, in one precision.

    A state is [batch, index], and adjoint states are [row, batch, index]. Numbers from the host
    are [batch or 1, ...].
    """

    device: torch.device
    min_bits: int  # smaller states are padded with zeros
    footprint: int  # its peak memory, as a multiple of that of its states

    def empty(self, shape: tuple[int, ...]) -> torch.Tensor: ...

    def expand(self, upper: np.ndarray, lower: np.ndarray, state: torch.Tensor) -> None:
        """Writes the Kronecker product of `upper` and `lower`, then zeros, to `state`."""

    def contract(
        self, upper: np.ndarray, lower: np.ndarray, adjoints: torch.Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        """Σ_j conj(λ_ij) lower_j and Σ_i conj(λ_ij) upper_i: the reverse of `expand`."""

    def apply(self, sweep: Sweep, parameters: np.ndarray, state: torch.Tensor) -> None: ...

    def undo(
        self, sweep: Sweep, parameters: np.ndarray, state: torch.Tensor, adjoints: torch.Tensor
    ) -> torch.Tensor:
        """Undoes the sweep on all states. Returns [row, batch, overlap], 0 where not trainable.

        The result is float64, and a GPU may still be computing it.
        """

    def observe(
        self,
        terms: PauliSum,
        coefficients: np.ndarray,
        state: torch.Tensor,
        adjoint: torch.Tensor | None,
        adds: bool = False,
    ) -> torch.Tensor:
        """<ψ|H|ψ> for each batch element. Writes or adds Hψ to `adjoint`, if there is one."""


@cache
def select_backend(device: torch.device, dtype: torch.dtype, name: str | None = None) -> Backend:
    """The fastest back end for `device`, unless `name` is "reference"."""
    if name is None and device.type == "cpu":
        with importing:
            from inspan.quantum.backends.cpu import CpuBackend

        return CpuBackend(dtype)
    if name is None and is_nvidia(device):
        from inspan.quantum.backends.cuda import CudaBackend

        return CudaBackend(device, dtype)
    from inspan.quantum.backends.reference import ReferenceBackend

    return ReferenceBackend(device, dtype)
