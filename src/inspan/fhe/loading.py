"""Reading keys and ciphertexts."""

import io
import os
import warnings
from pathlib import Path
from typing import BinaryIO, TypeVar, overload

import numpy as np

from inspan.core.devices import HOST
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays.bits_and_integers import EncryptedBits, EncryptedIntegers, array_of
from inspan.fhe.arrays.packed import Packed
from inspan.fhe.errors import FileFormatError
from inspan.fhe.io import coefficients, container, formats
from inspan.fhe.io.formats import Description, Kind
from inspan.fhe.keys import CloudKey, PublicKey, SecretKey
from inspan.fhe.parameters import INSECURE_FOR_TESTS
from inspan.fhe.scheme import encryption
from inspan.fhe.scheme.evaluation_keys import EvaluationKeys
from inspan.fhe.scheme.glwe import PublicSamples
from inspan.fhe.scheme.lwe_list import LweList, allocate

Origin = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO
Loaded = SecretKey | CloudKey | PublicKey | EncryptedBits | EncryptedIntegers | Packed
Expected = TypeVar("Expected", bound=Loaded)

_KINDS: dict[type, Kind] = {
    SecretKey: "secret key",
    CloudKey: "cloud key",
    PublicKey: "public key",
    EncryptedBits: "encrypted bits",
    EncryptedIntegers: "encrypted integers",
    Packed: "packed array",
}


@overload
def load(file: Origin, expected: None = None) -> Loaded: ...
@overload
def load(file: Origin, expected: type[Expected]) -> Expected: ...
@reports_out_of_memory
def load(file: Origin, expected: type | None = None) -> Loaded:
    """Reads a key, or an encrypted or packed array, that a `save` wrote.

    Args:
        file: A path, the bytes themselves, or an open binary file. An open file is left just after
            what was read, so it may hold several objects in turn.
        expected: The class of a key or of an array. Files of other kinds are refused.

    Raises:
        FileFormatError: The file is damaged, too new, or of another kind than `expected`.

    >>> import io
    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> file = io.BytesIO()
    >>> secret.encrypt([True, False]).save(file)
    >>> secret.decrypt(fhe.load(file.getvalue(), fhe.EncryptedBits))
    array([ True, False])
    """
    if expected is not None and expected not in _KINDS:
        raise TypeError(
            f"Expected one of {', '.join(c.__name__ for c in _KINDS)}, but got {expected!r}."
        )
    kind = _KINDS[expected] if expected else None
    if isinstance(file, bytes | bytearray | memoryview):
        return _load(io.BytesIO(file), "The data", kind, memoryview(file).nbytes)
    if isinstance(file, str | os.PathLike):
        path = Path(file)
        with path.open("rb") as opened:
            size = os.fstat(opened.fileno()).st_size if path.is_file() else None
            return _load(opened, repr(str(path)), kind, size)
    if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        raise TypeError(
            f"Expected a path, bytes, or a file opened with 'rb', but got {type(file).__name__}."
        )
    name = getattr(file, "name", None)
    return _load(file, repr(name) if isinstance(name, str) else "The file", kind, None)


def _load(file: BinaryIO, name: str, kind: Kind | None, size: int | None) -> Loaded:
    header = container.read_header(file, name)
    description = formats.parse(header.description, name)
    if kind not in (None, description.kind):
        raise FileFormatError(
            f"{name} is of the wrong kind: expected {kind}, but found {description.kind}."
        )
    layout = description.layout()
    tensors = container.read_tensors(file, name, header, layout, size)
    loaded = _build(description, [tensors[key] for key in layout], name)
    _warn_if_weak(description, name)
    return loaded


def _warn_if_weak(description: Description, name: str) -> None:
    encrypts = description.kind in ("secret key", "public key")
    if encrypts and description.identity.parameters == INSECURE_FOR_TESTS:
        warnings.warn(f"{name} is an insecure key for tests: it hides nothing.", stacklevel=5)
    elif description.repeatable:
        warnings.warn(
            f"{name} is a key for tests, made from a seed: it hides nothing from anyone who knows "
            "or guesses that seed.",
            stacklevel=5,
        )


def _build(description: Description, tensors: list[np.ndarray], name: str) -> Loaded:
    kind, identity, seed, shape, dtype, repeatable = description
    parameters = identity.parameters
    if kind == "secret key":
        if any(tensor.max() > 1 for tensor in tensors):
            raise container.damaged(name, "its key is not binary")
        if not all(tensor.any() for tensor in tensors):
            raise container.damaged(name, "its key is all zeros, and would hide nothing")
        return SecretKey(identity, *tensors, repeatable=repeatable)
    if kind == "packed array":
        samples = coefficients.from_bytes(parameters, tensors[0], description.bit_count)
        return Packed(identity, samples, shape, dtype)
    if seed is None:
        if identity.key_id is None and tensors[0][:, :-1].any():
            raise container.damaged(name, "its bits have masks, but it has no key id")
        words = allocate(parameters, len(tensors[0]), HOST)
        words.numpy().view(np.uint32)[:] = tensors[0]
        lwe_list = LweList(identity, [words])
    elif kind == "cloud key":
        return CloudKey(identity, EvaluationKeys(parameters, seed, *tensors), repeatable)
    elif kind == "public key":
        return PublicKey(identity, PublicSamples(parameters, seed, *tensors), repeatable)
    else:
        lwe_list = encryption.expand(identity, seed, *tensors)
    return array_of(lwe_list, shape, dtype)
