"""The metric tensor as a request: its directions in groups, each of which is one coupled job."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from inspan.core.errors import OutOfMemoryError
from inspan.quantum.ir.circuit import MATRIX, PREPARE, Circuit, Gradients, Inputs, Job
from inspan.quantum.ir.interning import interned
from inspan.quantum.scheduling.dispatch import Dispatcher
from inspan.quantum.scheduling.merging import ChunkResult
from inspan.quantum.scheduling.partition import Chunk
from inspan.quantum.scheduling.requests import Request
from inspan.quantum.statevector.forward_mode import Coupled, couple
from inspan.quantum.statevector.metric import metric_products
from inspan.quantum.statevector.worker import Worker

_BLOCKS_PER_COUPLING = 2
_JOBS_PER_GROUP = 3  # A group takes the host as long as this many jobs.


@dataclass
class _MetricRows(Request):
    """The jobs are `plain`, coupled to a batch of tangents. Results are [tangent, direction]."""

    plain: Job
    directions: Inputs
    why_unshardable = "the metric tensor needs it whole"

    def jacobian_rows(self, job: Job) -> int:
        return 1

    @property
    def vectors(self) -> object:
        return self.plain, self.directions

    def run(self, position: int, chunk: Chunk, worker: Worker, budget: int) -> ChunkResult:
        job = self.jobs[position]
        job = job._replace(inputs=job.inputs.select(chunk.elements))
        return ChunkResult([_along(self.directions, metric_products(worker, self.plain, job))])


def metric_of(dispatcher: Dispatcher, job: Job, tangents: Inputs) -> np.ndarray:
    """`job` has one batch element, and `tangents` one for each row of the result."""
    moved = np.flatnonzero(tangents.angles.any(axis=1))
    if len(moved) >= tangents.batch_size or any(array.any() for array in tangents.arrays):
        return _metric(dispatcher, job, tangents)
    # There are fewer angles than directions, as behind a classical network.
    units = np.zeros((job.circuit.angle_count, len(moved)))
    units[moved, np.arange(len(moved))] = 1
    of_angles = _metric(dispatcher, job, Inputs(units, tuple(a[:1] for a in tangents.arrays)))
    return _symmetric(tangents.angles[moved].T @ of_angles @ tangents.angles[moved])


def _metric(dispatcher: Dispatcher, job: Job, tangents: Inputs) -> np.ndarray:
    coupling_time = _BLOCKS_PER_COUPLING << job.circuit.wire_count + 1
    as_batch = job._replace(inputs=job.inputs._replace(angles=tangents.angles))
    job_time = dispatcher.job_time(_MetricRows([as_batch], job, tangents))
    groups = list(_groups(tangents, _JOBS_PER_GROUP * job_time // coupling_time))
    coupled = [_coupled(job, tangents.select(group)) for group in groups]
    try:
        done = dispatcher.run(_MetricRows([each for each, _ in coupled], job, tangents))
    except OutOfMemoryError as error:
        subject = f"The metric tensor of {job.circuit.wire_count} qubits"
        raise OutOfMemoryError(f"{subject} takes a gradient's room on one more. {error}") from None
    tensor = np.zeros((tangents.batch_size,) * 2)
    for group, (_, scales), chunks in zip(groups, coupled, done, strict=True):
        for chunk, ((rows,), _) in chunks:
            tensor[group[chunk.elements]] = rows * scales[chunk.elements, None]
    return _symmetric(tensor)


def _groups(tangents: Inputs, max_idle: int) -> Iterator[np.ndarray]:
    """Groups the directions that move anything, in the order of the circuit.

    All of a group's states pay for each angle that any of them moves. So a group ends once its
    idle couplings would take longer than starting another.
    """
    moves = tangents.angles.T != 0
    is_live = moves.any(axis=1)
    for array in tangents.arrays:
        is_live |= array.reshape(len(array), -1).any(axis=1)
    firsts = np.pad(moves, ((0, 0), (0, 1)), constant_values=True).argmax(axis=1)
    group: list[int] = []
    union, busy = np.zeros(moves.shape[1], bool), 0
    for direction in sorted(np.flatnonzero(is_live).tolist(), key=firsts.__getitem__):
        own = int(moves[direction].sum())
        union, busy = union | moves[direction], busy + own
        if (len(group) + 1) * np.count_nonzero(union) - busy > max_idle:
            yield np.array(group)
            group, union, busy = [], moves[direction], own
        group.append(direction)
    if group:
        yield np.array(group)


def _coupled(job: Job, tangents: Inputs) -> Coupled:
    circuit = _training_only(job.circuit, tangents.angles.any(axis=1).tobytes())
    inputs = job.inputs.select(np.zeros(tangents.batch_size, int))
    return couple(Job(circuit, inputs, ()), [tangents])


@interned()
def _training_only(circuit: Circuit, is_moved: Sequence[int]) -> Circuit:
    """Forward mode couples every trainable gate, so those whose angles rest lose that flag."""
    gates = tuple(
        gate._replace(trainable=any(is_moved[row] for row in gate.inputs))
        if gate.trainable and gate.name not in (MATRIX, PREPARE)
        else gate
        for gate in circuit.gates
    )
    return replace(circuit, gates=gates)


def _along(directions: Inputs, gradients: Gradients) -> np.ndarray:
    """[row, direction]."""
    products = gradients.angles[..., 0].T @ directions.angles
    for position, gradient in gradients.arrays.items():
        changes = directions.arrays[position]
        products += (gradient.reshape(len(gradient), -1) @ changes.reshape(len(changes), -1).T).real
    return np.asarray(products)


def _symmetric(tensor: np.ndarray) -> np.ndarray:
    return np.asarray((tensor + tensor.T) / 2)
