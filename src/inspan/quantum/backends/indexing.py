"""Operations that address a state by its wires: dense matrices, probabilities and amplitudes.

They are plain PyTorch on every back end, and go chunk by chunk so that they need no second state.
States are [..., batch, index].
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from inspan.core import transfer
from inspan.core.member import checkpoint
from inspan.quantum.backends.shard_grid import grid_within
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.gf2 import Span, combinations_of
from inspan.quantum.ir.measurements import Controls, Wires

CHUNK_BITS = 21

# A linear map of a subsystem, applied to amplitudes [..., batch, group, size].
Action = Callable[[torch.Tensor], torch.Tensor]


def tensor_like(state: torch.Tensor, array: np.ndarray) -> torch.Tensor:
    """`array` on the device of `state`, in its precision."""
    dtype = state.dtype if np.iscomplexobj(array) else state.dtype.to_real()
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"])).to(dtype)
    # CUDA has taken its own copy of pageable memory by the time that this returns.
    return tensor.to(state.device, non_blocking=state.is_cuda)


def to_host(tensor: torch.Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def real_overlaps(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Re <left|right> along the last axis, with no temporary as large as a state."""
    size = max((1 << CHUNK_BITS) * left.shape[-1] // left.numel(), 1)
    pairs = zip(left.split(size, -1), right.split(size, -1), strict=True)
    return torch.stack([torch.linalg.vecdot(a, b).real for a, b in pairs]).sum(0)


class Subsystem:
    """Some wires of a state, in the part of it where `controls` have their values.

    On a shard, each result is that shard's partial sum. Matrices need the wires' flips to be
    local there, but probabilities and amplitudes do not.
    """

    def __init__(self, frame: Frame, wires: Wires, controls: Controls = ()) -> None:
        self._size = 1 << len(wires)
        origin = frame.origin ^ frame.flip(wire for wire, value in controls if value)
        own = [frame.flips[wire] for wire in reversed(wires)]
        fixed = {*wires, *(wire for wire, _ in controls)}
        # Any basis of the other wires will do, and the reduced one reads memory most in order.
        rest = Span(f for wire, f in enumerate(frame.flips) if wire not in fixed).basis
        self._grid = grid_within(frame, origin, own, rest)
        self._is_whole = not frame.shard.bits

    def multiply(self, state: torch.Tensor, matrix: np.ndarray) -> None:
        """Applies `matrix` [batch or 1, size, size] in place."""
        transposed = tensor_like(state, matrix.mT)
        self.transform(state, lambda groups: groups @ transposed)

    def transform(self, state: torch.Tensor, action: Action) -> None:
        for index in self._groups(state):
            _scatter(state, index, action(self._gather_groups(state, index)).flatten(-2))

    def expect(
        self, state: torch.Tensor, action: Action, adjoint: torch.Tensor | None
    ) -> torch.Tensor:
        """Re <ψ|action|ψ> for each batch element. Adds action × ψ to `adjoint`, if there is one."""
        value = state.real.new_zeros(len(state))
        for index in self._groups(state):
            groups = self._gather_groups(state, index)
            image = action(groups).flatten(-2)
            value += torch.linalg.vecdot(groups.flatten(-2), image).real
            if adjoint is not None:
                _scatter(adjoint, index, _gather(adjoint, index) + image)
        return value

    def overlap(self, adjoints: torch.Tensor, state: torch.Tensor) -> np.ndarray:
        """[row, batch, a, b] of Σ conj(λ_a) ψ_b over the other wires."""
        total = state.new_zeros((*adjoints.shape[:2], self._size, self._size))
        for index in self._groups(adjoints):
            total += self._gather_groups(adjoints, index).mH @ self._gather_groups(state, index)
        return to_host(total)

    def probabilities(self, state: torch.Tensor) -> np.ndarray:
        result = torch.zeros((len(state), self._size), dtype=state.dtype.to_real())
        for outcomes, index in self._outcomes(state):
            squares = torch.view_as_real(_gather(state, index)).square()
            sums = squares.view(len(state), -1, min(1 << len(self._grid.rest), len(index)) * 2).sum(
                -1
            )
            result[:, outcomes] += transfer.copy_to(result.device, sums)
        return result.numpy()

    def add_probabilities_adjoint(
        self, state: torch.Tensor, cotangent: np.ndarray, adjoint: torch.Tensor
    ) -> None:
        for outcomes, index in self._outcomes(state):
            weights = tensor_like(state, cotangent[:, outcomes])
            image = _gather(state, index).view(*weights.shape, -1) * weights[..., None]
            _scatter(adjoint, index, _gather(adjoint, index) + image.flatten(-2))

    def amplitudes(self, state: torch.Tensor) -> np.ndarray:
        new = torch.empty if self._is_whole else torch.zeros
        result = new((len(state), self._size), dtype=state.dtype)
        for outcomes, index in self._outcomes(state):
            if isinstance(outcomes, slice):
                transfer.copy(result[:, outcomes], _gather(state, index))
            else:
                result[:, outcomes] = transfer.copy_to(result.device, _gather(state, index))
        return result.numpy()

    def add_amplitudes_adjoint(self, cotangent: np.ndarray, adjoint: torch.Tensor) -> None:
        for outcomes, index in self._outcomes(adjoint):
            image = tensor_like(adjoint, cotangent[:, outcomes].conj() / 2)
            _scatter(adjoint, index, _gather(adjoint, index) + image)

    def _gather_groups(self, state: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return _gather(state, index).view(*state.shape[:-1], -1, self._size)

    def _groups(self, state: torch.Tensor) -> Iterator[torch.Tensor]:
        """Indices in which the subsystem's wires vary fastest, in chunks of whole groups."""
        return self._chunks(state, self._grid.own + self._grid.rest, len(self._grid.own))

    def _outcomes(self, state: torch.Tensor) -> Iterator[tuple[slice | np.ndarray, torch.Tensor]]:
        """Indices in which the subsystem's wires vary slowest, with their outcomes."""
        grid = self._grid
        for chunk, index in enumerate(self._chunks(state, grid.rest + grid.own, 0)):
            first, count = (
                chunk * len(index) >> len(grid.rest),
                max(len(index) >> len(grid.rest), 1),
            )
            outcomes = slice(first, first + count)
            yield outcomes if self._is_whole else grid.outcomes(first, count), index

    def _chunks(
        self, state: torch.Tensor, vectors: list[int], min_bits: int
    ) -> Iterator[torch.Tensor]:
        if (origin := self._grid.origin) is None:
            return
        states = state.numel() // state.shape[-1]
        bits = min(max(CHUNK_BITS - (states - 1).bit_length(), min_bits), len(vectors))
        low, high = (
            torch.from_numpy(combinations_of(part)).to(state.device)
            for part in (vectors[: bits // 2], vectors[bits // 2 : bits])
        )
        for base in combinations_of(vectors[bits:]).tolist():
            checkpoint()
            yield ((high ^ (base ^ origin))[:, None] ^ low).view(-1)


def _gather(state: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return state.gather(-1, index.expand(*state.shape[:-1], -1))


def _scatter(state: torch.Tensor, index: torch.Tensor, values: torch.Tensor) -> None:
    state.scatter_(-1, index.expand_as(values), values)
