"""Operations that address a state by its wires: dense matrices, and densities.

They are plain PyTorch on every back end, and go chunk by chunk so that they need no second state.
States are [..., batch, index].
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from inspan.core.member import checkpoint
from inspan.quantum.backends.shard_grid import grid_of
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.gf2 import combinations_of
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

    On a shard, each result is that shard's partial sum. The wires' flips must be local there.
    """

    def __init__(self, frame: Frame, wires: Wires, controls: Controls = ()) -> None:
        self._size = 1 << len(wires)
        self._grid = grid_of(frame, wires, controls)

    def multiply(self, state: torch.Tensor, matrix: np.ndarray) -> None:
        """Applies `matrix` [batch or 1, size, size] in place."""
        transposed = tensor_like(state, matrix.mT)
        self.transform(state, lambda groups: groups @ transposed)

    def transform(self, state: torch.Tensor, action: Action) -> None:
        for index in self._groups(state):
            scatter(state, index, action(self._gather_groups(state, index)).flatten(-2))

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
                scatter(adjoint, index, gather(adjoint, index) + image)
        return value

    def overlap(self, adjoints: torch.Tensor, state: torch.Tensor) -> np.ndarray:
        """[row, batch, a, b] of Σ conj(λ_a) ψ_b over the other wires."""
        total = state.new_zeros((*adjoints.shape[:2], self._size, self._size))
        for of_adjoints, of_state in self.paired_groups(adjoints, state):
            total += of_adjoints.mH @ of_state
        return to_host(total)

    def paired_groups(
        self, adjoints: torch.Tensor, state: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Chunks [..., batch, group, size] of the same amplitudes of both."""
        for index in self._groups(adjoints):
            yield self._gather_groups(adjoints, index), self._gather_groups(state, index)

    def _gather_groups(self, state: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return gather(state, index).view(*state.shape[:-1], -1, self._size)

    def _groups(self, state: torch.Tensor) -> Iterator[torch.Tensor]:
        """Indices in which the subsystem's wires vary fastest, in chunks of whole groups."""
        grid = self._grid
        return index_chunks(state, grid.origin, grid.own + grid.rest, len(grid.own))


def index_chunks(
    state: torch.Tensor, origin: int | None, vectors: list[int], min_bits: int = 0
) -> Iterator[torch.Tensor]:
    """The indices origin ^ (each combination of `vectors`), in order and in bounded chunks."""
    if origin is None:
        return
    bits = min(max(chunk_bits(state), min_bits), len(vectors))
    low, high = (
        torch.from_numpy(combinations_of(part)).to(state.device)
        for part in (vectors[: bits // 2], vectors[bits // 2 : bits])
    )
    for base in combinations_of(vectors[bits:]).tolist():
        checkpoint()
        yield ((high ^ (base ^ origin))[:, None] ^ low).view(-1)


def chunk_bits(states: torch.Tensor) -> int:
    """A chunk takes 2^this amplitudes from each of the states."""
    return max(CHUNK_BITS - (states.numel() // states.shape[-1] - 1).bit_length(), 0)


def gather(state: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return state.gather(-1, index.expand(*state.shape[:-1], -1))


def scatter(state: torch.Tensor, index: torch.Tensor, values: torch.Tensor) -> None:
    state.scatter_(-1, index.expand_as(values), values)
