"""The training workloads in TensorCircuit-NG, in the fastest form that we found for it.

One matrix stands for each Rot, energies are matrix-free, and a path finder orders the contractions.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorcircuit as tc

from benchmarks.noisy_workload import STRENGTH
from benchmarks.quantum_workloads import edges_of, features_of

Loss = Callable[[jax.Array], jax.Array]

_X, _Z = 1, 3  # in TensorCircuit's Pauli strings


def configure() -> str:
    """Returns the name of the path finder. With the default one, a step can take seconds."""
    tc.set_backend("jax")
    tc.set_dtype("complex128")
    if find_spec("omeco"):
        import omeco

        cost = omeco.ScoreFunction(tc_weight=1.0, sc_weight=0.0, rw_weight=64.0, sc_target=20.0)
        betas = np.geomspace(0.1, 10, 24).tolist()
        name, finder = "omeco", omeco.TreeSA(ntrials=16, niters=24, betas=betas, score=cost)
    else:
        import cotengra

        options = {"max_repeats": 32, "parallel": False, "optlib": "random", "reconf_opts": {}}
        finder = cotengra.ReusableHyperOptimizer(methods=["greedy"], minimize="combo", **options)
        name = "cotengra"
    tc.set_contractor("custom", optimizer=finder, preprocessing=True)
    return name


def layers(qubits: int) -> Loss:
    words = [{wire: _Z, wire + 1: _Z} for wire in range(qubits - 1)]
    energy = _energy(words + [{wire: _X} for wire in range(qubits)], qubits)
    return lambda weights: energy(_after_layers(tc.Circuit(qubits), weights))


def qaoa(qubits: int) -> Loss:
    edges = edges_of(qubits)
    cut = _energy([dict.fromkeys(edge, _Z) for edge in edges], qubits)

    def loss(rounds: jax.Array) -> jax.Array:
        circuit = tc.Circuit(qubits)
        for wire in range(qubits):
            circuit.h(wire)
        for cost_angle, mixer_angle in rounds:
            for first, second in edges:
                circuit.rzz(first, second, theta=cost_angle)
            for wire in range(qubits):
                circuit.rx(wire, theta=mixer_angle)
        return cut(circuit.state())

    return loss


def batch(qubits: int) -> Loss:
    features = jnp.asarray(features_of(qubits))
    eigenvalues = 1.0 - 2 * np.array(list(np.ndindex(2, 2, 2, 2)))  # [outcome, wire]

    def scores(weights: jax.Array, sample: jax.Array) -> jax.Array:
        circuit = tc.Circuit(qubits)
        for wire, angle in enumerate(sample):
            circuit.rx(wire, theta=angle)
        state = _after_layers(circuit, weights).reshape(len(eigenvalues), -1)
        return jnp.sum(state.real**2 + state.imag**2, axis=1) @ eigenvalues

    return lambda weights: jnp.mean(jax.vmap(scores, (None, 0))(weights, features) ** 2)


def noisy(qubits: int) -> Loss:
    rows = np.arange(1 << qubits)
    bits = 1 << np.arange(qubits)[:, None]
    spins = np.where(rows & bits, -1.0, 1.0)
    couplings = (spins[:-1] * spins[1:]).sum(axis=0)

    def loss(weights: jax.Array) -> jax.Array:
        circuit, each = tc.DMCircuit(qubits), dict.fromkeys(("px", "py", "pz"), STRENGTH / 3)
        _add_layers(circuit, weights, lambda wire: circuit.depolarizing(wire, **each))
        rho = circuit.densitymatrix(check=False)
        return jnp.real(jnp.diagonal(rho) @ couplings + jnp.sum(rho[rows, rows ^ bits]))

    return loss


def _energy(words: list[dict[int, int]], qubits: int) -> Loss:
    strings = [[word.get(wire, 0) for wire in range(qubits)] for word in words]
    apply = tc.quantum.PauliStringSum2MVP(strings, np.ones(len(words)).tolist())
    return lambda state: jnp.real(jnp.vdot(state, apply(state)))


def _after_layers(circuit: Any, weights: jax.Array) -> jax.Array:
    _add_layers(circuit, weights, noise=lambda wire: None)
    return jnp.asarray(circuit.state())


def _add_layers(circuit: Any, weights: jax.Array, noise: Callable[[int], None]) -> None:
    first, middle, last = (weights[..., k] / 2 for k in range(3))
    a = jnp.exp(-1j * (first + last)) * jnp.cos(middle)
    b = jnp.exp(-1j * (first - last)) * jnp.sin(middle)
    depth, qubits, _ = weights.shape
    matrices = jnp.stack([a, -b.conj(), b, a.conj()], axis=-1).reshape(depth, qubits, 2, 2)
    for layer in range(depth):
        for wire in range(qubits):
            circuit.any(wire, unitary=matrices[layer, wire])
            noise(wire)
        for wire in range(qubits):
            circuit.cnot(wire, target := (wire + 1 + layer % (qubits - 1)) % qubits)
            noise(wire)
            noise(target)
