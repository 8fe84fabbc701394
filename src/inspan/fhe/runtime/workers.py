"""What a share of the work runs on: one member, or a whole team that acts as one."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from inspan.core.devices import HOST
from inspan.core.faults import inspect_each
from inspan.core.memory import memory_name, memory_of
from inspan.core.pool import Pool
from inspan.core.team import Team
from inspan.fhe.backends import Backend
from inspan.fhe.runtime.batch import Advance, Batch, GateBatch, compute, uncounted
from inspan.fhe.runtime.prefetch import Copies
from inspan.fhe.scheme.capacity import require_host_capacity
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList, synchronize


class Worker(Protocol):
    """Runs the levels of a circuit whose wires are on `device`."""

    @property
    def device(self) -> torch.device: ...

    def budget(self, promised: int) -> int:
        """The bytes of `device` that are this worker's, if so many of the free ones are taken."""

    def nearest(self, lwe_list: LweList) -> LweList:
        """Returns the list to read in place of an operand's."""

    def run(self, batch: Batch, advance: Advance) -> list[Tensor]:
        """Computes a whole batch, and returns the shards of its results."""


class Timing(NamedTuple):
    """Covers only batches of at least a wave, since the others show no throughput."""

    rotations: int = 0
    seconds: float = 0
    wave: int = 0


class MemberWorker:
    """One member, from within its task. `memories` has a `memory_name` for each that works."""

    def __init__(
        self,
        device: torch.device,
        backend_on: Callable[[torch.device], Backend],
        memories: Sequence[str],
        copies: Copies,
    ) -> None:
        self.device, self.timing = device, Timing()
        self._backend_on, self._memories, self._copies = backend_on, memories, copies

    def budget(self, promised: int) -> int:
        sharers = self._memories.count(memory_name(self.device)) if self._memories else 1
        return (memory_of(self.device).free - promised) // max(sharers, 1)

    def nearest(self, lwe_list: LweList) -> LweList:
        return self._copies.get(lwe_list, lwe_list)

    def run(self, batch: Batch, advance: Advance) -> list[Tensor]:
        return [self.compute(batch, slice(0, batch.gates), advance)]

    def compute(self, batch: Batch, share: slice, advance: Advance) -> Tensor:
        # CPU members allocate at once, so each checks for the whole batch
        if self.device.type == "cpu":
            require_host_capacity(batch.parameters, batch.gates)
        backend = self._backend_on(self.device) if batch.bootstrapped else None
        start = time.perf_counter()
        results = compute(batch, share, self.device, backend, advance)
        synchronize(self.device)
        if backend and (rotations := len(results) * batch.terms) >= (wave := backend.wave()):
            seconds = self.timing.seconds + time.perf_counter() - start
            self.timing = Timing(self.timing.rotations + rotations, seconds, wave)
        return results


class TeamWorker(NamedTuple):
    """A team that partitions each level. In a job, every rank has all the wires."""

    team: Team
    device: torch.device
    partitioned: Callable[[Batch, Advance], list[Tensor]]

    def budget(self, promised: int) -> int:
        """By the least free memory of any rank, so that all ranks choose the same chunks."""
        answers = inspect_each(self.team, lambda _: memory_of(self.device).free - promised)
        return min(each for each in answers if isinstance(each, int))

    def nearest(self, lwe_list: LweList) -> LweList:
        return lwe_list

    def run(self, batch: Batch, advance: Advance) -> list[Tensor]:
        is_pool = isinstance(self.team, Pool)
        # In a forked child, torch's kernels for the CPU would hang in any thread but a member's.
        if is_pool and self.device == HOST:
            return self.partitioned(batch, advance)
        if not batch.bootstrapped:
            return [self._sums(batch, advance)]
        if is_pool:
            # The sums are formed beside the wires, while no member rotates. So each copies one run
            # of ciphertexts, with one for each gate, and needs no kernel on another GPU.
            sums = LweList(Identity(batch.parameters, None), [self._sums(batch, uncounted)])
            batch = GateBatch.bootstrapping(sums)
        return self.partitioned(batch, advance)

    def _sums(self, batch: Batch, advance: Advance) -> Tensor:
        sums = compute(batch, slice(0, batch.gates), self.device, None, advance)
        synchronize(self.device)
        return sums
