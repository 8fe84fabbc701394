"""Checks that all ranks of a team were given the same jobs."""

from collections.abc import Sequence

import numpy as np

from inspan.core.rank_check import RankDigests
from inspan.core.team import Team
from inspan.quantum.ir.circuit import Job
from inspan.quantum.ir.digests import digest_of, parts_of

# Tolerances, relative to an array's largest entry. Layers that add with atomics round differently
# on each rank.
_SINGLE_ROUNDING, _DOUBLE_ROUNDING = 1e-5, 1e-13
_MISMATCH = "has another circuit, other parameters or other options than rank 0"


def is_rank_mismatch(error: Exception) -> bool:
    """It goes by the text, since JAX wraps a callback's error in one of its own."""
    return _MISMATCH in str(error)


class RankCheck:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._digests = RankDigests(team)

    @property
    def has_processes(self) -> bool:
        return self._digests.has_processes

    def checked(self, jobs: Sequence[Job], request: object) -> Sequence[Job]:
        """The jobs with the seeds of rank 0. `request` is all else that the results depend on."""
        if not self.has_processes:
            return jobs
        if rank := self._differing_rank((jobs, request)):
            raise ValueError(
                f"Rank {rank} {_MISMATCH}. All ranks must make the same calls, so seed their "
                "random weights alike, or broadcast them. Under jit, they must also trace in the "
                "same calls. For circuits of its own, give each rank devices=world.device."
            )
        if not any(job.draws for job in jobs):
            return jobs
        draws = self._team.run(lambda _: [job.draws for job in jobs])[0]
        return [job._replace(draws=each) for job, each in zip(jobs, draws, strict=True)]

    def holds_on_all(self, condition: bool) -> bool:
        return all(self._team.run(lambda _: condition)) if self.has_processes else condition

    def _differing_rank(self, value: object) -> int | None:
        if not self._digests.differing_rank(lambda: digest_of(value)):
            return None
        if rank := self._digests.differing_rank(lambda: digest_of(value, with_numbers=False)):
            return rank
        numbers = [part for part in parts_of(value) if isinstance(part, np.ndarray)]
        firsts = self._team.run(lambda group: [] if group.rank else numbers)[0]
        verdicts = self._team.run(lambda _: all(map(_differ_by_rounding, firsts, numbers)))
        return None if all(verdicts) else verdicts.index(False)


def _differ_by_rounding(first: np.ndarray, second: np.ndarray) -> bool:
    """The single-precision tolerance applies only to numbers that float32 holds exactly."""
    with np.errstate(all="ignore"):
        are_single = (first.astype(np.complex64) == first) & (second.astype(np.complex64) == second)
        scale = np.abs(first[np.isfinite(first)]).max(initial=0)
        allowed = scale * np.where(are_single, _SINGLE_ROUNDING, _DOUBLE_ROUNDING)
        return bool(np.isclose(first, second, rtol=0, atol=allowed, equal_nan=True).all())
