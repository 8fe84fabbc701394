"""The tables by which a device turns angles into parameters, and overlaps into derivatives.

A run is a product of rotations on the same pairs of states. Its parameters are its 2 × 2 matrix.
Going backward, a kernel sums four real overlaps of the adjoint state λ with the state ψ just after
each run. With 0 and 1 for the two states of a pair, and m_ab = Σ conj(λ_a) ψ_b, they are

    Im m_00,   Im m_11,   Im (m_01 + m_10),   Re (m_10 - m_01).

A rotation about σ, followed by the rest V of its run, has the derivative Im <λ| V σ V† |ψ>, which
is linear in those four. So the kernels that touch states know nothing of gates or generators.

A term of a phase block is exp(∓iθ/2). Its parameter is its phase in units of π, and its one overlap
is the derivative by θ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from inspan.core.lazy import cached_property
from inspan.quantum.compiler.sparse import SparseMap

PARAMETERS_PER_PAIR = 8
OVERLAPS_PER_RUN = 4
# cos(π/2) and sin(π) round to less than this. Clearing them keeps X and Toffoli exact.
RESIDUE = 1.3e-16

AXIS_X, AXIS_Y, AXIS_Z, AXIS_I, AXIS_OF_TERM = range(5)
# A run or a term: its rotations, and where its parameters and overlaps begin. A term has just one.
RUN = np.dtype([(name, "i4") for name in ("first", "end", "parameter", "overlap")], align=True)


class AxisRotation(NamedTuple):
    """A rotation about `axis` by `scale` times one of the circuit's angles, or by `scale` alone."""

    axis: str
    scale: float
    angle: int | None


@dataclass(frozen=True, eq=False)
class Rotations:
    runs: np.ndarray  # and terms
    axes: np.ndarray  # of each rotation
    thetas: SparseMap  # from the circuit's angles to each rotation's θ
    parameter_count: int
    overlap_count: int

    @classmethod
    def of(
        cls,
        runs: Sequence[Sequence[AxisRotation]] = (),
        terms: Sequence[Sequence[AxisRotation]] = (),
    ) -> "Rotations":
        """The runs come first, and then the terms. A term's θ is the total of its rotations'."""
        factors = [factor for run in runs for factor in run]
        axes = ["XYZI".index(factor.axis) for factor in factors] + [AXIS_OF_TERM] * len(terms)
        table = np.zeros(len(runs) + len(terms), RUN)
        table["first"], table["end"] = _ranges([*map(len, runs), *[1] * len(terms)])
        counts = len(runs), len(terms)
        table["parameter"], _ = _ranges(np.repeat([PARAMETERS_PER_PAIR, 1], counts))
        table["overlap"], _ = _ranges(np.repeat([OVERLAPS_PER_RUN, 1], counts))
        return cls(
            table,
            np.array(axes, np.int32),
            _totals([*([factor] for factor in factors), *terms]),
            # An even count keeps every batch element's matrices aligned as complex numbers.
            PARAMETERS_PER_PAIR * len(runs) + len(terms) + len(terms) % 2,
            OVERLAPS_PER_RUN * len(runs) + len(terms),
        )

    @classmethod
    def joined(cls, parts: Sequence["Rotations"]) -> "Rotations":
        """The parts one after another, as are their parameters and their overlaps."""
        parts = parts or [cls.of()]
        runs, owners = [], []
        rotations = parameters = overlaps = 0
        for part in parts:
            runs.append(part.runs.copy())
            shifts = rotations, rotations, parameters, overlaps
            for field, shift in zip(RUN.names or (), shifts, strict=True):
                runs[-1][field] += shift
            owners.append(part.thetas.owners + rotations)
            rotations += len(part.axes)
            parameters += part.parameter_count
            overlaps += part.overlap_count
        entries = np.concatenate([part.thetas.entries for part in parts])
        offsets = np.concatenate([part.thetas.outputs["offset"] for part in parts])
        thetas = SparseMap.of(
            rotations, np.concatenate(owners), entries["row"], entries["weight"], offsets
        )
        axes = np.concatenate([part.axes for part in parts])
        return cls(np.concatenate(runs, dtype=RUN), axes, thetas, parameters, overlaps)

    @cached_property
    def used(self) -> np.ndarray:
        """The angles that it reads."""
        return np.unique(self.thetas.entries["row"])

    @cached_property
    def compact(self) -> "Rotations":
        """The same, but reading from just the rows `used`."""
        entries = self.thetas.entries.copy()
        entries["row"] = np.searchsorted(self.used, entries["row"])
        return replace(self, thetas=SparseMap(self.thetas.outputs, entries))


def _ranges(lengths: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ends = np.cumsum(lengths)
    return ends - lengths, ends


def _totals(sums: Sequence[Sequence[AxisRotation]]) -> SparseMap:
    offsets = [sum(f.scale for f in factors if f.angle is None) for factors in sums]
    entries = [
        (output, factor.angle, factor.scale)
        for output, factors in enumerate(sums)
        for factor in factors
        if factor.angle is not None
    ]
    outputs, angles, scales = np.array(entries, float).reshape(-1, 3).T
    return SparseMap.of(len(sums), outputs.astype(int), angles.astype(int), scales, offsets)
