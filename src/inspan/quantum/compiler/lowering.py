"""Lowering a circuit to a program: a product state, then sweeps and other steps."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from inspan.core.forks import ProcessLock
from inspan.core.lazy import cached_property
from inspan.quantum.compiler.exchanges import most_local_flips
from inspan.quantum.compiler.frame import UNSHARDED, Frame, MovingFrame, Shard, is_linear
from inspan.quantum.compiler.fusion import MAX_RUN_LENGTH, Fuser
from inspan.quantum.compiler.mixed import rewriting
from inspan.quantum.compiler.mixed.channels import ChannelRun, ChannelStep, fuse, step_groups
from inspan.quantum.compiler.mixed.trailing import NO_CHANNELS, TrailingChannels
from inspan.quantum.compiler.rotations import AxisRotation, Rotations
from inspan.quantum.compiler.routing import Router
from inspan.quantum.compiler.sparse import SparseMap
from inspan.quantum.compiler.steps import (
    DenseStep,
    DrawStep,
    EvolutionStep,
    InitialState,
    IrreversibleStep,
    JumpStep,
    MeasureStep,
    PostselectStep,
    ReflectionStep,
    Step,
    SuperoperatorStep,
    is_trainable,
    sweeps_in,
)
from inspan.quantum.ir.channels import NAMED_CHANNELS
from inspan.quantum.ir.circuit import (
    DRAW,
    EVOLVE,
    JUMP,
    KRAUS,
    MATRIX,
    MEASURE,
    POSTSELECT,
    PREPARE_DENSITY,
    Circuit,
    Gate,
    Job,
)
from inspan.quantum.ir.composites import FOURIER, GROVER, expand, mark_bonds, with_a_wire
from inspan.quantum.ir.gates import Rotation, rotations_of
from inspan.quantum.ir.gf2 import ONE, set_bits
from inspan.quantum.ir.measurements import Wires, flipped_wires

# The adjoint pass stops at the first trainable step. So a prefix of at least this many fixed blocks
# gets a sweep of its own, which need not be undone.
_MIN_FIXED_BLOCKS = 8
# A narrower Grover operator is cheaper as gates, which share their passes with others.
MIN_REFLECTED_WIRES = 6
_MAX_CONDITIONAL_BLOCKS = 16
# These gates are no rotations, so each is a step of its own.
OWN_STEPS = frozenset({MATRIX, EVOLVE, POSTSELECT, MEASURE, JUMP, DRAW, KRAUS, PREPARE_DENSITY})


@dataclass(frozen=True)
class Program:
    initial: InitialState
    steps: tuple[Step, ...]
    frame: Frame  # after the last step
    first_trainable: int  # the earliest step that a gradient must undo
    angle_count: int
    # The programs of two density matrices, if their product is the initial one. The upper is first.
    halves: tuple["Program", ...] = ()
    trailing: TrailingChannels = NO_CHANNELS  # which the readout accounts for

    @property
    def trainable(self) -> bool:
        return self.initial.trainable or self.first_trainable < len(self.steps)

    @cached_property
    def restored(self) -> list[int]:
        """The steps that cannot be undone, and before which the adjoint pass needs the state."""
        positions, is_needed = [], False
        for position, step in enumerate(self.steps[self.first_trainable :], self.first_trainable):
            is_needed |= is_trainable(step) or isinstance(step, PostselectStep)
            if is_needed and isinstance(step, IrreversibleStep):
                positions.append(position)
                is_needed = False
        return positions

    @cached_property
    def undone_rotations(self) -> Rotations:
        """Those that the adjoint pass goes through, in the order in which they act."""
        sweeps = [each for step in self.steps[self.first_trainable :] for each in sweeps_in(step)]
        parts = [self.initial.rotations] if self.initial.trainable else []
        return Rotations.joined(parts + [sweep.rotations for sweep in sweeps])

    @cached_property
    def angle_sums(self) -> SparseMap:
        """From the derivatives by the θ of those rotations to the derivatives by the angles."""
        return self.undone_rotations.thetas.transposed(self.angle_count)


# By the arguments of `lower`, the latest program and the wires that it expects observables to flip.
_Programs = dict[tuple[Shard, bool], tuple[list[int], Program]]
_programs: WeakKeyDictionary[Circuit, _Programs] = WeakKeyDictionary()
_lowering = ProcessLock()


def program_of(job: Job, shard: Shard = UNSHARDED) -> Program:
    """The programs of a state's shards have the same kinds of step, in the same order."""
    mixed = job.circuit.mixed  # A density matrix's readout needs no wire to be local.
    flipped = flipped_wires(job.measurements) if shard.bits and not mixed else []
    key = shard, (for_words := mixed and job.only_words)
    with _lowering():
        programs = _programs.setdefault(job.circuit, {})
        if key not in programs or programs[key][0] != flipped:
            programs[key] = flipped, lower(job.circuit, shard, flipped, for_words)
        return programs[key][1]


def lower(
    circuit: Circuit, shard: Shard = UNSHARDED, flipped: Sequence[int] = (), for_words: bool = False
) -> Program:
    """`flipped` lists the wires, as bit sets, that observables flip. Those end up local.

    `for_words` is whether just Pauli words will be measured.
    """
    if not circuit.mixed:
        return _Lowering(circuit, shard).finish(flipped)
    gates, wire_count = rewriting.without_global_phases(circuit.gates), circuit.wire_count
    gates, trailing = rewriting.split_trailing(gates) if for_words else (gates, ())
    may_halve = rewriting.has_halves(wire_count, shard.bits)
    cut = rewriting.best_cut(gates, wire_count) if may_halve else None
    gates = rewriting.layered(cut.rest if cut else gates, wire_count)
    doubled = Circuit(
        2 * wire_count, circuit.angle_count, tuple(rewriting.doubled(gates, wire_count))
    )
    program = _MixedLowering(doubled, shard, cut).finish(())
    return replace(program, trailing=TrailingChannels(trailing))


def moved_wires(gate: Gate) -> Wires:
    """The wires that must be local to a shard, for a gate that is a step of its own."""
    if gate.name == EVOLVE:
        return ()
    return tuple(wire for wire, _ in gate.controls) if gate.name == POSTSELECT else gate.wires


class _Lowering:
    _mixed = False

    def __init__(self, circuit: Circuit, shard: Shard) -> None:
        gates = mark_bonds(circuit.gates)
        self._bits, self._angle_count = circuit.wire_count, circuit.angle_count
        self._prepared: Gate | None = None
        # Until a wire meets another, its gates only change its factor of the initial product state.
        self._initial: dict[int, list[AxisRotation]] = {}
        self._frame, self._initial_trainable = self._begin(gates)
        self._unentangled = set(self._initial)
        self._router = Router(self._bits, shard, may_reorder=len(self._initial) == self._bits)
        self._fuser = Fuser()
        self._is_conditional = False  # whether the open sweep has a conditional gate
        self._steps: list[Step] = []
        self._counts: Counter[str] = Counter()
        self._seen_trainable = self._initial_trainable
        for gate in gates:
            self._add(with_a_wire(gate))

    def finish(self, flipped: Sequence[int]) -> Program:
        preferred = [self._frame.flip(set_bits(wires)) for wires in flipped]
        self._steps += self._router.steps(self._fuser.runs, preferred=preferred)
        # These are ordered by their bits in the index. The prepared wires come above them.
        factors = [*self._initial.values()][::-1]
        runs = [factors[bit] for bit in self._router.initial_order[: len(factors)]][::-1]
        initial = InitialState(
            self._prepared,
            Rotations.of(runs),
            self._initial_trainable,
            self._router.layout.shard,
            self._mixed,
        )
        trainable = [index for index, step in enumerate(self._steps) if is_trainable(step)]
        first = 0 if initial.trainable else min(trainable, default=len(self._steps))
        frame = self._router.stored(self._frame)
        return Program(initial, tuple(self._steps), frame, first, self._angle_count)

    def _begin(self, gates: list[Gate]) -> tuple[MovingFrame, bool]:
        """Takes any preparation from `gates`. Returns the first frame, and whether it trains."""
        if gates and gates[0].name in rewriting.PREPARATIONS:
            self._prepared = gates.pop(0)
        prepared = self._prepared.wires if self._prepared else ()
        self._initial = {wire: [] for wire in self._stored_order() if wire not in prepared}
        lowest_first = [*prepared, *self._initial][::-1]
        frame = MovingFrame([lowest_first.index(wire) for wire in range(self._bits)])
        return frame, bool(self._prepared and self._prepared.trainable)

    def _stored_order(self) -> Sequence[int]:
        return range(self._bits)

    def _add(self, gate: Gate) -> None:
        if gate.name in (FOURIER, GROVER):
            return self._add_composite(gate)
        if self._joins_initial(gate):
            self._initial[gate.wires[0]] += [factor for _, factor in _factors(gate)]
            self._initial_trainable |= gate.trainable
        else:
            self._unentangled.difference_update(gate.wires, (wire for wire, _ in gate.controls))
            if (
                gate.trainable
                and not self._seen_trainable
                and len(self._fuser) >= _MIN_FIXED_BLOCKS
            ):
                self._close_sweep()
            self._add_to_steps(gate)
        self._seen_trainable |= gate.trainable
        return None

    def _add_composite(self, gate: Gate) -> None:
        plain = gate.name == GROVER and not (gate.controls or gate.conditional)
        may_reflect = plain and len(gate.wires) >= MIN_REFLECTED_WIRES
        if may_reflect and self._router.is_sharded:
            self._close_sweep()  # Routing it decides where the wires are stored.
        if may_reflect and (
            step := ReflectionStep.of(self._router.stored(self._frame), gate.wires)
        ):
            self._unentangled.difference_update(gate.wires)
            self._close_sweep()
            self._steps.append(step)
        else:
            for part in expand(gate):
                self._add(part)

    def _joins_initial(self, gate: Gate) -> bool:
        return (
            len(gate.wires) == 1
            and not gate.controls
            and not gate.conditional
            and gate.name not in OWN_STEPS
            and gate.wires[0] in self._unentangled
            and len(self._initial[gate.wires[0]]) < MAX_RUN_LENGTH
        )

    def _add_to_steps(self, gate: Gate) -> None:
        frame = self._frame
        match gate.name, gate.controls:
            case name, _ if name in OWN_STEPS:
                self._close_sweep([frame.flips[wire] for wire in moved_wires(gate)])
                self._steps.append(self._step_of(gate))
                self._counts[name] += 1
            case _ if gate.conditional:
                self._add_rotations(gate)
            case "PauliX", ():
                frame.x(*gate.wires)
            case "PauliX", ((control, value),):
                frame.cnot(control, value, *gate.wires)
            case "SWAP", ():
                frame.swap(*gate.wires)
            case _:
                self._add_rotations(gate)

    def _step_of(self, gate: Gate) -> Step:
        frame = self._router.stored(self._frame)
        if gate.name == MATRIX:
            return DenseStep(gate, frame)
        if gate.name in (KRAUS, PREPARE_DENSITY):
            return SuperoperatorStep(gate, frame)
        if gate.name == EVOLVE:
            return EvolutionStep(gate, frame)
        if gate.name == POSTSELECT:
            return PostselectStep.of(frame, gate, self._mixed)
        if gate.name == MEASURE:
            return MeasureStep.of(frame, gate, self._counts[MEASURE])
        if gate.name == JUMP:
            return JumpStep.of(frame, gate, self._counts[JUMP])
        self._unentangled.clear()
        return DrawStep(self._counts[DRAW], self._frame.snapshot(), self._router.layout, frame)

    def _add_rotations(self, gate: Gate) -> None:
        # A conditional gate makes a whole sweep's parameters differ by branch, so such sweeps are
        # kept short.
        if (gate.conditional or self._is_conditional) and len(
            self._fuser
        ) >= _MAX_CONDITIONAL_BLOCKS:
            self._close_sweep()
        self._is_conditional |= gate.conditional
        frame, wire_at = self._frame, gate.wires.__getitem__
        controls = [frame.read([wire], value) for wire, value in gate.controls]
        for rotation, factor in _factors(gate):
            conditions = [frame.read(map(wire_at, wires), value) for wires, value in rotation.when]
            masks = (frame.read(map(wire_at, rotation.select)), *sorted(controls + conditions))
            flip = frame.flip(map(wire_at, rotation.flip))
            ancilla = 0 if rotation.ancilla is None else frame.flips[wire_at(rotation.ancilla)]
            # The tangents of a gate's own angles need no gradient.
            trainable = gate.trainable and not (gate.coupled and ancilla)
            self._fuser.add(flip, masks, factor, trainable, ancilla)

    def _close_sweep(self, next_flips: Sequence[int] = ()) -> None:
        self._steps += self._router.steps(self._fuser.runs, next_flips)
        if len(self._fuser):
            self._fuser, self._is_conditional = Fuser(), False


class _MixedLowering(_Lowering):
    """For a circuit from `rewriting.doubled`. Channels gather behind the open sweep."""

    _mixed = True

    def __init__(self, doubled: Circuit, shard: Shard, cut: rewriting.Cut | None) -> None:
        self._cut, self._channels = cut, list[ChannelRun]()
        self._halves = tuple(map(lower, cut.circuits(doubled.angle_count))) if cut else ()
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


def _factors(gate: Gate) -> Iterator[tuple[Rotation, AxisRotation]]:
    for rotation in rotations_of(gate):
        angle = None if rotation.angle is None else gate.inputs[rotation.angle]
        yield rotation, AxisRotation(rotation.axis, rotation.scale, angle)
