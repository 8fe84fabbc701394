"""The secret key, which stays with its owner, and the cloud key, which a server computes with."""

from collections.abc import Sequence
from typing import Self, TypeVar, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from inspan.core.errors import OutOfMemoryError
from inspan.core.forks import ProcessLock
from inspan.core.out_of_memory import reports_out_of_memory, require_host_memory
from inspan.core.progress import working
from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.arrays.bits_and_integers import (
    BitsOrIntegers,
    EncryptedBits,
    EncryptedIntegers,
    array_of,
)
from inspan.fhe.backends import Backend
from inspan.fhe.io import saving
from inspan.fhe.io.atomic import Destination
from inspan.fhe.io.saving import Saveable
from inspan.fhe.parameters import DEFAULT, EIGHTH, INSECURE_FOR_TESTS, SETS, Parameters
from inspan.fhe.scheme import encryption, evaluation_keys
from inspan.fhe.scheme.capacity import check_count, require_host_capacity
from inspan.fhe.scheme.evaluation_keys import EvaluationKeys
from inspan.fhe.scheme.identity import KEY_ID_BYTES, Identity
from inspan.fhe.scheme.lwe_list import synchronize
from inspan.fhe.scheme.plaintext import (
    as_integers_or_booleans,
    bits_of,
    common_type,
    integers_of,
    width_of,
)
from inspan.fhe.scheme.randomness import Entropy, secret_bits, system_entropy

# With plain aliases here, mypy would infer `np.array(...)` to suit the first overload of `encrypt`.
_Booleans = TypeVar(
    "_Booleans",
    bound=bool | np.bool_ | NDArray[np.bool_] | Sequence[bool] | Sequence[Sequence[bool]],
)
_Integers = TypeVar(
    "_Integers",
    bound=int | np.integer | NDArray[np.integer] | Sequence[int] | Sequence[Sequence[int]],
)


class _Key(Saveable):
    def __init__(self, identity: Identity) -> None:
        self._identity = identity

    @property
    def parameters(self) -> Parameters:
        """The parameter set that the key was made with."""
        return self._identity.parameters

    @property
    def key_id(self) -> str:
        """A random identifier in hex, which both keys and all their ciphertexts share."""
        return str(self._identity.key_id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, {self._identity}>"

    def __deepcopy__(self, memo: object = None) -> Self:
        return self  # keys never change

    __copy__ = __deepcopy__


class SecretKey(_Key):
    """Encrypts and decrypts. It comes from `keygen` or `load`, and only its owner may hold it."""

    def __init__(self, identity: Identity, lwe_key: np.ndarray, glwe_key: np.ndarray) -> None:
        super().__init__(identity)
        self._lwe_key = lwe_key
        self._glwe_key = glwe_key

    @overload
    def encrypt(self, values: _Booleans) -> EncryptedBits: ...  # type: ignore[overload-overlap]
    @overload
    def encrypt(self, values: _Integers) -> EncryptedIntegers: ...
    @overload
    def encrypt(self, values: ArrayLike) -> BitsOrIntegers: ...
    @reports_out_of_memory
    def encrypt(self, values: ArrayLike) -> BitsOrIntegers:
        """Encrypts each bit of `values` as an LWE ciphertext, on the host.

        Args:
            values: Booleans or integers, as a scalar, a nested list, an array or a tensor. Python's
                integers become `int64`, as in NumPy.

        Returns:
            `EncryptedBits` for booleans, or `EncryptedIntegers` of the same type for integers.

        >>> import numpy as np
        >>> from inspan import fhe
        >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> x = secret.encrypt(np.array([200, 7], np.uint8))
        >>> x.shape, x.dtype
        ((2,), dtype('uint8'))
        >>> secret.decrypt(x)
        array([200,   7], dtype=uint8)
        """
        return self._encrypt(as_integers_or_booleans(values), system_entropy)

    @reports_out_of_memory
    def decrypt(self, bits: EncryptedArray) -> np.ndarray:
        """Returns the plain values, as a NumPy array of the same shape and type.

        Args:
            bits: Encrypted bits or integers that belong to this key.

        Raises:
            KeyMismatchError: They belong to another key.
            ValueError: A phase is near neither true nor false, so its ciphertext is damaged.

        >>> from inspan import fhe
        >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> secret.decrypt(secret.encrypt([True, False]))
        array([ True, False])
        """
        if not isinstance(bits, EncryptedArray):
            raise TypeError(f"Expected encrypted bits or integers, but got {type(bits).__name__}.")
        self._identity.merged(bits._lwe_list.identity, "this secret key")
        phases = encryption.phases(self._lwe_key, bits._lwe_list, bits._flat_indices())
        # A phase that is 1/16 off is over 40 standard deviations from any correct result.
        if damaged := np.count_nonzero(np.abs(np.abs(phases, dtype=float) - EIGHTH) > EIGHTH / 2):
            raise ValueError(
                f"{damaged:,} of these {len(phases):,} bits decrypt to neither true nor false. "
                "They were damaged, or computed wrongly. Run `inspan doctor` where they were made."
            )
        by_element = (phases > 0).reshape(bits.size, width_of(bits.dtype))
        return integers_of(by_element, bits.dtype).reshape(bits.shape)

    def save(self, file: Destination, *, overwrite: bool = False) -> None:
        """Writes the key, unencrypted, to a file that only its owner can read.

        Args:
            file: A path, which is written atomically, or an open binary file. `fhe.load` reads it.
            overwrite: Whether to replace a file that is already at the path.
        """
        saving.save_secret_key(file, self._identity, self._lwe_key, self._glwe_key, overwrite)

    def _encrypt(self, values: np.ndarray, entropy: Entropy) -> BitsOrIntegers:
        dtype = common_type(values.dtype)
        count = values.size * width_of(dtype)
        check_count(count)
        require_host_capacity(self.parameters, count)
        bits = bits_of(values.ravel(), width_of(dtype)).ravel()
        lwe_list = encryption.encrypt(self._identity, self._lwe_key, bits, entropy)
        return array_of(lwe_list, values.shape, dtype)


class CloudKey(_Key):
    """Lets an `Evaluator` compute on ciphertexts, but not decrypt them.

    It holds the bootstrap key and the key switch key, and comes from `keygen` or `load`.
    """

    def __init__(self, identity: Identity, keys: EvaluationKeys) -> None:
        super().__init__(identity)
        self._evaluation_keys = keys
        self._backends: dict[tuple[type[Backend], torch.device], Backend] = {}
        self._loading: dict[torch.device, ProcessLock] = {}

    def save(self, file: Destination) -> None:
        """Writes the key to `file`, from which `fhe.load` reads it.

        Args:
            file: A path, which is written atomically, or an open binary file.
        """
        saving.save_cloud_key(file, self._identity, self._evaluation_keys)

    def _backend(self, kind: type[Backend], device: torch.device) -> Backend:
        """Loads the key onto a device once. It stays there for as long as this object lives."""
        loading = self._loading.setdefault(device, ProcessLock())
        with loading():
            if backend := self._backends.get((kind, device)):
                return backend
            try:
                with working(f"Loading the cloud key on {device}"):
                    backend = kind(self._evaluation_keys, device)
            except torch.OutOfMemoryError as error:
                raise OutOfMemoryError(
                    f"{device} has too little free memory for the cloud key, which takes up to "
                    "400 MiB there."
                ) from error
            synchronize(device)
            self._backends[kind, device] = backend
            return backend

    def _unload(self) -> None:
        self._backends.clear()


def keygen(
    parameters: Parameters = DEFAULT, *, allow_insecure: bool = False
) -> tuple[SecretKey, CloudKey]:
    """Makes a secret key and its cloud key, from the operating system's random numbers.

    Args:
        parameters: `DEFAULT`, `LOW_FAILURE` or `INSECURE_FOR_TESTS`.
        allow_insecure: Must be true for `INSECURE_FOR_TESTS`, whose keys hide nothing.

    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen()
    >>> secret.key_id == cloud.key_id, cloud.parameters.name
    (True, 'default')
    """
    if parameters not in SETS.values():
        reason = " Nobody has rated the security of others." * isinstance(parameters, Parameters)
        raise ValueError(
            f"Expected the constant fhe.DEFAULT or fhe.LOW_FAILURE, but got {parameters!r}.{reason}"
        )
    if parameters == INSECURE_FOR_TESTS and allow_insecure is not True:
        raise ValueError(
            "INSECURE_FOR_TESTS hides nothing. If this is a test, pass allow_insecure=True."
        )
    secret = new_secret_key(parameters, system_entropy)
    return secret, new_cloud_key(secret, system_entropy)


def new_secret_key(parameters: Parameters, entropy: Entropy) -> SecretKey:
    lwe_key = secret_bits(entropy, parameters.lwe_dimension)
    while not lwe_key.any():  # a tiny key could be all zeros, and would then ignore every mask
        lwe_key = secret_bits(entropy, parameters.lwe_dimension)
    glwe_key = secret_bits(entropy, parameters.glwe_dimension, parameters.polynomial_size)
    return SecretKey(Identity(parameters, entropy(KEY_ID_BYTES, "public").hex()), lwe_key, glwe_key)


@reports_out_of_memory
def new_cloud_key(secret: SecretKey, entropy: Entropy) -> CloudKey:
    require_host_memory(evaluation_keys.bytes_to_generate(secret.parameters), "New keys")
    with working("Making the cloud key"):
        keys = evaluation_keys.generate(
            secret.parameters, secret._lwe_key, secret._glwe_key, entropy
        )
    return CloudKey(secret._identity, keys)
