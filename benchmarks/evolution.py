"""Times `qml.evolve` and pulses beside their peers: python -m benchmarks.evolution"""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pennylane as qml
import torch
from rich.console import Console
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import expm_multiply

from benchmarks import report
from inspan import Pool

CASES = "chain:12,chain:16,smooth:8,smooth:11,smooth:14,bins:8,bins:11,bins:14"
DURATION = 2.0
BINS = 10
MAX_PEER_QUBITS = 12  # default.qubit builds each operator as a dense matrix first.


def median_seconds(call: Callable[[], Any]) -> float:
    """After a call that compiles."""
    call()
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def chain(qubits: int, device: torch.device) -> dict[str, float]:
    """A quench of the Néel state, under a Heisenberg chain with random couplings."""
    wires, neel = range(qubits), np.arange(qubits) % 2
    words = [P(a) @ P(b) for a, b in pairwise(wires) for P in (qml.X, qml.Y, qml.Z)]
    couplings = np.random.default_rng(0).uniform(0.5, 1, len(words))
    fixed = qml.Hamiltonian(couplings, words)

    @qml.qnode(qml.device("inspan.qubit", wires=qubits, devices=[device]))
    def circuit(hamiltonian: Any, measure: Callable[[], Any]) -> Any:
        qml.BasisState(neel, wires)
        qml.evolve(hamiltonian, DURATION)
        return measure()

    def gradient() -> None:
        hamiltonian = qml.Hamiltonian(torch.tensor(couplings, requires_grad=True), words)
        circuit(hamiltonian, lambda: qml.expval(qml.Z(0))).backward()

    exponent = -1j * DURATION * fixed.pauli_rep.to_mat(wires, format="csr")
    start = qml.BasisState(neel, wires).state_vector().ravel() + 0j
    return {
        "seconds": median_seconds(lambda: circuit(fixed, qml.state)),
        "gradient_seconds": median_seconds(gradient),
        "error": float(np.linalg.norm(circuit(fixed, qml.state) - expm_multiply(exponent, start))),
        "peer_seconds": median_seconds(lambda: expm_multiply(exponent, start)),
    }


def pulse(shape: str, qubits: int, device: torch.device) -> dict[str, float]:
    """An Ising chain with a drive of its own on each wire."""
    import jax

    jax.config.update("jax_enable_x64", True)
    wires, rng = range(qubits), np.random.default_rng(0)
    drift = qml.sum(*(qml.Z(a) @ qml.Z(b) for a, b in pairwise(wires)))
    driven = list(map(qml.X, wires))
    if shape == "bins":
        parameters, drive = rng.uniform(-1, 1, (qubits, BINS)), qml.pulse.pwc(DURATION)
    else:
        parameters = rng.uniform((0.5, 2, 0), (1, 8, 6), (qubits, 3))
        drive = lambda p, t: p[0] * jax.numpy.sin(p[1] * t + p[2])  # noqa: E731
    hamiltonian = drift + qml.dot([drive] * qubits, driven)

    def circuit(parameters: Any, measure: Callable[[], Any]) -> Any:
        qml.evolve(hamiltonian)(list(parameters), DURATION)
        return measure()

    exact = _solved(shape, parameters, [op.sparse_matrix(wires) for op in (drift, *driven)])

    def measured(simulator: Any) -> dict[str, float]:
        node = qml.QNode(circuit, simulator, interface="jax")
        state = jax.jit(lambda p: node(p, qml.state))
        gradient = jax.jit(jax.grad(lambda p: node(p, lambda: qml.expval(qml.Z(0)))))
        return {
            "seconds": median_seconds(lambda: state(parameters).block_until_ready()),
            "gradient_seconds": median_seconds(lambda: gradient(parameters).block_until_ready()),
            "error": float(np.linalg.norm(state(parameters) - exact)),
        }

    ours = measured(qml.device("inspan.qubit", wires=qubits, devices=[device]))
    if qubits > MAX_PEER_QUBITS:
        return ours
    theirs = measured(qml.device("default.qubit", wires=qubits))
    return ours | {f"peer_{key}": value for key, value in theirs.items()}


def _solved(shape: str, parameters: np.ndarray, matrices: list[Any]) -> np.ndarray:
    state = np.eye(1, matrices[0].shape[0], dtype=complex)[0]
    for at, span in enumerate(pairwise(np.linspace(0, DURATION, BINS + 1))):

        def slope(t: float, y: np.ndarray, at: int = at) -> np.ndarray:
            p = parameters.T
            weights = [1, *(p[at] if shape == "bins" else p[0] * np.sin(p[1] * t + p[2]))]
            return -1j * sum(w * (m @ y) for w, m in zip(weights, matrices, strict=True))

        state = solve_ivp(slope, span, state, "DOP853", rtol=1e-13, atol=1e-16).y[:, -1]
    return state


def measure(case: str, device: torch.device) -> dict[str, Any]:
    name, qubits = case.split(":")
    figures = chain(int(qubits), device) if name == "chain" else pulse(name, int(qubits), device)
    if not figures["error"] < 2.8e-8:
        raise SystemExit(f"The state of {case} is wrong by {figures['error']:.2g}.")
    return {"workload": name, "qubits": int(qubits), **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", help=f"prints these, and stores nothing; by default {CASES}")
    chosen, console, device = parser.parse_args().cases, Console(stderr=True), Pool().devices[0]
    cases = []
    for case in (chosen or CASES).split(","):
        cases.append(measure(case, device))
        print(cases[-1], flush=True)
    if not chosen:
        peers = {"SciPy": "scipy"}
        path = report.save(f"evolution-{device.type}", device, {"cases": cases}, peers)
        console.print(f"Wrote {path} and {report.PAGE}.")


if __name__ == "__main__":
    main()
