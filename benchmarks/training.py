"""Times training steps beside TensorCircuit-NG: python -m benchmarks.training"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax._src.core
import numpy as np
import torch
import typer
from rich.console import Console

from benchmarks import quantum_workloads, report, tensorcircuit_losses
from benchmarks.noisy_workload import noisy
from benchmarks.quantum import OURS, Target
from inspan.quantum import jit

Step = Callable[[np.ndarray], np.ndarray]  # from angles to their gradient

CASES = {
    Target.gpu: {"layers": (8, 14, 20, 26), "qaoa": (20, 26), "batch": (14,)},
    Target.cpu: {"layers": (8, 14, 20), "qaoa": (16,), "batch": (8,)},
}
NOISY_CASES = {Target.gpu: {"noisy": (10, 12, 14)}, Target.cpu: {"noisy": (10,)}}
_MAX_DEFAULT_QUBITS = 12  # Backpropagation keeps several density matrices for each gate.
_ROUNDS, _TURN_SECONDS = 5, 0.05


def loss_of(node: Any, stack: Callable[[list[Any]], Any]) -> Callable[[Any], Any]:
    """The energy, or the mean square of a classifier's scores."""

    def loss(angles: Any) -> Any:
        results = node(angles)
        return (stack(list(results)) ** 2).mean() if isinstance(results, list | tuple) else results

    return loss


def under_torch(node: Any) -> Step:
    loss = loss_of(node, torch.stack)

    def step(angles: np.ndarray) -> np.ndarray:
        leaf = torch.tensor(angles, requires_grad=True)
        loss(leaf).backward()
        assert leaf.grad is not None
        return leaf.grad.numpy()

    return step


def by_backpropagation(node: Any, device: torch.device) -> Step:
    def step(angles: np.ndarray) -> np.ndarray:
        leaf = torch.tensor(angles, requires_grad=True, device=device)
        with device:  # PennyLane makes its matrices on torch's default device.
            energy = node(leaf)
        return torch.autograd.grad(energy, leaf)[0].numpy(force=True)

    return step


def under_jax(loss: Callable[[Any], Any], shape: tuple[int, ...]) -> Step:
    """Constants are arguments, since XLA would compile a whole diagonal into the program."""
    program = jax.make_jaxpr(jax.value_and_grad(loss))(example := np.zeros(shape))
    constants = list(map(jax.numpy.asarray, program.consts))

    def evaluate(constants: list[jax.Array], angles: jax.Array) -> Any:
        return jax.core.eval_jaxpr(program.jaxpr, constants, angles)

    compiled = jax.jit(evaluate).lower(constants, example).compile({"xla_gpu_autotune_level": 0})
    return lambda angles: jax.device_get(compiled(constants, angles))[1]


def compare(name: str, qubits: int, device: torch.device) -> dict[str, Any]:
    is_noisy, rng = name == "noisy", np.random.default_rng(0)
    build = noisy if is_noisy else getattr(quantum_workloads, name)
    call = build("inspan.mixed" if is_noisy else OURS, qubits)
    makers: dict[str, Callable[[], Step]] = {
        "peer": lambda: under_jax(getattr(tensorcircuit_losses, name)(qubits), call.shape),
        "jit": lambda: under_torch(jit(call.node)),
        "qnode": lambda: under_torch(call.node),
        "jax": lambda: under_jax(loss_of(call.node, jax.numpy.stack), call.shape),
    }
    if is_noisy and qubits <= _MAX_DEFAULT_QUBITS:
        makers["default"] = lambda: by_backpropagation(noisy("default.mixed", qubits).node, device)
    angles, steps, gradients, first = rng.uniform(-1, 1, call.shape), {}, {}, {}
    for who, make in makers.items():
        start = time.perf_counter()
        steps[who] = make()
        gradients[who] = steps[who](angles)
        first[who] = time.perf_counter() - start
    times: dict[str, list[float]] = {who: [] for who in steps}
    for who in [*steps] * _ROUNDS:
        deadline = time.perf_counter() + _TURN_SECONDS
        while (start := time.perf_counter()) < deadline:
            steps[who](rng.uniform(-1, 1, call.shape))
            times[who].append(time.perf_counter() - start)
    return {
        "name": name,
        "qubits": qubits,
        "seconds": {who: statistics.median(each) for who, each in times.items()},
        "first_seconds": first,
        "largest_difference": float(np.abs([*gradients.values()] - gradients["peer"]).max()),
    }


def main(
    target: Annotated[
        Target | None, typer.Option(help="By default the GPU, if there is one.")
    ] = None,
    noise: Annotated[bool, typer.Option(help="Time the noisy cases instead.")] = False,
) -> None:
    """Measure, then rewrite benchmarks/results/ and docs/benchmarks.md."""
    target = target or (Target.gpu if torch.cuda.is_available() else Target.cpu)
    device = torch.device("cuda:0" if target is Target.gpu else "cpu")
    os.environ |= {"INSPAN_DEVICES": str(device), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    jax.config.update("jax_platforms", "cuda,cpu" if target is Target.gpu else "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.core.is_concrete = jax._src.core.is_concrete  # PennyLane needs it, and JAX 0.11 hides it.
    if noise:  # PennyLane builds Kraus matrices in torch's default precision.
        torch.set_default_dtype(torch.float64)
    finder, console, rows = tensorcircuit_losses.configure(), Console(stderr=True), []
    warm_up = noisy("inspan.mixed", 5) if noise else quantum_workloads.layers(OURS, 10)
    warm_up.run(np.ones(warm_up.shape))  # This loads the kernels.
    for name, sizes in (NOISY_CASES if noise else CASES)[target].items():
        for qubits in sizes:
            with console.status(f"Timing {name} on {qubits} qubits"):
                rows.append(row := compare(name, qubits, device))
            speedup = row["seconds"]["peer"] / row["seconds"]["jit"]
            console.print(f"{name} on {qubits} qubits: {speedup:.1f}× the peer")
    peers = {"tensorcircuit-ng": "tensorcircuit-ng", "jax": "jax", finder: finder}
    report.save(f"training-{'noisy-' * noise}{target}", device, {"steps": rows}, peers)


if __name__ == "__main__":
    typer.run(main)
