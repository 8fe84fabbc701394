"""A state across the members of a pool."""

import gc
import sys

import numpy as np
import pennylane as qml
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import inspan
from benchmarks.scaling import peak_bytes
from inspan.quantum.backends.cpu import CpuBackend
from inspan.quantum.statevector.adjoint import FinalStates
from tests.failures import failing_member
from tests.quantum import programs
from tests.quantum.circuits import (
    entangle,
    hermitian,
    random_angles,
    random_gates,
    random_hamiltonian,
)
from tests.quantum.oracle import assert_close, assert_matches_oracle

gpu = pytest.mark.gpu
KINDS = ["cpu", pytest.param("cuda:0", marks=gpu)]
POOLS = [
    "cpu,cpu",
    "cpu,cpu,cpu,cpu",
    pytest.param("cuda:0,cuda:0", marks=gpu),
    pytest.param("cuda:0,cuda:0,cuda:0,cuda:0", marks=gpu),
    pytest.param("cpu,cuda:0", marks=gpu),
]


@pytest.fixture
def shards(monkeypatch):
    """Into how many parts each state was cut, once for each part."""
    counts, start = [], FinalStates.__init__

    def spy(self, worker, *others):
        counts.append(1 << worker.shard.bits)
        start(self, worker, *others)

    monkeypatch.setattr(FinalStates, "__init__", spy)
    return counts


def energy(angles, width=10):
    entangle(angles, range(width))
    qml.QFT(range(width))
    return qml.expval(qml.sum(*map(qml.X, range(width))))


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("program", programs.PROGRAMS)
def test_results_are_those_of_one_device(program, pool, shards):
    programs.assert_as_on_one_device(program, devices=pool, shard=True)
    assert set(shards) <= {len(pool.split(","))}


@pytest.mark.parametrize("device", KINDS)
@settings(max_examples=20)
@given(
    shard_bits=st.integers(1, 3),
    local_bits=st.sampled_from([6, 7, 12]),
    backend=st.sampled_from([None, None, "reference"]),
    seed=st.integers(0, 2**32),
)
@pytest.mark.slow
def test_random_circuits(device, shard_bits, local_bits, backend, seed):
    width = shard_bits + local_bits

    def circuit(angles):
        random_gates(angles, width, gates=25, seed=seed)
        rng = np.random.default_rng(seed)
        observable = random_hamiltonian(list(range(width)), 8, rng)
        return qml.expval(observable), qml.probs(rng.permutation(width)[: rng.integers(1, width)])

    devices, angles = [device] * 2**shard_bits, random_angles(2 * width + 4, seed)
    assert_matches_oracle(circuit, angles, devices=devices, shard=True, backend=backend)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize(("c_dtype", "tolerance"), [(np.complex128, 1e-10), (np.complex64, 1e-4)])
def test_shards_that_are_larger_than_the_buffers(pool, c_dtype, tolerance, monkeypatch):
    def circuit(weights):
        qml.StronglyEntanglingLayers(weights, range(19))
        return qml.expval(qml.sum(*map(qml.X, range(19)))), qml.probs(range(0, 19, 2))

    def run(**options):
        device = qml.device("inspan.qubit", c_dtype=c_dtype, **options)
        return programs.differentiated(circuit, device, random_angles((3, 19, 3)))

    monkeypatch.setattr("inspan.quantum.backends.indexing.CHUNK_BITS", 14)
    for pair in zip(run(devices=pool, shard=True), run(devices="cpu"), strict=True):
        assert_close(*pair, tolerance)


def test_the_backward_pass_reuses_the_shards(shards):
    assert_matches_oracle(energy, random_angles(20), devices="cpu,cpu", shard=True, device_vjp=True)
    assert shards == [2, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("members", [2, 4])
@pytest.mark.parametrize("device", KINDS)
@pytest.mark.slow
def test_a_gradient_takes_little_more_than_two_states(device, members):
    qnode = qml.QNode(energy, qml.device("inspan.qubit", devices=[device] * members, shard=True))
    # Shards under 64 MiB could hide in memory that a thread's heap has kept from earlier tests.
    width = 21 + members.bit_length() if device == "cpu" else 26
    angles = qml.numpy.array(random_angles(2 * width))
    qml.grad(qnode)(angles[:20])  # which loads the kernels
    gc.collect()
    peak = peak_bytes(lambda: qml.grad(qnode)(angles, width), torch.device(device))
    assert 0.9 < peak / (2 * 16 << width) <= 1.25


class TestChoosing:
    STATE = 16 << 10

    @pytest.mark.parametrize(("states", "members", "parts"), [(2, 2, 1), (1.5, 2, 2), (0.5, 4, 4)])
    def test_a_state_is_sharded_only_if_it_must_be(
        self, states, members, parts, limit_memory, shards
    ):
        limit_memory(states * self.STATE, apart=True)
        assert_matches_oracle(energy, random_angles(20), devices=["cpu"] * members)
        assert set(shards) == {parts}

    def test_a_gradient_may_be_sharded_when_its_state_was_not(self, limit_memory, shards):
        def gradient(device):
            limit_memory(1.2 * self.STATE, apart=True)
            angles = torch.tensor(random_angles(20), requires_grad=True)
            results = qml.QNode(lambda a: (energy(a), qml.probs(0)), device)(angles)
            limit_memory(0.2 * self.STATE, apart=True)  # beside the state, which is kept
            return torch.autograd.grad(results[0] + results[1][0], angles)[0]

        found = gradient(qml.device("inspan.qubit", devices="cpu,cpu"))
        assert_close(found, gradient(qml.device("default.qubit")))
        assert shards == [1, 2, 2]

    def test_tapes_of_one_call_are_treated_each_by_its_size(self, limit_memory, shards):
        tapes = [qml.tape.make_qscript(energy)(random_angles(20), width) for width in (10, 8)]
        limit_memory(0.6 * self.STATE, apart=True)
        results = qml.execute(tapes, qml.device("inspan.qubit", devices="cpu,cpu"))
        assert_close(results, qml.execute(tapes, qml.device("default.qubit")))
        assert shards == [1, 2, 2]

    @pytest.mark.parametrize(
        ("options", "measurement", "message"),
        [
            ({"devices": "cpu,cpu,cpu"}, qml.probs(0), "power of two of members, and there are 3"),
            ({"shard": False}, qml.probs(0), "not sharded, since the device has shard=False"),
            ({}, qml.expval(hermitian(*range(8))), "on 8 wires, and the limit is 7"),
            (
                {"devices": "cpu,cpu"},
                qml.probs(0),
                r"8,192 bytes.*each of 2 shards.*are free on cpu",
            ),
        ],
    )
    def test_what_fits_nowhere_is_refused(self, options, measurement, message, limit_memory):
        limit_memory(0.3 * self.STATE, apart=True)
        tape = qml.tape.QuantumScript([qml.QFT(range(10))], [measurement])
        with pytest.raises(inspan.OutOfMemoryError, match=message):
            qml.device("inspan.qubit", **{"devices": ["cpu"] * 4} | options).execute(tape)

    def test_members_that_share_their_memory_gain_no_room(self, limit_memory):
        limit_memory(0.9 * self.STATE)
        with pytest.raises(inspan.OutOfMemoryError, match="which 2 of them share"):
            qml.QNode(energy, qml.device("inspan.qubit", devices="cpu,cpu"))(random_angles(20))

    def test_what_cannot_be_sharded_runs_whole(self, shards):
        device = qml.device("inspan.qubit", devices=["cpu"] * 4, shard=True)
        tape = qml.tape.QuantumScript(
            [qml.RX(0.4, 0), qml.QFT(range(1, 6))], [qml.expval(qml.Z(0))]
        )
        assert_close(device.compute_jvp(tape, (2.0,)), -2 * np.sin(0.4))
        assert_close(device.execute(tape.copy(operations=tape.operations[:1])), np.cos(0.4))
        assert shards == [1, 1]


@pytest.mark.parametrize(("method", "calls_before"), [("expand", 0), ("apply", 1), ("undo", 1)])
def test_a_failing_member_is_one_error_and_leaves_the_device_usable(method, calls_before):
    options = {"devices": inspan.Pool(["cpu"] * 4), "shard": True}
    with (
        failing_member(2, [CpuBackend], method, calls_before),
        pytest.raises(RuntimeError, match="it broke\nRaised in member 2"),
    ):
        assert_matches_oracle(energy, random_angles(20), **options)
    assert_matches_oracle(energy, random_angles(20), **options)
