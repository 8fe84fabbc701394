"""The reference back end's arithmetic on angles and overlaps, in NumPy. See rotations.py."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import csr_array

from inspan.quantum.compiler.rotations import (
    AXIS_OF_TERM,
    OVERLAPS_PER_RUN,
    PARAMETERS_PER_PAIR,
    RESIDUE,
    Rotations,
)
from inspan.quantum.compiler.sparse import SparseMap

_PAULIS = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]], [[1, 0], [0, 1]]])


def combined(sparse: SparseMap, source: np.ndarray) -> np.ndarray:
    """[output, column]."""
    used, columns = np.unique(sparse.entries["row"], return_inverse=True)
    starts = np.append(sparse.outputs["first"], len(sparse.entries))
    matrix = csr_array((sparse.entries["weight"].copy(), columns, starts), (len(sparse), len(used)))
    return np.asarray(matrix @ source[used] + sparse.outputs["offset"][:, None])


def parameters(rotations: Rotations, angles: np.ndarray) -> np.ndarray:
    thetas = combined(rotations.thetas, angles)
    runs, terms = _runs_and_terms(rotations)
    products = _identities(len(runs), angles.shape[1])
    for owners, _, matrices in _levels(rotations, runs, thetas):
        products[owners] = products[owners] @ matrices
    table = np.zeros((rotations.parameter_count, angles.shape[1]))
    entries = products.reshape(*products.shape[:2], 4).view(float).swapaxes(1, 2)
    table[runs["parameter"][:, None] + np.arange(PARAMETERS_PER_PAIR)] = entries
    phases = thetas[terms["first"]] / (-2 * np.pi)
    with np.errstate(invalid="ignore"):  # Small phases keep their sum precise.
        table[terms["parameter"]] = phases - 2 * np.rint(phases / 2)
    return np.ascontiguousarray(table.T)


def derivatives(rotations: Rotations, angles: np.ndarray, overlaps: np.ndarray) -> np.ndarray:
    runs, terms = _runs_and_terms(rotations)
    result = np.empty((len(rotations.axes), *overlaps.shape[1:]))
    result[terms["first"]] = overlaps[terms["overlap"]]
    rests = _identities(len(runs), angles.shape[1])
    for owners, level, matrices in _levels(rotations, runs, combined(rotations.thetas, angles)):
        rest = rests[owners]
        turned = rest @ _PAULIS[rotations.axes[level], None] @ rest.conj().mT
        upper, lower, across = turned[..., 0, 0], turned[..., 1, 1], turned[..., 1, 0]
        weights = np.stack([upper.real, lower.real, across.real, across.imag], axis=1)
        own = overlaps[runs["overlap"][owners, None] + np.arange(OVERLAPS_PER_RUN)]
        result[level] = (weights[:, :, None] * own).sum(axis=1)
        rests[owners] = rest @ matrices
    return result


def kronecker(factors: Sequence[np.ndarray]) -> np.ndarray:
    """The product of vectors [batch or 1, size], the most significant first."""
    product = np.ones((1, 1), complex)
    for factor in factors:
        outer = product[:, :, None] * factor[:, None, :]
        product = outer.reshape(len(outer), -1)
    return product


def _runs_and_terms(rotations: Rotations) -> tuple[np.ndarray, np.ndarray]:
    runs = rotations.runs
    are_terms = np.append(rotations.axes, 0)[runs["first"]] == AXIS_OF_TERM
    are_terms &= runs["end"] > runs["first"]
    return runs[~are_terms], runs[are_terms]


def _identities(runs: int, batch_size: int) -> np.ndarray:
    return np.tile(np.eye(2, dtype=complex), (runs, batch_size, 1, 1))


def _levels(
    rotations: Rotations, runs: np.ndarray, thetas: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """From the runs' ends backward: those that are so long, their rotations, and the matrices."""
    lengths = runs["end"] - runs["first"]
    for depth in range(1, lengths.max(initial=0) + 1):
        owners = np.flatnonzero(lengths >= depth)
        level = runs["end"][owners] - depth
        half = thetas[level, :, None, None] / 2
        with np.errstate(invalid="ignore"):  # an infinite angle gives NaN, as a NaN does
            cos, sin = np.cos(half), np.sin(half)
        cos[np.abs(cos) < RESIDUE] = 0
        sin[(np.abs(sin) < RESIDUE) & (cos < 0)] = 0
        yield owners, level, cos * np.eye(2) - 1j * sin * _PAULIS[rotations.axes[level], None]
