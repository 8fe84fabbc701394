"""Tests of samples against exact distributions. They are seeded, so they pass or fail for good."""

import numpy as np
from scipy.stats import chisquare

SIGNIFICANCE = 1e-4


def p_value(counts, probabilities):
    """Of Pearson's chi-squared test, with the rare outcomes pooled. An impossible one gives 0."""
    counts, expected = np.ravel(counts), np.ravel(probabilities) * np.sum(counts)
    if counts[expected < 1e-9].any():
        return 0.0
    common, rare = expected >= 5, (expected >= 1e-9) & (expected < 5)
    pooled = [
        [*each[common], *([each[rare].sum()] if rare.any() else [])] for each in (counts, expected)
    ]
    return chisquare(*pooled, sum_check=False).pvalue


def assert_drawn_from(bits, probabilities):
    """`bits` is [shot, wire]."""
    outcomes = bits @ (1 << np.arange(bits.shape[1]))[::-1]
    assert (
        p_value(np.bincount(outcomes, minlength=len(probabilities)), probabilities) > SIGNIFICANCE
    )


def assert_shadow_of(shadow, density):
    """`shadow` is [2, shot, wire]. It tests the bases and the outcomes of all wires together."""
    paulis = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
    effects = np.array([(np.eye(2) + sign * pauli) / 6 for pauli in paulis for sign in (1, -1)])
    (bits, recipes), traces = shadow, np.asarray(density)[None]
    for _ in bits.T:
        half = traces.shape[-1] // 2
        traces = np.einsum("eab,wbiaj->weij", effects, traces.reshape(-1, 2, half, 2, half))
    cells = (2 * recipes + bits) @ 6 ** np.arange(bits.shape[1])[::-1]
    assert p_value(np.bincount(cells, minlength=traces.size), traces.real) > SIGNIFICANCE


def assert_mean_within_noise(mean, exact, variance, shots):
    assert abs(mean - exact) <= 4.5 * np.sqrt(variance / shots) + 1e-12
