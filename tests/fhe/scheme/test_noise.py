"""Keys are truly random here, so each bound lies over six standard errors from its estimate.

The noise of results is held to the chance of failure in test_failure_bound.py.
"""

import math
import multiprocessing
import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy import stats

from inspan import fhe
from inspan.fhe.backends import negacyclic_fft
from inspan.fhe.keys import new_cloud_key, new_secret_key
from inspan.fhe.scheme import noise, randomness
from tests.fhe import oracle
from tests.fhe.pairs import SECURE, pair


def assert_deviation(errors, expected):
    """The root mean square counts a bias too."""
    tolerance = 6.5 / math.sqrt(2 * errors.size)
    assert math.sqrt(np.mean(errors**2)) == pytest.approx(expected, rel=tolerance, abs=0)


def assert_gaussian(errors, deviation):
    assert_deviation(errors, deviation)
    assert abs(errors.mean()) < 6 * deviation / math.sqrt(errors.size)
    assert abs(stats.kurtosis(errors, axis=None)) < 7 * math.sqrt(24 / errors.size)


def eighths(bits):
    return np.where(bits, 1, -1) * (oracle.TORUS // 8)


def test_the_parameters_and_the_model_are_as_published():
    def row(p):
        sizes = p.lwe_dimension, p.glwe_dimension, p.polynomial_size
        gadgets = p.bootstrap.base, p.bootstrap.levels, p.key_switch.base, p.key_switch.levels
        return *sizes, p.lwe_deviation, p.glwe_deviation, *gadgets

    gadgets = 1024, 2, 8, 5
    assert row(fhe.DEFAULT) == (
        805,
        3,
        512,
        5.8615896642671336e-06,
        9.315272083503367e-10,
        *gadgets,
    )
    second = 837, 2, 1024, 3.374714376692653e-06, 9.313225746198247e-10, *gadgets
    assert row(fhe.LOW_FAILURE) == second
    assert math.sqrt(noise.output_variance(fhe.DEFAULT)) == pytest.approx(1.336e-3, rel=1e-3)


@pytest.mark.parametrize("margin", [1 / 64, 1 / 8, 1 / 4])
@pytest.mark.parametrize("independent", [[], [1, -1, 2, 2, -1]])
def test_the_chance_of_failure_against_scipy(margin, independent):
    p, squares = fhe.DEFAULT, sum(weight**2 for weight in independent)
    variance = 9 * noise.output_variance(p, 2) + squares * noise.output_variance(p)
    variance += 128 * p.lwe_deviation**2 + noise.modulus_switch_variance(p)
    room = margin - 1 / 2048 - sum(map(abs, independent)) * 1.336e-3 / 16
    expected = 1 + stats.norm.logsf(room, scale=math.sqrt(variance)) / math.log(2)
    found = noise.failure_log2(p, [1, -1, 1], margin, independent)
    assert found == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("parameters", SECURE)
class TestMeasured:
    def test_fresh_bits(self, parameters, coins):
        secret, plain = pair(parameters)[0], coins(20_000)
        samples = oracle.samples(secret.encrypt(plain))
        errors = oracle.errors(oracle.secret_keys(secret)[0], samples, eighths(plain))
        assert_gaussian(errors, parameters.lwe_deviation)
        assert abs(np.corrcoef(errors[:8000], errors[8192:16192])[0, 1]) < 0.07

    def test_the_modulus_switch(self, parameters, coins):
        secret, step = pair(parameters)[0], oracle.TORUS // (2 * parameters.polynomial_size)
        samples = oracle.samples(secret.encrypt(coins(20_000)))
        rounding = (samples + step // 2) // step * step - samples
        s = oracle.secret_keys(secret)[0]
        of_this_key = (1 + s.sum()) / (1 + len(s) / 2)  # the model has the average weight
        expected = math.sqrt(noise.modulus_switch_variance(parameters) * of_this_key)
        assert_deviation(oracle.errors(s, rounding, 0), expected)

    def test_both_parts_of_the_cloud_key(self, parameters):
        secret, cloud = pair(parameters)
        (s, z), (bootstrap, key_switch) = oracle.secret_keys(secret), oracle.cloud_keys(cloud)
        messages = z.ravel() << np.array([[29], [26], [23], [20], [17]])
        assert_gaussian(oracle.errors(s, key_switch, messages), parameters.lwe_deviation)

        factors, errors = [*-z, np.eye(1, z.shape[1], dtype=int)[0]], []
        for i in range(0, len(s), 25):
            for p, level in np.ndindex(bootstrap.shape[1:3]):
                *masks, body = bootstrap[i, p, level]
                phase = body - sum(map(oracle.product, masks, z))
                errors.append(oracle.centred(phase - (s[i] * factors[p] << 22 - 10 * level)))
        assert_gaussian(np.array(errors) / oracle.TORUS, parameters.glwe_deviation)

    def test_the_masks_in_use_are_exactly_the_xofs(self, parameters):
        cloud = pair(parameters)[1]
        ours = cloud._evaluation_keys.bootstrap_key(), cloud._evaluation_keys.key_switch_key()
        for found, expected in zip(ours, oracle.cloud_keys(cloud), strict=True):
            assert np.array_equal(found.numpy().view(np.uint32), expected)

    def test_secret_keys_are_balanced(self, parameters):
        for key in oracle.secret_keys(pair(parameters)[0]):
            assert abs(key.mean() - 0.5) < 3 / math.sqrt(key.size)


def _fresh_material():
    """Everything random, each piece apart."""
    secret, ours = new_secret_key(fhe.DEFAULT, randomness.system_entropy), pair()[0]
    cloud, bits = new_cloud_key(ours, randomness.system_entropy), ours.encrypt(np.ones(16, bool))
    s = oracle.secret_keys(ours)[0]
    errors = [
        oracle.errors(s, each, 0) for each in (oracle.samples(bits), oracle.cloud_keys(cloud)[1])
    ]
    seeds = [oracle.unpack(oracle.dumps(each))[0]["seed"] for each in (cloud, bits)]
    public = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)[0]
    arrays = *oracle.secret_keys(secret), oracle.secret_keys(public)[1], *errors
    return {secret.key_id, *seeds, *(array.tobytes() for array in arrays)}


def test_seeding_other_libraries_repeats_nothing():
    def seeded():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002
        return _fresh_material()

    assert len(seeded() | seeded()) == 16


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_repeats_nothing():
    _fresh_material()
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: theirs.send(_fresh_material())
    )
    child.start()
    assert ours.poll(60)
    assert len(ours.recv() | _fresh_material()) == 16
    child.join()


def test_rounding_has_a_wide_margin():
    """Products are exact as long as this error stays under one half."""
    words, key = (
        torch.randint(-512, 512, (2, 8, 1024)),
        torch.randint(-(1 << 31), 1 << 31, (8, 1024)),
    )
    twist = negacyclic_fft.twist(1024, torch.device("cpu"))
    values = (negacyclic_fft.transform(words, twist) * negacyclic_fft.transform(key, twist)).sum(1)
    folded = torch.fft.fft(values, norm="forward") * twist.conj()
    exact = [sum(map(oracle.product, each, key.numpy())) for each in words.numpy()]
    errors = torch.cat([folded.real, folded.imag], -1).numpy() - exact
    assert 0 < errors.std() < 0.5 / 20


@pytest.mark.parametrize(("begin", "end"), [(0, 0), (0, 1), (325, 326), (300, 700), (651, 652)])
def test_any_rows_of_a_seeds_masks(begin, end):
    expected = oracle.masks("00" * 32, b"bits", end, 805)[begin:]
    assert_array_equal(randomness.masks(bytes(32), "bits", 805, begin, end), expected)
