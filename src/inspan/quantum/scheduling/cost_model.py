"""Estimates of a job's memory and work, made before any of it runs."""

from math import prod

from inspan.quantum.backends import MAX_PADDING_BITS
from inspan.quantum.backends.indexing import CHUNK_BITS
from inspan.quantum.compiler.builder import MIN_REFLECTED_WIRES
from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.compiler.mixed.channels import ChannelStep
from inspan.quantum.compiler.mixed.rewriting import MIN_HALF_WIRES, PREPARATIONS, has_halves
from inspan.quantum.compiler.tables import table_bytes
from inspan.quantum.ir.channels import needs_unravelling
from inspan.quantum.ir.circuit import DRAW, KRAUS, MEASURE, POSTSELECT, PREPARE_DENSITY, Job
from inspan.quantum.ir.composites import GROVER
from inspan.quantum.ir.gf2 import ONE, bits_of
from inspan.quantum.ir.measurements import (
    Density,
    Expectation,
    Matrix,
    Measurement,
    Outer,
    Square,
    Term,
    is_complex,
    shape_of,
)
from inspan.quantum.scheduling.evolution_costs import evolution_blocks, evolution_states
from inspan.quantum.scheduling.partition import CostEstimate
from inspan.quantum.statevector.mixed.checkpoints import required_checkpoints

_TERMS_PER_BLOCK = 4  # This many Pauli terms cost as much as one gate block.
_TRAJECTORY_BYTES = 160  # of the arrays that follow a shot through the circuit
_SHADOW_BYTES = 64  # more for each wire of a shadow: a random number, and a level of its tree
# Of the size of a density matrix's larger half: for it and the other, and for each adjoint row.
_HALF_COPIES, _HALF_COPIES_PER_ROW = 2, 6
_ENTRIES_PER_PARTIAL_SUM = 16  # while an adjoint state is contracted with the halves
_CHUNK_COPIES = 5  # of amplitudes and their indices, while a matrix is applied to them


def estimate_cost(job: Job, rows: int, amplitude_bytes: int, shard_bits: int = 0) -> CostEstimate:
    """The cost on one member, which holds 2^-shard_bits of each state."""
    circuit, bits = job.circuit, job.circuit.state_bits - shard_bits
    amplitudes = 1 << bits
    words = sum(len(m.words) for m in job.measurements if isinstance(m, Expectation))
    term_work = amplitudes * words // _TERMS_PER_BLOCK if job.only_expectations else 0
    term_work *= not circuit.mixed  # There a word reads few of the entries.
    state_bytes = amplitude_bytes << max(bits, MAX_PADDING_BITS)
    measured = [m for m in job.measurements if not (circuit.mixed and isinstance(m, Density))]
    spare_bytes = max(
        (_spare_bytes(m, rows, state_bytes, amplitude_bytes) for m in measured), default=0
    )
    spare_bytes = max(spare_bytes, state_bytes * evolution_states(circuit, rows))
    if circuit.mixed:
        spare_bytes += _mixed_spare_bytes(job, rows, state_bytes, amplitude_bytes, shard_bits)
    if rows:
        spare_bytes += state_bytes * circuit.counts[POSTSELECT]
    if job.draws:
        wires = sum(len(shadow.wires) for shadow in job.draws.shadows)
        spare_bytes += (_TRAJECTORY_BYTES + _SHADOW_BYTES * wires) * job.draws.shots
        if job.draws.shadows:  # for a copy in the order of its wires, and that copy's halves
            spare_bytes += 2 * state_bytes
    if GROVER in circuit.counts:
        spare_bytes += state_bytes >> MIN_REFLECTED_WIRES  # for the means
    state_bytes += table_bytes(circuit)
    for gate in circuit.gates[:1]:
        if gate.name in PREPARATIONS:  # the device holds the amplitudes, and their gradient twice
            state_bytes += (
                3 * amplitude_bytes << (len(gate.wires) << circuit.mixed) - 1 >> shard_bits
            )
    circuit_work = amplitudes * (len(circuit) + evolution_blocks(circuit) + 1)
    shareable_work = term_work + circuit_work * noisy_trajectories(job)
    return CostEstimate(
        state_bytes, job.inputs.batch_size, rows, circuit_work, shareable_work, spare_bytes
    )


def noisy_trajectories(job: Job) -> int:
    """The most states that channels can make of one batch element, where they are sampled."""
    return job.draws.shots if job.draws and needs_unravelling(job.circuit) else 0


def result_bytes(job: Job, amplitude_bytes: int) -> int:
    counts = job.circuit.counts
    of_shots = job.draws.shots * (8 * counts[DRAW] + 2 * counts[MEASURE]) if job.draws else 0
    reals = sum(prod(shape_of(m)) << is_complex(m) for m in job.measurements)
    return job.inputs.batch_size * (of_shots + reals * amplitude_bytes // 2)


def resident_bytes(job: Job, cost: CostEstimate, amplitude_bytes: int) -> int:
    """A resident job has its results and their cotangents on the device too."""
    return cost.uncut_bytes + 2 * result_bytes(job, amplitude_bytes)


def checkpoint_bytes(job: Job, cost: CostEstimate) -> int:
    """The most memory that a gradient has a use for, beyond its estimate."""
    points = len(program_of(job).restored) if cost.rows else 0
    return points * cost.batch_size * cost.state_bytes


def _mixed_spare_bytes(
    job: Job, rows: int, state_bytes: int, amplitude_bytes: int, shard_bits: int
) -> int:
    circuit, spare = job.circuit, 0
    sums = (m for m in job.measurements if isinstance(m, Expectation | Square))
    if not all(isinstance(m, Expectation) and m.only_words for m in sums):
        spare += 2 * state_bytes  # for the identity, and an observable's matrix
    if has_halves(circuit.wire_count, shard_bits):  # A shard has them whole.
        half_bytes = state_bytes << shard_bits >> 2 * MIN_HALF_WIRES
        spare += (_HALF_COPIES + _HALF_COPIES_PER_ROW * rows) * half_bytes
        spare += rows * state_bytes // _ENTRIES_PER_PARTIAL_SUM
    if KRAUS in circuit.counts or PREPARE_DENSITY in circuit.counts:
        later = circuit.gates[circuit.gates[0].name == PREPARE_DENSITY :]
        widths = [len(gate.wires) for gate in later if gate.name in (KRAUS, PREPARE_DENSITY)]
        bits = 2 * max(widths, default=0)
        spare += _CHUNK_COPIES * (1 + rows) * amplitude_bytes << bits if bits > CHUNK_BITS else 0
    if rows and circuit.state_bits < bits_of(ONE):  # A wider one is refused without a program.
        program = program_of(job)
        images = any(isinstance(step, ChannelStep) and step.trainable for step in program.steps)
        spare += (images + required_checkpoints(len(program.restored), state_bytes)) * state_bytes
    return spare


def _spare_bytes(
    measurement: Measurement, rows: int, state_bytes: int, amplitude_bytes: int
) -> int:
    """The workspace that a measurement needs beside the states."""

    def of_term(term: Term) -> int:
        wires = max((len(factor.wires) for factor in term.factors), default=0)
        chunks = _CHUNK_COPIES * amplitude_bytes << wires if wires > CHUNK_BITS else 0
        entries = sum(_entries(factor.matrix) for factor in term.factors)
        return (len(term.factors) > 1) * state_bytes + chunks + 3 * amplitude_bytes * entries

    def of_sum(observable: Expectation) -> int:
        of_products = (
            # A factor's input and image, and the image under its anti-Hermitian part.
            (2 if factor.has_real_words else 3) * state_bytes + of_sum(factor)
            for product in observable.products
            for factor in product.factors
        )
        return max((*map(of_term, observable.terms), *of_products), default=0)

    match measurement:
        case Expectation():
            return of_sum(measurement)
        case Square(observable):
            return (2 if rows else 1) * state_bytes + of_sum(observable)
        case Density(wires):
            return 2 * amplitude_bytes << 2 * len(wires)
    return 0


def _entries(matrix: Matrix) -> int:
    return int(matrix.vector.size if isinstance(matrix, Outer) else matrix.size)
