"""Whatever changes between two calls is followed, or is an error."""

import collections
import dataclasses
import math
import numbers
import random
import types
import warnings

import numpy as np
import pennylane as qml
import pytest
import torch

from inspan.quantum import jit
from tests.quantum.circuits import entangle, random_angles
from tests.quantum.jitting import Jitted
from tests.quantum.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("error:jit runs")

GLOBAL_ANGLE = 0.3


def tensor(value, **options):
    return torch.tensor(value, dtype=torch.float64, **options)


@pytest.fixture(params=["numpy", "autograd", "torch", "jax"])
def convert(request):
    if request.param == "jax":
        return request.getfixturevalue("jax").numpy.asarray
    return {"numpy": np.array, "autograd": qml.numpy.array, "torch": tensor}[request.param]


def rotation_by(angle_of, **static):
    def circuit(*args, **kwargs):
        qml.RY(angle_of(*args, **kwargs), 0)
        return qml.expval(qml.Z(0))

    return Jitted(circuit, **static)


def swallowing(x):
    try:
        return float(x)
    except TypeError:
        return 0.0


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x if x > 0 else -x,
        lambda x: 1.0 if x else 0.0,
        lambda x: max(x, 0.1),
        lambda x: sum(0.1 for _ in range(int(x * 10))),
        lambda x: 0.1 if qml.math.allclose(x, 0 * x) else x,
        lambda x: x.item(),
        lambda x: x.tolist(),
        float,
        math.sin,
    ],
)
def test_needing_a_traced_value_is_an_error_that_names_the_remedy(use, convert):
    with pytest.raises(TypeError, match="static_argnums"):
        rotation_by(use).ours(convert(0.5))


@pytest.mark.parametrize(
    "use",
    [lambda n: sum(range(n)), lambda n: [0.1, 0.2, 0.3][n], lambda n: {2: 0.5}[n], swallowing],
)
def test_a_python_number_is_traced_too(use):
    with pytest.raises(TypeError, match="static_argnums"):
        rotation_by(use).ours(2)


@pytest.mark.parametrize("static", [{"static_argnums": 1}, {"static_argnames": "depth"}])
def test_a_static_argument_is_traced_for_each_value(static, convert):
    def circuit(angle, depth=1):
        for _ in range(depth):
            qml.RY(angle, 0)
        return qml.expval(qml.Z(0))

    jitted = Jitted(circuit, **static)
    for angle, depth in [(0.1, 2), (0.2, 3), (0.3, 2)]:
        assert_close(jitted.ours(convert(angle), depth), np.cos(angle * depth))
    assert jitted.traces == 2
    assert_close(jitted.ours(convert(0.4), depth=3), np.cos(1.2))
    with pytest.raises(ValueError, match="hashable"):
        jitted.ours(convert(0.4), [1])


@pytest.mark.parametrize(
    ("static", "error"),
    [
        ({"static_argnums": 1}, ValueError),
        ({"static_argnums": "x"}, TypeError),
        ({"static_argnames": "y"}, ValueError),
        ({"static_argnames": 0}, TypeError),
    ],
)
def test_a_static_argument_must_exist(static, error):
    with pytest.raises(error, match=next(iter(static))):
        Jitted(lambda x: qml.state(), **static)


def test_shapes_types_and_containers_each_get_a_trace():
    jitted = rotation_by(lambda x: qml.math.sum(x["a"][0]) if isinstance(x, dict) else x.sum())
    for _ in range(2):
        assert_close(jitted.ours(np.full(2, 0.25)), np.cos(0.5))
        assert_close(jitted.ours(np.full(3, 0.25)), np.cos(0.75))
        assert_close(jitted.ours(np.full(3, 1)), np.cos(3))
        assert_close(jitted.ours({"a": [np.full(3, 0.5)], "b": "text"}), np.cos(1.5))
    assert jitted.traces == 4


def test_autograd_differentiates_containers():
    ours = rotation_by(lambda x: x["a"][0] * x["b"]).ours
    for a in (0.3, 0.4):
        slopes = qml.grad(ours, argnums=0)({"a": [np.array(a)], "b": np.array(2.0)})
        assert_close([slopes["a"][0], slopes["b"]], -np.sin(2 * a) * np.array([2, a]))


def test_one_tensor_may_be_two_arguments_and_closed_over():
    shared = tensor(0.2)
    ours = rotation_by(lambda a, b: a + 2 * b + 4 * shared).ours
    assert_close(ours(shared, shared), np.cos(1.4))
    assert_close(ours(tensor(0.1), tensor(0.3)), np.cos(1.5))


def test_operators_that_are_nearly_equal_are_different_arguments():
    ours = Jitted(lambda observable: qml.expval(observable)).ours
    for coefficient in (1.0, 1.0 + 1e-9):
        assert_close(ours(coefficient * qml.Z(0)), coefficient, 1e-13)


def test_a_closed_over_module_is_followed_and_trained():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh()).double()

    def circuit(inputs):
        entangle(network(inputs), range(2))
        return qml.expval(qml.Y(1) @ qml.X(0))

    jitted, optimizer = Jitted(circuit), torch.optim.SGD(network.parameters(), 0.5)
    with torch.no_grad():
        assert not jitted.ours(tensor([0.1, 0.2])).requires_grad
    for seed in range(3):
        inputs = tensor(random_angles(2, seed))
        expected = torch.autograd.grad(jitted.oracle(inputs), list(network.parameters()))
        optimizer.zero_grad()
        jitted.ours(inputs).backward()
        for parameter, slope in zip(network.parameters(), expected, strict=True):
            assert_close(parameter.grad, slope)
        optimizer.step()
    assert jitted.traces == 1
    network[0].bias = torch.nn.Parameter(tensor([1.0, 2, 3, 4]))
    network[1] = torch.nn.Sigmoid()
    assert_close(jitted.ours(inputs).detach(), jitted.oracle(inputs).detach())


def test_dropout_draws_anew_and_follows_the_mode():
    dropout = torch.nn.Dropout(0.5)
    jitted, inputs = rotation_by(lambda x: dropout(x).sum()), tensor(random_angles(30))
    for seed, training in enumerate([True, True, False, True, False]):
        dropout.train(training)
        results = [
            (torch.manual_seed(seed), node(inputs))[1] for node in (jitted.ours, jitted.oracle)
        ]
        assert_close(*results)
    assert jitted.traces == 2


def test_a_closed_over_data_set_is_indexed_by_a_traced_integer():
    data = tensor(random_angles(5))
    jitted = rotation_by(lambda index: data[index])
    for index in range(5):
        data.data.mul_(1.5)
        assert_close(jitted.ours(index), np.cos(data[index].item()))
    assert jitted.traces == 1


@dataclasses.dataclass(slots=True)
class Slotted:
    angle: float


class Model:
    scale = 1.0

    def __init__(self):
        self.angle = 0.3

    @property
    def scaled(self):
        return self.scale * self.get()

    def get(self):
        return self.angle


def closed_over_cases():
    """Each is a function that gives 0.3, and one that makes it give 0.7."""
    number, array, large = 0.3, np.array([0.3]), np.full(1000, 0.3)
    items, table, values = [0.3], {"a": {"b": 0.3}}, tensor([0.3])
    space, model, slotted = types.SimpleNamespace(angle=0.3), Model(), Slotted(0.3)
    subclass, gate = type("Subclass", (Model,), {})(), qml.RY(0.3, 0)
    mapping, polynomial = collections.UserDict(a=0.3), np.poly1d([0.3])

    def rebind():
        nonlocal number
        number = 0.7

    return {
        "cell": (lambda: number, rebind),
        "global": (lambda: GLOBAL_ANGLE, lambda: globals().update(GLOBAL_ANGLE=0.7)),
        "array": (lambda: array[0], lambda: array.fill(0.7)),
        "large array": (lambda: large[-1], lambda: large.put(-1, 0.7)),
        "list": (lambda: sum(items), lambda: items.append(0.4)),
        "dictionary": (lambda: table["a"]["b"], lambda: table["a"].update(b=0.7)),
        "attribute": (lambda: space.angle, lambda: setattr(space, "angle", 0.7)),
        "getattr": (lambda: getattr(space, "ANGLE".lower()), lambda: setattr(space, "angle", 0.7)),
        "method": (lambda: model.scaled, lambda: setattr(model, "angle", 0.7)),
        "class": (lambda: subclass.scaled, lambda: setattr(subclass, "scale", 7 / 3)),
        "slot": (lambda: slotted.angle, lambda: setattr(slotted, "angle", 0.7)),
        "operator": (lambda: gate.data[0], lambda: setattr(gate, "data", (0.7,))),
        "mapping": (lambda: mapping["a"], lambda: mapping.update(a=0.7)),
        "polynomial": (lambda: polynomial(1.0), lambda: polynomial.coeffs.fill(0.7)),
        "read tensor": (lambda: float(values[0]), lambda: values.fill_(0.7)),
        "resized tensor": (
            lambda: 0.4 * len(values) - 0.1,
            lambda: setattr(values, "data", tensor([0.0, 0.0])),
        ),
    }


@pytest.mark.parametrize("name", closed_over_cases())
def test_a_change_to_what_is_closed_over_is_followed(name, convert, monkeypatch):
    monkeypatch.setitem(globals(), "GLOBAL_ANGLE", 0.3)
    read, change = closed_over_cases()[name]
    if "tensor" in name and "jax" in convert.__module__:
        pytest.skip("JAX takes no torch tensors")
    jitted = rotation_by(lambda x: x + read())
    for _ in range(2):
        assert_close(qml.math.toarray(jitted.ours(convert(0.1))), np.cos(0.4))
    change()
    for _ in range(2):
        assert_close(qml.math.toarray(jitted.ours(convert(0.1))), np.cos(0.8))
    assert jitted.traces == 2


@pytest.mark.parametrize("kind", ["data", "array", "tensor", "matrix", "trained"])
def test_a_change_to_an_observable_is_followed(kind):
    matrix, array, weights = np.diag([1.0, -1.0]), np.array(1.0), tensor([1.0, 0.0])
    weights.requires_grad_(kind == "trained")
    observable = {
        "data": qml.sum(1.0 * qml.Z(0), 0.0 * qml.X(0)),
        "array": qml.s_prod(array, qml.Z(0)),
        "matrix": qml.Hermitian(matrix, 0),
    }.get(kind) or qml.Hamiltonian(weights, [qml.Z(0), qml.X(0)])

    def circuit(angle):
        qml.RY(angle, 0)
        return qml.expval(observable)

    ours = Jitted(circuit).ours
    assert_close(ours(tensor(0.4)).detach(), np.cos(0.4))
    matrix *= 3
    array *= 3
    weights.data *= 3
    if kind == "data":
        observable.data = (3.0, 0.0)
    assert_close(ours(tensor(0.4)).detach(), 3 * np.cos(0.4))
    if kind == "trained":
        assert_close(torch.autograd.grad(ours(tensor(0.4)), weights)[0], [np.cos(0.4), np.sin(0.4)])


def test_a_shape_that_depends_on_values_is_followed():
    ours = rotation_by(lambda x: 0.1 * len(x[x > 0])).ours
    for convert in (np.array, tensor):
        for signs in ([1.0, 1, 1], [1.0, -1, 1], [1.0, 1, 1]):
            assert_close(ours(convert(signs)), np.cos(0.1 * signs.count(1)))


def test_pennylanes_own_branches_are_followed():
    def circuit(angle):
        qml.cond(angle > 0, qml.RY, qml.RZ)(angle, 0)
        return qml.expval(qml.Z(0))

    jitted = Jitted(circuit)
    for angle in (0.5, -0.5, 0.7, -0.7):
        assert_close(jitted.ours(angle), np.cos(max(angle, 0)))
    assert jitted.traces == 2


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def without_gradient(x):
    with torch.no_grad():
        frozen = 2 * x
    return frozen + x


def assert_runs_plain(ours, reason, call):
    with pytest.warns(UserWarning, match=f"jit runs .* as a plain QNode, since .*{reason}") as seen:
        results = [call(ours) for _ in range(12)]
    assert len([each for each in seen if "jit runs" in str(each.message)]) == 1
    return results


@pytest.mark.parametrize(
    ("angle_of", "reason"),
    [
        (Reversal.apply, "autograd.Function"),
        (without_gradient, "grad"),
        (lambda x: torch.nn.Parameter(x.detach()) + x, "uses a tensor"),
    ],
)
def test_what_a_trace_cannot_see_runs_plain(angle_of, reason):
    jitted, angles = rotation_by(angle_of), iter(random_angles(12))

    def compare(ours):
        angle = tensor(next(angles), requires_grad=True)
        assert_close(
            *(torch.autograd.grad(node(angle), angle)[0] for node in (ours, jitted.oracle))
        )

    assert_runs_plain(jitted.ours, reason, compare)


@pytest.mark.parametrize("source", ["numpy", "generator", "python", "iterator"])
def test_random_numbers_are_not_frozen(source, convert):
    rng, stream = np.random.default_rng(0), iter(random_angles(20))
    draw = {
        "numpy": lambda: np.random.random(),  # noqa: NPY002
        "generator": lambda: rng.random(),
        "python": lambda: random.random(),
        "iterator": lambda: next(stream),
    }[source]
    ours = rotation_by(lambda x: x + draw()).ours
    results = assert_runs_plain(ours, "(random|iterator)", lambda node: float(node(convert(0.1))))
    assert len(set(results)) == len(results)


def test_a_value_that_changes_at_every_call_ends_the_tracing():
    steps = [0]
    ours = rotation_by(lambda x: x * steps[0]).ours

    def step(node):
        steps[0] += 1
        assert_close(node(0.1), np.cos(0.1 * steps[0]))

    assert_runs_plain(ours, "'steps' changed", step)


@pytest.mark.parametrize("options", [{"shots": 2000}, {"diff_method": "finite-diff"}])
def test_other_gradients_are_pennylanes(options):
    def circuit(angle):
        qml.RY(angle, 0)
        return qml.expval(qml.Z(0))

    ours = Jitted(circuit, device={"seed": 1}, node=options).ours
    ours(np.array(0.5))
    slopes = assert_runs_plain(ours, "gradient", lambda node: qml.grad(node, argnums=0)(0.5))
    assert_close(np.mean(slopes), -np.sin(0.5), 0.02)


def test_another_device_runs_plain():
    ours = jit(rotation_by(lambda x: x).oracle)
    assert_close(assert_runs_plain(ours, "default.qubit", lambda node: node(0.5))[-1], np.cos(0.5))


def test_a_fault_of_the_caller_is_raised_as_it_is():
    ours = rotation_by(lambda x: x[3]).ours
    with warnings.catch_warnings(action="error"), pytest.raises(IndexError):
        ours(np.zeros(2))
    assert_close(ours(np.full(4, 0.5)), np.cos(0.5))


def test_jit_below_the_qnode_queues_its_gates_once():
    circuit = jit(lambda angle: (qml.RY(angle, 0), qml.expval(qml.Z(0)))[1])
    assert_close(qml.QNode(circuit, qml.device("inspan.qubit"))(0.5), np.cos(0.5))


def test_the_tape_of_a_traced_call_can_be_drawn_afterwards():
    ours = rotation_by(lambda x: 2 * x).ours
    ours(0.25)
    assert "RY(0.50)" in ours.__wrapped__._tape.draw(decimals=2)


def test_a_detached_value_has_no_gradient_whichever_call_came_first():
    node = rotation_by(lambda x: x + qml.math.detach(x)).ours.__wrapped__

    def scaled(x):
        return node(x) * qml.math.detach(node(x))

    ours = jit(scaled)
    ours(np.array(0.3))
    assert_close(qml.grad(ours)(qml.numpy.array(0.4)), -np.sin(0.8) * np.cos(0.8))


def test_jax_differentiates_what_is_closed_over_beside_numpy_data(jax):
    state = {}
    ours = rotation_by(lambda x: x * state["weight"]).ours

    def loss(weight):
        state["weight"] = weight
        return ours(np.array(2.0))

    for weight in (0.3, 0.4):
        assert_close(jax.grad(loss)(weight), -2 * np.sin(2 * weight))


def test_numpy_writes_in_place_reach_every_view():
    def angle_of(x):
        rows = x.copy()
        for row in rows:
            row /= np.linalg.norm(row)
        rows[0, 1] = x[1, 1]
        return rows.sum()

    jitted = rotation_by(angle_of)
    for seed in range(2):
        assert_close(*(node(random_angles((2, 2), seed)) for node in (jitted.ours, jitted.oracle)))
    assert jitted.traces == 1


@pytest.mark.parametrize(
    "test",
    [
        lambda x: isinstance(x, float),
        lambda x: isinstance(x, np.ndarray),
        lambda x: isinstance(x, numbers.Real),
        lambda x: np.isscalar(x),
        lambda x: hasattr(x, "__len__") and np.ndim(x) > 0,
    ],
)
def test_a_test_of_the_type_takes_the_right_branch(test):
    jitted = rotation_by(lambda x: np.sum(x) * (2 if test(x) else 1))
    for x in (0.3, np.array(0.3), np.array([0.3]), 0.4):
        assert_close(jitted.ours(x), jitted.oracle(x))


def test_a_branch_on_requires_grad_is_followed():
    weight = tensor(0.3, requires_grad=True)
    ours = rotation_by(lambda x: x if weight.requires_grad else 2 * x).ours
    assert_close(ours(tensor(0.3)), np.cos(0.3))
    weight.requires_grad_(False)
    assert_close(ours(tensor(0.3)), np.cos(0.6))


def test_what_the_function_sets_or_counts_hides_no_later_change():
    settings = {"calls": 0, "scale": None}

    def angle_of(x):
        settings["calls"] += 1
        if settings["scale"] is None:
            settings["scale"] = 1.0
        return x * settings["scale"]

    ours = rotation_by(angle_of).ours
    for _ in range(2):
        assert_close(ours(0.5), np.cos(0.5))
    settings["scale"] = 3.0
    assert_close(ours(0.5), np.cos(1.5))
    assert settings["calls"] == 2


@pytest.mark.parametrize("start", [0.0, None])
def test_state_that_the_function_carries_along_runs_plain(start):
    state = types.SimpleNamespace(total=start)

    def angle_of(x):
        state.total = x if state.total is None else state.total + x
        return state.total

    results = assert_runs_plain(rotation_by(angle_of).ours, "'total'", lambda f: f(tensor(0.1)))
    assert_close(results, np.cos(0.1 * np.arange(1, 13)))


def test_a_trace_that_fails_leaves_no_write_behind():
    norm, twin = (torch.nn.BatchNorm1d(1).double() for _ in range(2))
    inputs = tensor([[0.1], [0.5]])
    ours = rotation_by(lambda x: Reversal.apply(norm(x).sum() + x.sum())).ours
    assert_runs_plain(ours, "autograd.Function", lambda node: (node(inputs), twin(inputs)))
    assert_close(norm.running_mean, twin.running_mean)
    assert norm.num_batches_tracked == 12


def test_a_scratch_array_starts_afresh():
    ours = rotation_by(lambda x: torch.from_numpy(np.zeros(())).add_(x)).ours
    results = assert_runs_plain(ours, "NumPy array", lambda node: node(tensor(0.5)))
    assert_close(results, [np.cos(0.5)] * 12)


def test_a_hook_on_a_closed_over_module_is_followed():
    module = torch.nn.Identity()
    ours = rotation_by(module).ours
    assert_close(ours(tensor(0.5)), np.cos(0.5))
    module.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_close(ours(tensor(0.5)), np.cos(1.0))


def test_integers_and_observables_that_pennylane_reads_are_traced_for_each_value():
    def circuit(weights, occupied, label):
        qml.UCCSD(weights, range(2), s_wires=[[0, 1]], init_state=occupied)
        return qml.expval(qml.Hermitian(label, 0))

    jitted = Jitted(circuit)
    for weight, bit in [(0.3, 0), (0.4, 1), (0.5, 0), (0.6, 1)]:
        arguments = np.array([bit, 1 - bit]), np.diag([1.0, bit + 2])
        slopes = (
            qml.grad(node, argnums=0)(np.array([weight]), *arguments)
            for node in (jitted.ours, jitted.oracle)
        )
        assert_close(*slopes)
    assert jitted.traces == 2


def test_new_operators_are_one_argument_if_they_are_words_and_else_end_the_tracing():
    jitted = Jitted(lambda observable: qml.expval(observable))
    assert [jitted.ours(word(0)) for word in (qml.Z, qml.X, qml.Z)] == [1, 0, 1]
    assert jitted.traces == 2
    with pytest.warns(UserWarning, match="a new object"):
        assert [jitted.ours(k * qml.Z(0)) for k in range(135)] == list(range(135))
