"""Operations that the device keeps whole, against PennyLane's decompositions of them."""

import numpy as np
import pennylane as qml
import pytest

from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.compiler.steps import ReflectionStep
from inspan.quantum.plugin.convert.tapes import ParsedTape
from tests.quantum.circuits import entangle, random_angles
from tests.quantum.oracle import assert_close, assert_matches_oracle

HALF_FULL = np.array([1, 1, 0, 0])
TEMPLATES = {
    "StronglyEntanglingLayers": (
        lambda w: qml.StronglyEntanglingLayers(w, [3, 0, 2, 1]),
        (3, 4, 3),
    ),
    "with CZ": (lambda w: qml.StronglyEntanglingLayers(w, range(4), [2], qml.CZ), (1, 4, 3)),
    "with ECR": (lambda w: qml.StronglyEntanglingLayers(w, range(4), [1], qml.ECR), (1, 4, 3)),
    "BasicEntanglerLayers": (lambda w: qml.BasicEntanglerLayers(w, range(4), qml.RY), (2, 4)),
    "AngleEmbedding": (lambda w: qml.AngleEmbedding(w, [2, 1, 0, 3], "Y"), (3,)),
    "AllSinglesDoubles": (
        lambda w: qml.AllSinglesDoubles(w, range(4), HALF_FULL, [[0, 2]], [[0, 1, 2, 3]]),
        (2,),
    ),
    "controlled": (lambda w: qml.ctrl(qml.BasicEntanglerLayers(w, range(3)), 3), (2, 3)),
    "inverted": (lambda w: qml.adjoint(qml.BasicEntanglerLayers(w, range(3))), (2, 3)),
    "UCCSD": (
        lambda w: qml.UCCSD(w, range(4), [[0, 1, 2]], [[[0, 1], [2, 3]]], HALF_FULL),
        (2,),
    ),
    "UCCSD in layers": (
        lambda w: qml.UCCSD(w, range(4), [[3, 1], [0, 1, 2, 3]], [[[1, 0], [3, 2]]], HALF_FULL, 2),
        (2, 3),
    ),
    "kUpCCGSD": (lambda w: qml.kUpCCGSD(w, range(4), 2, 0, HALF_FULL), (2, 6)),
    "IQPEmbedding": (lambda w: qml.IQPEmbedding(w, range(4)), (4,)),
    "ArbitraryUnitary": (lambda w: qml.ArbitraryUnitary(w, [2, 0]), (15,)),
    "evolve": (lambda w: qml.evolve(qml.X(0) @ qml.Y(2), w[0]), (1,)),
    "TrotterProduct": (
        lambda w: qml.TrotterProduct(qml.X(0) + qml.Y(0) @ qml.Z(1), w[0], 2, 2),
        (1,),
    ),
    "prod": (lambda w: qml.prod(qml.RX(w[0], 0), qml.CRY(w[1], [0, 1])), (2,)),
    "pow": (lambda w: (qml.pow(qml.RX(w[0], 0), 3), qml.pow(qml.SWAP([0, 1]), 0.3)), (1,)),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_template(name, interface):
    template, shape = TEMPLATES[name]

    def circuit(weights):
        entangle(random_angles(8), range(4))
        template(weights)
        template(weights * 0.5)
        return qml.state()

    assert_matches_oracle(
        circuit, random_angles(shape, 1), wires=4, interface=interface, devices="cpu"
    )


def heisenberg(width, couplings=(1.0, 0.7, -0.4)):
    terms = [
        qml.s_prod(coupling, pauli(wire + wire % 2) @ pauli(wire + 1 - wire % 2))
        for wire in range(width - 1)
        for coupling, pauli in zip(couplings, (qml.X, qml.Y, qml.Z), strict=True)
    ]
    return qml.sum(*terms)


WIDE = {
    "QFT": lambda x: qml.QFT([5, 0, 3, 6, 1]),
    "QFT of one wire": lambda x: qml.QFT([2]),
    "Grover": lambda x: qml.GroverOperator([6, 0, 1, 4, 2, 3]),
    "narrow Grover": lambda x: qml.GroverOperator([4, 1], work_wires=[0]),
    "single excitation": lambda x: qml.FermionicSingleExcitation(x, [4, 1, 6, 2, 0]),
    "double excitation": lambda x: qml.FermionicDoubleExcitation(x, [0, 5, 1], [2, 6, 4, 3]),
    "Trotter": lambda x: qml.TrotterProduct(heisenberg(7), x, n=2),
    "Trotter of order 4": lambda x: qml.TrotterProduct(heisenberg(3), x, order=4),
    "Trotter of sums": lambda x: qml.TrotterProduct(
        qml.sum(0.5 * (qml.X(0) + qml.X(1)), qml.Z(0) @ qml.Z(6), 2 * qml.Identity(3)), x, 2, 2
    ),
    "Trotter of a matrix": lambda x: qml.TrotterProduct(qml.Hadamard(0) + qml.Y(0), 0.4, 2),
}


@pytest.mark.parametrize("name", WIDE)
def test_plain_inverted_and_controlled(name, backend):
    def circuit(angles):
        for wire in range(9):
            qml.Rot(*angles[wire : wire + 3], wire)
        qml.CRY(angles[0], [8, 3])
        qml.SWAP([1, 7])
        qml.X(2)
        WIDE[name](angles[0])
        qml.CRX(angles[1], [0, 8])
        qml.adjoint(WIDE[name](angles[2]))
        entangle(angles, range(9))
        WIDE[name](angles[3])
        qml.ctrl(qml.adjoint(WIDE[name](angles[4])), [8, 7], [0, 1])
        return qml.state()

    assert_matches_oracle(circuit, random_angles(18), wires=9, **backend)


@pytest.mark.parametrize("order", [1, 2])
def test_trainable_couplings_of_a_trotter_product(order, interface):
    def circuit(couplings, time):
        entangle(random_angles(6), range(3))
        qml.TrotterProduct(heisenberg(3, couplings), time, 2, order, check_hermitian=False)
        return qml.expval(qml.Z(0) @ qml.X(1))

    def by_hand(couplings, time):
        entangle(random_angles(6), range(3))
        terms = [
            (c, letter, wire) for wire in (0, 1) for c, letter in zip(couplings, "XYZ", strict=True)
        ]
        for c, letter, wire in 2 * (terms[::-1] if order == 1 else terms + terms[::-1]):
            qml.PauliRot(-c * time / order, 2 * letter, [wire, wire + 1])
        return qml.expval(qml.Z(0) @ qml.X(1))

    arguments = random_angles(3), np.array(0.6)
    assert_matches_oracle(circuit, *arguments, oracle=by_hand, interface=interface, devices="cpu")


def test_a_batch_of_times():
    def circuit(time):
        qml.X(0)
        qml.TrotterProduct(heisenberg(3), time, n=3, order=2)
        return qml.probs()

    ours, oracle = (qml.QNode(circuit, qml.device(n)) for n in ("inspan.qubit", "default.qubit"))
    assert_close(ours(np.array([0.1, 0.9])), [oracle(0.1), oracle(0.9)])


def test_rotations_of_a_bond_in_any_order(backend):
    def circuit(angles):
        rng = np.random.default_rng(0)
        entangle(angles, range(4))
        for step in range(60):
            gate = (qml.IsingXX, qml.IsingYY, qml.IsingZZ, qml.IsingXY, qml.CRX)[rng.integers(5)]
            wires = rng.permutation(2) + step // 6 % 3
            (qml.ctrl(gate, (step // 6 % 3 + 3) % 4) if step % 7 == 0 else gate)(
                angles[step % 8], wires.tolist()
            )
        return qml.state()

    assert_matches_oracle(circuit, random_angles(8), wires=4, **backend)


def steps_of(*operations):
    device = qml.device("inspan.qubit", devices="cpu")
    (tape,), _ = device.preprocess_transforms()([qml.tape.QuantumScript(operations)])
    return program_of(ParsedTape(tape, None).job).steps


def test_what_native_operations_cost():
    (trotter,) = steps_of(qml.TrotterProduct(heisenberg(9), 1.0, n=10))
    assert [len(block.masks) for block in trotter.blocks] == [2] * 2 * 8 * 10  # two halves a bond
    (excitation,) = steps_of(qml.FermionicDoubleExcitation(0.3, range(4), range(5, 9)))
    assert len(excitation.blocks) == 1
    assert steps_of(qml.GroverOperator(range(8))) == (ReflectionStep(0xFF, False),)
