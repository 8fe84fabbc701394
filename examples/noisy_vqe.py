"""Trains a circuit under a noise model, and plots its ideal, noisy and mitigated energies.

The circuit seeks the ground state of a transverse-field Ising chain. Zero-noise extrapolation then
runs it with the noise raised on purpose, and follows that trend back to no noise at all.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

try:
    import pennylane as qml
    import scipy.sparse.linalg
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    sys.exit(f"error: {error}. In Inspan's folder, run: pip install '.[examples]'")

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table

import inspan
from inspan.quantum import jit

LAYERS = 2
SCALE_FACTORS = [1, 3, 5]  # Folding U into U U† U triples the noise, and changes nothing else.

Energy = Callable[[torch.Tensor], torch.Tensor]

output = Console(markup=False, emoji=False, highlight=False)
terminal = Console(stderr=True, markup=False, emoji=False, highlight=False)


def ising_chain(qubits: int) -> Any:
    couplings = [qml.Z(wire) @ qml.Z(wire + 1) for wire in range(qubits - 1)]
    return -1.0 * qml.sum(*couplings, *map(qml.X, range(qubits)))


def noise_model(error_rate: float) -> qml.NoiseModel:
    """A CNOT depolarises both its wires. A rotation is ten times cleaner, and loses energy."""

    def depolarise(gate: Any, **_: Any) -> None:
        for wire in gate.wires:
            qml.DepolarizingChannel(error_rate, wire)

    damp = qml.noise.partial_wires(qml.AmplitudeDamping, error_rate / 10)
    return qml.NoiseModel({qml.noise.op_eq(qml.CNOT): depolarise, qml.noise.op_eq(qml.RY): damp})


def energies(chain: Any, error_rate: float, pool: inspan.Pool) -> dict[str, Energy]:
    wires = range(len(chain.wires))

    def circuit(angles: torch.Tensor) -> Any:
        for layer, own in enumerate(angles):
            for wire in wires[:-1] if layer else ():
                qml.CNOT([wire, wire + 1])
            for wire in wires:
                qml.RY(own[wire], wire)
        return qml.expval(chain)

    ideal = qml.QNode(circuit, qml.device("inspan.qubit", wires=wires, devices=pool))
    device = qml.add_noise(
        qml.device("inspan.mixed", wires=wires, devices=pool), noise_model(error_rate)
    )
    noisy = qml.QNode(circuit, device)
    mitigated = qml.noise.mitigate_with_zne(
        noisy, SCALE_FACTORS, qml.noise.fold_global, qml.noise.richardson_extrapolate
    )
    return {"ideal": jit(ideal), "noisy": jit(noisy), "mitigated": jit(mitigated)}


def train(functions: dict[str, Energy], qubits: int, steps: int) -> dict[str, list[float]]:
    """Descends the noisy energy, as a real machine would. Returns each energy at every step."""
    generator = torch.Generator().manual_seed(0)
    angles = 0.5 * torch.rand(LAYERS + 1, qubits, dtype=torch.float64, generator=generator)
    optimizer = torch.optim.Adam([angles.requires_grad_()], lr=0.05)
    curves: dict[str, list[float]] = {name: [] for name in functions}
    for _ in track(range(steps), "Training", console=terminal, transient=True):
        optimizer.zero_grad()
        functions["noisy"](angles).backward()
        optimizer.step()
        for name, energy in functions.items():
            curves[name].append(energy(angles.detach()).item())
    return curves


def draw(curves: dict[str, list[float]], exact: float, title: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), ("-", "-", "--"), strict=True):
        axes.plot(range(1, len(curve) + 1), curve, style, label=name)
    axes.axhline(exact, color="grey", linestyle=":", label="ground state")
    axes.set(title=title, xlabel="Step", ylabel="Energy")
    axes.legend()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # No half-written file is left.
        figure.savefig(draft := Path(folder, path.name), format=path.suffix[1:] or "png", dpi=150)
        draft.replace(path)


def run(qubits: int, error_rate: float, steps: int, plot: Path, pool: inspan.Pool) -> None:
    chain, start = ising_chain(qubits), time.perf_counter()
    curves = train(energies(chain, error_rate, pool), qubits, steps)
    output.print(
        f"Trained {qubits} qubits for {steps} steps in {time.perf_counter() - start:.1f} s"
    )
    exact = scipy.sparse.linalg.eigsh(chain.sparse_matrix().real, 1, which="SA")[0][0]
    table = Table("", "Energy", "Above ideal", box=None)
    table.add_row("ground state", f"{exact:.5f}", "")
    for name, curve in curves.items():
        table.add_row(name, f"{curve[-1]:.5f}", f"{curve[-1] - curves['ideal'][-1]:.5f}")
    output.print(table)
    title = f"An Ising chain of {qubits} qubits, with a CNOT error of {error_rate:g}"
    draw(curves, exact, title, plot)
    output.print(f"Wrote {plot}", soft_wrap=True)


def main(
    qubits: Annotated[int, typer.Option(min=2, max=20, help="Of the chain.")] = 6,
    error_rate: Annotated[float, typer.Option(min=0, max=1, help="Of a CNOT.")] = 0.01,
    steps: Annotated[int, typer.Option(min=1, help="Of the optimiser.")] = 150,
    plot: Annotated[Path, typer.Option(dir_okay=False, help="A PNG, SVG or PDF file.")] = Path(
        "energies.png"
    ),
    devices: Annotated[str | None, typer.Option(help="Such as cuda:0,cuda:1.")] = None,
) -> None:
    """Train under noise, and compare the ideal, noisy and mitigated energies."""
    try:
        run(qubits, error_rate, steps, plot, inspan.Pool(devices))
    except (inspan.InspanError, OSError, ValueError) as error:
        terminal.print(f"error: {error}", soft_wrap=True)
        raise typer.Exit(1) from None


if __name__ == "__main__":
    typer.run(main)
