"""Fetching operands from other GPUs before any member starts to bootstrap.

A gather is a kernel on the GPU that holds the ciphertexts. A blind rotation fills that GPU, so a
gather that came later would wait for it, and the members would take turns.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import torch

from inspan.core.errors import OutOfMemoryError
from inspan.fhe.scheme.lwe_list import LweList

Read = tuple[LweList, np.ndarray]  # a list, and the indices that a share reads of it
Copies = dict[LweList, LweList]  # for some lists, another to read in its place


def is_needed(reads: Iterable[Read], device: torch.device) -> bool:
    return any(lwe_list.is_gathered_elsewhere(indices, device) for lwe_list, indices in reads)


def fetch(reads: Iterable[Read], device: torch.device) -> Copies:
    """Copies each remote ciphertext once, however many operands or gates read it."""
    wanted = defaultdict(list)
    for lwe_list, indices in reads:
        if lwe_list.is_gathered_elsewhere(indices, device):
            wanted[lwe_list].append(indices)
    copies = {}
    for lwe_list, parts in wanted.items():
        with suppress(OutOfMemoryError, torch.OutOfMemoryError):  # it is then read chunk by chunk
            copies[lwe_list] = lwe_list.prefetched(np.concatenate(parts), device)
    return copies
