"""Forward-mode derivatives, as a circuit with one ancilla wire.

This is complex-step differentiation, with X on the new wire as the imaginary unit. Each trainable
rotation about σ is followed by a tiny rotation about σ ⊗ X. Where the wire is 0 the state stays ψ,
and where it is 1 it becomes a tiny multiple of dψ. Nothing is subtracted, so the step can be small
enough for its square to vanish, and the kernels need no change.
"""

from collections.abc import Sequence

import numpy as np
import torch

from inspan.quantum.backends import Backend
from inspan.quantum.backends.indexing import tensor_like
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.paulis import Share
from inspan.quantum.ir.circuit import MATRIX, POSTSELECT, PREPARE, Circuit, Gate, Inputs, Job
from inspan.quantum.ir.composites import with_a_wire
from inspan.quantum.ir.interning import interned
from inspan.quantum.ir.measurements import Measurement
from inspan.quantum.statevector.readout import Readout
from inspan.quantum.statevector.states import empty_states, norms_of
from inspan.quantum.statevector.worker import Worker

_STEP = 2.0**-30


def coupled_job(job: Job, tangents: Inputs) -> tuple[Job, np.ndarray]:
    """The job with the ancilla, and the factor that scales each batch element's derivatives."""
    sizes = np.abs(tangents.angles).sum(axis=0)
    for array in tangents.arrays:
        sizes = sizes + np.abs(array).reshape(len(array), -1).max(axis=1)
    sizes = np.where(sizes == 0, 1, sizes)
    steps = _STEP / sizes

    arrays = [*job.inputs.arrays, np.array([[1, 0]], complex)]
    for gate in job.circuit.gates:
        if gate.name == PREPARE or (gate.name == MATRIX and gate.trainable):
            value, tangent = (inputs.arrays[gate.inputs[0]] for inputs in (job.inputs, tangents))
            tangent = (tangent.T * steps).T
            arrays[gate.inputs[0]] = _coupled_array(gate, *np.broadcast_arrays(value, tangent))
    inputs = Inputs(np.vstack([job.inputs.angles, tangents.angles * steps]), tuple(arrays))
    return Job(_coupled_circuit(job.circuit, len(arrays) - 1), inputs, job.measurements), sizes


def measure_tangents(
    backend: Backend,
    frame: Frame,
    state: torch.Tensor,
    measurements: Sequence[Measurement],
    share: Share,
) -> list[np.ndarray]:
    """The results' derivatives, from the final states of a coupled job, which this overwrites.

    A result m is at most quadratic, so m(ψ + s dψ) - m(ψ - s dψ) is exactly 2s dm, for any s.
    Rounding errors are smallest where s dψ is as large as ψ.
    """
    wire_count = len(frame.flips) - 1
    halves = state[:, : 2 << wire_count].reshape(2 * len(state), -1)
    if wire_count < backend.min_bits:
        padded = empty_states(backend, len(halves), wire_count).zero_()
        padded[:, : 1 << wire_count] = halves
        halves = padded
    plus, minus = halves[0::2], halves[1::2]
    minus /= _STEP
    of_state, of_tangent = norms_of(halves).reshape(-1, 2).T
    scales = np.divide(of_state, of_tangent, np.ones(len(state)), where=of_state * of_tangent > 0)
    scales = np.minimum(scales, 1 / _STEP)
    minus *= tensor_like(state, scales)[:, None]
    plus += minus
    minus.mul_(-2).add_(plus)
    readout = Readout(Worker(backend), Frame(frame.flips[:-1], frame.reads[:-1]), halves)
    return [
        ((result[0::2] - result[1::2]).T / (2 * scales)).T.astype(result.dtype)
        for result in readout.measure(measurements, share)
    ]


@interned()
def _coupled_circuit(circuit: Circuit, ground_state: int) -> Circuit:
    """The new wire is prepared first, which makes it the top bit of the index."""
    new = circuit.wire_count
    gates = [] if PREPARE in circuit.counts else [Gate(PREPARE, (new,), (ground_state,))]
    for gate in map(with_a_wire, circuit.gates):
        if gate.name == PREPARE or (gate.name == MATRIX and gate.trainable):
            gate = gate._replace(wires=(new, *gate.wires), inverse=False)
        elif gate.trainable or gate.name == POSTSELECT:
            inputs = (*gate.inputs, *(circuit.angle_count + row for row in gate.inputs))
            gate = gate._replace(wires=(*gate.wires, new), inputs=inputs, coupled=True)
        gates.append(gate._replace(trainable=False))
    return Circuit(new + 1, 2 * circuit.angle_count, tuple(gates))


def _coupled_array(gate: Gate, value: np.ndarray, tangent: np.ndarray) -> np.ndarray:
    if gate.name == PREPARE:
        return np.hstack([value, tangent])
    if gate.inverse:
        value, tangent = value.conj().mT, tangent.conj().mT
    return np.block([[value, np.zeros_like(value)], [tangent, value]])
