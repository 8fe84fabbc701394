"""Circuits of every kind are traced once, and agree with `default.qubit`."""

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane import math

from inspan.quantum import jit
from tests.quantum.circuits import (
    entangle,
    hermitian,
    random_angles,
    random_gates,
    random_hamiltonian,
)
from tests.quantum.jitting import Jitted, pennylane_calls
from tests.quantum.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("error:jit runs")

WIRES = range(3)
ENERGY = random_hamiltonian(list(WIRES), 6, np.random.default_rng(0))
COMMUTING = 0.3 * qml.Z(0) @ qml.Z(1) - 0.8 * qml.X(2)
CIRCUITS = {}


def case(*shapes):
    return lambda circuit: CIRCUITS.setdefault(circuit.__name__, (circuit, shapes))


@case((2, 3, 3))
def layers(weights):
    qml.StronglyEntanglingLayers(weights, WIRES)
    return qml.expval(ENERGY)


@case((2, 2))
def qaoa(angles):
    for wire in WIRES:
        qml.Hadamard(wire)
    for gamma, beta in angles:
        qml.IsingZZ(2 * gamma, [0, 1])
        qml.IsingZZ(-gamma / 3 + 1, [1, 2])
        for wire in WIRES:
            qml.RX(np.pi - beta, wire)
    return qml.expval(ENERGY)


@case((2, 3), (5, 3))
def batch(weights, inputs):
    qml.AngleEmbedding(inputs * np.pi, WIRES)
    qml.BasicEntanglerLayers(weights, WIRES)
    qml.RY(inputs.T[1], 0)
    return [qml.expval(qml.Z(wire)) for wire in WIRES]


@case((6, 4), (4,))
def preprocessing(matrix, features):
    angles = math.tanh(matrix @ features)
    entangle(math.concatenate([angles[3:], math.sin(angles[:3]) ** 2]), WIRES)
    qml.CRY(features[0] * features[-1], [0, 2])
    return qml.probs([2, 0])


@case((3,))
def closed_over_arrays(weights):
    scales = math.convert_like(qml.numpy.array([0.5, -2.0, 3.0], requires_grad=False), weights)
    mixing = math.convert_like(qml.numpy.ones((3, 3), requires_grad=False).cumsum(0), weights)
    entangle(math.concatenate([scales * weights, math.cos(mixing @ weights)]), WIRES)
    return qml.expval(ENERGY)


@case((), ())
def stacked_scalars(first, second):
    qml.AngleEmbedding(math.stack([first, second, first - second]), WIRES, rotation="Y")
    qml.RX(math.stack([first, 2 * second]), 1)
    qml.RY(-math.sin(math.stack([first, second])[0] / 2) * 3, 2)
    return qml.expval(ENERGY)


@case((6,))
def measurements(angles):
    entangle(angles, WIRES)
    return (
        qml.var(ENERGY),
        qml.expval(hermitian(0, 2)),
        qml.purity([0]),
        qml.density_matrix([1]),
        qml.vn_entropy([2]),
        qml.state(),
    )


@case((6,), (2,))
def coefficients(angles, weights):
    entangle(angles, WIRES)
    observable = qml.X(0) @ qml.Y(1) * weights[0] + qml.Z(2) / weights[1]
    return qml.expval(observable), qml.var(observable)


@case((6,), (2,))
def hamiltonian(angles, weights):
    entangle(angles, WIRES)
    return qml.expval(qml.Hamiltonian(weights, [qml.X(0), qml.Z(1) @ qml.Z(2)]))


@case((4, 6), (6,))
def amplitudes(features, angles):
    qml.AmplitudeEmbedding(features, WIRES, pad_with=0.0, normalize=True)
    entangle(angles, WIRES)
    return qml.expval(ENERGY)


@case((6,), ())
def matrix(angles, angle):
    entangle(angles, WIRES)
    cos, sin = math.cos(angle), math.sin(angle)
    qml.QubitUnitary(math.stack([math.stack([cos, -sin]), math.stack([sin, cos])]), 1)
    return qml.expval(ENERGY)


@case((6,), ())
def evolution(angles, time):
    entangle(angles, WIRES)
    qml.TrotterProduct(ENERGY, time, n=2, order=2)
    qml.ApproxTimeEvolution(COMMUTING, time, 2)
    return qml.probs(WIRES)


@case((6,), (3,))
def templates(angles, features):
    qml.IQPEmbedding(features, WIRES)
    qml.QAOAEmbedding(features, math.reshape(angles, (1, 6)), WIRES)
    qml.SimplifiedTwoDesign(features, math.reshape(angles[:4], (1, 2, 2)), WIRES)
    qml.adjoint(qml.ctrl(qml.AngleEmbedding, 2))(features[:2], [0, 1])
    return qml.expval(ENERGY)


@case((6,))
def mid_circuit(angles):
    entangle(angles, WIRES)
    qml.cond(qml.measure(0, reset=True), qml.RX)(angles[0], 1)
    qml.measure(2, postselect=1)
    return qml.expval(qml.Y(1))


@case((8,))
def every_gate(angles):
    random_gates(angles, 4, 40, seed=3)
    return qml.probs(range(4))


@pytest.mark.parametrize("name", CIRCUITS)
def test_a_circuit_is_traced_once_and_matches_default_qubit(name, interface):
    circuit, shapes = CIRCUITS[name]
    jitted = Jitted(circuit)
    jitted.assert_right(shapes, interface)
    assert jitted.traces == 1


@pytest.mark.parametrize("name", [name for name in CIRCUITS if name != "every_gate"])
def test_numpy_arrays_give_numpy_results(name):
    circuit, shapes = CIRCUITS[name]
    jitted = Jitted(circuit)
    for seed in range(2):
        arguments = [random_angles(shape, (seed, k)) for k, shape in enumerate(shapes)]
        found, expected = jitted.ours(*arguments), jitted.oracle(*arguments)
        assert isinstance(found, list | tuple) == isinstance(expected, list | tuple)
        for pair in zip(*(qml.pytrees.flatten(each)[0] for each in (found, expected)), strict=True):
            assert isinstance(pair[0], np.ndarray | np.generic)
            assert_close(*pair)
    assert jitted.traces == 1


@pytest.mark.parametrize("name", ["layers", "qaoa", "batch", "preprocessing", "measurements"])
def test_every_back_end_replays(name, backend):
    circuit, shapes = CIRCUITS[name]
    Jitted(circuit, device=backend).assert_right(shapes, "torch")


@pytest.mark.parametrize("shard", [False, True])
def test_a_pool_replays(shard, interface, partition_small_jobs):
    circuit, shapes = CIRCUITS["batch"]
    jitted = Jitted(circuit, device={"devices": "cpu,cpu", "shard": shard})
    jitted.assert_right(shapes, interface)
    assert jitted.traces == 1


@pytest.mark.parametrize("name", ["layers", "qaoa", "batch", "coefficients"])
def test_a_warm_step_runs_none_of_pennylane(name):
    circuit, shapes = CIRCUITS[name]
    ours = Jitted(circuit).ours

    def step():
        results = ours(*(torch.tensor(random_angles(s), requires_grad=True) for s in shapes))
        sum(
            each.sum() for each in (results if isinstance(results, list | tuple) else [results])
        ).backward()

    with pennylane_calls() as cold:
        step()
    with pennylane_calls() as warm:
        step()
    assert cold
    assert warm == []


@pytest.mark.parametrize(
    "transform",
    [
        qml.transforms.merge_rotations,
        qml.transforms.cancel_inverses,
        qml.transforms.split_non_commuting,
        qml.transforms.broadcast_expand,
        qml.compile,
        lambda node: qml.transforms.decompose(node, gate_set={"RX", "RY", "RZ", "CNOT"}),
    ],
)
def test_transforms_are_traced_too(transform, interface):
    def circuit(angles, inputs):
        qml.RX(inputs, 0)
        entangle(angles, WIRES)
        qml.RZ(angles[0], 1)
        qml.RZ(angles[1], 1)
        return qml.expval(ENERGY), qml.expval(qml.X(0))

    jitted = Jitted(circuit, transform)
    jitted.assert_right(
        [(6,), (2,) if transform is qml.transforms.broadcast_expand else ()], interface
    )
    assert jitted.traces == 1


def test_a_gate_that_a_transform_dropped_at_zero_comes_back(interface):
    def circuit(angles):
        qml.RY(0.4, 0)
        qml.RY(angles[0], 1)
        qml.RY(angles[1], 1)
        return qml.expval(qml.Z(0) @ qml.X(1))

    jitted = Jitted(circuit, qml.transforms.merge_rotations)
    if interface == "torch":
        jitted.ours(torch.zeros(2, dtype=torch.float64))
        angles = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        (slope,) = torch.autograd.grad(jitted.ours(angles), angles)
    else:
        jitted.ours(np.zeros(2))
        slope = qml.grad(jitted.ours)(qml.numpy.zeros(2))
    assert_close(slope, [np.cos(0.4)] * 2)
    assert_close(jitted.ours(np.array([0.2, 0.3])), np.cos(0.4) * np.sin(0.5))


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_bits_are_data_too(convert):
    def circuit(bits):
        qml.BasisEmbedding(bits, WIRES)
        return qml.probs(WIRES)

    jitted = Jitted(circuit)
    for bits in np.ndindex(2, 2, 2):
        assert_close(jitted.ours(convert(bits)), jitted.oracle(convert(bits)))
    assert jitted.traces == 1
    with pytest.raises(ValueError, match="0s and 1s"):
        jitted.ours(convert([0, 2, 1]))


def test_a_state_that_is_not_normalised_is_still_refused():
    def circuit(state):
        qml.AmplitudeEmbedding(state, [0])
        return qml.probs([0])

    ours = Jitted(circuit).ours
    assert_close(ours(np.array([0.6, 0.8])), [0.36, 0.64])
    with pytest.raises(ValueError, match="norm 1"):
        ours(np.array([0.6, 0.6]))


def test_frameworks_and_numbers_mix():
    def circuit(weights, data, scale):
        entangle(weights * scale, WIRES)
        qml.RX(np.arcsin(data[0]) * scale, 0)
        qml.RY(weights[0] * data[1], 1)
        return {"energy": qml.expval(ENERGY), "probs": [qml.probs([0])]}

    jitted = Jitted(circuit)
    for seed in range(2):
        weights = torch.tensor(random_angles(6, seed), requires_grad=True)
        arguments = weights, random_angles(2, seed) / 4, 0.5 + seed
        found, expected = jitted.ours(*arguments), jitted.oracle(*arguments)
        assert_close(found["probs"][0].detach(), expected["probs"][0].detach())
        assert_close(
            *(torch.autograd.grad(each["energy"], weights)[0] for each in (found, expected))
        )
    assert jitted.traces == 1


def test_writes_in_place_reach_every_view():
    def circuit(inputs):
        angles = torch.zeros(6, dtype=torch.float64)
        upper = angles[3:]
        angles[:4] = inputs
        angles += 0.25
        entangle(torch.cat([upper, torch.nn.functional.relu(angles[:3] * 2, inplace=True)]), WIRES)
        return qml.expval(ENERGY)

    jitted = Jitted(circuit)
    jitted.assert_right([(4,)], "torch")
    assert jitted.traces == 1


def test_scaling_keeps_the_rounding_of_single_precision_and_the_digits_of_a_time_stamp():
    def circuit(single, stamp):
        qml.RX(single * 1234.567, 0)
        qml.RY((stamp - 1.7e9) * 1000 / 3, 0)
        return qml.expval(qml.Z(0))

    jitted = Jitted(circuit)
    for step in (0.123, 0.456):
        single, stamp = torch.tensor(step, dtype=torch.float32), np.float64(1.7e9 + step)
        angles = float(single * 1234.567), (stamp - 1.7e9) * 1000 / 3
        assert_close(jitted.ours(single, stamp), np.prod(np.cos(angles)))


def test_a_function_of_several_qnodes_is_one_trace(interface):
    def losses(device):
        first, second = (qml.QNode(CIRCUITS[name][0], device) for name in ("layers", "qaoa"))
        return lambda weights: second(weights[:, 0, :2] * first(weights)) ** 2

    jitted = Jitted(CIRCUITS["layers"][0])
    jitted.ours, jitted.oracle = jit(losses(jitted.device)), losses(qml.device("default.qubit"))
    jitted.assert_right([(2, 3, 3)], interface)


@pytest.mark.parametrize("shots", [50, (10, 20)])
@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_shots_are_drawn_anew_as_the_qnode_draws_them(shots, convert):
    def circuit(angles):
        entangle(2 * angles, WIRES)
        qml.cond(qml.measure(0), qml.RX)(angles[0], 1)
        return qml.sample(wires=[1, 2]), qml.expval(ENERGY), qml.counts(wires=[2])

    jitted = Jitted(circuit, device={"seed": 5}, node={"shots": shots})
    plain = qml.QNode(circuit, qml.device("inspan.qubit", devices="cpu", seed=5), shots=shots)
    for seed in (0, 0, 1):
        angles = convert(random_angles(6, seed))
        pairs = (qml.pytrees.flatten(node(angles))[0] for node in (jitted.ours, plain))
        for found, expected in zip(*pairs, strict=True):
            assert type(found) is type(expected)
            assert_close(found, expected)
    assert jitted.traces == 1


def test_tree_traversal_is_replayed():
    circuit, _ = CIRCUITS["mid_circuit"]
    jitted = Jitted(circuit, node={"mcm_method": "tree-traversal", "diff_method": None})
    for seed in range(2):
        assert_close(*(node(random_angles(6, seed)) for node in (jitted.ours, jitted.oracle)))
    assert jitted.traces == 1


@pytest.mark.parametrize("method", ["adjoint", "parameter-shift"])
def test_exact_methods_are_served_by_the_adjoint_method(method, interface):
    circuit, shapes = CIRCUITS["qaoa"]
    jitted = Jitted(circuit, node={"diff_method": method})
    jitted.assert_right(shapes, interface)
    assert jitted.traces == 1


@pytest.mark.parametrize("name", ["qaoa", "batch"])
@pytest.mark.slow
def test_jax_traces_once(name, jax):
    circuit, shapes = CIRCUITS[name]
    jitted = Jitted(circuit)

    def gradient(node, arguments):
        return jax.grad(lambda *each: jax.numpy.asarray(node(*each)).sum())(*arguments)

    for seed in range(2):
        arguments = [jax.numpy.asarray(random_angles(shape, seed)) for shape in shapes]
        assert_close(jitted.ours(*arguments), jitted.oracle(*arguments))
        assert_close(gradient(jitted.ours, arguments), gradient(jitted.oracle, arguments))
    assert jitted.traces == 1


def test_the_first_call_may_be_under_torch_func():
    circuit, (shape,) = CIRCUITS["qaoa"]
    jitted, angles = Jitted(circuit), torch.tensor(random_angles((3, *shape)))
    nodes = jitted.ours, jitted.oracle
    slopes = [torch.func.grad(jitted.oracle)(each) for each in angles]
    assert_close(torch.vmap(torch.func.grad(jitted.ours))(angles), torch.stack(slopes))
    assert_close(*(torch.autograd.functional.hessian(node, angles[0]) for node in nodes), 1e-8)
    assert jitted.traces == 1


def test_a_third_derivative_runs_as_the_plain_qnode():
    @jit
    @qml.qnode(qml.device("inspan.qubit"), diff_method="parameter-shift", max_diff=3)
    def cosine(x):
        qml.RX(x, 0)
        return qml.expval(qml.Z(0))

    x = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    with pytest.warns(UserWarning, match="its max_diff is 3"):
        y = cosine(x)
    for _ in range(3):
        (y,) = torch.autograd.grad(y, x, create_graph=True)
    assert_close(y.item(), np.sin(0.3))
