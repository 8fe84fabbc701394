"""Forward derivatives of density matrices, which the engine differentiates in reverse only."""

from collections.abc import Sequence
from math import prod

import numpy as np
from pennylane.exceptions import QuantumFunctionError

from inspan.quantum.ir.circuit import Inputs, Job
from inspan.quantum.ir.measurements import is_complex, shape_of
from inspan.quantum.plugin.gradients.wiring import laid_out
from inspan.quantum.scheduling.memory import check_results
from inspan.quantum.scheduling.merging import Results
from inspan.quantum.simulator import Simulator

_CHUNK_REALS = 1 << 22  # of the cotangents that one request takes


def jvps(simulator: Simulator, jobs: Sequence[Job], *tangents: Sequence[Inputs]) -> list[Results]:
    """As `Simulator.jvps`, for jobs of either kind."""
    if not any(job.circuit.mixed for job in jobs):
        return simulator.jvps(jobs, *tangents)
    if len(tangents) > 1:
        raise second_derivative_error()
    return [_by_rows(simulator, *pair) for pair in zip(jobs, *tangents, strict=True)]


def second_derivative_error() -> QuantumFunctionError:
    return QuantumFunctionError(
        "Adjoint differentiation on inspan.mixed gives first derivatives only. Give the QNode "
        "max_diff=2 or diff_method='parameter-shift', for those that shift rules can give."
    )


def _by_rows(simulator: Simulator, job: Job, tangent: Inputs) -> Results:
    """Takes an adjoint pass for each real result. Equal batch elements share their Jacobian."""
    layouts = laid_out([(shape_of(m), is_complex(m)) for m in job.measurements])
    count, batch_size = sum(layout.size for layout in layouts), job.inputs.batch_size
    check_results(8 * count * batch_size)
    varying = [array.reshape(batch_size, -1) for array in job.inputs.arrays if len(array) > 1]
    keys = np.hstack([job.inputs.angles.T, *varying])
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True, axis=0)
    changes, step = np.zeros((batch_size, count)), max(_CHUNK_REALS // (count * len(firsts)), 1)
    for start in range(0, count, step):
        units = np.eye(rows := min(step, count - start), count, start).repeat(len(firsts), axis=0)
        copies = job._replace(inputs=job.inputs.select(np.tile(firsts, rows)))
        (gradients,) = simulator.vjps([copies], [[each.read(units).conj() for each in layouts]])
        pairs = [(gradients.angles[:, 0].T, tangent.angles.T)]
        pairs += [(array[0], tangent.arrays[at]) for at, array in gradients.arrays.items()]
        for gradient, direction in pairs:
            jacobian = gradient.reshape(rows, len(firsts), prod(direction.shape[1:]))[:, which]
            direction = direction.reshape(len(direction), jacobian.shape[-1])
            # An infinite slope along which nothing moves adds nothing.
            terms = np.where(direction == 0, 0, jacobian) * direction
            changes[:, start : start + rows] += terms.sum(axis=-1).real.T
    return [layout.read(changes) for layout in layouts]
