"""Rewrites of gates before lowering: expanding QFT and Grover, and pairing Ising rotations."""

from collections.abc import Iterator, Sequence

from inspan.quantum.ir.circuit import Gate

FOURIER = "QFT"
GROVER = "GroverOperator"

_BONDS = {"IsingXX": "XX", "IsingYY": "YY", "IsingZZ": "ZZ"}


def expand(gate: Gate) -> Iterator[Gate]:
    """Decomposes a QFT or a Grover operator into native gates."""
    wires = gate.wires
    if gate.name == FOURIER:
        mirrored = zip(wires[: len(wires) // 2], reversed(wires), strict=False)
        parts = [
            gate._replace(name="Butterflies"),
            *(gate._replace(name="SWAP", wires=pair) for pair in mirrored),
        ]
        yield from reversed(parts) if gate.inverse else parts
    else:
        # These cancel where the gates between them do nothing, so they need no controls.
        hadamards = [Gate("Hadamard", (wire,)) for wire in wires]
        zeros = tuple((wire, 0) for wire in wires[1:])
        yield from hadamards
        yield gate._replace(name="NegateZero", wires=wires[:1], controls=gate.controls + zeros)
        yield gate._replace(name="Negate", wires=wires[:1])
        yield from hadamards


def mark_bonds(gates: Sequence[Gate]) -> list[Gate]:
    """Rewrites XX, YY and ZZ rotations that follow each other on two wires, so that they fuse."""
    marked = list(gates)
    latest: dict[int, int] = {}  # for each wire, the last gate on it if that is such a rotation
    for position, gate in enumerate(gates):
        if not _bond_word(gate):
            if latest:
                for wire in (*gate.wires, *(wire for wire, _ in gate.controls)):
                    latest.pop(wire, None)
            continue
        first, second = map(latest.get, gate.wires)
        if first is not None and first == second and _bond_word(gates[first]) != _bond_word(gate):
            marked[first], marked[position] = _as_bond(gates[first]), _as_bond(gate)
        latest.update(dict.fromkeys(gate.wires, position))
    return marked


def with_a_wire(gate: Gate) -> Gate:
    """Puts a global phase on a wire, since every rotation needs one."""
    if gate.name != "GlobalPhase":
        return gate
    if not gate.controls:
        return gate._replace(name="Phase", wires=(0,))
    (wire, value), *others = gate.controls
    return gate._replace(name=f"PhaseIf{value}", wires=(wire,), controls=tuple(others))


def _bond_word(gate: Gate) -> str:
    word = gate.word if gate.name == "PauliRot" else _BONDS.get(gate.name, "")
    return word if word in _BONDS.values() and not gate.coupled else ""


def _as_bond(gate: Gate) -> Gate:
    return gate._replace(name="Bond", wires=tuple(sorted(gate.wires)), word=_bond_word(gate))
