"""What release 0.1.0 could pickle still loads. It wrote the fixture, which never changes."""

import copy
import pickle
from pathlib import Path

import pytest

from inspan import fhe


@pytest.fixture
def stored():
    return pickle.loads(Path(__file__).with_name("release-0.1.0.pickle").read_bytes())


def test_parameters(stored):
    assert stored["parameters"] == [fhe.DEFAULT, fhe.LOW_FAILURE, fhe.INSECURE_FOR_TESTS]


def test_a_circuit_and_its_cost(stored, secret, vm):
    old = stored["half adder"]
    for circuit in old, pickle.loads(pickle.dumps(old)), copy.deepcopy(old):
        assert circuit.cost() == stored["cost"] == (2, 1)
        (total,) = vm.run(circuit, secret.encrypt(True), secret.encrypt(True))
        assert secret.decrypt(total).tolist() == [False, True]


def test_errors(stored):
    assert list(map(type, stored["errors"])) == [fhe.FileFormatError, fhe.KeyMismatchError]


def test_nufhes_settings_and_generator(stored):
    settings, generator = stored["nufhe"]
    assert (settings.params.transform_type, settings.params._native) == ("FFT", fhe.DEFAULT)
    assert generator.uniform_bool(3).shape == (3,)


@pytest.mark.parametrize(
    "name", ["bits.EncryptedBits", "integers.EncryptedIntegers", "integers.where", "joining.stack"]
)
def test_a_function_or_class_by_its_old_module(name):
    module, _, public = name.partition(".")
    assert pickle.loads(f"cinspan.fhe.{module}\n{public}\n.".encode()) is getattr(fhe, public)
