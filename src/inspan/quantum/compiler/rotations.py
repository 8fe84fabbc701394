"""From angles to the numbers that kernels read, and from the kernels' sums back to gradients.

A run is a product of rotations on the same pairs of states. Going backward, a kernel sums four real
overlaps of the adjoint state λ with the state ψ just after each run. With 0 and 1 for the two
states of a pair, and m_ab = Σ conj(λ_a) ψ_b, they are

    Im m_00,   Im m_11,   Im (m_01 + m_10),   Re (m_10 - m_01).

A rotation about σ, followed by the rest V of its run, has the derivative Im <λ| V σ V† |ψ>, which
is linear in those four. So kernels know nothing of gates or generators.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from inspan.quantum.ir.circuit import Numbers

OVERLAPS_PER_RUN = 4

# For each axis: its direction (x + iy, z), and the eigenvector of σ for +1. I has neither.
_AXES = {
    "I": (0, 0, 0, 0),
    "X": (1, 0, 0.5**0.5, 0.5**0.5),
    "Y": (1j, 0, 0.5**0.5, 0.5**0.5 * 1j),
    "Z": (0, 1, 1, 0),
}
# cos(π/2) and sin(π) round to less than this. Clearing them keeps X and Toffoli exact.
_RESIDUE = 1.3e-16


class AxisRotation(NamedTuple):
    """A rotation about `axis` by `scale` times one of the circuit's angles, or by `scale` alone."""

    axis: str
    scale: float
    angle: int | None


class AngleMap:
    """An affine map from the circuit's angles. Each output is the total θ of some rotations."""

    def __init__(self, outputs: Sequence[Sequence[AxisRotation]]) -> None:
        self._offsets = np.array(
            [sum(f.scale for f in o if f.angle is None) for o in outputs], float
        )
        entries = [
            (factor.scale, output, factor.angle)
            for output, factors in enumerate(outputs)
            for factor in factors
            if factor.angle is not None
        ]
        scales, rows, columns = np.array(entries, float).reshape(-1, 3).T
        # Only the angles in use have a column, so a circuit of many steps stays linear in time.
        self._used, columns = np.unique(columns.astype(int), return_inverse=True)
        shape = (len(outputs), len(self._used))
        self._weights = csr_array((scales, (rows.astype(int), columns)), shape)
        self._transposed = self._weights.T.tocsr()

    def __len__(self) -> int:
        return len(self._offsets)

    def __call__(self, numbers: Numbers) -> np.ndarray:
        """[output, batch], or [output, 1] where all batch elements agree."""
        used = numbers.angle_rows(self._used)
        if (used == used[:, :1]).all():
            used = used[:, :1]
        return np.asarray(self._weights @ used + self._offsets[:, None])

    def pull_back(self, outputs: np.ndarray, angles: np.ndarray) -> None:
        """Adds the gradient that `outputs` [output, row, batch] implies to that of `angles`."""
        if len(self._used):
            gradient = self._transposed @ outputs.reshape(len(outputs), -1)
            angles[self._used] += gradient.reshape(-1, *outputs.shape[1:])


class Runs:
    """Multiplies out many runs at once, level by level, starting from their last rotations."""

    def __init__(self, runs: Sequence[Sequence[AxisRotation]]) -> None:
        self.count = len(runs)
        self._levels: list[tuple[np.ndarray, slice]] = []
        factors: list[AxisRotation] = []
        for depth in range(1, max(map(len, runs), default=0) + 1):
            owners = [index for index, run in enumerate(runs) if len(run) >= depth]
            self._levels.append((np.array(owners), slice(len(factors), len(factors) + len(owners))))
            factors += [runs[index][-depth] for index in owners]
        self._owners = np.concatenate([np.empty(0, int), *(owners for owners, _ in self._levels)])
        self._angles = AngleMap([[factor] for factor in factors])
        axes = np.array([_AXES[factor.axis] for factor in factors], complex).reshape(-1, 4, 1)
        self._xy, self._z, self._up, self._down = axes.swapaxes(0, 1)
        self._is_phase = np.array([factor.axis == "I" for factor in factors], bool)[:, None]

    def multiply(self, numbers: Numbers) -> "Products":
        half = self._angles(numbers) / 2
        with np.errstate(invalid="ignore"):  # an infinite angle gives NaN, as a NaN does
            cos, sin = np.cos(half), np.sin(half)
        cos[np.abs(cos) < _RESIDUE] = 0
        sin[(np.abs(sin) < _RESIDUE) & (cos < 0)] = 0
        # Each rotation, and each product, is phase × [[a, -conj b], [b, conj a]].
        rotation_a = np.where(self._is_phase, 1, cos - 1j * sin * self._z)
        rotation_b = -1j * sin * self._xy
        rotation_phase = np.where(self._is_phase, cos - 1j * sin, 1)

        a, phase = np.ones((2, self.count, half.shape[1]), complex)
        b = np.zeros_like(a)
        rest_a, rest_b = np.empty((2, *half.shape), complex)
        for owners, level in self._levels:
            rest_a[level], rest_b[level] = a[owners], b[owners]
            a[owners], b[owners] = _times(
                rest_a[level], rest_b[level], rotation_a[level], rotation_b[level]
            )
            phase[owners] *= rotation_phase[level]
        matrices = np.stack([a, -b.conj(), b, a.conj()], axis=-1) * phase[..., None]
        return Products(matrices.reshape(*a.shape, 2, 2), rest_a, rest_b)

    def pull_back(self, products: "Products", overlaps: np.ndarray, angles: np.ndarray) -> None:
        """Adds to the gradient `angles` what `overlaps` [row, batch, run, 4] imply."""
        # V σ V† points where V takes the eigenvector of σ.
        up, down = _times(products.rest_a, products.rest_b, self._up, self._down)
        z = np.abs(up) ** 2 - np.abs(down) ** 2
        xy = 2 * down * up.conj()
        weights = (self._is_phase + z, self._is_phase - z, xy.real, xy.imag)
        sums = np.ascontiguousarray(overlaps.transpose(3, 2, 0, 1))
        gradient = np.zeros((len(self._owners), *sums.shape[2:]))
        for weight, part in zip(weights, sums, strict=True):
            gradient += weight[:, None] * part[self._owners]
        self._angles.pull_back(gradient, angles)


class Products(NamedTuple):
    matrices: np.ndarray  # [run, batch or 1, 2, 2]
    rest_a: np.ndarray  # for each rotation, the product of those after it in its run
    rest_b: np.ndarray


def overlaps_of(sums: np.ndarray) -> np.ndarray:
    """[..., 2, 2] of m_ab → [..., 4]."""
    m00, m01, m10, m11 = (sums[..., a, b] for a in (0, 1) for b in (0, 1))
    return np.stack([m00.imag, m11.imag, (m01 + m10).imag, (m10 - m01).real], axis=-1)


def _times(
    a: np.ndarray, b: np.ndarray, up: np.ndarray, down: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """[[a, -conj b], [b, conj a]] times the column (up, down)."""
    return a * up - b.conj() * down, b * up + a.conj() * down
