"""Seeded random circuits over all of PennyLane's gates."""

from typing import NamedTuple

import numpy as np
import pennylane as qml
from scipy.stats import unitary_group


class Kind(NamedTuple):
    name: str
    width: int
    angles: int
    make: object  # (angles, wires, rng) → operator


def _plain(name):
    gate = getattr(qml, name)
    count = gate.num_params if isinstance(gate.num_params, int) else 0
    return Kind(name, gate.num_wires, count, lambda a, wires, rng: gate(*a, wires=wires))


def random_unitary(width, rng):
    return unitary_group.rvs(2**width, random_state=rng)


def random_hermitian(width, rng):
    matrix = rng.normal(size=(2**width, 2**width, 2)) @ [1, 1j]
    return (matrix + matrix.conj().T) / 2**width


def hermitian(*wires):
    return qml.Hermitian(random_hermitian(len(wires), np.random.default_rng(len(wires))), [*wires])


def random_amplitudes(width, rng):
    return random_unitary(width, rng)[0]


def _word(width, rng):
    return "".join(rng.choice(list("IXYZ"), width))


def _bits(width, rng):
    return rng.integers(2, size=width)


_PLAIN = """
    PauliX PauliY PauliZ Hadamard S T SX RX RY RZ Rot PhaseShift U1 U2 U3 CNOT CY CZ CH SWAP CSWAP
    ISWAP SISWAP PSWAP ECR Toffoli CCZ CRX CRY CRZ CRot ControlledPhaseShift CPhaseShift00
    CPhaseShift01 CPhaseShift10 IsingXX IsingYY IsingZZ IsingXY SingleExcitation
    SingleExcitationPlus SingleExcitationMinus DoubleExcitation DoubleExcitationPlus
    DoubleExcitationMinus OrbitalRotation FermionicSWAP QubitCarry QubitSum
"""
_ANY_WIDTH = {
    "Identity": (0, lambda a, w, rng: qml.Identity(w)),
    "GlobalPhase": (1, lambda a, w, rng: qml.GlobalPhase(*a, wires=w)),
    "MultiRZ": (1, lambda a, w, rng: qml.MultiRZ(*a, w)),
    "PauliRot": (1, lambda a, w, rng: qml.PauliRot(*a, _word(len(w), rng), w)),
    "PCPhase": (1, lambda a, w, rng: qml.PCPhase(*a, int(rng.integers(1, 2 ** len(w))), w)),
    "QubitUnitary": (0, lambda a, w, rng: qml.QubitUnitary(random_unitary(len(w), rng), w)),
    "DiagonalQubitUnitary": (
        0,
        lambda a, w, rng: qml.DiagonalQubitUnitary(np.exp(1j * rng.normal(size=2 ** len(w))), w),
    ),
    "SpecialUnitary": (
        0,
        lambda a, w, rng: qml.SpecialUnitary(rng.normal(size=4 ** len(w) - 1), w),
    ),
    "QFT": (0, lambda a, w, rng: qml.QFT(w)),
}
_TWO_OR_MORE = {
    "MultiControlledX": (
        0,
        lambda a, w, rng: qml.MultiControlledX(w, _bits(len(w) - 1, rng).tolist()),
    ),
    "ControlledQubitUnitary": (
        0,
        lambda a, w, rng: qml.ControlledQubitUnitary(random_unitary(1, rng), w),
    ),
    "IntegerComparator": (
        0,
        lambda a, w, rng: qml.IntegerComparator(
            int(rng.integers(1, 2 ** (len(w) - 1) + 1)), wires=[*w[:-1], qml.wires.Wires(w[-1:])]
        ),
    ),
    "GroverOperator": (0, lambda a, w, rng: qml.GroverOperator(w)),
    "BlockEncode": (0, lambda a, w, rng: qml.BlockEncode(rng.uniform(-0.3, 0.3, (2, 2)), w)),
}
KINDS = [
    *map(_plain, _PLAIN.split()),
    *(Kind(name, width, *entry) for name, entry in _ANY_WIDTH.items() for width in (1, 2, 3, 4)),
    *(Kind(name, width, *entry) for name, entry in _TWO_OR_MORE.items() for width in (2, 4)),
]


def entangle(angles, wires):
    """Two angles for each wire. Leaves a generic state, in a frame that is not the identity."""
    for index, wire in enumerate(wires):
        qml.RY(angles[2 * index], [wire])
        qml.RZ(angles[2 * index + 1], [wire])
    for index in range(len(wires) if len(wires) > 1 else 0):
        qml.CNOT([wires[index], wires[(index + 1) % len(wires)]])


def apply_kind(kind, angles, wires, rng, controls=0, inverse=False):
    """Takes the gate's wires, then its controls, from `wires`."""
    with qml.QueuingManager.stop_recording():
        op = kind.make([angles[k] for k in range(kind.angles)], wires[: kind.width], rng)
        op = qml.adjoint(op) if inverse else op
        if controls:
            op = qml.ctrl(op, wires[kind.width :][:controls], _bits(controls, rng).tolist())
    qml.apply(op)


def random_hamiltonian(wires, terms, rng):
    words = [
        qml.pauli.PauliWord(dict(zip(wires, _word(len(wires), rng), strict=True)))
        for _ in range(terms)
    ]
    return qml.Hamiltonian(rng.normal(size=terms), [w.operation(wire_order=wires) for w in words])


def random_gates(angles, width, gates, seed):
    """Queues gates of every kind that fits, some controlled and some inverted."""
    rng = np.random.default_rng(seed)
    kinds = [kind for kind in KINDS if kind.width <= width]
    entangle(angles, range(width))
    for _ in range(gates):
        kind = kinds[rng.integers(len(kinds))]
        own = [angles[k] for k in rng.integers(len(angles), size=kind.angles)]
        controls = min(rng.choice([0, 0, 0, 1, 2]), width - kind.width)
        apply_kind(kind, own, rng.permutation(width).tolist(), rng, controls, rng.random() < 0.2)


def random_angles(shape, seed=0):
    return np.random.default_rng(seed).uniform(-3, 3, shape)
