"""What a back end provides.

A state is [batch, index], and adjoint states are [row, batch, index]. Angles, overlaps and
gradients are *numbers*: float64, on the device if that can compute with them. Parameters,
coefficients, results and cotangents are *reals*, in the states' precision and on their device.

All tensors are contiguous. Primitives only queue their work, and add up in a fixed order.
"""

from collections.abc import Callable
from typing import Protocol

import torch

from inspan.quantum.backends.shard_grid import Grid
from inspan.quantum.backends.traces import Traces
from inspan.quantum.compiler.mixed.sweep import (
    ChannelSweep,
)
from inspan.quantum.compiler.paulis import PauliSum
from inspan.quantum.compiler.rotations import Rotations
from inspan.quantum.compiler.sparse import SparseMap
from inspan.quantum.compiler.sweep import Sweep

# The halves of a product state, each [batch or 1, entry]. Amplitude i × len(lower) + j is
# upper[i] × lower[j].
Halves = tuple[torch.Tensor, torch.Tensor]


class Fence(Protocol):
    """Makes the uses of some memory follow one another, on any streams."""

    def enter(self) -> None: ...

    def leave(self) -> None: ...

    def wait(self) -> None:
        """Makes the host wait for the last use."""


class NoFence:
    """For a device whose work is done when a primitive returns."""

    def enter(self) -> None:
        pass

    leave = wait = enter


class Backend(Protocol):
    """Primitives on one device, in one precision."""

    device: torch.device
    min_bits: int  # smaller states are padded with zeros
    footprint: int  # its peak memory, as a multiple of that of its states

    # Memory

    def empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        """States."""

    def reals(self, shape: tuple[int, ...]) -> torch.Tensor: ...

    def numbers(self, shape: tuple[int, ...]) -> torch.Tensor: ...

    def clear(self, states: torch.Tensor) -> None: ...

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Copies states."""

    # From angles to parameters, and back

    def combine(self, sparse: SparseMap, source: torch.Tensor, target: torch.Tensor) -> None:
        """Applies a map to each column of [row, column], for either numbers or reals."""

    def bind(self, rotations: Rotations, angles: torch.Tensor, elements: int) -> torch.Tensor:
        """The parameters [element, parameter] for the first `elements` of angles [angle, batch]."""

    def differentiate(
        self,
        rotations: Rotations,
        angles: torch.Tensor,
        overlaps: torch.Tensor,
        weights: torch.Tensor | None,
    ) -> torch.Tensor:
        """From [overlap, row, batch] to the derivatives by each θ, times the reals [batch]."""

    # The initial state

    def halves(
        self,
        rotations: Rotations,
        angles: torch.Tensor,
        elements: int,
        head: torch.Tensor | None,
        split: int,
    ) -> Halves:
        """Kronecker products of the runs on |0>: `head` and the first `split`, and the others."""

    def expand(self, halves: Halves, state: torch.Tensor) -> None:
        """Writes the product of the halves, then zeros, to `state`."""

    def contract(self, halves: Halves, adjoints: torch.Tensor) -> Halves:
        """Σ_j conj(λ_ij) lower_j and Σ_i conj(λ_ij) upper_i, each [row, batch, entry]."""

    def factor_overlaps(
        self, halves: Halves, contracted: Halves, split: int, overlaps: torch.Tensor
    ) -> None:
        """Writes the overlaps of the runs that made the halves."""

    # Sweeps

    def apply(self, sweep: Sweep, parameters: torch.Tensor, state: torch.Tensor) -> None:
        """`parameters` is [batch or 1, parameter]. Each matrix is unitary or diagonal."""

    def undo(
        self,
        sweep: Sweep,
        parameters: torch.Tensor,
        state: torch.Tensor,
        adjoints: torch.Tensor,
        overlaps: torch.Tensor,
    ) -> None:
        """Undoes the sweep on all states. Writes [overlap, row, batch], 0 where not trainable.

        Overlaps that no derivative depends on may be 0 too (see `PairBlock.axis`).
        """

    def apply_channels(
        self, sweep: ChannelSweep, parameters: torch.Tensor, state: torch.Tensor
    ) -> None:
        """`parameters` is [batch or 1, parameter]. The matrices may be any real ones."""

    # Readout

    def weigh(
        self, coefficients: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """[batch, term] of coefficients[term] × weights[rows[term], batch]."""

    def observe(
        self,
        terms: PauliSum,
        coefficients: torch.Tensor,
        state: torch.Tensor,
        adjoint: torch.Tensor | None,
        adds: bool,
        value: torch.Tensor | None,
    ) -> None:
        """Writes <ψ|H|ψ> to `value`, and writes or adds Hψ to `adjoint`, if they are given.

        `coefficients` is [batch or 1, term]. Unless it `adds`, `adjoint` may be `state` itself.
        That takes a copy of the state if the terms need several passes.
        """

    def observe_terms(
        self, terms: PauliSum, coefficients: torch.Tensor, state: torch.Tensor
    ) -> torch.Tensor:
        """[term, batch] of each term's own expectation, times coefficients[term]."""

    def probabilities(self, grid: Grid, state: torch.Tensor, result: torch.Tensor) -> None:
        """Writes [batch, outcome]."""

    def add_probabilities_adjoint(
        self, grid: Grid, state: torch.Tensor, cotangent: torch.Tensor, adjoint: torch.Tensor
    ) -> None: ...

    def amplitudes(self, grid: Grid, state: torch.Tensor, result: torch.Tensor) -> None:
        """Writes [batch, 2 × outcome], as real and imaginary parts."""

    def add_amplitudes_adjoint(
        self, grid: Grid, cotangent: torch.Tensor, adjoint: torch.Tensor
    ) -> None:
        """The result is paired with its cotangent as Re Σ cotangent × amplitude."""

    def traces(
        self,
        traces: Traces,
        grid: Grid,
        coefficients: torch.Tensor | None,
        state: torch.Tensor,
        result: torch.Tensor,
    ) -> None:
        """Writes each term's sums, times any coefficients [batch or 1, term]."""

    def add_traces_adjoint(
        self,
        traces: Traces,
        grid: Grid,
        coefficients: torch.Tensor | None,
        cotangent: torch.Tensor | None,
        adjoint: torch.Tensor,
    ) -> None:
        """Adds the λ of Σ cotangent × result. Without a cotangent, that is the plain sum."""

    # Replays

    def without_waits(self) -> "Backend | None":
        """This back end, but never waiting for its device. It is None if it needs the host."""

    def recorder(self) -> "Recorder | None": ...

    def fence(self, guarded: object) -> Fence:
        """It keeps `guarded` alive until the last use has ended."""

    def stream(self) -> int | None:
        """Identifies the current stream. It is None while that is captured into a graph."""


class Recorder(Backend, Protocol):
    """A back end whose primitives only prepare their launches. It does not see torch's work."""

    held: list[torch.Tensor]  # all that it has allocated

    def replay(self) -> Callable[[], None]:
        """One call for the launches since the last `replay`, on the caller's current stream."""

    def staging(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that primitives can read and write."""

    def copy_now(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """A copy between plain tensors that is not recorded, but queued in the current stream."""
