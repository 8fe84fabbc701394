"""Scalar results that a jitted function stacks are read from the circuit's vector at once."""

import autograd.core
import pennylane as qml
import pytest

from inspan.quantum import jit
from tests.quantum.circuits import random_angles
from tests.quantum.oracle import assert_close

ROWS = 12


def node_on(name):
    @qml.qnode(qml.device(name), max_diff=2)
    def node(angles):
        qml.StronglyEntanglingLayers(angles, range(2))
        return [qml.expval(qml.Z(row % 2) + row * qml.X(0)) for row in range(ROWS)]

    return node


STACKS = {
    "all": lambda node, x: qml.math.stack(node(x)),
    "some, twice": lambda node, x: qml.math.stack([(r := node(x))[3], r[0], r[3]], axis=-1) * r[1],
    "two calls": lambda node, x: qml.math.stack([node(x)[0], node(2 * x)[1]]),
    "other values": lambda node, x: qml.math.stack([node(x)[0], x[0, 0, 0] ** 2]),
}


@pytest.mark.parametrize("name", STACKS)
def test_results_and_two_derivatives(name):
    ours, oracle = node_on("inspan.qubit"), node_on("default.qubit")
    functions = jit(lambda x: STACKS[name](ours, x)), lambda x: STACKS[name](oracle, x)
    for seed in range(2):
        angles = qml.numpy.array(random_angles((1, 2, 3), seed))
        assert_close(*(f(angles) for f in functions))
        assert_close(*(qml.jacobian(f)(angles) for f in functions))
        assert_close(
            *(qml.jacobian(qml.grad(lambda x, f=f: f(x) @ f(x)))(angles) for f in functions)
        )


def test_a_row_of_a_jacobian_goes_back_through_few_nodes(monkeypatch):
    node, lengths, toposort = node_on("inspan.qubit"), [], autograd.core.toposort

    def counted(end):
        lengths.append(len(nodes := list(toposort(end))))
        return nodes

    monkeypatch.setattr(autograd.core, "toposort", counted)
    qml.jacobian(jit(lambda x: qml.math.stack(node(x))))(qml.numpy.ones((1, 2, 3)))
    assert len(lengths) == ROWS > max(lengths)
