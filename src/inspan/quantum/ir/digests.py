"""Digests of jobs, which are the same in every process."""

import hashlib
from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from inspan.quantum.ir.circuit import Circuit, ClassicalControl
from inspan.quantum.ir.measurements import Draws, PauliWords

_MAX_TABLE_BITS = 10  # A larger truth table is compared on a sample of 2^this rows.


def digest_of(value: object, with_numbers: bool = True) -> str:
    digest = hashlib.blake2b()
    for part in parts_of(value):
        if isinstance(part, bytes):
            digest.update(part)
        elif with_numbers:
            digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()


def parts_of(value: object) -> Iterator[bytes | np.ndarray]:
    """Flattens a value into bytes that must match, and float arrays that may differ by rounding."""
    match value:
        case np.ndarray():
            yield f"{value.dtype}{value.shape}".encode()
            yield value if value.dtype.kind in "fc" else value.tobytes()
        case Circuit():
            yield value.digest
        case PauliWords(x, z):
            yield from parts_of((x, z))
        case csr_array():
            yield from parts_of((value.data, value.indices, value.indptr))
        case Draws():  # Ranks take all that is random in it from rank 0.
            shadows = tuple(shadow._replace(recipes=np.empty(0)) for shadow in value.shadows)
            yield repr(value._replace(seed=0, shadows=shadows)).encode()
        case ClassicalControl(_, reads, angles, arrays):
            yield f"{reads}{angles}{arrays}".encode() + _truth_table(value)
        case tuple() | list():
            yield f"{type(value).__name__}{len(value)}".encode()
            for item in value:
                yield from parts_of(item)
        case _:
            yield f"{value!r};".encode()


def _truth_table(control: ClassicalControl) -> bytes:
    count = len(control.reads)
    if count <= _MAX_TABLE_BITS:
        outcomes = np.arange(1 << count)[:, None] >> np.arange(count) & 1
    else:  # Later rows have more ones, so that conditions on the count of ones are told apart.
        probabilities = np.linspace(0, 1, 1 << _MAX_TABLE_BITS)[:, None]
        outcomes = np.random.default_rng(0).binomial(1, probabilities, (len(probabilities), count))
    records = np.zeros((len(outcomes), max(control.reads) + 1), np.int8)
    records[:, control.reads] = outcomes
    return np.asarray(control.holds(records), bool).tobytes()
