"""LWE samples of bits. All of this runs on the host, so a secret key never reaches a device."""

import numpy as np
import torch

from inspan.core.devices import HOST
from inspan.core.progress import counting
from inspan.fhe.parameters import EIGHTH, Parameters
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import Rows, pieces, room_for, settle
from inspan.fhe.scheme.randomness import SEED_BYTES, Entropy, gaussian, hedged, masks


def encrypt(identity: Identity, lwe_key: np.ndarray, bits: np.ndarray, entropy: Entropy) -> Rows:
    entropy = hedged(entropy, lwe_key, bits)
    parameters, seed = identity.parameters, entropy(SEED_BYTES, "public")
    samples = room_for(parameters, len(bits), HOST)
    words, key = samples.numpy().view(np.uint32), lwe_key.astype(np.uint32)
    with counting("Encrypting", len(bits)) as advance:
        for piece in pieces(len(bits)):
            count = piece.stop - piece.start
            words[piece, :-1] = mask = _masks(parameters, seed, piece)
            noise = gaussian(entropy, parameters.lwe_deviation, count)
            words[piece, -1] = mask @ key + _encode(bits[piece]) + noise
            advance(count)
    return Rows(identity, [samples], seed)


def expand(identity: Identity, seed: bytes, bodies: np.ndarray) -> Rows:
    """What `encrypt` gave, from its seed and its last column."""
    samples = room_for(identity.parameters, len(bodies), HOST)
    words = samples.numpy().view(np.uint32)
    words[:, -1] = bodies
    with counting("Loading", len(bodies)) as advance:
        for piece in pieces(len(bodies)):
            words[piece, :-1] = _masks(identity.parameters, seed, piece)
            advance(piece.stop - piece.start)
    return Rows(identity, [samples], seed)


def unclaimed(parameters: Parameters, count: int, device: torch.device) -> Rows:
    """False bits with no mask, which every key opens."""
    samples = room_for(parameters, count, device)
    words = samples.numpy() if samples.is_cpu else samples
    words[:, :-1], words[:, -1] = 0, -EIGHTH
    settle(samples.device)
    return Rows(Identity(parameters, None), [samples])


def unmasked(parameters: Parameters) -> Rows:
    """Row 0 is false and row 1 is true, for any key."""
    words = np.zeros((2, parameters.sample_words), np.int32)
    words[:, -1] = -EIGHTH, EIGHTH
    return Rows(Identity(parameters, None), [torch.from_numpy(words)])


def phases(lwe_key: np.ndarray, rows: Rows, numbers: np.ndarray) -> np.ndarray:
    """Each bit's ±1/8 plus its noise, as a signed word."""
    result, key = np.empty(len(numbers), np.uint32), lwe_key.astype(np.uint32)
    with counting("Decrypting", len(numbers)) as advance:
        for piece in pieces(len(numbers)):
            words = rows.read(numbers[piece], HOST).numpy().view(np.uint32)
            result[piece] = words[:, -1] - words[:, :-1] @ key
            advance(len(words))
    return result.view(np.int32)


def _masks(parameters: Parameters, seed: bytes, piece: slice) -> np.ndarray:
    return masks(seed, "bits", parameters.lwe_dimension, piece.start, piece.stop)


def _encode(bits: np.ndarray) -> np.ndarray:
    return np.where(bits, np.int32(EIGHTH), np.int32(-EIGHTH)).view(np.uint32)
