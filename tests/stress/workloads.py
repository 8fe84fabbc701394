"""Small calls of each engine, which check themselves against known answers.

A workload takes a team, and gives `call(index)`. The numbers differ with the index, so a result
that reaches the wrong caller is wrong.
"""

from functools import partial

import numpy as np
import pennylane as qml
import torch

from inspan import fhe
from inspan.linear import MLP, linear
from inspan.quantum import jit

WIRES = 10
PAIRS = [(a, b) for a in range(WIRES) for b in range(a)]


def gates(a, b, extra_pairs=()):
    """Wire w of cos(a/2) |0…0> + sin(a/2) |1…1>, tilted by b, has <Z> = cos a cos b."""
    return [
        qml.RY(a, 0),
        *(qml.CNOT([wire - 1, wire]) for wire in range(1, WIRES)),
        *(qml.IsingZZ(0.3, pair) for pair in extra_pairs),  # only a global phase on this state
        qml.RY(b[0], 0),
        qml.RY(b[1], WIRES - 1),
    ]


def energy():
    return qml.expval(qml.Z(0) + qml.Z(WIRES - 1))


def check_energy(circuit, index):
    angles = torch.tensor(np.random.default_rng(index).uniform(-3, 3, 3), requires_grad=True)
    a, b = angles[0], angles[1:]
    found, expected = (
        torch.cat([value.detach()[None], *torch.autograd.grad(value, angles)])
        for value in (circuit(a, b), a.cos() * b.cos().sum())
    )
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


def tapes(team, shard=False, new_structures=False):
    """Threads can share these. They cannot share QNodes, as PennyLane records in one queue."""
    device = qml.device("inspan.qubit", wires=WIRES, devices=team, shard=shard)

    def circuit(index, a, b):
        places = np.unravel_index(index, [len(PAIRS)] * 3) if new_structures else ()
        tape = qml.tape.QuantumScript(gates(a, b, [PAIRS[p] for p in places]), [energy()])
        return qml.execute([tape], device, diff_method="adjoint", interface="torch")[0]

    return lambda index: check_energy(partial(circuit, index), index)


def qnodes(team, wrap=lambda node: node):
    @qml.qnode(qml.device("inspan.qubit", wires=WIRES, devices=team), diff_method="adjoint")
    def circuit(a, b):
        gates(a, b)
        return energy()

    return partial(check_energy, wrap(circuit))


def jitted_shapes(team):
    """Each call has a shape of its own, and a batch of up to 64."""

    @jit
    @qml.qnode(qml.device("inspan.qubit", wires=WIRES, devices=team))
    def circuit(a, b):
        gates(a, b)
        return energy()

    def call(index):
        def padded(a, b):
            return circuit(
                a.expand(1 + index % 64), torch.cat([b, b.new_zeros(index // 64)])
            ).mean()

        check_energy(padded, index)

    return call


def encrypted(team):
    """A gate, and a circuit on its results."""
    secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    evaluator = fhe.Evaluator(cloud, team)

    def call(index):
        a, b = np.random.default_rng(index).random((2, 3)) < 0.5
        plain = np.random.default_rng(index).integers(0, 256, 2, np.uint8)
        with evaluator:
            bits = secret.encrypt(a) ^ secret.encrypt(b)
            chosen = fhe.where(bits[0], *secret.encrypt(plain))
        np.testing.assert_array_equal(secret.decrypt(bits), a ^ b)
        assert secret.decrypt(chosen) == plain[0 if a[0] ^ b[0] else 1]

    return call


def signs(seed, *shape):
    """Small sums of products of −1, 0 and 1 are never rounded in fp16."""
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(np.float32)


def halves(array, device):
    return torch.from_numpy(array.astype(np.float16)).to(device).requires_grad_()


def check_layers(layers, x, device, weight, bias, *second):
    """The answers come from NumPy, since torch's own products can hang in a forked child."""
    hidden = np.maximum(x @ weight.T + bias, 0)
    expected = hidden @ second[0].T + second[1] if second else hidden
    slopes = (hidden > 0) * (second[0].sum(axis=0) if second else np.float32(1))
    y = layers(rows := halves(x, device))
    (gradient,) = torch.autograd.grad(y, rows, torch.ones_like(y))
    assert np.array_equal(y.detach().cpu().numpy().astype(np.float32), expected)
    assert np.array_equal(gradient.cpu().numpy().astype(np.float32), slopes @ weight)


def layer(team):
    """On a GPU it is large enough to have its kernels timed. Copies of the rows spare NumPy."""
    device = team.devices[0]
    copies, rows, inner, columns = (2, 4, 32, 64) if device.type == "cpu" else (32, 32, 256, 1024)
    plain = signs(1, columns, inner), signs(2, columns)
    weight, bias = (halves(each, device) for each in plain)

    def layers(x):
        return linear(x.repeat(copies, 1, 1), weight, bias, "relu").mean(0)

    return lambda index: check_layers(layers, signs(index, rows, inner), device, *plain)


def split_mlp(team):
    mlp = MLP(16, 64, activation="relu", dtype=torch.float16)
    plain = [signs(seed, *each.shape) for seed, each in enumerate(mlp.parameters())]
    mlp.load_state_dict(dict(zip(mlp.state_dict(), map(torch.from_numpy, plain), strict=True)))
    mlp.split(team)
    return lambda index: check_layers(mlp, signs(index, 8, 16), team.devices[0], *plain)


SHAREABLE = {
    "tapes": tapes,
    "sharded": partial(tapes, shard=True),
    "jit": partial(qnodes, wrap=jit),
    "encrypted": encrypted,
    "layer": layer,
    "split_mlp": split_mlp,
}
WORKLOADS = SHAREABLE | {"qnodes": qnodes}
