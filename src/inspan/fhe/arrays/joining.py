"""New encrypted arrays out of the elements of others."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import TypeVar, cast

import numpy as np

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays.base import EncryptedArray, common_identity
from inspan.fhe.scheme.lwe_list import LweList
from inspan.fhe.scheme.plaintext import common_type, width_of

Array = TypeVar("Array", bound=EncryptedArray)
_Places = int | Sequence[int]


def concatenate(arrays: Iterable[Array], axis: int | None = 0) -> Array:
    """As `numpy.concatenate`."""
    return _joined(list(arrays), lambda indices: np.concatenate(indices, axis))


def stack(arrays: Iterable[Array], axis: int = 0) -> Array:
    """As `numpy.stack`."""
    return _joined(list(arrays), lambda indices: np.stack(indices, axis))


def roll(bits: Array, shift: _Places, axis: _Places | None = None) -> Array:
    """As `numpy.roll`."""
    return _joined([bits], lambda indices: np.roll(indices[0], shift, axis))


@reports_out_of_memory
def _joined(arrays: list[Array], join: Callable[[list[np.ndarray]], np.ndarray]) -> Array:
    """`join` gets the arrays' element numbers, as if their rows were laid end to end."""
    identity = common_identity(arrays)
    dtype = common_type(*(each.dtype for each in arrays))
    arrays[0]._require_capacity(sum(each.size for each in arrays), dtype)
    alike = [each if each.dtype == dtype else cast(Array, each.astype(dtype)) for each in arrays]
    starts = accumulate((len(each._lwe_list) // width_of(dtype) for each in alike), initial=0)
    indices = join([each._indices + start for each, start in zip(alike, starts, strict=False)])
    shards = [shard for each in alike for shard in each._lwe_list.shards]
    return alike[0]._gathered(
        LweList(identity, shards) if alike[1:] else alike[0]._lwe_list, indices
    )
