"""Making sure that the processes of a team run the same jobs."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from inspan.core.agreement import Agreement
from inspan.core.team import Team
from inspan.quantum.circuit import Circuit, Job
from inspan.quantum.measurements import Draws, PauliWords


class Consensus:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._agreement = Agreement(team)

    def agreed(self, jobs: Sequence[Job], request: object) -> Sequence[Job]:
        """The jobs with the seeds of rank 0. `request` is all else that the results depend on."""
        if not self._agreement.has_processes:
            return jobs
        if rank := self._agreement.differing_rank(partial(_digest, (jobs, request))):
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


def _digest(value: object) -> str:
    digest = hashlib.blake2b()
    for part in _parts(value):
        digest.update(part)
    return digest.hexdigest()


def _parts(value: object) -> Iterator[bytes | memoryview]:
    match value:
        case np.ndarray():
            yield f"{value.dtype}{value.shape}".encode()
            yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        case Circuit():
            yield value.digest
        case PauliWords(x, z):
            yield from _parts((x, z))
        case csr_array():
            yield from _parts((value.data, value.indices, value.indptr))
        case Draws():
            yield repr(value._replace(seed=0)).encode()
        case tuple() | list():
            yield f"{type(value).__name__}{len(value)}".encode()
            for item in value:
                yield from _parts(item)
        case _ if not callable(value):  # a condition's function has no form to compare
            yield f"{value!r};".encode()
