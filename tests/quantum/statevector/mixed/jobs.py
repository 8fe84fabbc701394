"""Random mixed jobs, and their oracle: dense matrices under torch's autograd."""

from functools import reduce
from string import ascii_letters

import numpy as np
import pennylane as qml
import torch

from inspan.core.pool import Pool
from inspan.quantum.ir.circuit import (
    KRAUS,
    MATRIX,
    POSTSELECT,
    PREPARE,
    PREPARE_DENSITY,
    Circuit,
    Gate,
    Inputs,
    Job,
)
from inspan.quantum.ir.measurements import (
    Density,
    Expectation,
    PauliWords,
    Probabilities,
    Square,
    is_complex,
    shape_of,
)
from inspan.quantum.simulator import Simulator
from tests.quantum.oracle import assert_close

# Each has its number of wires and of inputs.
GATES = {
    "RX": (1, 1),
    "Rot": (1, 3),
    "U3": (1, 3),
    "Hadamard": (1, 0),
    "PauliX": (1, 0),
    "T": (1, 0),
    "SWAP": (2, 0),
    "IsingZZ": (2, 1),
    "IsingYY": (2, 1),
    "SingleExcitation": (2, 1),
    "QFT": (3, 0),
}
CHANNELS = {
    "BitFlip": 1,
    "PhaseFlip": 1,
    "DepolarizingChannel": 1,
    "PauliError": 1,
    "AmplitudeDamping": 1,
    "GeneralizedAmplitudeDamping": 2,
    "PhaseDamping": 1,
    "ResetError": 2,
}
PAULIS = {name: torch.tensor(qml.matrix(getattr(qml, name)(0)) + 0j) for name in "IXYZ"}


def simulator(devices="cpu", backend=None, dtype=torch.complex128, shard=None):
    return Simulator(Pool(devices), dtype, True, backend, shard)


class Builder:
    def __init__(self, width, seed=0, batch_size=1):
        self.width, self.batch_size, self.rng = width, batch_size, np.random.default_rng(seed)
        self.gates, self.angles, self.arrays = [], [], []

    def add(self, name, wires, *angles, **fields):
        rows = tuple(range(len(self.angles), len(self.angles) + len(angles)))
        self.angles += [np.broadcast_to(angle, self.batch_size) for angle in angles]
        self.gates.append(Gate(name, tuple(wires), rows, **fields))

    def add_array(self, name, wires, array, **fields):
        self.gates.append(Gate(name, tuple(wires), (len(self.arrays),), **fields))
        self.arrays.append(array)

    def cnot(self, control, target):
        self.add("PauliX", [target], controls=((control, 1),))

    def rotations(self):
        for wire in range(self.width):
            self.add("Rot", [wire], *self.numbers(3, 3), trainable=True)

    def ring(self, name, *strengths, **fields):
        for wire in range(self.width):
            self.cnot(wire, target := (wire + 1) % self.width)
            for each in wire, target:
                self.add(name, [each], *strengths, **fields)

    def random(self, count, trains_channels=True):
        rng = self.rng
        for _ in range(count):
            *wires, control = self.wires(self.width)
            controls = ((control, int(rng.integers(2))),) * (rng.random() < 0.2)
            kind = rng.random()
            if kind < 0.2:
                self.cnot(control, wires[0])
            elif kind < 0.55:
                size, inputs = GATES[name := str(rng.choice(list(GATES)))]
                fields = {"trainable": inputs > 0, "inverse": bool(rng.integers(2))}
                self.add(name, wires[:size], *self.numbers(inputs, 3), controls=controls, **fields)
            else:
                inputs = CHANNELS[name := str(rng.choice(list(CHANNELS)))]
                word = "".join(rng.choice(list("IXYZ"), 3)) if name == "PauliError" else ""
                fields = {"trainable": trains_channels and rng.random() < 0.4, "word": word}
                strengths = self.numbers(inputs, 0.3)
                self.add(name, wires[: len(word) or 1], *strengths, controls=controls, **fields)

    def wires(self, count):
        return self.rng.permutation(self.width)[:count].tolist()

    def numbers(self, count, most):
        sizes = self.rng.choice([1, self.batch_size], count)
        return [self.rng.uniform(0, most, size) for size in sizes]

    def complexes(self, *shape):
        return self.rng.normal(size=(*shape, 2)).view(complex)[..., 0]

    def kraus(self, wires, count, batch_size=1):
        isometry, _ = np.linalg.qr(self.complexes(batch_size, count << wires, 1 << wires))
        return isometry.reshape(batch_size, count, 1 << wires, 1 << wires)

    def density(self, wires, batch_size=1):
        root = self.complexes(batch_size, 1 << wires, 1 << wires)
        root /= np.linalg.norm(root, axis=(1, 2), keepdims=True)
        return root @ root.conj().mT

    def words(self, count):
        """Most have few letters, so that noise leaves them a value."""
        x, z = self.rng.integers(1 << self.width, size=(2, count))
        few = np.array([sum(1 << wire for wire in self.wires(2)) for _ in range(count)])
        few[0] = -1
        return Expectation(PauliWords(x & few, z & few), self.rng.normal(size=count))

    def job(self, *measurements):
        angles = np.array(self.angles, float).reshape(-1, self.batch_size)
        circuit = Circuit(self.width, len(angles), tuple(self.gates), mixed=True)
        return Job(circuit, Inputs(angles, tuple(self.arrays)), measurements)


def cotangents_of(job):
    rng, cotangents = np.random.default_rng(1), []
    for measurement in job.measurements:
        parts = rng.normal(size=(2, job.inputs.batch_size, *shape_of(measurement)))
        cotangents.append(parts[0] + 1j * parts[1] if is_complex(measurement) else parts[0])
    return cotangents


def expected_of(job, cotangents):
    """The results, and the gradients by the trainable angles [angle, batch] and arrays."""
    batch_size, gates = job.inputs.batch_size, job.circuit.gates
    angles = torch.tensor(job.inputs.angles, requires_grad=True)
    arrays = [
        torch.tensor(np.broadcast_to(a + 0j, (batch_size, *a.shape[1:])), requires_grad=True)
        for a in job.inputs.arrays
    ]
    by_element = []
    for element in range(batch_size):
        rho = _final(job.circuit, angles[:, element], [array[element] for array in arrays])
        by_element.append([_measured(measurement, rho) for measurement in job.measurements])
    results = [torch.stack(each) for each in zip(*by_element, strict=True)]
    loss = sum((r * torch.tensor(c)).real.sum() for r, c in zip(results, cotangents, strict=True))
    of_angles, *of_arrays = torch.autograd.grad(loss, [angles, *arrays], materialize_grads=True)
    trained = [gate for gate in gates if gate.trainable]
    rows = [row for gate in trained if gate.name not in _WITH_ARRAYS for row in gate.inputs]
    positions = [gate.inputs[0] for gate in trained if gate.name in _WITH_ARRAYS]
    of_arrays = {at: of_arrays[at].numpy(force=True).conj() for at in positions}
    return [each.numpy(force=True) for each in results], (rows, of_angles.numpy()[rows]), of_arrays


def assert_right(engine, job, tolerance=1e-10, expected=None):
    cotangents = cotangents_of(job)
    results, (rows, of_angles), of_arrays = expected or expected_of(job, cotangents)
    assert max(np.abs(each).max(initial=0) for each in (of_angles, *of_arrays.values())) > 1e-4
    for actual, wanted in zip(engine.evaluate([job], True)[0], results, strict=True):
        assert_close(actual, wanted, tolerance)
    for _ in range(2):  # with the states of that forward pass, and without
        (gradients,) = engine.vjps([job], [cotangents])
        assert_close(gradients.angles[rows, 0], of_angles, tolerance)
        assert gradients.arrays.keys() == of_arrays.keys()
        for position, wanted in of_arrays.items():
            assert_close(gradients.arrays[position][0], wanted, tolerance)


_WITH_ARRAYS = KRAUS, MATRIX, PREPARE, PREPARE_DENSITY


def _final(circuit, angles, arrays):
    """ρ has an axis for each row bit, and then one for each column bit."""
    width = circuit.wire_count
    rho = torch.zeros((2,) * 2 * width, dtype=torch.complex128)
    rho[(0,) * 2 * width] = 1
    for gate in circuit.gates:
        after = _after(gate, rho, angles, arrays)
        holds = torch.ones((1,) * 2 * width, dtype=bool)
        for wire, value in gate.controls if gate.name in (*CHANNELS, KRAUS) else ():
            for axis in wire, width + wire:
                shape = [2 if each == axis else 1 for each in range(2 * width)]
                holds = holds & (torch.arange(2) == value).view(shape)
        rho = torch.where(holds, after, rho)
    return rho


def _after(gate, rho, angles, arrays):
    if gate.name in CHANNELS:
        return _noisy(gate, rho, *angles[list(gate.inputs)])
    if gate.name == KRAUS:
        return sum(_sandwiched(each, gate.wires, rho) for each in arrays[gate.inputs[0]])
    if gate.name == POSTSELECT:
        for wire, value in gate.controls:
            rho = _sandwiched(_unit(value, value), [wire], rho)
        return rho / _reduced(rho, []).real.sum()
    if gate.name in (PREPARE, PREPARE_DENSITY):
        new, width = arrays[gate.inputs[0]], rho.ndim // 2
        new = torch.outer(new, new.conj()) if gate.name == PREPARE else new
        others = [wire for wire in range(width) if wire not in gate.wires]
        rest = _reduced(rho, others).reshape((2,) * 2 * len(others))
        product = torch.tensordot(new.reshape((2,) * 2 * len(gate.wires)), rest, 0)
        axes = [side + wire for own in (gate.wires, others) for side in (0, width) for wire in own]
        return product.movedim(tuple(range(2 * width)), axes)
    if gate.name == MATRIX:
        matrix = arrays[gate.inputs[0]]
    else:
        operation = getattr(qml, gate.name)(*angles[list(gate.inputs)], wires=gate.wires)
        matrix = torch.as_tensor(operation.matrix()).to(torch.complex128)
    matrix, wires = matrix.mH if gate.inverse else matrix, gate.wires
    for wire, value in gate.controls:
        blocks = torch.eye(len(matrix)), matrix
        matrix, wires = torch.block_diag(*blocks[:: 1 if value else -1]), (wire, *wires)
    return _sandwiched(matrix, wires, rho)


def _noisy(gate, rho, first, second=None):
    """Weights stay outside square roots where they can, so that autograd works at 0 and 1."""

    def part(matrix):
        return _sandwiched(matrix, gate.wires, rho)

    def damped(kept):
        diagonal = _unit(kept, kept) + (1 - first).sqrt() * _unit(1 - kept, 1 - kept)
        return part(diagonal) + first * part(_unit(kept, 1 - kept))

    def reset(value):
        return part(_unit(value, 0)) + part(_unit(value, 1))

    match gate.name:
        case "AmplitudeDamping":
            return damped(0)
        case "GeneralizedAmplitudeDamping":
            return (1 - second) * damped(0) + second * damped(1)
        case "PhaseDamping":
            return damped(0) + first * (part(_unit(1, 1)) - part(_unit(0, 1)))
        case "ResetError":
            return (1 - first - second) * rho + first * reset(0) + second * reset(1)
    words = {"BitFlip": "X", "PhaseFlip": "Z", "DepolarizingChannel": "XYZ"}.get(gate.name)
    errors = [part(reduce(torch.kron, map(PAULIS.get, word))) for word in words or [gate.word]]
    return (1 - first) * rho + first * sum(errors) / len(errors)


def _unit(row, column):
    return torch.outer(PAULIS["I"][row], PAULIS["I"][column])


def _times(matrix, axes, rho):
    moved = rho.movedim(tuple(axes), tuple(range(len(axes))))
    product = (matrix @ moved.reshape(len(matrix), -1)).view(moved.shape)
    return product.movedim(tuple(range(len(axes))), tuple(axes))


def _sandwiched(matrix, wires, rho):
    columns = [rho.ndim // 2 + wire for wire in wires]
    return _times(matrix.conj(), columns, _times(matrix, wires, rho))


def _reduced(rho, wires):
    width = rho.ndim // 2
    rows = ascii_letters[:width]
    columns = [letter.upper() if wire in wires else letter for wire, letter in enumerate(rows)]
    kept = "".join(side[wire] for side in (rows, columns) for wire in wires)
    return torch.einsum(f"{rows}{''.join(columns)}->{kept}", rho).reshape(1 << len(wires), -1)


def _applied(observable, rho):
    total = 0
    words = observable.words
    for x, z, coefficient in zip(words.x, words.z, observable.coefficients, strict=True):
        image = rho
        for wire in range(rho.ndim // 2):
            if letter := (x >> wire & 1) + 2 * (z >> wire & 1):
                image = _times(PAULIS["IXZY"[letter]], [wire], image)
        total = total + coefficient * image
    for scale, ((wires, matrix),), _ in observable.terms:
        total = total + scale * _times(torch.tensor(matrix), wires, rho)
    return total


def _measured(measurement, rho):
    match measurement:
        case Density(wires):
            return _reduced(rho, wires)
        case Probabilities(wires):
            return _reduced(rho, wires).diagonal().real
        case Square(observable):
            return _measured(observable, _applied(observable, rho))
    return _reduced(_applied(measurement, rho), []).real.sum()
