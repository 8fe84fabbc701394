"""Named channels as steps of a program: their fusion, and their matrices.

A channel mixes the entries that differ in a wire's row and column bits together.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from inspan.core.lazy import cached_property
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.fusion import MAX_RUN_LENGTH
from inspan.quantum.compiler.mixed.sweep import PARAMETERS_PER_CHANNEL, ChannelBlock, ChannelSweep
from inspan.quantum.compiler.rotations import OVERLAPS_PER_RUN, Rotations
from inspan.quantum.compiler.sweep import PairBlock, Sweep
from inspan.quantum.ir.channels import (
    PAULI_ERROR,
    pauli_errors,
    transfer_derivatives,
    transfer_matrices,
)
from inspan.quantum.ir.circuit import Gate
from inspan.quantum.ir.gf2 import ONE, Span, set_bits

_MAX_OPEN_RUNS = 64


class ChannelRun(NamedTuple):
    """Channels on the same pairs of entries, whose matrices multiply."""

    block: ChannelBlock
    gates: tuple[Gate, ...]

    @classmethod
    def of(cls, gate: Gate, frame: Frame) -> "ChannelRun":
        """`gate` has its row wires, and then its column wires."""
        word = gate.word if gate.name == PAULI_ERROR else "Y"
        letters = list(zip(2 * word, gate.wires, strict=True))
        flipped = [wire for letter, wire in letters if letter in "XY"]
        signed = [wire for letter, wire in letters if letter in "YZ"]
        # A word that flips or signs nothing has the same matrices for any pairs, or any parity.
        flipped, signed = flipped or signed, signed or flipped
        controls = (frame.read([wire], value) for wire, value in gate.controls)
        masks = frame.read(flipped[:1]), frame.read(signed), *controls
        return cls(ChannelBlock(frame.flip(flipped), masks, bool(pauli_errors(gate))), (gate,))

    @property
    def trainable(self) -> bool:
        return any(gate.trainable for gate in self.gates)

    def stored(self, layout: Frame) -> "ChannelRun":
        """As a shard sees it, where `layout` maps the bits of the unsharded index."""
        masks = (layout.read(set_bits(mask & ~ONE)) ^ mask & ONE for mask in self.block.masks)
        flip, local = layout.flip(set_bits(self.block.flip)), tuple(map(layout.local_mask, masks))
        return self._replace(block=self.block._replace(flip=flip, masks=local))


class Slope(NamedTuple):
    """Matrices [batch, parity, 2, 2] change by the first plus infinity times the second."""

    row: int  # of the angles
    finite: np.ndarray
    infinite: np.ndarray


@dataclass(frozen=True, eq=False)
class ChannelStep:
    """Its trainable runs commute with all those after them."""

    runs: Sequence[ChannelRun]
    bits: int

    @property
    def trainable(self) -> bool:
        return any(run.trainable for run in self.runs)

    @cached_property
    def sweep(self) -> ChannelSweep:
        return ChannelSweep(
            tuple(
                run.block._replace(parameter=PARAMETERS_PER_CHANNEL * number)
                for number, run in enumerate(self.runs)
            )
        )

    @cached_property
    def reverse(self) -> ChannelSweep:
        return ChannelSweep(self.sweep.blocks[::-1])

    @cached_property
    def probe(self) -> Sweep:
        """For overlaps: a pair block for each parity of each trainable run, all with one matrix."""
        blocks: list[PairBlock] = []
        for run in self.runs:
            order, sector, *conditions = run.block.masks
            for odd in (0, 1) if run.trainable else ():
                masks, at = (order, sector ^ odd * ONE, *conditions), OVERLAPS_PER_RUN * len(blocks)
                blocks.append(PairBlock(run.block.flip, masks, True, 0, at))
        return Sweep(self.bits, tuple(blocks), Rotations.of([()] * len(blocks)))

    @cached_property
    def rows(self) -> np.ndarray:
        """The angles that it reads."""
        return np.unique([row for run in self.runs for gate in run.gates for row in gate.inputs])

    def matrices(self, strengths: np.ndarray) -> np.ndarray:
        """From its `rows` [row, batch] to [batch, run, parity, 2, 2]."""
        products = np.tile(np.eye(2), (strengths.shape[1], len(self.runs), 2, 1, 1))
        for kind, runs, rows in self._kinds:
            products[:, runs] = transfer_matrices(kind, strengths[rows].mT) @ products[:, runs]
        return products

    def slopes(self, number: int, strengths: np.ndarray) -> Iterator[Slope]:
        """The derivatives of a run's matrices by its trainable strengths."""
        gates = self.runs[number].gates
        own = [strengths[np.searchsorted(self.rows, gate.inputs)] for gate in gates]
        factors = list(map(transfer_matrices, gates, own))[::-1]
        for depth, gate in enumerate(gates):
            slopes = transfer_derivatives(gate, own[depth]) if gate.trainable else ()
            for row, slope in zip(gate.inputs, slopes, strict=False):
                signs, at = np.sign(slope) * np.isinf(slope), len(gates) - 1 - depth
                parts = np.stack([np.where(signs, 0, slope), signs])
                yield Slope(row, *reduce(np.matmul, [*factors[:at], parts, *factors[at + 1 :]]))

    @cached_property
    def _kinds(self) -> list[tuple[Gate, list[int], np.ndarray]]:
        """Like channels at the same depth of their runs: one of them, the runs, and their rows."""
        groups = defaultdict(list)
        for number, run in enumerate(self.runs):
            for depth, gate in enumerate(run.gates):
                groups[depth, gate.name, gate.word, gate.conditional].append((number, gate))
        kinds = []
        for key in sorted(groups):
            runs, gates = zip(*groups[key], strict=True)
            rows = np.searchsorted(self.rows, np.transpose([gate.inputs for gate in gates]))
            kinds.append((gates[0], list(runs), rows))
        return kinds


def fuse(runs: list[ChannelRun], new: ChannelRun) -> None:
    """Appends a channel, or joins it to a run on the same pairs if it commutes with those after."""
    for at in reversed(range(len(runs))[-_MAX_OPEN_RUNS:]):
        block, gates = runs[at]
        is_alike = (block.flip, block.masks) == (new.block.flip, new.block.masks)
        if is_alike and len(gates) < MAX_RUN_LENGTH:
            runs[at] = ChannelRun(new.block if block.is_symmetric else block, gates + new.gates)
            return
        if not block.commutes_with(new.block):
            break
    runs.append(new)


def step_groups(runs: Iterable[ChannelRun], most_flips: int) -> Iterator[list[ChannelRun]]:
    """The runs of each step. Their flips span at most so many dimensions, and so can be local."""
    group, span, trained = list[ChannelRun](), Span(), list[ChannelBlock]()
    for run in runs:
        is_full = len(span) == most_flips and run.block.flip not in span
        if (
            is_full
            or len(trained) == _MAX_OPEN_RUNS
            or not all(map(run.block.commutes_with, trained))
        ):
            yield group
            group, span, trained = [], Span(), []
        trained += [run.block] * run.trainable
        group.append(run)
        span.add(run.block.flip)
    if group:
        yield group
