"""Values from PennyLane, from frameworks and from callers that must not be taken on trust."""

from types import SimpleNamespace

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.exceptions import DeviceError

from tests.quantum.circuits import entangle, random_angles
from tests.quantum.oracle import assert_close, assert_matches_oracle, assert_same_derivatives

WIRES = range(5)


def ours(**options):
    return qml.device("inspan.qubit", devices="cpu", **options)


def real_then_complex(x):
    return qml.prod(qml.H(0), qml.CRX(x, [0, 1]), qml.RY(x, 1))


HOLDERS = {
    "product": real_then_complex,
    "inverse": lambda x: qml.pow(real_then_complex(x), -1),
    "nested": lambda x: qml.pow(qml.ctrl(qml.adjoint(real_then_complex(x)), 2, [0]), -2),
    "multiple": lambda x: qml.s_prod(1j, real_then_complex(x)),
    "sum": lambda x: qml.sum(0.6 * real_then_complex(x), 0.3 * qml.X(2)),
    "exponential": lambda x: qml.exp(real_then_complex(x), 0.2j),
    "qsvt": lambda x: qml.QSVT(real_then_complex(x), [qml.RZ(0.3, 0), qml.RZ(0.5, 0)]),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("use", ["gate", "observable"])
@pytest.mark.parametrize("name", HOLDERS)
def test_a_product_keeps_its_imaginary_part_under_torch(name, use, requires_grad):
    def circuit(x):
        entangle(random_angles(10), WIRES)
        op = HOLDERS[name](x)
        return qml.state() if use == "gate" else qml.expval(op)

    def exact(x):
        """From the matrix that NumPy gives."""
        op = HOLDERS[name](x)
        matrix = qml.matrix(op, WIRES)
        state = qml.matrix(entangle, WIRES)(random_angles(10), WIRES)[:, 0]
        return matrix @ state if use == "gate" else np.vdot(state, matrix @ state).real

    x = torch.tensor(0.7, dtype=torch.float64, requires_grad=requires_grad)
    result = qml.QNode(circuit, ours(wires=WIRES))(x)
    assert_close(result.detach(), exact(0.7))
    if requires_grad:
        slope = (exact(0.7 + 1e-6) - exact(0.7 - 1e-6)).sum() / 2e-6
        assert_close(torch.autograd.grad(result.sum().real, x)[0], slope.real, 1e-8)


COMPLEX_GATES = {
    "RX": lambda t: qml.RX(t, 0),
    "batch": lambda t: qml.RY(qml.math.stack([t, 2 * t]), 0),
    "controlled inverse": lambda t: qml.ctrl(qml.adjoint(qml.RY(t, 0)), [1, 2], [0, 1]),
    "IsingXX": lambda t: qml.IsingXX(t, [0, 1]),
    "wide": lambda t: qml.MultiRZ(t, WIRES),
    "template": lambda t: qml.AngleEmbedding(qml.math.stack([t, 2 * t]), [0, 1]),
    "evolve": lambda t: qml.evolve(qml.X(0) @ qml.Y(1), t),
}


def complex_circuit(name, measure):
    def circuit(t):
        entangle(random_angles(10), WIRES)
        COMPLEX_GATES[name](t)
        return measure()

    return circuit


@pytest.mark.parametrize("measure", [qml.state, lambda: qml.expval(qml.Z(0) @ qml.X(1))])
@pytest.mark.parametrize("name", COMPLEX_GATES)
def test_a_complex_angle_has_both_derivatives(name, measure):
    assert_matches_oracle(complex_circuit(name, measure), np.array(0.4 + 0j), wires=WIRES)


def test_a_complex_global_phase(interface):
    circuit = qml.QNode(lambda t: (qml.GlobalPhase(t), qml.state())[1], ours(wires=1))
    assert_same_derivatives(
        lambda t: circuit(t)[0], lambda t: qml.math.exp(-1j * t), [np.array(0.4 + 0j)], interface
    )


@pytest.mark.parametrize("name", ["RX", "IsingXX", "template"])
def test_a_holomorphic_jacobian(name, jax):
    circuit = qml.QNode(complex_circuit(name, qml.state), ours(wires=WIRES))
    oracle = qml.QNode(circuit.func, qml.device("default.qubit", wires=WIRES))
    expected = (oracle(0.4 + 1e-6) - oracle(0.4 - 1e-6)) / 2e-6
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert_close(jacobian(jax.jit(circuit), holomorphic=True)(0.4 + 0j), expected, 1e-8)


def test_shifts_of_a_complex_angle_warn():
    circuit = qml.QNode(complex_circuit("RX", qml.probs), ours(), diff_method="parameter-shift")
    with pytest.warns(UserWarning, match="only its derivative along the reals"):
        qml.jacobian(circuit)(qml.numpy.array(0.4 + 0j))


def tape_of(*measurements, angle=0.3):
    return qml.tape.QuantumScript([qml.RY(angle, 0), qml.RX(0.2, 1)], measurements)


Z, PROBS = qml.expval(qml.Z(0)), qml.probs(wires=[0])


@pytest.mark.parametrize(
    ("tape", "cotangents", "message"),
    [
        (tape_of(Z, Z), (1.0,), "each of 2 measurements, but got 1"),
        (tape_of(Z, Z), np.ones(3), "each of 2 measurements, but got 3"),
        (tape_of(Z, Z), 1.0, "each of 2 measurements, but got 1"),
        (tape_of(Z), np.ones(2), r"shape \(\), but got \(2,\)"),
        (tape_of(PROBS), np.ones(4), r"shape \(2,\), but got \(4,\)"),
        (tape_of(Z, angle=np.ones(3)), np.ones(2), r"shape \(3,\), but got \(2,\)"),
        (tape_of(PROBS, angle=np.ones(3)), np.ones((2, 3)), r"shape \(3, 2\), but got \(2, 3\)"),
        ([tape_of(Z)] * 2, [1.0] * 3, "each of 2 tapes, but got 3"),
    ],
)
def test_cotangents_must_fit_the_results(tape, cotangents, message):
    with pytest.raises(ValueError, match=message):
        ours().compute_vjp(tape, cotangents)


@pytest.mark.parametrize(
    ("tape", "tangents", "message"),
    [
        (tape_of(Z), (1.0,), "each of 2 trainable parameters, but got 1"),
        (tape_of(Z), (1.0,) * 3, "each of 2 trainable parameters, but got 3"),
        (tape_of(Z), (np.ones(2), 1.0), r"shape \(\), but got \(2,\)"),
        ([tape_of(Z)] * 2, [(1.0, 1.0)], "each of 2 tapes, but got 1"),
    ],
)
def test_tangents_must_fit_the_parameters(tape, tangents, message):
    with pytest.raises(ValueError, match=message):
        ours().compute_jvp(tape, tangents)


@pytest.mark.parametrize("cotangent", [2.0, (2.0,), np.array([2.0])])
def test_a_single_cotangent_may_be_wrapped(cotangent):
    assert_close(ours().compute_vjp(tape_of(Z), cotangent), [-2 * np.sin(0.3), 0])


def test_the_form_of_a_device_jacobian():
    jacobian = ours().compute_derivatives(tape_of(Z))
    assert [(type(entry), entry.shape) for entry in jacobian] == [(np.ndarray, ())] * 2
    assert_close(jacobian, [-np.sin(0.3), 0])
    assert ours().execute_and_compute_derivatives(tape_of()) == ((), ())


class WrongSize(qml.operation.Operator):
    @staticmethod
    def compute_matrix():
        return np.eye(2)


@pytest.mark.parametrize("wires", [2, 5])
@pytest.mark.parametrize("use", [qml.expval, lambda op: qml.state()])
def test_a_matrix_must_fit_its_wires(use, wires):
    with pytest.raises(ValueError, match=f"WrongSize acts on {wires} wires"):
        qml.QNode(lambda: use(WrongSize(wires=range(wires))), ours())()


def test_a_jax_that_pennylane_cannot_use_is_named(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("jax"), "core", SimpleNamespace())
    with pytest.warns(UserWarning, match=r"jax\.core\.is_concrete.*'jax<0\.11'"):
        ours()


def test_program_capture_and_qjit_name_the_cause(monkeypatch):
    device = ours()
    assert not hasattr(device, "qjit_capabilities")
    with monkeypatch.context() as patch:
        patch.setattr(qml.compiler, "active", lambda: True)
        with pytest.raises(DeviceError, match=r"qml\.qjit cannot compile.*jax<0\.11"):
            hasattr(device, "qjit_capabilities")
    monkeypatch.setattr(qml.capture, "enabled", lambda: True)
    with pytest.raises(DeviceError, match=r"jax==0\.7\.1.*qml\.capture\.disable"):
        device.setup_execution_config()
