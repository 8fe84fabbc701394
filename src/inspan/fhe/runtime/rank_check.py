"""Checking that the processes of a team make the same call on the same ciphertexts."""

import hashlib
from collections.abc import Iterable
from functools import partial

import numpy as np

from inspan.core.devices import HOST
from inspan.core.rank_check import RankDigests
from inspan.fhe.scheme.lwe_list import LweList, chunks

# An operand is plain values, or an LWE list with indices into it.
Content = np.ndarray | tuple[LweList, np.ndarray]


def check_same_call(digests: RankDigests, call: object, operands: Iterable[Content]) -> None:
    """Raises on every rank if any differs. `call` is compared by its `repr`."""
    if rank := digests.differing_rank(partial(_digest, call, operands)):
        raise ValueError(
            f"Rank {rank} has another key, operation or operands than rank 0. All ranks must make "
            "the same calls on the same key and ciphertexts: load those from files, or get them "
            "by fhe.share. For data of its own, give each rank an evaluator on its own device."
        )


def _digest(call: object, operands: Iterable[Content]) -> str:
    digest = hashlib.sha256(repr(call).encode())
    for operand in operands:
        if isinstance(operand, np.ndarray):
            digest.update(repr(operand.shape).encode() + operand.tobytes())
            continue
        lwe_list, indices = operand
        digest.update(repr(indices.shape).encode())
        flat = indices.ravel()
        for chunk in chunks(len(flat)):  # the bodies are enough, as each depends on its mask
            digest.update(lwe_list.read(flat[chunk], HOST).numpy()[:, -1].tobytes())
    return digest.hexdigest()
