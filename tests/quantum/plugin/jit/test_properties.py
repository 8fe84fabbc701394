"""Jitted circuits with drawn preprocessing, closures, static arguments and batches."""

import autograd
import numpy as np
import pennylane as qml
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pennylane import math

from tests.quantum.circuits import KINDS, apply_kind, entangle, hermitian, random_angles
from tests.quantum.jitting import Jitted
from tests.quantum.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("error:jit runs")

WIRES = range(3)
# Each takes six numbers and a closed-over vector of six, and gives six numbers.
STEPS = {
    "reverse": lambda x, closed: x[[5, 4, 3, 2, 1, 0]],
    "transpose": lambda x, closed: math.reshape(math.reshape(x, (2, 3)).T, (6,)),
    "repeat": lambda x, closed: math.concatenate([x[:2], x[:4]]),
    "restack": lambda x, closed: math.stack([x[k] / (k + 1) for k in range(6)]),
    "scale": lambda x, closed: 1.5 - np.pi * x,
    "negate": lambda x, closed: -(x + 2),
    "sine": lambda x, closed: math.sin(x),
    "product": lambda x, closed: x * x[0],
    "normalise": lambda x, closed: x / math.sqrt(math.sum(x**2) + 1),
    "select": lambda x, closed: math.where(x > 0, x, 2 * x),
    "shift": lambda x, closed: x + closed,
    "weigh": lambda x, closed: closed * x,
}
MEASUREMENTS = {
    "expval": lambda: qml.expval(0.4 * qml.X(0) @ qml.Y(2) + qml.Z(1)),
    "matrix": lambda: qml.expval(hermitian(2, 0)),
    "var": lambda: qml.var(qml.X(1) + qml.Z(0)),
    "probs": lambda: qml.probs([1, 0]),
    "purity": lambda: qml.purity([2]),
}
GATES = [kind for kind in KINDS if kind.width <= 3 and kind.name != "FermionicSWAP"]


def loss_of(results):
    parts = results if isinstance(results, tuple | list) else [results]
    return sum(math.sum(math.sin(part + k)) for k, part in enumerate(parts))


def under_torch(node, weights, inputs, depth, closed):
    """The loss, its gradient and a Hessian-vector product, for the closure's tensor too."""
    leaves = [torch.tensor(weights, requires_grad=True), closed]
    loss = loss_of(node(leaves[0], torch.tensor(inputs), depth))
    slopes = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    along = torch.cat(slopes) @ torch.tensor(random_angles(12))
    curvatures = torch.autograd.grad(along, leaves, materialize_grads=True)
    return loss.detach(), torch.cat(slopes).detach(), torch.cat(curvatures)


def under_autograd(node, weights, inputs, depth, closed):
    def loss(weights):
        return loss_of(node(weights, inputs, depth))

    along = autograd.grad(lambda x: math.sum(autograd.grad(loss)(x) * random_angles(6)))
    return *autograd.value_and_grad(loss)(weights), along(weights)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("examples", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_any_jitted_circuit_matches_default_qubit(device, examples):
    @settings(max_examples=examples)
    @given(
        steps=st.lists(st.sampled_from(list(STEPS)), max_size=4),
        measured=st.lists(st.sampled_from(list(MEASUREMENTS)), min_size=1, max_size=2),
        batch=st.sampled_from([(), (1,), (3,)]),
        differentiate=st.sampled_from([under_torch, under_autograd]),
        seed=st.integers(0, 2**32),
    )
    def check(steps, measured, batch, differentiate, seed):
        closed = random_angles(6, seed)
        if differentiate is under_torch:
            closed = torch.tensor(closed, requires_grad=True)

        def circuit(weights, inputs, depth):
            rng, angles = np.random.default_rng(seed), weights
            for step in steps:
                angles = STEPS[step](angles, closed)
            qml.AngleEmbedding(inputs / 2, WIRES)
            for _ in range(depth):
                entangle(angles, WIRES)
                for kind in (GATES[k] for k in rng.integers(len(GATES), size=2)):
                    apply_kind(kind, angles, rng.permutation(3).tolist(), rng)
            return [MEASUREMENTS[name]() for name in measured]

        jitted = Jitted(circuit, device={"devices": device}, static_argnames="depth")
        for call, depth in enumerate([1, 2, 1, 1]):
            if call == 3:
                (closed.data if differentiate is under_torch else closed)[...] *= 0.5
            arguments = random_angles(6, (seed, call)) / 3, random_angles((*batch, 3), call), depth
            found, expected = (
                differentiate(node, *arguments, closed) for node in (jitted.ours, jitted.oracle)
            )
            for ours, theirs, tolerance in zip(found, expected, (1e-10, 1e-10, 1e-8), strict=True):
                assert_close(ours, theirs, tolerance)
        assert jitted.traces == (2 if differentiate is under_torch else 3)

    check()
