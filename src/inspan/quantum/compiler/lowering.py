"""Lowering a circuit to a program: a product state, then sweeps and other steps."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from inspan.core.forks import ProcessLock
from inspan.quantum.compiler.frame import UNSHARDED, Frame, MovingFrame, Shard
from inspan.quantum.compiler.fusion import MAX_RUN_LENGTH, Fuser
from inspan.quantum.compiler.product_state import Opening
from inspan.quantum.compiler.rotations import Factor, Runs
from inspan.quantum.compiler.routing import Router
from inspan.quantum.compiler.steps import (
    DenseStep,
    DrawStep,
    MeasureStep,
    PostselectStep,
    ReflectionStep,
    Step,
    is_trainable,
)
from inspan.quantum.ir.circuit import DRAW, MATRIX, MEASURE, POSTSELECT, PREPARE, Circuit, Gate, Job
from inspan.quantum.ir.composites import FOURIER, GROVER, expand, mark_bonds, with_a_wire
from inspan.quantum.ir.gates import Turn, turns_of
from inspan.quantum.ir.gf2 import set_bits
from inspan.quantum.ir.measurements import Wires, flipped_wires

# Gradients stop at the first trainable step. Fewer fixed blocks than this do not repay a step.
_MIN_FIXED_BLOCKS = 8
# A narrower Grover operator is cheaper as gates, which share their passes with others.
MIN_REFLECTED_WIRES = 6
_MAX_SWITCHED_BLOCKS = 16
OWN_STEPS = frozenset({MATRIX, POSTSELECT, MEASURE, DRAW})


@dataclass(frozen=True)
class Program:
    opening: Opening
    steps: tuple[Step, ...]
    frame: Frame  # after the last step
    first_trainable: int  # the earliest step that a gradient must undo


# For each shard, the latest program and the wires that it expects observables to flip.
_programs: WeakKeyDictionary[Circuit, dict[Shard, tuple[list[int], Program]]] = WeakKeyDictionary()
_lowering = ProcessLock()


def program_of(job: Job, shard: Shard = UNSHARDED) -> Program:
    """The programs of a state's shards have the same kinds of step, in the same order."""
    flipped = flipped_wires(job.measurements) if shard.bits else []
    with _lowering():
        programs = _programs.setdefault(job.circuit, {})
        if shard not in programs or programs[shard][0] != flipped:
            programs[shard] = flipped, lower(job.circuit, shard, flipped)
        return programs[shard][1]


def lower(circuit: Circuit, shard: Shard = UNSHARDED, flipped: Sequence[int] = ()) -> Program:
    """`flipped` are sets of wires, as bits, whose flips are best left local."""
    return _Lowering(circuit, shard).finish(flipped)


def moved_wires(gate: Gate) -> Wires:
    """Of a gate that is a step of its own: those whose flips must not lead out of a shard."""
    return tuple(wire for wire, _ in gate.controls) if gate.name == POSTSELECT else gate.wires


class _Lowering:
    def __init__(self, circuit: Circuit, shard: Shard) -> None:
        gates = mark_bonds(circuit.gates)
        self._bits = circuit.wire_count
        self._prepared = gates.pop(0) if gates and gates[0].name == PREPARE else None
        prepared = self._prepared.wires if self._prepared else ()
        # Until a wire meets another, its gates only change its factor of the opening state.
        self._lone = {wire for wire in range(self._bits) if wire not in prepared}
        self._opening: dict[int, list[Factor]] = {wire: [] for wire in sorted(self._lone)}
        self._opening_trainable = bool(self._prepared and self._prepared.trainable)
        lowest_first = [*prepared, *self._opening][::-1]
        self._frame = MovingFrame([lowest_first.index(wire) for wire in range(self._bits)])
        self._router = Router(self._bits, shard, may_reorder=not self._prepared)
        self._fuser = Fuser()
        self._is_switched = False  # whether the open sweep has a switched gate
        self._steps: list[Step] = []
        self._counts: Counter[str] = Counter()
        self._seen_trainable = self._opening_trainable
        for gate in gates:
            self._add(with_a_wire(gate))

    def finish(self, flipped: Sequence[int]) -> Program:
        wishes = [self._frame.flip(set_bits(wires)) for wires in flipped]
        self._steps += self._router.steps(self._fuser.runs, wishes=wishes)
        factors = [*self._opening.values()][::-1]  # by their bits, which the prepared wires follow
        runs = Runs([factors[bit] for bit in self._router.opening_order[: len(factors)]][::-1])
        opening = Opening(self._prepared, runs, self._opening_trainable, self._router.layout.shard)
        trainable = [index for index, step in enumerate(self._steps) if is_trainable(step)]
        first = 0 if opening.trainable else min(trainable, default=len(self._steps))
        return Program(opening, tuple(self._steps), self._router.stored(self._frame), first)

    def _add(self, gate: Gate) -> None:
        if gate.name in (FOURIER, GROVER):
            return self._add_composite(gate)
        if self._joins_opening(gate):
            self._opening[gate.wires[0]] += [factor for _, factor in _factors(gate)]
            self._opening_trainable |= gate.trainable
        else:
            self._lone.difference_update(gate.wires, (wire for wire, _ in gate.controls))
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
        plain = gate.name == GROVER and not (gate.controls or gate.switched)
        may_reflect = plain and len(gate.wires) >= MIN_REFLECTED_WIRES
        if may_reflect and self._router.is_sharded:
            self._close_sweep()  # which decides where the wires are stored
        if may_reflect and (
            step := ReflectionStep.of(self._router.stored(self._frame), gate.wires)
        ):
            self._lone.difference_update(gate.wires)
            self._close_sweep()
            self._steps.append(step)
        else:
            for part in expand(gate):
                self._add(part)

    def _joins_opening(self, gate: Gate) -> bool:
        return (
            len(gate.wires) == 1
            and not gate.controls
            and not gate.switched
            and gate.name not in OWN_STEPS
            and gate.wires[0] in self._lone
            and len(self._opening[gate.wires[0]]) < MAX_RUN_LENGTH
        )

    def _add_to_steps(self, gate: Gate) -> None:
        frame = self._frame
        match gate.name, gate.controls:
            case name, _ if name in OWN_STEPS:
                self._close_sweep([frame.flips[wire] for wire in moved_wires(gate)])
                self._steps.append(self._step_of(gate))
                self._counts[name] += 1
            case _ if gate.switched:
                self._add_turns(gate)
            case "PauliX", ():
                frame.x(*gate.wires)
            case "PauliX", ((control, value),):
                frame.cnot(control, value, *gate.wires)
            case "SWAP", ():
                frame.swap(*gate.wires)
            case _:
                self._add_turns(gate)

    def _step_of(self, gate: Gate) -> Step:
        frame = self._router.stored(self._frame)
        if gate.name == MATRIX:
            return DenseStep(gate, frame)
        if gate.name == POSTSELECT:
            return PostselectStep.of(frame, gate)
        if gate.name == MEASURE:
            return MeasureStep.of(frame, gate, self._counts[MEASURE])
        self._lone.clear()
        return DrawStep(self._counts[DRAW], self._frame.snapshot(), self._router.layout)

    def _add_turns(self, gate: Gate) -> None:
        # One switched gate gives each branch its own numbers for a whole sweep.
        if (gate.switched or self._is_switched) and len(self._fuser) >= _MAX_SWITCHED_BLOCKS:
            self._close_sweep()
        self._is_switched |= gate.switched
        frame, wire_at = self._frame, gate.wires.__getitem__
        controls = [frame.read([wire], value) for wire, value in gate.controls]
        for turn, factor in _factors(gate):
            conditions = [frame.read(map(wire_at, wires), value) for wires, value in turn.when]
            masks = (frame.read(map(wire_at, turn.select)), *sorted(controls + conditions))
            self._fuser.add(frame.flip(map(wire_at, turn.flip)), masks, factor, gate.trainable)

    def _close_sweep(self, next_flips: Sequence[int] = ()) -> None:
        self._steps += self._router.steps(self._fuser.runs, next_flips)
        if len(self._fuser):
            self._fuser, self._is_switched = Fuser(), False


def _factors(gate: Gate) -> Iterator[tuple[Turn, Factor]]:
    for turn in turns_of(gate):
        angle = None if turn.angle is None else gate.inputs[turn.angle]
        yield turn, Factor(turn.axis, turn.scale, angle)
