"""Any hashable label must give the results that integers give. A device may also have no wires."""

import numpy as np
import pennylane as qml
import pytest

from tests.quantum.circuits import KINDS, apply_kind, entangle, hermitian, random_angles
from tests.quantum.oracle import assert_close, assert_same_derivatives

# Split up, each of these would name wires of the others, or the integer wires.
LABELS = [(0,), (0, 1), (1, 0), 0, 1]
NUMBERS = list(range(len(LABELS)))


def word(letters, wires):
    return qml.prod(*(getattr(qml, p)([w]) for p, w in zip(letters, wires, strict=False)))


def hamiltonian(wires):
    return 0.3 * word("XY", wires) + 0.4 * word("Z", wires) + 0.2 * word("IXX", wires)


def measure_and_condition(angles, wires):
    qml.cond(qml.measure(wires[:1], reset=True), qml.RY)(angles[0], wires[1:2])
    qml.cond(qml.measure(wires[2:3]), qml.FermionicSWAP)(angles[1], wires[:2])


TEMPLATES = {
    "strong": lambda a, w: qml.StronglyEntanglingLayers(a[:9].reshape(1, 3, 3), w[:3]),
    "strong on one": lambda a, w: qml.StronglyEntanglingLayers(a[:3].reshape(1, 1, 3), w[:1]),
    "basic": lambda a, w: qml.BasicEntanglerLayers(a[:6].reshape(2, 3), w[:3]),
    "angles": lambda a, w: qml.AngleEmbedding(a[:3], w[:3]),
    "iqp": lambda a, w: qml.IQPEmbedding(a[:3], w[:3]),
    "qaoa": lambda a, w: qml.QAOAEmbedding(a[:3], a[3:9].reshape(1, 6), w[:3]),
    "two design": lambda a, w: qml.SimplifiedTwoDesign(a[:3], a[3:7].reshape(1, 2, 2), w[:3]),
    "basis": lambda a, w: qml.BasisEmbedding([1, 0, 1], w[:3]),
    "amplitudes": lambda a, w: qml.StatePrep(np.arange(1, 9), w[:3], normalize=True),
    "permute": lambda a, w: qml.Permute(w[::-1], w),
    "uccsd": lambda a, w: qml.UCCSD(a[:2], w[:4], [w[:3]], [[w[:2], w[2:4]]], [1, 1, 0, 0]),
    "kupccgsd": lambda a, w: qml.kUpCCGSD(a[:6].reshape(1, 6), w[:4], init_state=[1, 1, 0, 0]),
    "trotter": lambda a, w: qml.TrotterProduct(hamiltonian(w), a[0], n=2, order=2),
    "evolve": lambda a, w: qml.evolve(word("X", w), a[0]),
    "approximate": lambda a, w: qml.ApproxTimeEvolution(hamiltonian(w), a[0], 2),
    "select": lambda a, w: qml.Select([qml.X(w[:1]), qml.RY(a[0], w[1:2])], w[2:3]),
    "estimation": lambda a, w: qml.QuantumPhaseEstimation(qml.RY(a[0], w[:1]), None, w[1:3]),
    "conditions": measure_and_condition,
}
MEASUREMENTS = {
    "expval": lambda w: qml.expval(hamiltonian(w)),
    "var": lambda w: qml.var(hermitian(*w[:4]) + word("X", w)),
    "projector": lambda w: qml.expval(qml.Projector([0, 1, 1, 0], w[:4])),
    "probs": lambda w: qml.probs(wires=w[1::-1]),
    "rotated": lambda w: qml.probs(op=word("YX", w)),
    "hadamard": lambda w: qml.probs(op=qml.Hadamard(w[:1])),
    "all": lambda w: qml.probs(),
    "state": lambda w: qml.state(),
    "density": lambda w: qml.density_matrix(w[:1]),
    "purity": lambda w: qml.purity(w),
    "entropy": lambda w: qml.vn_entropy(w[:1]),
    "information": lambda w: qml.mutual_info(w[:1], w[1:]),
}


def qnode(gates, measure, wires, name="inspan.qubit", **options):
    def circuit(angles):
        entangle(angles, wires)
        gates(angles, wires)
        entangle(angles[::-1] if isinstance(angles, np.ndarray) else 2 * angles, wires)
        return measure(wires)

    # default.qubit needs wires to spare for deferred measurements.
    device = qml.device(name, wires=None if name == "default.qubit" else wires, seed=1)
    return qml.QNode(circuit, device, **options)


def assert_like_numbers(gates, measure, **options):
    ours = qnode(gates, measure, LABELS, **options)
    oracle = qnode(gates, measure, NUMBERS, "default.qubit")
    # Where PennyLane has no shift rule, it takes finite differences.
    tolerance = 1e-8 if options.get("diff_method") == "parameter-shift" else 1e-10
    assert_same_derivatives(ours, oracle, [random_angles(10)], "torch", tolerance)


def probabilities(wires):
    return qml.probs(wires=wires[:2])


@pytest.mark.parametrize("diff_method", ["adjoint", "parameter-shift"])
@pytest.mark.parametrize("controls", [0, 1])
def test_every_gate(controls, diff_method):
    def gates(angles, wires):
        rng = np.random.default_rng(0)
        for kind in KINDS:
            apply_kind(kind, angles, wires, rng, controls)

    if diff_method == "adjoint":
        assert_like_numbers(gates, probabilities)
        return
    # The forward pass has the decompositions for shifts, of which there would be thousands.
    angles = qml.numpy.array(random_angles(10))
    results = [
        qnode(gates, probabilities, wires, diff_method=diff_method)(angles)
        for wires in (LABELS, NUMBERS)
    ]
    assert_close(*results)


@pytest.mark.parametrize("diff_method", ["adjoint", "parameter-shift"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_templates(name, diff_method):
    assert_like_numbers(TEMPLATES[name], probabilities, diff_method=diff_method)


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_exact_measurements(name):
    def measure(wires):
        # Backpropagation through the entropy of a pure state gives NaN on default.qubit.
        return MEASUREMENTS[name](wires), probabilities(wires)

    results = [
        qnode(lambda *_: None, measure, wires, device)(random_angles(10))[0]
        for wires, device in ((LABELS, "inspan.qubit"), (NUMBERS, "default.qubit"))
    ]
    assert_close(*results, 1e-9)


@pytest.mark.parametrize("mcm_method", ["deferred", "one-shot"])
def test_samples(mcm_method):
    def measure(wires):
        outcome = qml.measure(wires[:1])
        return (
            *(qml.sample(each) for each in (hamiltonian(wires), hermitian(wires[1]), outcome)),
            qml.sample(wires=wires[:2]),
            *(MEASUREMENTS[name](wires) for name in ("expval", "rotated", "hadamard", "all")),
        )

    ours, numbered = (
        qml.set_shots(qnode(measure_and_condition, measure, wires, mcm_method=mcm_method), 50)
        for wires in (LABELS, NUMBERS)
    )
    for pair in zip(ours(random_angles(10)), numbered(random_angles(10)), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("wires", [0, None])
def test_no_wires(wires, backend, interface):
    def circuit(phase):
        qml.GlobalPhase(phase)
        return qml.state(), qml.probs()

    ours = qml.QNode(circuit, qml.device("inspan.qubit", wires=wires, **backend))

    def exact(phase):
        return qml.math.exp(-1j * phase), qml.math.ones_like(phase)

    assert_same_derivatives(ours, exact, [np.array(0.5)], interface)
    assert [np.shape(result) for result in ours(0.5)] == [(1,), (1,)]
    tape = qml.tape.QuantumScript([qml.GlobalPhase(0.5)], [qml.state()])
    assert_close(ours.device.execute(tape), [np.exp(-0.5j)])


def test_shots_of_no_wires_have_no_bits():
    circuit = qml.QNode(
        lambda: (qml.sample(), qml.probs(), qml.counts()), qml.device("inspan.qubit")
    )
    samples, probabilities, counts = qml.set_shots(circuit, 3)()
    assert (samples.shape, probabilities.tolist(), counts) == ((3, 0), [1], {"": 3})


@pytest.mark.parametrize("reset", [False, True])
def test_postselection(reset):
    assert_like_numbers(lambda _, w: qml.measure(w[1:2], reset, postselect=1), probabilities)
