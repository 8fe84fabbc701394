"""Timing a team: the speed of each member, and the overhead of a call. All ranks get the same."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from inspan.core.faults import Fault, map_with_failover, try_on_each, warn_of
from inspan.core.team import Team
from inspan.fhe.backends import Backend
from inspan.fhe.parameters import Parameters
from inspan.fhe.runtime.batch import GateBatch, compute, uncounted
from inspan.fhe.runtime.partition import FAILED, Overhead, Speed, apportion, slices
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList, synchronize

_OVERHEAD_TIMINGS = 3


def speeds_of(
    team: Team, parameters: Parameters, backend_on: Callable[[torch.device], Backend]
) -> list[Speed]:
    def seconds(count: int, device: torch.device) -> float:
        backend = backend_on(device)
        ciphertexts = _zeros(parameters, count, device)[None]
        start = time.perf_counter()
        backend.bootstrap(ciphertexts)
        synchronize(device)
        return time.perf_counter() - start

    def speed(device: torch.device) -> Speed:
        def best(count: int) -> float:
            """Takes the better of two timings, since the first may compile."""
            return min(seconds(count, device) for _ in range(2))

        wave = backend_on(device).wave()
        throughput, latency = wave / best(wave), best(1)
        # This tells how thinly a small batch is worth spreading, which one member need not know.
        return Speed(latency, throughput, wave, best(max(wave // 8, 1)) if team.size > 1 else 0)

    # The first call loads the key. Members are then timed together, so that the timings of those
    # which share hardware include the contention.
    try_on_each(team, partial(seconds, 1))
    answers = try_on_each(team, speed)
    for fault in (each for each in answers if isinstance(each, Fault)):
        warn_of(fault, "The members that still work take its share.")
    return [FAILED if isinstance(each, Fault) else each for each in answers]


def overhead_of(team: Team, parameters: Parameters, speeds: Sequence[Speed]) -> Overhead:
    """Times a level without its bootstraps: a wave of ciphertexts goes out to members, and back."""
    working = [rank for rank, speed in enumerate(speeds) if speed != FAILED]
    home = [min(working, key=lambda rank: speeds[rank].latency)]
    count = max(len(working), *(speed.wave for speed in speeds))
    identity, indices = Identity(parameters, None), np.arange(count)
    sums = LweList(identity, map_with_failover(team, partial(_zeros, parameters), [count], home))
    batch = GateBatch.bootstrapping(sums)

    def copy(share: slice, device: torch.device) -> torch.Tensor:
        return compute(batch, share, device, None, uncounted)

    def seconds(ranks: list[int]) -> float:
        start = time.perf_counter()
        shares = slices(apportion(count, [1] * len(ranks)))
        results = map_with_failover(team, copy, [*shares.values()], ranks)
        sums.write(indices, LweList(identity, results), indices)
        return time.perf_counter() - start

    one, every = (min(map(seconds, [ranks] * _OVERHEAD_TIMINGS)) for ranks in (home, working))
    own = Overhead(one, max(every - one, 0) / max(len(working) - 1, 1))
    # Each rank has its own timings, and ranks that partitioned differently would be wrong.
    return next(each for each in try_on_each(team, lambda _: own) if isinstance(each, Overhead))


def _zeros(parameters: Parameters, count: int, device: torch.device) -> torch.Tensor:
    return torch.zeros((count, parameters.lwe_size), dtype=torch.int32, device=device)
