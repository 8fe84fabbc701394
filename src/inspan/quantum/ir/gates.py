"""Every native gate, written as a sequence of Pauli rotations. A new gate is added here.

A rotation is exp(-i θ σ / 2) on pairs of basis states, with σ one of I, X, Y and Z. It is the only
operation that the kernels apply or differentiate, so a new gate needs no new kernel.
With its defaults, a `Rotation` is RX, RY or RZ on the gate's first wire. `_between` moves such
rotations to any two basis states, and `_pauli_rotation` gives those about a Pauli word.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import pi
from typing import NamedTuple

from inspan.quantum.ir.circuit import TANGENT, Gate
from inspan.quantum.ir.measurements import Wires
from inspan.quantum.ir.unitaries import level_pairs


class Rotation(NamedTuple):
    """A Pauli rotation on pairs of basis states. Its wires index the gate's own wires."""

    axis: str
    scale: float  # θ is this times the angle
    angle: int | None = None  # which of the gate's angles; None stands for 1
    flip: Wires = (0,)  # the two states of a pair differ on these wires
    select: Wires = (0,)  # and the first state has even parity on these
    when: tuple[tuple[Wires, int], ...] = ()  # only pairs with these parities rotate
    ancilla: int | None = None  # the wire on which one of forward mode's tiny rotations has X


def rotations_of(gate: Gate) -> Sequence[Rotation]:
    """The rotations of `gate` without its controls, in the order in which they act."""
    rotations = _definition(gate.name, len(gate.wires) - gate.coupled, gate.word)
    if gate.conditional:
        rotations = [
            t._replace(angle=len(gate.inputs) - 1) if t.angle is None else t for t in rotations
        ]
    if gate.coupled:
        wire, angles = len(gate.wires) - gate.coupled, len(gate.inputs) // (gate.coupled + 1)
        fixed, rotations = rotations, []
        for rotation in fixed:
            rotations.append(rotation)
            for ancilla in range(gate.coupled):
                rotations += _coupling(rotation, wire + ancilla, (ancilla + 1) * angles)
    if gate.conjugate:
        rotations = [t if t.axis == "Y" else t._replace(scale=-t.scale) for t in rotations]
    return [t._replace(scale=-t.scale) for t in reversed(rotations)] if gate.inverse else rotations


def _coupling(rotation: Rotation, wire: int, angles: int) -> list[Rotation]:
    """For forward mode: rotates by the angle's tangent, about the same axis ⊗ X on `wire`."""
    if rotation.angle is None:
        return []
    rotation = rotation._replace(angle=angles + rotation.angle, ancilla=wire)
    if rotation.axis in "XY":
        return [rotation._replace(flip=(*rotation.flip, wire))]
    flipped = rotation._replace(axis="X", flip=(wire,), select=(wire,))
    if rotation.axis == "I":
        return [flipped]
    # Z is 1 - 2 |1><1|. The 1 is the same for many gates, so it fuses.
    odd = (*rotation.when, (rotation.select, 1))
    return [flipped._replace(scale=-2 * rotation.scale, when=odd), flipped]


def _phase(scale: float, angle: int | None = None) -> list[Rotation]:
    """diag(1, exp(iθ))."""
    return [Rotation("Z", scale, angle), Rotation("I", -scale, angle)]


def _pauli(axis: str, scale: float = pi, angle: int | None = None) -> list[Rotation]:
    """σ to the power θ / π. By default that is the Pauli gate itself."""
    return [Rotation(axis, scale, angle), Rotation("I", -scale, angle)]


def _between(first: int, second: int, width: int, rotations: Sequence[Rotation]) -> list[Rotation]:
    """One-qubit `rotations`, moved to the two basis states `first` < `second` of `width` wires."""
    bits = [first >> (width - 1 - wire) & 1 for wire in range(width)]
    flip = tuple(wire for wire in range(width) if (first ^ second) >> (width - 1 - wire) & 1)
    when = tuple(
        ((flip[0], wire) if wire in flip else (wire,), bits[wire])
        for wire in range(width)
        if wire != flip[0]
    )
    return [rotation._replace(flip=flip, select=flip[:1], when=when) for rotation in rotations]


def _exchange(*rotations: Rotation) -> list[Rotation]:
    """One-qubit `rotations`, moved to the basis states |01> and |10>."""
    return _between(0b01, 0b10, 2, rotations)


def _excitation(width: int, outside_phase: int = 0) -> list[Rotation]:
    """Rotates |0…01…1> toward |1…10…0>; all other states gain exp(i outside_phase θ / 2)."""
    lower = (1 << width // 2) - 1
    inside = [Rotation("Y", 1, 0), *[Rotation("I", outside_phase, 0)] * abs(outside_phase)]
    everywhere = [Rotation("I", -outside_phase, 0)] * abs(outside_phase)
    return _between(lower, lower << width // 2, width, inside) + everywhere


def _fermionic(orbitals: int, width: int, sign: int) -> list[Rotation]:
    """An excitation of the first wires, which changes sign with the parity of the others."""
    select = (0, *range(orbitals, width))
    return [rotation._replace(scale=sign, select=select) for rotation in _excitation(orbitals)]


def _bond(word: str) -> list[Rotation]:
    """An XX, YY or ZZ rotation. All three use the pairs (00, 11) and (01, 10), so they fuse."""
    axis, signs = {"XX": ("X", (1, 1)), "YY": ("X", (-1, 1)), "ZZ": ("I", (1, -1))}[word]
    return [
        Rotation(axis, sign, 0, (0, 1), (0,), (((0, 1), odd),)) for odd, sign in enumerate(signs)
    ]


def _butterflies(width: int) -> list[Rotation]:
    """The QFT without its final reversal of the wires."""
    rotations = []
    for wire in range(width):
        own = [*FIXED_WIDTH["Hadamard"]]
        for later in range(wire + 1, width):
            own += [t._replace(when=(((later,), 1),)) for t in _phase(pi / 2 ** (later - wire))]
        rotations += [rotation._replace(flip=(wire,), select=(wire,)) for rotation in own]
    return rotations


def _pauli_rotation(word: str) -> list[Rotation]:
    flip = tuple(wire for wire, letter in enumerate(word) if letter in "XY")
    signed = tuple(wire for wire, letter in enumerate(word) if letter in "YZ")
    # The word's entry in row r is (-i)^(number of Ys) × (-1)^(parity of r on the signed wires).
    sign = 1 if word.count("Y") % 4 < 2 else -1
    if not flip:
        return [Rotation("Z", 1, 0, signed[:1], signed) if signed else Rotation("I", 1, 0)]
    if word.count("Y") % 2:
        return [Rotation("Y", sign, 0, flip, signed)]
    if not signed:
        return [Rotation("X", 1, 0, flip, flip[:1])]
    return [
        Rotation("X", sign * (-1) ** odd, 0, flip, flip[:1], ((signed, odd),)) for odd in (0, 1)
    ]


def _unitary(width: int) -> list[Rotation]:
    """Takes the angles of `unitaries.unitary_angles`."""
    rotations = []
    for index, (first, second) in enumerate(level_pairs(1 << width)):
        euler = [Rotation(axis, 1, 4 * index + part) for part, axis in enumerate("ZYZI")]
        rotations += _between(first, second, width, euler)
    return rotations


def _diagonal(width: int) -> list[Rotation]:
    """Takes the angles of `unitaries.diagonal_angles`."""
    rotations = [Rotation("I", 1, 0)]
    for subset in range(1, 1 << width):
        wires = tuple(wire for wire in range(width) if subset >> (width - 1 - wire) & 1)
        rotations.append(Rotation("Z", 1, subset, wires[:1], wires))
    return rotations


# The keys are PennyLane's class names. An entry here is enough to make that class native.
FIXED_WIDTH: dict[str, list[Rotation]] = {
    "PauliX": _pauli("X"),
    "PauliY": _pauli("Y"),
    "PauliZ": _pauli("Z"),
    "Hadamard": [*_pauli("Z"), Rotation("Y", pi / 2)],
    "S": _phase(pi / 2),
    "T": _phase(pi / 4),
    "SX": _pauli("X", pi / 2),
    "RX": [Rotation("X", 1, 0)],
    "RY": [Rotation("Y", 1, 0)],
    "RZ": [Rotation("Z", 1, 0)],
    "Rot": [Rotation("Z", 1, 0), Rotation("Y", 1, 1), Rotation("Z", 1, 2)],
    "PhaseShift": _phase(1, 0),
    "U1": _phase(1, 0),
    "U2": [*_phase(1, 1), Rotation("Y", pi / 2), *_phase(1, 0)],
    "U3": [*_phase(1, 2), Rotation("Y", 1, 0), *_phase(1, 1)],
    "SWAP": _exchange(*_pauli("X")),
    "ISWAP": _exchange(Rotation("X", -pi)),
    "SISWAP": _exchange(Rotation("X", -pi / 2)),
    "PSWAP": _exchange(*_pauli("X"), Rotation("I", -2, 0)),
    "IsingXX": _pauli_rotation("XX"),
    "IsingYY": _pauli_rotation("YY"),
    "IsingZZ": _pauli_rotation("ZZ"),
    "IsingXY": _exchange(Rotation("X", -1, 0)),
    "SingleExcitation": _excitation(2),
    "SingleExcitationPlus": _excitation(2, +1),
    "SingleExcitationMinus": _excitation(2, -1),
    "DoubleExcitation": _excitation(4),
    "DoubleExcitationPlus": _excitation(4, +1),
    "DoubleExcitationMinus": _excitation(4, -1),
}
# Gates of any width, and those that only the engine makes. Each is a function of the width.
_OTHERS: dict[str, Callable[[int], list[Rotation]]] = {
    "MultiRZ": lambda width: _pauli_rotation("Z" * width),
    "FermionicSingleExcitation": lambda width: _fermionic(2, width, -1),
    "FermionicDoubleExcitation": lambda width: _fermionic(4, width, +1),
    "Butterflies": _butterflies,
    "Negate": lambda width: [Rotation("I", 2 * pi)],
    "NegateZero": lambda width: [Rotation("Z", pi), Rotation("I", pi)],
    "Unitary": _unitary,
    "Diagonal": _diagonal,
    "Phase": lambda width: [Rotation("I", 2, 0)],  # a global phase
    "FlipIf": lambda width: _pauli("X", pi, 0),  # X if the angle is 1, nothing if it is 0
    # A global phase under a control, as it looks from the control's wire.
    "PhaseIf0": lambda width: [Rotation("I", 1, 0), Rotation("Z", 1, 0)],
    "PhaseIf1": lambda width: _phase(-1, 0),
}


@lru_cache(maxsize=1024)
def _definition(name: str, width: int, word: str) -> list[Rotation]:
    if name == "PauliRot":
        return _pauli_rotation(word)
    if name == TANGENT:
        return [t for k, axis in enumerate(word) for t in _coupling(Rotation(axis, 1, k), 1, 0)]
    if name == "Bond":
        return _bond(word)
    return FIXED_WIDTH[name] if name in FIXED_WIDTH else _OTHERS[name](width)
