"""One member's work on the pieces of a request."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from inspan.core.member import checkpoint
from inspan.core.out_of_memory import is_out_of_memory
from inspan.quantum.compiler.frame import Shard
from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.ir.circuit import Job
from inspan.quantum.scheduling.memory import check_piece_room
from inspan.quantum.scheduling.merging import Outcome, Parts
from inspan.quantum.scheduling.partition import Demand, Piece
from inspan.quantum.statevector.adjoint import FinalStates
from inspan.quantum.statevector.trajectories import walk
from inspan.quantum.statevector.worker import Worker

Held = dict[tuple[torch.device, Shard], FinalStates]


class Request(NamedTuple):
    jobs: Sequence[Job]
    rows: Sequence[int]  # of each one's gradient
    work: Callable[[int, Piece, FinalStates], Outcome]  # after the circuit, unless that branches
    reusable: Held  # the final states of the one job, which are used up
    vectors: object = None  # that `work` multiplies by


class Task(NamedTuple):
    position: int  # of the job
    piece: Piece
    demand: Demand
    room: int  # bytes of states


def place_of(worker: Worker) -> tuple[torch.device, Shard]:
    return worker.backend.device, worker.shard


def perform(request: Request, task: Task, worker: Worker) -> Parts:
    checkpoint()
    job, piece = request.jobs[task.position], task.piece
    if job.branches:
        check_piece_room(task.demand.min_bytes, worker.backend.device)
        return [(piece, Outcome(walk(worker, job, piece.samples, task.room)))]
    if states := request.reusable.pop(place_of(worker), None):
        states.worker = worker
    else:
        check_piece_room(piece.bytes_for(task.demand), worker.backend.device)
        program, inputs = program_of(job, worker.shard), job.inputs.select(piece.samples)
        states = FinalStates(worker, program, inputs, request.rows[task.position] > 0)
    return [(piece, request.work(task.position, piece, states))]


def perform_in_what_fits(request: Request, task: Task, worker: Worker) -> Parts:
    """Another program may have taken memory since the pieces were cut."""
    try:
        return perform(request, task, worker)
    except (MemoryError, RuntimeError) as error:
        smaller = [task._replace(piece=half) for half in task.piece.halves()]
        if request.jobs[task.position].branches and task.room > task.demand.min_bytes:
            room = max(task.room // 4, task.demand.min_bytes)
            smaller = [each._replace(room=room) for each in smaller or [task]]
        if not (smaller and is_out_of_memory(error)):
            raise
    # Out here, the error no longer keeps the failed attempt's states alive.
    return [part for each in smaller for part in perform_in_what_fits(request, each, worker)]
