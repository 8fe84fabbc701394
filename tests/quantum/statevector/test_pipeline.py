"""Exchanges that overlap with the passes beside them."""

import threading

import numpy as np
import pennylane as qml
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan import Pool
from inspan.core.member import current_task
from inspan.quantum.backends.cpu import CpuBackend
from inspan.quantum.scheduling import dispatch
from inspan.quantum.statevector import pipeline
from inspan.quantum.statevector.worker import Worker
from tests.failures import failing_member
from tests.quantum import programs
from tests.quantum.circuits import hermitian, random_angles, random_gates, random_hamiltonian
from tests.quantum.oracle import assert_close, assert_matches_oracle

gpu = pytest.mark.gpu
POOLS = ["cpu,cpu", "cpu,cpu,cpu,cpu", pytest.param("cuda:0,cuda:0", marks=gpu)]
WIDTH = 12


@pytest.fixture
def pipelines(monkeypatch, slabs_for_small_shards):
    """One entry for each pipeline of each member."""
    started, side_thread = [], pipeline._side_thread
    monkeypatch.setattr(
        pipeline, "_side_thread", lambda worker: started.append(1) or side_thread(worker)
    )
    return started


def ansatz(weights):
    """It has phases and conditions on every wire, so some read the bits that number the slabs."""
    for layer in weights:
        qml.StronglyEntanglingLayers(layer[None], range(WIDTH))
        for wire, angles in enumerate(layer):
            qml.IsingZZ(angles[0], [wire, (wire + 5) % WIDTH])
        for wire, angles in enumerate(layer):
            qml.CRY(angles[1], [(wire + 7) % WIDTH, wire])


def energy():
    return qml.expval(random_hamiltonian(list(range(WIDTH)), 30, np.random.default_rng(0)))


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("backend", [None, "reference"])
def test_a_gradient(pool, backend, pipelines):
    programs.assert_as_on_one_device(programs.layers, devices=pool, shard=True, backend=backend)
    assert len(pipelines) >= 3 * len(pool.split(","))  # forward, measuring, and backward


def many_results(weights):
    ansatz(weights)
    scalars = energy(), qml.var(qml.X(0) + qml.X(11)), qml.expval(hermitian(0, 3, 7, 11))
    return *scalars, qml.probs([9, 0]), qml.state()


def rows(weights):
    ansatz(weights)
    return energy(), qml.expval(qml.sum(*map(qml.Y, range(WIDTH))))


def batch(weights):
    qml.RX(np.array([0.1, 0.7]), 3)
    ansatz(weights)
    return energy()


@pytest.mark.parametrize("pool", POOLS[1:])
@pytest.mark.parametrize("circuit", [many_results, rows, batch])
def test_results_are_those_of_one_device(circuit, pool, pipelines):
    def run(**options):
        device, weights = qml.device("inspan.qubit", **options), random_angles((2, WIDTH, 3))
        if circuit is not rows:
            return programs.differentiated(circuit, device, weights)
        node = qml.QNode(circuit, device)
        return [qml.jacobian(lambda w: qml.math.stack(node(w)))(qml.numpy.array(weights))]

    for pair in zip(run(devices=pool, shard=True), run(devices="cpu"), strict=True):
        assert_close(*pair)
    assert bool(pipelines) == (circuit is not batch)


def test_a_seed_gives_the_same_samples(pipelines):
    def circuit():
        ansatz(random_angles((1, WIDTH, 3)))
        qml.cond(qml.measure(0), qml.Hadamard)(5)
        ansatz(random_angles((1, WIDTH, 3), 1))
        return qml.sample()

    found, expected = (
        qml.QNode(circuit, qml.device("inspan.qubit", seed=1, **options), shots=30)()
        for options in ({"devices": "cpu,cpu", "shard": True}, {"devices": "cpu"})
    )
    assert pipelines
    assert np.array_equal(found, expected)


def test_under_inference_mode(pipelines):
    options = {"devices": "cpu,cpu", "shard": True, "backend": "reference"}
    nodes = (qml.QNode(rows, qml.device("inspan.qubit", **each)) for each in (options, {}))
    with torch.inference_mode():
        assert_close(*(node(random_angles((1, WIDTH, 3))) for node in nodes))
    assert pipelines


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=gpu)])
@settings(max_examples=8)
@given(shard_bits=st.integers(1, 3), seed=st.integers(0, 2**32))
@pytest.mark.slow
def test_random_circuits(device, shard_bits, seed):
    width = shard_bits + 10

    def circuit(angles):
        random_gates(angles, width, gates=40, seed=seed)
        return qml.expval(random_hamiltonian(list(range(width)), 8, np.random.default_rng(seed)))

    with programs.small_slabs():
        devices, angles = [device] * 2**shard_bits, random_angles(2 * width + 4, seed)
        assert_matches_oracle(circuit, angles, devices=devices, shard=True)


@pytest.mark.parametrize("lag", [1, -1])
def test_one_slab_moves_while_another_is_worked_on(lag):
    """Each exchange meets the work on its neighbour at a barrier, which neither could in turn."""

    def member(group):
        both, events = threading.Barrier(2), []

        def meet(kind, slab, other):
            if 0 <= other < 4:
                both.wait(30)
            events.append((kind, slab))

        class Spy(Worker):
            def exchange(self, states, *others):
                slab = int(states[0, 0])
                meet("exchange", slab, slab - lag)

        works = [lambda slab=slab: meet("work", slab, slab + lag) for slab in range(4)]
        states = [torch.arange(4).repeat_interleave(2)[None]]
        pipeline.exchange_between(Spy(None, group), states, *([], works)[::lag])
        for slab in range(4):
            assert lag * (events.index(("work", slab)) - events.index(("exchange", slab))) > 0

    Pool("cpu").run(member)


@pytest.mark.parametrize("method", ["apply", "observe", "undo"])
def test_a_failing_pass_is_one_error_and_leaves_no_thread(method, pipelines):
    def fail_beside_an_exchange():
        if current_task().member not in pool._members:
            sides.append(threading.current_thread())
            raise RuntimeError("it broke")

    pool, sides = Pool("cpu,cpu"), []
    with (
        failing_member(1, [CpuBackend], method, fail=fail_beside_an_exchange),
        pytest.raises(RuntimeError, match="it broke\nRaised in member 1"),
    ):
        programs.layers(qml.device("inspan.qubit", devices=pool, shard=True))
    sides[0].join(30)
    assert not sides[0].is_alive()
    programs.assert_as_on_one_device(programs.layers, devices=pool, shard=True)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("backend", [None, "reference"])
def test_a_few_terms_elsewhere_cost_two_exchanges(pool, backend, monkeypatch, pipelines):
    """A copy of ψ goes there, and its image comes back."""
    amplitudes, exchange = [], Worker.exchange

    def counted(worker, states, *others):
        amplitudes.append(states.numel())
        exchange(worker, states, *others)

    def circuit(angles):
        for wire, angle in enumerate(angles):
            qml.RY(angle, wire)
        return qml.expval(qml.dot(np.arange(1.0, WIDTH + 1), [*map(qml.X, range(WIDTH))]))

    monkeypatch.setattr(Worker, "exchange", counted)
    device = qml.device("inspan.qubit", devices=pool, shard=True, backend=backend)
    angles = qml.numpy.array(random_angles(WIDTH))
    assert_close(qml.grad(qml.QNode(circuit, device))(angles), np.cos(angles) * range(1, WIDTH + 1))
    assert sum(amplitudes) == 2 << WIDTH


@pytest.mark.parametrize(("measure", "probes"), [(energy, 1), (lambda: qml.probs([0]), 2)])
def test_a_gradient_asks_for_free_memory_only_if_it_needs_more(measure, probes, monkeypatch):
    """An energy's forward pass leaves the adjoint state too."""
    asked, probe = [], dispatch.MemoryProbe
    monkeypatch.setattr(dispatch, "SMALL_BYTES", 8 << WIDTH)
    monkeypatch.setattr(dispatch, "MemoryProbe", lambda *a, **k: asked.append(1) or probe(*a, **k))

    def circuit(weights):
        qml.StronglyEntanglingLayers(weights, range(WIDTH))
        return measure()

    def gradient(**options):
        node = qml.QNode(circuit, qml.device("inspan.qubit", **options))
        weights = qml.numpy.array(random_angles((1, WIDTH, 3)))
        return qml.grad(lambda weights: qml.math.sum(node(weights) ** 2))(weights)

    found = gradient(devices="cpu,cpu", shard=True)
    assert len(asked) == probes
    assert_close(found, gradient(devices="cpu"))
