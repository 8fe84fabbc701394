"""Unsigned integers as bits on the last axis, the most significant first."""

import numpy as np
from numpy.typing import ArrayLike

from inspan.compat.nufhe.ciphertexts import LweSampleArray, check_fit, deliver
from inspan.compat.nufhe.keys import NuFHECloudKey, evaluator_for
from inspan.compat.nufhe.wrapping import unwrap
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.scheme.plaintext import as_bits, common_shape

__all__ = ["bitarray_to_uintarray", "uint_min", "uintarray_to_bitarray"]

_MAX_BITS = 64


@reports_out_of_memory
def uintarray_to_bitarray(xs: ArrayLike, itemsize: int | None = None) -> np.ndarray:
    """Returns plain integers as bits on a new last axis, with the most significant first.

    Args:
        xs: Integers that are not negative.
        itemsize: The number of bits, from 1 to 64. By default, as many as the dtype has.

    >>> from inspan.compat.nufhe.operators_integer import uintarray_to_bitarray
    >>> uintarray_to_bitarray(6, itemsize=3)
    array([ True,  True, False])
    """
    numbers = np.asarray(xs)
    if numbers.dtype.kind not in "iu":
        raise TypeError(f"Expected unsigned integers, but got {numbers.dtype}.")
    width = _checked(8 * numbers.itemsize if itemsize is None else itemsize)
    if numbers.size and (int(numbers.min()) < 0 or int(numbers.max()) >> width):
        raise ValueError(f"Expected integers from 0 to {2**width - 1}, but got others.")
    return np.asarray(numbers.astype(np.uint64)[..., None] >> _shifts(width) & 1, bool)


@reports_out_of_memory
def bitarray_to_uintarray(xs: ArrayLike) -> np.ndarray:
    """Returns plain bits as integers, of the narrowest unsigned dtype that holds them.

    Args:
        xs: Bits, with up to 64 for each integer on the last axis, the most significant first.

    >>> from inspan.compat.nufhe.operators_integer import bitarray_to_uintarray
    >>> bitarray_to_uintarray([[1, 1, 0], [0, 0, 1]])
    array([6, 1], dtype=uint8)
    """
    bits = as_bits(xs)
    width = _checked(bits.shape[-1] if bits.ndim else 0)
    numbers = (bits.astype(np.uint64) << _shifts(width)).sum(-1)
    return np.asarray(numbers, np.min_scalar_type(2**width - 1))


def uint_min(
    thr: object,
    cloud_key: NuFHECloudKey,
    answer: LweSampleArray,
    a: LweSampleArray,
    b: LweSampleArray,
    perf_params: object = None,
) -> None:
    """Computes the smaller of each pair of encrypted unsigned integers.

    Args:
        thr: A context's `thread`, which names the devices.
        cloud_key: The cloud key of the operands.
        answer: The ciphertext to write to.
        a: Encrypted bits, laid out as `uintarray_to_bitarray` gives them.
        b: Integers of the same width, which broadcast with `a`.
        perf_params: Accepted as in nuFHE, and not used.
    """
    evaluator = evaluator_for(thr, cloud_key)
    left, right, _ = (unwrap(each, LweSampleArray) for each in (a, b, answer))
    if not left.ndim or left.shape[-1:] != right.shape[-1:] or answer.shape[-1:] != a.shape[-1:]:
        raise ValueError(
            "Expected integers of one width on the last axis, but got the shapes "
            f"{a.shape}, {b.shape} and, for the answer, {answer.shape}."
        )
    check_fit(common_shape([a.shape, b.shape], "uint_min"), answer)
    # a < b exactly if a − b ends with a borrow.
    inverted, borrow = evaluator.not_(left), evaluator.constant(False)
    for place in reversed(range(left.shape[-1])):
        borrow = evaluator.majority(inverted[..., place], right[..., place], borrow)
    deliver(evaluator.mux(borrow[..., None], left, right), answer)


def _checked(width: int) -> int:
    if not 1 <= width <= _MAX_BITS:
        raise ValueError(f"Expected integers of 1 to {_MAX_BITS} bits, but got {width}.")
    return int(width)


def _shifts(width: int) -> np.ndarray:
    return np.arange(width, dtype=np.uint64)[::-1]
