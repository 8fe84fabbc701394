"""Unitary synthesis: writes small matrices as rotations, so that they fuse like other gates."""

from itertools import combinations

import numpy as np

from inspan.quantum.ir.gf2 import bits_of

# Matrices that are further than this from unitary are applied as they are.
TOLERANCE = 1e-13


def is_unitary(matrices: np.ndarray) -> bool:
    error = matrices.conj().mT @ matrices - np.eye(matrices.shape[-1])
    return bool(np.abs(error).max() <= TOLERANCE)


def level_pairs(size: int) -> list[tuple[int, int]]:
    """The pairs of basis states that `unitary_angles` rotates, in the order in which they act."""
    return list(combinations(range(size), 2))[::-1]


def unitary_angles(matrices: np.ndarray) -> np.ndarray:
    """[batch, size, size] → [angle, batch]: rotations about Z, Y, Z and I for each level pair.

    Givens rotations clear the columns from the left, until a 2 × 2 corner remains.
    """
    rest = matrices.astype(complex)
    factors = []
    for column, row in level_pairs(matrices.shape[-1])[:0:-1]:
        a, b = rest[:, column, column], rest[:, row, column]
        norm = np.hypot(np.abs(a), np.abs(b))
        empty = norm == 0
        a, b = (a + empty) / (norm + empty), b / (norm + empty)
        factors.append((a, b, np.zeros(len(a))))
        upper, lower, a, b = rest[:, column], rest[:, row], a[:, None], b[:, None]
        rest[:, column], rest[:, row] = a.conj() * upper + b.conj() * lower, a * lower - b * upper
    phase = np.angle(np.linalg.det(rest[:, -2:, -2:])) / 2
    factors.append((*(rest[:, -2:, -2].T * np.exp(-1j * phase)), phase))

    # Each factor is exp(i phase) × [[a, -conj b], [b, conj a]].
    a, b, phase = map(np.array, zip(*factors[::-1], strict=True))
    tilt = 2 * np.arctan2(np.abs(b), np.abs(a))
    euler = [-np.angle(a) - np.angle(b), tilt, np.angle(b) - np.angle(a), -2 * phase]
    return np.stack(euler, axis=1).reshape(-1, len(matrices))


def diagonal_angles(diagonals: np.ndarray) -> np.ndarray:
    """[batch, size] → [angle, batch]: one Z-word rotation for each subset of wires."""
    batch_size, size = diagonals.shape
    angles: np.ndarray = np.angle(diagonals).T * (-2 / size)
    for bit in range(bits_of(size)):  # the Walsh-Hadamard transform
        even, odd = angles.reshape(-1, 2, batch_size << bit).swapaxes(0, 1)
        angles = np.stack([even + odd, even - odd], axis=1)
    return angles.reshape(size, batch_size)
