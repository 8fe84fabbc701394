"""The engine's part of a pulse, given its samples. It needs no JAX, so it runs on any GPU."""

import numpy as np
import pennylane as qml
import pytest
import torch
from numpy.polynomial import chebyshev
from scipy.integrate import solve_ivp
from scipy.sparse import vstack

from inspan.quantum.ir.hamiltonians import NODES, PanelKind
from inspan.quantum.plugin.convert.evolutions import evolution_of
from inspan.quantum.statevector.evolution.action import PauliAction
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


def integrated(panel, operators, start):
    matrices = vstack([op.sparse_matrix(range(len(start).bit_length() - 1)) for op in operators])
    series = chebyshev.chebfit(2 * NODES - 1, panel, len(NODES) - 1)

    def slope(time, state):
        products = (matrices @ state).reshape(len(operators), -1)
        return -1j * chebyshev.chebval(2 * time - 1, series) @ products

    return solve_ivp(slope, (0, 1), start, "DOP853", rtol=1e-13, atol=1e-15).y[:, -1]


def solved(samples, start):
    return integrated(samples[2], OPERATORS, integrated(samples[0], OPERATORS, start))


@pytest.mark.parametrize(
    ("width", "dtype", "tolerance"),
    [(4, np.complex128, 1e-9), (4, np.complex64, 1e-4), (7, np.complex128, 1e-9)],
)
def test_a_state_and_its_gradient(backend, width, dtype, tolerance):
    """On 7 wires, it is the matrix that evolves."""
    assert_right(width, tolerance, c_dtype=dtype, **backend)


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["cpu,cpu", pytest.param("cuda:0,cuda:0", marks=pytest.mark.gpu)])
def test_shards(pool):
    assert_right(3, 1e-9, devices=pool, shard=True)


def assert_right(width, tolerance, **options):
    start, weights = random_state(width, 0), random_state(width, 1)
    samples, direction = samples_of(2), samples_of(3) / 6

    def circuit(samples):
        qml.StatePrep(start, range(width))
        inputs = torch.cat([torch.tensor(KINDS), samples.ravel()])
        evolution_of(inputs, qml.wires.Wires(range(3)), SENTENCES, len(KINDS), 1e-9)
        return qml.state()

    tensor = torch.tensor(samples, requires_grad=True)
    state = ours(circuit, **options)(tensor).to(torch.complex128)
    assert np.linalg.norm(state.numpy(force=True) - solved(samples, start)) < tolerance
    (state @ torch.tensor(weights)).real.backward()
    plus, minus = (solved(samples + h * direction, start) for h in (1e-4, -1e-4))
    slope = ((plus - minus) @ weights).real / 2e-4
    assert_close((tensor.grad.numpy() * direction).sum(), slope, max(tolerance, 1e-8))


@pytest.mark.parametrize("seed", range(12))
def test_the_error_is_within_the_tolerance(seed):
    """On one wire, the sum of the coefficients' sizes is nearly the norm, so little is to spare."""
    rng = np.random.default_rng(seed)
    sizes, tolerance = 10 ** rng.uniform(-2, 1.3, 2), 10 ** rng.uniform(-11, -3)
    samples = sizes * np.sin(rng.uniform(0, 11, 2) * NODES[:, None] + rng.uniform(0, 6, 2))

    def circuit():
        inputs, sentences = np.append(PanelKind.VARYING, samples), [{(1, 0): 1.0}, {(0, 1): 1.0}]
        evolution_of(inputs, qml.wires.Wires(0), sentences, 1, tolerance)
        return qml.state()

    exact = integrated(samples, [qml.X(0), qml.Z(0)], np.array([1, 0j]))
    assert np.linalg.norm(ours(circuit)() - exact) < tolerance


def test_intermediate_times_cost_one_evolution(monkeypatch):
    evolved, own = [], PauliAction.leapfrog
    monkeypatch.setattr(PauliAction, "leapfrog", lambda *a: evolved.append(len(a[2])) or own(*a))
    samples, start = samples_of(2), random_state(3, 0)

    def circuit():
        qml.StatePrep(start, range(3))
        kinds = np.tri(4, 3, -1) * KINDS
        inputs = np.hstack([kinds, np.tile(samples.ravel(), (4, 1))])
        evolution_of(inputs, qml.wires.Wires(range(3)), SENTENCES, len(KINDS), 1e-10)
        return qml.state()

    first = integrated(samples[0], OPERATORS, start)
    assert_close(ours(circuit)(), [start, first, first, solved(samples, start)])
    assert set(evolved) == {1}
