"""Every native gate, written as a sequence of turns.

A turn is exp(-i θ σ / 2) on pairs of basis states, with σ one of I, X, Y and Z. That is the only
operation that the engine applies or differentiates, so a new gate is one more entry here.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import pi
from typing import NamedTuple

from inspan.quantum.ir.circuit import Gate
from inspan.quantum.ir.measurements import Wires
from inspan.quantum.ir.unitaries import level_pairs


class Turn(NamedTuple):
    """Wires here are positions among the gate's own."""

    axis: str
    scale: float  # θ is this times the angle
    angle: int | None = None  # which of the gate's angles; None stands for 1
    flip: Wires = (0,)  # the two states of a pair differ on these wires
    select: Wires = (0,)  # and the first state has even parity on these
    when: tuple[tuple[Wires, int], ...] = ()  # only pairs with these parities turn


def turns_of(gate: Gate) -> Sequence[Turn]:
    """The turns of `gate` without its controls, in the order in which they act."""
    turns = _definition(gate.name, len(gate.wires) - gate.coupled, gate.word)
    if gate.switched:
        turns = [t._replace(angle=len(gate.inputs) - 1) if t.angle is None else t for t in turns]
    if gate.coupled:
        wire, angles = len(gate.wires) - 1, len(gate.inputs) // 2
        turns = [each for turn in turns for each in (turn, *_coupling(turn, wire, angles))]
    return [t._replace(scale=-t.scale) for t in reversed(turns)] if gate.inverse else turns


def _coupling(turn: Turn, wire: int, angles: int) -> list[Turn]:
    """The turn by the angle's tangent, about the same axis times X on `wire`."""
    if turn.angle is None:
        return []
    turn = turn._replace(angle=angles + turn.angle)
    if turn.axis in "XY":
        return [turn._replace(flip=(*turn.flip, wire))]
    flipped = turn._replace(axis="X", flip=(wire,), select=(wire,))
    if turn.axis == "I":
        return [flipped]
    return [
        flipped._replace(scale=turn.scale * (-1) ** odd, when=(*turn.when, (turn.select, odd)))
        for odd in (0, 1)
    ]


def _phase(scale: float, angle: int | None = None) -> list[Turn]:
    """diag(1, exp(iθ))."""
    return [Turn("Z", scale, angle), Turn("I", -scale, angle)]


def _pauli(axis: str, scale: float = pi, angle: int | None = None) -> list[Turn]:
    """σ to the power θ / π."""
    return [Turn(axis, scale, angle), Turn("I", -scale, angle)]


def _between(first: int, second: int, width: int, turns: Sequence[Turn]) -> list[Turn]:
    """One-qubit `turns`, moved to the two basis states `first` < `second` of `width` wires."""
    bits = [first >> (width - 1 - wire) & 1 for wire in range(width)]
    flip = tuple(wire for wire in range(width) if (first ^ second) >> (width - 1 - wire) & 1)
    when = tuple(
        ((flip[0], wire) if wire in flip else (wire,), bits[wire])
        for wire in range(width)
        if wire != flip[0]
    )
    return [turn._replace(flip=flip, select=flip[:1], when=when) for turn in turns]


def _exchange(*turns: Turn) -> list[Turn]:
    return _between(0b01, 0b10, 2, turns)


def _excitation(width: int, outside_phase: int = 0) -> list[Turn]:
    """Turns |0…01…1> toward |1…10…0>; all other states gain exp(i outside_phase θ / 2)."""
    lower = (1 << width // 2) - 1
    inside = [Turn("Y", 1, 0), *[Turn("I", outside_phase, 0)] * abs(outside_phase)]
    everywhere = [Turn("I", -outside_phase, 0)] * abs(outside_phase)
    return _between(lower, lower << width // 2, width, inside) + everywhere


def _fermionic(orbitals: int, width: int, sign: int) -> list[Turn]:
    """An excitation of the first wires, which changes sign with the parity of the others."""
    select = (0, *range(orbitals, width))
    return [turn._replace(scale=sign, select=select) for turn in _excitation(orbitals)]


def _bond(word: str) -> list[Turn]:
    """XX, YY or ZZ, all on the same pairs: first those of even parity, then those of odd."""
    axis, signs = {"XX": ("X", (1, 1)), "YY": ("X", (-1, 1)), "ZZ": ("I", (1, -1))}[word]
    return [Turn(axis, sign, 0, (0, 1), (0,), (((0, 1), odd),)) for odd, sign in enumerate(signs)]


def _butterflies(width: int) -> list[Turn]:
    """The Fourier transform, but for reversing the wires at its end."""
    turns = []
    for wire in range(width):
        own = [*FIXED_WIDTH["Hadamard"]]
        for later in range(wire + 1, width):
            own += [t._replace(when=(((later,), 1),)) for t in _phase(pi / 2 ** (later - wire))]
        turns += [turn._replace(flip=(wire,), select=(wire,)) for turn in own]
    return turns


def _pauli_rotation(word: str) -> list[Turn]:
    flip = tuple(wire for wire, letter in enumerate(word) if letter in "XY")
    signed = tuple(wire for wire, letter in enumerate(word) if letter in "YZ")
    # The word's entry in row r is (-i)^(number of Ys) × (-1)^(parity of r on the signed wires).
    sign = 1 if word.count("Y") % 4 < 2 else -1
    if not flip:
        return [Turn("Z", 1, 0, signed[:1], signed) if signed else Turn("I", 1, 0)]
    if word.count("Y") % 2:
        return [Turn("Y", sign, 0, flip, signed)]
    if not signed:
        return [Turn("X", 1, 0, flip, flip[:1])]
    return [Turn("X", sign * (-1) ** odd, 0, flip, flip[:1], ((signed, odd),)) for odd in (0, 1)]


def _unitary(width: int) -> list[Turn]:
    """Takes the angles of `unitaries.unitary_angles`."""
    turns = []
    for index, (first, second) in enumerate(level_pairs(1 << width)):
        euler = [Turn(axis, 1, 4 * index + part) for part, axis in enumerate("ZYZI")]
        turns += _between(first, second, width, euler)
    return turns


def _diagonal(width: int) -> list[Turn]:
    """Takes the angles of `unitaries.diagonal_angles`."""
    turns = [Turn("I", 1, 0)]
    for subset in range(1, 1 << width):
        wires = tuple(wire for wire in range(width) if subset >> (width - 1 - wire) & 1)
        turns.append(Turn("Z", 1, subset, wires[:1], wires))
    return turns


FIXED_WIDTH: dict[str, list[Turn]] = {
    "PauliX": _pauli("X"),
    "PauliY": _pauli("Y"),
    "PauliZ": _pauli("Z"),
    "Hadamard": [*_pauli("Z"), Turn("Y", pi / 2)],
    "S": _phase(pi / 2),
    "T": _phase(pi / 4),
    "SX": _pauli("X", pi / 2),
    "RX": [Turn("X", 1, 0)],
    "RY": [Turn("Y", 1, 0)],
    "RZ": [Turn("Z", 1, 0)],
    "Rot": [Turn("Z", 1, 0), Turn("Y", 1, 1), Turn("Z", 1, 2)],
    "PhaseShift": _phase(1, 0),
    "U1": _phase(1, 0),
    "U2": [*_phase(1, 1), Turn("Y", pi / 2), *_phase(1, 0)],
    "U3": [*_phase(1, 2), Turn("Y", 1, 0), *_phase(1, 1)],
    "SWAP": _exchange(*_pauli("X")),
    "ISWAP": _exchange(Turn("X", -pi)),
    "SISWAP": _exchange(Turn("X", -pi / 2)),
    "PSWAP": _exchange(*_pauli("X"), Turn("I", -2, 0)),
    "IsingXX": _pauli_rotation("XX"),
    "IsingYY": _pauli_rotation("YY"),
    "IsingZZ": _pauli_rotation("ZZ"),
    "IsingXY": _exchange(Turn("X", -1, 0)),
    "SingleExcitation": _excitation(2),
    "SingleExcitationPlus": _excitation(2, +1),
    "SingleExcitationMinus": _excitation(2, -1),
    "DoubleExcitation": _excitation(4),
    "DoubleExcitationPlus": _excitation(4, +1),
    "DoubleExcitationMinus": _excitation(4, -1),
}
_OTHERS: dict[str, Callable[[int], list[Turn]]] = {
    "MultiRZ": lambda width: _pauli_rotation("Z" * width),
    "FermionicSingleExcitation": lambda width: _fermionic(2, width, -1),
    "FermionicDoubleExcitation": lambda width: _fermionic(4, width, +1),
    "Butterflies": _butterflies,
    "Negate": lambda width: [Turn("I", 2 * pi)],
    "NegateZero": lambda width: [Turn("Z", pi), Turn("I", pi)],
    "Unitary": _unitary,
    "Diagonal": _diagonal,
    "Phase": lambda width: [Turn("I", 2, 0)],  # a global phase
    "FlipIf": lambda width: _pauli("X", pi, 0),  # X if the angle is 1, nothing if it is 0
    # A global phase under a control, as it looks from the control's wire.
    "PhaseIf0": lambda width: [Turn("I", 1, 0), Turn("Z", 1, 0)],
    "PhaseIf1": lambda width: _phase(-1, 0),
}


@lru_cache(maxsize=1024)
def _definition(name: str, width: int, word: str) -> list[Turn]:
    if name == "PauliRot":
        return _pauli_rotation(word)
    if name == "Bond":
        return _bond(word)
    return FIXED_WIDTH[name] if name in FIXED_WIDTH else _OTHERS[name](width)
