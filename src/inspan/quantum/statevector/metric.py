"""Products of the Fubini-Study metric with tangents, on one member.

The metric is Re <∂iψ|∂jψ - <ψ|∂jψ> ψ>. Forward mode gives the tangent state on the right. With that
as its adjoint state, one adjoint pass takes the inner products with every ∂iψ. So no two tangent
states need ever be on one device together.
"""

import torch

from inspan.quantum.backends.indexing import gather, index_chunks, scatter
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.ir.circuit import Gradients, Job
from inspan.quantum.statevector.adjoint import FinalStates
from inspan.quantum.statevector.forward_mode import STEP
from inspan.quantum.statevector.states import empty_states
from inspan.quantum.statevector.worker import Worker

_LINE = 1 << 12


def metric_products(worker: Worker, job: Job, coupled: Job) -> Gradients:
    """A row for each batch element of `coupled`, which is `job` with a tangent for each."""
    program = program_of(job)
    tangents = _tangent_states(worker, coupled, program.frame)
    states = FinalStates(worker, program, job.inputs, reversible=True)
    (state,) = states.state
    # Summing in two levels keeps single precision, and gives a GPU many sums to share out.
    lines = state.view(-1, min(len(state), _LINE), 1)
    overlaps = (tangents.view(len(tangents), len(lines), -1).transpose(0, 1) @ lines.conj()).sum(0)
    tangents.addcmul_(overlaps, state, value=-1)
    states.seed(tangents[:, None])
    return states.backward()


def _tangent_states(worker: Worker, coupled: Job, frame: Frame) -> torch.Tensor:
    """Half of each dψ, since an adjoint pass doubles it, stored as `frame` says."""
    program, bits = program_of(coupled), frame.local_bits
    source = FinalStates(worker, program, coupled.inputs, reversible=False).state
    source = source[:, 1 << bits : 2 << bits]
    tangents = empty_states(worker.backend, len(source), bits)
    tangents[:, 1 << bits :] = 0
    own = Frame(program.frame.flips[:-1], program.frame.reads[:-1])
    if own == frame:
        torch.mul(source, 0.5 / STEP, out=tangents[:, : 1 << bits])
        return tangents
    # An X gate joins the initial product state only until the ancilla has met its wire.
    chunks = (index_chunks(tangents, each.origin, list(each.flips)) for each in (frame, own))
    for index, source_index in zip(*chunks, strict=True):
        scatter(tangents, index, gather(source, source_index))
    return tangents.mul_(0.5 / STEP)
