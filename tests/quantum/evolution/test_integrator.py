"""The engine's part of a pulse, given its samples. It needs no JAX, so it runs on any GPU."""

import numpy as np
import pennylane as qml
import pytest
import torch
from scipy.integrate import solve_ivp

from inspan.quantum.ir.hamiltonians import NODES, PanelKind, interpolation
from inspan.quantum.plugin.convert.evolutions import evolution_of
from tests.quantum.evolution.nodes import ours, random_state
from tests.quantum.oracle import assert_close

KINDS = [PanelKind.VARYING, PanelKind.UNUSED, PanelKind.CONSTANT]
# By their X and Z masks: Z Z I + Y I X / 2, and I X I + 0.3.
SENTENCES = [{(0, 3): 1.0, (5, 1): 0.5}, {(2, 0): 1.0, (0, 0): 0.3}]
OPERATORS = [qml.Z(0) @ qml.Z(1) + 0.5 * qml.Y(0) @ qml.X(2), qml.X(1) + 0.3 * qml.I(0)]


def samples_of(seed):
    """[panel, node, operator]."""
    sizes, rates, phases = np.random.default_rng(seed).uniform(-6, 6, (3, len(KINDS), 1, 2))
    rates[2] = 0
    return sizes * np.sin(rates * NODES[:, None] + phases)


def solved(samples, start, width):
    matrices = np.array([qml.matrix(op, range(width)) for op in OPERATORS])
    for panel in samples[[0, 2]]:

        def slope(time, state, panel=panel):
            return -1j * (interpolation(np.array([time]))[0] @ panel) @ (matrices @ state)

        start = solve_ivp(slope, (0, 1), start, "DOP853", rtol=1e-13, atol=1e-15).y[:, -1]
    return start


@pytest.mark.parametrize(
    ("width", "dtype", "tolerance"),
    [(4, np.complex128, 1e-9), (4, np.complex64, 1e-4), (7, np.complex128, 1e-9)],
)
def test_a_state_and_its_gradient(backend, width, dtype, tolerance):
    """On 7 wires, it is the matrix that evolves."""
    start, weights = random_state(width, 0), random_state(width, 1)
    samples, direction = samples_of(2), samples_of(3) / 6

    def circuit(samples):
        qml.StatePrep(start, range(width))
        inputs = torch.cat([torch.tensor(KINDS), samples.ravel()])
        evolution_of(inputs, qml.wires.Wires(range(3)), SENTENCES, len(KINDS), 1e-9)
        return qml.state()

    tensor = torch.tensor(samples, requires_grad=True)
    state = ours(circuit, c_dtype=dtype, **backend)(tensor).to(torch.complex128)
    assert np.linalg.norm(state.numpy(force=True) - solved(samples, start, width)) < tolerance
    (state @ torch.tensor(weights)).real.backward()
    plus, minus = (solved(samples + h * direction, start, width) for h in (1e-4, -1e-4))
    slope = ((plus - minus) @ weights).real / 2e-4
    assert_close((tensor.grad.numpy() * direction).sum(), slope, max(tolerance, 1e-8))
