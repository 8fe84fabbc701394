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


def assert_mean_within_noise(mean, exact, variance, shots):
    assert abs(mean - exact) <= 4.5 * np.sqrt(variance / shots) + 1e-12
