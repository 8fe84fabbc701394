"""The simulator and the evaluator, with the ranks as their team."""

import copy
import warnings
from contextlib import contextmanager

import numpy as np
import pennylane as qml
import pytest
import torch
from numpy.testing import assert_array_equal

from inspan import fhe
from inspan.fhe import backends
from inspan.fhe.circuits.circuit import Circuit
from inspan.fhe.runtime.partition import Speed
from inspan.quantum import jit, metric_tensor
from inspan.quantum.backends import select_backend
from tests.failures import failing_member
from tests.fhe.circuits.netlists import adder
from tests.quantum import programs


@contextmanager
def dealing_small_jobs():
    with pytest.MonkeyPatch.context() as patch:
        for module in "scheduling.partition", "scheduling.roster":
            patch.setattr(f"inspan.quantum.{module}.MIN_WORK", 1)
        patch.setattr("inspan.quantum.scheduling.team_size.fewest_members", len)
        yield


def simulators(world):
    return [type(select_backend(world.device, torch.complex128))]


def evaluator(world):
    """Only rank 0 has the secret key."""
    secret, cloud = None, None
    if world.rank == 0:
        with warnings.catch_warnings(action="ignore"):
            secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    vm = fhe.Evaluator(fhe.share(cloud, world), world)
    vm._scheduler._speeds = [Speed(0, 1, 1 << 30)] * world.size  # so that every rank works
    return secret, vm


def assert_decrypts_to(result, expected, secret, world):
    """And every rank has the result of rank 0."""
    every = np.arange(len(result._lwe_list))
    words = (
        each._lwe_list.read(every, torch.device("cpu"))
        for each in (result, fhe.share(result, world))
    )
    assert torch.equal(*words)
    if secret:
        assert_array_equal(secret.decrypt(result), expected)


def check_dealt_programs(world):
    with dealing_small_jobs():
        for program in (
            programs.energy,
            programs.jacobian,
            programs.batch,
            programs.jitted,
            programs.tapes,
        ):
            programs.assert_as_on_one_device(program, devices=world)
        programs.assert_as_on_one_device(programs.samples, devices=world, seed=5 + world.rank)


def check_resident_subjobs(world):
    def circuit(weights):
        qml.StronglyEntanglingLayers(weights, range(6))
        return [qml.expval(qml.Z(wire)) for wire in range(6)]

    ours, oracle = (
        qml.jacobian(lambda weights, node=node: qml.math.stack(node(weights)))
        for node in (
            jit(qml.QNode(circuit, qml.device("inspan.qubit", devices=world))),
            qml.QNode(circuit, qml.device("default.qubit")),
        )
    )
    with dealing_small_jobs(), pytest.MonkeyPatch.context() as patch:
        for seed in range(3):
            weights = qml.numpy.array(programs.random_angles((2, 6, 3), seed))
            programs.assert_close(ours(weights), oracle(weights))
            patch.setattr("inspan.quantum.scheduling.dispatch.Dispatcher.place", None)
    with pytest.raises(ValueError, match="Rank 1 has another circuit"):
        ours(weights + world.rank)


def check_ranks_that_are_out_of_step_under_jit_all_get_an_error(world):
    """A rank that fell back to the plain QNode would wait for one that had already raised."""

    @qml.qnode(qml.device("inspan.qubit", devices=world))
    def circuit(angle):
        qml.RX(angle, 0)
        return qml.expval(qml.Z(0))

    (warm := jit(circuit))(0.3)
    for other in jit(circuit), circuit:
        with pytest.raises(ValueError, match="trace in the same calls"):
            (other if world.rank else warm)(0.3)
    assert warm(0.4) == pytest.approx(np.cos(0.4))


def check_a_metric_tensor(world):
    def circuit(weights):
        qml.StronglyEntanglingLayers(weights, range(4))
        return qml.expval(qml.Z(0))

    weights = qml.numpy.array(programs.random_angles((2, 4, 3)))
    alone, dealt, with_shards = (
        metric_tensor(qml.QNode(circuit, qml.device("inspan.qubit", **options)))
        for options in ({"devices": world.device}, {"devices": world}, {"mpi": True})
    )
    with dealing_small_jobs():
        programs.assert_close(dealt(weights), alone(weights))
        programs.assert_close(with_shards(weights), alone(weights))
    with pytest.raises(ValueError, match="Rank 1 has another circuit"):
        dealt(weights + world.rank)


def check_light_cones(world):
    def circuit(weights):
        for first in range(0, 12, 4):
            qml.StronglyEntanglingLayers(weights, range(first, first + 4))
        return [qml.expval(qml.Z(wire)) for wire in range(0, 12, 3)]

    def jacobian(**options):
        qnode = qml.QNode(circuit, qml.device("inspan.qubit", **options))
        return qml.jacobian(lambda w: qml.math.stack(qnode(w)))(weights)

    weights = qml.numpy.array(programs.random_angles((2, 4, 3)))
    expected = jacobian(devices=world.device)
    with dealing_small_jobs(), pytest.MonkeyPatch.context() as patch:
        for kind in "CPU", "GPU":
            patch.setattr(f"inspan.quantum.scheduling.roster.JOB_TIME_ON_{kind}", 0)
        programs.assert_close(jacobian(devices=world), expected)
        programs.assert_close(jacobian(mpi=True), expected)


def check_sharded_programs(world):
    for program in programs.PROGRAMS[:-1]:
        programs.assert_as_on_one_device(program, mpi=True, seed=5 + world.rank)


def check_exchanges_beside_passes(world):
    with programs.small_slabs():
        programs.assert_as_on_one_device(programs.layers, mpi=True)
        with (
            failing_member(1, simulators(world), "undo", calls_before=1),
            pytest.raises(RuntimeError, match="it broke"),
        ):
            programs.layers(qml.device("inspan.qubit", mpi=True))


def check_shards_that_are_larger_than_the_buffers(world):
    def circuit(weights):
        qml.StronglyEntanglingLayers(weights, range(19))
        return qml.expval(1e3 * qml.sum(*map(qml.X, range(19)))), qml.probs(range(3, 19))

    weights, sharded = programs.random_angles((3, 19, 3)), qml.device("inspan.qubit", mpi=True)
    devices = copy.deepcopy(sharded), qml.device("inspan.qubit", devices=world.device)
    for pair in zip(*(programs.differentiated(circuit, d, weights) for d in devices), strict=True):
        programs.assert_close(*pair)


def check_ranks_with_other_circuits_are_refused(world):
    def loss(angle=0.1, wire=0, weight=1.0, cotangent=1.0, shard=False):
        @qml.qnode(qml.device("inspan.qubit", devices=world, shard=shard), device_vjp=True)
        def circuit(x):
            qml.RX(x, wire)
            qml.CNOT([0, 1])
            return qml.expval(weight * qml.Z(1))

        (cotangent * circuit(torch.tensor(float(angle), requires_grad=True))).backward()

    last = world.rank == world.size - 1
    for name in "angle", "wire", "weight", "cotangent", "shard":
        with pytest.raises(ValueError, match=f"Rank {world.size - 1} has another circuit"):
            loss(**{name: last if name == "shard" else int(last)})


def check_ranks_with_other_conditions_are_refused(world):
    @qml.qnode(qml.device("inspan.qubit", mpi=True), mcm_method="tree-traversal")
    def circuit(measurements, threshold):
        qml.QFT(range(4))
        qml.cond(sum(qml.measure(0) for _ in range(measurements)) > threshold, qml.X)(1)
        return qml.expval(qml.Z(1))

    for measurements in 1, 12:
        with pytest.raises(ValueError, match="Rank 1 has another circuit"):
            circuit(measurements, measurements - 1 + world.rank)


def check_parameters_may_differ_by_rounding(world):
    @qml.qnode(qml.device("inspan.qubit", devices=world))
    def circuit(x):
        qml.RX(x, 0)
        return qml.expval(qml.Z(0))

    for x in np.float32(0.4), np.float64(0.4):
        assert circuit(x + world.rank * np.spacing(x)) == pytest.approx(np.cos(0.4))
    with pytest.raises(ValueError, match="other parameters"):
        circuit(0.4 + 1e-7 * world.rank)  # as finite differences are


def check_a_failing_ranks_circuits_are_run_by_the_others(world):
    with (
        dealing_small_jobs(),
        failing_member(1, simulators(world), "observe") as failures,
        pytest.warns(RuntimeWarning, match=r"Member 1 on .* it broke"),
    ):
        programs.assert_right_until(
            lambda: world.run(lambda _: failures)[1], programs.tapes, devices=world
        )


def check_a_failing_shard_is_one_error_on_all(world):
    for method in "apply", "undo":
        with (
            failing_member(1, simulators(world), method, calls_before=1),
            pytest.raises(RuntimeError, match="it broke"),
        ):
            programs.energy(qml.device("inspan.qubit", mpi=True))
    programs.assert_as_on_one_device(programs.energy, mpi=True)


def check_gates_integers_and_circuits(world):
    secret, vm = evaluator(world)
    rng = np.random.default_rng(0)
    plain, numbers = rng.random((2, 6000)) < 0.5, rng.integers(256, size=(2, 5), dtype=np.uint8)
    a, b = fhe.share(secret and secret.encrypt(plain), world)
    x, y = fhe.share(secret and secret.encrypt(numbers), world)
    assert_decrypts_to(vm.nand(a, b), ~plain.all(0), secret, world)
    assert_decrypts_to(
        vm.run(Circuit.load(adder(8).encode()), x, y)[0], sum(numbers), secret, world
    )
    vm._scheduler._speeds = []  # so that the ranks are timed
    with vm:
        assert_decrypts_to(fhe.maximum(x, y) + 1, numbers.max(0) + 1, secret, world)


def check_ranks_with_other_ciphertexts_are_refused(world):
    secret, vm = evaluator(world)
    x = fhe.share(secret and secret.encrypt(np.uint8([3, 4])), world)
    with vm:
        for call in lambda: x + x[world.rank % 2], lambda: x + world.rank:
            with pytest.raises(ValueError, match="Rank 1 has another"):
                call()
    with pytest.raises((TypeError, RuntimeError), match="A secret key is never sent"):
        fhe.share(secret, world)


def check_a_failing_ranks_gates_are_done_by_the_others(world):
    secret, vm = evaluator(world)
    x = fhe.share(secret and secret.encrypt(np.uint8([200, 7, 9, 33])), world)
    with (
        vm,
        failing_member(1, [backends.select_backend(world.device)], "bootstrap", calls_before=2),
        pytest.warns(RuntimeWarning, match=r"Member 1 on .* it broke"),
    ):
        assert_decrypts_to(x * x, [64, 49, 81, 65], secret, world)
