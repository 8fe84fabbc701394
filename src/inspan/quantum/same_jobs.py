"""Making sure that the processes of a team run the same jobs."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import csr_array

from inspan.core.agreement import Agreement
from inspan.core.team import Team
from inspan.quantum.circuit import Circuit, Job, Switch
from inspan.quantum.measurements import Draws, PauliWords

# Of an array's largest entry. Layers that add with atomics round differently on each rank.
_SINGLE_ROUNDING, _DOUBLE_ROUNDING = 1e-5, 1e-13
_MAX_TABLE_BITS = 10  # a condition on more outcomes is compared on so many bits' worth of them


class SameJobs:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._agreement = Agreement(team)

    def checked(self, jobs: Sequence[Job], request: object) -> Sequence[Job]:
        """The jobs with the seeds of rank 0. `request` is all else that the results depend on."""
        if not self._agreement.has_processes:
            return jobs
        if rank := self._differing_rank((jobs, request)):
            raise ValueError(
                f"Rank {rank} has another circuit, other parameters or other options than rank 0. "
                "All ranks must make the same calls, so seed their random weights alike, or "
                "broadcast them. For circuits of its own, give each rank devices=world.device."
            )
        if not any(job.draws for job in jobs):
            return jobs
        draws = self._team.run(lambda _: [job.draws for job in jobs])[0]
        return [job._replace(draws=each) for job, each in zip(jobs, draws, strict=True)]

    def holds_on_all(self, condition: bool) -> bool:
        has_processes = self._agreement.has_processes
        return all(self._team.run(lambda _: condition)) if has_processes else condition

    def _differing_rank(self, value: object) -> int | None:
        if not self._agreement.differing_rank(lambda: _digest(value, with_numbers=True)):
            return None
        if rank := self._agreement.differing_rank(lambda: _digest(value, with_numbers=False)):
            return rank
        numbers = [part for part in _parts(value) if isinstance(part, np.ndarray)]
        firsts = self._team.run(lambda group: [] if group.rank else numbers)[0]
        verdicts = self._team.run(lambda _: all(map(_differ_by_rounding, firsts, numbers)))
        return None if all(verdicts) else verdicts.index(False)


def _differ_by_rounding(first: np.ndarray, second: np.ndarray) -> bool:
    """That of single precision counts only for numbers that have come from it."""
    with np.errstate(all="ignore"):
        are_single = (first.astype(np.complex64) == first) & (second.astype(np.complex64) == second)
        scale = np.abs(first[np.isfinite(first)]).max(initial=0)
        allowed = scale * np.where(are_single, _SINGLE_ROUNDING, _DOUBLE_ROUNDING)
        return bool(np.isclose(first, second, rtol=0, atol=allowed, equal_nan=True).all())


def _digest(value: object, with_numbers: bool) -> str:
    digest = hashlib.blake2b()
    for part in _parts(value):
        if isinstance(part, bytes):
            digest.update(part)
        elif with_numbers:
            digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()


def _parts(value: object) -> Iterator[bytes | np.ndarray]:
    """What must be equal as bytes, and arrays of what may be rounded."""
    match value:
        case np.ndarray():
            yield f"{value.dtype}{value.shape}".encode()
            yield value if value.dtype.kind in "fc" else value.tobytes()
        case Circuit():
            yield value.digest
        case PauliWords(x, z):
            yield from _parts((x, z))
        case csr_array():
            yield from _parts((value.data, value.indices, value.indptr))
        case Draws():
            yield repr(value._replace(seed=0)).encode()
        case Switch(_, reads, angles, arrays):
            yield f"{reads}{angles}{arrays}".encode() + _truth_table(value)
        case tuple() | list():
            yield f"{type(value).__name__}{len(value)}".encode()
            for item in value:
                yield from _parts(item)
        case _:
            yield f"{value!r};".encode()


def _truth_table(switch: Switch) -> bytes:
    count = len(switch.reads)
    if count <= _MAX_TABLE_BITS:
        outcomes = np.arange(1 << count)[:, None] >> np.arange(count) & 1
    else:  # from all zeros to all ones
        chances = np.linspace(0, 1, 1 << _MAX_TABLE_BITS)[:, None]
        outcomes = np.random.default_rng(0).binomial(1, chances, (len(chances), count))
    records = np.zeros((len(outcomes), max(switch.reads) + 1), np.int8)
    records[:, switch.reads] = outcomes
    return np.asarray(switch.holds(records), bool).tobytes()
