"""The parts of a program other than sweeps, as plain data. `statevector/` runs them."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from inspan.quantum.compiler.frame import Frame, Shard
from inspan.quantum.compiler.mixed.channels import ChannelStep
from inspan.quantum.compiler.paulis import PauliSum
from inspan.quantum.compiler.rotations import PARAMETERS_PER_PAIR, Rotations
from inspan.quantum.compiler.sweep import PairBlock, Sweep
from inspan.quantum.ir.circuit import Gate
from inspan.quantum.ir.gf2 import Span
from inspan.quantum.ir.measurements import Wires

_MAX_AXES = 16  # Some devices allow a tensor no more axes than this.


@dataclass(frozen=True)
class InitialState:
    """A product state. Most circuits begin with a layer of one-qubit gates, which go into it."""

    prepared: Gate | None  # given amplitudes, on the top bits
    rotations: Rotations  # a run for each other wire, from the top bit down
    trainable: bool
    shard: Shard
    mixed: bool = False


@dataclass(frozen=True)
class DenseStep:
    """A matrix that is wide, trainable or not unitary."""

    gate: Gate
    frame: Frame


@dataclass(frozen=True)
class SuperoperatorStep:
    """A map of a density matrix that is given by an array: Kraus operators, or a new state."""

    gate: Gate
    frame: Frame

    @property
    def trainable(self) -> bool:
        return self.gate.trainable


@dataclass(frozen=True)
class EvolutionStep:
    """Time evolution. On a shard it makes its own exchanges, and undoes them."""

    gate: Gate
    frame: Frame


@dataclass(frozen=True)
class ReflectionStep:
    """Reflects amplitudes about their mean over some bits of the index: Grover's operator."""

    bits: int
    spans_shards: bool  # whether the mean is also taken over the shards

    @classmethod
    def of(cls, frame: Frame, wires: Wires) -> "ReflectionStep | None":
        """None if CNOTs have mixed these wires with others, or they are too scattered."""
        basis = Span(frame.flips[wire] for wire in wires).basis
        if any(vector.bit_count() > 1 for vector in basis):
            return None
        local = list(filter(frame.is_local, basis))
        if not local or len(basis) - len(local) not in (0, frame.shard.bits):
            return None
        step = cls(sum(local), len(local) < len(basis))
        return step if len(step.axes()[0]) <= _MAX_AXES else None

    def axes(self) -> tuple[list[int], list[int]]:
        """A shape in which to view any number of states, and the axes to average."""
        runs = [(digit, len(list(run))) for digit, run in groupby(f"{self.bits:b}")]
        averaged = [axis for axis, (digit, _) in enumerate(runs, 1) if digit == "1"]
        return [-1, *(1 << length for _, length in runs)], averaged


@dataclass(frozen=True)
class ExchangeStep:
    """An all-to-all between shards, which swaps the global bits with the top local bits."""

    local_bits: int
    slab_bits: int = 0  # Each slab is exchanged apart, so these bits of the index stay.


@dataclass(frozen=True)
class SlabSweep:
    """A sweep that stays within the slabs."""

    whole: Sweep
    slabs: tuple[Sweep, ...]  # the same, as each slab sees it


@dataclass(frozen=True)
class PipelinedStep:
    """An exchange between two sweeps that stay within the slabs, so that it overlaps with both."""

    local_bits: int
    slab_bits: int
    before: SlabSweep | None
    after: SlabSweep | None


@dataclass(frozen=True)
class PostselectStep:
    projector: Sweep  # a block for each wire
    values: tuple[int, ...]
    coupled: int  # how many top bits of the index are forward mode's ancillas
    mixed_frame: Frame | None  # if the state is a density matrix

    @classmethod
    def of(cls, frame: Frame, gate: Gate, mixed: bool) -> "PostselectStep":
        wires, values = zip(*gate.controls, strict=True)
        return cls(_one_block_each(frame, wires), values, gate.coupled, frame if mixed else None)


@dataclass(frozen=True)
class MeasureStep:
    number: int  # among the circuit's measurements
    wanted: int | None  # the postselected outcome, if there is one
    norm: PauliSum
    z: PauliSum
    projector: Sweep  # For a density matrix, it has a block for the row and one for the column.
    frame: Frame
    wire: int

    @classmethod
    def of(cls, frame: Frame, gate: Gate, number: int) -> "MeasureStep":
        norm, z = (_diagonal_word(frame, mask) for mask in (0, frame.read(gate.wires)))
        wanted = int(gate.word) if gate.word else None
        return cls(
            number, wanted, norm, z, _one_block_each(frame, gate.wires), frame, gate.wires[0]
        )


@dataclass(frozen=True)
class JumpStep:
    number: int  # among the circuit's jumps
    gate: Gate
    frame: Frame
    # For the first wire: a sweep for a diagonal operator, and one for the three factors of an SVD.
    diagonal: Sweep
    factored: Sweep

    @classmethod
    def of(cls, frame: Frame, gate: Gate, number: int) -> "JumpStep":
        return cls(
            number, gate, frame, *(_one_block_each(frame, gate.wires[:1] * n) for n in (1, 3))
        )


@dataclass(frozen=True)
class DrawStep:
    number: int  # among the circuit's draws
    frame: Frame  # as if the state were whole
    layout: Frame  # where each bit of that frame's index is stored
    stored: Frame  # the two in one


UnitaryStep = Sweep | DenseStep | EvolutionStep | ReflectionStep | ExchangeStep | PipelinedStep
StochasticStep = PostselectStep | MeasureStep | JumpStep | DrawStep
IrreversibleStep = ChannelStep | SuperoperatorStep
Step = UnitaryStep | StochasticStep | IrreversibleStep


def sweeps_in(step: Step) -> list[Sweep]:
    if isinstance(step, PipelinedStep):
        return [each.whole for each in (step.before, step.after) if each]
    return [step] if isinstance(step, Sweep) else []


def is_trainable(step: Step) -> bool:
    if isinstance(step, DenseStep | EvolutionStep):
        return step.gate.trainable
    if isinstance(step, IrreversibleStep):
        return step.trainable
    return any(sweep.trainable for sweep in sweeps_in(step))


def projector_parameters(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The parameters of a projector onto `values` [batch or 1, wire], times `scales`."""
    matrices = np.zeros((*values.shape, 2, 2), complex)
    matrices[..., 0, 0], matrices[..., 1, 1] = 1 - values, values
    matrices[:, 0] *= scales[:, None, None]
    return matrices.reshape(len(values), -1).view(float)


def _one_block_each(frame: Frame, wires: Wires) -> Sweep:
    """A sweep of one block for each wire, whose matrices come from the caller, not from angles."""
    blocks = (
        PairBlock(
            frame.flips[wire],
            (frame.local_mask(frame.reads[wire]),),
            False,
            PARAMETERS_PER_PAIR * index,
            0,
        )
        for index, wire in enumerate(wires)
    )
    return Sweep(frame.local_bits, tuple(blocks), Rotations.of())


def _diagonal_word(frame: Frame, mask: int) -> PauliSum:
    zero = np.zeros(1, np.int64)
    return PauliSum(frame.local_bits, zero, zero + frame.local_mask(mask), zero, zero, np.ones(1))
