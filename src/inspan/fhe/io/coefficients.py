"""The rounded coefficients of packed samples as bytes: two in every three."""

import numpy as np

from inspan.fhe.parameters import Parameters
from inspan.fhe.scheme import glwe
from inspan.fhe.scheme.glwe import DROPPED_BITS, KEPT_BITS

_PAIR_BYTES = 2 * KEPT_BITS // 8


def byte_count(parameters: Parameters, bits: int) -> int:
    return _PAIR_BYTES * -(-_stored_count(parameters, bits) // 2)


def to_bytes(parameters: Parameters, samples: np.ndarray, bits: int) -> np.ndarray:
    """The last body ends with the last bit, since its other coefficients hold nothing."""
    count = _stored_count(parameters, bits)
    kept = samples.ravel()[: count + count % 2] >> DROPPED_BITS
    pairs: np.ndarray = (kept[::2] | kept[1::2] << KEPT_BITS).astype("<u4", copy=False)
    return pairs.view(np.uint8).reshape(-1, 4)[:, :_PAIR_BYTES].ravel()


def from_bytes(parameters: Parameters, octets: np.ndarray, bits: int) -> np.ndarray:
    samples = glwe.allocate(parameters, bits)
    padded = np.pad(octets.reshape(-1, _PAIR_BYTES), ((0, 0), (0, 4 - _PAIR_BYTES)))
    pairs = padded.view("<u4").ravel()
    words = samples.reshape(-1, 2)[: len(pairs)]
    words[:, 0], words[:, 1] = pairs << DROPPED_BITS, pairs >> KEPT_BITS << DROPPED_BITS
    return samples


def _stored_count(parameters: Parameters, bits: int) -> int:
    return glwe.sample_count(parameters, bits) * parameters.extracted_dimension + bits
