"""The memory and the work of a circuit's time evolutions."""

from inspan.quantum.ir.circuit import EVOLVE, Circuit, Gate
from inspan.quantum.ir.hamiltonians import Hamiltonian

# The true number depends on the time, which a compiled function does not know when it is placed.
_APPLICATIONS = 32
_PULSE_APPLICATIONS = 2048


def evolution_states(circuit: Circuit, rows: int) -> int:
    """The workspace beside ψ and λ: two states for a series, and three for an integrator.

    A controlled part is a copy. The backward pass works on pairs, which are always copies.
    """
    needs = (
        (3 if gate.hamiltonian.panels else 2, bool(gate.controls))
        for gate in _evolutions(circuit)
        if gate.hamiltonian
    )
    return max((2 * (spare + 1) if rows else spare + copy for spare, copy in needs), default=0)


def evolution_blocks(circuit: Circuit) -> int:
    """How many blocks of gates take about as long."""
    return sum(_blocks(gate.hamiltonian) for gate in _evolutions(circuit) if gate.hamiltonian)


def _evolutions(circuit: Circuit) -> list[Gate]:
    return (
        [gate for gate in circuit.gates if gate.name == EVOLVE] if EVOLVE in circuit.counts else []
    )


def _blocks(hamiltonian: Hamiltonian) -> int:
    return len(set(hamiltonian.x)) * (_PULSE_APPLICATIONS if hamiltonian.panels else _APPLICATIONS)
