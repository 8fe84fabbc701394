"""Packing and unpacking on a team."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inspan.core.member import checkpoint
from inspan.fhe.backends import Backend
from inspan.fhe.backends.packing import PackingKey
from inspan.fhe.parameters import Parameters
from inspan.fhe.runtime.batch import Advance
from inspan.fhe.runtime.prefetch import Read
from inspan.fhe.runtime.scheduler import Scheduler
from inspan.fhe.runtime.workers import MemberWorker
from inspan.fhe.scheme import glwe
from inspan.fhe.scheme.lwe_list import LweList, chunks

# A GPU needs few launches, and a CPU needs its work to stay in the caches.
_CPU_BITS_AT_ONCE, _GPU_BITS_AT_ONCE = 1 << 12, 1 << 14


def pack(
    lwe_list: LweList,
    indices: np.ndarray,
    scheduler: Scheduler,
    key_on: Callable[[torch.device], PackingKey],
    advance: Advance,
) -> np.ndarray:
    """Returns rounded GLWE samples of these ciphertexts. Members take whole samples."""
    parameters = lwe_list.identity.parameters
    size, count = parameters.polynomial_size, glwe.sample_count(parameters, len(indices))
    if not count:
        return glwe.allocate(parameters, 0)

    def work(share: slice, worker: MemberWorker, advance: Advance) -> Tensor:
        own, device, parts = indices[share.start * size : share.stop * size], worker.device, []
        at_once = _CPU_BITS_AT_ONCE if device.type == "cpu" else _GPU_BITS_AT_ONCE
        for chunk in chunks(len(own), at_once):
            checkpoint()
            parts.append(key_on(device).pack(lwe_list.read(own[chunk], device)))
            advance(chunk.stop - chunk.start)
        return torch.cat(parts).cpu()

    # No member stays busy for long, so nothing is worth prefetching.
    shares = scheduler.element_shares(count, (), size) or [count]
    shards = scheduler.map(work, shares, lambda _: [], advance)
    samples = np.concatenate([shard.cpu().numpy() for shard in shards])
    return glwe.round_in_place(samples.view(np.uint32), len(indices))


class UnpackingBatch(NamedTuple):
    """A batch that extracts each bit of some GLWE samples, switches its key, and bootstraps it.

    The bootstrap makes a valid bit with a gate's noise, whatever the sender put in the samples.
    """

    parameters: Parameters
    gates: int
    samples: np.ndarray
    backend_on: Callable[[torch.device], Backend]
    terms: int = 1
    bootstrapped: bool = True

    @property
    def ciphertexts_per_gate(self) -> int:
        words = self.parameters.glwe_size * self.parameters.polynomial_size
        return 2 + 2 * words // self.parameters.lwe_size

    def reads(self, share: slice) -> list[Read]:
        return []

    def reading(self, nearest: Callable[[LweList], LweList]) -> "UnpackingBatch":
        return self

    def sums(self, chunk: slice, device: torch.device) -> Tensor:
        size = self.parameters.polynomial_size
        first, last = chunk.start // size, glwe.sample_count(self.parameters, chunk.stop)
        samples = torch.from_numpy(self.samples[first:last].view(np.int32)).to(device)
        # Window j is the sample times X^−j, which has bit j as its constant coefficient.
        windows = torch.cat([samples, -samples], -1).unfold(-1, size, 1).transpose(1, 2)
        places = torch.arange(chunk.start, chunk.stop, device=device) - first * size
        accumulators = windows[places // size, places % size].contiguous()
        return self.backend_on(device).switch_key(accumulators)[None]
