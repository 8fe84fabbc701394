"""The extrapolated midpoint rule as tables of numbers, and a bound on its error.

A step of length 1 runs the midpoint rule with 2, 4, ... 2k substeps, and combines the k results to
the order 2k.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from scipy.linalg import block_diag


class Rule(NamedTuple):
    """The substeps of all sequences, one after another."""

    factors: list[float]  # of each sequence's result
    times: np.ndarray
    scales: np.ndarray  # of H, with the signs that keep odd substeps times i
    quadrature: np.ndarray  # the weights of the odd substeps in an integral over the step


@cache
def rule_of(sequences: int) -> Rule:
    counts = range(2, 2 * sequences + 1, 2)
    factors = [math.prod(n * n / (n * n - m * m) for m in counts if m != n) for n in counts]
    return Rule(
        factors,
        np.array([m / n for n in counts for m in range(n)]),
        np.array([(2 * (-1) ** m if m else 1) / n for n in counts for m in range(n)]),
        np.repeat(2 * np.array(factors) / counts, np.array(counts) // 2),
    )


def log_error(sequences: int, bounds: np.ndarray) -> float:
    """The logarithm of a bound on the leading term of a step's error.

    `bounds` are those on the norms of the H_j in H(t) = Σ H_j t^j, about the middle of the step.
    """
    powers, constants = _error_terms(sequences)
    norms = np.append(bounds, np.zeros(powers.shape[1]))[: powers.shape[1]]
    terms = powers @ np.log(np.maximum(norms, np.finfo(float).tiny))
    return float(terms.max() + np.log(constants @ np.exp(terms - terms.max())))


@cache
def _error_terms(sequences: int) -> tuple[np.ndarray, np.ndarray]:
    """[term, j] of how many factors H_j each term has, and the terms' constants.

    The rule and the Dyson series are both sums of products of the H_j, in which a factor H_j adds
    j + 1 to the order. They first differ at the order 2k + 1. The H_j need not commute, so each
    ordering of a term's factors adds the size of its own difference.
    """
    order = 2 * sequences + 1
    start, factors, difference = _linear_forms(sequences)
    # For each order, the coefficients of all products, and their powers as digits of one number.
    radices = np.cumprod([1, *(order // (j + 1) + 1 for j in range(order))])
    coefficients, keys = [start[None]], [np.zeros(1, np.int64)]
    for total in range(1, order + 1):
        maps = factors if total < order else factors @ difference[:, None]
        coefficients.append(np.vstack([coefficients[-1 - j] @ maps[j] for j in range(total)]))
        keys.append(np.concatenate([keys[-1 - j] + radices[j] for j in range(total)]))
    terms, which = np.unique(keys[-1], return_inverse=True)
    powers = terms[:, None] % radices[1:] // radices[:-1]
    return powers, np.bincount(which, np.abs(coefficients[-1][:, 0]))


def _linear_forms(sequences: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A product's coefficients are a vector: those at each substep, then a polynomial in time.

    Returns that of the empty product, the matrix that applies each H_j, and the linear form that
    gives the rule's result less the exact one.
    """
    size, counts = 2 * sequences + 2, range(2, 2 * sequences + 1, 2)
    sums = [_midpoint_sums(n) for n in counts]
    times = np.concatenate([np.linspace(-0.5, 0.5, n + 1) for n in counts])
    integrals = polynomial.polyint(np.eye(size), lbnd=-0.5)[:size].T
    factors = [
        block_diag(times[:, None] ** j * block_diag(*sums), np.eye(size, k=j) @ integrals)
        for j in range(size - 1)
    ]
    ends = [f * np.eye(n + 1)[n] for f, n in zip(rule_of(sequences).factors, counts, strict=True)]
    start = np.concatenate([np.ones_like(times), np.eye(size)[0]])
    return start, np.array(factors), np.concatenate([*ends, -(0.5 ** np.arange(size))])


def _midpoint_sums(substeps: int) -> np.ndarray:
    """[m, later] of how much the slope at substep m adds to the state at a later one."""
    m, later = np.ogrid[: substeps + 1, : substeps + 1]
    return np.asarray(((later > m) & ((later - m) % 2 == 1)) * np.where(m, 2, 1) / substeps)
