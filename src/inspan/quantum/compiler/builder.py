"""Building a program from a circuit's gates, one after another."""

from collections import Counter
from collections.abc import Iterator, Sequence

from inspan.quantum.compiler.frame import MovingFrame, Shard
from inspan.quantum.compiler.fusion import MAX_RUN_LENGTH, Fuser
from inspan.quantum.compiler.mixed import rewriting
from inspan.quantum.compiler.program import Program
from inspan.quantum.compiler.rotations import AxisRotation, Rotations
from inspan.quantum.compiler.routing import Router
from inspan.quantum.compiler.steps import (
    DenseStep,
    DrawStep,
    EvolutionStep,
    InitialState,
    JumpStep,
    MeasureStep,
    PostselectStep,
    ReflectionStep,
    Step,
    SuperoperatorStep,
    is_trainable,
)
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
)
from inspan.quantum.ir.composites import FOURIER, GROVER, expand, mark_bonds, with_a_wire
from inspan.quantum.ir.gates import Rotation, rotations_of
from inspan.quantum.ir.gf2 import set_bits
from inspan.quantum.ir.measurements import Wires

# The adjoint pass stops at the first trainable step. So a prefix of at least this many fixed blocks
# gets a sweep of its own, which need not be undone.
_MIN_FIXED_BLOCKS = 8
# A narrower Grover operator is cheaper as gates, which share their passes with others.
MIN_REFLECTED_WIRES = 6
_MAX_CONDITIONAL_BLOCKS = 16
# These gates are no rotations, so each is a step of its own.
OWN_STEPS = frozenset({MATRIX, EVOLVE, POSTSELECT, MEASURE, JUMP, DRAW, KRAUS, PREPARE_DENSITY})


def moved_wires(gate: Gate) -> Wires:
    """The wires that must be local to a shard, for a gate that is a step of its own."""
    if gate.name == EVOLVE:
        return ()
    return tuple(wire for wire, _ in gate.controls) if gate.name == POSTSELECT else gate.wires


class ProgramBuilder:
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


def _factors(gate: Gate) -> Iterator[tuple[Rotation, AxisRotation]]:
    for rotation in rotations_of(gate):
        angle = None if rotation.angle is None else gate.inputs[rotation.angle]
        yield rotation, AxisRotation(rotation.axis, rotation.scale, angle)
