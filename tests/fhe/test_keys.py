import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from inspan import OutOfMemoryError, fhe
from tests.fhe import oracle
from tests.fhe.pairs import pair


def test_weak_parameters_cannot_be_had_by_accident():
    with pytest.raises(ValueError, match="allow_insecure=True"):
        fhe.keygen(fhe.INSECURE_FOR_TESTS)
    with pytest.raises(ValueError, match="Nobody has rated"):
        fhe.keygen(replace(fhe.DEFAULT, lwe_dimension=500), allow_insecure=True)
    for other in "default", None:
        with pytest.raises(ValueError, match=f"constant fhe.DEFAULT.* but got {other!r}.$"):
            fhe.keygen(other)
    with pytest.warns(UserWarning, match="hides nothing"):
        fhe.load(oracle.dumps(pair()[0]))


def test_a_key_shows_only_its_name(secret, cloud):
    name = f"key {secret.key_id}, insecure-for-tests parameters>"
    assert (repr(secret), str(cloud)) == (f"<SecretKey, {name}", f"<CloudKey, {name}")


def test_nothing_is_pickled_but_all_can_be_copied(secret, cloud):
    bits = secret.encrypt([True])
    for each in secret, cloud, bits:
        with pytest.raises(TypeError, match=r"save\(\)"):
            pickle.dumps(each)
        assert (
            oracle.dumps(copy.deepcopy(each)) == oracle.dumps(copy.copy(each)) == oracle.dumps(each)
        )


def test_an_evaluator_is_not_pickled_but_can_be_copied(secret, vm):
    with pytest.raises(TypeError, match=r"cloud key with save\(\) and fhe.load"):
        pickle.dumps(vm)
    bits = secret.encrypt([True, False])
    for each in copy.copy(vm), copy.deepcopy(vm):
        assert secret.decrypt(each.nand(bits, bits[0])).tolist() == [False, True]


@pytest.mark.parametrize("values", [True, [], [[False]], torch.tensor([True, False]), np.True_])
def test_a_round_trip(values, secret):
    found = secret.decrypt(secret.encrypt(values))
    assert type(found) is np.ndarray
    np.testing.assert_array_equal(found, np.asarray(values, bool), strict=True)


@pytest.mark.parametrize(
    "values", [[1.0, 200], np.float32([200]), np.float32([]), 1.0, "101", list("10"), None]
)
def test_only_booleans_and_integers_are_encrypted(values, secret):
    with pytest.raises(TypeError, match="Expected booleans") as raised:
        secret.encrypt(values)
    assert "200" not in str(raised.value)


@pytest.mark.parametrize(("size", "reason"), [(1 << 40, "at most"), (1 << 31, "on the host")])
def test_too_many_bits_are_refused_at_once(size, reason):
    with pytest.raises(OutOfMemoryError, match=reason):
        pair(fhe.DEFAULT)[0].encrypt(np.broadcast_to(True, size))


def test_garbage_does_not_decrypt_quietly(secret, vm):
    description, tensors = oracle.unpack(oracle.dumps(vm.constant([True] * 3)))
    tensors["samples"][:2, -1] = 1, 1 << 31
    with pytest.raises(ValueError, match="2 of these 3 bits decrypt to neither"):
        secret.decrypt(fhe.load(oracle.pack(description, tensors)))
    with pytest.raises(TypeError, match="Expected encrypted bits"):
        secret.decrypt([True])
