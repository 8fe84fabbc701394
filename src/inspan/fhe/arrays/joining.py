"""Concatenating, stacking and rolling. These only copy ciphertexts, and need no evaluator."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import TypeVar, cast

import numpy as np

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays import storage
from inspan.fhe.arrays.base import EncryptedArray, common_identity
from inspan.fhe.scheme.plaintext import common_type, width_of

Array = TypeVar("Array", bound=EncryptedArray)
_Places = int | Sequence[int]


def concatenate(arrays: Iterable[Array], axis: int | None = 0) -> Array:
    """Joins arrays along an existing axis, as `numpy.concatenate` does.

    Args:
        arrays: Encrypted arrays of one key. Their types are promoted as in NumPy.
        axis: The axis to join along, or None to flatten the arrays first.

    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> a, b = secret.encrypt([1, 2]), secret.encrypt([3, 4])
    >>> secret.decrypt(fhe.concatenate([a, b])).tolist()
    [1, 2, 3, 4]
    """
    return _joined(list(arrays), lambda indices: np.concatenate(indices, axis))


def stack(arrays: Iterable[Array], axis: int = 0) -> Array:
    """Joins arrays along a new axis, as `numpy.stack` does.

    Args:
        arrays: Encrypted arrays of one key and one shape. Their types are promoted as in NumPy.
        axis: The position of the new axis in the result.

    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> a, b = secret.encrypt([1, 2]), secret.encrypt([3, 4])
    >>> secret.decrypt(fhe.stack([a, b], axis=1)).tolist()
    [[1, 3], [2, 4]]
    """
    return _joined(list(arrays), lambda indices: np.stack(indices, axis))


def roll(bits: Array, shift: _Places, axis: _Places | None = None) -> Array:
    """Returns a copy with the elements shifted cyclically, as `numpy.roll` does.

    Args:
        bits: Encrypted bits or integers.
        shift: The number of places, or one number for each axis in `axis`.
        axis: The axis or axes to roll along. By default the array rolls as if it were flat.

    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> secret.decrypt(fhe.roll(secret.encrypt([1, 2, 3]), 1)).tolist()
    [3, 1, 2]
    """
    return _joined([bits], lambda indices: np.roll(indices[0], shift, axis))


@reports_out_of_memory
def _joined(arrays: list[Array], join: Callable[[list[np.ndarray]], np.ndarray]) -> Array:
    """Applies `join` to the arrays' indices, offset as if their lists were laid end to end."""
    if storage.is_tracing() and not any(isinstance(each, EncryptedArray) for each in arrays):
        return cast(Array, join(list(map(np.asarray, arrays))))  # `jit` also takes plain arrays
    identity = common_identity(arrays)
    dtype = common_type(*(each.dtype for each in arrays))
    arrays[0]._require_capacity(sum(each.size for each in arrays), dtype)
    alike = [each if each.dtype == dtype else cast(Array, each.astype(dtype)) for each in arrays]
    starts = accumulate((len(each._lwe_list) // width_of(dtype) for each in alike), initial=0)
    indices = join([each._indices + start for each, start in zip(alike, starts, strict=False)])
    lists, first = [each._lwe_list for each in alike], alike[0]
    return first._of(
        storage.gathered(identity, lists, first._flat_indices(indices)), indices.shape, dtype
    )
