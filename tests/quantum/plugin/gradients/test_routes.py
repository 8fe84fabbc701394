"""PennyLane's derivative routes, and inputs that other simulators get wrong."""

import gc
import tracemalloc
from functools import partial

import autograd
import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane import numpy as pnp
from pennylane.devices import ExecutionConfig
from pennylane.exceptions import DeviceError, QuantumFunctionError
from pennylane.tape import QuantumScript
from torch.autograd import forward_ad

from inspan.quantum.scheduling.dispatch import Dispatcher
from inspan.quantum.statevector.adjoint import FinalStates
from tests.distributed import jobs
from tests.quantum.circuits import entangle, random_angles
from tests.quantum.oracle import assert_close


def node(circuit, **options):
    return qml.QNode(circuit, qml.device("inspan.qubit", devices="cpu"), **options)


def jacobian(function, value, interface):
    if interface == "torch":
        return torch.autograd.functional.jacobian(function, torch.tensor(np.array(value))).numpy()
    return qml.jacobian(function)(pnp.array(value))


def constant_diagonal(x):
    qml.RY(x[0], 0)
    qml.DiagonalQubitUnitary(np.array([1, 1]), 0)
    qml.RY(x[1], 1)
    return qml.expval(qml.Z(0) @ qml.Z(1))


def reversed_wires(x):
    qml.RY(x[0], 0)
    qml.RY(x[1], 1)
    return qml.expval(qml.Hermitian(np.diag([1, 1, -1, -1]), [1, 0]))


def probabilities(x):
    qml.RY(x, 0)
    return qml.probs(0)


def between_matrices(x):
    qml.QubitUnitary(np.eye(8), range(3))
    qml.RX(x, 1)
    qml.adjoint(qml.QubitUnitary(np.eye(8), range(3)))
    return qml.expval(qml.Z(1))


def coefficients(x):
    qml.RX(x[0], 0)
    return qml.expval(qml.Hamiltonian(x[1:], [qml.Z(0), qml.Y(0)]))


def cosine(x):
    qml.RY(x, 0)
    return qml.expval(qml.Z(0))


def two_cosines(x, y):
    qml.RY(x, 0)
    qml.RY(y, 1)
    return qml.expval(qml.Z(0) @ qml.Z(1)), qml.expval(qml.Z(0))


@pytest.mark.parametrize("device_vjp", [False, True])
@pytest.mark.parametrize(
    ("circuit", "value", "expected"),
    [
        (constant_diagonal, [0.3, 0.7], [-0.226026, -0.615445]),
        (reversed_wires, [0.3, 0.7], [0, -0.644218]),
        (probabilities, 0.4, [-0.194709, 0.194709]),
        (between_matrices, 0.1, -0.099833),
        (coefficients, [0.4, 0.5, 2], [-2.036831, 0.921061, -0.389418]),
        (cosine, [0.54], [[-0.514136]]),
    ],
)
def test_known_derivatives(circuit, value, expected, interface, device_vjp):
    assert_close(jacobian(node(circuit, device_vjp=device_vjp), value, interface), expected, 1e-6)


def test_a_batch_of_one_keeps_its_axis():
    def circuit():
        qml.RX(np.array([0.54]), 0)
        return qml.expval(qml.Z(0))

    found = node(circuit)()
    assert found.shape == (1,)
    assert_close(found, [0.857709], 1e-6)


def test_probabilities_follow_the_order_of_their_wires():
    def circuit():
        qml.StatePrep(np.arange(8), range(3), normalize=True)
        return qml.probs([1, 0, 2])

    assert_close(node(circuit)(), np.array([0, 1, 16, 25, 4, 9, 36, 49]) / 140)


def test_arrays_that_only_look_trainable():
    def circuit(x):
        qml.BasisState(pnp.array([1, 0]), [0, 1])
        qml.RY(x, 0)
        qml.QubitUnitary(pnp.eye(2), 0)
        return qml.expval(
            qml.Hamiltonian(pnp.array([2.0]), [qml.Hermitian(pnp.diag([1.0, -1.0]), 0)])
        )

    assert_close(qml.grad(node(circuit))(pnp.array(0.4)), 2 * np.sin(0.4))


def test_a_later_tape_with_a_trainable_batch_or_template(interface):
    def results(x, name):
        tapes = [
            QuantumScript([qml.RX(x[0], 0)], [qml.expval(qml.Z(0))]),
            QuantumScript([qml.RX(x, 0)], [qml.expval(qml.Y(0))]),
            QuantumScript([qml.AngleEmbedding(x, range(3))], [qml.expval(qml.Z(1) @ qml.Y(2))]),
        ]
        return qml.math.hstack(qml.execute(tapes, qml.device(name), diff_method="best"))

    ours, expected = (
        jacobian(lambda x, name=name: results(x, name), [0.1, 0.5, 0.9], interface)
        for name in ("inspan.qubit", "default.qubit")
    )
    assert_close(ours, expected)


@pytest.mark.parametrize("device_vjp", [False, True])
@pytest.mark.parametrize(
    "second_derivative",
    [
        lambda f: autograd.grad(autograd.grad(lambda x: f(x, 0.2)[0]))(0.4),
        lambda f: autograd.hessian(lambda x: f(*x)[1])(np.array([0.4, 0.2])),
        lambda f: autograd.grad(lambda y: autograd.grad(lambda x: f(x, y)[0])(0.4))(0.2),
        lambda f: autograd.grad(lambda a: autograd.grad(lambda x: a * f(x, 0.2)[0])(0.4))(2.0),
        lambda f: torch.autograd.functional.hessian(
            lambda x: f(x, 0.2)[0], torch.tensor(0.4, dtype=torch.float64)
        ),
    ],
    ids=["nested", "hessian", "mixed", "through the cotangent", "torch"],
)
def test_second_derivatives(second_derivative, device_vjp):
    ours = node(two_cosines, diff_method="adjoint", device_vjp=device_vjp)
    expected = second_derivative(qml.QNode(two_cosines, qml.device("default.qubit")))
    assert_close(second_derivative(ours), expected)


@pytest.mark.parametrize("diff_method", ["parameter-shift", "best", "adjoint", "backprop"])
def test_a_max_diff_of_two(diff_method):
    qnode = node(cosine, diff_method=diff_method, max_diff=2)
    assert_close(qml.grad(qml.grad(qnode))(pnp.array(0.4)), -np.cos(0.4))


@pytest.mark.parametrize("diff_method", ["parameter-shift", "best"])
def test_the_advice_for_third_derivatives_works(diff_method):
    third = autograd.grad(autograd.grad(autograd.grad(lambda x, qnode: qnode(x))))
    with pytest.raises(QuantumFunctionError, match="'parameter-shift' and max_diff=3"):
        third(0.4, node(cosine))
    qnode = node(cosine, diff_method=diff_method, max_diff=3)
    with pytest.raises(DeviceError, match="Use torch or JAX"):
        third(0.4, qnode)
    derivative = qnode(x := torch.tensor(0.4, dtype=torch.float64, requires_grad=True))
    for _ in range(3):
        (derivative,) = torch.autograd.grad(derivative, x, create_graph=True)
    assert_close(derivative.detach(), np.sin(0.4))


@pytest.fixture
def counts(monkeypatch):
    """How often the circuit has run forward and backward."""
    counts = {"__init__": 0, "backward": 0}

    def spy_on(name, method):
        def spy(*arguments, **options):
            counts[name] += 1
            return method(*arguments, **options)

        monkeypatch.setattr(FinalStates, name, spy)

    for name in counts:
        spy_on(name, getattr(FinalStates, name))
    return counts.values


def layered(weights):
    qml.StronglyEntanglingLayers(weights, range(5))
    return [qml.expval(qml.Z(wire)) for wire in range(5)]


def test_a_loss_takes_one_sweep_each_way(counts):
    qml.grad(lambda w: sum(node(layered)(w)))(pnp.array(random_angles((2, 5, 3))))
    assert list(counts()) == [1, 1]


def test_the_rows_of_a_jacobian_are_computed_together(counts, interface):
    weights = random_angles((2, 5, 3))
    ours, oracle = node(layered), qml.QNode(layered, qml.device("default.qubit"))
    expected = jacobian(lambda w: qml.math.stack(oracle(w)), weights, interface)
    assert_close(jacobian(lambda w: qml.math.stack(ours(w)), weights, interface), expected)
    assert list(counts()) == [2, 2]


def test_no_gradient_is_computed_unless_one_is_recorded(counts):
    node(cosine)(pnp.array(0.4))
    with torch.no_grad():
        node(cosine)(torch.tensor(0.4, requires_grad=True))
    assert list(counts()) == [2, 0]


def test_backward_passes_in_any_order():
    qnode = node(cosine, device_vjp=True)
    angles = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.1, 0.2, 0.3)]
    results = [qnode(angle) for angle in angles]
    for index in (0, 2, 1, 2):
        (gradient,) = torch.autograd.grad(results[index], angles[index], retain_graph=True)
        assert_close(gradient, -angles[index].detach().sin())


def test_a_gradient_walks_a_hamiltonian_no_more_often_than_any_qnode_must():
    walks = []

    class Counted(qml.ops.Sum):
        @property
        def data(self):
            walks.append(None)
            return super().data

    class Idle(qml.devices.Device):
        def supports_derivatives(self, execution_config=None, circuit=None):
            return True

        def execute(self, circuits, execution_config=None):
            return (0.0,)

    energy = Counted(0.5 * qml.Z(0), 0.2 * qml.X(0))

    def circuit(x):
        qml.RX(x, 0)
        return qml.expval(energy)

    walks.clear()
    qml.QNode(circuit, Idle(), diff_method="backprop")(pnp.array(0.3))
    least = len(walks)
    walks.clear()
    assert_close(qml.grad(node(circuit))(pnp.array(0.3)), -0.5 * np.sin(0.3))
    assert 0 < len(walks) <= least


def test_an_observable_that_changes_in_place():
    matrix, weights = np.diag([1.0, -1.0]), torch.tensor([1.0], dtype=torch.float64)
    observables = qml.Hermitian(matrix, 0), qml.Hamiltonian(weights, [qml.Z(0)])
    qnode = node(lambda: [qml.expval(observable) for observable in observables])
    assert qnode() == [1, 1]
    matrix *= 2
    weights *= 3
    assert qnode() == [2, 3]


def test_the_device_methods_on_a_bare_tape():
    device = qml.device("inspan.qubit", devices="cpu")
    measurements = [qml.expval(qml.Z(0)), qml.expval(2 * qml.X(0))]
    tape = QuantumScript([qml.RY(0.1, 0), qml.RY(0.3, 0)], measurements, trainable_params=[1])
    assert_close(device.execute(tape), (np.cos(0.4), 2 * np.sin(0.4)))
    assert_close(device.compute_derivatives(tape), (-np.sin(0.4), 2 * np.cos(0.4)))
    assert_close(device.compute_vjp(tape, (1, 0.5)), [np.cos(0.4) - np.sin(0.4)])
    with pytest.raises(DeviceError, match="include an observable's"):
        device.compute_derivatives(tape.copy(trainable_params=[0, 2]))
    with pytest.raises(DeviceError, match="device_vjp=True"):
        device.compute_derivatives(tape.copy(measurements=[qml.state()]))


def growth_over_new_angles():
    def circuit(angles):
        entangle(angles, range(3))
        qml.CRX(angles[0], [0, 1])
        return qml.expval(qml.Z(0) + 0.5 * qml.X(1))

    gradient, usage = qml.grad(node(circuit)), []
    gradient(pnp.array(random_angles(6)))  # Tracing would slow the kernels' compilation.
    tracemalloc.start()
    for calls in (20, 200):
        for seed in range(calls):
            gradient(pnp.array(random_angles(6, seed + calls)))
        gc.collect()
        usage.append(tracemalloc.get_traced_memory()[0])
    return usage[1] - usage[0]


@pytest.mark.slow
def test_memory_stays_flat_over_new_angles():
    """In a new process, since tracemalloc takes all of a reallocated table for growth if the table
    is older than the trace. That of `weakref.finalize` is as large as earlier tests left it.
    """
    module = "tests.quantum.plugin.gradients.test_routes"
    program = f"from {module} import growth_over_new_angles as growth; print(growth())"
    assert int(jobs.output_of(["-c", program], 1).split()[-1]) < 200 * 500


@pytest.mark.parametrize("make", [np.full, torch.full], ids=["numpy", "torch"])
@pytest.mark.parametrize("cached", [False, True])
def test_a_change_in_place_before_backward_does_not_reach_the_gradient(make, cached):
    def circuit(features, weight):
        qml.AngleEmbedding(features, [0, 1], "Y")
        qml.RY(weight, 0)
        return qml.probs(0)

    features, weight = make((2,), 0.125), torch.tensor(0.25, requires_grad=True)
    qnode = node(circuit, cache={} if cached else False)
    qnode(features, weight)
    result = qnode(features, weight)
    qnode(features, 0.1)  # so that the final state is not at hand either
    features += 1
    weight.data += 1
    result[1].backward()
    assert_close(weight.grad, np.sin(0.375) / 2, 1e-7)


def test_a_dropped_graph_frees_the_final_state():
    device = qml.device("inspan.qubit", devices="cpu")
    gc.collect()
    result = qml.QNode(cosine, device, device_vjp=True)(torch.tensor(0.4, requires_grad=True))
    live = sum(type(each) is FinalStates for each in gc.get_objects())
    del result
    gc.collect()
    assert sum(type(each) is FinalStates for each in gc.get_objects()) < live


def test_a_second_derivative_through_a_coefficient():
    qnode = node(
        lambda a, b: (qml.RY(a, 0), qml.expval(qml.s_prod(b, qml.Z(0))))[1], device_vjp=True
    )
    assert_close(autograd.grad(autograd.grad(qnode, 0), 1)(0.3, 0.5), -np.sin(0.3))


def test_forward_mode():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.tensor(0.5), torch.tensor(2.0))
        assert_close(forward_ad.unpack_dual(node(cosine)(dual)).tangent, -2 * np.sin(0.5))
        with pytest.raises(DeviceError, match="forward-mode"):
            node(cosine, diff_method="parameter-shift")(dual)


def test_a_list_of_traced_angles():
    def circuit(x):
        qml.AngleEmbedding([x, 2 * x], [0, 1])
        return qml.expval(qml.Z(1))

    assert_close(autograd.grad(node(circuit))(0.3), -2 * np.sin(0.6))


def test_a_later_tape_with_nothing_to_train(interface):
    def total(x):
        tapes = [
            QuantumScript([qml.RX(x, 0)], [qml.expval(qml.Z(0))]),
            QuantumScript([qml.Hadamard(0)], [qml.probs(0)]),
            QuantumScript([qml.Hadamard(0)], [qml.probs(0), qml.expval(qml.X(0))]),
        ]
        results = qml.execute(tapes, qml.device("inspan.qubit", devices="cpu"), "adjoint")
        return results[0] * results[1][0] * results[2][1]

    assert_close(jacobian(total, 0.4, interface), -np.sin(0.4) / 2)


def test_chosen_parameters_survive_decomposition():
    device = qml.device("inspan.qubit", devices="cpu")
    operations = [qml.RX(0.0, 0), qml.QFT([1, 2]), qml.RY(0.4, 0)]
    tape = QuantumScript(operations, [qml.expval(qml.Z(0))], trainable_params=[1])
    (native,), _ = device.preprocess_transforms()([tape])
    assert_close(device.compute_derivatives(native), -np.sin(0.4))


def test_the_tapes_of_one_call_are_one_request_each_way(interface, monkeypatch):
    def total(x, device):
        tapes = [
            QuantumScript([qml.RX(x[0], 0)], [qml.expval(qml.Z(0))]),
            QuantumScript([qml.QubitUnitary(qml.RY.compute_matrix(x[1]), 0)], [qml.state()]),
            QuantumScript([qml.RY(x, 0)], [qml.probs(0), qml.expval(qml.X(0))]),
        ]
        mean, state, (probabilities, means) = qml.execute(tapes, device, "best")
        return mean * qml.math.real(state[1]) + probabilities[0, 1] * means[1]

    sizes, run = [], Dispatcher.run
    monkeypatch.setattr(Dispatcher, "run", lambda *a: (sizes.append(len(a[1].jobs)), run(*a))[1])
    ours, expected = (
        jacobian(partial(total, device=qml.device(name)), [0.3, 0.8], interface)
        for name in ("inspan.qubit", "default.qubit")
    )
    assert_close(ours, expected)
    assert sizes == [3, 3]


def test_the_device_level_shows_the_tape_of_a_recorded_call():
    qnode, weights = node(layered), torch.rand(2, 5, 3, dtype=torch.float64, requires_grad=True)
    tapes, finish = qml.workflow.construct_batch(qnode, "device")(weights)
    assert [op.name for op in tapes[0].operations] == ["StronglyEntanglingLayers"]
    assert "StronglyEntanglingLayers" in qml.draw(qnode, level="device")(weights)
    expected = torch.autograd.grad(qnode(weights)[2], weights)
    for results in (qnode.device.execute(tapes), qml.execute(tapes, qnode.device, "adjoint")):
        assert_close(torch.autograd.grad(finish(results)[0][2], weights)[0], expected[0])


def test_a_later_tape_with_shots_has_no_adjoint_gradient():
    x = torch.tensor(0.0, requires_grad=True)
    tapes = [QuantumScript([qml.RX(x, 0)], [qml.expval(qml.Z(0))], shots) for shots in (None, 5)]
    exact, sampled = qml.execute(tapes, qml.device("inspan.qubit", devices="cpu"), "adjoint")
    assert exact == sampled == 1
    with pytest.raises(DeviceError, match="parameter-shift"):
        sampled.backward()


def test_a_change_in_place_does_not_reach_an_autograd_gradient():
    angles = np.array([0.25])
    pull_back, _ = autograd.make_vjp(node(cosine))(angles)
    angles += 1
    assert_close(pull_back(np.ones(1)), [-np.sin(0.25)])


def test_a_cached_result_still_has_a_gradient_which_is_counted(interface):
    qnode = node(probabilities, cache={})
    with qml.Tracker(qnode.device) as tracker:
        for _ in range(2):
            assert_close(jacobian(lambda x: qnode(x)[1], 0.4, interface), np.sin(0.4) / 2)
    assert (tracker.totals["simulations"], tracker.totals["vjps"]) == (1, 2)


def test_an_optimizer_reports_its_cost_as_an_array():
    _, cost = qml.AdamOptimizer().step_and_cost(node(cosine), pnp.array(0.3))
    assert type(cost) is np.ndarray
    assert_close(cost, np.cos(0.3))


@pytest.mark.parametrize("framework", ["torch", "autograd"])
def test_preprocessing_by_hand_leaves_derivatives_to_the_caller(framework):
    device = qml.device("inspan.qubit")
    asked = ExecutionConfig(gradient_method="adjoint", interface=framework)
    program, config = device.preprocess(asked)
    assert (config.interface, config.device_options) == (asked.interface, {})
    angle = qml.math.asarray(0.5, like=framework, requires_grad=True)
    tapes, finish = program([QuantumScript([qml.RX(angle, 0)], [qml.expval(qml.Z(0))])])
    (result,) = finish(device.execute(tapes, config))
    assert type(result) is np.float64
    assert_close([result, *device.compute_derivatives(tapes, config)], [np.cos(0.5), -np.sin(0.5)])
