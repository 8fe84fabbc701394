"""Building the program of a density matrix, which is a state on twice as many wires."""

from collections.abc import Sequence
from dataclasses import replace

from inspan.quantum.compiler.builder import ProgramBuilder
from inspan.quantum.compiler.exchanges import most_local_flips
from inspan.quantum.compiler.frame import UNSHARDED, MovingFrame, Shard, is_linear
from inspan.quantum.compiler.mixed import rewriting
from inspan.quantum.compiler.mixed.channels import ChannelRun, ChannelStep, fuse, step_groups
from inspan.quantum.compiler.mixed.trailing import TrailingChannels
from inspan.quantum.compiler.program import Program
from inspan.quantum.compiler.rotations import Rotations
from inspan.quantum.ir.channels import NAMED_CHANNELS
from inspan.quantum.ir.circuit import Circuit, Gate
from inspan.quantum.ir.gf2 import ONE


def lower_mixed(circuit: Circuit, shard: Shard = UNSHARDED, for_words: bool = False) -> Program:
    gates, wire_count = rewriting.without_global_phases(circuit.gates), circuit.wire_count
    gates, trailing = rewriting.split_trailing(gates) if for_words else (gates, ())
    may_halve = rewriting.has_halves(wire_count, shard.bits)
    cut = rewriting.best_cut(gates, wire_count) if may_halve else None
    gates = rewriting.layered(cut.rest if cut else gates, wire_count)
    doubled = Circuit(
        2 * wire_count, circuit.angle_count, tuple(rewriting.doubled(gates, wire_count))
    )
    program = _MixedBuilder(doubled, shard, cut).finish(())
    return replace(program, trailing=TrailingChannels(trailing))


class _MixedBuilder(ProgramBuilder):
    """For a circuit from `rewriting.doubled`. Channels gather behind the open sweep."""

    _mixed = True

    def __init__(self, doubled: Circuit, shard: Shard, cut: rewriting.Cut | None) -> None:
        self._cut, self._channels = cut, list[ChannelRun]()
        self._halves = tuple(map(lower_mixed, cut.circuits(doubled.angle_count))) if cut else ()
        super().__init__(doubled, shard)

    def finish(self, flipped: Sequence[int]) -> Program:
        self._close_channels()
        program = super().finish(flipped)
        if not self._halves:
            return program
        rotations = Rotations.joined([half.undone_rotations for half in self._halves])
        initial = replace(program.initial, rotations=rotations)
        return replace(program, initial=initial, halves=self._halves)

    def _begin(self, gates: list[Gate]) -> tuple[MovingFrame, bool]:
        if not self._cut:
            return super()._begin(gates)
        frame, shift = MovingFrame(range(self._bits)), self._bits
        for wires, half in zip(self._cut.wires, self._halves, strict=True):
            shift -= 2 * len(wires)
            both = *wires, *(wire + self._bits // 2 for wire in wires)
            for wire, flip, read in zip(both, half.frame.flips, half.frame.reads, strict=True):
                frame.flips[wire], frame.reads[wire] = (
                    flip << shift,
                    (read & ~ONE) << shift | read & ONE,
                )
        return frame, any(half.trainable for half in self._halves)

    def _stored_order(self) -> Sequence[int]:
        """A wire's row and column bits are neighbours, so that a tile's lowest bits hold both."""
        return sorted(range(self._bits), key=lambda wire: wire % (self._bits // 2))

    def _add(self, gate: Gate) -> None:
        if gate.name not in NAMED_CHANNELS:
            if not (is_linear(gate) or self._joins_initial(gate)):
                self._close_channels()
            super()._add(gate)
        elif set(gate.word) != {"I"}:
            self._unentangled.difference_update(gate.wires, (wire for wire, _ in gate.controls))
            self._seen_trainable |= gate.trainable
            fuse(self._channels, ChannelRun.of(gate, self._frame))

    def _close_channels(self) -> None:
        most_flips = most_local_flips(self._bits, self._router.layout.shard.bits)
        for runs in step_groups(self._channels, most_flips):
            self._close_sweep([run.block.flip for run in runs])
            layout = self._router.layout
            self._steps.append(ChannelStep([run.stored(layout) for run in runs], layout.local_bits))
        self._channels = []
