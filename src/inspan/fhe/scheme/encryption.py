"""LWE encryption of bits. It runs on the host, so a secret key never reaches a device."""

import numpy as np
import torch

from inspan.core.devices import HOST
from inspan.core.progress import counting
from inspan.fhe.parameters import EIGHTH, Parameters
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList, allocate, chunks, synchronize
from inspan.fhe.scheme.randomness import SEED_BYTES, Entropy, gaussian, hedged, masks


def encrypt(identity: Identity, lwe_key: np.ndarray, bits: np.ndarray, entropy: Entropy) -> LweList:
    """Returns a ciphertext for each bit. One fresh public seed gives all the masks."""
    entropy = hedged(entropy, lwe_key, bits)
    parameters, seed = identity.parameters, entropy(SEED_BYTES, "public")
    shard = allocate(parameters, len(bits), HOST)
    words, key = shard.numpy().view(np.uint32), lwe_key.astype(np.uint32)
    with counting("Encrypting", len(bits)) as advance:
        for chunk in chunks(len(bits)):
            count = chunk.stop - chunk.start
            words[chunk, :-1] = mask = _masks(parameters, seed, chunk)
            noise = gaussian(entropy, parameters.lwe_deviation, count)
            words[chunk, -1] = mask @ key + encode(bits[chunk]) + noise
            advance(count)
    return LweList(identity, [shard], seed)


def expand(identity: Identity, seed: bytes, bodies: np.ndarray) -> LweList:
    """Rebuilds the ciphertexts of `encrypt` from their seed and their bodies."""
    shard = allocate(identity.parameters, len(bodies), HOST)
    words = shard.numpy().view(np.uint32)
    words[:, -1] = bodies
    with counting("Loading", len(bodies)) as advance:
        for chunk in chunks(len(bodies)):
            words[chunk, :-1] = _masks(identity.parameters, seed, chunk)
            advance(chunk.stop - chunk.start)
    return LweList(identity, [shard], seed)


def trivial_false(parameters: Parameters, count: int, device: torch.device) -> LweList:
    """Returns trivial ciphertexts of false. Their masks are zero, so any key decrypts them."""
    shard = allocate(parameters, count, device)
    words = shard.numpy() if shard.is_cpu else shard
    words[:, :-1], words[:, -1] = 0, -EIGHTH
    synchronize(shard.device)
    return LweList(Identity(parameters, None), [shard])


def trivial_bits(parameters: Parameters) -> LweList:
    """Returns two trivial ciphertexts: false at index 0, and true at index 1."""
    words = np.zeros((2, parameters.lwe_size), np.int32)
    words[:, -1] = -EIGHTH, EIGHTH
    return LweList(Identity(parameters, None), [torch.from_numpy(words)])


def with_false(lwe_list: LweList) -> tuple[LweList, int]:
    """Returns the same ciphertexts followed by a trivial false, and the index of that."""
    shards = [*lwe_list.shards, *trivial_bits(lwe_list.identity.parameters).shards]
    return LweList(lwe_list.identity, shards), len(lwe_list)


def phases(lwe_key: np.ndarray, lwe_list: LweList, indices: np.ndarray) -> np.ndarray:
    """Returns each body − ⟨mask, key⟩ as a signed word, which is ±1/8 plus the noise."""
    result, key = np.empty(len(indices), np.uint32), lwe_key.astype(np.uint32)
    with counting("Decrypting", len(indices)) as advance:
        for chunk in chunks(len(indices)):
            words = lwe_list.read(indices[chunk], HOST).numpy().view(np.uint32)
            result[chunk] = words[:, -1] - words[:, :-1] @ key
            advance(len(words))
    return result.view(np.int32)


def _masks(parameters: Parameters, seed: bytes, chunk: slice) -> np.ndarray:
    return masks(seed, "bits", parameters.lwe_dimension, chunk.start, chunk.stop)


def encode(bits: np.ndarray) -> np.ndarray:
    return np.where(bits, np.int32(EIGHTH), np.int32(-EIGHTH)).view(np.uint32)
