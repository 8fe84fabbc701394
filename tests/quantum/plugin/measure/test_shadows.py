"""Classical shadows. The oracles are `default.qubit`'s exact states and PennyLane's estimator."""

import tracemalloc

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.exceptions import DeviceError

import inspan
from inspan.quantum.statevector.sharded_shadows import ShardedShadow
from tests.quantum.circuits import entangle, hermitian, random_angles, random_hamiltonian
from tests.quantum.oracle import assert_close
from tests.quantum.plugin.measure.test_shots import bell, exact, run, scramble
from tests.quantum.statistics import assert_drawn_from, assert_mean_within_noise, assert_shadow_of


def shadow(wires, seed=5):
    return lambda: qml.classical_shadow(wires, seed=seed)


@pytest.mark.parametrize(
    ("width", "wires", "c_dtype"),
    [(1, [0], np.complex128), (4, [2, 0, 3, 1], np.complex128), (9, [7, 1, 4], np.complex64)],
)
def test_snapshots_follow_the_state(width, wires, c_dtype, backend):
    snapshots = run(lambda: scramble(width), shadow(wires), 40_000, c_dtype=c_dtype, **backend)
    assert_shadow_of(snapshots, exact(lambda: scramble(width), lambda: qml.density_matrix(wires)))


@pytest.mark.parametrize("c_dtype", [np.complex128, np.complex64])
def test_the_stabilisers_of_a_wide_state_always_hold(c_dtype, backend):
    def cluster():
        for wire in range(13):
            qml.Hadamard(wire)
        for wire in range(12):
            qml.CZ([wire, wire + 1])

    bits, recipes = run(cluster, shadow(range(13)), 2000, c_dtype=c_dtype, **backend)
    for wire in range(11):
        matches = (recipes[:, wire : wire + 3] == [2, 0, 2]).all(axis=1)
        assert matches.any()
        assert not (bits[matches, wire : wire + 3].sum(axis=1) % 2).any()


@pytest.mark.parametrize("shots", [7, (3, 5, 5)])
@pytest.mark.parametrize("name", ["inspan.qubit", "inspan.mixed"])
def test_the_recipes_and_the_form_are_default_qubits(name, shots):
    ours, theirs = (run(bell, shadow([1, 0]), shots, each) for each in (name, "default.qubit"))
    for found, expected in zip(ours, theirs, strict=True) if shots != 7 else [(ours, theirs)]:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert np.array_equal(found[1], expected[1])


def test_the_device_seeds_the_bits_and_the_measurement_the_recipes():
    first, again, other = (run(scramble, shadow(range(4)), 50, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert np.array_equal(first[1], other[1])
    assert not np.array_equal(first[0], other[0])
    unseeded = [run(scramble, shadow(range(4), None), 50)[1] for _ in range(2)]
    assert not np.array_equal(*unseeded)


def test_shadows_stand_beside_other_measurements():
    def measure():
        mean, first = qml.expval(qml.Y(1) @ qml.X(3)), shadow([3, 1])()
        return mean, first, qml.sample(wires=[1, 3]), shadow([1, 2, 0], 6)()

    mean, first, bits, second = run(scramble, measure, 20_000)
    assert_mean_within_noise(mean, exact(scramble, lambda: qml.expval(qml.Y(1) @ qml.X(3))), 1, 2e4)
    assert_drawn_from(bits, exact(scramble, lambda: qml.probs([1, 3])))
    for snapshots, wires in ((first, [3, 1]), (second, [1, 2, 0])):
        assert_shadow_of(snapshots, exact(scramble, lambda w=wires: qml.density_matrix(w)))


@pytest.mark.parametrize("method", ["one-shot", "deferred"])
def test_shadows_of_a_batch_after_mid_circuit_measurements(method):
    def circuit(x, measure):
        entangle(random_angles(6), "abc")
        qml.cond(qml.measure("a"), qml.RX)(x, "b")
        qml.measure("c", postselect=1)
        return measure()

    def state(x):
        node = qml.QNode(circuit, qml.device("default.qubit"))
        return node(x, lambda: qml.density_matrix(["b", "a"]))

    node = qml.QNode(circuit, qml.device("inspan.qubit", seed=0), shots=20_000, mcm_method=method)
    assert_shadow_of(node(0.4, shadow(["b", "a"])), state(0.4))
    means = node(np.array([0.4, 2.0]), lambda: qml.shadow_expval(qml.Y("b"), seed=1))
    for mean, x in zip(means, (0.4, 2.0), strict=True):
        expected = np.trace(state(x) @ qml.Y("b").matrix(["b", "a"])).real
        assert_mean_within_noise(mean, expected, 3, 2000)


@pytest.mark.parametrize("k", [1, 4, 7])
def test_estimates_are_pennylanes_from_the_same_snapshots(k):
    rng = np.random.default_rng(0)
    sums = [random_hamiltonian([2, 0, 3], 12, rng), qml.Y(1), 2 * qml.I(0) + qml.X(1) @ qml.Z(2)]
    for observable in (sums, sums[0], sums[1:2]):
        wires = qml.shadow_expval(observable).wires
        snapshots = qml.ClassicalShadow(*run(scramble, shadow(wires), 300), wire_map=list(wires))
        found = run(scramble, lambda h=observable: qml.shadow_expval(h, k, seed=5), 300)
        assert_close(found, snapshots.expval(observable, k))
        assert np.shape(found) == np.shape(snapshots.expval(observable, k))


def estimate(x):
    bell()
    qml.RX(x, 0)
    return qml.shadow_expval([qml.Z(0) @ qml.Z(1), qml.Y(0) @ qml.Z(1)], seed=2)


def test_estimates_have_shift_gradients(interface):
    node = qml.QNode(estimate, qml.device("inspan.qubit", seed=0), shots=20_000)
    if interface == "torch":
        slopes = torch.autograd.functional.jacobian(node, torch.tensor(0.5, dtype=torch.float64))
    else:
        slopes = qml.jacobian(node)(qml.numpy.array(0.5))
    for slope, expected in zip(slopes, (-np.sin(0.5), -np.cos(0.5)), strict=True):
        assert_mean_within_noise(float(slope), expected, 9 / 2, 20_000)


@pytest.mark.parametrize(
    "measure", [shadow([0, 1]), lambda: qml.shadow_expval([qml.Z(0) + qml.X(1)], seed=2)]
)
def test_shadows_under_jit(measure, jax):
    def node():
        def circuit(x):
            qml.RX(x, 0)
            bell()
            return measure()

        return qml.QNode(circuit, qml.device("inspan.qubit", seed=0), shots=30)

    plain, jitted = node(), inspan.quantum.jit(node())
    for x in (0.3, 0.9, 1.4):
        assert_close(jitted(np.array(x)), plain(x))
    assert_close(np.squeeze(jax.jit(node())(jax.numpy.array(0.3))), node()(0.3))


@pytest.mark.parametrize("members", [1, 3])
def test_a_seed_gives_the_same_shadow_however_the_work_is_cut(
    members, partition_small_jobs, monkeypatch
):
    def prepare():
        scramble(9)
        qml.RX(np.arange(3.0), 2)

    expected = run(prepare, shadow(range(8)), 200, devices="cpu")
    monkeypatch.setattr("inspan.quantum.statevector.branching.BATCH_BYTES", 1 << 9)
    assert np.array_equal(run(prepare, shadow(range(8)), 200, devices=["cpu"] * members), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("members", [2, 4])
@pytest.mark.parametrize(("name", "width"), [("inspan.qubit", 9), ("inspan.mixed", 5)])
def test_shards_give_the_same_shadow(name, width, members, device, monkeypatch):
    def prepare():
        scramble(width)
        qml.AmplitudeDamping(0.3, 0)
        entangle(random_angles(2 * width), range(width))

    def measure():
        return [shadow(wires)() for wires in ([3], [4, 0, 2, 1], range(width))]

    expected, ranks, draw = (
        run(prepare, measure, 25, name, devices="cpu"),
        set(),
        ShardedShadow.draw,
    )
    monkeypatch.setattr(
        ShardedShadow, "draw", lambda *given: ranks.add(given[0]._worker.shard) or draw(*given)
    )
    found = run(prepare, measure, 25, name, devices=[device] * members, shard=True)
    assert np.array_equal(np.dstack(found), np.dstack(expected))
    assert len(ranks) == members


def test_the_memory_plan_counts_each_wire_of_each_shot(limit_memory):
    def take(shots):
        run(lambda: scramble(8), shadow(range(8)), shots, devices="cpu")

    take(10)
    tracemalloc.start()
    take(50_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    limit_memory(peak)
    with pytest.raises(inspan.OutOfMemoryError):
        take(50_000)


def test_a_shadow_of_no_wires_estimates_a_constant():
    assert run(bell, lambda: qml.shadow_expval(2.5 * qml.I()), 5) == 2.5


@pytest.mark.parametrize(
    ("measure", "shots", "error", "message"),
    [
        (shadow([0]), None, DeviceError, "without shots"),
        (lambda: qml.shadow_expval(qml.X(0)), None, DeviceError, "without shots"),
        (lambda: qml.shadow_expval(qml.X(0), k=0), 5, ValueError, "at least 1"),
        (lambda: qml.shadow_expval(hermitian(0, 1, 2, 3)), 5, ValueError, "sums of Pauli words"),
        (
            lambda: qml.shadow_expval(torch.ones((), requires_grad=True) * qml.X(0)),
            5,
            DeviceError,
            "coefficients",
        ),
        (shadow([0, 1]), 10**13, inspan.OutOfMemoryError, "results would need"),
    ],
)
def test_what_has_no_shadow(measure, shots, error, message):
    with pytest.raises(error, match=message):
        run(bell, measure, shots)
