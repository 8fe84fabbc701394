"""Named channels as sweeps, whose blocks are real and not unitary.

A channel pairs the entries that differ in a wire's row and column bits together. It has one block
for each parity of those bits. Both have a condition, and kernels multiply by such a block as it is.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from inspan.core.lazy import cached_property
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.fusion import commute
from inspan.quantum.compiler.rotations import PARAMETERS_PER_PAIR, Rotations
from inspan.quantum.compiler.sweep import PairBlock, Sweep
from inspan.quantum.ir.channels import PAULI_ERROR, pauli_errors, transfer_matrices
from inspan.quantum.ir.circuit import Gate
from inspan.quantum.ir.gf2 import ONE, Span, set_bits

_MAX_OPEN_RUNS = 64


@dataclass
class ChannelRun:
    """Channels on the same pairs of entries, whose matrices multiply."""

    flip: int
    masks: tuple[int, ...]  # the order of a pair, its parity, and then any controls
    gates: list[Gate] = field(default_factory=list)

    @classmethod
    def of(cls, gate: Gate, frame: Frame) -> "ChannelRun":
        """`gate` has its row wires, and then its column wires."""
        word = gate.word if gate.name == PAULI_ERROR else "Y"
        letters = list(zip(2 * word, gate.wires, strict=True))
        flipped = [wire for letter, wire in letters if letter in "XY"]
        signed = [wire for letter, wire in letters if letter in "YZ"]
        # A word that flips or signs nothing has the same matrices for any pairs, or any parity.
        order, parity = frame.read((flipped or signed)[:1]), frame.read(signed or flipped)
        controls = (frame.read([wire], value) for wire, value in gate.controls)
        return cls(frame.flip(flipped or signed), (order, parity, *controls), [gate])

    @property
    def trainable(self) -> bool:
        return self.gates[0].trainable

    @property
    def reads(self) -> tuple[int, ...]:
        """A mixture of Pauli words treats the two entries of a pair alike."""
        return self.masks[all(map(pauli_errors, self.gates)) :]

    def stored(self, layout: Frame) -> "ChannelRun":
        """As a shard sees it, where `layout` maps the bits of the unsharded index."""
        masks = (layout.read(set_bits(mask & ~ONE)) ^ mask & ONE for mask in self.masks)
        flip = layout.flip(set_bits(self.flip))
        return ChannelRun(flip, tuple(map(layout.local_mask, masks)), self.gates)


@dataclass(frozen=True, eq=False)
class ChannelStep:
    """Fixed channels, or one that is trainable. The adjoint pass never inverts them."""

    runs: Sequence[ChannelRun]  # as the shard stores them
    bits: int

    @property
    def trainable(self) -> bool:
        return self.runs[0].trainable

    @cached_property
    def sweep(self) -> Sweep:
        blocks: list[PairBlock] = []
        for run in self.runs:
            order, parity, *controls = run.masks
            for condition in (parity, parity ^ ONE):
                at = PARAMETERS_PER_PAIR * len(blocks)
                blocks.append(PairBlock(run.flip, (order, condition, *controls), False, at, 0))
        return Sweep(self.bits, tuple(blocks), Rotations.of())

    @cached_property
    def reverse(self) -> Sweep:
        return replace(self.sweep, blocks=self.sweep.blocks[::-1])

    @cached_property
    def rows(self) -> np.ndarray:
        """The angles that it reads."""
        return np.unique([row for run in self.runs for gate in run.gates for row in gate.inputs])

    def matrices(self, strengths: np.ndarray) -> np.ndarray:
        """From its `rows` [row, batch] to [run, batch, parity, 2, 2]."""
        products = np.tile(np.eye(2), (len(self.runs), strengths.shape[1], 2, 1, 1))
        for kind, runs, rows in self._kinds:
            products[runs] = transfer_matrices(kind, strengths[rows]) @ products[runs]
        return products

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


def channel_parameters(matrices: np.ndarray) -> np.ndarray:
    """From [run, batch, parity, 2, 2] to a sweep's [batch, parameter]."""
    entries = np.ascontiguousarray(matrices.swapaxes(0, 1), complex)
    return entries.reshape(len(entries), -1).view(float)


def fuse(runs: list[ChannelRun], new: ChannelRun) -> None:
    """Appends a channel, or joins it to a run on the same pairs if it commutes with those after."""
    for run in reversed(runs[-_MAX_OPEN_RUNS:]) if not new.trainable else ():
        if (run.flip, run.masks) == (new.flip, new.masks) and not run.trainable:
            return run.gates.extend(new.gates)
        if not commute(new.flip, new.reads, run.flip, run.reads):
            break
    return runs.append(new)


def step_groups(runs: Iterable[ChannelRun], most_flips: int) -> Iterator[list[ChannelRun]]:
    """The runs of each step. Their flips span at most so many dimensions, and so can be local."""
    group, span = list[ChannelRun](), Span()
    for run in runs:
        is_full = len(span) == most_flips and run.flip not in span
        if group and (is_full or run.trainable or group[0].trainable):
            yield group
            group, span = [], Span()
        group.append(run)
        span.add(run.flip)
    if group:
        yield group
