"""States too large for the oracle, against a closed form."""

import gc

import numpy as np
import pennylane as qml
import pytest
import torch

from inspan.core.memory import memory_of
from tests.quantum.oracle import assert_close


@pytest.fixture(autouse=True)
def memory_given_back():
    """Torch would cache these states for good, and leave no room for other test processes."""
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("device", "width", "c_dtype", "tolerance"),
    [
        ("cpu", 22, np.complex128, 1e-10),
        pytest.param("cuda:0", 24, np.complex128, 1e-10, marks=pytest.mark.gpu),
        pytest.param("cuda:0", 31, np.complex128, 1e-10, marks=pytest.mark.gpu),
        pytest.param("cuda:0", 32, np.complex64, 2e-4, marks=pytest.mark.gpu),
    ],
)
def test_a_tilted_cat_state(device, width, c_dtype, tolerance):
    """Tilted by b, a wire of cos(a/2) |0…0> + sin(a/2) |1…1> is cos a × (sin b, 0, cos b)."""
    if memory_of(torch.device(device)).free < 1.05 * 2 * c_dtype().itemsize * 2**width:
        pytest.skip("needs more memory")

    @qml.qnode(qml.device("inspan.qubit", devices=device, c_dtype=c_dtype))
    def circuit(a, b):
        qml.RY(a, 0)
        for wire in range(1, width):
            qml.CNOT([wire - 1, wire])
        for wire in range(1, width):
            qml.IsingZZ(a, [0, wire])  # a global phase here
        qml.SingleExcitation(a, [0, width - 1])  # and this finds nothing to turn
        for wire in range(width):
            qml.RY(b[wire], wire)
        return qml.expval(qml.sum(*(qml.Z(w) + 0.5 * qml.X(w) for w in range(width)))), qml.probs(0)

    a = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    b = torch.linspace(-1, 2, width, dtype=torch.float64, requires_grad=True)
    energy, probabilities = circuit(a, b)
    loss = energy + probabilities[0]
    expected = a.cos() * (b.cos() + 0.5 * b.sin()).sum() + (1 + a.cos() * b[0].cos()) / 2
    assert_close(loss.item(), expected.item(), tolerance)
    for ours, exact in zip(
        *(torch.autograd.grad(y, (a, b)) for y in (loss, expected)), strict=True
    ):
        assert_close(ours, exact, tolerance)
