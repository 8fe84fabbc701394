"""GLWE samples on the host, each of which holds N bits: public-key encryption, and rounding.

Samples are words [sample, k + 1, N]. Bit j of a sample is coefficient j of its phase, which is
body − Σ mask[p]·z[p] modulo X^N + 1.

A public key is k samples of zero, (A, A·z + e). To encrypt, multiply them by fresh binary
polynomials r, add them up, and add fresh noise to every component. Both steps are module LWE with
the bootstrap key's dimension, modulus and noise, so they bring in no new parameter.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inspan.core.out_of_memory import require_host_memory
from inspan.core.progress import counting
from inspan.fhe.parameters import TORUS_BITS, Parameters
from inspan.fhe.scheme.capacity import USE_FEWER
from inspan.fhe.scheme.encryption import encode
from inspan.fhe.scheme.lwe_list import chunks
from inspan.fhe.scheme.randomness import SEED_BYTES, Entropy, gaussian, masks, secret_bits

KEPT_BITS = 12  # of each packed coefficient; part of the file format
DROPPED_BITS = TORUS_BITS - KEPT_BITS

_SAMPLES_AT_ONCE = 256  # bounds the temporaries


class PublicSamples(NamedTuple):
    """A public key in seeded form."""

    parameters: Parameters
    seed: bytes
    bodies: np.ndarray

    def samples(self) -> np.ndarray:
        return np.concatenate([_public_masks(self.parameters, self.seed), self.bodies[:, None]], 1)


def new_public_key(parameters: Parameters, glwe_key: np.ndarray, entropy: Entropy) -> PublicSamples:
    seed = entropy(SEED_BYTES, "public")
    noise = gaussian(entropy, parameters.glwe_deviation, *glwe_key.shape)
    return PublicSamples(parameters, seed, dot(_public_masks(parameters, seed), glwe_key) + noise)


def encrypt(zeros: PublicSamples, bits: np.ndarray, entropy: Entropy) -> np.ndarray:
    """Returns samples of these bits, not yet rounded. Each has its own r and noise."""
    parameters, key = zeros.parameters, zeros.samples()
    samples, size = allocate(parameters, len(bits)), parameters.polynomial_size
    with counting("Encrypting", len(samples)) as advance:
        for chunk in chunks(len(samples), _SAMPLES_AT_ONCE):
            part, message = samples[chunk], encode(bits[chunk.start * size : chunk.stop * size])
            ephemeral = secret_bits(entropy, len(part), parameters.glwe_dimension, size)
            part += gaussian(entropy, parameters.glwe_deviation, *part.shape)
            for component in range(parameters.glwe_size):
                part[:, component] += dot(ephemeral, key[:, component])
            part[:, -1] += np.pad(message, (0, -len(message) % size)).reshape(-1, size)
            advance(len(part))
    return samples


def phases(glwe_key: np.ndarray, samples: np.ndarray, count: int) -> np.ndarray:
    """Returns the first `count` coefficients as signed words, which are ±1/8 plus the noise."""
    result = samples[:, -1].copy()
    for chunk in chunks(len(samples), _SAMPLES_AT_ONCE):
        result[chunk] -= dot(samples[chunk, :-1], glwe_key)
    return result.ravel()[:count].view(np.int32)


def round_in_place(samples: np.ndarray, count: int) -> np.ndarray:
    """Keeps only what a file holds: each word's top `KEPT_BITS`, and bodies for `count` bits."""
    samples += 1 << DROPPED_BITS - 1
    samples &= (1 << TORUS_BITS) - (1 << DROPPED_BITS)
    if used := count % samples.shape[-1]:
        samples[-1, -1, used:] = 0
    return samples


def sample_count(parameters: Parameters, bits: int) -> int:
    return -(-bits // parameters.polynomial_size)


def allocate(parameters: Parameters, bits: int) -> np.ndarray:
    """Returns enough samples for so many bits, with every word zero."""
    require_capacity(parameters, bits)
    shape = sample_count(parameters, bits), parameters.glwe_size, parameters.polynomial_size
    return np.zeros(shape, np.uint32)


def require_capacity(parameters: Parameters, bits: int) -> None:
    """Refuses so many packed bits, unless they fit in the host with a copy to work on."""
    require_host_memory(8 * parameters.glwe_size * bits, f"{bits:,} packed bits", USE_FEWER)


def dot(rows: np.ndarray, polynomials: np.ndarray) -> np.ndarray:
    """Returns Σ row[p]·polynomials[p] modulo X^N + 1, for each row [k, N].

    One side must be binary. The sums then stay under 2⁴⁴, so float64 is exact.
    """
    size, factors = polynomials.shape[1], polynomials.astype(np.float64)
    shifts = sliding_window_view(np.concatenate([-factors, factors], 1), size, 1)[:, :0:-1]
    product: np.ndarray = rows.reshape(-1, factors.size).astype(float) @ shifts.reshape(-1, size)
    return product.astype(np.int64).astype(np.uint32)


def _public_masks(parameters: Parameters, seed: bytes) -> np.ndarray:
    rank = parameters.glwe_dimension
    words = masks(seed, "public key", parameters.extracted_dimension, 0, rank)
    return words.reshape(rank, rank, -1)
