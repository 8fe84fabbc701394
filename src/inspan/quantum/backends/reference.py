"""Plain PyTorch, one block at a time: the kernels' oracle, and the path for any other device."""

from collections.abc import Iterator

import numpy as np
import torch

from inspan.core.errors import DeviceError
from inspan.core.member import checkpoint
from inspan.quantum.backends import reference_numbers
from inspan.quantum.backends.indexing import gather, index_chunks, scatter, tensor_like, to_host
from inspan.quantum.backends.protocol import Backend, Fence, Halves, NoFence
from inspan.quantum.backends.shard_grid import Grid
from inspan.quantum.backends.traces import Traces
from inspan.quantum.compiler.mixed.sweep import (
    PARAMETERS_PER_CHANNEL,
    ChannelSweep,
)
from inspan.quantum.compiler.paulis import PauliSum
from inspan.quantum.compiler.rotations import OVERLAPS_PER_RUN, PARAMETERS_PER_PAIR, Rotations
from inspan.quantum.compiler.sparse import SparseMap
from inspan.quantum.compiler.sweep import Block, PhaseBlock, Sweep
from inspan.quantum.ir.gf2 import ONE


class ReferenceBackend:
    """Its numbers stay on the host, since not every device has float64."""

    min_bits = 1
    footprint = 6

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if device.type == "mps" and dtype == torch.complex128:
            raise DeviceError("MPS has no float64. Pass c_dtype=numpy.complex64, or use the CPU.")
        self.device = device
        self._dtype = dtype

    def empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self.device)

    def reals(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=self._dtype.to_real(), device=self.device)

    def numbers(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.from_numpy(np.empty(shape))

    def clear(self, states: torch.Tensor) -> None:
        states.zero_()

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(source)

    def combine(self, sparse: SparseMap, source: torch.Tensor, target: torch.Tensor) -> None:
        sums = torch.from_numpy(reference_numbers.combined(sparse, to_host(source)))
        target[sparse.outputs["row"].copy()] = sums.to(target.dtype).to(target.device)

    def bind(self, rotations: Rotations, angles: torch.Tensor, elements: int) -> torch.Tensor:
        return self._upload(reference_numbers.parameters(rotations, angles.numpy()[:, :elements]))

    def differentiate(
        self,
        rotations: Rotations,
        angles: torch.Tensor,
        overlaps: torch.Tensor,
        weights: torch.Tensor | None,
    ) -> torch.Tensor:
        derivatives = reference_numbers.derivatives(rotations, angles.numpy(), overlaps.numpy())
        return torch.from_numpy(derivatives if weights is None else derivatives * to_host(weights))

    def halves(
        self,
        rotations: Rotations,
        angles: torch.Tensor,
        elements: int,
        head: torch.Tensor | None,
        split: int,
    ) -> Halves:
        parameters = reference_numbers.parameters(rotations, angles.numpy()[:, :elements])
        columns = list(parameters.view(complex).reshape(elements, -1, 2, 2)[..., 0].swapaxes(0, 1))
        upper = columns[:split] if head is None else [to_host(head), *columns[:split]]
        product = reference_numbers.kronecker
        return self._upload(product(upper)), self._upload(product(columns[split:]))

    def expand(self, halves: Halves, state: torch.Tensor) -> None:
        upper, lower = halves
        state.copy_((upper[:, :, None] * lower[:, None, :]).flatten(1))

    def contract(self, halves: Halves, adjoints: torch.Tensor) -> Halves:
        upper, lower = halves
        grid = adjoints.conj().unflatten(-1, (upper.shape[1], lower.shape[1]))
        return (grid * lower[:, None, :]).sum(-1), (grid * upper[:, :, None]).sum(-2)

    def factor_overlaps(
        self, halves: Halves, contracted: Halves, split: int, overlaps: torch.Tensor
    ) -> None:
        runs = overlaps.view(
            len(overlaps) // OVERLAPS_PER_RUN, OVERLAPS_PER_RUN, *overlaps.shape[1:]
        )
        for run, own in enumerate(runs):
            which, below = (0, split - 1 - run) if run < split else (1, len(runs) - 1 - run)
            weights, half = (
                each[which].unflatten(-1, (-1, 2, 1 << below)).transpose(-2, -3).flatten(-2)
                for each in (contracted, halves)
            )
            own.copy_(_overlaps_of(weights @ half.mT))

    def apply(self, sweep: Sweep, parameters: torch.Tensor, state: torch.Tensor) -> None:
        index = _indices(state)
        for block in sweep.blocks:
            checkpoint()
            _transform(block, parameters, index, state, inverse=False)

    def undo(
        self,
        sweep: Sweep,
        parameters: torch.Tensor,
        state: torch.Tensor,
        adjoints: torch.Tensor,
        overlaps: torch.Tensor,
    ) -> None:
        index = _indices(state)
        overlaps.zero_()
        for block in reversed(sweep.blocks):
            checkpoint()
            if block.trainable:
                found = _overlaps(block, index, state, adjoints).cpu()
                overlaps[block.overlap : block.overlap + len(found)] = found
            _transform(block, parameters, index, state, inverse=True)
            _transform(block, parameters, index, adjoints, inverse=True)

    def apply_channels(
        self, sweep: ChannelSweep, parameters: torch.Tensor, state: torch.Tensor
    ) -> None:
        index = _indices(state)
        for block in sweep.blocks:
            checkpoint()
            order, sector, *conditions = block.masks
            entries = parameters[:, block.parameter :][:, :PARAMETERS_PER_CHANNEL].to(state.dtype)
            for odd, matrix in enumerate(entries.reshape(-1, 2, 2, 2).unbind(1)):
                pairs = _pairs(block.flip, (order, sector ^ odd * ONE, *conditions), index)
                state[..., pairs] = matrix @ state[..., pairs]

    def weigh(
        self, coefficients: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        return (weights[rows].T * coefficients).contiguous()

    def observe(
        self,
        terms: PauliSum,
        coefficients: torch.Tensor,
        state: torch.Tensor,
        adjoint: torch.Tensor | None,
        adds: bool,
        value: torch.Tensor | None,
    ) -> None:
        if adjoint is state:
            state = state.clone()
        image = torch.zeros_like(state) if adjoint is None or adds else adjoint.zero_()
        for term, word_image in enumerate(_word_images(terms, state)):
            image += coefficients[:, term, None] * word_image
        if adjoint is not None and adds:
            adjoint += image
        if value is not None:
            value.copy_((state.conj() * image).real.sum(-1))

    def observe_terms(
        self, terms: PauliSum, coefficients: torch.Tensor, state: torch.Tensor
    ) -> torch.Tensor:
        values = [(state.conj() * image).real.sum(-1) for image in _word_images(terms, state)]
        return torch.stack(values) * coefficients[:, None]

    def probabilities(self, grid: Grid, state: torch.Tensor, result: torch.Tensor) -> None:
        result.zero_()
        for outcomes, index in _outcomes(grid, state):
            sums = result[:, outcomes]
            sums += torch.view_as_real(gather(state, index)).square().view(*sums.shape, -1).sum(-1)

    def add_probabilities_adjoint(
        self, grid: Grid, state: torch.Tensor, cotangent: torch.Tensor, adjoint: torch.Tensor
    ) -> None:
        for outcomes, index in _outcomes(grid, state):
            weights = cotangent[:, outcomes]
            image = gather(state, index).view(*weights.shape, -1) * weights[..., None]
            scatter(adjoint, index, gather(adjoint, index) + image.flatten(-2))

    def amplitudes(self, grid: Grid, state: torch.Tensor, result: torch.Tensor) -> None:
        for outcomes, index in _outcomes(grid, state):
            result.view(len(state), -1, 2)[:, outcomes] = torch.view_as_real(gather(state, index))

    def add_amplitudes_adjoint(
        self, grid: Grid, cotangent: torch.Tensor, adjoint: torch.Tensor
    ) -> None:
        for outcomes, index in _outcomes(grid, adjoint):
            real, imaginary = cotangent.view(len(adjoint), -1, 2)[:, outcomes].unbind(-1)
            scatter(adjoint, index, gather(adjoint, index) + torch.complex(real, -imaginary) / 2)

    def traces(
        self,
        traces: Traces,
        grid: Grid,
        coefficients: torch.Tensor | None,
        state: torch.Tensor,
        result: torch.Tensor,
    ) -> None:
        table = _by_outcome(traces, result, len(state)).zero_()
        for outcomes, index in _outcomes(grid, state):
            for term, (offset, mask, imaginary) in enumerate(traces.terms.tolist()):
                parts = torch.view_as_real(gather(state, index ^ offset))[..., imaginary]
                sums = table[:, outcomes, term]
                sums += (parts * _signs(mask, index ^ offset)).view(*sums.shape, -1).sum(-1)
        if coefficients is not None:
            table *= coefficients[:, None]

    def add_traces_adjoint(
        self,
        traces: Traces,
        grid: Grid,
        coefficients: torch.Tensor | None,
        cotangent: torch.Tensor | None,
        adjoint: torch.Tensor,
    ) -> None:
        weights = adjoint.real.new_full((len(adjoint), 1 << len(grid.own), len(traces)), 0.5)
        if cotangent is not None:
            weights *= _by_outcome(traces, cotangent, len(adjoint))
        if coefficients is not None:
            weights *= coefficients[:, None]
        for outcomes, index in _outcomes(grid, adjoint):
            for term, (offset, mask, imaginary) in enumerate(traces.terms.tolist()):
                own, places = weights[:, outcomes, term, None], index ^ offset
                image = (own * _signs(mask, places).view(own.shape[1], -1)).flatten(1)
                scatter(adjoint, places, gather(adjoint, places) + image * (1, 1j)[imaginary])

    def without_waits(self) -> Backend | None:
        return self if self.device.type == "cpu" else None

    def recorder(self) -> None:
        return None

    def fence(self, guarded: object) -> Fence:
        return NoFence()

    def stream(self) -> int | None:
        return 0

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return tensor_like(self.empty((0,)), array)


def _word_images(terms: PauliSum, state: torch.Tensor) -> Iterator[torch.Tensor]:
    index = _indices(state)
    for flip, mask, imaginary in zip(terms.flips, terms.masks, terms.imaginary, strict=True):
        checkpoint()
        image = _signs(int(mask), index) * state[:, index ^ int(flip)]
        yield image * 1j if imaginary else image


def _outcomes(grid: Grid, state: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """Chunks of indices in which the grid's own wires vary slowest, with their outcomes."""
    for chunk, index in enumerate(index_chunks(state, grid.origin, grid.rest + grid.own)):
        first = chunk * len(index) >> len(grid.rest)
        yield slice(first, first + max(len(index) >> len(grid.rest), 1)), index


def _by_outcome(traces: Traces, flat: torch.Tensor, batch_size: int) -> torch.Tensor:
    """A view of results as [batch, outcome, term]."""
    if traces.batch_last:
        return flat.view(-1, len(traces), batch_size).permute(2, 0, 1)
    return flat.view(batch_size, -1, len(traces))


def _indices(state: torch.Tensor) -> torch.Tensor:
    return torch.arange(state.shape[-1], device=state.device)


def _read(mask: int, index: torch.Tensor) -> torch.Tensor:
    bits = (index | ONE) & mask
    for shift in (32, 16, 8, 4, 2, 1):
        bits ^= bits >> shift
    return bits & 1


def _signs(mask: int, index: torch.Tensor) -> torch.Tensor:
    return 1 - 2 * _read(mask, index)


def _pairs(flip: int, masks: tuple[int, ...], index: torch.Tensor) -> torch.Tensor:
    """[2, pair]."""
    for mask in masks:
        index = index[_read(mask, index) == 0]
    return torch.stack([index, index ^ flip])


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
    pairs = _pairs(block.flip, block.masks, index)
    state[..., pairs] = (matrix.mH if inverse else matrix) @ state[..., pairs]


def _overlaps(
    block: Block, index: torch.Tensor, state: torch.Tensor, adjoints: torch.Tensor
) -> torch.Tensor:
    if isinstance(block, PhaseBlock):
        products = (adjoints.conj() * state).imag
        return torch.stack([(products * _signs(m, index)).sum(-1) for m in block.masks])
    pairs = _pairs(block.flip, block.masks, index)
    return _overlaps_of(adjoints[..., pairs].conj() @ state[..., pairs].mT)


def _overlaps_of(sums: torch.Tensor) -> torch.Tensor:
    """[..., 2, 2] of m_ab → [4, ...]."""
    m00, m01, m10, m11 = sums.flatten(-2).unbind(-1)
    return torch.stack([m00.imag, m11.imag, (m01 + m10).imag, (m10 - m01).real]).cpu()
