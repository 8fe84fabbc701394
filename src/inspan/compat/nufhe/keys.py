"""nuFHE's keys, and its functions that encrypt and decrypt."""

import hmac
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike

from inspan import fhe
from inspan.compat.nufhe.ciphertexts import LweSampleArray
from inspan.compat.nufhe.devices import as_thread
from inspan.compat.nufhe.parameters import NuFHEParameters
from inspan.compat.nufhe.randomness import Rng, entropy_of
from inspan.compat.nufhe.wrapping import Native, Wrapper, unwrap
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.keys import new_cloud_key, new_secret_key
from inspan.fhe.scheme.capacity import require_capacity
from inspan.fhe.scheme.plaintext import as_array, as_bits


class _Key(Wrapper[Native]):
    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and hmac.compare_digest(self._content(), other._content())

    def _content(self) -> bytes:
        """Not the file's bytes, since only newer files say that a key was made from a seed."""
        key = cast(fhe.SecretKey | fhe.CloudKey, self._native)
        return key.key_id.encode() + b"".join(tensor.tobytes() for tensor in key._tensors)

    def __hash__(self) -> int:
        return hash(self._native.key_id)


class NuFHESecretKey(_Key[fhe.SecretKey]):
    """Encrypts and decrypts. It comes from `make_key_pair` or `load`, and must stay private."""

    _NATIVE = fhe.SecretKey


class NuFHECloudKey(_Key[fhe.CloudKey]):
    """Lets gates compute on ciphertexts. It comes from `make_key_pair` or `load`."""

    _NATIVE = fhe.CloudKey

    def __init__(self, native: fhe.CloudKey) -> None:
        super().__init__(native)
        self._evaluators: dict[tuple[torch.device, ...], fhe.Evaluator] = {}


def evaluator_for(thr: object, cloud_key: NuFHECloudKey) -> fhe.Evaluator:
    native, thread = unwrap(cloud_key, NuFHECloudKey), as_thread(thr)
    thread.keys.add(native)
    if thread.devices not in cloud_key._evaluators:
        cloud_key._evaluators[thread.devices] = fhe.Evaluator(native, thread.devices)
    return cloud_key._evaluators[thread.devices]


def make_secret_key(rng: Rng | None, **params: Any) -> NuFHESecretKey:
    return NuFHESecretKey(new_secret_key(NuFHEParameters(**params)._native, entropy_of(rng)))


def make_cloud_key(rng: Rng | None, secret_key: NuFHESecretKey) -> NuFHECloudKey:
    return NuFHECloudKey(new_cloud_key(unwrap(secret_key, NuFHESecretKey), entropy_of(rng)))


def make_key_pair(
    thr: object, rng: Rng | None, **params: Any
) -> tuple[NuFHESecretKey, NuFHECloudKey]:
    """Returns a new secret key and its cloud key.

    Args:
        thr: Accepted as in nuFHE, and not used.
        rng: A `SecureRNG` or a `DeterministicRNG`. None is the same as a `SecureRNG`.
        **params: The arguments of `NuFHEParameters`, which change nothing.
    """
    secret_key = make_secret_key(rng, **params)
    return secret_key, make_cloud_key(rng, secret_key)


@reports_out_of_memory
def encrypt(
    thr: object, rng: Rng | None, key: NuFHESecretKey, message: ArrayLike
) -> LweSampleArray:
    """Encrypts an array of bits.

    Args:
        thr: Accepted as in nuFHE, and not used.
        rng: A `SecureRNG` or a `DeterministicRNG`. None is the same as a `SecureRNG`.
        key: The secret key.
        message: Booleans, or numbers that are all 0 or 1.
    """
    native, values = unwrap(key, NuFHESecretKey), as_array(message)
    require_capacity(native.parameters, values.size)
    if values.dtype.kind == "f" and np.isin(values, (0, 1)).all():
        values = values == 1
    bits = native._encrypt(as_bits(values), entropy_of(rng))
    return LweSampleArray(cast(fhe.EncryptedBits, bits))


def decrypt(thr: object, key: NuFHESecretKey, ciphertext: LweSampleArray) -> np.ndarray:
    """Decrypts to an array of booleans.

    Args:
        thr: Accepted as in nuFHE, and not used.
        key: The secret key.
        ciphertext: Encrypted bits that belong to that key.
    """
    return unwrap(key, NuFHESecretKey).decrypt(unwrap(ciphertext, LweSampleArray))
