"""One chunk of a request on one member, retried in smaller chunks if memory runs out."""

from functools import partial
from typing import NamedTuple

from inspan.core.devices import HOST
from inspan.core.member import checkpoint
from inspan.core.out_of_memory import require_host_memory, retry_in_parts
from inspan.quantum.scheduling.merging import ChunkResult, ChunkResults
from inspan.quantum.scheduling.partition import Chunk, CostEstimate
from inspan.quantum.scheduling.requests import Request
from inspan.quantum.statevector.worker import Worker


class Task(NamedTuple):
    position: int  # of the job in its request
    chunk: Chunk
    cost: CostEstimate
    budget: int  # bytes of states


def perform(request: Request, worker: Worker, task: Task) -> ChunkResult:
    checkpoint()
    if worker.backend.device == HOST and not request.can_reuse(worker):
        branches = request.jobs[task.position].branches
        needed = task.cost.min_bytes if branches else task.chunk.bytes_for(task.cost)
        require_host_memory(needed, "A chunk of work")
    return request.run(task.position, task.chunk, worker, task.budget)


def perform_in_what_fits(request: Request, worker: Worker, task: Task) -> ChunkResults:
    done = retry_in_parts(partial(perform, request, worker), task, partial(_smaller, request))
    return [(part.chunk, result) for part, result in done]


def _smaller(request: Request, task: Task) -> list[Task]:
    """Halves the chunk. A job can also keep fewer states of branches, or fewer checkpoints."""
    job = request.jobs[task.position]
    smaller = [task._replace(chunk=half) for half in task.chunk.halves()]
    if (job.branches or job.circuit.mixed) and task.budget > task.cost.min_bytes:
        budget = max(task.budget // 4, task.cost.min_bytes)
        return [each._replace(budget=budget) for each in smaller or [task]]
    return smaller
