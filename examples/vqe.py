"""Finds a molecule's ground state with a variational quantum eigensolver."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

try:
    import autograd
    import pennylane as qml
    import scipy.optimize
    import scipy.sparse.linalg
except ModuleNotFoundError as error:
    sys.exit(f"error: {error}. In Inspan's folder, run: pip install '.[quantum]'")

import numpy as np
import torch
import typer
from molecule import Atom, MoleculeError, read_xyz
from rich.console import Console
from rich.table import Table

import inspan
from inspan.quantum import QubitDevice, jit

LITHIUM_HYDRIDE = Path(__file__).parent / "molecules" / "lih.xyz"
MAX_EXACT_QUBITS = 14
CHEMICAL_ACCURACY = 1.6e-3  # hartrees

output = Console(markup=False, emoji=False, highlight=False)
terminal = Console(stderr=True, markup=False, emoji=False, highlight=False)


class Problem(NamedTuple):
    hamiltonian: Any
    qubits: int
    electrons: int


class Solution(NamedTuple):
    energy: float
    gradients: int
    seconds: float
    converged: bool


def build_problem(atoms: list[Atom], charge: int) -> Problem:
    electrons = sum(atom.protons for atom in atoms) - charge
    qubits = sum(atom.qubits for atom in atoms)
    if electrons % 2 or not 0 < electrons < qubits:
        raise MoleculeError(
            f"with a charge of {charge} there are {electrons} electrons in {qubits} spin orbitals; "
            "this example needs an even number, with some orbitals left empty (see --charge)"
        )
    symbols, positions = zip(*atoms, strict=True)
    molecule = qml.qchem.Molecule(symbols, np.array(positions), charge=charge, unit="angstrom")
    return Problem(*qml.qchem.molecular_hamiltonian(molecule), electrons)


def exact_energy(problem: Problem) -> float:
    """The lowest eigenvalue among the states with the molecule's number of electrons."""
    matrix = problem.hamiltonian.sparse_matrix(wire_order=range(problem.qubits))
    sector = np.flatnonzero(np.bitwise_count(np.arange(2**problem.qubits)) == problem.electrons)
    return float(scipy.sparse.linalg.eigsh(matrix[sector][:, sector].real, 1, which="SA")[0][0])


def solve(problem: Problem, device: Any, max_steps: int, show: Callable[[str], None]) -> Solution:
    """Minimises over all single and double excitations of the Hartree-Fock state."""
    singles, doubles = qml.qchem.excitations(problem.electrons, problem.qubits)
    reference = qml.qchem.hf_state(problem.electrons, problem.qubits)

    @qml.qnode(device, diff_method="adjoint")
    def energy(angles: Any) -> Any:
        qml.AllSinglesDoubles(angles, range(problem.qubits), reference, singles, doubles)
        return qml.expval(problem.hamiltonian)

    def report(intermediate_result: Any) -> None:
        show(f"{intermediate_result.fun:.8f} Ha after {time.perf_counter() - start:.1f} s")

    # Symmetry can make the Hartree-Fock state a saddle point, so the search starts just off it.
    angles = np.random.default_rng(0).normal(0, 0.01, len(singles) + len(doubles))
    objective = autograd.value_and_grad(jit(energy) if isinstance(device, QubitDevice) else energy)
    objective(angles)  # the first call on a machine compiles the kernels, so it is not timed
    start = time.perf_counter()
    options = {"maxiter": max_steps, "ftol": 1e-11}
    result = scipy.optimize.minimize(
        objective, angles, jac=True, method="L-BFGS-B", callback=report, options=options
    )
    return Solution(result.fun, result.nfev, time.perf_counter() - start, result.success)


def simulators(pool: inspan.Pool, qubits: int, compare: bool) -> dict[str, Any]:
    pools = [pool]
    if compare:
        names = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        pools += map(inspan.Pool, names)
    found = {
        f"inspan.qubit on {', '.join(map(str, each.devices))}": qml.device(
            "inspan.qubit", wires=qubits, devices=each
        )
        for each in pools
    }
    if compare:
        found["lightning.qubit"] = qml.device("lightning.qubit", wires=qubits)
    return found


def run(xyz: Path, charge: int, pool: inspan.Pool, max_steps: int, compare: bool) -> None:
    atoms = read_xyz(xyz)
    with terminal.status("Building the Hamiltonian"):
        problem = build_problem(atoms, charge)
    terms = len(problem.hamiltonian.pauli_rep)
    output.print(
        f"{' '.join(atom.symbol for atom in atoms)} in STO-3G: {problem.electrons} electrons, "
        f"{problem.qubits} qubits, {terms} Pauli words"
    )
    exact = None
    if problem.qubits <= MAX_EXACT_QUBITS:
        with terminal.status("Diagonalising it"):
            exact = exact_energy(problem)
        output.print(f"Exact ground state: {exact:.8f} Ha")
    else:
        output.print(
            f"No exact energy above {MAX_EXACT_QUBITS} qubits; the result is an upper bound."
        )

    table = Table("Simulator", "Energy (Ha)", "Above exact", "Gradients", "Time", box=None)
    for name, device in simulators(pool, problem.qubits, compare).items():
        with terminal.status(f"{name}: compiling or loading kernels") as status:
            found = solve(
                problem, device, max_steps, lambda text, name=name: status.update(f"{name}: {text}")
            )
        gap = "unknown" if exact is None else f"{1000 * (found.energy - exact):.4f} mHa"
        table.add_row(
            name, f"{found.energy:.8f}", gap, str(found.gradients), f"{found.seconds:.2f} s"
        )
        if not found.converged:
            output.print(f"{name} stopped before it converged; see --max-steps.")
        elif exact is not None and found.energy - exact > CHEMICAL_ACCURACY:
            output.print(f"{name} ended in a minimum of the ansatz that is not the ground state.")
    output.print("", table)


def main(
    xyz: Annotated[
        Path, typer.Argument(help="Coordinates in angstroms.", show_default="LiH")
    ] = LITHIUM_HYDRIDE,
    charge: Annotated[int, typer.Option(help="The molecule's net charge.")] = 0,
    devices: Annotated[str | None, typer.Option(help="Such as cuda:0,cuda:1.")] = None,
    max_steps: Annotated[int, typer.Option(min=1, help="Of the optimiser.")] = 200,
    compare: Annotated[
        bool, typer.Option(help="Also run each device alone, and Lightning.")
    ] = False,
) -> None:
    """Find the ground state of the molecule in an XYZ file."""
    try:
        run(xyz, charge, inspan.Pool(devices), max_steps, compare)
    except (MoleculeError, inspan.InspanError) as error:
        source = f"{xyz}: " if isinstance(error, MoleculeError) else ""
        terminal.print(f"error: {source}{error}", soft_wrap=True)
        raise typer.Exit(1) from None


if __name__ == "__main__":
    typer.run(main)
