"""Forward-mode and second derivatives, as a circuit with an ancilla wire for each tangent.

This is complex-step differentiation, with X on the new wire as the imaginary unit. Each trainable
rotation about σ is followed by a tiny rotation about σ ⊗ X. Where the wire is 0 the state stays ψ,
and where it is 1 it becomes a tiny multiple of dψ. Nothing is subtracted, so the step can be small
enough for its square to vanish, and the kernels need no change.

With two such wires, the part in which both are 1 is the mixed second derivative of ψ. With one,
the adjoint gradient of the whole circuit is a Hessian-vector product.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from inspan.quantum.backends import Backend
from inspan.quantum.backends.indexing import CHUNK_BITS, tensor_like
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.paulis import Share
from inspan.quantum.ir.circuit import (
    MATRIX,
    POSTSELECT,
    PREPARE,
    TANGENT,
    Circuit,
    Gate,
    Gradients,
    Inputs,
    Job,
)
from inspan.quantum.ir.composites import with_a_wire
from inspan.quantum.ir.interning import interned
from inspan.quantum.ir.measurements import Amplitudes, Expectation, Measurement, PauliWords
from inspan.quantum.statevector.adjoint import FinalStates
from inspan.quantum.statevector.euler_tangents import (
    euler_rows,
    has_velocity,
    pull_back_velocities,
    velocities,
    with_velocity,
)
from inspan.quantum.statevector.readout import Readout
from inspan.quantum.statevector.states import empty_states, norms_of
from inspan.quantum.statevector.worker import Worker

# In single precision its square, times a small amplitude, is still far from underflowing.
STEP = 2.0**-30
_AXES = {"RX": "X", "RY": "Y", "RZ": "Z"}


class Coupled(NamedTuple):
    job: Job  # with the ancillas, which are the top bits of the index
    scales: np.ndarray  # The tangents were divided by this, for each batch element.


def couple(job: Job, tangents: Sequence[Inputs], trainable: bool = False) -> Coupled:
    """`trainable` is whether an adjoint pass will follow."""
    if job.circuit.mixed:
        raise NotImplementedError(
            "A density matrix has only first derivatives in reverse mode: no forward mode, second "
            "derivatives or metric tensor. Use grad or jacrev, or diff_method='parameter-shift'."
        )
    sizes = list(map(_sizes_of, tangents))
    steps = [STEP / size for size in sizes]
    arrays = [*job.inputs.arrays, np.eye(1, 1 << len(tangents), dtype=complex)]
    for gate in filter(_has_coupled_array, job.circuit.gates):
        at = gate.inputs[0]
        changes = [(each.arrays[at].T * step).T for each, step in zip(tangents, steps, strict=True)]
        arrays[at] = _coupled_array(gate, *np.broadcast_arrays(arrays[at], *changes))
    rows = [each.angles * step for each, step in zip(tangents, steps, strict=True)]
    if len(rows) == 1:
        rows.append(velocities(euler_rows(job.circuit), job.inputs.angles, rows[0]))
    inputs = Inputs(np.vstack([job.inputs.angles, *rows]), tuple(arrays))
    circuit = _coupled_circuit(job.circuit, len(arrays) - 1, len(tangents), trainable)
    return Coupled(Job(circuit, inputs, job.measurements), np.prod(sizes, axis=0))


def measure_tangents(
    backend: Backend,
    frame: Frame,
    state: torch.Tensor,
    order: int,
    measurements: Sequence[Measurement],
    share: Share,
) -> list[np.ndarray]:
    """The results' derivatives, from the final states of a coupled job, which this overwrites.

    A result m is at most quadratic, so m(ψ + s dψ) - m(ψ - s dψ) is exactly 2s dm, for any s.
    Rounding errors are smallest where s dψ is as large as ψ. A second derivative is that for ψ
    and d²ψ, plus that for the two first derivatives if m is quadratic.
    """
    wire_count = len(frame.flips) - order
    parts = state[:, : 1 << wire_count + order].reshape(len(state) << order, -1)
    if wire_count < backend.min_bits:
        padded = empty_states(backend, len(parts), wire_count).zero_()
        padded[:, : 1 << wire_count] = parts
        parts = padded
    for ancillas in range(1, 1 << order):
        parts[ancillas :: 1 << order] /= STEP ** ancillas.bit_count()
    if order == 2:
        _swap(parts[1::4], parts[3::4])
    plus, minus = parts[0::2], parts[1::2]
    of_state, of_tangent = norms_of(parts).reshape(-1, 2).T
    scales = np.divide(of_state, of_tangent, np.ones(len(plus)), where=of_state * of_tangent > 0)
    scales = np.minimum(scales, 1 / STEP)
    minus *= tensor_like(state, scales)[:, None]
    plus += minus
    minus.mul_(-2).add_(plus)
    readout = Readout(Worker(backend), Frame(frame.flips[:-order], frame.reads[:-order]), parts)
    derivatives = []
    for measurement, result in zip(measurements, readout.measure(measurements, share), strict=True):
        terms = ((result[0::2] - result[1::2]).T / (2 * scales)).T.astype(result.dtype)
        terms = terms.reshape(len(state), order, *terms.shape[1:])
        derivatives.append(terms[:, 0] if isinstance(measurement, Amplitudes) else terms.sum(1))
    return derivatives


def pull_back_tangents(
    states: FinalStates,
    ancilla: int,
    measurements: Sequence[Measurement],
    cotangents: Sequence[np.ndarray],
    share: Share,
) -> Gradients:
    """The gradient of Re Σ cotangent × tangent of each result, by a coupled job's inputs.

    If the results' own gradient starts from Aψ, this one starts from X ⊗ A times the state. Every
    overlap then pairs a tiny half with a large one, so single precision loses nothing.
    """
    measurements, cotangents = list(measurements), list(cotangents)
    for position, measurement in enumerate(measurements):
        if isinstance(measurement, Amplitudes):
            measurements[position] = Amplitudes((ancilla, *measurement.wires))
            cotangents[position] = np.pad(cotangents[position], ((0, 0), (0, 1 << ancilla)))
    adjoint = states.seed_vjp(measurements, cotangents, share)
    _swap(adjoint[:, : 1 << ancilla], adjoint[:, 1 << ancilla : 2 << ancilla])
    return states.backward()


def tangent_observables(job: Job) -> Job | None:
    """The coupled `job`, measuring X ⊗ A for each of its observables A, if all are Pauli sums.

    Its plain gradient is then what `pull_back_tangents` gives, and can be replayed.
    """
    sums = [m for m in job.measurements if isinstance(m, Expectation) and m.only_words]
    if len(sums) < len(job.measurements):
        return None
    ancilla = job.circuit.wire_count - 1
    return job._replace(
        measurements=tuple(m._replace(words=_times_x(m.words, ancilla)) for m in sums)
    )


def uncoupled_gradients(job: Job, coupled: Coupled, gradients: Gradients) -> Gradients:
    """From `pull_back_tangents` to the gradient by the inputs of `job` itself."""
    scales, arrays = coupled.scales / STEP, {}
    for gate in filter(_has_coupled_array, job.circuit.gates):
        if (array := gradients.arrays.get(gate.inputs[0])) is not None:
            size = array.shape[-1] // 2
            if gate.name == PREPARE:
                own = array[..., :size] * scales[:, None]
            else:
                own = (array[..., :size, :size] + array[..., size:, size:]) * scales[:, None, None]
            arrays[gate.inputs[0]] = own.conj().mT if gate.inverse else own
    pull_back_velocities(euler_rows(job.circuit), coupled.job.inputs.angles, gradients.angles[:, 0])
    return Gradients(gradients.angles[: job.circuit.angle_count] * scales, arrays)


def _sizes_of(tangents: Inputs) -> np.ndarray:
    sizes = np.abs(tangents.angles).sum(axis=0)
    for array in tangents.arrays:
        sizes = sizes + np.abs(array).reshape(len(array), -1).max(axis=1)
    return np.where(sizes == 0, 1, sizes)


def _swap(first: torch.Tensor, second: torch.Tensor) -> None:
    """Goes chunk by chunk, so that it needs no room for another state."""
    size = max((1 << CHUNK_BITS) // len(first), 1)
    for left, right in zip(first.split(size, 1), second.split(size, 1), strict=True):
        saved = left.clone()
        left.copy_(right)
        right.copy_(saved)


@interned()
def _times_x(words: PauliWords, wire: int) -> PauliWords:
    return PauliWords(words.x | 1 << wire, words.z)


def _has_coupled_array(gate: Gate) -> bool:
    return gate.name == PREPARE or (gate.name == MATRIX and gate.trainable)


@interned()
def _coupled_circuit(circuit: Circuit, ground_state: int, order: int, trainable: bool) -> Circuit:
    """The new wires are prepared first, which makes them the top bits of the index."""
    new = tuple(range(circuit.wire_count, circuit.wire_count + order))
    gates = [] if PREPARE in circuit.counts else [Gate(PREPARE, new, (ground_state,))]
    angle_count = (order + 1) * circuit.angle_count
    for gate in map(with_a_wire, circuit.gates):
        if _has_coupled_array(gate):
            gates.append(gate._replace(wires=(*new, *gate.wires), inverse=False))
        elif has_velocity(gate) and order == 1:
            gates += with_velocity(gate, new[0], angle_count)
            angle_count += 3
        elif gate.trainable and gate.name in _AXES:
            # Apart from its tangents, the gate can still join the initial product state.
            gates.append(gate)
            tiny = gate._replace(name=TANGENT, word=_AXES[gate.name], trainable=False)
            for k, wire in enumerate(new, 1):
                row = k * circuit.angle_count + gate.inputs[0]
                gates.append(tiny._replace(wires=(*gate.wires, wire), inputs=(row,)))
        elif gate.trainable or gate.name == POSTSELECT:
            rows = (k * circuit.angle_count + row for k in range(order + 1) for row in gate.inputs)
            wires = (*gate.wires, *new)
            gates.append(gate._replace(wires=wires, inputs=tuple(rows), coupled=order))
        else:
            gates.append(gate)
    flagged = tuple(gate._replace(trainable=trainable and gate.trainable) for gate in gates)
    return Circuit(circuit.wire_count + order, angle_count, flagged)


def _coupled_array(gate: Gate, value: np.ndarray, *tangents: np.ndarray) -> np.ndarray:
    """The value ⊗ 1, plus each tangent ⊗ |1><0| on its ancilla."""
    factors = [np.eye(1 << len(tangents))]
    for ancilla in range(len(tangents)):
        before, after = np.eye(1 << ancilla), np.eye(1 << len(tangents) - 1 - ancilla)
        factors.append(np.kron(np.kron(before, np.eye(2, k=-1)), after))
    if gate.name == PREPARE:
        factors = [factor[:, 0] for factor in factors]
    arrays = (array.conj().mT if gate.inverse else array for array in (value, *tangents))
    return np.asarray(sum(map(np.kron, factors, arrays)))
