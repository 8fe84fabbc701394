"""Generating the bootstrap key and the key switch key, which together are a cloud key.

With s the LWE key, z the GLWE key and g a level's gadget value:

- The bootstrap key is [n, k + 1, level, k + 1, N], where entry [i] is a GGSW encryption of s[i].
  Its row [p, level] is a GLWE ciphertext of −s[i]·g·z[p], or for p = k, of s[i]·g.
- The key switch key is [level, kN, n + 1]. Entry [level, j] is an LWE ciphertext of g·z[j].

Only the bodies are stored, and the masks come from a public seed. So the textbook form of GGSW,
which adds s[i]·g to mask p, cannot be used: it would reveal s[i].
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from inspan.fhe.parameters import Gadget, Parameters
from inspan.fhe.scheme import glwe
from inspan.fhe.scheme.randomness import SEED_BYTES, Entropy, gaussian, hedged, masks

_BLAS_BYTES = 48 << 20


class EvaluationKeys(NamedTuple):
    """Both keys in seeded form. Its methods expand the masks, and return a whole key."""

    parameters: Parameters
    seed: bytes
    bootstrap_bodies: np.ndarray
    key_switch_bodies: np.ndarray

    def bootstrap_key(self) -> torch.Tensor:
        bodies = self.bootstrap_bodies
        mask = _bootstrap_masks(self.parameters, self.seed)
        mask = mask.reshape(*bodies.shape[:-1], -1, bodies.shape[-1])
        return _as_tensor(np.concatenate([mask, bodies[..., None, :]], axis=-2))

    def key_switch_key(self) -> torch.Tensor:
        bodies = self.key_switch_bodies
        mask = _key_switch_masks(self.parameters, self.seed).reshape(*bodies.shape, -1)
        return _as_tensor(np.concatenate([mask, bodies[..., None]], axis=-1))

    def key_switch_rows(self, count: int) -> np.ndarray:
        """Returns the first ciphertexts of the key switch key, as [count, n + 1]."""
        mask = masks(self.seed, "key switch", self.parameters.lwe_dimension, 0, count)
        return np.column_stack([mask, self.key_switch_bodies.ravel()[:count]])


def bootstrap_shape(parameters: Parameters) -> tuple[int, int, int, int]:
    """The shape of the bootstrap key's bodies."""
    rows = parameters.glwe_size, parameters.bootstrap.levels
    return parameters.lwe_dimension, *rows, parameters.polynomial_size


def key_switch_shape(parameters: Parameters) -> tuple[int, int]:
    """The shape of the key switch key's bodies."""
    return parameters.key_switch.levels, parameters.extracted_dimension


def bytes_to_generate(parameters: Parameters) -> int:
    """Estimates the peak memory of `generate`.

    Most of it is the bootstrap key's masks, as words and as floats, and their products. Callers
    check it first, since BLAS ends the process when it cannot allocate its buffers.
    """
    bodies = math.prod(bootstrap_shape(parameters))
    return bodies * (12 * parameters.glwe_dimension + 24) + _BLAS_BYTES


def generate(
    parameters: Parameters, lwe_key: np.ndarray, glwe_key: np.ndarray, entropy: Entropy
) -> EvaluationKeys:
    entropy = hedged(entropy, lwe_key, glwe_key)
    seed = entropy(SEED_BYTES, "public")
    s, z = lwe_key.astype(np.uint32), glwe_key.astype(np.uint32)

    factors = np.concatenate([-z, np.eye(1, parameters.polynomial_size, dtype=np.uint32)])
    bootstrap = gaussian(entropy, parameters.glwe_deviation, *bootstrap_shape(parameters))
    bootstrap += s[:, None, None, None] * (factors[:, None] * _gadget_values(parameters.bootstrap))
    bootstrap += glwe.dot(_bootstrap_masks(parameters, seed), glwe_key).reshape(bootstrap.shape)

    key_switch = gaussian(entropy, parameters.lwe_deviation, *key_switch_shape(parameters))
    key_switch += _gadget_values(parameters.key_switch) * z.ravel()
    key_switch += (_key_switch_masks(parameters, seed) @ s).reshape(key_switch.shape)
    return EvaluationKeys(parameters, seed, bootstrap, key_switch)


def _gadget_values(gadget: Gadget) -> np.ndarray:
    return np.array([[1 << shift] for shift in gadget.shifts], np.uint32)


def _bootstrap_masks(parameters: Parameters, seed: bytes) -> np.ndarray:
    rows = parameters.lwe_dimension * parameters.glwe_size * parameters.bootstrap.levels
    return masks(seed, "bootstrap", parameters.extracted_dimension, 0, rows)


def _key_switch_masks(parameters: Parameters, seed: bytes) -> np.ndarray:
    rows = parameters.key_switch.levels * parameters.extracted_dimension
    return masks(seed, "key switch", parameters.lwe_dimension, 0, rows)


def _as_tensor(words: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(words.view(np.int32))
