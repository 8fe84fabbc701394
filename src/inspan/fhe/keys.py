"""The secret key for its owner, the cloud key for a server, and the public key for contributors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast, overload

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
from inspan.fhe.arrays.packed import Packed
from inspan.fhe.io import saving
from inspan.fhe.io.atomic import Destination
from inspan.fhe.io.formats import Description, Kind
from inspan.fhe.io.saving import Saveable
from inspan.fhe.parameters import DEFAULT, EIGHTH, INSECURE_FOR_TESTS, SETS, Parameters
from inspan.fhe.scheme import encryption, evaluation_keys, glwe
from inspan.fhe.scheme.capacity import check_count, require_host_capacity
from inspan.fhe.scheme.evaluation_keys import EvaluationKeys
from inspan.fhe.scheme.identity import KEY_ID_BYTES, Identified, Identity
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
_OnDevice = TypeVar("_OnDevice")


class _Key(Saveable, Identified):
    def __init__(self, identity: Identity, tensors: list[np.ndarray], repeatable: bool) -> None:
        self._identity = identity
        self._tensors = tensors  # as its file holds them
        self._repeatable = repeatable  # whether the secret key was made from a seed

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, {self._identity}>"

    def _description(self, kind: Kind, seed: bytes | None = None) -> Description:
        return Description(kind, self._identity, seed, repeatable=self._repeatable)


class SecretKey(_Key):
    """Encrypts and decrypts. It comes from `keygen` or `load`, and only its owner may hold it."""

    def __init__(
        self, identity: Identity, lwe_key: np.ndarray, glwe_key: np.ndarray, *, repeatable: bool
    ) -> None:
        super().__init__(identity, [lwe_key, glwe_key], repeatable)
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
    def decrypt(self, bits: EncryptedArray | Packed) -> np.ndarray:
        """Returns the plain values, as a NumPy array of the same shape and type.

        Args:
            bits: Encrypted bits or integers that belong to this key. They may be packed.

        Raises:
            KeyMismatchError: They belong to another key.
            ValueError: A phase is near neither true nor false, so its ciphertext is damaged.

        >>> from inspan import fhe
        >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> secret.decrypt(secret.encrypt([True, False]))
        array([ True, False])
        """
        if isinstance(bits, Packed):
            self._identity.merged(bits._identity, "this secret key")
            phases = glwe.phases(self._glwe_key, bits._samples, bits._bit_count)
        elif isinstance(bits, EncryptedArray):
            self._identity.merged(bits._lwe_list.identity, "this secret key")
            phases = encryption.phases(self._lwe_key, bits._lwe_list, bits._flat_indices())
        else:
            raise TypeError(f"Expected encrypted bits or integers, but got {type(bits).__name__}.")
        # A phase that is 1/16 off is about 24 standard deviations from any correct result.
        if damaged := np.count_nonzero(np.abs(np.abs(phases, dtype=float) - EIGHTH) > EIGHTH / 2):
            raise ValueError(
                f"{damaged:,} of these {len(phases):,} bits decrypt to neither true nor false. "
                "They were damaged, or computed wrongly. Run `inspan doctor` where they were made."
            )
        by_element = (phases > 0).reshape(-1, width_of(bits.dtype))
        return integers_of(by_element, bits.dtype).reshape(bits.shape)

    def cloud_key(self) -> "CloudKey":
        """Makes a new cloud key, which also computes on this key's existing ciphertexts.

        >>> from inspan import fhe
        >>> secret, _ = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> a, b = secret.encrypt([True, False])
        >>> secret.decrypt(fhe.Evaluator(secret.cloud_key()).or_(a, b))
        array(True)
        """
        return new_cloud_key(self, system_entropy)

    @reports_out_of_memory
    def public_key(self) -> "PublicKey":
        """Makes a new public key, with which anyone can encrypt values for this key."""
        zeros = glwe.new_public_key(self.parameters, self._glwe_key, system_entropy)
        return PublicKey(self._identity, zeros, self._repeatable)

    def save(self, file: Destination, *, overwrite: bool = False) -> None:
        """Writes the key, unencrypted, to a file that only its owner can read.

        Args:
            file: A path, which is written atomically, or an open binary file. `fhe.load` reads it.
            overwrite: Whether to replace a file that is already at the path.
        """
        saving.save_secret_key(file, self._description("secret key"), self._tensors, overwrite)

    def _encrypt(self, values: np.ndarray, entropy: Entropy) -> BitsOrIntegers:
        dtype = common_type(values.dtype)
        count = values.size * width_of(dtype)
        check_count(count)
        require_host_capacity(self.parameters, count)
        bits = bits_of(values.ravel(), width_of(dtype)).ravel()
        lwe_list = encryption.encrypt(self._identity, self._lwe_key, bits, entropy)
        return array_of(lwe_list, values.shape, dtype)


class PublicKey(_Key):
    """Encrypts, but cannot decrypt. It comes from `SecretKey.public_key` or `load`.

    Anyone may hold it. Nothing proves that what they send is an honest encryption: see the security
    notes in docs/fhe.md.
    """

    def __init__(self, identity: Identity, zeros: glwe.PublicSamples, repeatable: bool) -> None:
        super().__init__(identity, [zeros.bodies], repeatable)
        self._zeros = zeros

    @reports_out_of_memory
    def encrypt(self, values: ArrayLike) -> Packed:
        """Encrypts `values` on the host, in packed form. `Evaluator.unpack` makes an array of them.

        Args:
            values: Booleans or integers, as for `SecretKey.encrypt`.

        >>> import numpy as np
        >>> from inspan import fhe
        >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> bids = secret.public_key().encrypt(np.uint16([950, 1200]))
        >>> with fhe.Evaluator(cloud) as evaluator:
        ...     secret.decrypt(evaluator.unpack(bids) > 1000)
        array([False,  True])
        """
        plain = as_integers_or_booleans(values)
        dtype = common_type(plain.dtype)
        count = plain.size * width_of(dtype)
        check_count(count)
        glwe.require_capacity(self.parameters, count)
        bits = bits_of(plain.ravel(), width_of(dtype)).ravel()
        samples = glwe.round_in_place(glwe.encrypt(self._zeros, bits, system_entropy), count)
        return Packed(self._identity, samples, plain.shape, dtype)

    def save(self, file: Destination) -> None:
        """Writes the key to `file`, from which `fhe.load` reads it.

        Args:
            file: A path, which is written atomically, or an open binary file.
        """
        saving.save(file, self._description("public key", self._zeros.seed), self._tensors)


class CloudKey(_Key):
    """Lets an `Evaluator` compute on ciphertexts, but not decrypt them.

    It holds the bootstrap key and the key switch key. It comes from `keygen`,
    `SecretKey.cloud_key` or `load`.
    """

    def __init__(self, identity: Identity, keys: EvaluationKeys, repeatable: bool) -> None:
        super().__init__(identity, [keys.bootstrap_bodies, keys.key_switch_bodies], repeatable)
        self._evaluation_keys = keys
        self._backends: dict[tuple[object, torch.device], Any] = {}
        self._loading: dict[torch.device, ProcessLock] = {}

    def save(self, file: Destination) -> None:
        """Writes the key to `file`, from which `fhe.load` reads it.

        Args:
            file: A path, which is written atomically, or an open binary file.
        """
        saving.save(file, self._description("cloud key", self._evaluation_keys.seed), self._tensors)

    def _backend(
        self, kind: Callable[[EvaluationKeys, torch.device], _OnDevice], device: torch.device
    ) -> _OnDevice:
        """Loads the key onto a device once. It stays there for as long as this object lives."""
        loading = self._loading.setdefault(device, ProcessLock())
        with loading():
            if loaded := self._backends.get((kind, device)):
                return cast(_OnDevice, loaded)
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
    identity = Identity(parameters, entropy(KEY_ID_BYTES, "public").hex())
    return SecretKey(identity, lwe_key, glwe_key, repeatable=entropy is not system_entropy)


@reports_out_of_memory
def new_cloud_key(secret: SecretKey, entropy: Entropy) -> CloudKey:
    require_host_memory(evaluation_keys.bytes_to_generate(secret.parameters), "New keys")
    with working("Making the cloud key"):
        keys = evaluation_keys.generate(
            secret.parameters, secret._lwe_key, secret._glwe_key, entropy
        )
    return CloudKey(secret._identity, keys, secret._repeatable)
