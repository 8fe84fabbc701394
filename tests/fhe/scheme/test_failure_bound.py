"""Measured noise keeps the widest bootstrapped sums within the promised chance of failure.

Each measurement counts at the upper end of its confidence interval, so too few samples fail a test.
Keys and inputs are seeded, and all back ends are exact, so a run repeats.
"""

import math
from functools import cache
from itertools import count as counting
from itertools import product

import numpy as np
import pytest
import torch
from scipy import special, stats

from inspan import fhe
from inspan.fhe.backends.cpu import CpuBackend
from inspan.fhe.scheme import gates, noise
from tests.fhe import oracle
from tests.fhe.pairs import SECURE, TUNED, seeded_entropy, seeded_pair

PROMISED_LOG2 = {fhe.DEFAULT: -128, fhe.LOW_FAILURE: -165}
SIGNIFICANCE = 1e-6  # the chance that a variance lies above its interval


@cache
def widest_sums(parameters):
    """The variance and the room of each gate's sums, and of the widest that circuits may have."""
    formulas = [each for arity in (2, 3) for each in gates.formulas(arity, parameters).values()]
    sums = {(sum(map(abs, s.weights)), (), s.margin) for each in formulas for s in each.sums}
    for margin, coherent, twos in product((1 / 8, 1 / 4), range(14), range(60)):
        widest = None
        for ones in counting() if margin == 1 / 8 else [0]:
            independent = (1,) * ones + (2,) * twos
            if not noise.is_safe(parameters, [coherent], margin, independent):
                break
            widest = coherent, independent, margin
        sums |= {widest} - {None}
    bias, rounding = noise.max_bias(parameters), 1 / (4 * parameters.polynomial_size)
    return [
        (
            noise.sum_variance(parameters, [coherent], independent),
            margin - rounding - bias * sum(independent),
        )
        for coherent, independent, margin in sums
        if coherent or independent
    ]


def switch_variance(parameters, key_weight):
    """The body, and each word of the mask whose key bit is 1, round to a multiple of 1/2N."""
    return (1 + key_weight) / 12 / (2 * parameters.polynomial_size) ** 2


def allowed_excess(parameters):
    """The factor by which results may exceed the model's variance, under the seeded key."""
    deviations = stats.norm.isf(2.0 ** PROMISED_LOG2[parameters] / 2)
    switch = switch_variance(parameters, oracle.secret_keys(seeded_pair(parameters)[0])[0].sum())
    return min(
        ((room / deviations) ** 2 - switch) / variance for variance, room in widest_sums(parameters)
    )


def variance_at_most(errors):
    """Of independent Gaussian errors. It is taken about zero, and so counts a bias too."""
    return np.sum(errors**2) / stats.chi2.ppf(SIGNIFICANCE, errors.size)


def bias_at_most(errors):
    return abs(errors.mean()) + stats.norm.isf(SIGNIFICANCE) * stats.sem(errors)


def assert_within_the_bound(parameters, upper_end, rotations, counted_as):
    """`counted_as` gives the rotations of the results whose allowance is to be met."""
    modelled = noise.output_variance(parameters, rotations)
    assert upper_end < allowed_excess(parameters) * noise.output_variance(parameters, counted_as)
    # Far less noise than the model has would mean that the measurement missed a part of it.
    assert upper_end > 0.95 * modelled


def rotation_errors(backend, secret, count):
    """[rotation, coefficient], for random ciphertexts, whose rotation the secret key predicts."""
    s, z = oracle.secret_keys(secret)
    size = z.shape[1]
    samples = np.random.default_rng(2).integers(0, oracle.TORUS, (count, len(s) + 1))
    powers = (samples * 2 * size + oracle.TORUS // 2) // oracle.TORUS
    accumulators = backend._blind_rotate(samples.astype(np.int32)).astype(np.int64)
    errors = []
    for (*masks, body), power in zip(accumulators, powers, strict=True):
        expected = oracle.rotated(np.full(size, oracle.TORUS // 8), power[:-1] @ s - power[-1])
        errors.append(oracle.centred(body - sum(map(oracle.product, masks, z)) - expected))
    return np.array(errors) / oracle.TORUS


def key_switch_errors(backend, secret, count):
    s, z = oracle.secret_keys(secret)
    generator, errors, at_once = np.random.default_rng(3), [], 100
    factors = np.column_stack([z[:, 0], -z[:, :0:-1]])  # of a product's first coefficient
    for _ in range(count // at_once):
        words = generator.integers(0, oracle.TORUS, (at_once, len(z) + 1, z.shape[1]))
        phases = words[:, -1, 0] - np.einsum("cpj,pj->c", words[:, :-1], factors)
        switched = backend._switch_key(words.astype(np.int32))
        errors.append(oracle.errors(s, switched.astype(np.int64), phases))
    return np.concatenate(errors)


@pytest.mark.parametrize("parameters", SECURE)
@pytest.mark.slow
def test_the_parts_of_a_gate(parameters):
    """Apart, rotations and a key switch give in seconds what whole gates give in minutes."""
    secret, cloud = seeded_pair(parameters)
    backend = CpuBackend(cloud._evaluation_keys, torch.device("cpu"))
    # One rotation's coefficients are not independent, so their mean square is one observation.
    squares = np.mean(rotation_errors(backend, secret, 256) ** 2, axis=1)
    rotation = squares.mean() + stats.t.isf(SIGNIFICANCE, len(squares) - 1) * stats.sem(squares)
    switched = key_switch_errors(backend, secret, 20_000)
    for rotations in 1, 2:
        upper_end = rotations * rotation + variance_at_most(switched)
        assert_within_the_bound(parameters, upper_end, rotations, rotations)
    assert bias_at_most(switched) < noise.max_bias(parameters)


@pytest.mark.parametrize("device", TUNED)
@pytest.mark.parametrize("parameters", SECURE)
@pytest.mark.parametrize(("gate", "rotations", "on_a_cpu"), [("nand", 1, 1500), ("mux", 2, 16_000)])
@pytest.mark.slow
def test_whole_gates(gate, rotations, on_a_cpu, parameters, device, coins):
    secret, cloud = seeded_pair(parameters)
    plain = coins(oracle.arity(gate), on_a_cpu if device == "cpu" else 60_000)
    result = getattr(fhe.Evaluator(cloud, device), gate)(*secret._encrypt(plain, seeded_entropy(4)))
    expected = np.where(oracle.answer(gate, *plain), 1, -1) * (oracle.TORUS // 8)
    errors = oracle.errors(oracle.secret_keys(secret)[0], oracle.samples(result), expected)
    # A small sample shows only that a result may be an operand of unknown origin.
    is_large = errors.size >= 16_000
    assert_within_the_bound(
        parameters, variance_at_most(errors), rotations, rotations if is_large else 2
    )
    assert not is_large or bias_at_most(errors) < noise.max_bias(parameters)
    assert abs(errors.mean()) < 6 * errors.std() / math.sqrt(errors.size)
    assert abs(stats.kurtosis(errors)) < 7 * math.sqrt(24 / errors.size)


@pytest.mark.parametrize("parameters", SECURE)
def test_the_bound_holds_over_the_choice_of_keys(parameters):
    """Keys differ in weight and in the noise that they drew, and a bad one costs the most."""
    n = parameters.lwe_dimension
    weights = np.arange(n + 1)[:, None]
    # A result's variance is taken to vary as a whole with the mean square of the key switch key's
    # noise. Its other parts are averages over more draws, or are far smaller.
    draws = parameters.key_switch.levels * parameters.extracted_dimension
    scales = np.linspace(0.7, 1.4, 701)
    log_chances = special.log_softmax(stats.chi2.logpdf(scales * draws, draws))
    log_chances = log_chances + stats.binom.logpmf(weights, n, 0.5)
    switch = noise.modulus_switch_variance(parameters)
    by_risk = sorted(widest_sums(parameters), key=lambda s: s[1] ** 2 / (s[0] + switch))
    for variance, room in by_risk[:12]:
        deviations = np.sqrt(variance * scales + switch_variance(parameters, weights))
        tails = stats.norm.logsf(room / deviations)
        assert 1 + special.logsumexp(log_chances + tails) / math.log(2) < PROMISED_LOG2[parameters]
