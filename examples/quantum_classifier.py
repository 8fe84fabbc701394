"""Tells three cultivars of wine apart by their chemistry, with a circuit as a layer of a network.

The 178 wines are the UCI Wine data set, which comes with scikit-learn.
"""

import sys
import time
from typing import Annotated, Any

try:
    import pennylane as qml
    from sklearn.datasets import load_wine
    from sklearn.model_selection import train_test_split
except ModuleNotFoundError as error:
    sys.exit(f"error: {error}. In Inspan's folder, run: pip install '.[examples]'")

import torch
import typer
from rich.console import Console
from rich.progress import track

import inspan
from inspan.quantum import QubitDevice, jit

CLASSES = 3
LAYERS = 3
BATCH = 32

Data = tuple[torch.Tensor, torch.Tensor]  # features and labels


def load() -> tuple[Data, Data]:
    """Two thirds to train on and a third to test on, both scaled by the former."""
    features, labels = load_wine(return_X_y=True)
    parts = train_test_split(features, labels, test_size=1 / 3, stratify=labels, random_state=0)
    seen, unseen, seen_labels, unseen_labels = map(torch.tensor, parts)
    mean, spread = seen.mean(0), seen.std(0)
    return ((seen - mean) / spread, seen_labels), ((unseen - mean) / spread, unseen_labels)


def build(device: Any, features: int) -> torch.nn.Module:
    """A linear layer makes the angles, and Z on the first wires scores the classes."""
    wires = device.wires

    @qml.qnode(device, diff_method="adjoint")
    def circuit(inputs: torch.Tensor, weights: torch.Tensor) -> Any:
        qml.AngleEmbedding(inputs, wires, "Y")
        qml.StronglyEntanglingLayers(weights, wires)
        return [qml.expval(qml.Z(wire)) for wire in wires[:CLASSES]]

    torch.manual_seed(0)
    quantum = qml.qnn.TorchLayer(
        circuit, {"weights": (LAYERS, len(wires), 3)}, lambda w: w.normal_(0, 0.1)
    )
    if isinstance(device, QubitDevice):
        quantum = jit(quantum)
    angles = torch.nn.Linear(features, len(wires))
    return torch.nn.Sequential(
        angles, torch.nn.Tanh(), quantum, torch.nn.Linear(CLASSES, CLASSES)
    ).double()


def train(model: torch.nn.Module, data: Data, epochs: int, name: str) -> None:
    features, labels = data
    optimiser, console = torch.optim.Adam(model.parameters(), 0.05), Console(stderr=True)
    for _ in track(
        range(epochs), name, console=console, transient=True, disable=not console.is_terminal
    ):
        for batch in torch.randperm(len(labels)).split(BATCH):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(features[batch]), labels[batch]).backward()
            optimiser.step()


@torch.no_grad()
def correct(model: torch.nn.Module, data: Data) -> int:
    features, labels = data
    return int((model(features).argmax(1) == labels).sum())


def main(
    qubits: Annotated[int, typer.Option(min=CLASSES)] = 6,
    epochs: Annotated[int, typer.Option(min=1)] = 15,
    devices: Annotated[str | None, typer.Option(help="Such as cpu or cuda:0,cuda:1.")] = None,
    compare: Annotated[bool, typer.Option(help="Train on lightning.qubit too.")] = False,
) -> None:
    """Train a hybrid classifier, and count the unseen wines that it gets right."""
    seen, unseen = load()
    try:
        simulators = [qml.device("inspan.qubit", wires=qubits, devices=devices)]
        simulators += [qml.device("lightning.qubit", wires=qubits)] * compare
        for simulator in simulators:
            model, start = build(simulator, seen[0].shape[1]), time.perf_counter()
            train(model, seen, epochs, simulator.name)
            seconds, right = time.perf_counter() - start, correct(model, unseen)
            print(f"{simulator.name}: {right} of {len(unseen[1])} right, after {seconds:.1f} s")
    except inspan.InspanError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


if __name__ == "__main__":
    typer.run(main)
