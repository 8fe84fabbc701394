"""The stages that forward mode's tiny rotations take, and the derivatives that come from them."""

from collections import Counter

import numpy as np
import pennylane as qml
import pytest

from inspan.quantum.compiler import tables
from inspan.quantum.compiler.lowering import lower
from inspan.quantum.compiler.tiling import TileShape
from inspan.quantum.ir.circuit import Circuit, Gate, Inputs, Job
from inspan.quantum.statevector.forward_mode import couple
from tests.quantum.circuits import random_angles
from tests.quantum.oracle import assert_close, hessian_product

WIDTH = 8


def stage_kinds(layer, **options):
    """Of three layers that are each followed by a ring of CNOTs."""
    ring = [Gate("PauliX", ((w + 1) % WIDTH,), controls=((w, 1),)) for w in range(WIDTH)]
    gates = [gate._replace(trainable=True) for gate in layer] + ring
    ones = Inputs(np.ones((1, 1)), ())
    job, _ = couple(Job(Circuit(WIDTH, 1, tuple(gates * 3)), ones, ()), [ones], trainable=True)
    (sweep,) = lower(job.circuit).steps
    shape = tables.KernelShape(TileShape(WIDTH + 1, WIDTH + 1, 0), **options)
    return Counter(tables.sweep_tables(sweep, shape).stages["kind"].tolist())


ROT = [Gate("Rot", (wire,), (0, 0, 0)) for wire in range(WIDTH)]
RY = [Gate("RY", (wire,), (0,)) for wire in range(WIDTH)]
ZZ = [Gate("IsingZZ", (wire, wire + 1), (0,)) for wire in range(WIDTH - 1)]


def test_a_gate_and_its_tangent_share_a_stage():
    options = {"axes": 2, "pads": False, "couples": True}
    assert stage_kinds(ROT, **options) == {tables.WIRE_COUPLING: 3 * WIDTH, tables.PAIR: 1}
    assert stage_kinds(RY, **options) == {tables.AXES: WIDTH // 2, tables.AXES_COUPLING: WIDTH}
    assert stage_kinds(ZZ, **options) == {tables.PHASE: 1, tables.DIAGONAL_COUPLING: 1}


def test_without_those_stages_a_rot_takes_one_of_its_own():
    kinds = stage_kinds(ROT, axes=4)
    assert set(kinds) == {tables.PAIR, tables.AXES}
    assert kinds[tables.PAIR] == 3 * WIDTH
    assert kinds[tables.AXES] <= 2 * WIDTH


LAYERS = [
    lambda a, w: qml.Rot(*a, w[0]),
    lambda a, w: qml.RX(a[0], w[0]),
    lambda a, w: qml.RY(a[0], w[0]),
    lambda a, w: qml.IsingZZ(a[0], w[:2]),
    lambda a, w: qml.CRot(*a, w[:2]),
    lambda a, w: (qml.RY(a[0], w[0]), qml.RZ(a[1], w[0]), qml.X(w[0])),
    lambda a, w: qml.adjoint(qml.Rot(*a, w[0])),
    lambda a, w: qml.DoubleExcitation(a[0], w[:4]),
    lambda a, w: (qml.PhaseShift(a[0], w[0]), qml.CRZ(a[1], w[1:3])),
    lambda a, w: (qml.Hadamard(w[0]), qml.adjoint(qml.RX(a[0], w[0]))),
]


@pytest.mark.parametrize(
    ("seed", "width"),
    [(0, 5), (1, 9), *(pytest.param(s, 13, marks=pytest.mark.slow) for s in (2, 3))],
)
def test_layers_in_any_order(seed, width, backend):
    """The wide states take several tiles and passes. Later products are replays."""

    def circuit(angles):
        rng = np.random.default_rng(seed)
        for layer in [2, *rng.permutation(len(LAYERS))]:
            wires = rng.permutation(width)
            for k in range(min(width, 7) if layer != 2 else width):
                LAYERS[layer](angles[(k + layer) % 9 :][:3], np.roll(wires, -k).tolist())
            for k in range(0, width - 1, 2):
                qml.CNOT(wires[k : k + 2].tolist())
        energy = qml.sum(*(qml.X(w) @ qml.Y((w + 1) % width) + qml.Z(w) for w in range(width)))
        return qml.expval(energy), qml.expval(qml.Z(0))

    angles = [random_angles(12, seed)]
    (expected,) = hessian_product(qml.QNode(circuit, qml.device("default.qubit")), angles, "torch")
    assert np.abs(expected).max() > 1e-2, "a trivial test"
    for c_dtype, tolerance in (np.complex128, 1e-9), (np.complex64, 2e-4):
        ours = qml.QNode(circuit, qml.device("inspan.qubit", c_dtype=c_dtype, **backend))
        hessian_product(ours, [random_angles(12, 99)], "torch")
        assert_close(*hessian_product(ours, angles, "torch"), expected, tolerance)
