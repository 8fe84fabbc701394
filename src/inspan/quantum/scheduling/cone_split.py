"""Splitting jobs into the light cones of their measurements, where that saves time.

Time is counted in the unit of one block on one amplitude, going forward.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import cache, partial, reduce
from heapq import heappop, heappush
from itertools import count, pairwise, product
from typing import NamedTuple

import numpy as np

from inspan.core.plan_cache import cached_plans
from inspan.quantum.compiler.frame import is_linear
from inspan.quantum.compiler.tiling import FLIPS_IN_A_PASS
from inspan.quantum.ir.circuit import Circuit, Gradients, Job
from inspan.quantum.ir.light_cones import Cone, Support, cut, has_cones, light_cones, support_of
from inspan.quantum.scheduling.merging import Results
from inspan.quantum.scheduling.partition import BACKWARD_COST

# The host's time for one more job: up to a millisecond, in which a GPU does far more than a CPU.
JOB_TIME_ON_CPU = 1 << 22
JOB_TIME_ON_GPU = 1 << 29
_MAX_SHARE = 0.75  # of the whole job's time, since the estimates are rough
_MAX_TRADED_SHARE = 0.97  # of the slowest member's time, for the same reason
_GATES_PER_JOB_TIME = 1 << 9  # So many gates double the host's time for a job.
_TRIP_COST = 4  # of a trip through memory: to write a state, measure it or contract it
# More measurements than this are bundled with their neighbours, since all pairs are compared.
_MAX_BUNDLES = 64


class Derivative(Enum):
    NONE = auto()
    VJP = auto()
    JACOBIAN = auto()

    def rows(self, measurements: int) -> int:
        return measurements if self is Derivative.JACOBIAN else int(self is Derivative.VJP)


class Part(NamedTuple):
    cone: Cone
    measurements: tuple[int, ...]

    def union(self, other: "Part") -> "Part":
        measurements = tuple(sorted(self.measurements + other.measurements))
        return Part(self.cone.union(other.cone), measurements)


class ConeSplit:
    """The jobs to run in place of some others, and the way back from their results."""

    def __init__(self, jobs: Sequence[Job], derivative: Derivative, job_time: int) -> None:
        self.jobs: list[Job] = []
        self._wholes = jobs
        self._parts = [parts_of(job, derivative, job_time) for job in jobs]
        self.is_cut = any(self._parts)
        for job, parts in zip(jobs, self._parts, strict=True):
            of_job = job.measurements.__getitem__
            self.jobs += [cut(job, cone, map(of_job, own)) for cone, own in parts] or [job]

    def cotangents(self, cotangents: Sequence[Results]) -> Sequence[Results]:
        if not self.is_cut:
            return cotangents
        return [
            shared
            for whole, parts in zip(cotangents, self._parts, strict=True)
            for shared in [[whole[at] for at in part.measurements] for part in parts] or [whole]
        ]

    def results(self, of_parts: Sequence[Results]) -> list[Results]:
        joined, remaining = [], iter(of_parts)
        for parts in self._parts:
            placed = {
                at: result
                for part in parts
                for at, result in zip(part.measurements, next(remaining), strict=True)
            }
            joined.append([placed[at] for at in range(len(placed))] if parts else next(remaining))
        return joined

    def gradients(self, of_parts: Sequence[Gradients], by_rows: bool) -> list[Gradients]:
        """The parts' rows go to those of their measurements, or else add up to one."""
        remaining = iter(of_parts)
        return [
            _joined(job, parts, remaining, by_rows) if parts else next(remaining)
            for job, parts in zip(self._wholes, self._parts, strict=True)
        ]


def parts_of(job: Job, derivative: Derivative, job_time: int) -> tuple[Part, ...]:
    """Groups of the job's measurements, each with its cone. There are none if it is best whole."""
    circuit, measurements = job.circuit, job.measurements
    model = _TimeModel(derivative, job.inputs.batch_size, job_time, circuit.mixed)
    most = model.on_device(circuit.wire_count, len(circuit), len(measurements))
    if most < 2 * job_time or not has_cones(job):
        return ()
    return _plan(circuit, _supports(job), len(measurements), model).parts


def parts_by_member(
    job: Job, derivative: Derivative, job_time: int, members: int
) -> list[list[Part]]:
    """As `parts_of`, in lists that take about as long as each other, for up to so many members.

    A member runs its shorter parts first, while the host prepares the longest.
    """
    if members == 1 or not has_cones(job):
        return [list(parts)] if (parts := parts_of(job, derivative, job_time)) else []
    model = _team_model(job, derivative, job_time)
    time_of = cache(partial(model.of_part, blocks=_block_gates(job.circuit)))
    single = _single_parts(job.circuit, _supports(job), len(job.measurements))
    lists = _Balance(single, time_of).lists(members)
    return [sorted(own, key=time_of) for own in lists if own]


def sweep_times(derivative: Derivative, job_time: int) -> Callable[[Job], int]:
    """Gives the time of a job's circuit and derivatives, as `parts_by_member` counts it."""
    blocks_of = cache(lambda circuit: _block_gates(circuit).bit_count())

    def time_of(job: Job) -> int:
        # Measurements count only where they are rows. Their own time is the caller's to add.
        measurements, circuit = derivative.rows(len(job.measurements)), job.circuit
        model = _team_model(job, derivative, job_time)
        return model.on_device(circuit.wire_count, blocks_of(circuit), measurements)

    return time_of


class _Balance(NamedTuple):
    """Divides the parts of single cones among members, so that the slowest ends soon."""

    single: Sequence[Part]
    time_of: Callable[[Part], int]

    def lists(self, members: int) -> list[list[Part]]:
        """The longest cone is placed first, and each goes wherever it would end soonest."""
        lists: list[list[Part]] = [[] for _ in range(members)]
        for part in sorted(self.single, key=self.time_of, reverse=True):
            offers = [self._with(own, [part]) for own in lists]
            member = offers.index(min(offers, key=self._load))
            lists[member] = offers[member]
        # That spreads the long cones out, though they would share the most work with each other.
        while trade := self._best_trade(lists):
            lists = [trade.get(member, own) for member, own in enumerate(lists)]
        return lists

    def _best_trade(self, lists: Sequence[list[Part]]) -> dict[int, list[Part]]:
        """New lists for the slowest member and another, if both then end clearly sooner than it."""
        slowest = lists.index(max(lists, key=self._load))
        best, limit = {}, _MAX_TRADED_SHARE * self._load(lists[slowest])
        own_ways = list(self._ways_to_give(lists[slowest]))
        for member, other in enumerate(lists):
            ways = [(other, []), *self._ways_to_give(other)] if member != slowest else []
            for (kept, given), (other_kept, taken) in product(own_ways, ways):
                if self._load(relieved := self._with(kept, taken)) < limit:
                    trade = {slowest: relieved, member: self._with(other_kept, given)}
                    if (load := max(map(self._load, trade.values()))) < limit:
                        best, limit = trade, load
        return best

    def _ways_to_give(self, own: list[Part]) -> Iterator[tuple[list[Part], list[Part]]]:
        """What is kept and what is given, which is a whole part or a single cone of one."""
        for at, part in enumerate(own):
            others = own[:at] + own[at + 1 :]
            yield others, [part]
            cones = [each for each in self.single if each.measurements[0] in part.measurements]
            for cone in cones if len(cones) > 1 else ():
                yield [*others, reduce(Part.union, (c for c in cones if c is not cone))], [cone]

    def _with(self, own: list[Part], parts: Sequence[Part]) -> list[Part]:
        """Each new part joins another or stays apart, whichever takes less time."""
        for part in parts:
            joined = ([*own[:at], o.union(part), *own[at + 1 :]] for at, o in enumerate(own))
            own = min([*joined, [*own, part]], key=self._load)
        return own

    def _load(self, own: Sequence[Part]) -> int:
        return sum(map(self.time_of, own))


class _TimeModel(NamedTuple):
    derivative: Derivative
    batch_size: int
    job_time: int
    mixed: bool
    blocks_in_a_pass: int = 1
    seed_trips: int = 0  # for each row, to read ψ and to write λ

    def on_device(self, wires: int, blocks: int, measurements: int) -> int:
        blocks += -blocks % self.blocks_in_a_pass
        rows = self.derivative.rows(measurements)
        forward = blocks + _TRIP_COST * (1 + (rows * self.seed_trips if rows else measurements))
        # The rows of a Jacobian share the undoing of ψ.
        backward = (blocks + _TRIP_COST) * (bool(rows) + (BACKWARD_COST - 1) * rows)
        return self.batch_size * (forward + backward) << (wires << self.mixed)

    def of_part(self, part: Part, blocks: int) -> int:
        """`blocks` is the bit set of the gates that take time on the device."""
        gates, wires = part.cone
        on_host = self.job_time + self.job_time * gates.bit_count() // _GATES_PER_JOB_TIME
        sizes = wires.bit_count(), (gates & blocks).bit_count(), len(part.measurements)
        return on_host + self.on_device(*sizes)


def _team_model(job: Job, derivative: Derivative, job_time: int) -> _TimeModel:
    """A balance needs finer times than a choice of cones does. On a GPU, memory decides them.

    There a pass takes nearly as long for one block as for all that fit, and so does seeding a row.
    """
    model = _TimeModel(derivative, job.inputs.batch_size, job_time, job.circuit.mixed)
    is_gpu = job_time >= JOB_TIME_ON_GPU
    return model._replace(blocks_in_a_pass=FLIPS_IN_A_PASS, seed_trips=2) if is_gpu else model


class _Plan(NamedTuple):
    parts: tuple[Part, ...]
    weight: int  # Its key keeps the circuit alive.


@cached_plans(1 << 19, lambda plan: plan.weight)
def _plan(
    circuit: Circuit, supports: tuple[Support, ...], measurements: int, model: _TimeModel
) -> _Plan:
    blocks = _block_gates(circuit)

    def time_of(part: Part) -> int:
        return model.of_part(part, blocks)

    parts = _merged(_single_parts(circuit, supports, measurements), time_of)
    everything = Cone((1 << len(circuit)) - 1, (1 << circuit.wire_count) - 1)
    whole = Part(everything, tuple(range(measurements)))
    pays = sum(map(time_of, parts)) <= _MAX_SHARE * time_of(whole)
    return _Plan(tuple(parts) if pays else (), len(circuit) + 256)


def _supports(job: Job) -> tuple[Support, ...]:
    return tuple(support_of(job.measurements[a:b]) for a, b in _bundles(len(job.measurements)))


def _single_parts(circuit: Circuit, supports: Sequence[Support], measurements: int) -> list[Part]:
    owners = (tuple(range(*ends)) for ends in _bundles(measurements))
    return list(map(Part, light_cones(circuit, supports), owners))


def _merged(parts: Sequence[Part], time_of: Callable[[Part], int]) -> list[Part]:
    """Agglomerative clustering: merges the pair that saves most, while any pair saves time."""
    alive: dict[int, tuple[Part, int]] = {}
    offers: list[tuple[int, int, int]] = []
    numbers = count()

    def add(part: Part) -> None:
        number, time = next(numbers), time_of(part)
        for other_number, (other, other_time) in alive.items():
            if (change := time_of(part.union(other)) - time - other_time) < 0:
                heappush(offers, (change, other_number, number))
        alive[number] = part, time

    for part in parts:
        add(part)
    while offers:
        _, first, second = heappop(offers)
        if first in alive and second in alive:
            add(alive.pop(first)[0].union(alive.pop(second)[0]))
    # The longest go first, so that the members of a team finish together.
    return [part for part, _ in sorted(alive.values(), key=lambda entry: -entry[1])]


def _block_gates(circuit: Circuit) -> int:
    """The bit set of the gates that neither the frame nor the initial product state absorbs."""
    entangled: set[int] = set()
    digits = []
    for gate in circuit.gates:
        if len(gate.wires) > 1 or gate.controls:
            entangled.update(gate.wires, (wire for wire, _ in gate.controls))
        digits.append("0" if entangled.isdisjoint(gate.wires) or is_linear(gate) else "1")
    return int("0" + "".join(reversed(digits)), 2)


def _bundles(measurements: int) -> Iterator[tuple[int, int]]:
    bundles = min(measurements, _MAX_BUNDLES)
    return pairwise(measurements * bundle // bundles for bundle in range(bundles + 1))


def _joined(
    job: Job, parts: Sequence[Part], gradients: Iterator[Gradients], by_rows: bool
) -> Gradients:
    shape = len(job.measurements) if by_rows else 1, job.inputs.batch_size
    joined = Gradients(np.zeros((job.circuit.angle_count, *shape)), {})
    for part in parts:
        rows, (angles, arrays) = list(part.measurements) if by_rows else [0], next(gradients)
        joined.angles[:, rows] += angles
        for position, array in arrays.items():
            if position not in joined.arrays:
                joined.arrays[position] = np.zeros(shape + array.shape[2:], complex)
            joined.arrays[position][rows] += array
    return joined
