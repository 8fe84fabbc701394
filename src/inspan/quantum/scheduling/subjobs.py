"""Dividing a job that runs many times into smaller jobs, with a list of them for each member.

Batch elements are the first choice. Members that share an element divide its measurements, and each
runs only their light cone; or else they divide the observables' terms. In every case the subjobs'
results and gradients add up to the job's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from inspan.core.lazy import cached_property
from inspan.quantum.compiler.paulis import WHOLE
from inspan.quantum.ir.circuit import Job
from inspan.quantum.ir.light_cones import cut
from inspan.quantum.ir.measurements import Expectation, Measurement, PauliWords
from inspan.quantum.scheduling import team_size
from inspan.quantum.scheduling.cone_split import Derivative, Part, parts_by_member, sweep_times
from inspan.quantum.scheduling.cost_model import estimate_cost
from inspan.quantum.scheduling.partition import Chunk, CostEstimate, even_slices, partition
from inspan.quantum.scheduling.team_size import Timing


@dataclass(frozen=True, eq=False)
class Subjob:
    job: Job
    derivative: Derivative
    amplitude_bytes: int
    first_element: int  # of the whole job's batch
    measurements: tuple[int, ...]  # their positions among the whole job's

    @classmethod
    def whole(cls, job: Job, derivative: Derivative, amplitude_bytes: int) -> "Subjob":
        return cls(job, derivative, amplitude_bytes, 0, tuple(range(len(job.measurements))))

    @property
    def elements(self) -> slice:
        return slice(self.first_element, self.first_element + self.job.inputs.batch_size)

    @cached_property
    def cost(self) -> CostEstimate:
        rows = self.derivative.rows(len(self.measurements))
        return estimate_cost(self.job, rows, self.amplitude_bytes)

    @cached_property
    def is_trainable(self) -> bool:
        return any(gate.trainable for gate in self.job.circuit.gates)

    @cached_property
    def halves(self) -> list["Subjob"]:
        """For a member that runs out of memory. There are none of a single element and row."""
        everything = Chunk(slice(0, self.cost.batch_size), slice(0, self.cost.rows), WHOLE)
        return [self._chunk(half) for half in everything.halves()]

    def within(self, budget: int, batch_obs: bool | int) -> list["Subjob"]:
        task_lists = partition(self.cost, 1, budget, batch_obs)
        return [self._chunk(chunk) for chunks in task_lists for chunk in chunks]

    def of_elements(self, elements: slice) -> "Subjob":
        job = self.job._replace(inputs=self.job.inputs.select(elements))
        return replace(self, job=job, first_element=self.first_element + elements.start)

    def measuring(self, positions: Sequence[int], job: Job) -> "Subjob":
        """`job` stands for the measurements at these positions among its own."""
        return replace(self, job=job, measurements=tuple(self.measurements[at] for at in positions))

    def _chunk(self, chunk: Chunk) -> "Subjob":
        part = self.of_elements(chunk.elements)
        if self.derivative is not Derivative.JACOBIAN:
            return part
        job = part.job._replace(measurements=part.job.measurements[chunk.rows])
        return part.measuring(range(chunk.rows.start, chunk.rows.stop), job)


def divide(
    whole: Subjob, most_members: int, timing: Timing, job_time: int, batch_obs: bool | int = True
) -> list[list[Subjob]]:
    """A list for each member that helps. `job_time` is that of one member."""
    circuit_time = sweep_times(whole.derivative, job_time)
    # `timing` takes work, which counts the free gates of a cone too. Cones are balanced by a finer
    # time, so that is converted to work, at the rate of the whole job.
    work_in_time = whole.cost.batch_size * whole.cost.sweep_work / circuit_time(whole.job)
    balances: dict[tuple[int, int], list[list[Part]]] = {}

    def work(subjob: Subjob) -> float:
        shareable = subjob.cost.batch_size * subjob.cost.shareable_work
        return work_in_time * circuit_time(subjob.job) + shareable

    def by_measurements(part: Subjob, members: int) -> list[list[Subjob]]:
        if (key := (part.cost.batch_size, members)) not in balances:
            balances[key] = parts_by_member(part.job, part.derivative, job_time, members)
        return _of_parts(part, balances[key])

    def seconds(lists: list[list[Subjob]]) -> float:
        return timing.seconds([list(map(work, own)) for own in lists], len(lists))

    def on(members: int) -> list[list[Subjob]]:
        slices = even_slices(whole.cost.batch_size, members)
        sharers = members // len(slices) if batch_obs else 1
        lists = []
        for part in map(whole.of_elements, slices):
            ways = by_measurements(part, sharers), _by_terms(part, sharers)
            lists += min((way for way in ways if way), key=seconds)
        return lists

    plans = [on(members) for members in range(1, most_members + 1)]
    return plans[team_size.fewest_members(list(map(seconds, plans))) - 1]


def _of_parts(whole: Subjob, lists: list[list[Part]]) -> list[list[Subjob]]:
    job = whole.job
    of_job = job.measurements.__getitem__
    return [
        [whole.measuring(own, cut(job, cone, map(of_job, own))) for cone, own in parts]
        for parts in lists
    ] or [[whole]]


def _by_terms(whole: Subjob, members: int) -> list[list[Subjob]]:
    """There are none unless the terms cost more than the circuit, which every member repeats."""
    if members == 1 or whole.cost.shareable_work <= whole.cost.sweep_work:
        return []
    shares: list[dict[int, Measurement]] = [{} for _ in range(members)]
    for row, observable in enumerate(cast(Sequence[Expectation], whole.job.measurements)):
        words = observable.words
        # Words that flip the same wires stay together, since they share a read of the state.
        for part, own in enumerate(np.array_split(np.argsort(words.x, kind="stable"), members)):
            if len(own):  # Observables of one term go to the members in turn.
                own_words = PauliWords(words.x[own], words.z[own])
                shares[(part + row) % members][row] = Expectation(
                    own_words, observable.coefficients[own]
                )
    return [
        [whole.measuring(list(share), whole.job._replace(measurements=tuple(share.values())))]
        for share in shares
        if share
    ]
