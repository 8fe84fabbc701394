"""The channels' definitions, against PennyLane's Kraus matrices."""

import numpy as np
import pennylane as qml
import pytest

from inspan.quantum.ir.channels import (
    NAMED_CHANNELS,
    RELAXATION,
    kraus_operators,
    transfer_derivatives,
    transfer_matrices,
)
from inspan.quantum.ir.circuit import Gate

CASES = [
    ("BitFlip", [0.2], ""),
    ("PhaseFlip", [0.9], ""),
    ("DepolarizingChannel", [0.3], ""),
    ("PauliError", [0.3], "Y"),
    ("PauliError", [0.3], "Z"),
    ("AmplitudeDamping", [0.4], ""),
    ("GeneralizedAmplitudeDamping", [0.4, 0.3], ""),
    ("PhaseDamping", [0.6], ""),
    ("ResetError", [0.1, 0.3], ""),
]
every_case = pytest.mark.parametrize(("name", "strengths", "word"), CASES)


def superoperator(operators):
    return sum(np.kron(each, each.conj()) for each in operators)


def spread(matrices):
    """The superoperator of one wire's transfer matrices."""
    whole = np.zeros((4, 4))
    whole[np.ix_([0, 3], [0, 3])], whole[np.ix_([1, 2], [1, 2])] = matrices
    return whole


def test_every_channel_has_a_case():
    assert {name for name, *_ in CASES} | {RELAXATION} == NAMED_CHANNELS


@every_case
def test_both_forms_are_pennylanes_channel(name, strengths, word):
    gate, values = Gate(name, (0,), word=word), np.array(strengths)
    expected = superoperator(getattr(qml, name)(*word, *strengths, wires=0).kraus_matrices())
    np.testing.assert_allclose(superoperator(kraus_operators(gate, values)), expected, atol=1e-12)
    np.testing.assert_allclose(spread(transfer_matrices(gate, values)), expected, atol=1e-12)


@every_case
def test_a_conditional_channel_is_switched_by_its_last_strength(name, strengths, word):
    gate = Gate(name, (0,), word=word, conditional=True)
    values = np.array([[*strengths, 1], [0] * (len(strengths) + 1)], float).T
    plain = transfer_matrices(gate._replace(conditional=False), np.array(strengths))
    np.testing.assert_allclose(transfer_matrices(gate, values), [plain, [np.eye(2)] * 2])
    np.testing.assert_allclose(superoperator(kraus_operators(gate, values)[1]), np.eye(4))


@every_case
def test_derivatives_match_differences(name, strengths, word):
    gate, values = Gate(name, (0,), word=word), np.array(strengths)
    expected = [
        (transfer_matrices(gate, values + step) - transfer_matrices(gate, values - step)) / 2e-6
        for step in 1e-6 * np.eye(len(values))
    ]
    np.testing.assert_allclose(transfer_derivatives(gate, values), expected, atol=1e-8)


@pytest.mark.parametrize("strengths", [(0, 1), (1, 0), (0.5, 0.5), (0, 0)])
def test_kraus_operators_of_a_certain_reset(strengths):
    gate, values = Gate("ResetError", (0,)), np.array(strengths, float)
    expected = spread(transfer_matrices(gate, values))
    np.testing.assert_allclose(superoperator(kraus_operators(gate, values)), expected, atol=1e-15)


def test_full_damping_has_an_infinite_slope_only_off_the_diagonal():
    (slopes,) = transfer_derivatives(Gate("AmplitudeDamping", (0,)), np.ones(1))
    np.testing.assert_array_equal(slopes, [[[0, 1], [0, -1]], [[-np.inf, 0], [0, -np.inf]]])


@pytest.mark.parametrize("t2", [0.9, 2.1])
def test_thermal_relaxation_is_a_relaxation(t2):
    reset, gate = 1 - np.exp(-0.4 / 1.3), Gate(RELAXATION, (0,))
    values = np.array([0.8 * reset, 0.2 * reset, np.exp(-0.4 / t2)])
    expected = superoperator(qml.ThermalRelaxationError(0.2, 1.3, t2, 0.4, 0).kraus_matrices())
    np.testing.assert_allclose(superoperator(kraus_operators(gate, values)), expected, atol=1e-12)
    np.testing.assert_allclose(spread(transfer_matrices(gate, values)), expected, atol=1e-12)
