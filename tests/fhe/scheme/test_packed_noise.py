"""The noise of public-key and packed samples, against the figures of docs/fhe.md from both sides.

Randomness is real here, so each bound lies over six standard errors from its estimate. The
coefficients of one sample are correlated, so their mean square counts as one observation.
"""

import math
import multiprocessing
import random
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats

from inspan import fhe
from inspan.fhe import keys
from inspan.fhe.backends.cpu import CpuBackend
from inspan.fhe.scheme import glwe, noise
from inspan.fhe.scheme.randomness import system_entropy
from tests.fhe import oracle
from tests.fhe.pairs import SECURE, TUNED, pair
from tests.fhe.scheme.test_failure_bound import PROMISED_LOG2
from tests.fhe.scheme.test_noise import assert_deviation, assert_gaussian, eighths

STATED = {  # deviations, as fractions of the torus
    fhe.DEFAULT: {"public": 3.65e-8, "packing": 2.50e-4, "rounding": 1.95e-3},
    fhe.LOW_FAILURE: {"public": 4.22e-8, "packing": 3.61e-4, "rounding": 2.26e-3},
}
STATED_FAILURE_LOG2 = {fhe.DEFAULT: -287, fhe.LOW_FAILURE: -713}


@pytest.fixture
def unrounded(monkeypatch):
    """The samples of each call before they are rounded, which would hide the smaller noise."""
    found, original = [], glwe.round_in_place

    def spy(samples, count):
        found.append(samples.astype(np.int64))
        return original(samples, count)

    monkeypatch.setattr(glwe, "round_in_place", spy)
    return found


@pytest.fixture
def ephemeral(monkeypatch):
    """The secret bits that public-key encryption draws."""
    found, original = [], glwe.secret_bits

    def spy(*arguments):
        found.extend(drawn := original(*arguments))
        return drawn

    monkeypatch.setattr(glwe, "secret_bits", spy)
    return found


def errors_of(secret, samples, messages):
    """[sample, N], as fractions of the torus. Floats are quicker than the oracle, and as exact."""
    z = oracle.secret_keys(secret)[1]
    doubled = np.fft.rfft(z, 2 * z.shape[1]) * np.fft.rfft(samples[:, :-1], 2 * z.shape[1])
    low, high = np.split(np.rint(np.fft.irfft(doubled.sum(1))).astype(np.int64), 2, -1)
    return oracle.centred(samples[:, -1] - (low - high) - messages) / oracle.TORUS


def assert_variance(errors, expected):
    """The interval must be narrow enough to notice if a third of the variance were missing."""
    squares = np.mean(np.square(errors), axis=1)
    assert squares.mean() == pytest.approx(expected, rel=0.3)
    assert abs(squares.mean() - expected) < 8 * stats.sem(squares) + 0.05 * expected


@pytest.mark.parametrize("parameters", SECURE)
class TestMeasured:
    def test_public_keys(self, parameters):
        secret = pair(parameters)[0]
        samples = np.concatenate([oracle.public_samples(secret.public_key()) for _ in range(8)])
        assert_gaussian(errors_of(secret, samples, 0), parameters.glwe_deviation)

    def test_every_component_has_noise_of_its_own(self, parameters, unrounded, ephemeral, coins):
        public, plain = pair(parameters)[0].public_key(), coins(12, parameters.polynomial_size)
        public.encrypt(plain)
        (errors,), key = unrounded, oracle.public_samples(public)
        errors[:, -1] -= eighths(plain)
        for sample, secrets in zip(errors, ephemeral, strict=True):
            for r, zero in zip(secrets, key, strict=True):
                sample -= [oracle.product(r, polynomial) for polynomial in zero]
        by_component = (
            oracle.centred(errors).swapaxes(0, 1).reshape(len(key) + 1, -1) / oracle.TORUS
        )
        for each in by_component:
            assert_gaussian(each, parameters.glwe_deviation)
        assert abs(np.triu(np.corrcoef(by_component), 1)).max() < 7 / math.sqrt(plain.size)
        assert abs(np.mean(ephemeral) - 0.5) < 3.5 / math.sqrt(np.size(ephemeral))

    @pytest.mark.slow
    def test_public_key_samples(self, parameters, unrounded, coins):
        """Part of this noise is fixed by the public key, so each sample has another."""
        errors = []
        for plain in coins(50, parameters.polynomial_size):
            secret = keys.new_secret_key(parameters, system_entropy)
            secret.public_key().encrypt(plain)
            errors.extend(errors_of(secret, unrounded.pop(), eighths(plain)))
        assert_variance(errors, STATED[parameters]["public"] ** 2)

    def test_rounding(self, parameters, coins):
        secret, plain = pair(parameters)[0], coins(300, parameters.polynomial_size)
        samples = oracle.packed_samples(secret.public_key().encrypt(plain))
        of_this_key = 2 * oracle.secret_keys(secret)[1].mean()
        expected = STATED[parameters]["rounding"] ** 2 * of_this_key
        assert_variance(errors_of(secret, samples, eighths(plain)), expected)

    @pytest.mark.parametrize("device", TUNED)
    @pytest.mark.parametrize("broadcast", [False, True])
    @pytest.mark.slow
    def test_what_packing_adds(self, parameters, device, broadcast, unrounded, coins):
        """A broadcast fills each sample with one ciphertext, and leaves it little variety."""
        (secret, cloud), size = pair(parameters), parameters.polynomial_size
        distinct = secret.encrypt(coins(150 if broadcast else 8 * size))
        places = np.arange(distinct.size).repeat(size if broadcast else 1).reshape(-1, size)
        repeated = fhe.EncryptedBits(distinct._lwe_list, places)
        fhe.Evaluator(cloud, device).pack(repeated)
        before = oracle.errors(oracle.secret_keys(secret)[0], oracle.samples(distinct), 0)
        errors = errors_of(secret, unrounded[0], (before * oracle.TORUS).astype(int)[places])
        if broadcast:
            assert 0.5 < np.mean(errors**2) / STATED[parameters]["packing"] ** 2 < 1.7
        else:
            assert_deviation(errors, STATED[parameters]["packing"])

    @pytest.mark.slow
    def test_what_unpacking_bootstraps(self, parameters, coins, monkeypatch):
        """Masks of 12 bits fill four digits of the key switch, so it adds less than a gate's."""
        (secret, cloud), found = pair(parameters), []
        monkeypatch.setattr(
            CpuBackend, "bootstrap", lambda _, sums: found.append(sums[0]) or sums[0]
        )
        packed = secret.public_key().encrypt(coins(4096))
        fhe.Evaluator(cloud, "cpu").unpack(packed)
        phases = errors_of(secret, oracle.packed_samples(packed), 0).ravel() * oracle.TORUS
        switched = torch.cat(found).numpy().astype(np.int64)
        errors = oracle.errors(oracle.secret_keys(secret)[0], switched, phases.astype(int))
        squared_digits = 4 * parameters.extracted_dimension * np.mean(np.arange(-4, 4) ** 2)
        expected = math.sqrt(squared_digits) * parameters.lwe_deviation
        assert math.sqrt(np.mean(errors**2)) == pytest.approx(expected, rel=0.1)
        assert 1.1 * expected < math.sqrt(noise.key_switch_variance(parameters))

    def test_the_chance_that_unpacking_fails(self, parameters):
        """By the model, for a packed mux; and with twice its noise, beyond any test's tolerance."""
        added = sum(STATED[parameters][part] ** 2 for part in ("packing", "rounding"))
        variance = (
            noise.output_variance(parameters, 2) + added + noise.key_switch_variance(parameters)
        )

        def failure_log2(variance):
            deviation = math.sqrt(variance + noise.modulus_switch_variance(parameters))
            room = 1 / 8 - 1 / (4 * parameters.polynomial_size)
            return 1 + stats.norm.logsf(room / deviation) / math.log(2)

        assert failure_log2(variance) == pytest.approx(STATED_FAILURE_LOG2[parameters], abs=1)
        assert failure_log2(2 * variance) < PROMISED_LOG2[parameters]


@pytest.mark.parametrize("device", TUNED)
@pytest.mark.slow
def test_unpacked_bits_have_the_noise_of_a_gate(device, coins):
    (secret, cloud), plain = pair(fhe.DEFAULT), coins(600 if device == "cpu" else 4000)
    bits = fhe.Evaluator(cloud, device).unpack(secret.public_key().encrypt(plain))
    errors = oracle.errors(oracle.secret_keys(secret)[0], oracle.samples(bits), eighths(plain))
    assert_deviation(errors, math.sqrt(noise.output_variance(fhe.DEFAULT)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_no_mask_or_ephemeral_secret_repeats(secret, ephemeral, monkeypatch):
    """Not between samples, chunks or calls, after seeding other libraries, or after a fork."""
    monkeypatch.setattr(glwe, "_SAMPLES_AT_ONCE", 2)
    encrypt = partial(secret.public_key().encrypt, np.ones(5 * 512, bool))

    def material():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002
        ephemeral.clear()
        samples = oracle.packed_samples(encrypt()), oracle.public_samples(secret.public_key())
        key_noise = errors_of(secret, samples[1], 0)
        return np.concatenate(samples)[:, :-1], np.array(ephemeral), key_noise

    before = material()
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(material()))
    child.start()
    assert ours.poll(60)
    parts = zip(before, ours.recv(), material(), strict=True)
    child.join()
    # Polynomials that shared a secret but not their noise would still agree nearly everywhere.
    for part, count, most in zip(parts, (72, 45, 9), (0.03, 0.7, 0.2), strict=True):
        rows = np.concatenate(part).reshape(count, 512)
        assert np.triu((rows[:, None] == rows).mean(-1), 1).max() < most
