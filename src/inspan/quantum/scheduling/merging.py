"""Merging the results of a job's chunks, in an order that only the partition decides."""

from typing import NamedTuple

import numpy as np

from inspan.quantum.ir.circuit import Gradients, Job
from inspan.quantum.scheduling.partition import Chunk

Results = list[np.ndarray]  # [batch, ...] for each measurement


class ChunkResult(NamedTuple):
    results: Results
    gradients: Gradients | None = None


ChunkResults = list[tuple[Chunk, ChunkResult]]


def join_results(job: Job, parts: ChunkResults, by_rows: bool = False) -> Results:
    if len(parts) == 1:
        return parts[0][1].results
    joined: dict[int, np.ndarray] = {}
    for chunk, computed in parts:
        for row, result in enumerate(computed.results, chunk.rows.start if by_rows else 0):
            if row not in joined:
                joined[row] = np.zeros((job.inputs.batch_size, *result.shape[1:]), result.dtype)
            joined[row][chunk.elements] += result
    return [joined[row] for row in range(len(joined))]


def join_gradients(job: Job, rows: int, parts: ChunkResults) -> Gradients:
    shape = rows, job.inputs.batch_size
    joined = Gradients(np.zeros((job.circuit.angle_count, *shape)), {})
    for chunk, (_, gradients) in parts:
        assert gradients is not None
        joined.angles[:, chunk.rows, chunk.elements] += gradients.angles
        for position, array in gradients.arrays.items():
            if position not in joined.arrays:
                joined.arrays[position] = np.zeros(shape + array.shape[2:], complex)
            joined.arrays[position][chunk.rows, chunk.elements] += array
    return joined
