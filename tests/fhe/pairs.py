"""Keys that the tests share, and the back ends that they run on."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from inspan import fhe
from inspan.fhe.keys import new_cloud_key, new_secret_key
from inspan.fhe.scheme.randomness import system_entropy

SECURE = [pytest.param(each, id=each.name) for each in (fhe.DEFAULT, fhe.LOW_FAILURE)]
BACKENDS = [
    pytest.param({"devices": "cpu"}, id="cpu"),
    pytest.param({"devices": "cpu", "backend": "reference"}, id="reference"),
    pytest.param({"devices": "cuda:0"}, id="cuda", marks=pytest.mark.gpu),
    pytest.param(
        {"devices": "cuda:0", "backend": "reference"}, id="reference-cuda", marks=pytest.mark.gpu
    ),
]
TUNED = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


@cache
def pair(parameters=fhe.INSECURE_FOR_TESTS):
    return fhe.keygen(parameters, allow_insecure=True)


def seeded_entropy(seed):
    generator = np.random.default_rng(seed)
    return lambda count, use: generator.bytes(count)


@cache
def seeded_pair(parameters):
    secret = new_secret_key(parameters, seeded_entropy(0))
    return secret, new_cloud_key(secret, seeded_entropy(1))


@cache
def shortened(parameters, steps):
    """Keys that take the kernels of `parameters` through only a few steps."""
    secret = new_secret_key(replace(parameters, lwe_dimension=steps), system_entropy)
    return secret, new_cloud_key(secret, system_entropy)
