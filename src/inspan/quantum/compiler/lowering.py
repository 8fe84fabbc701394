"""Lowering a circuit to a program, once for each shard."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from inspan.core.forks import ProcessLock
from inspan.quantum.compiler.builder import ProgramBuilder
from inspan.quantum.compiler.frame import UNSHARDED, Shard
from inspan.quantum.compiler.mixed.builder import lower_mixed
from inspan.quantum.compiler.program import Program
from inspan.quantum.ir.circuit import Circuit, Job
from inspan.quantum.ir.measurements import flipped_wires

# By the arguments of `lower`, the latest program and the wires that it expects observables to flip.
_Programs = dict[tuple[Shard, bool], tuple[list[int], Program]]
_programs: WeakKeyDictionary[Circuit, _Programs] = WeakKeyDictionary()
_lowering = ProcessLock()


def program_of(job: Job, shard: Shard = UNSHARDED) -> Program:
    """The programs of a state's shards have the same kinds of step, in the same order."""
    mixed = job.circuit.mixed  # A density matrix's readout needs no wire to be local.
    flipped = flipped_wires(job.measurements) if shard.bits and not mixed else []
    key = shard, (for_words := mixed and job.only_words)
    with _lowering():
        programs = _programs.setdefault(job.circuit, {})
        if key not in programs or programs[key][0] != flipped:
            programs[key] = flipped, lower(job.circuit, shard, flipped, for_words)
        return programs[key][1]


def lower(
    circuit: Circuit, shard: Shard = UNSHARDED, flipped: Sequence[int] = (), for_words: bool = False
) -> Program:
    """`flipped` lists the wires, as bit sets, that observables flip. Those end up local.

    `for_words` is whether just Pauli words will be measured.
    """
    if circuit.mixed:
        return lower_mixed(circuit, shard, for_words)
    return ProgramBuilder(circuit, shard).finish(flipped)
