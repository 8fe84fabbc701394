"""nuFHE's keys, and what is done with the secret one."""

import hmac
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from inspan import fhe
from inspan.compat.nufhe.ciphertexts import LweSampleArray
from inspan.compat.nufhe.parameters import NuFHEParameters
from inspan.compat.nufhe.randomness import Rng, entropy_of
from inspan.compat.nufhe.wrapping import Wrapper, unwrap
from inspan.fhe.keys import new_cloud_key, new_secret_key
from inspan.fhe.plaintext import as_bits


class NuFHESecretKey(Wrapper[fhe.SecretKey]):
    _NATIVE = fhe.SecretKey

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NuFHESecretKey) and hmac.compare_digest(
            self.dumps(), other.dumps()
        )

    def __hash__(self) -> int:
        return hash(self._native.key_id)


class NuFHECloudKey(Wrapper[fhe.CloudKey]):
    _NATIVE = fhe.CloudKey

    def __eq__(self, other: object) -> bool:
        """Each cloud key has a random seed of its own."""
        return isinstance(other, NuFHECloudKey) and self._seed == other._seed

    def __hash__(self) -> int:
        return hash(self._seed)

    @property
    def _seed(self) -> bytes:
        return self._native._material.seed


def make_secret_key(rng: Rng | None, **params: Any) -> NuFHESecretKey:
    return NuFHESecretKey(new_secret_key(NuFHEParameters(**params)._native, entropy_of(rng)))


def make_cloud_key(rng: Rng | None, secret_key: NuFHESecretKey) -> NuFHECloudKey:
    return NuFHECloudKey(new_cloud_key(unwrap(secret_key, NuFHESecretKey), entropy_of(rng)))


def make_key_pair(
    thr: object, rng: Rng | None, **params: Any
) -> tuple[NuFHESecretKey, NuFHECloudKey]:
    secret_key = make_secret_key(rng, **params)
    return secret_key, make_cloud_key(rng, secret_key)


def encrypt(
    thr: object, rng: Rng | None, key: NuFHESecretKey, message: ArrayLike
) -> LweSampleArray:
    return LweSampleArray(unwrap(key, NuFHESecretKey)._encrypt(as_bits(message), entropy_of(rng)))


def decrypt(thr: object, key: NuFHESecretKey, ciphertext: LweSampleArray) -> np.ndarray:
    return unwrap(key, NuFHESecretKey).decrypt(unwrap(ciphertext, LweSampleArray))
