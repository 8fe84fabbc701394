"""Putting the outcomes of a job's pieces together, in an order that its cut alone decides."""

from typing import NamedTuple

import numpy as np

from inspan.quantum.ir.circuit import Gradients, Job
from inspan.quantum.scheduling.partition import Piece

Results = list[np.ndarray]  # [sample, ...] for each measurement


class Outcome(NamedTuple):
    results: Results
    gradients: Gradients | None = None


Parts = list[tuple[Piece, Outcome]]


def join_results(job: Job, parts: Parts, by_rows: bool = False) -> Results:
    if len(parts) == 1:
        return parts[0][1].results
    joined: dict[int, np.ndarray] = {}
    for piece, outcome in parts:
        for row, result in enumerate(outcome.results, piece.rows.start if by_rows else 0):
            if row not in joined:
                joined[row] = np.zeros((job.inputs.samples, *result.shape[1:]), result.dtype)
            joined[row][piece.samples] += result
    return [joined[row] for row in range(len(joined))]


def join_gradients(job: Job, rows: int, parts: Parts) -> Gradients:
    shape = rows, job.inputs.samples
    joined = Gradients(np.zeros((job.circuit.angle_count, *shape)), {})
    for piece, (_, gradients) in parts:
        assert gradients is not None
        joined.angles[:, piece.rows, piece.samples] += gradients.angles
        for position, array in gradients.arrays.items():
            if position not in joined.arrays:
                joined.arrays[position] = np.zeros(shape + array.shape[2:], complex)
            joined.arrays[position][piece.rows, piece.samples] += array
    return joined
