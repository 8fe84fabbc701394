import numpy as np
import pytest

from inspan import fhe
from tests.fhe.pairs import pair


@pytest.fixture
def secret():
    return pair()[0]


@pytest.fixture
def cloud():
    return pair()[1]


@pytest.fixture
def vm(cloud):
    return fhe.Evaluator(cloud, "cpu")


@pytest.fixture
def coins():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.random(shape) < 0.5
