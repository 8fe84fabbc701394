"""Which teams and jobs can be sharded."""

from collections.abc import Iterator

from inspan.quantum.compiler.builder import OWN_STEPS, moved_wires
from inspan.quantum.compiler.exchanges import most_local_flips
from inspan.quantum.ir.channels import CHANNELS, pauli_errors
from inspan.quantum.ir.circuit import MATRIX, Job
from inspan.quantum.ir.gf2 import bits_of
from inspan.quantum.ir.measurements import Density, sums_in
from inspan.quantum.scheduling.cost_model import noisy_trajectories
from inspan.quantum.statevector.sharded_shadows import leading_wires


def team_obstacle(members: int) -> str | None:
    if members.bit_count() == 1:
        return None
    return f"sharding needs 2, 4, 8 or another power of two of members, and there are {members}"


def job_obstacle(job: Job, members: int) -> str | None:
    """Why the job's state cannot be sharded, if that is so."""
    wires, shard_bits = job.circuit.state_bits, bits_of(members)
    if wires < 2 * shard_bits:
        return f"{members} members need at least {2 * shard_bits >> job.circuit.mixed} qubits"
    widest, most = max(_widths(job, shard_bits), default=0), most_local_flips(wires, shard_bits)
    if widest > most:
        return f"it has a matrix or a projector on {widest} wires, and the limit is {most}"
    return None


def _widths(job: Job, shard_bits: int) -> Iterator[int]:
    """The wire count of every matrix or projector that needs its wires local to a shard."""
    if not OWN_STEPS.isdisjoint(job.circuit.counts):
        for gate in job.circuit.gates:
            if gate.name in OWN_STEPS:  # A matrix acts on rows and on columns in turn.
                yield len(moved_wires(gate)) << (job.circuit.mixed and gate.name != MATRIX)
    if noisy_trajectories(job):
        for gate in job.circuit.gates:
            is_free = pauli_errors(gate) and not (gate.controls or gate.conditional)
            if gate.name in CHANNELS and not is_free:
                yield len(gate.wires) + len(gate.controls)
    if not job.circuit.mixed:
        yield from (len(m.wires) for m in job.measurements if isinstance(m, Density))
        for shadow in job.draws.shadows if job.draws else ():
            yield len(leading_wires(shadow.wires, shard_bits, mixed=False))
    for observable in sums_in(job.measurements):
        yield from (len({w for f in term.factors for w in f.wires}) for term in observable.terms)
