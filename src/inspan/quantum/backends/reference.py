"""Plain PyTorch, one block at a time: the kernels' oracle, and the path for any other device."""

import numpy as np
import torch

from inspan.core.errors import DeviceError
from inspan.core.member import checkpoint
from inspan.quantum.backends.indexing import tensor_like, to_host
from inspan.quantum.compiler.paulis import PauliSum
from inspan.quantum.compiler.rotations import overlaps_of
from inspan.quantum.compiler.sweep import PARAMETERS_PER_PAIR, Block, PairBlock, PhaseBlock, Sweep
from inspan.quantum.ir.gf2 import ONE


class ReferenceBackend:
    min_bits = 1
    footprint = 6

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if device.type == "mps" and dtype == torch.complex128:
            raise DeviceError("MPS has no float64. Pass c_dtype=numpy.complex64, or use the CPU.")
        self.device = device
        self._dtype = dtype

    def empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self.device)

    def expand(self, upper: np.ndarray, lower: np.ndarray, state: torch.Tensor) -> None:
        product = tensor_like(state, upper)[:, :, None] * tensor_like(state, lower)[:, None, :]
        state.copy_(product.flatten(1))

    def contract(
        self, upper: np.ndarray, lower: np.ndarray, adjoints: torch.Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        grid = adjoints.conj().unflatten(-1, (upper.shape[1], lower.shape[1]))
        of_upper = (grid * tensor_like(grid, lower)[:, None, :]).sum(-1)
        return to_host(of_upper), to_host((grid * tensor_like(grid, upper)[:, :, None]).sum(-2))

    def apply(self, sweep: Sweep, parameters: np.ndarray, state: torch.Tensor) -> None:
        table, index = tensor_like(state, parameters), _indices(state)
        for block in sweep.blocks:
            checkpoint()
            _transform(block, table, index, state, inverse=False)

    def undo(
        self, sweep: Sweep, parameters: np.ndarray, state: torch.Tensor, adjoints: torch.Tensor
    ) -> torch.Tensor:
        table, index = tensor_like(state, parameters), _indices(state)
        overlaps = np.zeros((*adjoints.shape[:2], sweep.overlap_count))
        for block in reversed(sweep.blocks):
            checkpoint()
            if block.trainable:
                found = _overlaps(block, index, state, adjoints)
                overlaps[..., block.overlap : block.overlap + found.shape[-1]] = found
            _transform(block, table, index, state, inverse=True)
            _transform(block, table, index, adjoints, inverse=True)
        return torch.from_numpy(overlaps)

    def observe(
        self,
        terms: PauliSum,
        coefficients: np.ndarray,
        state: torch.Tensor,
        adjoint: torch.Tensor | None,
        adds: bool = False,
    ) -> torch.Tensor:
        index = _indices(state)
        weights = tensor_like(state, coefficients * np.where(terms.imaginary, 1j, 1 + 0j))
        image = torch.zeros_like(state) if adjoint is None or adds else adjoint.zero_()
        for term, (flip, mask) in enumerate(zip(terms.flips, terms.masks, strict=True)):
            checkpoint()
            image += weights[:, term, None] * _signs(int(mask), index) * state[:, index ^ int(flip)]
        if adjoint is not None and adds:
            adjoint += image
        return (state.conj() * image).real.sum(-1)


def _indices(state: torch.Tensor) -> torch.Tensor:
    return torch.arange(state.shape[-1], device=state.device)


def _read(mask: int, index: torch.Tensor) -> torch.Tensor:
    bits = (index | ONE) & mask
    for shift in (32, 16, 8, 4, 2, 1):
        bits ^= bits >> shift
    return bits & 1


def _signs(mask: int, index: torch.Tensor) -> torch.Tensor:
    return 1 - 2 * _read(mask, index)


def _pairs(block: PairBlock, index: torch.Tensor) -> torch.Tensor:
    """[2, pair]."""
    for mask in block.masks:
        index = index[_read(mask, index) == 0]
    return torch.stack([index, index ^ block.flip])


def _transform(
    block: Block, table: torch.Tensor, index: torch.Tensor, state: torch.Tensor, inverse: bool
) -> None:
    own = table[:, block.parameter :]
    if isinstance(block, PhaseBlock):
        phase = sum(own[:, term, None] * _signs(m, index) for term, m in enumerate(block.masks))
        state *= torch.exp(torch.as_tensor(phase) * (-1j if inverse else 1j) * torch.pi)
        return
    entries = own[:, :PARAMETERS_PER_PAIR]
    matrix = torch.complex(entries[:, 0::2], entries[:, 1::2]).view(-1, 2, 2)
    pairs = _pairs(block, index)
    state[..., pairs] = (matrix.mH if inverse else matrix) @ state[..., pairs]


def _overlaps(
    block: Block, index: torch.Tensor, state: torch.Tensor, adjoints: torch.Tensor
) -> np.ndarray:
    if isinstance(block, PhaseBlock):
        products = (adjoints.conj() * state).imag
        return to_host(
            torch.stack([(products * _signs(m, index)).sum(-1) for m in block.masks], -1)
        )
    pairs = _pairs(block, index)
    return overlaps_of(to_host(adjoints[..., pairs].conj() @ state[..., pairs].mT))
