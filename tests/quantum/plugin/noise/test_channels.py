"""The results and gradients of inspan.mixed, against `default.mixed` and exact superoperators."""

import numpy as np
import pennylane as qml
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.quantum.circuits import (
    KINDS,
    apply_kind,
    entangle,
    hermitian,
    random_amplitudes,
    random_angles,
    random_hamiltonian,
)
from tests.quantum.oracle import assert_close, assert_same_derivatives
from tests.quantum.plugin.noise.channels import (
    CHANNELS,
    ONE_STRENGTH,
    Leak,
    assert_agree,
    assert_matches_default,
    default,
    mixed,
    random_density,
    random_kraus,
    share,
)

WIRES = range(4)
MEASUREMENTS = {
    "word": lambda: qml.expval(qml.X(0) @ qml.Y(2)),
    "sum": lambda: qml.expval(random_hamiltonian(list(WIRES), 6, np.random.default_rng(1))),
    "matrix": lambda: qml.expval(hermitian(2, 0)),
    "wide matrix": lambda: qml.expval(hermitian(3, 1, 0, 2)),
    "projector": lambda: qml.expval(qml.Projector([1, 0], [3, 1])),
    "var": lambda: qml.var(qml.X(1) + 0.4 * qml.Z(1) @ qml.Y(3)),
    "var of a matrix": lambda: qml.var(hermitian(1, 2)),
    "probs": lambda: qml.probs([2, 0]),
    "all probs": qml.probs,
    "rotated probs": lambda: qml.probs(op=qml.X(1) @ qml.Y(0)),
    "state": qml.state,
    "density_matrix": lambda: qml.density_matrix([3, 1]),
    "purity": lambda: qml.purity([0, 1, 3]),
    "vn_entropy": lambda: qml.vn_entropy([2, 0, 1], log_base=2),
    "mutual_info": lambda: qml.mutual_info([0], [3, 2]),
}


def surrounded(angles, middle):
    """Noise at the end gives the state full rank, so that entropies have derivatives."""
    entangle(angles, WIRES)
    middle()
    entangle(angles[4:], WIRES)
    for wire in WIRES:
        qml.DepolarizingChannel(0.2, wire)


@pytest.mark.parametrize("kind", CHANNELS, ids=lambda kind: f"{kind.name}-{kind.width}")
def test_each_channel(kind, backend):
    def circuit(angles, own):
        surrounded(angles, lambda: apply_kind(kind, own, [2, 0, 3], np.random.default_rng(4)))
        return qml.state()

    assert_matches_default(circuit, random_angles(12), random_angles(4, 1), wires=4, **backend)


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_each_measurement(name, backend):
    def circuit(angles):
        surrounded(angles, lambda: qml.AmplitudeDamping(share(angles[0]), 1))
        return MEASUREMENTS[name]()

    assert_matches_default(circuit, random_angles(12), wires=4, interface="autograd", **backend)


@given(
    st.lists(st.one_of(st.sampled_from(KINDS), st.sampled_from(CHANNELS)), min_size=4, max_size=12),
    st.lists(st.sampled_from(list(MEASUREMENTS)), min_size=1, max_size=3),
    st.sampled_from(["torch", "autograd"]),
    st.integers(0, 2**16),
)
@settings(max_examples=30, deadline=None, derandomize=True)
@pytest.mark.slow
def test_any_gates_channels_and_measurements(kinds, names, interface, seed):
    def circuit(angles):
        def middle():
            rng = np.random.default_rng(seed)
            for kind in kinds:
                own = [angles[k] for k in rng.integers(len(angles), size=kind.angles)]
                apply_kind(kind, own, rng.permutation(4).tolist(), rng)

        surrounded(angles, middle)
        return [MEASUREMENTS[name]() for name in names]

    assert_matches_default(circuit, random_angles(12, seed), wires=4, interface=interface)


@pytest.mark.parametrize("scale", [0.02, 1.9])
@pytest.mark.slow
def test_200_channels_deep(scale, backend):
    """Weak noise can be undone all the way back, and strong noise cannot."""

    def circuit(angles, strengths):
        for k in range(200):
            qml.RY(angles[k], k % 3)
            qml.CNOT([k % 3, (k + 1) % 3])
            getattr(qml, ONE_STRENGTH[k % 5])(scale * share(strengths[k]), k % 3)
        return qml.expval(qml.Z(0) + qml.X(1)), qml.probs([2])

    assert_matches_default(circuit, random_angles(200), random_angles(200, 1), **backend)


def unit(row, column):
    return np.outer(np.eye(2)[row], np.eye(2)[column])


def sandwich(matrix, rho):
    matrix = torch.tensor(np.kron(matrix, np.eye(2)), dtype=rho.dtype)
    return matrix @ rho @ matrix.mH


def relaxed(rho, down, up, coherence):
    kept = [sandwich(unit(bit, bit), rho) for bit in (0, 1)]
    moved = down * sandwich(unit(0, 1), rho) + up * sandwich(unit(1, 0), rho)
    return (1 - up) * kept[0] + (1 - down) * kept[1] + moved + coherence * (rho - sum(kept))


def flipped(rho, strength, paulis):
    errors = sum(sandwich(pauli.compute_matrix(), rho) for pauli in paulis) / len(paulis)
    return (1 - strength) * rho + strength * errors


# Each channel on the first of two wires, with no root of a strength other than √(1 - γ).
EXACT = {
    "BitFlip": lambda rho, p: flipped(rho, p, [qml.X]),
    "PhaseFlip": lambda rho, p: flipped(rho, p, [qml.Z]),
    "DepolarizingChannel": lambda rho, p: flipped(rho, p, [qml.X, qml.Y, qml.Z]),
    "PauliError": lambda rho, p: flipped(rho, p, [qml.Y]),
    "AmplitudeDamping": lambda rho, g: relaxed(rho, g, 0, (1 - g).sqrt()),
    "PhaseDamping": lambda rho, g: relaxed(rho, 0, 0, (1 - g).sqrt()),
    "GeneralizedAmplitudeDamping": lambda rho, g, p: relaxed(
        rho, g * (1 - p), g * p, (1 - g).sqrt()
    ),
    "ResetError": lambda rho, p0, p1: relaxed(rho, p0, p1, 1 - p0 - p1),
    "ThermalRelaxationError": lambda rho, pe, t1, t2, tg: relaxed(
        rho, (1 - pe) * (1 - (-tg / t1).exp()), pe * (1 - (-tg / t1).exp()), (-tg / t2).exp()
    ),
}
ENDS = [
    *((name, [end]) for name in (*ONE_STRENGTH, "PauliError") for end in (0, 1)),
    ("DepolarizingChannel", [0.75]),  # These three have no inverse either.
    ("BitFlip", [0.5]),
    ("PhaseFlip", [0.5]),
    *(("GeneralizedAmplitudeDamping", [g, p]) for g in (0, 1) for p in (0, 1)),
    *(("ResetError", pair) for pair in ([0, 0], [1, 0], [0, 1], [0.5, 0.5])),
    ("ThermalRelaxationError", [0, 1, 2, 0]),
    ("ThermalRelaxationError", [1, 1, 2, 40]),
]


@pytest.mark.parametrize(("name", "strengths"), ENDS)
def test_strengths_at_the_ends_of_their_range(name, strengths, backend):
    """`default.mixed` adds an epsilon under its roots. Full damping has no derivative by γ."""
    is_smooth = "Damping" not in name or strengths[0] < 1
    operators = ["Y"] * (name == "PauliError")

    def own(values):
        return [values[0] if is_smooth else values[0].detach(), *values[1:]]

    def circuit(angles, values):
        entangle(angles, [0, 1])
        getattr(qml, name)(*operators, *own(values), wires=0)
        entangle(angles[4:], [0, 1])
        return qml.state()

    def oracle(angles, values):
        first, second = (qml.matrix(entangle, [0, 1])(angles[k:], [0, 1]) for k in (0, 4))
        rho = EXACT[name](torch.outer(first[:, 0], first[:, 0].conj()), *own(values))
        return second @ rho @ second.mH

    arguments = random_angles(8), np.array(strengths, float)
    assert_same_derivatives(qml.QNode(circuit, mixed(2, **backend)), oracle, arguments, "torch")


def test_full_damping_has_a_derivative_where_only_populations_matter():
    @qml.qnode(mixed())
    def circuit(gamma):
        qml.RY(0.7, 0)
        qml.AmplitudeDamping(gamma, 0)
        return qml.expval(qml.Z(0))

    assert_close(qml.grad(circuit)(qml.numpy.array(1.0)), 1 - np.cos(0.7))


def test_a_wide_pauli_error_is_a_mixture_of_two_circuits(backend):
    def circuit(angles, word=None):
        def middle():
            if word is None:
                qml.PauliError("YXIZ", share(angles[0]), [3, 0, 1, 2])
            else:
                qml.PauliRot(np.pi, word, [3, 0, 1, 2])

        surrounded(angles, middle)
        return qml.state()

    def oracle(angles):
        kept, changed = (default(circuit, 4)(angles, word) for word in ("IIII", "YXIZ"))
        return kept + share(angles[0]) * (changed - kept)

    assert_agree(qml.QNode(circuit, mixed(4, **backend)), oracle, [random_angles(12)])


def test_a_users_own_channel(interface, backend):
    def circuit(angles):
        entangle(angles, [0, 1])
        Leak(angles[4], 1)
        return qml.state()

    def oracle(angles):
        vector = default(lambda: (entangle(angles, [0, 1]), qml.state())[1], 2)()
        wide = [qml.math.kron(np.eye(2), k) for k in Leak.compute_kraus_matrices(angles[4])]
        return sum(k @ vector @ qml.math.conj(k).T for k in wide)

    assert_agree(qml.QNode(circuit, mixed(2, **backend)), oracle, [random_angles(5)], interface)


def test_trained_kraus_matrices(backend):
    class Given(qml.operation.Channel):  # QubitChannel's constructor takes no trained tensor.
        compute_kraus_matrices = staticmethod(list)

    def after(kraus, rho):
        return sum(k @ rho @ k.mH for k in kraus)

    @qml.qnode(mixed(**backend))
    def circuit(kraus, rho):
        qml.QubitDensityMatrix(rho, ["a", "b"])
        Given(kraus, wires=["a", "b"])
        return qml.state()

    rng = np.random.default_rng(0)
    arguments = np.array(random_kraus(2, rng)), random_density(2, rng)
    assert_same_derivatives(circuit, after, arguments, "torch")


@pytest.mark.parametrize("wires", [None, ["b", 3, "a", "idle"]])
def test_prepared_states_and_labels(wires):
    def circuit(angles):
        qml.StatePrep(random_amplitudes(2, np.random.default_rng(0)), ["a", 3])
        entangle(angles, [3, "b", "a"])
        qml.PhaseDamping(0.3, "b")
        return qml.state(), qml.probs()

    assert_matches_default(circuit, random_angles(6), wires=wires)


def test_a_density_matrix_on_all_wires_follows_their_order():
    """`default.mixed` ignores the order in this case."""
    first, second = (random_density(1, np.random.default_rng(seed)) for seed in (0, 1))
    tape = qml.tape.QuantumScript(
        [qml.QubitDensityMatrix(np.kron(first, second), [1, 0])], [qml.state()]
    )
    assert_close(mixed(2).execute(tape), np.kron(second, first))


def test_the_numbers_of_observables(interface):
    def circuit(angles, weights):
        surrounded(angles, lambda: None)
        words = [qml.X(0) @ qml.Z(1), qml.Y(2), qml.Z(3) @ qml.Z(0)]
        return qml.expval(qml.dot(weights, words)), qml.var(qml.dot(weights, words))

    def oracle(angles, weights):
        rho = default(lambda: (surrounded(angles, lambda: None), qml.state())[1], 4)()
        words = [qml.X(0) @ qml.Z(1), qml.Y(2), qml.Z(3) @ qml.Z(0)]
        matrix = sum(weights[k] * word.matrix(WIRES) for k, word in enumerate(words))
        mean, square = (qml.math.real(qml.math.trace(m @ rho)) for m in (matrix, matrix @ matrix))
        return mean, square - mean**2

    arguments = random_angles(12), random_angles(3, 1)
    assert_agree(qml.QNode(circuit, mixed(4)), oracle, arguments, interface)


def test_a_batch_of_angles_and_strengths(backend):
    def circuit(angles, strengths):
        qml.RY(angles, 0)
        qml.CNOT([0, 1])
        qml.GeneralizedAmplitudeDamping(strengths, 0.2, 1)
        qml.ThermalRelaxationError(0.1, 2.0, 1.5, strengths, 0)
        return qml.density_matrix([0, 1])

    def oracle(angles, strengths):
        return qml.math.stack([default(circuit)(angles[k], strengths[k]) for k in range(3)])

    arguments = random_angles(3), share(random_angles(3, 1))
    assert_agree(qml.QNode(circuit, mixed(**backend)), oracle, arguments)


@pytest.mark.slow
def test_single_precision(backend):
    def circuit(angles):
        surrounded(angles, lambda: qml.AmplitudeDamping(share(angles[0]), 1))
        return qml.probs([0, 1]), qml.expval(qml.X(2))

    ours = qml.QNode(circuit, mixed(c_dtype=np.complex64, **backend))
    assert_agree(ours, default(circuit), [random_angles(12)], "autograd", tolerance=1e-5)
